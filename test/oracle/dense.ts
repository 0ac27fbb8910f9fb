/**
 * The oracle's data. Each element is a float64 value with the largest error that a device may make in it, so that the
 * bounds of a chain of operations follow from those of its links. An error that is not finite means "anything".
 */
export interface Dense {
  shape: number[];
  dtype: string;
  values: Float64Array;
  errors: Float64Array;
}

export const DTYPES = ['bool', 'u8', 'i32', 'f16', 'bf16', 'f32', 'f64'] as const;
export const FLOATS = ['f16', 'bf16', 'f32', 'f64'] as const;

const FORMATS = {
  f16: { bits: 11, smallest: 2 ** -14, largest: 65504 },
  bf16: { bits: 8, smallest: 2 ** -126, largest: 255 * 2 ** 120 },
};

export const isFloat = (dtype: string) => dtype.includes('f');
export const asFloat = (dtype: string) => (isFloat(dtype) ? dtype : 'f32');
export const sizeOf = (shape: readonly number[]) => shape.reduce((product, length) => product * length, 1);

/** Half the spacing of the floats that `dtype` is computed in, at 1. */
export const roundoff = (dtype: string) => (dtype === 'f64' ? 2 ** -53 : 2 ** -24);
export const smallestNormal = (dtype: string) => (dtype === 'f64' ? 2 ** -1022 : 2 ** -126);

/** A bound stated for f32, in the like units of `dtype`. */
export const likeBound = (bound: number, dtype: string) => bound * 2 ** 24 * roundoff(dtype);

const bits = new DataView(new ArrayBuffer(8));

/** The largest power of two that is at most |x|. */
function binade(x: number) {
  bits.setFloat64(0, x);
  bits.setUint32(0, bits.getUint32(0) & 0x7ff00000);
  bits.setUint32(4, 0);
  return bits.getFloat64(0);
}

export const ulp = (x: number, dtype: string) => Math.max(binade(x), smallestNormal(dtype)) * (2 * roundoff(dtype));

export function roundToEven(x: number) {
  const nearest = Math.round(x);
  return nearest - x === 0.5 && nearest % 2 !== 0 ? nearest - 1 : nearest;
}

/** What a cast to `dtype` makes of a number. */
export function convert(x: number, dtype: string): number {
  if (dtype === 'f64') return x;
  if (dtype === 'f32') return Math.fround(x);
  if (dtype === 'bool') return Number(x !== 0);
  if (dtype === 'u8') return Math.min(Math.max(x, 0), 255) | 0;
  if (dtype === 'i32') return Math.min(Math.max(x, -(2 ** 31)), 2 ** 31 - 1) | 0;
  if (!Number.isFinite(x)) return x;
  const format = FORMATS[dtype];
  const spacing = (2 * Math.max(binade(x), format.smallest)) / (1 << format.bits);
  const rounded = roundToEven(x / spacing) * spacing;
  return Math.abs(rounded) > format.largest ? rounded * Infinity : rounded;
}

export function promote(a: string, b: string) {
  if (a !== b && a.endsWith('16') && b.endsWith('16')) return 'f32';
  return DTYPES.findLast((dtype) => dtype === a || dtype === b) as string;
}

export function blank(shape: readonly number[], dtype: string): Dense {
  const size = sizeOf(shape);
  return { shape: [...shape], dtype, values: new Float64Array(size), errors: new Float64Array(size) };
}

/** Stores a result: integers wrap, floats overflow, and halves are rounded once more. */
export function put(target: Dense, at: number, value: number, allowed = 0) {
  const { dtype, values, errors } = target;
  const error = Number.isFinite(value) || !Number.isFinite(allowed) ? allowed : 0;
  errors[at] = error;
  if (dtype === 'f64') values[at] = value;
  else if (dtype === 'f32') values[at] = Number.isFinite(Math.fround(value)) ? value : Math.fround(value);
  else if (dtype === 'i32') values[at] = value | 0;
  else if (dtype === 'u8') values[at] = value & 255;
  else {
    const rounded = convert(value, dtype);
    values[at] = rounded;
    if (error === 0 || dtype === 'bool') return;
    errors[at] = Math.max(gap(convert(value + error, dtype), rounded), gap(convert(value - error, dtype), rounded));
  }
}

/** The distance between two results, which is zero between equal infinities and between NaNs. */
export const gap = (a: number, b: number) => (a === b || Object.is(a, b) ? 0 : Math.abs(a - b));

/** `error` where `value` is finite. Infinities and NaN have to be matched exactly. */
export const ifFinite = (value: number, error: number) => (Number.isFinite(value) ? error : 0);

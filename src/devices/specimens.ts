/** Made-up inputs for timing and checking kernels, and the comparison of their outputs. */
import { BYTES, type DType, isFloat, isHalf } from '../core/dtype.ts';
import { bytesOf, type HostBuffer } from '../core/host-buffer.ts';
import type { Step, StepInput } from '../graph/step.ts';

/** A prime, so that the repeats line up with no row or tile. */
const PERIOD = 8191;
const CHUNK_BYTES = 2 ** 19;
const ELEMENTS_PER_YIELD = 2 ** 15;

const ELEMENTS = {
  bool: Uint8Array,
  u8: Uint8Array,
  i32: Int32Array,
  f16: Uint16Array,
  bf16: Uint16Array,
  f32: Float32Array,
  f64: Float64Array,
};

function elementsOf(
  { buffer, byteOffset, byteLength }: HostBuffer,
  dtype: DType,
): InstanceType<(typeof ELEMENTS)[DType]> {
  return new ELEMENTS[dtype](buffer as ArrayBuffer, byteOffset, byteLength / BYTES[dtype]);
}

/** Signed floats of about unit size, and integers below `limit`. */
function draw(dtype: DType, limit: number): number {
  if (!isFloat(dtype)) return Math.floor(Math.random() * (dtype === 'bool' ? 2 : limit));
  if (!isHalf(dtype)) return 2 * Math.random() - 1;
  const [quarter, one] = dtype === 'f16' ? [0x3400, 0x3c00] : [0x3e80, 0x3f80];
  return (Math.random() < 0.5 ? 0x8000 : 0) + quarter + Math.floor(Math.random() * (one - quarter));
}

function* repeatStart(target: HostBuffer, periodBytes: number): Generator<void, void> {
  let unit = periodBytes;
  for (let filled = periodBytes; filled < target.byteLength; filled += unit) {
    if (filled <= CHUNK_BYTES) unit = filled;
    const count = Math.min(unit, target.byteLength - filled);
    bytesOf(target, filled, filled + count).set(bytesOf(target, 0, count));
    yield;
  }
}

/** Never has more than the input's `nonZeros`. */
export function* fillSpecimen(
  target: HostBuffer,
  { dtype, length, nonZeros }: StepInput,
  integerLimit: number,
): Generator<void, void> {
  const period = Math.min(PERIOD, length);
  const start = elementsOf({ ...target, byteLength: period * BYTES[dtype] }, dtype).fill(0);
  const count = nonZeros === undefined ? period : Math.floor(nonZeros / Math.ceil(length / period));
  for (let index = 0; index < count; index++)
    start[nonZeros === undefined ? index : Math.floor(Math.random() * period)] = draw(dtype, integerLimit);
  yield* repeatStart(target, period * BYTES[dtype]);
}

/** In every dtype these bits are far from any result of the specimens, yet not NaN, which a result may be. */
export function* fillPoison(target: HostBuffer): Generator<void, void> {
  const first = Math.min(4096, target.byteLength);
  bytesOf(target, 0, first).fill(0x7b);
  yield* repeatStart(target, first);
}

function widen(bits: number, dtype: 'f16' | 'bf16'): number {
  const [fractionBits, bias] = dtype === 'f16' ? [10, 15] : [7, 127];
  const exponent = (bits & 0x7fff) >> fractionBits;
  const fraction = (bits & ((1 << fractionBits) - 1)) / (1 << fractionBits);
  const magnitude =
    exponent > 2 * bias
      ? fraction
        ? Number.NaN
        : Infinity
      : (fraction + Math.sign(exponent)) * 2 ** (Math.max(exponent, 1) - bias);
  return bits & 0x8000 ? -magnitude : magnitude;
}

/** Rounding in another order stays far below this share of the outputs' size; a dropped or repeated term does not. */
function toleranceOf(step: Step): number {
  const dtypes = [step.output, ...step.inputs].map(({ dtype }) => dtype);
  if (!isFloat(step.output.dtype)) return 0;
  if (isHalf(step.output.dtype)) return step.output.dtype === 'f16' ? 2e-3 : 1.6e-2;
  if ('precision' in step && step.precision === 'fast') return 4e-3;
  return dtypes.every((dtype) => dtype === 'f64' || !isFloat(dtype)) ? 1e-11 : 1e-4;
}

export function* agree(step: Step, expectedBytes: HostBuffer, actualBytes: HostBuffer): Generator<void, boolean> {
  const { dtype } = step.output;
  const [expected, actual] = [elementsOf(expectedBytes, dtype), elementsOf(actualBytes, dtype)];
  const extremes = { largest: 0, worst: 0 };
  const scan = (start: number, end: number): void => {
    let { largest, worst } = extremes;
    for (let at = start; at < end; at++) {
      const wanted = isHalf(dtype) ? widen(expected[at], dtype) : expected[at];
      const found = isHalf(dtype) ? widen(actual[at], dtype) : actual[at];
      if (Number.isFinite(wanted)) largest = Math.max(largest, Math.abs(wanted));
      if (found !== wanted && !(Number.isNaN(found) && Number.isNaN(wanted)))
        worst = Math.max(worst, Math.abs(found - wanted));
    }
    Object.assign(extremes, { largest, worst });
  };
  for (let start = 0; start < expected.length; start += ELEMENTS_PER_YIELD) {
    scan(start, Math.min(start + ELEMENTS_PER_YIELD, expected.length));
    yield;
  }
  return extremes.worst <= toleranceOf(step) * extremes.largest;
}

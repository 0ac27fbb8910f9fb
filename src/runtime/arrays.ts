/** Between JavaScript's arrays and tensors' bytes. */
import { describeValue } from '../core/arguments.ts';
import { type ArrayOf, BYTES, type DType, isHalf } from '../core/dtype.ts';
import { ArgumentError, DTypeError, ShapeError } from '../core/errors.ts';
import type { HostAllocator, HostBuffer, HostTensor } from '../core/host-buffer.ts';
import { checkShape, formatShape, MAX_RANK, type Shape, sizeOf } from '../core/shape.ts';
import type { Device } from '../devices/device.ts';
import { castNumber } from '../graph/build/elementwise.ts';

export type TypedArray =
  | (Float32Array | Float64Array | Uint8Array | Uint8ClampedArray | Int8Array)
  | (Int16Array | Uint16Array | Int32Array | Uint32Array | BigInt64Array | BigUint64Array);

export type Nested<Leaf> = Leaf | readonly Nested<Leaf>[];
export type TensorValues = Nested<number | boolean | TypedArray>;

export type ResultArray = ArrayOf[DType];

interface ArrayClass {
  readonly name: string;
  new (length: number): ResultArray;
  new (buffer: ArrayBufferLike, byteOffset?: number, length?: number): ResultArray;
}

export const ARRAY_CLASS: Readonly<Record<DType, ArrayClass>> = {
  bool: Uint8Array,
  u8: Uint8Array,
  i32: Int32Array,
  f16: Float32Array,
  bf16: Float32Array,
  f32: Float32Array,
  f64: Float64Array,
};

/** By tag, since an array from another realm is no instance of ours. Every other integer width becomes `i32`. */
const DTYPE_OF_TAG: Readonly<Record<string, DType>> = {
  Float16Array: 'f16',
  Float32Array: 'f32',
  Float64Array: 'f64',
  Uint8Array: 'u8',
  Uint8ClampedArray: 'u8',
};

/** Below this, waking other threads takes longer than the copy. */
const LEAST_PARALLEL_BYTES = 2 ** 19;

function isTypedArray(value: unknown): value is TypedArray {
  return ArrayBuffer.isView(value) && 'length' in value;
}

/** For any dtype but the halves. */
export function arrayOver({ buffer, byteOffset }: HostBuffer, dtype: DType, length: number): ResultArray {
  return new ARRAY_CLASS[dtype](buffer, byteOffset, length);
}

/** Up to this length, a loop is faster than making a view to copy from. */
const LOOPED_LENGTH = 16;

/** Tiny tensors share slabs, so the view of the last one usually serves the next. */
let lastFloats: Float32Array = new Float32Array(0);
let lastBuffer: ArrayBufferLike | undefined;

/** A new array with the values of a tiny tensor. */
export function copyOut(source: HostBuffer, dtype: DType): ResultArray {
  const { buffer, byteOffset, byteLength } = source;
  if (dtype !== 'f32' || byteLength > 4 * LOOPED_LENGTH)
    return arrayOver(source, dtype, byteLength / BYTES[dtype]).slice();
  if (buffer !== lastBuffer) [lastBuffer, lastFloats] = [buffer, new Float32Array(buffer, 0, buffer.byteLength >> 2)];
  const values = new Float32Array(byteLength >> 2);
  for (let index = 0; index < values.length; index++) values[index] = lastFloats[(byteOffset >> 2) + index];
  return values;
}

export function checkInto(into: ResultArray, dtype: DType, shape: Shape): void {
  const { name } = ARRAY_CLASS[dtype];
  if (!isTypedArray(into) || into[Symbol.toStringTag] !== name) {
    throw new DTypeError(`data: into must be a ${name} to hold ${dtype}, not ${describeValue(into)}`);
  }
  if (into.length === sizeOf(shape)) return;
  const found = into.buffer.byteLength === 0 ? 'is empty or detached' : `has ${into.length} elements`;
  throw new ShapeError(`data: into ${found}, but shape ${formatShape(shape)} needs ${sizeOf(shape)}`);
}

export function nest(flat: ArrayLike<number>, shape: Shape, isBool: boolean): Nested<number | boolean> {
  let next = 0;
  const level = (axis: number): Nested<number | boolean> => {
    if (axis < shape.length) return Array.from({ length: shape[axis] }, () => level(axis + 1));
    return isBool ? flat[next++] !== 0 : flat[next++];
  };
  return level(0);
}

type Row = TypedArray | readonly unknown[];
const isRow = (value: unknown): value is Row => Array.isArray(value) || isTypedArray(value);

/** The shape and dtype that the first elements suggest. Copying checks the rest against them. */
function survey(values: unknown): { shape: number[]; dtype: DType } {
  const shape: number[] = [];
  let first = values;
  for (; isRow(first) && shape.length <= MAX_RANK; first = first[0]) {
    shape.push(first.length);
    if (isTypedArray(first)) return { shape, dtype: DTYPE_OF_TAG[first[Symbol.toStringTag]] ?? 'i32' };
  }
  return { shape, dtype: typeof first === 'boolean' ? 'bool' : 'f32' };
}

function copyRow(row: Row, target: ResultArray, at: number, dtype: DType, mustFit: boolean): void {
  const isTyped = isTypedArray(row);
  const isDirect =
    isTyped &&
    (dtype === 'f32' ||
      dtype === 'f64' ||
      (dtype !== 'bool' && row[Symbol.toStringTag] === target[Symbol.toStringTag]));
  if (isDirect && typeof row[0] === 'number') {
    target.set(row as ArrayLike<number>, at);
    return;
  }
  for (let index = 0; index < row.length; index++) {
    const value = row[index];
    const isValid =
      typeof value === 'number'
        ? !(mustFit && dtype === 'bool')
        : typeof value === 'boolean' || typeof value === 'bigint';
    if (!isValid && isRow(value)) throw new ShapeError('tensor: the nested arrays differ in depth');
    if (!isValid) {
      throw new ArgumentError(
        `tensor: element ${at + index} is ${describeValue(value)}, not a ${dtype === 'bool' ? 'boolean' : 'number'}`,
      );
    }
    const number = Number(value);
    target[at + index] = castNumber(number, dtype);
    if (mustFit && dtype !== 'f32' && dtype !== 'f64' && target[at + index] !== number) {
      throw new DTypeError(`tensor: element ${at + index}, ${value}, does not fit ${dtype}; ask for a float dtype`);
    }
  }
}

/** Copies the user's values. Halves come back as f32, with the dtype to cast them to. */
export function copyValues(
  values: TensorValues,
  requestedShape: Shape | undefined,
  requested: DType | undefined,
  allocate: HostAllocator,
  copier?: Pick<Device, 'copyHost'>,
): HostTensor & { readonly finalDType: DType } {
  const found = survey(values);
  const length = sizeOf(checkShape('tensor', found.shape));
  const shape = requestedShape ? checkShape('tensor', requestedShape) : found.shape;
  if (sizeOf(shape) !== length)
    throw new ShapeError(`tensor: shape ${formatShape(shape)} needs ${sizeOf(shape)} values, but ${length} were given`);
  const finalDType = requested ?? found.dtype;
  const dtype = isHalf(finalDType) ? 'f32' : finalDType;
  const data = allocate(length * BYTES[dtype]);
  const isVerbatim = isTypedArray(values) && dtype !== 'bool' && values[Symbol.toStringTag] === ARRAY_CLASS[dtype].name;
  if (isVerbatim && copier?.copyHost && data.byteLength >= LEAST_PARALLEL_BYTES) {
    copier.copyHost(data, values);
    return { dtype, shape, data, finalDType };
  }
  const target = arrayOver(data, dtype, length);
  let at = 0;
  const copy = (part: unknown, axis: number): void => {
    if (!isRow(part) || part.length !== found.shape[axis]) {
      throw new ShapeError(
        `tensor: the nested arrays are ragged; the first ones give shape ${formatShape(found.shape)}`,
      );
    }
    if (axis < found.shape.length - 1) {
      for (const inner of part) copy(inner, axis + 1);
      return;
    }
    copyRow(part, target, at, dtype, requested === undefined);
    at += part.length;
  };
  if (found.shape.length === 0) copyRow([values], target, 0, dtype, false);
  else copy(values, 0);
  return { dtype, shape, data, finalDType };
}

/** How each dtype sits in memory and in registers. A register always holds a value that its dtype can represent. */
import { type DType, isHalf } from '../core/dtype.ts';
import { fromBfloat, fromHalf, toBfloat, toHalf } from '../ir/halves.ts';
import type { ElementType } from '../ir/kernel.ts';
import { type Value, Variable } from '../ir/value.ts';

export const ELEMENT_TYPE: Readonly<Record<DType, ElementType>> = {
  bool: 'u8',
  u8: 'u8',
  i32: 'i32',
  f16: 'u16',
  bf16: 'u16',
  f32: 'f32',
  f64: 'f64',
};

/** A `bool` tensor's elements are the integers 0 and 1. */
export const REGISTER_TYPE: Readonly<Record<DType, 'f32' | 'f64' | 'i32'>> = {
  bool: 'i32',
  u8: 'i32',
  i32: 'i32',
  f16: 'f32',
  bf16: 'f32',
  f32: 'f32',
  f64: 'f64',
};

/** The bits that each half came from, so that storing it again converts nothing. */
const decoded = new WeakMap<Value, { readonly bits: Value; readonly dtype: DType }>();

/** From what a load gave to what arithmetic takes. */
export function decode(loaded: Value, dtype: DType): Value {
  if (!isHalf(dtype)) return loaded;
  const value = dtype === 'f16' ? fromHalf(loaded) : fromBfloat(loaded);
  if (!(loaded instanceof Variable)) decoded.set(value, { bits: loaded, dtype });
  return value;
}

/** From a register to what a store takes. Halves are rounded to nearest. */
export function encode(value: Value, dtype: DType): Value {
  const origin = decoded.get(value);
  if (origin?.dtype === dtype) return origin.bits;
  if (dtype === 'f16') return toHalf(value);
  return dtype === 'bf16' ? toBfloat(value) : value;
}

/** As `narrow`, for a new value that `dtype` is known to hold. */
export function alreadyNarrow(value: Value, dtype: DType): Value {
  if (dtype === 'bf16') decoded.set(value, { bits: value.bitcast().shiftRightUnsigned(16), dtype });
  return value;
}

/** Rounds or wraps a wider result, such as an f32 accumulator, to `dtype`, so that fusing never changes an answer. */
export function narrow(value: Value, dtype: DType): Value {
  return dtype === 'u8' ? value.and(0xff) : decode(encode(value, dtype), dtype);
}

/** Conversions between f32 and the bits of the two 16-bit floats, rounding to nearest even. */
import { flipSign } from './maths/float.ts';
import type { Value } from './value.ts';

const MAGNITUDE = 0x7fffffff;
const F32_INFINITY = 0x7f800000;
/** 2⁻¹⁴ and 2¹⁶ as the bits of an f32. */
const HALF_SMALLEST_NORMAL = 113 << 23;
const HALF_OVERFLOW = 143 << 23;

export function fromBfloat(bits: Value): Value {
  return bits.shiftLeft(16).bitcast();
}

export function toBfloat(value: Value): Value {
  const { builder } = value;
  if (builder.dialect.nativeBfloat) return builder.compute('toBfloat', 'i32', value.lanes, [value]);
  const word = value.bitcast();
  // Adding just under a half, plus the lowest kept bit, sends ties to even.
  const rounded = word.add(word.shiftRightUnsigned(16).and(1).add(0x7fff));
  return value.isNaN().select(0x7fc0, rounded.shiftRightUnsigned(16));
}

export function fromHalf(bits: Value): Value {
  const { builder } = bits;
  if (builder.dialect.nativeHalf) return builder.compute('fromHalf', 'f32', bits.lanes, [bits]);
  // With its exponent's field filled from the top, an infinity or NaN stays one, and any other number is 2¹¹² too large.
  const word = bits.shiftLeft(16);
  const normal = word
    .and(MAGNITUDE)
    .shiftRight(3)
    .or(0x70000000)
    .bitcast()
    .mul(2 ** -112);
  // That took a subnormal m × 2⁻¹⁴ for (1 + m) × 2⁻¹⁵. The correction is the smaller value only there.
  return flipSign(normal.min(normal.fma(2, -(2 ** -14))), word);
}

export function toHalf(value: Value): Value {
  const { builder } = value;
  if (builder.dialect.nativeHalf) return builder.compute('toHalf', 'i32', value.lanes, [value]);
  const word = value.bitcast();
  const magnitude = word.and(MAGNITUDE);
  const bounded = magnitude.min(HALF_OVERFLOW);
  // Adding a number 2¹³ times as large rounds to a half's digits, and leaves them in the lowest bits. That number's
  // own lowest bits hold the half's exponent.
  const exponent = bounded.and(F32_INFINITY).max(HALF_SMALLEST_NORMAL);
  const rounder = exponent.add(exponent.shiftRight(13)).add((13 << 23) - (HALF_SMALLEST_NORMAL >> 13));
  const number = bounded.bitcast().add(rounder.bitcast()).bitcast().and(0x7fff);
  return magnitude.gt(F32_INFINITY).select(0x7e00, number).or(word.shiftRightUnsigned(16).and(0x8000));
}

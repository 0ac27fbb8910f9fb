/** Conversions between f32 and the bits of the two 16-bit floats, rounding to nearest even. */
import type { Value } from './value.ts';

const MAGNITUDE = 0x7fffffff;
const F32_INFINITY = 0x7f800000;
/** The difference of the exponent biases, 127 − 15, in an f32's exponent field. */
const REBIAS = 112 << 23;

/** Shifts out `bits` low bits. Adding just under a half, plus the lowest kept bit, sends ties to even. */
function shiftRounding(word: Value, bits: number): Value {
  const odd = word.shiftRightUnsigned(bits).and(1);
  return word.add(odd.add((1 << (bits - 1)) - 1)).shiftRightUnsigned(bits);
}

export function fromBfloat(bits: Value): Value {
  return bits.shiftLeft(16).bitcast();
}

export function toBfloat(value: Value): Value {
  return value.isNaN().select(0x7fc0, shiftRounding(value.bitcast(), 16));
}

export function fromHalf(bits: Value): Value {
  const { builder } = bits;
  if (builder.dialect.nativeHalf) return builder.compute('fromHalf', 'f32', bits.lanes, [bits]);
  const magnitude = bits.and(0x7fff);
  const shifted = magnitude.shiftLeft(13);
  const subnormal = magnitude.convert('f32').mul(2 ** -24);
  const finite = magnitude.lt(0x400).select(subnormal.bitcast(), shifted.add(REBIAS));
  const unsigned = magnitude.ge(0x7c00).select(shifted.or(F32_INFINITY), finite);
  return unsigned.or(bits.and(0x8000).shiftLeft(16)).bitcast();
}

export function toHalf(value: Value): Value {
  const { builder } = value;
  if (builder.dialect.nativeHalf) return builder.compute('toHalf', 'i32', value.lanes, [value]);
  const word = value.bitcast();
  const magnitude = word.and(MAGNITUDE);
  // Below 2⁻¹⁴ a half is a whole multiple of 2⁻²⁴.
  const multiple = magnitude.bitcast().mul(2 ** 24);
  const normal = shiftRounding(magnitude.sub(REBIAS), 13).min(0x7c00);
  const number = magnitude.lt(113 << 23).select(multiple.round().convert('i32'), normal);
  return magnitude.gt(F32_INFINITY).select(0x7e00, number).or(word.shiftRightUnsigned(16).and(0x8000));
}

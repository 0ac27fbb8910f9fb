/**
 * What the maths functions share: polynomials, and access to the bits of either float type.
 *
 * The functions have to hold on every target, so they do not count on `fma` rounding once unless the dialect says so,
 * and they split numbers by masking bits, where a shader compiler would fold (x + c) − c away.
 */
import type { Value } from '../value.ts';

export type ByType<T> = Readonly<Record<'f32' | 'f64', T>>;

const SIGN_BIT = 1 << 31;
/** Fraction bits in a float's leading word. */
export const WORD_FRACTION_BITS: ByType<number> = { f32: 23, f64: 20 };
export const EXPONENT_BIAS: ByType<number> = { f32: 127, f64: 1023 };

/** The choice for the type of `x`. */
export function forType<T>(x: Value, choices: ByType<T>): T {
  return x.type === 'f64' ? choices.f64 : choices.f32;
}

/** Horner's rule, with the lowest power first. */
export function polynomial(x: Value, coefficients: readonly number[]): Value {
  let sum = x.like(coefficients[coefficients.length - 1]);
  for (let power = coefficients.length - 2; power >= 0; power--) sum = x.fma(sum, coefficients[power]);
  return sum;
}

/** The 32 bits that hold the sign and the exponent. */
export function leadingWord(x: Value): Value {
  return x.type === 'f64' ? x.highWord() : x.bitcast();
}

/** The first 12 bits of an f32 or 21 of an f64, so that the product of two such parts is exact. */
export function upperPart(x: Value): Value {
  return x.type === 'f64' ? x.highWord().fromHighWord() : x.bitcast().and(-0x1000).bitcast();
}

/** Negates `x` where the top bit of `word` is set. */
export function flipSign(x: Value, word: Value): Value {
  const sign = word.and(SIGN_BIT);
  if (x.type === 'f32') return x.bitcast().xor(sign).bitcast();
  return x.mul(sign.or(EXPONENT_BIAS.f64 << WORD_FRACTION_BITS.f64).fromHighWord());
}

/** `usual`, but `exact()` in the lanes of `mask`. Only a vector with such a lane pays for it. */
export function patched(usual: Value, mask: Value, exact: () => Value): Value {
  const result = usual.builder.variable(usual);
  usual.builder.branch(mask.anyLane(), () => result.set(mask.select(exact(), usual)));
  return result;
}

/** eˣ = 2ⁿ × eʳ, where n is the whole number nearest x / ln 2 and r = x − n ln 2 is small enough for a polynomial. */
import type { Value } from '../value.ts';
import { EXP, EXPM1 } from './coefficients.ts';
import { type ByType, EXPONENT_BIAS, forType, polynomial, WORD_FRACTION_BITS } from './float.ts';

/** ln 2 in two parts. The first is short, so its product with any exponent is exact. */
export const LN2: ByType<readonly [number, number]> = {
  f32: [0.693115234375, 3.1946184945309415e-5],
  f64: [0.6931471803691238, 1.9082149292705877e-10],
};

/** Here n is minus the bias, and 2ⁿ is built as zero. So results too small to be normal mostly flush. */
const UNDERFLOW: ByType<number> = { f32: -88, f64: -709 };

/** Adding this rounds an f32 to a whole number, and leaves that number plus the bias in the lowest bits. */
const ROUNDER = 1.5 * 2 ** 23 + EXPONENT_BIAS.f32;

interface Octave {
  readonly n: Value;
  /** 2ⁿ */
  readonly scale: Value;
}

/**
 * With `capped`, n stops at the largest exponent. r then grows past its usual range: `EXP` is fitted as far as the
 * result is finite, and beyond that it overflows as it should.
 */
function nearestOctave(x: Value, capped: boolean): Octave {
  const bias = forType(x, EXPONENT_BIAS);
  const toExponent = (biased: Value): Value => biased.shiftLeft(forType(x, WORD_FRACTION_BITS));
  const cap = (value: Value, origin: number): Value => (capped ? value.min(origin + bias) : value);
  // Targets with a true fma also keep the order of operations, so the rounder can be taken off again.
  if (x.type === 'f32' && x.builder.dialect.fusedMultiplyAdd) {
    const rounded = cap(x.fma(Math.LOG2E, ROUNDER), ROUNDER);
    return { n: rounded.sub(ROUNDER), scale: toExponent(rounded.bitcast()).bitcast() };
  }
  const n = cap(x.mul(Math.LOG2E).round(), 0);
  if (x.type === 'f32') return { n, scale: toExponent(n.add(ROUNDER).bitcast()).bitcast() };
  return { n, scale: toExponent(n.add(2 ** WORD_FRACTION_BITS.f64 + bias).highWord()).fromHighWord() };
}

function remainder(x: Value, n: Value): Value {
  const [high, low] = forType(x, LN2);
  return n.fma(-low, n.fma(-high, x));
}

function expNearZero(r: Value): Value {
  return polynomial(r, [1, ...forType(r, EXP)]);
}

/** Two factors of eˣ, so that a caller can fuse their product with an addition. */
export function expFactors(x: Value): [Value, Value] {
  const bounded = x.maxNaN(forType(x, UNDERFLOW));
  const { n, scale } = nearestOctave(bounded, true);
  return [expNearZero(remainder(bounded, n)), scale];
}

export function exp(x: Value): Value {
  const [fraction, scale] = expFactors(x);
  return fraction.mul(scale);
}

/** e^(high + low), where the sum is finite and holds more bits than one float. */
export function expOfSum(high: Value, low: Value): Value {
  const sum = high.add(low);
  const { n, scale } = nearestOctave(sum, true);
  const result = expNearZero(remainder(high, n).add(low)).mul(scale);
  return sum.lt(forType(sum, UNDERFLOW)).select(0, result);
}

/** eˣ − 1, accurate near zero too, for |x| ≤ 80. */
export function expm1(x: Value): Value {
  const { n, scale } = nearestOctave(x, false);
  const r = remainder(x, n);
  const nearZero = r.mul(r).fma(polynomial(r, forType(x, EXPM1)), r);
  return nearZero.fma(scale, scale.sub(1));
}

/** xʸ, with the special cases of C for floats and those of PyTorch for integers. */
import type { Value } from '../value.ts';
import { expOfSum } from './exponential.ts';
import { flipSign, leadingWord, patched, upperPart } from './float.ts';
import { extendedLog, isUnusual, isZero } from './logarithm.ts';

/** Whole exponents up to this are multiplied out: faster, and exact where it can be, but each step adds a rounding. */
export const MOST_MULTIPLIED = 10;
/** An even number so large that any base but ±1 overflows or vanishes. It stands in for all larger exponents. */
const SATURATING_EXPONENT = 2 ** 64;
/** Beyond this, eˣ overflows in either type. */
const OVERFLOWING_LOG = 710;

/** For an i32 `exponent` ≥ 0. */
function bySquaring(base: Value, exponent: Value): Value {
  const { builder } = base;
  const [product, square, bits] = [base.like(1), base, exponent].map((value) => builder.variable(value));
  builder.loop(0, 31, 1, () => {
    product.set(bits.and(1).eq(0).select(product, product.mul(square)));
    bits.set(bits.shiftRight(1));
    const finished = bits.gt(0).anyLane().not();
    builder.branch(finished, () => builder.break());
    square.set(square.mul(square));
  });
  return product;
}

/** Wraps. A negative exponent truncates to 0, unless the base is ±1. */
function integerPower(x: Value, y: Value): Value {
  const negative = y.lt(0);
  const power = bySquaring(x, negative.select(y.and(1), y));
  return negative.and(x.abs().ne(1)).select(0, power);
}

/** e^(y ln x) for finite x > 0. The exponential magnifies the error of the product, so that is carried in two parts. */
function positivePower(x: Value, y: Value): Value {
  const [logHigh, logLow] = extendedLog(x);
  const upperY = upperPart(y);
  const high = upperY.mul(logHigh);
  const low = y.sub(upperY).fma(logHigh, y.mul(logLow));
  return high.gt(OVERFLOWING_LOG).select(Infinity, expOfSum(high, low));
}

/** For y ≠ 0. `magnitude` is |x|ʸ, wherever x is finite and not zero. */
function specialPower(x: Value, y: Value, magnitude: Value): Value {
  const infinite = x.abs().eq(Infinity);
  const extreme = infinite.or(isZero(x));
  const limit = infinite.xor(leadingWord(y).lt(0)).select(x.like(Infinity), 0);
  const unsigned = extreme.select(limit, magnitude);

  const whole = y.floor().eq(y);
  const half = y.mul(0.5);
  const odd = whole.and(half.floor().ne(half));
  const signed = odd.select(flipSign(unsigned, leadingWord(x)), unsigned);
  const complex = leadingWord(x).lt(0).and(whole.or(extreme).not());
  const unknown = x.isNaN().or(y.isNaN());
  const one = x.eq(1).and(x.isNaN().not());
  return one.select(1, complex.or(unknown).select(Number.NaN, signed));
}

/** Positive bases take no branch, so that the long chains of several vectors overlap. */
export function pow(base: Value, exponent: Value): Value {
  const lanes = Math.max(base.lanes, exponent.lanes);
  const [x, y] = [base.splat(lanes), exponent.splat(lanes)];
  if (x.type === 'i32') return integerPower(x, y);
  const magnitude = positivePower(x.abs(), y.max(-SATURATING_EXPONENT).min(SATURATING_EXPONENT));
  const special = isUnusual(x).or(y.isNaN());
  const general = patched(magnitude, special, () => specialPower(x, y, magnitude));
  const count = y.max(0).min(MOST_MULTIPLIED).floor();
  const multiplied = count.eq(y).and(y.isNaN().not());
  return patched(general, multiplied, () => bySquaring(x, multiplied.select(count, 0).convert('i32')));
}

/** ln x = e ln 2 + ln m, where x = 2ᵉ × m with m in [√½, √2), and ln m = 2 atanh s for s = (m − 1) / (m + 1). */
import type { Value } from '../value.ts';
import { ATANH, ATANH_TAIL } from './coefficients.ts';
import { LN2 } from './exponential.ts';
import { EXPONENT_BIAS, forType, leadingWord, patched, polynomial, upperPart, WORD_FRACTION_BITS } from './float.ts';

/** The leading words of √½. */
const SQRT_HALF = { f32: 0x3f3504f3, f64: 0x3fe6a09e };
const F32_SMALLEST_NORMAL = 0x00800000;
/** The leading words from the smallest normal up to infinity or, for f64, up to where 2⁻ᵉ stops being normal. */
const USUAL_WORDS = { f32: [F32_SMALLEST_NORMAL, 0x7f800000], f64: [0x00100000, 0x7fd00000] };
/** An f32 subnormal is its bits, read as an integer, times two to this power. */
const F32_SUBNORMAL_EXPONENT = -149;
/** An f64 is first moved this many octaves towards 1, which leaves both it and 2⁻ᵉ normal. */
const F64_RECENTRING = 64;

interface Decomposed {
  readonly exponent: Value;
  readonly mantissa: Value;
}

function decomposeNormal(x: Value): Decomposed {
  const bits = forType(x, WORD_FRACTION_BITS);
  if (x.type === 'f32') {
    const offset = x.bitcast().sub(SQRT_HALF.f32);
    const fraction = offset.and((1 << bits) - 1);
    return { exponent: offset.shiftRight(bits).convert('f32'), mantissa: fraction.add(SQRT_HALF.f32).bitcast() };
  }
  const exponent = x.highWord().sub(SQRT_HALF.f64).shiftRight(bits);
  const inverse = exponent.like(EXPONENT_BIAS.f64).sub(exponent).shiftLeft(bits).fromHighWord();
  return { exponent: exponent.convert('f64'), mantissa: x.mul(inverse) };
}

/** For any finite x > 0. An f32 subnormal is read through its bits, because a shader may treat it as zero. */
function decompose(x: Value): Decomposed {
  const isF32 = x.type === 'f32';
  const small = isF32 ? x.bitcast().lt(F32_SMALLEST_NORMAL) : x.lt(1);
  const normal = isF32
    ? small.select(x.bitcast().convert('f32'), x)
    : x.mul(small.select(x.like(2 ** F64_RECENTRING), 2 ** -F64_RECENTRING));
  const [ifSmall, otherwise] = isF32 ? [F32_SUBNORMAL_EXPONENT, 0] : [-F64_RECENTRING, F64_RECENTRING];
  const { exponent, mantissa } = decomposeNormal(normal);
  return { exponent: exponent.add(small.select(x.like(ifSmall), otherwise)), mantissa };
}

/** ln(1 + f) for f in [−½, 1]. Writing 2s as f − s f keeps the division's error out of the leading term. */
export function log1p(f: Value): Value {
  const s = f.div(f.add(2));
  const square = s.mul(s);
  return s.fma(square.fma(polynomial(square, forType(f, ATANH)), f.neg()), f);
}

function logOf({ exponent, mantissa }: Decomposed): Value {
  return exponent.fma(Math.LN2, log1p(mantissa.sub(1)));
}

/** Only for numbers that are not `isUnusual`. */
export function logOfNormal(x: Value): Value {
  return logOf(decomposeNormal(x));
}

/** Whether `x` is ±0, even where subnormals compare equal to that. */
export function isZero(x: Value): Value {
  return x.type === 'f32' ? x.bitcast().shiftLeft(1).eq(0) : x.eq(0);
}

function logOfAny(x: Value): Value {
  const negative = x.type === 'f32' ? x.bitcast().lt(0) : x.lt(0);
  const positive = x
    .isNaN()
    .or(x.eq(Infinity))
    .select(x, logOf(decompose(x)));
  return isZero(x).select(-Infinity, negative.select(Number.NaN, positive));
}

/** Whether `x` is anything but a positive normal number that `decomposeNormal` takes. */
export function isUnusual(x: Value): Value {
  const [least, limit] = forType(x, USUAL_WORDS);
  // Moving the usual numbers to the bottom of the signed range lets one comparison find everything else.
  return leadingWord(x)
    .add(2 ** 31 - least)
    .gt(limit - least - 1 - 2 ** 31);
}

export function log(x: Value): Value {
  return patched(logOfNormal(x), isUnusual(x), () => logOfAny(x));
}

/**
 * ln x as [high, low], good to about eight bits more than one float holds, for finite x > 0. `high` is an `upperPart`.
 * Every large term is a product of upper parts, and so is exact with or without a fused multiply-add.
 */
export function extendedLog(x: Value): [Value, Value] {
  const { exponent, mantissa } = decompose(x);
  const f = mantissa.sub(1);
  const inverse = f.like(1).div(mantissa.add(1));
  const estimate = f.mul(inverse);
  const s = upperPart(estimate);
  // What s lacks is (f − s (2 + f)) / (2 + f), and 2 atanh has the slope 2 / (1 − s²).
  const [minusS, upperF] = [s.neg(), upperPart(f)];
  const missing = minusS.fma(f.sub(upperF), minusS.fma(upperF, s.fma(-2, f))).mul(inverse);
  const correction = missing.div(minusS.fma(estimate, 1).mul(0.5));

  const square = s.mul(s);
  const cubic = upperPart(square.mul(2 / 3));
  const cubicRest = cubic.fma(-1.5, square).mul(2 / 3);
  const series = square.mul(square).fma(polynomial(square, forType(x, ATANH_TAIL)), cubicRest);
  const [ln2High, ln2Low] = forType(x, LN2);
  const rest = exponent.fma(ln2Low, s.fma(series, correction));

  const addLargeTerms = (start: Value): Value => s.fma(cubic, s.fma(2, exponent.fma(ln2High, start)));
  const high = upperPart(addLargeTerms(rest));
  return [high, addLargeTerms(high.neg()).add(rest)];
}

/** Sine and cosine: the angle becomes a whole number of quarter turns and a remainder within ±π/4. */
import type { Value } from '../value.ts';
import { COS, SIN } from './coefficients.ts';
import { type ByType, flipSign, forType, leadingWord, polynomial, upperPart } from './float.ts';

/** π/2 in parts. All but the last are short enough to multiply exactly by the quarter turns of a `MODERATE_ANGLE`. */
const HALF_PI: ByType<readonly number[]> = {
  f32: [1.5703125, 0.0004825592041015625, 1.2665987014770508e-6, 9.920935796805404e-10],
  f64: [1.5707963109016418, 1.5893254712295857e-8, 6.123233995736766e-17],
};
const MODERATE_ANGLE: ByType<number> = { f32: 1e5, f64: 2e8 };

/** The first 1,120 bits after the point of 1 / 2π, in hexadecimal. */
const TURNS_PER_RADIAN = [
  '28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba82746487',
  '3f877ac72c4a69cfba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603',
  'fbcbc462d6829b47db4d9fb3c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec',
].join('');

/** The widest digits whose products with both parts of a float are exact, and enough of them for the largest float. */
const DIGITS: ByType<{ bits: number; count: number }> = { f32: { bits: 12, count: 14 }, f64: { bits: 21, count: 53 } };
/** Sums of multiples of this fraction of a turn are exact. */
const COARSE_TURN = 2 ** -16;
/** Once the angle has been scaled down to this, later digits no longer matter. */
const NEGLIGIBLE: ByType<number> = { f32: 2 ** -40, f64: 2 ** -70 };

/** The digit of 1 / 2π at `position`, as a float of the type of `like`. The IR has no tables, so this is a search. */
function digitAt(position: Value, like: Value): Value {
  const { bits, count } = forType(like, DIGITS);
  const all = BigInt(`0x${TURNS_PER_RADIAN}`);
  let found = like.builder.constant(like.type, 0);
  for (let place = 0; place < count; place++) {
    const digit = BigInt.asUintN(bits, all >> BigInt(4 * TURNS_PER_RADIAN.length - bits * (place + 1)));
    found = position.eq(place).select(Number(digit), found);
  }
  return found;
}

/**
 * [quarter turns, remainder] of an angle of any size, after Payne and Hanek: a long multiplication by 1 / 2π whose
 * partial products are exact, so that each can drop its whole turns before they are added.
 */
function reduceHuge(angle: Value): [Value, Value] {
  const { builder } = angle;
  const { bits, count } = forType(angle, DIGITS);
  const upper = upperPart(angle);
  // Shader compilers reorder products. So the scale is applied a round ahead, or the digit might come first and overflow,
  // and it does not look constant, or the scales of all rounds might be folded into one that underflows.
  const scale = angle.min(2 ** -bits);
  const parts = [upper, angle.sub(upper)].map((part) => builder.variable(part.mul(scale)));
  const [coarse, fine] = [builder.variable(angle.like(0)), builder.variable(angle.like(0))];
  builder.loop(0, count, 1, (position) => {
    const digit = digitAt(position, angle);
    for (const part of parts) {
      const turns = part.mul(digit);
      const fraction = turns.sub(turns.round());
      const steps = fraction.mul(1 / COARSE_TURN).round();
      coarse.set(steps.fma(COARSE_TURN, coarse));
      fine.set(fine.add(steps.fma(-COARSE_TURN, fraction)));
    }
    const finished = parts[0].gt(forType(angle, NEGLIGIBLE)).anyLane().not();
    builder.branch(finished, () => builder.break());
    for (const part of parts) part.set(part.mul(scale));
  });
  const quarters = coarse.mul(4).round();
  const turns = quarters.fma(-0.25, coarse).add(fine);
  return [quarters, turns.mul(2 * Math.PI)];
}

/** sin(r + quarters × π/2), for an i32 `quarters` and |r| ≤ π/4. */
export function sineInQuadrant(quarters: Value, r: Value): Value {
  const square = r.mul(r);
  const sine = r.mul(square).fma(polynomial(square, forType(r, SIN)), r);
  const cosine = polynomial(square, [1, ...forType(r, COS)]);
  return flipSign(quarters.and(1).eq(0).select(sine, cosine), quarters.shiftLeft(30));
}

/** [quarter turns as i32, remainder] of an angle ≥ 0. */
function reduce(angle: Value): [Value, Value] {
  const { builder } = angle;
  const nearest = angle.mul(2 / Math.PI).round();
  const quarters = builder.variable(nearest);
  const r = builder.variable(forType(angle, HALF_PI).reduce((rest, part) => nearest.fma(-part, rest), angle));
  const huge = angle.gt(forType(angle, MODERATE_ANGLE));
  builder.branch(huge.anyLane(), () => {
    const [exactQuarters, exactR] = reduceHuge(angle);
    quarters.set(huge.select(exactQuarters, quarters));
    r.set(huge.select(exactR, r));
  });
  return [quarters.convert('i32'), r];
}

export function sin(x: Value): Value {
  return flipSign(sineInQuadrant(...reduce(x.abs())), leadingWord(x));
}

export function cos(x: Value): Value {
  const [quarters, r] = reduce(x.abs());
  return sineInQuadrant(quarters.add(1), r);
}

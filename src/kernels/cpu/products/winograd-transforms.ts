/**
 * Winograd's minimal filtering along one axis: `outputs` results of a 3-tap filter from `outputs` + 2 products.
 *
 * Filter and data are evaluated as polynomials at 0, at pairs ±p and at infinity, multiplied there, and interpolated.
 * Each pair shares its even and its odd terms.
 */
import type { Value } from '../../../ir/value.ts';

export const TAPS = 3;

interface Transforms {
  filter(taps: readonly Value[]): Value[];
  data(inputs: readonly Value[]): Value[];
  result(products: readonly Value[]): Value[];
}

/** Near-reciprocal points round several times less than the textbook 1 and 2, and these are exact in binary. */
const INNER = 0.625;
const OUTER = 1.5;

/** The filter at ±`point`, divided by that point's distances to all the others. */
function filterPair([g0, g1, g2]: readonly Value[], point: number, distances: number): Value[] {
  const even = g2.fma(point ** 2 / distances, g0.mul(1 / distances));
  return [g1.fma(point / distances, even), g1.fma(-point / distances, even)];
}

const TWO_OUTPUTS: Transforms = {
  filter: (taps) => [taps[0], ...filterPair(taps, 1, 2), taps[2]],
  data: ([d0, d1, d2, d3]) => [d0.sub(d2), d2.add(d1), d2.sub(d1), d3.sub(d1)],
  result: ([zero, plus, minus, infinity]) => [zero.add(plus.add(minus)), infinity.add(plus.sub(minus))],
};

const FOUR_OUTPUTS: Transforms = {
  filter: (taps) => [
    taps[0].mul(1 / (INNER * OUTER) ** 2),
    ...filterPair(taps, INNER, 2 * INNER ** 2 * (INNER ** 2 - OUTER ** 2)),
    ...filterPair(taps, OUTER, 2 * OUTER ** 2 * (OUTER ** 2 - INNER ** 2)),
    taps[2],
  ],
  data([d0, d1, d2, d3, d4, d5]) {
    const end = (low: Value, middle: Value, high: Value): Value =>
      low.fma((INNER * OUTER) ** 2, middle.fma(-(INNER ** 2 + OUTER ** 2), high));
    const pair = (point: number, other: number): Value[] => {
      const [even, odd] = [d2.fma(-(other ** 2), d4), d1.fma(-(other ** 2), d3)];
      return [odd.fma(point, even), odd.fma(-point, even)];
    };
    return [end(d0, d2, d4), ...pair(INNER, OUTER), ...pair(OUTER, INNER), end(d1, d3, d5)];
  },
  result([zero, innerPlus, innerMinus, outerPlus, outerMinus, infinity]) {
    const [innerEven, innerOdd] = [innerPlus.add(innerMinus), innerPlus.sub(innerMinus)];
    const [outerEven, outerOdd] = [outerPlus.add(outerMinus), outerPlus.sub(outerMinus)];
    return [
      zero.add(innerEven).add(outerEven),
      innerOdd.fma(INNER, outerOdd.mul(OUTER)),
      innerEven.fma(INNER ** 2, outerEven.mul(OUTER ** 2)),
      innerOdd.fma(INNER ** 3, outerOdd.fma(OUTER ** 3, infinity)),
    ];
  },
};

export type PatchSize = 2 | 4;

export const TRANSFORMS: Readonly<Record<PatchSize, Transforms>> = { 2: TWO_OUTPUTS, 4: FOUR_OUTPUTS };

export function pointsOf(patch: PatchSize): number {
  return (patch + TAPS - 1) ** 2;
}

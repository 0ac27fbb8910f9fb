/** Seeded test data, and the arbitraries for shapes. */
import fc from 'fast-check';
import { DTYPES, FLOATS, isFloat, sizeOf } from '../oracle/dense.ts';
import { oracle } from '../oracle/reference.ts';
import { SEED } from './settings.ts';

/** Marsaglia's xorshift, in (0, 1). */
export function randomStream(seed: number) {
  let state = Math.imul(seed + 1, 0x9e3779b1) ^ Math.imul(SEED, 0x85ebca6b) || 1;
  return () => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) / 2 ** 32;
  };
}

export const pick = (random: () => number, choices) => choices[Math.floor(random() * choices.length)];

const SPECIALS = [Number.NaN, Infinity, -Infinity];
const EDGES = [...SPECIALS, 0, -0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, 255, 256, 2 ** 31, -(2 ** 31), 65520];
const bell = (random) => 2 * (random() + random() + random()) - 3;

/** Each makes one element of a tensor that has `size` of them. */
const DISTRIBUTIONS = {
  normal: bell,
  positive: (random) => 0.5 + random(),
  wide: (random) => bell(random) * 10 ** (12 * random() - 6),
  tiny: (random) => bell(random) * 1e-17,
  /** A mean far from zero, which defeats the one-pass formula for variance. */
  offset: (random) => 1000 + bell(random),
  ties: (random) => Math.floor(5 * random()) - 2,
  /** A few NaNs and infinities, so that most outputs stay finite. */
  special: (random, size) => (random() * size < 2 ? pick(random, SPECIALS) : bell(random)),
  edges: (random) => (random() < 0.4 ? pick(random, EDGES) : bell(random) * 10 ** (4 * random() - 2)),
};

export type Distribution = keyof typeof DISTRIBUTIONS;

/** An oracle tensor of random values. Integers are small, but for `wide` and `edges`, where they span their range. */
export function sample(shape: number[], dtype = 'f32', distribution: Distribution = 'normal', seed = 0) {
  const size = sizeOf(shape);
  const random = randomStream(seed * 7919 + size);
  const spans = distribution === 'wide' || distribution === 'edges';
  const integer = () => (spans && random() < 0.5 ? (random() * 2 ** 32) | 0 : Math.round(3 * bell(random)));
  const mask = { bool: 1, u8: 255, i32: -1 }[dtype] as number;
  const draw = isFloat(dtype) ? DISTRIBUTIONS[distribution] : () => integer() & mask;
  const values = new Float64Array(size);
  for (let at = 0; at < size; at++) values[at] = draw(random, size);
  return oracle.tensor(values, shape, dtype);
}

/** Repeats `values` to a length that has a vector body and a tail on every device. */
export const padded = (values: number[]) => Array.from({ length: 1027 }, (_, at) => values[at % values.length]);

export const lengths = fc.constantFrom(1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 33, 64, 67, 129);
export const lengthsOrZero = fc.oneof({ arbitrary: lengths, weight: 15 }, { arbitrary: fc.constant(0), weight: 1 });

export function shapes(minLength = 0, length = lengthsOrZero) {
  return fc.array(length, { minLength, maxLength: 4 }).filter((shape) => sizeOf(shape) <= 20_000);
}

export const dtypes = fc.constantFrom('f32', 'f32', ...DTYPES);
export const floats = fc.constantFrom('f32', 'f32', 'f32', ...FLOATS);
export const seeds = fc.noShrink(fc.nat(9999));

/** Ways for a tensor of a given shape to lie in memory: the shape that is stored, and the view that is taken of it. */
const LAYOUTS = {
  contiguous: (shape) => [shape, (x) => x],
  transposed: (shape) => [shape.toReversed(), (x) => x.transpose()],
  swapped: (shape) =>
    shape.length < 2 ? [shape, (x) => x] : [shape.toSpliced(-2, 2, shape.at(-1), shape.at(-2)), (x) => x.T],
  inset: (shape) => [
    shape.map((n) => n + 2),
    (x) =>
      x.slice(
        shape.map(() => 1),
        shape.map((n) => n + 1),
      ),
  ],
  strided: (shape) => {
    const by = shape.map((_, axis) => (axis === shape.length - 1 ? 2 : 1));
    const stored = shape.map((n, axis) => n * by[axis]);
    return [
      stored,
      (x) =>
        x.slice(
          shape.map(() => 0),
          stored,
          by,
        ),
    ];
  },
  reversed: (shape) => [
    shape,
    (x) =>
      x.slice(
        shape.map(() => -1),
        shape.map((n) => -n - 1),
        shape.map(() => -1),
      ),
  ],
  broadcast: (shape) => [shape.map((n, axis) => (axis % 2 ? n : 1)), (x) => x.broadcastTo(shape)],
};

export const layouts = fc.constantFrom('contiguous', 'contiguous', ...Object.keys(LAYOUTS));

/** An input for `check` that the computation sees through a view. */
export function viewed(layout: string, shape: number[], dtype?: string, distribution?: Distribution, seed?: number) {
  const [stored, view] = LAYOUTS[layout](shape);
  return Object.assign(sample(stored, dtype, distribution, seed), { view });
}

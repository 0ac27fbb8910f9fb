import fc from 'fast-check';
import { it } from 'vitest';
import { FLOATS } from '../oracle/dense.ts';
import { layouts, lengthsOrZero, sample, seeds, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const product = (a, b) => a.matmul(b);
const types = fc.constantFrom('f32', 'f32', 'f32', 'i32', ...FLOATS);
const sizes = fc.tuple(lengthsOrZero, lengthsOrZero, lengthsOrZero);
const BATCHES = [
  [[], []],
  [[], []],
  [[3], []],
  [[], [2]],
  [[3], [3]],
  [[2, 1], [3]],
];

await onEveryDevice((device) => {
  it('multiplies views of any shape, batch and dtype', () =>
    device.forAll(
      50,
      {
        sizes,
        batch: fc.constantFrom(...BATCHES),
        vector: fc.constantFrom('', '', '', '', 'a', 'b', 'ab'),
        dtype: types,
        layout: fc.tuple(layouts, layouts),
        data: fc.constantFrom('normal', 'positive', 'special'),
        seed: seeds,
      },
      ({ sizes: [m, k, n], batch, vector, dtype, layout, data, seed }) => {
        const a = viewed(layout[0], vector.includes('a') ? [k] : [...batch[0], m, k], dtype, data, seed);
        const b = viewed(layout[1], vector.includes('b') ? [k] : [...batch[1], k, n], dtype, data, seed + 1);
        return device.check([a, b], product);
      },
    ));

  it('gives the same under each candidate, with a fused epilogue and reused weights', () =>
    device.forAll(
      8,
      { sizes, dtype: types, layout: layouts, seed: seeds },
      ({ sizes: [m, k, n], dtype, layout, seed }) =>
        device.checkCandidates(
          [sample([m, k], dtype, 'normal', seed), viewed(layout, [k, n], dtype), sample([n], dtype)],
          (x, weights, bias) => x.matmul(weights).add(bias).relu(),
          { reuse: true },
        ),
    ));

  it('multiplies a matrix by its own transpose', () =>
    device.checkCandidates([sample([67, 131])], (x) => [x.matmul(x.T), x.T.matmul(x)], { reuse: true }));

  it('promotes mixed operands, and wraps integers', async () => {
    await device.check([sample([9, 17], 'u8'), sample([17, 5])], product);
    await device.check([sample([9, 17], 'f16'), sample([17, 5], 'bf16')], product);
    await device.check([sample([19, 17], 'i32', 'wide'), sample([17, 35], 'i32', 'wide')], product);
  });
});

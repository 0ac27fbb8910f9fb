import fc from 'fast-check';
import { expect, it } from 'vitest';
import { oracle } from '../oracle/reference.ts';
import { dtypes, layouts, lengths, lengthsOrZero, padded, sample, seeds, shapes, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const data = fc.constantFrom('normal', 'positive', 'ties', 'special', 'offset');

await onEveryDevice((device) => {
  it.each(['sum', 'mean', 'norm', 'var', 'std', 'max', 'min'])('takes the %s over any axes', (op) =>
    device.forAll(
      16,
      {
        shape: shapes(0, op === 'max' || op === 'min' ? lengths : lengthsOrZero),
        chosen: fc.nat(15),
        keepDims: fc.boolean(),
        dtype: dtypes,
        layout: layouts,
        data,
        seed: seeds,
      },
      ({ shape, chosen, keepDims, dtype, layout, data, seed }) => {
        const axes = [...shape.keys()].filter((axis) => (chosen >> axis) & 1);
        const axis = axes.length > 1 ? axes : axes.map((only) => only - shape.length)[0];
        return device.check([viewed(layout, shape, dtype, data, seed)], (x) => x[op](axis, { keepDims }));
      },
    ),
  );

  it.each(['argmax', 'argmin'])('%s takes the first of ties, and NaN before any number', (op) =>
    device.forAll(
      20,
      { shape: shapes(1, lengths), axis: fc.option(fc.nat(3)), dtype: dtypes, layout: layouts, data, seed: seeds },
      ({ shape, axis, dtype, layout, data, seed }) =>
        device.check([viewed(layout, shape, dtype, data, seed)], (x) =>
          x[op](axis === null ? undefined : axis % shape.length),
        ),
    ),
  );

  it('never drops a NaN, wherever it lies', async () => {
    const { tensor } = device.runtime;
    for (const extend of [(values) => values, padded]) {
      expect(
        await tensor(extend([Number.NaN, -1, 2]))
          .relu()
          .toArray(),
      ).toEqual(extend([Number.NaN, 0, 2]));
      const values = extend([1, 2, 3]);
      for (const place of [0, 1, values.length >> 1, values.length - 1]) {
        await device.check([oracle.tensor(values.with(place, Number.NaN))], (x) => [
          x.max(),
          x.min(),
          x.argmax(),
          x.argmin(),
        ]);
      }
    }
  });

  it('finds the best among values that are all as bad as can be', async () => {
    await device.check([oracle.tensor(padded([-Infinity]))], (x) => [x.max(), x.argmax(), x.neg().argmin()]);
    await device.check([oracle.tensor(padded([-(2 ** 31)]), [1027], 'i32')], (x) => [x.max(), x.argmax()]);
  });

  it('wraps integer sums', () => device.check([sample([3, 1027], 'i32', 'wide')], (x) => [x.sum(), x.sum(0)]));

  it('keeps a long sum of equal terms accurate', async () => {
    const length = 3_000_017;
    const terms = device.runtime.tensor(new Float32Array(2 * length).fill(0.1), [length, 2]);
    const sums = [...(await terms.sum(0).data()), (await terms.sum().item()) / 2];
    for (const sum of sums) expect(Math.abs(sum / (length * Math.fround(0.1)) - 1)).toBeLessThan(1e-5);
  });

  it.each([
    [[400_009], 0, 'f32'],
    [[3, 70_001], 1, 'f32'],
    [[70_001, 3], 0, 'f32'],
    [[70_001, 3], 1, 'f32'],
    [[523, 389], 0, 'bf16'],
    [[523, 389], 1, 'f64'],
    [[17, 301, 37], 1, 'f32'],
  ])('reduces a large %j along %i in %s under each candidate', async (shape, axis, dtype) => {
    await device.checkCandidates([sample(shape, dtype, 'positive')], (x) => x.sum(axis), { label: 'sum' });
    await device.checkCandidates([sample(shape, dtype, 'ties')], (x) => x.argmax(axis), { label: 'argmax' });
    await device.checkCandidates([sample(shape, dtype, 'special')], (x) => x.min(axis), { label: 'min' });
  });
});

import fc from 'fast-check';
import { expect, it } from 'vitest';
import { IndexError } from '../../src/core/errors.ts';
import { oracle } from '../oracle/reference.ts';
import { dtypes, layouts, lengths, randomStream, sample, seeds, shapes, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const tensors = { shape: shapes(1), dtype: dtypes, layout: layouts, seed: seeds };
const perAxis = (each) => fc.array(each, { minLength: 4, maxLength: 4 });
const inputOf = ({ layout, shape, dtype, seed }) => viewed(layout, shape, dtype, 'edges', seed);

function indicesInto(length: number, shape: number[]) {
  const random = randomStream(length);
  return oracle.tensor(
    sample(shape).values.map(() => Math.floor(2 * length * random()) - length),
    shape,
    'i32',
  );
}

await onEveryDevice((device) => {
  it('transposes and reshapes views', () =>
    device.forAll(25, { ...tensors, order: fc.shuffledSubarray([0, 1, 2, 3], { minLength: 4 }) }, (given) => {
      const axes = given.order.filter((axis) => axis < given.shape.length);
      return device.check([inputOf(given)], (x) => [
        x.transpose(axes),
        x.unsqueeze(-1).flatten(),
        x.reshape([1, ...x.shape.toReversed()]).squeeze(0),
      ]);
    }));

  it('slices as Python does', () => {
    const ends = fc.integer({ min: -20, max: 40 });
    return device.forAll(
      25,
      { ...tensors, cuts: perAxis(fc.tuple(ends, ends, fc.constantFrom(1, 1, 2, 3, -1, -2))) },
      (given) => {
        const cuts = given.cuts.slice(0, given.shape.length);
        return device.check([inputOf(given)], (x) => x.slice(...[0, 1, 2].map((part) => cuts.map((cut) => cut[part]))));
      },
    );
  });

  it('pads', () =>
    device.forAll(15, { ...tensors, widths: perAxis(fc.tuple(fc.nat(2), fc.nat(3))) }, (given) =>
      device.check([inputOf(given)], (x) =>
        x.pad(given.widths.slice(0, given.shape.length), { value: given.seed % 2 }),
      ),
    ));

  it('concatenates and stacks', () =>
    device.forAll(15, { ...tensors, along: fc.nat(3), extra: fc.nat(9) }, (given) => {
      const axis = given.along % given.shape.length;
      const other = sample(given.shape.with(axis, given.extra), given.dtype);
      return device.check([inputOf(given), other], (x, y, { concat, stack }) => [
        concat([x, y, x], axis),
        stack([x, x.abs()], axis),
      ]);
    }));

  it('concatenates more tensors than a kernel can bind', () => {
    const parts = Array.from({ length: 40 }, (_, seed) => sample([3, 1 + (seed % 3)], 'u8', 'wide', seed));
    return device.check(parts, (...all) => all.pop().concat(all, 1));
  });

  it('splits', async () => {
    const parts = device.runtime.arange(12).reshape([2, 6]).split(3, 1);
    expect(parts).toHaveLength(3);
    expect(await parts[2].toArray()).toEqual([
      [4, 5],
      [10, 11],
    ]);
  });

  it('takes along any axis, counting negative indices from the end', () =>
    device.forAll(
      20,
      { ...tensors, shape: shapes(1, lengths), along: fc.nat(3), picked: fc.array(fc.nat(5), { maxLength: 2 }) },
      (given) => {
        const axis = given.along % given.shape.length;
        return device.check([inputOf(given), indicesInto(given.shape[axis], given.picked)], (x, indices) =>
          x.take(indices, axis),
        );
      },
    ));

  it('takes a few slices of a permuted view, and names that view when an index is out of range', async () => {
    for (const picked of [[], [2], [2, 1]]) {
      await device.check([sample([9, 10, 11]), indicesInto(9, picked)], (x, indices) =>
        [0, 1, 2].map((axis) => x.transpose([2, 0, 1]).take(indices, axis)),
      );
    }
    await expect(device.runtime.ones([3, 8]).T.take([8], 0).data()).rejects.toThrow('axis 0 of [8, 3]');
  });

  it('takes many rows and many elements under each candidate', () =>
    device.checkCandidates([sample([301, 301]), indicesInto(301, [523])], (x, indices) => [
      x.take(indices, 0),
      x.take(indices, 1),
    ]));

  it.each([3, -4, 2 ** 31 - 1])('reports the index %i as out of range, given or computed', async (index) => {
    const { tensor } = device.runtime;
    const indices = tensor([0, index], [2], 'i32');
    for (const each of [indices, indices.neg().neg()]) {
      await expect(async () => tensor([1, 2, 3]).take(each, 0).data()).rejects.toThrow(IndexError);
    }
  });

  it('broadcasts an empty axis', async () => {
    const { zeros, ones } = device.runtime;
    const sum = zeros([2, 0]).add(ones([2, 1]));
    expect(sum.shape).toEqual([2, 0]);
    expect(await sum.toArray()).toEqual([[], []]);
  });

  it('creates constants, ranges and identities', async () => {
    const { full, arange, eye } = device.runtime;
    expect(await full([1027], 7, 'u8').data()).toEqual(new Uint8Array(1027).fill(7));
    expect(await full([3], 0.1, 'bf16').toArray()).toEqual(new Array(3).fill(0.10009765625));
    expect(await arange(1027).toArray()).toEqual([...new Array(1027).keys()]);
    expect(await eye(33).data()).toEqual(new Float32Array(33 * 33).map((_, at) => Number(at % 34 === 0)));
  });
});

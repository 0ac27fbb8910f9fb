import fc from 'fast-check';
import { expect, it } from 'vitest';
import { DTYPES, isFloat } from '../oracle/dense.ts';
import { dtypes, layouts, sample, seeds, shapes, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const UNARY = ['neg', 'abs', 'floor', 'round', 'relu', 'sqrt', 'not'];
const BINARY = [
  'add',
  'sub',
  'mul',
  'div',
  'pow',
  'maximum',
  'minimum',
  'eq',
  'ne',
  'lt',
  'le',
  'gt',
  'ge',
  'and',
  'or',
];
const REFUSE_BOOL = ['neg', 'sub', 'pow'];
const accepts = (op, ...types) => !REFUSE_BOOL.includes(op) || !types.includes('bool');

await onEveryDevice((device) => {
  it.each(DTYPES)('runs every operation on %s, edge values included', async (dtype) => {
    const inputs = [sample([1027], dtype, 'edges', 1), sample([1027], dtype, 'edges', 2)];
    for (const op of UNARY) if (accepts(op, dtype)) await device.check([inputs[0]], (x) => x[op](), op);
    for (const op of BINARY) if (accepts(op, dtype)) await device.check(inputs, (x, y) => x[op](y), op);
    await device.check([sample([1027], 'bool'), ...inputs], (mask, x, y, { where }) => where(mask, x, y), 'where');
  });

  it.each(DTYPES)('casts %s to every dtype: truncating, saturating, and rounding to even', async (from) => {
    const x = sample([1027], from, 'edges');
    for (const to of DTYPES) await device.check([x], (x) => x.cast(to), `cast to ${to}`);
  });

  it('promotes as PyTorch does', async () => {
    const { zeros } = device.runtime;
    for (const [a, b, result] of [
      ['bool', 'u8', 'u8'],
      ['u8', 'i32', 'i32'],
      ['i32', 'f16', 'f16'],
      ['u8', 'bf16', 'bf16'],
      ['f16', 'bf16', 'f32'],
      ['i32', 'f32', 'f32'],
      ['f32', 'f64', 'f64'],
    ]) {
      expect(zeros([1], b).add(zeros([1], a)).dtype).toBe(result);
      await device.check([sample([67], a, 'edges', 1), sample([67], b, 'edges', 2)], (x, y) => x.add(y));
    }
  });

  it.each(DTYPES.slice(1))('gives a number the dtype %s, where that can hold it', (dtype) =>
    device.check([sample([67], dtype)], (x) => [
      x.add(3),
      x.mul(1 / 255),
      x.div(2),
      x.pow(2),
      x.pow(7),
      x.gt(0.5),
      x.clip(1, 2),
    ]),
  );

  it('broadcasts views of any shape and dtype', () =>
    device.forAll(
      60,
      {
        shape: shapes(),
        stretched: fc.nat(255),
        op: fc.constantFrom('add', 'mul', 'div', 'maximum', 'lt'),
        types: fc.tuple(dtypes, dtypes),
        layout: fc.tuple(layouts, layouts),
        seed: seeds,
      },
      ({ shape, stretched, op, types, layout, seed }) => {
        const inputs = [0, 1].map((side) => {
          const own = shape.map((length, axis) => (((stretched >> (2 * axis)) & 3) === side ? 1 : length));
          return viewed(layout[side], own.slice(side * (seed % 2)), types[side], 'normal', seed + side);
        });
        return device.check(inputs, (x, y) => x[op](y));
      },
    ));

  it.each(['u8', 'bool', 'f16'])('turns narrow elements of %s, in squares and in tiles', async (dtype) => {
    for (const shape of [
      [37, 19],
      [523, 271],
    ]) {
      const inputs = [viewed('swapped', shape, dtype, 'edges'), sample([shape[0], 1], dtype, 'edges', 1)];
      await device.check(inputs, (x, y) => [x, x.maximum(y), x.le(y).or(x), x.max(0), x.min(1)]);
    }
  });

  it.each([
    ['contiguous', [300_007], 'f32'],
    ['swapped', [515, 389], 'f32'],
    ['transposed', [5, 131, 259], 'f16'],
    ['inset', [40_009, 3], 'u8'],
    ['swapped', [259, 263], 'f64'],
    ['swapped', [515, 261], 'bf16'],
  ])('runs a large %s %j of %s under each candidate', (layout, shape, dtype) =>
    device.checkCandidates([viewed(layout, shape, dtype), sample(shape.slice(-1), dtype)], (x, y) =>
      isFloat(dtype) ? x.mul(y).add(1).relu() : x.mul(y).add(1),
    ),
  );
});

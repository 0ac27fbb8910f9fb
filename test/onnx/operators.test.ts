import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { arange, tensor, zeros } from '../../src/node.ts';
import { run, runAll } from './models.ts';
import { f32, i64, TYPE } from './writer.ts';

const INT64_MAX = 2n ** 63n - 1n;
const counting = (...shape: number[]) => arange(shape.reduce((a, b) => a * b)).reshape(shape);
const ints = (values: number[]) => tensor(Int32Array.from(values));
const near = (values: number[]) => values.map((value) => expect.closeTo(value, 5));

describe('integers', () => {
  it('divides towards zero, exactly, over the whole range', async () => {
    const edges = [-(2 ** 31), 2 ** 31 - 1, 2 ** 24 + 1, -(2 ** 30), 1, -1, 3, -7];
    const pairs = [
      ...edges.flatMap((a) => edges.map((b) => [a, b])),
      ...fc.sample(fc.tuple(fc.integer(), fc.integer()), { numRuns: 2000, seed: 1 }),
    ].filter(([a, b]) => b !== 0 && a / b !== 2 ** 31);
    const [a, b] = [0, 1].map((side) => ints(pairs.map((pair) => pair[side])));
    expect(await run({ a, b }, (m) => m.op('Div', ['a', 'b']))).toEqual(pairs.map(([x, y]) => (x / y) | 0));
  });

  it.each([
    [TYPE.u8, [200, 44, 255, 255, 0]],
    [TYPE.i8, [-56, 44, -1, -1, 0]],
  ])('keeps the low bits in a narrowing cast, folded or not', async (to, expected) => {
    const values = [200, 300, -1, 2 ** 31 - 1, -(2 ** 31)];
    const both = await runAll({ x: ints(values) }, (m) => ['x', i64(values)].map((x) => m.op('Cast', [x], { to })));
    expect(both).toEqual([expected, expected]);
  });

  it('folds int64 arithmetic exactly', async () => {
    const difference = (m) => m.op('Sub', [m.op('Div', [i64(INT64_MAX), i64(3)]), i64(INT64_MAX / 3n - 5n)]);
    expect(await run({}, difference)).toBe(5);
  });

  it('refuses an int64 that must become a tensor and does not fit', async () => {
    await expect(run({ x: ints([1]) }, (m) => m.op('Add', ['x', i64(2n ** 40n)]))).rejects.toThrow(
      /Add.*does not fit i32/,
    );
  });

  it('takes the ends of int64 as no bound', async () => {
    expect(await run({ x: ints([-3, 4]) }, (m) => m.op('Clip', ['x', i64(0), i64(INT64_MAX)]))).toEqual([0, 4]);
  });

  it('truncates a mean', async () => {
    expect(await run({ x: ints([-3, -4]) }, (m) => m.op('ReduceMean', ['x']))).toEqual([-3]);
  });
});

describe('folded and computed operators agree', () => {
  const values = [0, 1, 2, 3, 4, 5];
  it.each([
    [
      'Slice',
      [i64([1]), i64([INT64_MAX]), i64([1])],
      {},
      [
        [1, 2],
        [4, 5],
      ],
    ],
    [
      'Slice',
      [i64([-1]), i64([-INT64_MAX]), i64([-1]), i64([-2])],
      {},
      [
        [2, 0],
        [5, 3],
      ],
    ],
    ['Slice', [i64([-9]), i64([-9]), i64([1]), i64([-1])], {}, [[0], [3]]],
    ['Slice', [i64([0]), i64([INT64_MAX]), i64([0]), i64([INT64_MAX])], {}, [[0, 1, 2]]],
    ['Gather', [i64([-1, 0], [1, 2])], { axis: 1 }, [[[2, 0]], [[5, 3]]]],
    [
      'Transpose',
      [],
      {},
      [
        [0, 3],
        [1, 4],
        [2, 5],
      ],
    ],
    [
      'Concat',
      [i64([8, 9], [2, 1])],
      { axis: -1 },
      [
        [0, 1, 2, 8],
        [3, 4, 5, 9],
      ],
    ],
    [
      'Tile',
      [i64([1, 2])],
      {},
      [
        [0, 1, 2, 0, 1, 2],
        [3, 4, 5, 3, 4, 5],
      ],
    ],
    [
      'Expand',
      [i64([1, 1, 1])],
      {},
      [
        [
          [0, 1, 2],
          [3, 4, 5],
        ],
      ],
    ],
    ['Flatten', [], { axis: 2 }, values.map((value) => [value])],
    [
      'Max',
      [i64([1, 1, 4]), i64(2)],
      {},
      [
        [2, 2, 4],
        [3, 4, 5],
      ],
    ],
    [
      'Mod',
      [i64([4, -3, -2])],
      {},
      [
        [0, -2, 0],
        [3, -2, -1],
      ],
    ],
    [
      'Trilu',
      [i64(1)],
      {},
      [
        [0, 1, 2],
        [0, 0, 5],
      ],
    ],
    ['Pad', [i64([0, -1, -1, 2])], { mode: 'edge' }, [[1, 2, 2, 2]]],
  ])('%s', async (operator, rest, attributes, expected) => {
    const build = (m) => ['x', i64(values, [2, 3])].map((x) => m.op(operator, [x, ...rest], attributes));
    expect(await runAll({ x: ints(values).reshape([2, 3]) }, build)).toEqual([expected, expected]);
  });
});

describe('early opsets', () => {
  const x = counting(1, 2, 2);
  it.each([
    ['Slice', { starts: [1], ends: [9], axes: [2] }, [[[1], [3]]]],
    [
      'Clip',
      { min: { float: 1 }, max: { float: 2 } },
      [
        [
          [1, 1],
          [2, 2],
        ],
      ],
    ],
    [
      'Pad',
      { pads: [0, 0, 1, 0, 0, 0], value: 0.5 },
      [
        [
          [0.5, 0, 1],
          [0.5, 2, 3],
        ],
      ],
    ],
    [
      'Squeeze',
      { axes: [0] },
      [
        [0, 1],
        [2, 3],
      ],
    ],
    ['ReduceSum', { axes: [1, -1], keepdims: 0 }, [6]],
    ['TopK', { k: 1 }, [[[1], [3]]]],
    ['Softmax', {}, [[near([0.032059, 0.087144]), near([0.236883, 0.643914])]]],
  ])('%s', async (operator, attributes, expected) => {
    expect(await run({ x }, (m) => m.op(operator, ['x'], attributes), 9)).toEqual(expected);
  });

  it('normalises each position apart when batch norm is not spatial', async () => {
    const [scale, zero, one] = [
      [1, 2, 3, 4],
      [0, 0, 0, 0],
      [1, 1, 1, 1],
    ].map((values) => f32(values, [2, 2]));
    const build = (m) =>
      m.op('BatchNormalization', ['x', scale, zero, zero, one], { spatial: 0, epsilon: { float: 0 } });
    expect(await run({ x }, build, 7)).toEqual([
      [
        [0, 2],
        [6, 12],
      ],
    ]);
  });
});

describe('windows', () => {
  it('convolves in one dimension, with groups, dilation and uneven padding', async () => {
    const build = (m) =>
      m.op('Conv', ['x', f32([1, 10, 2, 0], [2, 1, 2]), f32([0, 1])], { group: 2, dilations: [2], pads: [1, 0] });
    expect(await run({ x: counting(1, 2, 4) }, build)).toEqual([
      [
        [10, 20, 31],
        [1, 9, 11],
      ],
    ]);
  });

  it.each([
    [
      0,
      [
        [
          [
            [0, 1],
            [3, 4],
          ],
          [
            [6, 7],
            [9, 10],
          ],
        ],
      ],
    ],
    [
      1,
      [
        [
          [
            [0, 2],
            [1, 3],
          ],
          [
            [6, 8],
            [7, 9],
          ],
        ],
      ],
    ],
  ])('gives the positions of maxima in storage order %i, never in the padding', async (order, expected) => {
    const attributes = { kernel_shape: [2, 2], strides: [1, 2], pads: [0, 1, 1, 0], storage_order: order };
    const [, positions] = await runAll({ x: counting(1, 2, 2, 3).neg() }, (m) =>
      m.node('MaxPool', ['x'], ['v', 'i'], attributes),
    );
    expect(positions).toEqual(expected);
  });
});

it('still squares and roots when ReduceL2 has no axes to reduce', async () => {
  expect(await run({ x: tensor([-3, 4]) }, (m) => m.op('ReduceL2', ['x'], { noop_with_empty_axes: 1 }))).toEqual([
    3, 4,
  ]);
});

it('takes a 0 in a shape literally under allowzero', async () => {
  const build = (m) => m.op('Shape', [m.op('Reshape', ['x', i64([3, 0])], { allowzero: 1 })]);
  expect(await run({ x: zeros([0, 2]) }, build)).toEqual([3, 0]);
});

import { DTYPES, isFloat, isHalf } from '../../../src/core/dtype.ts';
import { contiguous } from '../../../src/core/layout.ts';
import { sizeOf } from '../../../src/core/shape.ts';
import type { Formula, ReduceOp } from '../../../src/graph/step.ts';
import { base, type Case, indicesOf, mapStep, type Random, values, view } from './steps.ts';

const EXTENTS = [2, 3, 3, 4, 5, 7, 8, 10, 16, 17, 33, 64, 67, 131, 300, 1027, 4099, 70_001];

function shapeOf(random: Random, rank: number, most = 100_000): number[] {
  for (;;) {
    const shape = Array.from({ length: rank }, () => random.of(EXTENTS));
    if (sizeOf(shape) <= most) return shape;
  }
}

function operand(random: Random, shape: number[], dtype: (typeof DTYPES)[number], input: number, special = false) {
  const { length, ...layout } = view(random, shape);
  const data = values(random, dtype, length, special);
  const term = { kind: 'load' as const, dtype, input, ...layout };
  return { dtype, length, data, term, points: indicesOf(shape, layout).map((index) => data[index]) };
}

function rowsOf(points: number[], length: number) {
  return Array.from({ length: points.length / length }, (_, row) => points.slice(row * length, (row + 1) * length));
}

const total = (row: number[]) => row.reduce((a, b) => a + b);
const largest = (row: number[]) => row.reduce((a, b) => Math.max(a, b));
const smallest = (row: number[]) => row.reduce((a, b) => Math.min(a, b));
const REDUCE: Record<ReduceOp, (row: number[]) => number> = {
  sum: total,
  max: largest,
  min: smallest,
  argmax: (row) => row.findIndex(Object.is.bind(null, largest(row))),
  argmin: (row) => row.findIndex(Object.is.bind(null, smallest(row))),
};

function map(random: Random): Case {
  const shape = shapeOf(random, 1 + random.below(4));
  const dtype = random.of(DTYPES);
  const [a, b] = [0, 1].map((input) => operand(random, shape, dtype, input));
  const formula: Formula = [a.term, b.term, { kind: 'apply', op: 'maximum', args: [0, 1], dtype }];
  const expected = a.points.map((value, at) => Math.max(value, b.points[at]));
  return { step: mapStep(shape, formula, [a, b]), inputs: [a.data, b.data], expected };
}

function concat(random: Random): Case {
  const [rows, columns] = shapeOf(random, 2);
  const a = operand(random, [rows, columns], 'i32', 0);
  const pieces = [
    { shape: [rows, columns], formula: [a.term], target: { strides: [columns + 1, 1], offset: 0 } },
    {
      shape: [rows],
      formula: [{ kind: 'position', dtype: 'i32', strides: [5], offset: 3 }] as const,
      target: { strides: [columns + 1], offset: columns },
    },
  ];
  const expected = rowsOf(a.points, columns).flatMap((row, at) => [...row, 3 + 5 * at]);
  return {
    step: { kind: 'map', ...base([a], { dtype: 'i32', length: expected.length }), pieces },
    inputs: [a.data],
    expected,
  };
}

function stack(random: Random): Case {
  const shape = shapeOf(random, 1 + random.below(2), 30_000);
  const [count, dtype] = [random.of([2, 3, 4, 5]), random.of(DTYPES)];
  const parts = Array.from({ length: count }, (_, input) => operand(random, shape, dtype, input));
  const strides = contiguous(shape).strides.map((stride) => stride * count);
  const pieces = parts.map(({ term }, offset) => ({ shape, formula: [term], target: { strides, offset } }));
  const expected = parts[0].points.flatMap((_, at) => parts.map(({ points }) => points[at]));
  const step = { kind: 'map' as const, ...base(parts, { dtype, length: expected.length }), pieces };
  return { step, inputs: parts.map(({ data }) => data), expected };
}

function reduce(random: Random): Case {
  const shape = [...(random.below(4) ? [] : [1]), ...shapeOf(random, 2 + random.below(2), 300_000)];
  const cut = 1 + random.below(shape.length - 1);
  const [outer, inner] = [shape.slice(0, cut), shape.slice(cut)];
  const op = random.of(['sum', 'max', 'min', 'argmax', 'argmin'] as const);
  const a = operand(
    random,
    shape,
    random.of(op === 'sum' ? (['f32', 'f64', 'i32'] as const) : DTYPES),
    0,
    op !== 'sum',
  );
  const dtype = op.startsWith('arg') ? 'i32' : a.dtype;
  const formula: Formula = [a.term, { kind: 'reduce', op, args: [0], dtype }];
  const expected = rowsOf(a.points, sizeOf(inner)).map(REDUCE[op]);
  const common = base([a], { dtype, length: expected.length });
  return { step: { kind: 'reduce', ...common, outer, inner, formula, perElement: false }, inputs: [a.data], expected };
}

function softmax(random: Random): Case {
  const shape = shapeOf(random, 2 + random.below(2), 60_000);
  const cut = 1 + random.below(shape.length - 1);
  const [outer, inner] = [shape.slice(0, cut), shape.slice(cut)];
  const dtype = random.of(['f32', 'f64'] as const);
  const a = operand(random, shape, dtype, 0);
  const perElement = random.below(3) > 0;
  const formula: Formula = [
    a.term,
    { kind: 'reduce', op: 'max', args: [0], dtype },
    { kind: 'apply', op: 'sub', args: [0, 1], dtype },
    { kind: 'apply', op: 'exp', args: [2], dtype },
    { kind: 'reduce', op: 'sum', args: [3], dtype },
    { kind: 'apply', op: 'div', args: perElement ? [3, 4] : [1, 4], dtype },
  ];
  const expected = rowsOf(a.points, sizeOf(inner)).flatMap((row) => {
    const top = largest(row);
    const terms = row.map((value) => Math.exp(value - top));
    const sum = total(terms);
    return perElement ? terms.map((term) => term / sum) : [top / sum];
  });
  const step = {
    kind: 'rows' as const,
    ...base([a], { dtype, length: expected.length }),
    outer,
    inner,
    formula,
    perElement,
  };
  return { step, inputs: [a.data], expected, tolerance: 1e-5 };
}

function pool(random: Random): Case {
  const pair = (options: number[]) => [random.of(options), random.of(options)] as const;
  const window = {
    size: pair([1, 2, 2, 3, 3, 9, 18]),
    stride: pair([1, 1, 2, 2, 3, 5]),
    dilation: pair([1, 1, 1, 2]),
    padding: random.below(3) ? pair([0, 1, 1, 4]) : pair([0]),
  };
  const imageShape = [
    random.of([1, 2]),
    random.of([1, 3]),
    random.of([1, 3, 7, 20]),
    random.of([1, 3, 7, 20, 57, 4500]),
  ];
  const extent = (axis: number) =>
    Math.floor(
      (imageShape[2 + axis] + 2 * window.padding[axis] - (window.size[axis] - 1) * window.dilation[axis] - 1) /
        window.stride[axis],
    ) + 1;
  const outputShape = [imageShape[0], imageShape[1], extent(0), extent(1)];
  if (outputShape.some((size) => size < 1) || sizeOf(outputShape) * sizeOf(window.size) > 500_000) return pool(random);
  const op = random.of(['max', 'sum'] as const);
  const from = random.of(op === 'max' ? DTYPES : DTYPES.filter(isFloat));
  const dtype = op === 'sum' && isHalf(from) ? 'f32' : from;
  const data = values(random, from, sizeOf(imageShape), true);
  const lowest = isFloat(dtype) ? -Infinity : dtype === 'i32' ? -(2 ** 31) : 0;
  const taps = (axis: number, at: number) =>
    Array.from(
      { length: window.size[axis] },
      (_, tap) => at * window.stride[axis] + tap * window.dilation[axis] - window.padding[axis],
    ).filter((position) => position >= 0 && position < imageShape[2 + axis]);
  const expected = indicesOf(outputShape, contiguous(outputShape)).map((flat) => {
    const [plane, row, column] = [
      Math.floor(flat / extent(0) / extent(1)),
      Math.floor(flat / extent(1)) % extent(0),
      flat % extent(1),
    ];
    const seen = taps(0, row).flatMap((y) =>
      taps(1, column).map((x) => data[(plane * imageShape[2] + y) * imageShape[3] + x]),
    );
    return REDUCE[op]([op === 'sum' ? 0 : lowest, ...seen]);
  });
  const common = base([{ dtype: from, length: data.length }], { dtype, length: expected.length });
  return {
    step: {
      kind: 'pool',
      ...common,
      op,
      image: 0,
      imageShape,
      outputShape,
      window,
      epilogue: [{ kind: 'anchor', dtype }],
    },
    inputs: [data],
    expected,
  };
}

function take(random: Random): Case {
  const [length, count] = shapeOf(random, 2, 3000);
  const [outer, inner, dtype] = [random.of([1, 3]), random.of([1, 1, 2, 3, 8, 13, 131]), random.of(DTYPES)];
  const data = values(random, dtype, outer * length * inner);
  const indices = Array.from({ length: count }, () => random.below(2 * length + 4) - length - 2);
  const clamped = indices.map((index) => Math.min(length - 1, Math.max(0, index < 0 ? index + length : index)));
  const expected = rowsOf(data, length * inner).flatMap((plane) =>
    clamped.flatMap((at) => plane.slice(at * inner, (at + 1) * inner)),
  );
  const common = base(
    [
      { dtype, length: data.length },
      { dtype: 'i32', length: count },
    ],
    { dtype, length: expected.length },
  );
  return {
    step: { kind: 'take', ...common, source: 0, indices: 1, outer, length, inner },
    inputs: [data, indices],
    expected,
  };
}

function topK(random: Random): Case {
  const [rows, length, dtype] = [
    random.of([1, 1, 3]),
    random.of([1, 5, 33, 1027, 1027, 30_000, 70_001]),
    random.of(DTYPES),
  ];
  const [k, isLargest] = [Math.min(length, random.of([1, 2, 10, 100, 3000, 70_001])), random.below(2) === 0];
  const data = values(random, dtype, rows * length, true);
  const level = (value: number) => (Number.isNaN(value) ? 2000 : Math.max(-1000, Math.min(1000, value)));
  const expected = rowsOf(data.map(level), length).flatMap((row) =>
    [...row.keys()].sort((a, b) => (isLargest ? row[b] - row[a] : row[a] - row[b])).slice(0, k),
  );
  const common = base([{ dtype, length: data.length }], { dtype: 'i32', length: rows * k });
  return { step: { kind: 'topK', ...common, rows, length, k, largest: isLargest }, inputs: [data], expected };
}

export const CASES = { map, concat, stack, reduce, softmax, pool, take, topK };

/** Random programs, in which each move builds on earlier results, so that the fuser meets sharing and every mixture. */
import fc from 'fast-check';
import { sizeOf } from '../oracle/dense.ts';
import { floats, lengths, sample, seeds } from './inputs.ts';

const LARGEST_RESULT = 30_000;

/** `y` cut or stretched so that it broadcasts against `x`. */
function fitted(y, { shape }) {
  const flat = y.flatten();
  for (let first = 0; ; first++) {
    const tail = shape.slice(first);
    if (sizeOf(tail) <= flat.shape[0]) return flat.slice([0], [sizeOf(tail)]).reshape(tail);
  }
}

const like = (y, x) => (String(y.shape) === String(x.shape) ? y : fitted(y, x));
const unary = (op) => [op, (x) => x[op]()];
const binary = (op) => [op, (x, y) => x[op](like(y, x))];
const reducing = (op) => [op, (x, _, axis) => x[op](axis, { keepDims: true })];
const onAxis = (x, axis, value, others) => x.shape.map((length, at) => (at === axis ? value : (others ?? length)));

/** Each takes two earlier results, an axis of the first, and the library. Results keep at least two axes. */
const MOVES = Object.fromEntries([
  ...['neg', 'abs', 'relu', 'tanh', 'sigmoid', 'gelu', 'sin', 'floor', 'layerNorm'].map(unary),
  ...['add', 'sub', 'mul', 'maximum'].map(binary),
  ...['sum', 'mean', 'max', 'var'].map(reducing),
  ...Object.entries({
    scale: (x, _, axis) => x.mul(0.5).add(axis),
    divide: (x, y) => x.div(like(y, x).abs().add(1)),
    choose: (x, y, _, { where }) => where(x.gt(0.25), x, like(y, x)),
    throughHalf: (x) => x.tanh().cast('f16').cast(x.dtype),
    throughInteger: (x) => x.clip(-9, 9).cast('i32').mul(3).cast(x.dtype),
    centre: (x, _, axis) => x.sub(x.mean(axis, { keepDims: true })),
    softmax: (x, _, axis) => x.softmax(axis),
    dropAxis: (x, _, axis) => x.sum(axis).unsqueeze(0),
    swap: (x) => x.T,
    transpose: (x) => x.transpose(),
    reshape: (x, _, axis) => x.reshape([x.shape[axis], -1]),
    broadcast: (x) => (x.shape.length < 4 ? x.broadcastTo([2, ...x.shape]) : x),
    halve: (x, _, axis) => x.slice(onAxis(x, axis, x.shape[axis] >> 1, 0), x.shape),
    reverse: (x, _, axis) =>
      x.slice(onAxis(x, axis, -1, 0), onAxis(x, axis, -x.shape[axis] - 1), onAxis(x, axis, -2, 1)),
    pad: (x, _, axis) => x.pad(onAxis(x, axis, [1, 2], [0, 0])),
    concat: (x, y, axis, { concat }) => concat([x, like(y, x).broadcastTo(x.shape)], axis),
    take: (x, _, axis, { tensor }) => x.take(tensor([-1, 0, x.shape[axis] >> 1], [3], 'i32'), axis),
    gram: (x) => (sizeOf(x.shape) * x.shape.at(-2) > 50 * LARGEST_RESULT ? x : x.matmul(x.T).mul(1 / 64)),
    project: (x, y) => x.matmul(fitted(y, { shape: [x.shape.at(-1), 5] }).broadcastTo([x.shape.at(-1), 5])),
    pool: (x) => x.reshape([1, -1, ...x.shape.slice(-2)]).maxPool2d(2, { padding: 1 }),
  }),
]);

export const programs = {
  shape: fc.array(lengths, { minLength: 2, maxLength: 3 }).filter((shape) => sizeOf(shape) <= 5000),
  moves: fc.array(
    fc.tuple(fc.constantFrom(...Object.keys(MOVES)), fc.constantFrom(1, 1, 1, 2, 3), fc.nat(20), fc.nat(3)),
    { minLength: 1, maxLength: 10, size: 'max' },
  ),
  dtype: floats,
  seed: seeds,
};

/** The inputs and the computation. An intermediate result is read as well, after the last one. */
export function caseOf({ shape, moves, dtype, seed }) {
  const inputs = [0, 1, 2].map((offset) => sample(shape, dtype, 'normal', seed + offset));
  const compute = (a, b, c, library) => {
    const results = [a, b, c];
    for (const [name, back, other, axis] of moves) {
      const x = results.at(-back);
      const result = MOVES[name](x, results[other % results.length], axis % x.shape.length, library);
      if (sizeOf(result.shape) <= LARGEST_RESULT) results.push(result);
    }
    return [results.at(-1), results.at(-2)];
  };
  return [inputs, compute];
}

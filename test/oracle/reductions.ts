/** Reductions, and the operations that work on whole rows. */
import {
  asFloat,
  blank,
  type Dense,
  ifFinite,
  isFloat,
  likeBound,
  put,
  roundoff,
  sizeOf,
  smallestNormal,
} from './dense.ts';
import { axisOf, reshape, transpose } from './views.ts';

type Row = Float64Array;

/** Kahan's summation, so that the oracle can judge long f64 sums. */
function total(row: Row) {
  let [sum, lost] = [0, 0];
  for (const value of row) {
    const next = sum + (value - lost);
    lost = ifFinite(next, next - sum - (value - lost));
    sum = next;
  }
  return sum;
}

const largest = (row: Row) => row.reduce((a, b) => Math.max(a, b), -Infinity);
const worst = (errors: Row) => Math.max(largest(errors), 0);
const magnitude = (row: Row) => total(row.map(Math.abs));

/** NaN comes before every number, and ties keep their order. */
function descending(a: number, b: number) {
  return Number(Number.isNaN(b)) - Number(Number.isNaN(a)) || Number(b > a) - Number(b < a);
}

const firstBest = (row: Row) => row.reduce((best, value, at) => (descending(value, row[best]) < 0 ? at : best), 0);

/** The bounds of the stable formulas, in roundoffs. PyTorch's own errors reach about half of these. */
const MEAN_ROUNDOFFS = 8;
const ROW_ROUNDOFFS = 24;

function sum(row: Row, errors: Row, dtype: string) {
  if (!isFloat(dtype)) return [row.reduce((a, b) => (a + b) | 0, 0), total(errors)];
  const value = total(row);
  return [value, total(errors) + ifFinite(value, likeBound(1e-5, dtype) * magnitude(row))];
}

/** `shift` is how far the computed mean, and any one element, may be off. */
function moments(row: Row, errors: Row, dtype: string) {
  const mean = total(row) / row.length;
  const variance = total(row.map((value) => (value - mean) ** 2)) / row.length;
  const drift = ifFinite(variance, (MEAN_ROUNDOFFS * roundoff(dtype) * magnitude(row)) / row.length);
  const carried = worst(errors);
  const own = ROW_ROUNDOFFS * roundoff(dtype) * variance + 2 * carried * Math.sqrt(variance);
  return { mean, variance, shift: drift + 2 * carried, error: ifFinite(variance, own) + (drift + carried) ** 2 };
}

function squareRoot([value, error]: number[], dtype: string) {
  const root = Math.sqrt(value);
  const carried = Math.max(Math.sqrt(value + error) - root, root - Math.sqrt(Math.max(value - error, 0)));
  return [root, Number.isFinite(root) ? carried + 8 * roundoff(dtype) * root : error];
}

function variance(row: Row, errors: Row, dtype: string) {
  const found = moments(row, errors, dtype);
  return [found.variance, found.error];
}

const same = (dtype: string) => dtype;
const position = (row: Row, errors: Row) => [firstBest(row), worst(errors) === 0 ? 0 : Infinity];

/** For each: the dtype of its result, and [value, error] of a row. */
export const REDUCTIONS = {
  sum: [(dtype) => (isFloat(dtype) ? dtype : 'i32'), sum],
  mean: [asFloat, (row, errors, dtype) => sum(row, errors, dtype).map((part) => part / row.length)],
  max: [same, (row, errors) => [largest(row), worst(errors)]],
  min: [same, (row, errors) => [-largest(row.map((value) => -value)), worst(errors)]],
  norm: [
    asFloat,
    (row, errors, dtype) => {
      const squares = row.map((value) => value * value);
      const carried = errors.map((error, at) => error && error * (2 * Math.abs(row[at]) + error));
      return squareRoot(sum(squares, carried, dtype), dtype);
    },
  ],
  var: [asFloat, variance],
  std: [asFloat, (row, errors, dtype) => squareRoot(variance(row, errors, dtype), dtype)],
  argmax: [() => 'i32', position],
  argmin: [
    () => 'i32',
    (row, errors) =>
      position(
        row.map((value) => -value),
        errors,
      ),
  ],
};

/** Moves `axes` to the end, turns each row into `length` pairs of [value, error], and moves the axes back. */
function overRows(x: Dense, axes: number[], dtype: string, length: number, transform): Dense {
  const kept = x.shape.map((_, axis) => axis).filter((axis) => !axes.includes(axis));
  const order = [...kept, ...axes];
  const moved = transpose(x, order);
  const outer = kept.map((axis) => x.shape[axis]);
  const width = sizeOf(axes.map((axis) => x.shape[axis]));
  const result = blank([...outer, ...axes.map(() => length)], dtype);
  for (let row = 0; row < sizeOf(outer); row++) {
    const [values, errors] = [moved.values, moved.errors].map((all) => all.subarray(row * width, (row + 1) * width));
    const pairs = transform(values, errors);
    for (let at = 0; at < length; at++) put(result, row * length + at, pairs[at][0], pairs[at][1]);
  }
  const back = order.map((_, axis) => order.indexOf(axis));
  return transpose(result, back);
}

export function reduce(name: string, x: Dense, along?: number | number[], { keepDims = false } = {}): Dense {
  const [resultType, reduceRow] = REDUCTIONS[name];
  const dtype = resultType(x.dtype);
  const axes = [along ?? [...x.shape.keys()]].flat().map((axis) => axisOf(axis, x.shape.length));
  const result = overRows(x, axes, dtype, 1, (row, errors) => [reduceRow(row, errors, dtype)]);
  const kept = x.shape.filter((_, axis) => !axes.includes(axis));
  return keepDims ? result : reshape(result, kept);
}

export function softmax(x: Dense, along = -1, logarithm = false): Dense {
  const axis = axisOf(along, x.shape.length);
  const dtype = asFloat(x.dtype);
  return overRows(x, [axis], dtype, x.shape[axis], (row: Row, errors: Row) => {
    const peak = largest(row);
    const denominator = total(row.map((value) => Math.exp(value - peak)));
    const carried = 2 * worst(errors);
    return Array.from(row, (value) => {
      const exponent = value - peak - Math.log(denominator);
      const error = carried + ifFinite(exponent, (ROW_ROUNDOFFS - 2 * exponent) * roundoff(dtype));
      if (logarithm) return [exponent, error];
      const share = Math.exp(value - peak) / denominator;
      return [share, Number.isFinite(share) ? share * Math.expm1(error) + smallestNormal(dtype) : error];
    });
  });
}

export function layerNorm(x: Dense, options: { weight?: Dense; bias?: Dense; eps?: number } = {}): Dense {
  const { weight, bias, eps = 1e-5 } = options;
  const dtype = asFloat(x.dtype);
  return overRows(x, [x.shape.length - 1], dtype, x.shape.at(-1) as number, (row: Row, errors: Row) => {
    const { mean, variance, shift, error } = moments(row, errors, dtype);
    const deviation = Math.sqrt(variance + eps);
    const relative = error / (variance + eps) / 2 + MEAN_ROUNDOFFS * roundoff(dtype);
    return Array.from(row, (value, at) => {
      const [scale, offset] = [weight?.values[at] ?? 1, bias?.values[at] ?? 0];
      const scaled = ((value - mean) / deviation) * scale;
      const allowed = Math.abs(scaled) * relative + Math.abs((shift / deviation) * scale);
      return [scaled + offset, Number.isFinite(scaled) ? allowed + 2 * roundoff(dtype) * Math.abs(offset) : shift];
    });
  });
}

export function topK(x: Dense, k: number, { axis = -1 } = {}) {
  const best = (row: Row) => [...row.keys()].sort((a, b) => descending(row[a], row[b]));
  const axes = [axisOf(axis, x.shape.length)];
  return {
    values: overRows(x, axes, x.dtype, k, (row: Row) => best(row).map((at) => [row[at], 0])),
    indices: overRows(x, axes, 'i32', k, (row: Row) => best(row).map((at) => [at, 0])),
  };
}

/**
 * The oracle: plain float64 loops that share nothing with src/. It has the methods of `Tensor`, so that a test writes
 * its computation once and runs it on both.
 */
import { blank, convert, type Dense, gap, sizeOf, smallestNormal } from './dense.ts';
import { cast, elementwise, operandFor, RULES, where } from './elementwise.ts';
import { conv2d, matmul, pool2d } from './products.ts';
import { layerNorm, REDUCTIONS, reduce, softmax, topK } from './reductions.ts';
import { axisOf, broadcastTo, concat, pad, reshape, slice, take, transpose } from './views.ts';

const unsqueeze = (x: Dense, axis: number) => reshape(x, x.shape.toSpliced(axisOf(axis, x.shape.length + 1), 0, 1));

const OPERATIONS = {
  ...Object.fromEntries(Object.keys(RULES).map((name) => [name, (x, y) => elementwise(name, x, y)])),
  ...Object.fromEntries(
    Object.keys(REDUCTIONS).map((name) => [name, (x, axis, options) => reduce(name, x, axis, options)]),
  ),
  ...{ cast, matmul, conv2d, softmax, layerNorm, reshape, transpose, slice, broadcastTo, take, pad, unsqueeze },
  gelu: (x, options) => elementwise(options?.approximate === 'tanh' ? 'geluTanh' : 'gelu', x),
  clip: (x, low, high) => elementwise('minimum', elementwise('maximum', x, low), high),
  logSoftmax: (x, axis) => softmax(x, axis, true),
  maxPool2d: (x, size, options) => pool2d('max', x, size, options),
  avgPool2d: (x, size, options) => pool2d('average', x, size, options),
  squeeze: (x, axis) => reshape(x, x.shape.toSpliced(axis, 1)),
  flatten: (x) => reshape(x, [sizeOf(x.shape)]),
};

export class Reference implements Dense {
  shape: number[];
  dtype: string;
  values: Float64Array;
  errors: Float64Array;

  constructor({ shape, dtype, values, errors }: Dense) {
    this.shape = shape;
    this.dtype = dtype;
    this.values = values;
    this.errors = errors;
  }

  get T() {
    return new Reference(transpose(this, [...this.shape.slice(2).keys(), -1, -2]));
  }

  topK(k: number, options?: { axis?: number }) {
    const { values, indices } = topK(this, k, options);
    return { values: new Reference(values), indices: new Reference(indices) };
  }

  /** Says where `actual` leaves the bounds, if it does. */
  mismatch(actual: ArrayLike<number>): string | undefined {
    const { values, errors, dtype } = this;
    if (actual.length !== values.length) return `${actual.length} elements, expected ${values.length}`;
    const wrong: number[] = [];
    const tiny = smallestNormal(dtype);
    for (let at = 0; at < values.length; at++) {
      if (Math.abs(actual[at] - values[at]) <= errors[at]) continue;
      if (gap(actual[at], values[at]) === 0 || !Number.isFinite(errors[at])) continue;
      const flushed = actual[at] === 0 && Math.abs(values[at]) - errors[at] < tiny;
      if (!flushed) wrong.push(at);
    }
    if (wrong.length === 0) return undefined;
    const first = wrong.slice(0, 4).map((at) => `[${at}] is ${actual[at]}, expected ${values[at]} ± ${errors[at]}`);
    return `${wrong.length} of ${values.length} wrong, the last at ${wrong.at(-1)}: ${first.join('; ')}`;
  }
}

for (const [name, operation] of Object.entries(OPERATIONS)) {
  Reference.prototype[name] = function (...args) {
    return new Reference(operation(this, ...args));
  };
}

/** The oracle's counterparts of a runtime's functions. */
export const oracle = {
  tensor(values: ArrayLike<number>, shape = [values.length], dtype = 'f32') {
    const result = blank(shape, dtype);
    for (let at = 0; at < values.length; at++) result.values[at] = convert(values[at], dtype);
    return new Reference(result);
  },
  where: (mask, x, y) => new Reference(where(mask, operandFor(x, y.dtype), operandFor(y, x.dtype))),
  concat: (parts, axis) => new Reference(concat(parts, axis)),
  stack: (parts, axis = 0) =>
    new Reference(
      concat(
        parts.map((part) => unsqueeze(part, axis)),
        axis,
      ),
    ),
};

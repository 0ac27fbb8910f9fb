/** Operators that make or move elements. Most work alike on tensors and on host arrays. */
import { isFloat, isHalf } from '../../core/dtype.ts';
import { ModelError, ShapeError } from '../../core/errors.ts';
import { broadcastShapes, checkShape, formatShape, type Shape, sizeOf } from '../../core/shape.ts';
import type { Tensor } from '../../runtime/tensor.ts';
import { fitsHost, HostArray } from '../host-array.ts';
import type { Value } from '../library.ts';
import { type Call, type Operators, range } from './operator.ts';

const ZERO = new HostArray('f32', [], [0]);

function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(value, high));
}

/** Takes `counts` elements along each axis, from `starts`. */
export function pick<T extends Value>(x: T, starts: readonly number[], counts: Shape, steps: readonly number[]): T {
  if (x instanceof HostArray) return x.pick(starts, counts, steps) as T;
  // An end before the first element must not count back from the last.
  const ends = starts.map((start, axis) => start + counts[axis] * steps[axis]);
  return x.slice(
    starts,
    ends.map((end, axis) => (end < 0 ? -x.shape[axis] - 1 : end)),
    steps,
  ) as T;
}

/** `count` elements along one axis, and the whole of the others. */
export function along<T extends Value>(x: T, axis: number, start: number, count: number, step = 1): T {
  const filled = (value: number): number[] => x.shape.map(() => value);
  return pick(x, filled(0).with(axis, start), x.shape.with(axis, count), filled(1).with(axis, step));
}

function reshape(call: Call): Value {
  const x = call.value(0);
  const given = call.host(1).numbers;
  const shape = call.flag('allowzero') ? given : given.map((size, axis) => (size === 0 ? x.shape[axis] : size));
  const free = shape.indexOf(-1);
  const resolved = free < 0 ? shape : shape.with(free, sizeOf(x.shape) / sizeOf(shape.with(free, 1)));
  if (!resolved.every((size) => Number.isInteger(size) && size >= 0)) {
    throw new ShapeError(`${formatShape(x.shape)} cannot become ${formatShape(given)}`);
  }
  return x.reshape(resolved);
}

/** Joins the axes before `axis` into one, and likewise the rest. */
export function asMatrix(shape: Shape, axis: number): Shape {
  return [sizeOf(shape.slice(0, axis)), sizeOf(shape.slice(axis))];
}

function flatten(call: Call): Value {
  const x = call.value(0);
  return x.reshape(asMatrix(x.shape, call.number('axis', 1) === x.shape.length ? x.shape.length : call.axis(1)));
}

function squeeze(call: Call): Value {
  const x = call.value(0);
  const axes = call.axes(call.setting('axes', 1) ?? []);
  if (axes.some((axis) => x.shape[axis] !== 1)) {
    throw new ShapeError(`axes ${axes.join(', ')} of ${formatShape(x.shape)} are not all of size 1`);
  }
  return x.reshape(x.shape.filter((size, axis) => (axes.length > 0 ? !axes.includes(axis) : size !== 1)));
}

function unsqueeze(call: Call): Value {
  const x = call.value(0);
  const given = call.requiredSetting('axes', 1);
  const shape = [...x.shape];
  for (const axis of call.axes(given, shape.length + given.length).sort((a, b) => a - b)) shape.splice(axis, 0, 1);
  return x.reshape(shape);
}

function transpose(call: Call): Value {
  const x = call.value(0);
  const axes = call.axes(call.list('perm', range(0, x.shape.length).reverse()));
  if (axes.length !== x.shape.length) throw new ShapeError(`perm must list every axis of ${formatShape(x.shape)}`);
  return x.transpose(axes);
}

function slice(call: Call): Value {
  const x = call.value(0);
  const [firsts, lasts] = [call.requiredSetting('starts', 1), call.requiredSetting('ends', 2)];
  const axes = call.axes(call.setting('axes', 3) ?? range(0, firsts.length));
  const strides = call.setting('steps', 4) ?? axes.map(() => 1);
  if ([firsts, lasts, strides].some((list) => list.length !== axes.length) || strides.includes(0)) {
    throw new ModelError('starts, ends, axes and steps must have one length, and no step may be 0');
  }
  const [starts, counts, steps] = [x.shape.map(() => 0), [...x.shape], x.shape.map(() => 1)];
  axes.forEach((axis, index) => {
    const size = x.shape[axis];
    const step = strides[index];
    const [first, last] = [firsts[index], lasts[index]].map((bound) => (bound < 0 ? bound + size : bound));
    const start = clamp(first, 0, step > 0 ? size : size - 1);
    const end = step > 0 ? clamp(last, 0, size) : clamp(last, -1, size - 1);
    counts[axis] = clamp(Math.ceil((end - start) / step), 0, size);
    if (counts[axis] > 0) starts[axis] = start;
    if (counts[axis] > 1) steps[axis] = step;
  });
  return pick(x, starts, counts, steps);
}

function split(call: Call): Value[] {
  const x = call.value(0);
  const axis = call.axis(0);
  const length = x.shape[axis];
  const parts = call.node.outputs.length;
  const even = Math.ceil(length / parts);
  const given = call.setting('split', 1);
  const sizes = given?.length ? given : range(0, parts).map((part) => clamp(length - part * even, 0, even));
  if (sizes.length !== parts || sizes.some((size) => size < 0) || sizes.reduce((a, b) => a + b) !== length) {
    throw new ShapeError(`an axis of ${length} does not split into ${parts} parts of sizes ${sizes.join(', ')}`);
  }
  let end = 0;
  return sizes.map((size) => {
    end += size;
    return along(x, axis, end - size, size);
  });
}

function broadcast(call: Call, x: Value, shape: Shape): Value {
  const staysOnHost = x instanceof HostArray && !isFloat(x.dtype) && fitsHost(shape);
  return (staysOnHost ? x : call.library.tensorOf(x)).broadcastTo(shape);
}

function expand(call: Call): Value {
  const x = call.value(0);
  const given = checkShape('Expand', call.host(1).numbers);
  const shape = broadcastShapes(x.shape, given);
  if (!shape) throw new ShapeError(`${formatShape(x.shape)} does not broadcast with ${formatShape(given)}`);
  return broadcast(call, x, shape);
}

function tile(call: Call): Value {
  const { shape } = call.value(0);
  const repeats = checkShape('Tile', call.host(1).numbers);
  if (repeats.length !== shape.length) throw new ShapeError(`repeats must cover every axis of ${formatShape(shape)}`);
  const spaced = call.value(0).reshape(shape.flatMap((size) => [1, size]));
  const repeated = shape.flatMap((size, axis) => [repeats[axis], size]);
  return broadcast(call, spaced, repeated).reshape(shape.map((size, axis) => size * repeats[axis]));
}

function constantOfShape(call: Call): Value {
  return broadcast(call, (call.values[1] ?? ZERO).reshape([]), checkShape('ConstantOfShape', call.host(0).numbers));
}

function sequence(call: Call): Value {
  const { type, dtype } = call.host(0);
  const [start, limit, delta] = range(0, 3).map((input) => call.host(input).reshape([]).values[0] as number);
  if (Number(delta) === 0) throw new ModelError('delta is 0');
  const shape = checkShape('Range', [Math.max(0, Math.ceil(Number(limit - start) / Number(delta)))]);
  const positions = (): Tensor => call.library.positions(shape[0]);
  if (isFloat(dtype)) {
    const wide = positions().cast(isHalf(dtype) ? 'f32' : dtype);
    return wide.mul(delta).add(start).cast(dtype);
  }
  if (!fitsHost(shape)) {
    // Converting the limit refuses a range that leaves i32.
    call.tensor(1);
    return positions().mul(call.tensor(2)).add(call.tensor(0));
  }
  const values = range(0, shape[0]).map((index) => BigInt(start) + BigInt(index) * BigInt(delta));
  return HostArray.of(type, shape, values);
}

function pad(call: Call): Tensor {
  const x = call.tensor(0);
  const pads = call.requiredSetting('pads', 1);
  const axes = call.axes(call.setting('axes', 3) ?? range(0, x.shape.length));
  if (pads.length !== 2 * axes.length) throw new ModelError(`${pads.length} pads do not fit ${axes.length} axes`);
  const pairs = x.shape.map((): [number, number] => [0, 0]);
  let cropped = x;
  axes.forEach((axis, index) => {
    const [before, after] = [pads[index], pads[index + axes.length]];
    pairs[axis] = [Math.max(before, 0), Math.max(after, 0)];
    if (before >= 0 && after >= 0) return;
    // A negative pad removes elements, and does so first.
    const kept = x.shape[axis] + Math.min(before, 0) + Math.min(after, 0);
    if (kept < 0) throw new ShapeError(`pads of ${before} and ${after} remove more than an axis of ${x.shape[axis]}`);
    cropped = along(cropped, axis, Math.max(-before, 0), kept);
  });
  const mode = call.choice('mode', ['constant', 'edge', 'reflect', 'wrap']);
  return cropped.pad(pairs, { mode, value: call.setting('value', 2)?.[0] ?? 0 });
}

function triangle(call: Call): Tensor {
  const { library } = call;
  const x = call.tensor(0);
  if (x.shape.length < 2) throw new ShapeError(`${formatShape(x.shape)} holds no matrix`);
  const [rows, columns] = x.shape.slice(-2);
  const diagonals = library.positions(columns).sub(library.positions(rows).reshape([rows, 1]));
  const edge = clamp(call.setting('k', 1)?.[0] ?? 0, -rows, columns);
  const kept = call.flag('upper', true) ? diagonals.ge(edge) : diagonals.le(edge);
  return library.where(kept, x, library.full([], 0, x.dtype));
}

function dropout(call: Call): Value[] {
  const x = call.value(0);
  if (call.setting('training_mode', 2)?.[0] && call.setting('ratio', 1)?.[0] !== 0) {
    throw new ModelError('training mode is not supported');
  }
  return call.wants(1) ? [x, call.library.full(x.shape, 1, call.opset < 10 ? x.dtype : 'bool')] : [x];
}

function shapeOf(call: Call): HostArray {
  const sizes = call.value(0).shape.slice(call.number('start', 0), call.number('end', Infinity));
  return HostArray.of('i64', [sizes.length], sizes);
}

export const SHAPE_OPERATORS: Operators = {
  Concat: {
    inputs: [1, Infinity],
    attributes: ['axis'],
    fold: (inputs, call) => HostArray.concat(inputs, call.axis()),
    run: (call) => call.library.concat(call.tensors(), call.axis()),
  },
  ConstantOfShape: { inputs: [1, 1], attributes: ['value'], hostInputs: [0], run: constantOfShape },
  Dropout: { inputs: [1, 3], outputs: 2, attributes: ['ratio', 'seed'], hostInputs: [1, 2], run: dropout },
  Expand: { inputs: [2, 2], hostInputs: [1], run: expand },
  Flatten: { inputs: [1, 1], attributes: ['axis'], run: flatten },
  Gather: {
    inputs: [2, 2],
    attributes: ['axis'],
    fold: ([x, indices], call) => x.take(indices, call.axis(0)),
    run: (call) => call.tensor(0).take(call.tensor(1), call.axis(0)),
  },
  Identity: { inputs: [1, 1], run: (call) => call.value(0) },
  Pad: { inputs: [1, 4], attributes: ['mode', 'pads', 'value'], hostInputs: [1, 2, 3], run: pad },
  Range: { inputs: [3, 3], attributes: ['stash_type'], hostInputs: [0, 1, 2], run: sequence },
  Reshape: { inputs: [2, 2], attributes: ['allowzero'], hostInputs: [1], run: reshape },
  Shape: { inputs: [1, 1], attributes: ['start', 'end'], run: shapeOf },
  Size: { inputs: [1, 1], run: (call) => HostArray.of('i64', [], [sizeOf(call.value(0).shape)]) },
  Slice: { inputs: [1, 5], attributes: ['starts', 'ends', 'axes'], hostInputs: [1, 2, 3, 4], run: slice },
  Split: {
    inputs: [1, 2],
    outputs: Infinity,
    attributes: ['axis', 'split', 'num_outputs'],
    hostInputs: [1],
    run: split,
  },
  Squeeze: { inputs: [1, 2], attributes: ['axes'], hostInputs: [1], run: squeeze },
  Tile: { inputs: [2, 2], hostInputs: [1], run: tile },
  Transpose: { inputs: [1, 1], attributes: ['perm'], run: transpose },
  Trilu: { inputs: [1, 2], attributes: ['upper'], hostInputs: [1], run: triangle },
  Unsqueeze: { inputs: [1, 2], attributes: ['axes'], hostInputs: [1], run: unsqueeze },
};

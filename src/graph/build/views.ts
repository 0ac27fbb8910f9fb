/** Nodes that renumber elements without copying them. */
import { ArgumentError, ShapeError } from '../../core/errors.ts';
import {
  broadcastShapes,
  checkAxis,
  checkShape,
  formatShape,
  type Shape,
  sameShape,
  sizeOf,
} from '../../core/shape.ts';
import { Node } from '../node.ts';
import { BROADCAST, operation, RESHAPE } from '../operation.ts';

export type Axes = number | readonly number[];

/** Sorted and without repeats; all of them when `axes` is absent. */
export function checkAxes(op: string, axes: Axes | undefined, shape: Shape, rank: number = shape.length): number[] {
  if (axes === undefined) return shape.map((_, axis) => axis);
  const resolved = [axes].flat().map((axis) => checkAxis(op, axis, shape, rank));
  if (new Set(resolved).size < resolved.length) {
    throw new ShapeError(`${op}: axes [${axes}] repeat an axis of shape ${formatShape(shape)}`);
  }
  return resolved.sort((a, b) => a - b);
}

/** For a shape that is known to be right. */
export function withShape(x: Node, shape: Shape): Node {
  return sameShape(x.shape, shape) ? x : new Node(RESHAPE, [x], shape, x.dtype);
}

export function reshape(x: Node, requested: Shape): Node {
  const free = Array.isArray(requested) ? requested.indexOf(-1) : -1;
  if (free >= 0 && requested.lastIndexOf(-1) > free)
    throw new ShapeError(`reshape: only one size of ${formatShape(requested)} may be -1`);
  const known = checkShape('reshape', free < 0 ? requested : requested.with(free, 1));
  const shape = free < 0 ? known : known.with(free, sizeOf(x.shape) / sizeOf(known));
  if (sizeOf(shape) !== sizeOf(x.shape) || !shape.every(Number.isInteger)) {
    throw new ShapeError(`reshape: cannot turn ${formatShape(x.shape)} into ${formatShape(requested)}`);
  }
  return withShape(x, shape);
}

export function pinned(x: Node, deviceId: string): Node {
  const node = new Node(RESHAPE, [x], x.shape, x.dtype);
  node.pin = deviceId;
  return node;
}

export function transpose(x: Node, order?: readonly number[]): Node {
  if (order !== undefined && checkAxes('transpose', order, x.shape).length !== x.shape.length) {
    throw new ShapeError(`transpose: axes [${order}] must name each axis of ${formatShape(x.shape)} once`);
  }
  const last = x.shape.length - 1;
  const axes = x.shape.map((_, axis) => (order ? checkAxis('transpose', order[axis], x.shape) : last - axis));
  const shape = axes.map((axis) => x.shape[axis]);
  const moved = axes.filter((axis) => x.shape[axis] !== 1);
  if (moved.every((axis, index) => index === 0 || moved[index - 1] < axis)) return withShape(x, shape);
  return new Node(operation({ kind: 'permute', axes }), [x], shape, x.dtype);
}

export function swapAxes(x: Node, first: number, second: number): Node {
  return transpose(
    x,
    x.shape.map((_, axis) => (axis === first ? second : axis === second ? first : axis)),
  );
}

export function broadcastTo(x: Node, requested: Shape): Node {
  const shape = checkShape('broadcastTo', requested);
  const joint = broadcastShapes(x.shape, shape);
  if (!joint || !sameShape(joint, shape)) {
    throw new ShapeError(`broadcastTo: cannot broadcast ${formatShape(x.shape)} to ${formatShape(shape)}`);
  }
  return sizeOf(shape) === sizeOf(x.shape) ? withShape(x, shape) : new Node(BROADCAST, [x], shape, x.dtype);
}

/** An absent bound reaches the end that the step points to. */
export type Bounds = readonly (number | null | undefined)[];

export function slice(x: Node, from: Bounds, to: Bounds = [], by: Bounds = []): Node {
  for (const list of [from, to, by]) {
    if (!Array.isArray(list) || list.length > x.shape.length) {
      throw new ShapeError(
        `slice: starts, ends and steps must be arrays with at most one entry per axis of ${formatShape(x.shape)}`,
      );
    }
    const bad = list.find((bound) => bound != null && (typeof bound !== 'number' || Math.trunc(bound) !== bound));
    if (bad !== undefined) throw new ArgumentError(`slice: ${String(bad)} is not a whole number`);
  }
  const starts: number[] = [];
  const steps: number[] = [];
  const shape = x.shape.map((size, axis) => {
    const step = by[axis] ?? 1;
    if (step === 0 || !Number.isFinite(step)) throw new ArgumentError(`slice: the step of axis ${axis} is ${step}`);
    const [low, high] = step > 0 ? [0, size] : [-1, size - 1];
    const clamp = (bound: number): number => Math.min(Math.max(bound < 0 ? bound + size : bound, low), high);
    const start = clamp(from[axis] ?? -step * Infinity);
    const length = Math.max(0, Math.ceil((clamp(to[axis] ?? step * Infinity) - start) / step));
    starts.push(start);
    steps.push(length > 1 ? step : 1);
    return length;
  });
  if (sameShape(shape, x.shape) && steps.every((step) => step === 1)) return x;
  return new Node(operation({ kind: 'slice', starts, steps }), [x], shape, x.dtype);
}

export function sliceAxis(x: Node, axis: number, start: number, end: number | undefined, step = 1): Node {
  const only = (bound: number | undefined): Bounds => x.shape.map((_, other) => (other === axis ? bound : undefined));
  return slice(x, only(start), only(end), only(step));
}

export function squeeze(x: Node, axes?: Axes): Node {
  const dropped = checkAxes('squeeze', axes, x.shape);
  const wide = dropped.find((axis) => x.shape[axis] !== 1);
  if (axes !== undefined && wide !== undefined) {
    throw new ShapeError(`squeeze: axis ${wide} of ${formatShape(x.shape)} does not have size 1`);
  }
  return withShape(
    x,
    x.shape.filter((size, axis) => size !== 1 || !dropped.includes(axis)),
  );
}

export function unsqueeze(x: Node, axes: Axes): Node {
  const shape = [...x.shape];
  const added = [axes].flat();
  for (const axis of checkAxes('unsqueeze', added, x.shape, shape.length + added.length)) shape.splice(axis, 0, 1);
  return withShape(x, checkShape('unsqueeze', shape));
}

export function flatten(x: Node, startAxis: number, endAxis: number): Node {
  const shape = x.shape.length === 0 ? [1] : x.shape;
  const [start, end] = [checkAxis('flatten', startAxis, shape), checkAxis('flatten', endAxis, shape)];
  if (start > end)
    throw new ShapeError(`flatten: axis ${startAxis} comes after axis ${endAxis} in ${formatShape(shape)}`);
  return withShape(x, shape.toSpliced(start, end - start + 1, sizeOf(shape.slice(start, end + 1))));
}

export function split(x: Node, parts: number | readonly number[], requestedAxis: number): Node[] {
  const axis = checkAxis('split', requestedAxis, x.shape);
  const length = x.shape[axis];
  const isCount = Number.isInteger(parts) && (parts as number) > 0 && (parts as number) <= Math.max(length, 1);
  const sizes: unknown = isCount ? Array.from({ length: parts as number }, () => length / (parts as number)) : parts;
  const isValid = Array.isArray(sizes) && sizes.every((size) => Number.isInteger(size) && size >= 0);
  if (!isValid || sizes.reduce((sum, size) => sum + size, 0) !== length) {
    const wanted = Array.isArray(parts) ? `parts of sizes ${formatShape(parts)}` : `${parts} equal parts`;
    throw new ShapeError(`split: axis ${axis} of ${formatShape(x.shape)} does not divide into ${wanted}`);
  }
  let end = 0;
  return sizes.map((size: number) => {
    end += size;
    return sliceAxis(x, axis, end - size, end);
  });
}

import { ShapeError } from './errors.ts';

export type Shape = readonly number[];

export const MAX_RANK = 32;
/** Keeps every byte offset exact in a double, with room to spare. */
const MAX_ELEMENTS = 2 ** 40;

export function sizeOf(shape: Shape): number {
  let size = 1;
  for (let axis = 0; axis < shape.length; axis++) size *= shape[axis];
  return size;
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a === b) return true;
  if (a.length !== b.length) return false;
  for (let axis = 0; axis < a.length; axis++) if (a[axis] !== b[axis]) return false;
  return true;
}

export function formatShape(shape: Shape): string {
  return `[${shape.join(', ')}]`;
}

export function ceilDivide(value: number, divisor: number): number {
  return Math.ceil(value / divisor);
}

export function roundUp(value: number, multiple: number): number {
  return ceilDivide(value, multiple) * multiple;
}

/** Returns a private copy of a shape that came from outside. */
export function checkShape(op: string, shape: Shape): Shape {
  if (!Array.isArray(shape)) throw new ShapeError(`${op}: a shape must be an array of sizes, not ${String(shape)}`);
  if (shape.length > MAX_RANK) throw new ShapeError(`${op}: rank ${shape.length} is over the limit of ${MAX_RANK}`);
  let bound = 1;
  for (const size of shape) {
    if (!Number.isInteger(size) || size < 0) {
      throw new ShapeError(`${op}: sizes must be whole numbers from 0, but the shape is ${formatShape(shape)}`);
    }
    bound *= size || 1;
  }
  if (bound > MAX_ELEMENTS) throw new ShapeError(`${op}: ${formatShape(shape)} is over the limit of 2^40 elements`);
  return shape.slice();
}

/** Resolves a negative axis. `rank` differs from the shape's where an axis is being inserted. */
export function checkAxis(op: string, axis: number, shape: Shape, rank: number = shape.length): number {
  if (!Number.isInteger(axis) || axis < -rank || axis >= rank) {
    throw new ShapeError(`${op}: axis ${String(axis)} is out of range for shape ${formatShape(shape)}`);
  }
  return axis < 0 ? axis + rank : axis;
}

/** NumPy's broadcasting rule; `undefined` when the shapes do not fit. */
export function broadcastShapes(a: Shape, b: Shape): Shape | undefined {
  if (sameShape(a, b) || b.length === 0) return a;
  if (a.length === 0) return b;
  const rank = Math.max(a.length, b.length);
  const shape: number[] = [];
  for (let back = rank; back > 0; back--) {
    const left = back > a.length ? 1 : a[a.length - back];
    const right = back > b.length ? 1 : b[b.length - back];
    if (left !== right && left !== 1 && right !== 1) return undefined;
    shape.push(left === 1 ? right : left);
  }
  return shape;
}

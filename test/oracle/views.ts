/** Rearrangements. Every one is a copy. */
import { blank, type Dense, promote, sizeOf } from './dense.ts';

export const axisOf = (axis: number, rank: number) => (axis < 0 ? axis + rank : axis);
export const stridesOf = (shape: number[]) => shape.map((_, axis) => sizeOf(shape.slice(axis + 1)));

/** Along each axis of the result, `offsets` says how far into `x` each position moves. NaN picks `fill`. */
function gather(x: Dense, offsets: number[][], fill = 0): Dense {
  const result = blank(
    offsets.map((list) => list.length),
    x.dtype,
  );
  let next = 0;
  const visit = (axis: number, from: number) => {
    if (axis < offsets.length) {
      for (const offset of offsets[axis]) visit(axis + 1, from + offset);
    } else {
      result.values[next] = Number.isNaN(from) ? fill : x.values[from];
      result.errors[next++] = Number.isNaN(from) ? 0 : x.errors[from];
    }
  };
  visit(0, 0);
  return result;
}

function steps(count: number, stride: number, first = 0) {
  const list = new Array<number>(count);
  for (let at = 0; at < count; at++) list[at] = first + at * stride;
  return list;
}

const offsetsOf = ({ shape }: Dense) => stridesOf(shape).map((stride, axis) => steps(shape[axis], stride));

export function reshape(x: Dense, shape: number[]): Dense {
  const known = sizeOf(shape.filter((length) => length !== -1));
  return { ...x, shape: shape.map((length) => (length === -1 ? x.values.length / known : length)) };
}

export function transpose(x: Dense, axes = x.shape.map((_, axis) => axis).reverse()): Dense {
  if (axes.every((axis, at) => axis === at)) return x;
  const offsets = offsetsOf(x);
  const permuted = axes.map((axis) => offsets[axisOf(axis, offsets.length)]);
  return gather(x, permuted);
}

export function broadcastShape(...shapes: number[][]) {
  const rank = Math.max(...shapes.map((shape) => shape.length));
  return steps(rank, 1, -rank).map((axis) => shapes.map((shape) => shape.at(axis) ?? 1).find((n) => n !== 1) ?? 1);
}

export function broadcastTo(x: Dense, shape: number[]): Dense {
  if (String(x.shape) === String(shape)) return x;
  const offsets = offsetsOf(x);
  const stretched = shape.map((length, axis) => {
    const own = offsets.at(axis - shape.length);
    return own?.length === length ? own : steps(length, 0);
  });
  return gather(x, stretched);
}

/** As Python's slices. */
export function slice(x: Dense, starts: number[], ends: number[], by: number[] = []): Dense {
  const offsets = offsetsOf(x).map((all, axis) => {
    if (axis >= starts.length) return all;
    const step = by[axis] ?? 1;
    const lowest = step < 0 ? -1 : 0;
    const clamp = (at: number) => Math.min(Math.max(axisOf(at, all.length), lowest), all.length + lowest);
    const [start, end] = [clamp(starts[axis]), clamp(ends[axis])];
    return steps(Math.max(Math.ceil((end - start) / step), 0), step, start).map((at) => all[at]);
  });
  return gather(x, offsets);
}

export function take(x: Dense, indices: Dense, along = 0): Dense {
  const axis = axisOf(along, x.shape.length);
  const offsets = offsetsOf(x);
  offsets[axis] = Array.from(indices.values, (index) => offsets[axis].at(index) as number);
  return reshape(gather(x, offsets), x.shape.toSpliced(axis, 1, ...indices.shape));
}

export function pad(x: Dense, widths: number[][], { value = 0 } = {}): Dense {
  const outside = (count: number) => steps(count, Number.NaN);
  const offsets = offsetsOf(x).map((all, axis) => [...outside(widths[axis][0]), ...all, ...outside(widths[axis][1])]);
  return gather(x, offsets, value);
}

/** For parts that hold their values exactly in the promoted dtype. */
export function concat(parts: Dense[], along = 0): Dense {
  const { shape } = parts[0];
  const axis = axisOf(along, shape.length);
  const length = parts.reduce((sum, part) => sum + part.shape[axis], 0);
  const result = blank(shape.with(axis, length), parts.map((part) => part.dtype).reduce(promote));
  let next = 0;
  for (let outer = 0; outer < sizeOf(shape.slice(0, axis)); outer++) {
    for (const part of parts) {
      const run = sizeOf(part.shape.slice(axis));
      result.values.set(part.values.subarray(outer * run, (outer + 1) * run), next);
      result.errors.set(part.errors.subarray(outer * run, (outer + 1) * run), next);
      next += run;
    }
  }
  return result;
}

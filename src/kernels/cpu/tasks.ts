/**
 * Cuts a domain into boxes, one per task, and walks them.
 *
 * A row that is not a whole number of vectors ends with a full vector that overlaps the one before. No output overlaps
 * an input, so writing an element twice is harmless, and nothing needs a masked access (slow on AVX2, absent from
 * WebAssembly). Rows shorter than a register take narrower vectors.
 */
import { ceilDivide, roundUp, type Shape, sizeOf } from '../../core/shape.ts';
import type { Builder } from '../../ir/builder.ts';
import type { Value } from '../../ir/value.ts';
import { type Bound, fixed, type LaunchOptions, size, type ValueSlot } from '../launch.ts';
import type { CpuTarget } from '../target.ts';
import { type Cursor, coordinatesOf } from './cursor.ts';

/** About 15 µs: short enough to balance threads and to yield often, long enough to hide the cost of claiming a task. */
const TASK_CYCLES = 50_000;
/** Cutting a contiguous axis at multiples of this keeps two tasks out of one cache line. */
export const TILE_GRANULE: number = 64;

/** The choices that every family has. */
export type Sharing = {
  /** Scales the length of a task. */
  readonly task: number;
  /** The share of the pool's threads to use; 0 is the calling thread alone. */
  readonly threads: number;
};

export const DEFAULT_SHARING: Sharing = { task: 1, threads: 1 };

export function pointsPerTask(cyclesPerPoint: number, { task }: Sharing): number {
  return Math.ceil((TASK_CYCLES * task) / cyclesPerPoint);
}

export function launchOptions(
  name: string,
  tasks: number,
  sharing: Sharing,
  target: CpuTarget,
): LaunchOptions & { readonly threads: number } {
  const threads = Math.max(1, Math.min(tasks, Math.round(target.threads * sharing.threads)));
  return { name, dialect: target, groups: [tasks], threads };
}

/** The most lanes, up to `lanes`, that fit in `extent`. */
export function lanesWithin(extent: number, lanes: number): number {
  let fitting = lanes;
  while (fitting > extent && fitting > 1) fitting /= 2;
  return fitting;
}

/** Past this many instructions, more copies of a formula only add spills and compile time. */
const MAX_UNROLLED_COST = 200;

/** The most copies, up to `wanted`, that repay their code and that fit in `vectors`. */
export function unrollWithin(wanted: number, cost: number, vectors: number): number {
  return lanesWithin(Math.min(MAX_UNROLLED_COST / cost, vectors), wanted);
}

/**
 * Grows a tile to about `points`, along one axis of `order` after another. Its sides stay multiples of those of
 * `least`, or span the axis.
 */
export function growTile(shape: Shape, order: readonly number[], points: number, least: Shape): number[] {
  const tile = shape.map((extent, axis) => Math.min(extent, least[axis]));
  for (const axis of order) {
    const room = Math.max(tile[axis], Math.floor((points * tile[axis]) / sizeOf(tile)));
    const even = ceilDivide(shape[axis], ceilDivide(shape[axis], room));
    tile[axis] = Math.min(shape[axis], roundUp(even, tile[axis]));
  }
  return tile;
}

export function partsOf(shape: Shape, tile: Shape): number[] {
  return shape.map((extent, axis) => ceilDivide(extent, tile[axis]));
}

export interface AxisSpec {
  readonly extent: ValueSlot;
  readonly tile: ValueSlot;
  readonly parts: ValueSlot;
}

export function axisSpecs(shape: Shape, tile: Shape): AxisSpec[] {
  const slot = (value: number): ValueSlot => (value === 1 ? fixed(1) : size(value));
  return partsOf(shape, tile).map((parts, axis) => {
    const extent = slot(shape[axis]);
    return { extent, tile: parts === 1 ? extent : slot(tile[axis]), parts: slot(parts) };
  });
}

export interface Interval {
  readonly start: Value;
  readonly end: Value;
}

/** One side of a task's box. */
export interface Side extends Interval {
  /** Which tile this is along the axis. */
  readonly part: Value;
  readonly isSingle: boolean;
}

export function boxOfTask(builder: Builder, axes: Bound<readonly AxisSpec[]>): Side[] {
  const cut = axes.filter(({ parts }) => parts.constant !== 1);
  const counts = cut.map(({ parts }) => parts);
  const coordinates = coordinatesOf(builder, builder.builtin('groupX'), counts);
  return axes.map((axis) => {
    const isSingle = axis.tile.constant === 1;
    if (!cut.includes(axis)) return { start: builder.index(0), end: axis.extent, part: builder.index(0), isSingle };
    const part = coordinates[cut.indexOf(axis)];
    const start = part.mul(axis.tile);
    return { start, end: start.add(axis.tile).min(axis.extent), part, isSingle };
  });
}

/** What `sweep` touches: a last tile that is narrower than a vector reaches back into the one before. */
export function widened({ start, end }: Interval, lanes: number): Interval {
  return { start: start.min(end.sub(lanes)), end };
}

export function forEachIn({ start, end, isSingle }: Side, body: (at: Value) => void): void {
  if (isSingle) body(start);
  else start.builder.loop(start, end, 1, body);
}

/** Visits each point of the box along `axes`, the first outermost. */
export function walk(box: readonly Side[], axes: readonly number[], cursor: Cursor, body: (at: Cursor) => void): void {
  if (axes.length === 0) body(cursor);
  else forEachIn(box[axes[0]], (at) => walk(box, axes.slice(1), cursor.moved(axes[0], at), body));
}

/** Covers an interval by runs of `unroll` vectors, then by single ones. Its end must be at least `lanes`. */
export function sweep(
  { start, end }: Interval,
  lanes: number,
  unroll: number,
  body: (at: Value, vectors: number) => void,
): void {
  const { builder } = start;
  const rest = unroll > 1 ? end.sub(end.sub(start).rem(lanes * unroll)) : start;
  if (unroll > 1) builder.loop(start, rest, lanes * unroll, (at) => body(at, unroll));
  const last = end.sub(lanes);
  builder.loop(rest, end, lanes, (at) => body(lanes > 1 ? at.min(last) : at, 1));
}

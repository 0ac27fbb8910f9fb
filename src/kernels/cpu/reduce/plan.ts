/**
 * Chooses the direction of the lanes and the tiling of a reduction.
 *
 * A row too long for one task is cut into parts, whose results are then reduced in the same way. Cuts depend on the
 * shape alone, so the order of summation does not depend on the threads.
 */
import { BYTES } from '../../../core/dtype.ts';
import { contiguous, type Layout } from '../../../core/layout.ts';
import { roundUp, type Shape, sizeOf } from '../../../core/shape.ts';
import type { Formula, ReduceStep, Term } from '../../../graph/step.ts';
import { ELEMENT_TYPE, REGISTER_TYPE } from '../../../ops/storage.ts';
import { buffer, fixed, formulaSpec, launchOf, layoutSpec, size, type ValueSlot } from '../../launch.ts';
import { tracksPosition } from '../../reducer.ts';
import type { CpuTarget } from '../../target.ts';
import { type Span, spanOfBytes, strideSlot } from '../access.ts';
import { accessCost, cyclesPerPoint, formulaCost } from '../cost.ts';
import { lanesFor, staysInBytes } from '../cursor.ts';
import type { ProgramWriter } from '../program-writer.ts';
import { BLOCK_BYTES, range } from '../shuffles.ts';
import {
  axisSpecs,
  DEFAULT_SHARING,
  growTile,
  lanesWithin,
  launchOptions,
  partsOf,
  pointsPerTask,
  type Sharing,
  TILE_GRANULE,
  unrollWithin,
} from '../tasks.ts';
import { levelsFor } from './fold.ts';
import { type LoopedSpec, reduceLooped } from './looped.ts';
import { reduceShort } from './short.ts';
import type { ReduceSpec, TrackSpec } from './spec.ts';
import { keptTerms, splice, withStrides } from './terms.ts';

export interface Reduction extends Pick<ReduceStep, 'kind' | 'outer' | 'inner' | 'formula' | 'perElement'> {
  /** The position of the result among the program's buffers. */
  readonly output: number;
  /** A buffer of the positions to report, laid out as the first term. By default they count through the row. */
  readonly positions?: number;
}

type Direction = 'along' | 'across' | 'short';

export type ReduceSchedule = Sharing & {
  readonly lanes: Direction;
  readonly unroll: number;
  /** Across an outer axis, the most inner points per task: fewer streams for the prefetcher, more partial results. */
  readonly depth: number;
};

/** Rows up to this length are held in registers. */
export const MAX_SHORT_ROW = 16;
/** Shorter rows are not worth narrower vectors. */
const MIN_SQUARED_ROW = 8;
/** Under this many points, a step specialised on its row length, or given scratch, would not repay it. */
const MIN_SPECIALISED_POINTS = 512;
/** Instructions that start a row and merge its lanes, per reduce term. */
const ROW_OVERHEAD = 30;
/** A band of narrow rows is one run of memory, so it may have more of them. */
const MIN_BAND_POINTS = 8192;
/** Partial results may take this much memory, or an eighth of what is read. */
const MIN_PARTIAL_BYTES = 2 ** 22;

function reduceTermsOf(formula: Formula): Extract<Term, { kind: 'reduce' }>[] {
  return formula.filter((term) => term.kind === 'reduce');
}

/** Orders axes from the one that jumps furthest in memory to the one that jumps least. */
function byDistance(axes: readonly number[], formula: Formula): number[] {
  const distance = (axis: number): number =>
    formula.reduce((sum, term) => sum + (term.kind === 'load' ? Math.abs(term.strides[axis]) : 0), 0);
  return axes.toSorted((a, b) => distance(b) - distance(a));
}

interface Orientation {
  readonly direction: Direction;
  readonly axis: number;
  readonly lanes: number;
  readonly packing?: number;
  /** Instructions per point. */
  readonly cost: number;
}

/** The best axis for each direction that applies, the cheapest first. */
export function orientations(
  { kind, outer, inner, formula, perElement, positions }: Reduction,
  target: CpuTarget,
): Orientation[] {
  const shape = [...outer, ...inner];
  const length = sizeOf(inner);
  const reductions = reduceTermsOf(formula).length;
  const { strides } = contiguous(shape);
  const orient = (direction: Direction, axis: number): Orientation => {
    // Short rows are loaded as squares, which must fit in them.
    const isSquared =
      direction === 'short' &&
      length >= MIN_SQUARED_ROW &&
      byDistance(range(shape.length), formula).at(-1) === outer.length;
    const onBytes =
      kind === 'reduce' &&
      (direction === 'along' || (direction === 'across' && axis === outer.length - 1)) &&
      shape[axis] >= BLOCK_BYTES &&
      formula.every((term) => staysInBytes(term, (steps) => steps[axis] === 0 || steps[axis] === 1));
    const { lanes, packing }: Span = onBytes
      ? spanOfBytes({ element: 'u8' }, lanesWithin(shape[axis], target.vectorBytes))
      : { lanes: lanesWithin(Math.min(shape[axis], isSquared ? length : Infinity), lanesFor(formula, target)) };
    const passes = direction === 'across' ? reductions + Number(perElement) : 1;
    const perVector = formulaCost(formula, axis, lanes) * passes + (perElement ? accessCost(strides[axis], lanes) : 0);
    const perRow = { along: ROW_OVERHEAD, across: ROW_OVERHEAD / lanes, short: 0 }[direction] * reductions;
    return {
      direction,
      axis,
      lanes,
      packing,
      cost: (perVector * roundUp(shape[axis], lanes)) / shape[axis] / lanes + perRow / length,
    };
  };
  const cheapest = (direction: Direction, axes: number[]): Orientation =>
    axes.map((axis) => orient(direction, axis)).reduce((best, next) => (next.cost <= best.cost ? next : best));
  const found = [cheapest('along', range(shape.length).slice(outer.length))];
  if (sizeOf(outer) > 1) found.push(cheapest('across', range(outer.length)));
  if (positions === undefined && length <= MAX_SHORT_ROW && sizeOf(shape) >= MIN_SPECIALISED_POINTS)
    found.push(cheapest('short', range(outer.length)));
  return found.sort((a, b) => a.cost - b.cost);
}

export function defaultSchedule(reduction: Reduction, target: CpuTarget): ReduceSchedule {
  return { ...DEFAULT_SHARING, lanes: orientations(reduction, target)[0].direction, unroll: 4, depth: 16 };
}

/** The elements that the largest load reaches, as bytes. A broadcast domain can be far larger. */
function bytesRead(formula: Formula, shape: Shape): number {
  const reach = (term: Term): number =>
    term.kind === 'load' ? sizeOf(shape.filter((_, axis) => term.strides[axis] !== 0)) * BYTES[term.dtype] : 0;
  return Math.max(...formula.map(reach));
}

function tileOf(reduction: Reduction, { direction, axis, lanes }: Orientation, schedule: ReduceSchedule): number[] {
  const { outer, inner, formula, perElement } = reduction;
  const shape = [...outer, ...inner];
  const axes = range(shape.length);
  const points = pointsPerTask(cyclesPerPoint(formula, axis, lanes, perElement ? 4 : 0), schedule);
  const [outerOrder, innerOrder] = [axes.slice(0, outer.length), axes.slice(outer.length)].map((some) =>
    byDistance(some, formula).reverse(),
  );
  const least = shape.map((_, at) => (at === axis ? TILE_GRANULE : 1));
  if (reduction.kind === 'rows' || direction === 'short') {
    if (sizeOf(inner) * TILE_GRANULE > 16 * points) least[axis] = lanes;
    return growTile(shape, outerOrder, points, [...least.slice(0, outer.length), ...inner]);
  }
  // A few rows that share cache lines belong in one task.
  const [closest] = byDistance(axes, formula).reverse();
  if (closest < outer.length) least[closest] = TILE_GRANULE;
  const rowsAtLeast = sizeOf(outer.map((extent, at) => Math.min(extent, least[at])));
  let depth = points / rowsAtLeast;
  if (direction === 'across' && shape[axis] > TILE_GRANULE) {
    const partialBytes = Math.max(MIN_PARTIAL_BYTES, bytesRead(formula, shape) / 8);
    const streams = Math.max(schedule.depth, MIN_BAND_POINTS / shape[axis]);
    depth = Math.min(depth, Math.max(streams, (4 * sizeOf(shape)) / partialBytes));
  }
  // Cutting a row in two or three would add a launch and gain little.
  if (sizeOf(inner) <= 2 * depth || sizeOf(shape) <= points) depth = Infinity;
  const row = growTile(shape, innerOrder, Math.max(depth, 4) * rowsAtLeast, least);
  return growTile(shape, outerOrder, points, row);
}

function track(
  position: number,
  dtype: Term['dtype'],
  layout: Layout,
  toSlot: typeof strideSlot = strideSlot,
): TrackSpec {
  return { memory: buffer(position, ELEMENT_TYPE[dtype], true), layout: layoutSpec(layout, toSlot) };
}

function commonSpec(reduction: Reduction, { direction, axis, lanes, packing }: Orientation, tile: Shape): ReduceSpec {
  const { outer, inner, formula, perElement } = reduction;
  const shape = [...outer, ...inner];
  const innerAxes = range(shape.length).slice(outer.length);
  const sorted = direction === 'short' || perElement ? innerAxes : byDistance(innerAxes, formula);
  const innerOrder = direction === 'along' ? [...sorted.filter((at) => at !== axis), axis] : sorted;
  const counted = { strides: [...outer.map(() => 0), ...contiguous(inner).strides], offset: 0 };
  const positions =
    reduction.positions === undefined
      ? { layout: layoutSpec(counted) }
      : { memory: buffer(reduction.positions, 'i32'), layout: layoutSpec(formula[0] as Layout, strideSlot) };
  const strides = perElement ? contiguous(shape).strides : [...contiguous(outer).strides, ...inner.map(() => 0)];
  const outputSlot = (stride: number): ValueSlot =>
    direction === 'short' && stride === sizeOf(inner) ? fixed(stride) : strideSlot(stride);
  const axes = axisSpecs(shape, tile);
  if (direction === 'short')
    for (const at of innerAxes) axes[at] = { extent: fixed(shape[at]), tile: fixed(shape[at]), parts: fixed(1) };
  return {
    formula: formulaSpec(formula, strideSlot),
    axes,
    outer: byDistance(range(outer.length), formula),
    inner: innerOrder,
    vector: { axis, lanes, packing },
    positions: reduceTermsOf(formula).some(({ op }) => tracksPosition(op)) ? positions : undefined,
    ordered: reduction.positions === undefined && innerOrder.every((at, order) => at === innerAxes[order]),
    outputs: [track(reduction.output, formula[formula.length - 1].dtype, { strides, offset: 0 }, outputSlot)],
    perElement,
  };
}

function keptRows(
  writer: ProgramWriter,
  reduction: Reduction,
  { axis, lanes }: Orientation,
  threads: number,
): LoopedSpec['kept'] {
  const { outer, inner, formula } = reduction;
  const pitch = roundUp(sizeOf(inner), TILE_GRANULE);
  const layout = { strides: [...outer.map(() => 0), ...contiguous(inner).strides], offset: 0 };
  return [...keptTerms(formula, outer.length, axis, lanes)].map(([term, by]) => {
    const dtype = REGISTER_TYPE[formula[term].dtype];
    return { ...track(writer.allocate(threads * pitch * BYTES[dtype]), dtype, layout), term, by, pitch: size(pitch) };
  });
}

/** Where the parts of each row go, and the reduction that finishes from there. */
function splitRows(
  writer: ProgramWriter,
  reduction: Reduction,
  parts: Shape,
  { direction, packing }: Orientation,
): { spec: Pick<LoopedSpec, 'outputs' | 'partStrides'>; rest: Reduction } {
  const { outer, formula } = reduction;
  const [term] = reduceTermsOf(formula);
  const [rows, count] = [sizeOf(outer), sizeOf(parts)];
  const [rowPitch, partPitch] = direction === 'along' ? [count, 1] : [1, rows];
  const rowStrides = contiguous(outer).strides.map((stride) => stride * rowPitch);
  const dtype = packing ? term.dtype : REGISTER_TYPE[formula[term.args[0]].dtype];
  const dtypes = tracksPosition(term.op) ? [dtype, 'i32' as const] : [dtype];
  const buffers = dtypes.map((part) => writer.allocate(rows * count * BYTES[part]));
  const layout = { strides: [...rowStrides, ...parts.map(() => 0)], offset: 0 };
  const partStrides = [...outer.map(() => 0), ...contiguous(parts).strides.map((stride) => stride * partPitch)];
  const load: Term = { kind: 'load', dtype, input: buffers[0] - 1, strides: [...rowStrides, partPitch], offset: 0 };
  const perRow = withStrides(formula, (strides) => [...strides.slice(0, outer.length), 0]);
  const finish = splice(perRow, ({ kind }) => kind === 'reduce', [load, { ...term, args: [0] }]);
  return {
    spec: {
      outputs: dtypes.map((part, at) => track(buffers[at], part, layout)),
      partStrides: partStrides.map(strideSlot),
    },
    rest: { ...reduction, inner: [count], formula: finish, positions: buffers[1] },
  };
}

export function writeReduction(
  writer: ProgramWriter,
  reduction: Reduction,
  schedule: ReduceSchedule = defaultSchedule(reduction, writer.target),
): void {
  const { target } = writer;
  const { outer, inner, formula } = reduction;
  const shape = [...outer, ...inner];
  const orientation = orientations(reduction, target).find(
    ({ direction }) => direction === schedule.lanes,
  ) as Orientation;
  const { direction, axis, lanes } = orientation;
  const tile = tileOf(reduction, orientation, schedule);
  const parts = partsOf(shape, tile);
  const options = launchOptions(`reduce_${direction}`, sizeOf(parts), schedule, target);
  const common = commonSpec(reduction, orientation, tile);
  if (direction === 'short') {
    writer.launches.push(launchOf(reduceShort, common, options));
    return;
  }
  const isAlong = direction === 'along';
  const cost = formulaCost(formula, axis, lanes);
  const last = common.inner[inner.length - 1];

  const width = isAlong ? 1 : unrollWithin(schedule.unroll, cost, tile[axis] / lanes);
  const unroll = unrollWithin(
    isAlong ? schedule.unroll : Math.max(2, 4 / width),
    cost * width,
    tile[last] / (isAlong ? lanes : 1),
  );
  const levels = tile.map((extent, at) =>
    at < outer.length ? 1 : levelsFor(at === last ? extent / unroll / (isAlong ? lanes : 1) : extent),
  );
  const keeps = isAlong && sizeOf(shape) >= MIN_SPECIALISED_POINTS;
  const kept = keeps ? keptRows(writer, reduction, orientation, options.threads) : [];
  const innerParts = parts.slice(outer.length);
  const split = sizeOf(innerParts) > 1 ? splitRows(writer, reduction, innerParts, orientation) : undefined;
  const spec: LoopedSpec = { ...common, unroll, width, levels, kept, ...split?.spec };
  writer.launches.push(launchOf(reduceLooped, spec, options));
  if (split) writeReduction(writer, split.rest);
}

/**
 * How a kernel reaches the elements of a strided view.
 *
 * A schedule sees its domain as a few dimensions, each a run of neighbouring axes: a product has [batch], [m] and [n].
 * A point is one flat position per dimension. Each view collapses a dimension's axes for itself, so only views that
 * need them pay for divisions. Lanes are consecutive positions in one dimension, and are moved by the widest accesses
 * that the view's alignment allows.
 */
import { collapseAxes, type Layout } from '../../core/layout.ts';
import type { Shape } from '../../core/shape.ts';
import { ELEMENT_BYTES, type Memory } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { type Bound, type BufferSlot, fixed, size, stride, type ValueSlot } from '../launch.ts';
import { alignmentOf, range, VECTOR_BYTES } from './grid.ts';

export type Point = readonly Value[];

/** An access takes up to `lanes` positions of dimension `along`, all in range, from a multiple of its own lanes. */
export interface Vectors {
  readonly along: number;
  readonly lanes: number;
  /** Accesses start instead where this view is aligned. The dimension must be a single axis. */
  readonly alignedTo?: Layout;
}

export interface SiteSpec {
  /** Absent when only the index is wanted. */
  readonly memory: BufferSlot | undefined;
  readonly offset: ValueSlot;
  /** By dimension: the strides of its collapsed axes, and the sizes of all but the first. */
  readonly walks: readonly { readonly sizes: readonly ValueSlot[]; readonly strides: readonly ValueSlot[] }[];
  readonly along: number;
  /** Lanes that are sure to lie along one axis. */
  readonly run: number;
  /** Lanes that one access moves. */
  readonly width: number;
  /** Whether a vector that is more than a run passes at most one end of the last axis. */
  readonly wrapsOnce: boolean;
}

export type Site = Bound<SiteSpec>;

/** Describes views over one domain. Views that split a dimension alike share its sizes, and so its divisions. */
export class Domain {
  readonly dimensions: readonly Shape[];
  readonly #specialised: number | undefined;
  readonly #sizes = new Map<string, ValueSlot[]>();

  /** The kernel is compiled for the sizes of the `specialised` dimension, which makes its divisions cheap. */
  constructor(dimensions: readonly Shape[], specialised?: number) {
    this.dimensions = dimensions;
    this.#specialised = specialised;
  }

  /** A layout's strides, dimension by dimension. */
  split(strides: readonly number[]): number[][] {
    let end = 0;
    return this.dimensions.map(({ length }) => {
      end += length;
      return strides.slice(end - length, end);
    });
  }

  site(layout: Layout, memory: BufferSlot | undefined, { along, lanes, alignedTo }: Vectors): SiteSpec {
    const collapsed = this.split(layout.strides).map((strides, at) => collapseAxes(this.dimensions[at], [strides]));
    const walks = collapsed.map(({ shape, strideLists }, dimension) => ({
      sizes: this.#sizesOf(dimension, shape),
      strides: strideLists[0].map(stride),
    }));
    const { shape, strideLists } = collapsed[along];
    const run = shape.length === 1 ? lanes : alignmentOf(lanes, shape.slice(-1));
    let width = 1;
    if (memory && strideLists[0].at(-1) === 1) {
      const others = collapsed.flatMap(({ strideLists: [strides] }, at) =>
        strides.slice(0, at === along ? -1 : undefined),
      );
      const starts = alignedTo
        ? [layout.offset - alignedTo.offset, ...layout.strides.map((value, axis) => value - alignedTo.strides[axis])]
        : [layout.offset, ...others];
      width = alignmentOf(Math.min(run, VECTOR_BYTES / ELEMENT_BYTES[memory.element]), starts);
    }
    const wrapsOnce = run < lanes && shape[shape.length - 1] >= lanes;
    const offset = layout.offset === 0 ? fixed(0) : size(layout.offset);
    return { memory, offset, walks, along, run, width, wrapsOnce };
  }

  #sizesOf(dimension: number, shape: Shape): ValueSlot[] {
    const key = `${dimension}:${shape.join()}`;
    const sizes = this.#sizes.get(key) ?? shape.slice(1).map(dimension === this.#specialised ? fixed : size);
    this.#sizes.set(key, sizes);
    return sizes;
  }
}

/** The coordinates of a flat position, given the sizes of every axis but the first. */
export function unflatten(position: Value, sizes: readonly Value[]): Value[] {
  if (position.constant === 0) return [position, ...sizes.map(() => position)];
  const coordinates: Value[] = [];
  let rest = position;
  for (const length of sizes.toReversed()) {
    const quotient = rest.div(length);
    coordinates.unshift(rest.sub(quotient.mul(length)));
    rest = quotient;
  }
  return [rest, ...coordinates];
}

export function moved(point: Point, dimension: number, by: Value | number): Point {
  return point.with(dimension, point[dimension].add(by));
}

/** How far a position in one dimension moves the index. */
export function distanceAlong(site: Site, dimension: number, position: Value): Value {
  const { sizes, strides } = site.walks[dimension];
  return unflatten(position, sizes)
    .map((coordinate, axis) => coordinate.mul(strides[axis]))
    .reduce((a, b) => a.add(b));
}

/** Earlier dimensions are added first, so that compilers can take them out of loops over later ones. */
export function indexAt(site: Site, point: Point): Value {
  return point.reduce((index, position, dimension) => index.add(distanceAlong(site, dimension, position)), site.offset);
}

export function lastStride(site: Site, dimension: number): Value {
  return site.walks[dimension].strides.at(-1) as Value;
}

/** Where each of `count` runs starts. If they wrap once, only the first and last take divisions to find. */
function runsAt(site: Site, point: Point, count: number, run: number): Value[] {
  const startOf = (part: number): Value => indexAt(site, moved(point, site.along, part * run));
  if (!site.wrapsOnce || count <= 2) return range(count).map(startOf);
  const length = site.walks[site.along].sizes.at(-1) as Value;
  const room = length.sub(point[site.along].rem(length));
  const step = lastStride(site, site.along).mul(run);
  const [before, after] = [startOf(0), startOf(count - 1).sub(step.mul(count - 1))];
  return range(count).map((part) =>
    part === 0
      ? before
      : room
          .gt(part * run)
          .select(before, after)
          .add(step.mul(part)),
  );
}

/** The index at which each access of `width` lanes starts. */
export function accessesAt(site: Site, point: Point, lanes: number): Value[] {
  const run = Math.min(site.run, lanes);
  const width = Math.min(site.width, lanes);
  const step = lastStride(site, site.along);
  return runsAt(site, point, lanes / run, run).flatMap((first) =>
    range(run / width).map((access) => first.add(step.mul(access * width))),
  );
}

export function lanesOf(vector: Value): Value[] {
  return range(vector.lanes).map((lane) => vector.lane(lane));
}

export function sliceLanes(vector: Value, first: number, lanes: number): Value {
  return lanes === vector.lanes ? vector : vector.builder.pack(range(lanes).map((lane) => vector.lane(first + lane)));
}

/** Loads stored elements, not yet decoded. */
export function loadAt(site: Site, point: Point, lanes: number): Value {
  const { builder } = point[0];
  const loaded = new Map<Value, Value>();
  // Along a stride of zero every access has the same index, and one load serves them all.
  const parts = accessesAt(site, point, lanes).map((index) => {
    const part =
      loaded.get(index) ?? builder.load(site.memory as Memory, index, { lanes: Math.min(site.width, lanes) });
    loaded.set(index, part);
    return part;
  });
  return loaded.size === 1 ? parts[0].splat(lanes) : builder.pack(parts.flatMap(lanesOf));
}

/** Stores elements that are already encoded. */
export function storeAt(site: Site, point: Point, value: Value): void {
  const indices = accessesAt(site, point, value.lanes);
  const width = value.lanes / indices.length;
  for (const [access, index] of indices.entries()) {
    value.builder.store(site.memory as Memory, index, sliceLanes(value, access * width, width));
  }
}

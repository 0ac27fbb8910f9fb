/**
 * Moves tiles of a product's operand from global memory, through registers, to shared memory.
 *
 * Both operands are seen as [batch], [side] and [depth], and sit in shared memory with the side contiguous. A
 * convolution's image is such a view too, with bounds that turn its padding into zeros.
 */
import type { DType } from '../../core/dtype.ts';
import { BYTES } from '../../core/dtype.ts';
import type { Layout } from '../../core/layout.ts';
import { sizeOf } from '../../core/shape.ts';
import type { View } from '../../graph/step.ts';
import type { Memory } from '../../ir/kernel.ts';
import type { Value, Variable } from '../../ir/value.ts';
import { decode, ELEMENT_TYPE, REGISTER_TYPE } from '../../ops/storage.ts';
import { type Bound, inputBuffer, size, type ValueSlot } from '../launch.ts';
import { floorPowerOfTwo, type Thread, tileVectors, VECTOR_BYTES, wholeOrSingle } from './grid.ts';
import { closestAxis } from './rewrite.ts';
import { type Domain, distanceAlong, indexAt, lanesOf, lastStride, type SiteSpec } from './site.ts';

const [SIDE, DEPTH] = [1, 2];
/** One word from each bank of shared memory. */
const BANKS_BYTES = 128;

export interface Operand {
  readonly domain: Domain;
  readonly view: View;
  /** An element is zero unless each of these layouts gives it an index from 0 up to the limit. */
  readonly bounds: readonly (Layout & { readonly limit: number })[];
}

export interface LoaderSpec {
  readonly dtype: DType;
  /** Threads run along its dimension, and move its width at once. */
  readonly site: SiteSpec;
  readonly bounds: readonly { readonly site: SiteSpec; readonly limit: ValueSlot }[];
  readonly length: ValueSlot;
  readonly extent: number;
  readonly depth: number;
  /** Whether a tile's depth lies along one axis, so that one index serves all of it. */
  readonly straight: boolean;
}

/** The most shared memory that one stage of an operand's tile takes. */
export function tileBytes(extent: number, depth: number, dtype: DType): number {
  return depth * (extent * BYTES[REGISTER_TYPE[dtype]] + VECTOR_BYTES);
}

/** Whether threads should run along the depth. */
export function runsAlongDepth({ domain, view }: Operand): boolean {
  const [batch, side, depth] = domain.dimensions;
  const strides = view.strides.map((step, axis) => (axis < batch.length ? 0 : step));
  // Neighbouring taps of a window are as close as neighbouring pixels, but far fewer.
  if (depth.length > 1 && side.length > 1) return false;
  return closestAxis({ strides, offset: 0 }, domain.dimensions.flat()) >= batch.length + side.length;
}

export function loaderSpec(
  operand: Operand,
  dtype: DType,
  tile: { extent: number; depth: number; threads: number },
): LoaderSpec {
  const { domain, view, bounds } = operand;
  const { extent, depth, threads } = tile;
  const along = runsAlongDepth(operand) ? DEPTH : SIDE;
  const depthAxes = domain.dimensions[DEPTH];
  const widest = Math.min(VECTOR_BYTES / BYTES[REGISTER_TYPE[dtype]], floorPowerOfTwo((extent * depth) / threads));
  const lanes = bounds.length > 0 ? 1 : wholeOrSingle(widest, [sizeOf(domain.dimensions[along]), extent, depth]);
  return {
    dtype,
    site: domain.site(view, inputBuffer(view.input, dtype), { along, lanes }),
    bounds: bounds.map((bound) => ({
      site: domain.site(bound, undefined, { along, lanes }),
      limit: size(bound.limit),
    })),
    length: size(sizeOf(domain.dimensions[SIDE])),
    extent,
    depth,
    straight: depthAxes.length === 1 || depthAxes[depthAxes.length - 1] % depth === 0,
  };
}

/** One of a thread's vectors in every tile. */
interface Share {
  readonly depth: Value;
  /** In the operand and then in each bound: the part of its index that is the same for every tile. */
  readonly starts: readonly Value[];
  /** Where it goes in shared memory, from the thread's first vector. */
  readonly offset: number;
  readonly held: Variable;
}

export class TileLoader {
  readonly shared: Memory;
  readonly #spec: Bound<LoaderSpec>;
  readonly #shares: readonly Share[];
  /** A gap after each vector's depths, which spreads a transposing store over the banks. */
  readonly #gap: number;
  /** False on the threads that a small tile leaves idle. */
  readonly #busy: Value;
  readonly #place: Variable;
  /** Every index into the current stage. */
  readonly #cursors: Variable[] = [];

  /** `start` is where the workgroup's tile begins along the side. */
  constructor(thread: Thread, spec: Bound<LoaderSpec>, stages: number, batch: Value, start: Value) {
    const { builder, id, workgroupSize } = thread;
    const { dtype, site, bounds, extent, depth, length, straight } = spec;
    const turns = site.along === DEPTH;
    const gapBytes = turns ? Math.max(VECTOR_BYTES, (BANKS_BYTES * site.width) / depth) : 0;
    this.#spec = spec;
    this.#gap = gapBytes / BYTES[REGISTER_TYPE[dtype]];
    this.shared = builder.shared(REGISTER_TYPE[dtype], stages * this.offsetOf(depth));

    const zero = builder.constant(ELEMENT_TYPE[dtype] === 'u16' ? 'i32' : REGISTER_TYPE[dtype], 0, site.width);
    const asSideAndDepth = <Each>([major, minor]: readonly Each[]): Each[] => (turns ? [major, minor] : [minor, major]);
    const vectors = tileVectors(thread, turns ? extent : depth, turns ? depth : extent, site.width);
    this.#shares = vectors.map(({ major, minor, shift }) => {
      const [side, deep] = asSideAndDepth([major, minor]);
      const [sideShift, depthShift] = asSideAndDepth(shift);
      // Past the side's end the last elements repeat: their products are never stored.
      const point = [batch, start.add(side).min(length.sub(turns ? 1 : site.width)), builder.index(0)];
      const starts = [site, ...bounds.map((bound) => bound.site)].map((view) =>
        indexAt(view, point).add(straight ? deep.mul(lastStride(view, DEPTH)) : 0),
      );
      return { depth: deep, starts, offset: this.offsetOf(depthShift) + sideShift, held: builder.variable(zero) };
    });
    const [firstSide, firstDepth] = asSideAndDepth([vectors[0].major, vectors[0].minor]);
    this.#place = this.cursor(firstDepth, firstSide);
    const count = (extent * depth) / site.width;
    this.#busy = count < workgroupSize ? id.lt(count) : builder.constant('bool', 1);
  }

  /** How far a depth lies after one that starts a vector. */
  offsetOf(depth: number): number {
    return depth * this.#spec.extent + Math.floor(depth / this.#spec.site.width) * this.#gap;
  }

  /** The index in the current stage of an element whose depth starts a vector. It follows `changeStage`. */
  cursor(depth: Value, side: Value): Variable {
    const { extent, site } = this.#spec;
    const cursor = depth.builder.variable(depth.mul(extent).add(depth.div(site.width).mul(this.#gap)).add(side));
    this.#cursors.push(cursor);
    return cursor;
  }

  changeStage(by: Value): void {
    for (const cursor of this.#cursors) cursor.set(by.mul(this.offsetOf(this.#spec.depth)).add(cursor));
  }

  /** Starts loading the tile at depth `first`, and does not wait for it. Depths from `end` on are zeros. */
  fetch(first: Value, end: Value | undefined): void {
    const { builder } = first;
    const { site, bounds, straight } = this.#spec;
    const distancesTo = (depth: Value): Value[] =>
      [site, ...bounds.map((bound) => bound.site)].map((view) => distanceAlong(view, DEPTH, depth));
    builder.branch(this.#busy, () => {
      const toTile = distancesTo(first);
      for (const { depth, starts, held } of this.#shares) {
        const distances = straight ? toTile : distancesTo(first.add(depth));
        const [index, ...coordinates] = starts.map((start, at) => start.add(distances[at]));
        const tests = coordinates.map((coordinate, at) => coordinate.ge(0).and(coordinate.lt(bounds[at].limit)));
        if (end) tests.push(depth.lt(end.sub(first)));
        const load = (): void => held.set(builder.load(site.memory as Memory, index, { lanes: site.width }));
        if (tests.length === 0) {
          load();
          continue;
        }
        held.set(0);
        builder.branch(
          tests.reduce((a, b) => a.and(b)),
          load,
        );
      }
    });
  }

  /** Writes what was last fetched to the current stage. */
  commit(): void {
    const { builder } = this.#place;
    const { site, dtype } = this.#spec;
    builder.branch(this.#busy, () => {
      for (const { offset, held } of this.#shares) {
        const value = decode(held, dtype);
        for (const [at, part] of (site.along === SIDE ? [value] : lanesOf(value)).entries()) {
          builder.store(this.shared, this.#place, part, { offset: offset + this.offsetOf(at) });
        }
      }
    });
  }
}

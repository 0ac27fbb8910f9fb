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
import { alignmentOf, floorPowerOfTwo, type Thread, type TileVector, tileVectors, VECTOR_BYTES } from './grid.ts';
import { closestAxis } from './rewrite.ts';
import { type Domain, indexAt, lanesOf, lastStride, type Site, type SiteSpec } from './site.ts';

const [SIDE, DEPTH] = [1, 2];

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

/** Elements from one depth to the next in shared memory. The gap spreads a transposing store over the banks. */
export function pitchOf(extent: number, dtype: DType): number {
  return extent + VECTOR_BYTES / BYTES[REGISTER_TYPE[dtype]];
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
  const lanes = bounds.length > 0 ? 1 : alignmentOf(widest, [sizeOf(domain.dimensions[along]), extent, depth]);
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

interface Share {
  /** Where the vector starts in the tile. */
  readonly side: Value;
  readonly depth: Value;
  readonly held: Variable;
}

export class TileLoader {
  readonly shared: Memory;
  readonly pitch: number;
  readonly #spec: Bound<LoaderSpec>;
  readonly #batch: Value;
  readonly #start: Value;
  readonly #shares: readonly Share[];
  /** False on the threads that a small tile leaves idle. */
  readonly #busy: Value;

  /** `start` is where the workgroup's tile begins along the side. */
  constructor(thread: Thread, spec: Bound<LoaderSpec>, stages: number, batch: Value, start: Value) {
    const { builder, id, workgroupSize } = thread;
    const { dtype, site, extent, depth } = spec;
    const element = ELEMENT_TYPE[dtype];
    const zero = builder.constant(element === 'u16' ? 'i32' : REGISTER_TYPE[dtype], 0, site.width);
    const shareOf = ({ major, minor }: TileVector): Share => {
      const held = builder.variable(zero);
      return site.along === DEPTH ? { side: major, depth: minor, held } : { side: minor, depth: major, held };
    };
    const [lines, length] = site.along === DEPTH ? [extent, depth] : [depth, extent];
    const vectors = (extent * depth) / site.width;
    this.#spec = spec;
    this.#batch = batch;
    this.#start = start;
    this.#shares = tileVectors(thread, lines, length, site.width).map(shareOf);
    this.#busy = vectors < workgroupSize ? id.lt(vectors) : builder.constant('bool', 1);
    this.pitch = pitchOf(extent, dtype);
    this.shared = builder.shared(REGISTER_TYPE[dtype], stages * depth * this.pitch);
  }

  /**
   * Starts loading the tile at depth `first`. Nothing here waits for a load, so the wait falls after the arithmetic.
   * Depths from `end` on are zeros. Past the side's end, the last elements repeat: their products are never stored.
   */
  fetch(first: Value, end: Value | undefined): void {
    const { builder } = first;
    const { site, bounds, length, straight } = this.#spec;
    const last = length.sub(site.along === SIDE ? site.width : 1);
    builder.branch(this.#busy, () => {
      for (const { side, depth, held } of this.#shares) {
        const position = this.#start.add(side).min(last);
        const locate = (view: Site): Value =>
          straight
            ? indexAt(view, [this.#batch, position, first]).add(depth.mul(lastStride(view, DEPTH)))
            : indexAt(view, [this.#batch, position, first.add(depth)]);
        const tests = bounds.map((bound) => {
          const coordinate = locate(bound.site);
          return coordinate.ge(0).and(coordinate.lt(bound.limit));
        });
        if (end) tests.push(first.add(depth).lt(end));
        const index = locate(site);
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

  /** Where a stage of the pipeline starts in shared memory. */
  baseOf(stage: Value): Value {
    return stage.mul(this.#spec.depth * this.pitch);
  }

  /** Writes what was last fetched to a stage. */
  commit(stage: Value): void {
    const { builder } = stage;
    const { site, dtype } = this.#spec;
    builder.branch(this.#busy, () => {
      for (const { side, depth, held } of this.#shares) {
        const index = this.baseOf(stage).add(depth.mul(this.pitch).add(side));
        const value = decode(held, dtype);
        const parts = site.along === SIDE ? [value] : lanesOf(value);
        for (const [at, part] of parts.entries()) builder.store(this.shared, index, part, { offset: at * this.pitch });
      }
    });
  }
}

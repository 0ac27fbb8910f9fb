/**
 * A tile of one operand in shared memory. Halves stay packed two to a word, in lines that run the way they do in global
 * memory, because a fragment can be loaded in either order.
 */
import { sizeOf } from '../../../core/shape.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { type Bound, type BufferSlot, buffer, inputBuffer, size, type ValueSlot } from '../../launch.ts';
import { range, type Thread, tileVectors } from '../grid.ts';
import { indexAt, type SiteSpec } from '../site.ts';
import { type Operand, runsAlongDepth } from '../tile-loader.ts';
import type { FragmentPlace } from './fragments.ts';

const [SIDE, DEPTH] = [1, 2];
/** In one 16-byte access. */
export const HALVES = 8;
const WORDS = HALVES / 2;

export interface HalfTileSpec {
  readonly site: SiteSpec;
  /** Whether the view is aligned, so that `memory` can be read as whole words. Otherwise halves come one by one. */
  readonly aligned: boolean;
  readonly memory: BufferSlot;
  readonly length: ValueSlot;
  readonly extent: number;
  readonly depth: number;
}

/** The gap of one access between lines spreads a fragment's rows over the banks. */
function layoutOf(
  alongDepth: boolean,
  extent: number,
  depth: number,
): { lines: number; length: number; pitch: number } {
  const [lines, length] = alongDepth ? [extent, depth] : [depth, extent];
  return { lines, length, pitch: length / 2 + WORDS };
}

export function halfTileBytes(operand: Operand, extent: number, depth: number): number {
  const { lines, pitch } = layoutOf(runsAlongDepth(operand), extent, depth);
  return lines * pitch * Int32Array.BYTES_PER_ELEMENT;
}

export function halfTileSpec(operand: Operand, extent: number, depth: number): HalfTileSpec {
  const { domain, view } = operand;
  const along = runsAlongDepth(operand) ? DEPTH : SIDE;
  const halves = inputBuffer(view.input, 'f16');
  const site = domain.site(view, halves, { along, lanes: HALVES });
  const aligned = site.width === HALVES && sizeOf(domain.dimensions[along]) % HALVES === 0;
  const memory = aligned ? buffer(halves.position, 'i32') : halves;
  return {
    site: { ...site, memory: undefined },
    aligned,
    memory,
    length: size(sizeOf(domain.dimensions[SIDE])),
    extent,
    depth,
  };
}

export class HalfTile {
  readonly alongDepth: boolean;
  readonly #spec: Bound<HalfTileSpec>;
  readonly #batch: Value;
  readonly #start: Value;
  readonly #shared: Memory;
  readonly #pitch: number;
  readonly #shares: readonly { readonly major: Value; readonly minor: Value; readonly held: Variable }[];

  /** `start` is where the tile begins along the side. Its accesses must divide evenly among the threads. */
  constructor(thread: Thread, spec: Bound<HalfTileSpec>, batch: Value, start: Value) {
    const { builder } = thread;
    this.alongDepth = spec.site.along === DEPTH;
    const { lines, length, pitch } = layoutOf(this.alongDepth, spec.extent, spec.depth);
    this.#spec = spec;
    this.#batch = batch;
    this.#start = start;
    this.#pitch = pitch;
    this.#shared = builder.shared('i32', lines * pitch);
    this.#shares = tileVectors(thread, lines, length, HALVES).map((vector) => ({
      ...vector,
      held: builder.variable(builder.constant('i32', 0, WORDS)),
    }));
  }

  /** Starts loading the tile at depth `first`. Depths from `end` on are zeros, and the side's last elements repeat. */
  fetch(first: Value, end: Value | undefined): void {
    for (const { major, minor, held } of this.#shares) {
      const side = this.#start.add(this.alongDepth ? major : minor);
      const depth = first.add(this.alongDepth ? minor : major);
      held.set(this.#spec.aligned ? this.#loadWords(side, depth, end) : this.#loadHalves(side, depth, end));
    }
  }

  /** Writes what was last fetched to shared memory. */
  commit(): void {
    for (const { major, minor, held } of this.#shares) {
      const index = major.mul(this.#pitch).add(minor.div(2));
      held.builder.store(this.#shared, index, held);
    }
  }

  /** The place of the fragment that starts at this point of the tile. */
  placeOf(side: Value, depth: number): FragmentPlace {
    const index = this.alongDepth ? side.mul(this.#pitch).add(depth / 2) : side.div(2).add(depth * this.#pitch);
    return { memory: this.#shared, index, pitch: this.#pitch };
  }

  #loadWords(side: Value, depth: Value, end: Value | undefined): Value {
    const { site, memory, length } = this.#spec;
    const [sideLanes, depthLanes] = this.alongDepth ? [1, HALVES] : [HALVES, 1];
    const point = [this.#batch, side.min(length.sub(sideLanes)), end ? depth.min(end.sub(depthLanes)) : depth];
    const words = side.builder.load(memory, indexAt(site, point).shiftRight(1), { lanes: WORDS });
    return end ? depth.lt(end).select(words, 0) : words;
  }

  #loadHalves(side: Value, depth: Value, end: Value | undefined): Value {
    const { site, memory, length } = this.#spec;
    const halfAt = (lane: number): Value => {
      const [across, down] = this.alongDepth ? [side, depth.add(lane)] : [side.add(lane), depth];
      const point = [this.#batch, across.min(length.sub(1)), end ? down.min(end.sub(1)) : down];
      const bits = side.builder.load(memory, indexAt(site, point));
      return end ? down.lt(end).select(bits, 0) : bits;
    };
    return side.builder.pack(range(WORDS).map((word) => halfAt(2 * word).or(halfAt(2 * word + 1).shiftLeft(16))));
  }
}

/**
 * The innermost loop of every product: a tile of sums held in registers. Each step broadcasts one column of A, loads one
 * row of B, and adds their outer product, so r + v loads feed r × v multiply-adds.
 */
import type { Dialect } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import { ELEMENT_BYTES } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { decode, REGISTER_TYPE } from '../../../ops/storage.ts';
import { type Address, advance, range } from '../access.ts';
import { addressesAlong, at, type Matrix } from './copy.ts';

export interface Tile {
  readonly rows: number;
  readonly vectors: number;
  readonly lanes: number;
}

/** The rows of B under one tile. Columns are contiguous, unless the tile has one lane. */
export interface Panel extends Matrix {
  /** In place of `rowStride`: each row's distance from `start`. */
  readonly rowOffsets?: { readonly memory: Memory; readonly start: Value };
  /** The live lanes of the last vector, where the rest may not be read. */
  readonly lastCount?: Value;
  /** For a B that streams from memory: each step prefetches its row of the panel that is this many elements on. */
  readonly streamAhead?: Value;
}

/** Memory that a later tile will read: each turn of this one prefetches `length` elements of it, and moves on by `leap`. */
export interface Lookahead {
  readonly memory: Memory;
  readonly start: Value;
  readonly length: number;
  readonly leap: Value;
}

export interface TileOptions {
  /** Steps per turn of the loop. More saves counting, and costs code. */
  readonly unroll: number;
  readonly ahead?: Lookahead;
  /** Rows of A, counted from the tile's first, that each turn prefetches at its own depth. */
  readonly rowsAhead?: readonly Value[];
  /** Independent sets of sums that steps take turns among, for a tile too small to hide the latency of an addition. */
  readonly chains?: number;
}

export const LINE_BYTES = 64;

/** WebAssembly has no prefetch, so working out what to prefetch would be wasted. */
export function canPrefetch({ indexBits }: Dialect): boolean {
  return indexBits === 64;
}

/** Prefetches `length` contiguous elements. */
export function prefetchRun(memory: Memory, { index, offset }: Address, length: number): void {
  const { builder } = index;
  if (!canPrefetch(builder.dialect)) return;
  const perLine = LINE_BYTES / ELEMENT_BYTES[memory.element];
  for (let first = 0; first < length; first += perLine) builder.prefetch(memory, index, offset + first);
}

export function multiplyAdd(x: Value, y: Value, sum: Value): Value {
  return x.type === 'i32' ? x.mul(y).add(sum) : x.fma(y, sum);
}

/** Returns the sums, by row and then by vector. */
export function multiplyTile(tile: Tile, a: Matrix, b: Panel, depth: Value, options: TileOptions): Variable[][] {
  const { builder } = depth;
  const { rows, vectors, lanes } = tile;
  const { rowOffsets } = b;
  const { ahead, rowsAhead = [] } = canPrefetch(builder.dialect) ? options : ({} as Partial<TileOptions>);
  // Engines with no fused multiply-add also hoist every load of a turn above its arithmetic, and would spill.
  const unroll = builder.dialect.fusedMultiplyAdd ? options.unroll : 1;
  const zero = builder.constant(REGISTER_TYPE[a.dtype], 0, lanes);
  const chains = range(Math.min(options.chains ?? 1, unroll)).map(() =>
    range(rows).map(() => range(vectors).map(() => builder.variable(zero))),
  );

  // Rows of A that are a constant distance apart share one running index.
  const starts = addressesAlong(a.start, a.rowStride, rows);
  const walkers = new Map(
    [...new Set(starts.map(({ index }) => index))].map((index) => [index, builder.variable(index)]),
  );
  const rowsOfA = starts.map(({ index, offset }) => ({ index: walkers.get(index) as Variable, offset }));
  const rowOfB = builder.variable(rowOffsets?.start ?? b.start);
  const strideOfB = rowOffsets ? builder.index(1) : b.rowStride;
  const prefetched = ahead && builder.variable(ahead.start);
  const distances = rowsAhead.map((row) => row.mul(a.rowStride));

  const accumulate = (step: number): void => {
    const sums = chains[step % chains.length];
    let rowStart: Address = advance(at(rowOfB), strideOfB, step);
    if (rowOffsets) {
      const distance = builder.load(rowOffsets.memory, rowStart.index, { offset: rowStart.offset });
      rowStart = at(b.start.add(distance.convert('index')));
    }
    if (b.streamAhead) prefetchRun(b.memory, advance(rowStart, b.streamAhead, 1), vectors * lanes);
    const broadcast = (row: number): Value => {
      const { index, offset } = advance(rowsOfA[row], a.columnStride, step);
      return decode(builder.load(a.memory, index, { lanes, offset, splat: true }), a.dtype);
    };
    const load = (vector: number): Value => {
      const { index, offset } = advance(rowStart, b.columnStride, vector * lanes);
      const count = vector === vectors - 1 ? b.lastCount : undefined;
      return decode(builder.load(b.memory, index, { lanes, offset, count }), b.dtype);
    };
    const add = (sum: Variable, x: Value, y: Value): void => sum.set(multiplyAdd(x, y, sum));
    // The shorter side stays in registers while the longer one passes through a single register.
    if (vectors <= rows) {
      const held = range(vectors).map(load);
      for (const row of range(rows)) {
        const passing = broadcast(row);
        for (const vector of range(vectors)) add(sums[row][vector], passing, held[vector]);
      }
    } else {
      const held = range(rows).map(broadcast);
      for (const vector of range(vectors)) {
        const passing = load(vector);
        for (const row of range(rows)) add(sums[row][vector], held[row], passing);
      }
    }
  };
  const walk = (steps: number): void => {
    for (const step of range(steps)) accumulate(step);
    for (const walker of walkers.values()) walker.set(walker.add(a.columnStride.mul(steps)));
    rowOfB.set(rowOfB.add(strideOfB.mul(steps)));
  };

  const left = depth.rem(unroll);

  builder.loop(left, depth, unroll, () => {
    for (const distance of distances) builder.prefetch(a.memory, rowsOfA[0].index.add(distance));
    if (ahead && prefetched) {
      prefetchRun(ahead.memory, at(prefetched), ahead.length);
      prefetched.set(prefetched.add(ahead.leap));
    }
    walk(unroll);
  });
  builder.loop(0, left, 1, () => walk(1));
  const [sums, ...others] = chains;
  for (const other of others.map((chain) => chain.flat())) {
    for (const [position, sum] of sums.flat().entries()) sum.set(sum.add(other[position]));
  }
  return sums;
}

/**
 * Multiplies one cache block, tile by tile, into sums in scratch. A strip of A stays in the first-level cache while it
 * meets every panel of B, which waits in the second.
 *
 * Sums are padded to whole vectors, so no tile has a partial store, and the epilogue is generated once, not per register.
 */

import { ceilDivide, roundUp } from '../../../core/shape.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { type Bound, type BufferSlot, fixed, size, type ValueSlot } from '../../launch.ts';
import { range } from '../access.ts';
import { addressesAlong, copyBlock, type Matrix, matrixFrom, plainPanels, scratchMatrix } from './copy.ts';
import type { Tile, TileOptions } from './microkernel.ts';
import { LINE_BYTES, type Lookahead, multiplyTile, type Panel, prefetchRun } from './microkernel.ts';
import type { Arithmetic, SumType } from './product.ts';
import { type Tiling, widthOf } from './tiles.ts';
import type { Workspace } from './workspace.ts';

/** Steps per turn in whole tiles. */
export const UNROLL = 4;
/** Rows of A copied at a time: whole tiles and whole cache lines of a transposed A, in little cache. */
const STAGED_ROWS = 48;
/** Each takes a general register and a load slot in every turn. */
const MAX_ROWS_AHEAD = 3;
const MAX_LINES_AHEAD = 8;
/** A tile of more sums keeps the adders busy by itself. */
const MAX_CHAINED_SUMS = 6;

/** Scratch of which each thread has its own part. */
export interface Private {
  readonly memory: BufferSlot;
  readonly length: ValueSlot;
}

const CACHE_LINE_ELEMENTS = 16;

export function privateScratch(workspace: Workspace, element: SumType, length: number, owners: number): Private {
  // The spare line takes the overrun of a last vector, and keeps neighbouring threads off each other's lines.
  const padded = roundUp(length, CACHE_LINE_ELEMENTS) + CACHE_LINE_ELEMENTS;
  return { memory: workspace.scratch(element, padded * owners), length: size(padded) };
}

/** A row length that is an odd number of cache lines, so that rows fall in different sets of the cache. */
export function pitchFor(columns: number): number {
  return roundUp(columns + CACHE_LINE_ELEMENTS, 2 * CACHE_LINE_ELEMENTS) - CACHE_LINE_ELEMENTS;
}

/** Room for rows of A that the microkernel cannot read well where they lie. */
export interface Staging extends Private {
  readonly pitch: ValueSlot;
}

export function stagingFor(
  workspace: Workspace,
  { type }: Arithmetic,
  rows: number,
  depth: number,
  threads: number,
): Staging {
  // The pitch is a constant of the kernel, so it takes few values.
  const pitch = pitchFor(roundUp(depth, 128));
  return { ...privateScratch(workspace, type, Math.min(rows, STAGED_ROWS) * pitch, threads), pitch: fixed(pitch) };
}

export interface Sums {
  readonly memory: Memory;
  readonly start: Value;
  readonly pitch: Value;
  /** How far apart strips lie, per row. It is the pitch, or 0 where each strip is used up before the next. */
  readonly stripPitch: Value;
  /** For sums that are not padded: the live lanes of the last vector, given the columns left at the right edge. */
  lastCount?(live?: Value): Value | undefined;
}

export interface BlockWork {
  readonly tiling: Tiling;
  /** Steps per turn in whole tiles, if not the usual. */
  readonly unroll?: number;
  readonly rows: Value;
  readonly columns: Value;
  readonly depth: Value;
  readonly a: Matrix;
  readonly staging?: Bound<Staging>;
  readonly sums: Sums;
  /** Whether `sums` hold earlier terms to add to. */
  readonly continues: Value;
  /** Whether `sums` have left the core's caches since they were last used. */
  readonly sumsAreCold?: boolean;
  /** B from `column` on. `live` is how many columns are left, at the right edge only. */
  panelAt(column: Value, live?: Value): Panel;
  /** How many rows of the next strip of A each tile prefetches. */
  readonly rowsAhead?: number;
  /** Whether small tiles may sum in two chains. Then an output's rounding depends on the tile that it falls in. */
  readonly chainsEdges?: boolean;
  /** What else the tile at this strip and column should prefetch as it goes. */
  lookahead?(strip: Value, column: Value): Lookahead;
  /** Multiplies the right edge in its own way, where that is one vector. */
  narrowEdge?(a: Matrix, rows: number): Variable[][];
  beforeTile?(row: Value, column: Value): void;
  /** Takes each tile's sums in registers, in place of `sums`. */
  takeTile?(row: Value, column: Value, sums: Value[][], live?: Value): void;
  /** Called when `height` rows from `row` are done. Their sums begin at `start`. */
  afterStrip?(row: Value, height: Value, start: Value): void;
}

/** The columns that whole tiles cover. The last of them may run up to a vector past the end, unless it is `strict`. */
function tiledColumns(columns: Value, tiling: Tiling): Value {
  const padded = columns.add(tiling.lanes - 1);
  return padded.sub(padded.rem(widthOf(tiling)));
}

/** Shares the rows of a strip among the whole tiles across a block. */
export function rowsAheadFor(tile: Tile, columns: number): number {
  return Math.min(MAX_ROWS_AHEAD, tile.rows, ceilDivide(tile.rows, Math.floor(columns / widthOf(tile))));
}

/** The `count` rows that the tile at `column` prefetches, counted from its own first. */
export function rowsAheadAt(tile: Tile, column: Value, count: number): Value[] {
  const first = column
    .div(widthOf(tile))
    .mul(count)
    .min(tile.rows - count);
  return range(count).map((below) => first.add(tile.rows + below));
}

/** How many lines a turn has to prefetch for `rows` to cover a panel of B between them. */
export function linesAheadFor(tile: Tile, rows: number, bytes: number): number {
  const lines = (UNROLL * widthOf(tile) * bytes) / LINE_BYTES;
  return Math.min(MAX_LINES_AHEAD, ceilDivide(lines, Math.max(1, Math.floor(rows / tile.rows))));
}

function optionsFor(work: BlockWork, tile: Tile, row: Value, column: Value): TileOptions {
  const { tiling, rowsAhead = 0 } = work;
  if (tile.rows < tiling.rows || tile.vectors < tiling.vectors) {
    const chains = work.chainsEdges && tile.rows * tile.vectors <= MAX_CHAINED_SUMS ? 2 : 1;
    return { unroll: chains, chains };
  }
  return {
    unroll: work.unroll ?? UNROLL,
    ahead: work.lookahead?.(row.div(tiling.rows), column),
    rowsAhead: rowsAheadAt(tiling, column, rowsAhead),
  };
}

function storeSums({ sums, continues, tiling }: BlockWork, corner: Value, tile: Variable[][], live?: Value): void {
  const { builder } = corner;
  const { lanes } = tiling;
  const lastCount = sums.lastCount?.(live);
  const places = addressesAlong(corner, sums.pitch, tile.length).flatMap(({ index, offset }, row) =>
    tile[row].map((sum, vector) => ({
      sum,
      index,
      access: {
        lanes,
        offset: offset + vector * lanes,
        count: vector === tile[row].length - 1 ? lastCount : undefined,
      },
    })),
  );
  builder.branch(continues, () => {
    for (const { sum, index, access } of places) sum.set(sum.add(builder.load(sums.memory, index, access)));
  });
  for (const { sum, index, access } of places) builder.store(sums.memory, index, sum, access);
}

function multiplyStrip(work: BlockWork, row: Value, rows: number, a: Matrix, start: Value): void {
  const { tiling, columns, depth, sums } = work;
  const { builder } = depth;
  const { lanes } = tiling;
  const multiply = (column: Value, vectors: number, live?: Value): void => {
    const options = optionsFor(work, { rows, vectors, lanes }, row, column);
    work.beforeTile?.(row, column);
    if (work.sumsAreCold) {
      for (const address of addressesAlong(start.add(column), sums.pitch, rows))
        prefetchRun(sums.memory, address, vectors * lanes);
    }
    const tile =
      live && work.narrowEdge
        ? work.narrowEdge(a, rows)
        : multiplyTile({ rows, vectors, lanes }, a, work.panelAt(column, live), depth, options);
    if (work.takeTile) work.takeTile(row, column, tile, live);
    else storeSums(work, start.add(column), tile, live);
  };
  // An edge as wide as a tile is there for its partial last vector.
  const isStrict = tiling.edgeVectors === tiling.vectors;
  const whole = isStrict ? columns.sub(columns.rem(widthOf(tiling))) : tiledColumns(columns, tiling);
  builder.loop(0, whole, widthOf(tiling), (column) => multiply(column, tiling.vectors));
  if (tiling.edgeVectors > 0)
    builder.branch(whole.lt(columns), () => multiply(whole, tiling.edgeVectors, columns.sub(whole)));
}

export function multiplyBlock(work: BlockWork): void {
  const { tiling, rows, depth, staging, sums } = work;
  const { builder } = depth;
  const multiplyRows = (from: Value, to: Value, a: Matrix): void =>
    builder.loop(from, to, tiling.rows, (row) => {
      const start = sums.start.add(row.mul(sums.stripPitch));
      const strip = (height: number) => (): void =>
        multiplyStrip(work, row, height, matrixFrom(a, row.sub(from)), start);
      const height = rows.sub(row).min(tiling.rows);
      if (tiling.edgeRows === 0) strip(tiling.rows)();
      else builder.branch(height.eq(tiling.rows), strip(tiling.rows), strip(tiling.edgeRows));
      work.afterStrip?.(row, height, start);
    });
  if (!staging) {
    multiplyRows(builder.index(0), rows, work.a);
    return;
  }
  const { memory, pitch } = staging;
  const start = builder.builtin('thread').mul(staging.length);
  const staged = scratchMatrix(memory, start, pitch, 1);
  const group = STAGED_ROWS - (STAGED_ROWS % tiling.rows);
  builder.loop(0, rows, group, (from) => {
    const to = from.add(group).min(rows);
    copyBlock(matrixFrom(work.a, from), plainPanels(memory, start, pitch, tiling.lanes), to.sub(from), depth);
    multiplyRows(from, to, staged);
  });
}

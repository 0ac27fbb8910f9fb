/**
 * A matrix with contiguous rows times a few vectors, as dot products: lanes run along the depth, and are added up at the
 * end. The matrix is read once, so this runs at the speed of memory, which a core reaches only with many long streams.
 * So the rows of a tile lie far apart, and each runs on into the row below it.
 */

import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { decode, REGISTER_TYPE } from '../../../ops/storage.ts';
import { type Bound, launchOf, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { range } from '../access.ts';
import { coordinatesOf } from '../cursor.ts';
import { type Private, pitchFor, privateScratch } from './block.ts';
import { addressesAlong, copyBlock, type Matrix, matrixFrom, plainPanels, turn } from './copy.ts';
import { type EpilogueSpec, epilogueSpec, Outlet } from './epilogue.ts';
import { canPrefetch, LINE_BYTES, multiplyAdd, prefetchRun } from './microkernel.ts';
import type { SumType } from './product.ts';
import { arithmeticOf, matrixAt, type OperandSpec, operandSpec, type Product, rowStride } from './product.ts';

import { evenPart, forEachItem, type Items, MAX_TASK_CYCLES, shareItems, threadsFor } from './tasks.ts';
import type { Workspace } from './workspace.ts';

export const MAX_DOT_COLUMNS = 4;
/** Rows whose sums wait for the epilogue together. */
const MAX_BLOCK_ROWS = 2048;
const BYTES_PER_CYCLE = 8;
/** Further ahead hides more latency, but takes buffers from the processor's own prefetches. */
const PREFETCH_BYTES = 512;
/** Rows a multiple of this apart share one set of the first-level cache, which eight of them would fill. */
const CACHE_WAY_BYTES = 4096;
const ROW_CYCLES = 4;
/** Independent sums that hide the latency of an addition. */
const CHAINS = 4;
/** With their operands, this many sums fit sixteen registers. */
const MAX_NARROW_SUMS = 8;

interface DotsSpec {
  readonly items: Items;
  /** [...batch, blocks of rows] */
  readonly grid: readonly ValueSlot[];
  readonly blockRows: ValueSlot;
  readonly m: ValueSlot;
  readonly k: ValueSlot;
  readonly tile: { readonly rows: number; readonly columns: number; readonly lanes: number };
  readonly a: OperandSpec;
  readonly b: OperandSpec;
  /** Room for the columns of B, if they are not contiguous. */
  readonly gathered?: Private & { readonly pitch: ValueSlot };
  readonly sums: Private & { readonly pitch: ValueSlot };
  readonly epilogue: EpilogueSpec;
}

/** Each of `rowStarts` in `a` times each row of `b`. Returns the sums lane by lane, for each row of `b`. */
function dotTile(tile: DotsSpec['tile'], a: Matrix, rowStarts: readonly Value[], b: Matrix, depth: Value): Value[][] {
  const { builder } = depth;
  const { rows, columns, lanes } = tile;
  const chains = ceilDivide(CHAINS, rows * columns);
  const zero = builder.constant(REGISTER_TYPE[a.dtype], 0, lanes);
  const sums = range(columns).map(() => range(rows).map(() => range(chains).map(() => builder.variable(zero))));
  const columnStarts = range(columns).map((column) => matrixFrom(b, column).start);
  const accumulate = (step: Value, chain: number, vector: number, count?: Value): void => {
    const load = ({ memory, dtype }: Matrix, start: Value): Value =>
      decode(builder.load(memory, start.add(step), { lanes, offset: vector * lanes, count }), dtype);
    const held = columnStarts.map((start) => load(b, start));
    rowStarts.forEach((start, row) => {
      const passing = load(a, start);
      if (!count && vector === 0)
        prefetchRun(a.memory, { index: start.add(step), offset: PREFETCH_BYTES / BYTES[a.dtype] }, 1);
      for (const [column, other] of held.entries()) {
        const sum = sums[column][row][chain];
        sum.set(multiplyAdd(passing, other, sum));
      }
    });
  };
  // Each chain takes its own stretch of the depth, a cache line at a time where the target can prefetch.
  const vectors = canPrefetch(builder.dialect) ? LINE_BYTES / (lanes * BYTES[zero.type as SumType]) : 1;
  const stretch = depth.div(chains * vectors * lanes).mul(vectors * lanes);
  builder.loop(0, stretch, vectors * lanes, (step) => {
    for (const vector of range(vectors))
      for (const chain of range(chains)) accumulate(step.add(stretch.mul(chain)), chain, vector);
  });
  builder.loop(stretch.mul(chains), depth, lanes, (step) => accumulate(step, 0, 0, depth.sub(step).min(lanes)));
  return sums.map((column) =>
    column.map((chain) => chain.reduce<Value>((total, sum, at) => (at ? total.add(sum) : sum), zero)),
  );
}

/** Sums the lanes of each vector. Lane i of the results, laid end to end, is the sum of vector i. */
function sumLanes(vectors: readonly Value[]): Value[] {
  const { lanes } = vectors[0];
  let sums = [...vectors];
  // Each round merges pairs of vectors: lanes with the round's bit clear go to the first, and the others to the second.
  for (let bit = 1; bit < lanes; bit *= 2) {
    const picks = (flip: number): number[] => range(lanes).map((lane) => (lane & bit ? lanes : 0) + (lane ^ flip));
    sums = range(ceilDivide(sums.length, 2)).map((pair) => {
      const [x, y = x] = sums.slice(2 * pair);
      return x.shuffle(y, picks(0)).add(x.shuffle(y, picks(bit)));
    });
  }
  return sums;
}

/** A tile one vector wide for a product's last few columns, which are the rows of `b`. Other lanes are arbitrary. */
export function narrowTile(tile: DotsSpec['tile'], a: Matrix, b: Matrix, depth: Value): Variable[][] {
  const together = Math.max(1, Math.floor(MAX_NARROW_SUMS / tile.columns));
  return range(ceilDivide(tile.rows, together)).flatMap((group) => {
    const rows = Math.min(together, tile.rows - group * together);
    const starts = range(rows).map((row) => matrixFrom(a, group * together + row).start);
    const byColumn = dotTile({ ...tile, rows }, a, starts, b, depth);
    return range(rows).map((row) => [depth.builder.variable(sumLanes(byColumn.map((column) => column[row]))[0])]);
  });
}

function dotProducts(builder: Builder, spec: Bound<DotsSpec>): void {
  const { tile, k, sums, gathered } = spec;
  const thread = builder.builtin('thread');
  const rowAxis = spec.grid.length - 1;
  const start = thread.mul(sums.length);
  forEachItem(builder, spec.items, builder.builtin('groupX'), (item) => {
    const place = coordinatesOf(builder, item, spec.grid);
    const batch = place.slice(0, rowAxis);
    const top = place[rowAxis].mul(spec.blockRows);
    const rows = spec.m.sub(top).min(spec.blockRows);
    const a = matrixAt(spec.a, [...batch, top]);
    const given = matrixAt(spec.b, batch);
    let b: Matrix = turn(given);
    if (gathered) {
      const panels = plainPanels(gathered.memory, thread.mul(gathered.length), gathered.pitch, tile.lanes);
      copyBlock(b, panels, builder.index(tile.columns), k);
      b = { ...panels, dtype: REGISTER_TYPE[b.dtype], columnStride: builder.index(1) };
    }
    const apart = rows.add(tile.rows - 1).div(tile.rows);
    builder.loop(0, apart, 1, (row) => {
      // Past the last row, a tile repeats it.
      const rowStarts = range(tile.rows).map((part) => matrixFrom(a, row.add(apart.mul(part)).min(rows.sub(1))).start);
      dotTile(tile, a, rowStarts, b, k).forEach((byLane, column) => {
        const totals = sumLanes(byLane);
        addressesAlong(start.add(sums.pitch.mul(column)).add(row), apart, tile.rows).forEach(
          ({ index, offset }, part) => {
            builder.store(sums.memory, index, totals[Math.floor(part / tile.lanes)].lane(part % tile.lanes), {
              offset,
            });
          },
        );
      });
    });
    const outlet = Outlet.at(spec.epilogue, [...batch, top]);
    builder.loop(0, tile.columns, 1, (column) => {
      outlet.moved(rowAxis + 1, column).writeRun(rowAxis, rows, sums.memory, start.add(column.mul(sums.pitch)));
    });
  });
}

/** Rows to read at once, the usual best first. */
export function dotRows({ dtype, m, n, a }: Product, target: CpuTarget): number[] {
  // With several columns, half the registers go to the lines being multiplied.
  const most = Math.min(
    m,
    n === 1 ? target.vectorRegisters - 3 : Math.max(2, Math.floor(target.vectorRegisters / 2 / n)),
  );
  const collides = (rowStride(a) * BYTES[dtype]) % CACHE_WAY_BYTES === 0;
  return [...new Set([...(collides ? [4, 8] : [8, 4]), 12, 2].map((rows) => Math.min(rows, most)))];
}

/** Of one row. */
export function dotCycles({ dtype, n, k }: Product): number {
  return (k * BYTES[dtype]) / BYTES_PER_CYCLE + n * ROW_CYCLES;
}

export function dotsLaunch(product: Product, rows: number, workspace: Workspace, target: CpuTarget): Launch {
  const { dtype, batch, m, n, k } = product;
  const { type, bytes, lanes } = arithmeticOf(dtype, target);
  const gathers = rowStride(product.b) !== 1;
  const cycles = sizeOf(batch) * m * dotCycles(product);
  const threads = threadsFor(cycles, target, gathers ? n * k * bytes : 0);
  const blockCycles = Math.min(MAX_TASK_CYCLES, threads > 1 ? cycles / (8 * threads) : cycles);
  const blockRows = evenPart(m, Math.min(MAX_BLOCK_ROWS, blockCycles / dotCycles(product) + rows), rows);
  const blocks = ceilDivide(m, blockRows);
  const { items, tasks } = shareItems(sizeOf(batch) * blocks, blockRows * dotCycles(product), threads);
  const lines = (length: number): DotsSpec['sums'] => {
    const pitch = pitchFor(length);
    return { ...privateScratch(workspace, type, n * pitch, threads), pitch: size(pitch) };
  };
  const spec: DotsSpec = {
    items,
    grid: [...batch, blocks].map(size),
    blockRows: size(blockRows),
    m: size(m),
    k: size(k),
    tile: { rows, columns: n, lanes },
    a: operandSpec(product.a, dtype),
    b: operandSpec(product.b, dtype),
    gathered: gathers ? lines(k) : undefined,
    sums: lines(blockRows + rows),
    epilogue: epilogueSpec(product.output, target),
  };
  return launchOf(dotProducts, spec, { name: 'dot_products', dialect: target, groups: [tasks], threads });
}

/**
 * The cache-blocked product. A task owns a block of the output, and goes through the depth in chunks: it packs a chunk of
 * B into panels that fit the second-level cache, then passes every strip of A over them. A is read where it lies when
 * its rows are contiguous. Each chunk is summed from zero and then added on, which also keeps rounding errors small.
 *
 * Tasks have to be short, and blocks large to repay their packing. So a deep product takes several launches, each over a
 * part of the depth, and sums wait between them: in the output if it can hold them, and otherwise in scratch, a wave of
 * blocks at a time.
 */

import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import { type BufferSlot, buffer, launchOf, size } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { linesAheadFor, pitchFor, privateScratch, rowsAheadFor, stagingFor } from './block.ts';
import { type BlockedSpec, blockedProduct, type PrepackSpec, prepack, type SourceSpec } from './blocked-kernel.ts';
import { MAX_DOT_COLUMNS } from './dots.ts';
import { epilogueCost, epilogueSpec, MAX_INLINE_COST } from './epilogue.ts';
import { guarded } from './guard.ts';
import type { Tile } from './microkernel.ts';
import {
  arithmeticOf,
  columnStride,
  isStoredAsSummed,
  isTurned,
  operandSpec,
  type Product,
  rowStride,
} from './product.ts';
import type { Block } from './tasks.ts';
import { chooseBlock, evenPart, MAX_TASK_CYCLES, SCRATCH_BYTES, shareItems, threadsFor } from './tasks.ts';
import { MAX_STRIDED_ROWS, multiplyCycles, stepCycles, tilingOf, widthOf } from './tiles.ts';
import type { Workspace } from './workspace.ts';

export interface Blocking {
  readonly tile: Tile;
  /** The most steps in one chunk. */
  readonly depth: number;
  /** The share of the second-level cache that a chunk of B may fill. */
  readonly cacheShare: number;
  readonly source: SourceSpec['kind'];
  /** Whether to copy A even if it could be read where it lies. */
  readonly stagesA: boolean;

  /** Whether to prefetch what is too large for the core's caches. */
  readonly prefetches: boolean;
  /** With it, the launches do nothing unless this flag is raised. */
  readonly guard?: BufferSlot;
}

/** Cycles per 32 bytes: to fetch from beyond the core's own caches, to copy, and to copy with a transposition. */
export const FETCH_CYCLES = 3;
const COPY_CYCLES = 3;
const TRANSPOSE_CYCLES = 6;
/** Of starting a tile and storing its sums, per vector. */
const TILE_CYCLES = 2.5;
export const BLOCK_CYCLES = 300;
const PARTIAL_STORE_CYCLES = 10;
/** Of starting on a row of B, before the processor has seen which way it is being read. */
const ROW_CYCLES = 16;
/** The most sums in a block. More repay packing better, and make fewer tasks of a wave. */
const MAX_BLOCK_BYTES = 2 ** 19;
/** Of the sums that wait between launches. A longer wave leaves threads idle less often. */
const WAVE_BYTES = 28 * 2 ** 20;
/** A transposed block is read back at once, so it should still be in the second-level cache. */
const MAX_TURNED_BYTES = 2 ** 16;
const MAX_BLOCK_COLUMNS = 4096;

/** With many threads scratch runs short, and each divides its part between B and sums like this. */
const PANELS_SHARE = 0.62;
/** A chunk this shallow is a set of rows that stream from memory side by side. */
export const MAX_STREAMS = 16;
/** With more rows than this, waiting for B is too small a part of the time to repay prefetching it. */
const MAX_ROWS_FOR_COLD_B = 512;

/** A narrow edge needs this many rows to repay turning it, and this depth to repay adding up lanes. */
const NARROW_FROM = { rows: 32, depth: 128 };

export function mustStageA({ a, dtype, k }: Product, tile: Tile): boolean {
  return (
    !isStoredAsSummed(dtype) || tile.rows > MAX_STRIDED_ROWS || (columnStride(a) !== 1 && k > 1 && rowStride(a) === 1)
  );
}

/** Estimates part of the output over the whole depth. It is one block, unless cut `down` and `across`. */
export function blockCycles(
  product: Product,
  blocking: Blocking,
  target: CpuTarget,
): (rows: number, columns: number, down?: number, across?: number) => number {
  const { k, b } = product;
  const { tile, source } = blocking;
  const arithmetic = arithmeticOf(product.dtype, target);
  const perMultiply = multiplyCycles(arithmetic, target);
  const share = arithmetic.bytes / 32;
  const transposing = (TRANSPOSE_CYCLES * roundUp(k, tile.lanes)) / k;
  const perA = share * (FETCH_CYCLES + (blocking.stagesA ? transposing : 0));
  const packing = columnStride(b) === 1 ? COPY_CYCLES : transposing;
  const perB = share * (FETCH_CYCLES + (source === 'packed' ? packing : 0));
  const perRowOfB = source !== 'prepacked' && columnStride(b) === 1 ? ROW_CYCLES : 0;
  const perVector = TILE_CYCLES * ceilDivide(k, blocking.depth) + epilogueCost(product.output.epilogue) / 2;
  const perRow = product.n % tile.lanes === 0 ? 0 : PARTIAL_STORE_CYCLES;
  const turning = (rows: number): number =>
    isTurned(product) ? roundUp(rows, tile.lanes) * share * TRANSPOSE_CYCLES + ROW_CYCLES : 0;
  return (rows, columns, down = 1, across = 1) => {
    const perStep =
      stepCycles(tile, rows, columns, perMultiply) +
      across * rows * perA +
      down * (columns * perB + across * perRowOfB);
    const writing = rows * ((columns * perVector) / tile.lanes + perRow) + columns * turning(rows);
    return k * perStep + writing + down * across * BLOCK_CYCLES;
  };
}

/** How many columns at the right edge to take as dot products. */
function narrowColumnsOf({ m, n, k, a }: Product, { tile, stagesA }: Blocking, lanes: number): number {
  const columns = n % widthOf(tile);
  const repays = m >= NARROW_FROM.rows && k >= NARROW_FROM.depth && (stagesA || columnStride(a) === 1);
  return repays && n > columns && columns <= Math.min(lanes / 2, MAX_DOT_COLUMNS) ? columns : 0;
}

function coldParts(
  product: Product,
  blocking: Blocking,
  block: Block & { readonly depth: number; readonly carried: boolean },
  target: CpuTarget,
): BlockedSpec['cold'] {
  const { dtype, batch, m, n, k, a, b } = product;
  const { tile, source } = blocking;
  if (!blocking.prefetches || source === 'inPlace') return { rowsOfA: 0, linesOfB: 0, sums: false, output: false };
  const isLarge = (length: number): boolean => sizeOf(batch) * length * BYTES[dtype] > target.cacheBytes[1] / 2;
  const readsB =
    isLarge(k * n) && m <= MAX_ROWS_FOR_COLD_B && (source === 'prepacked' ? m > tile.rows : columnStride(b) === 1);
  const readsA = isLarge(m * k) && !blocking.stagesA && columnStride(a) === 1;
  return {
    rowsOfA: readsA ? rowsAheadFor(tile, Math.min(n, block.columns)) : 0,
    linesOfB: readsB ? linesAheadFor(tile, Math.min(m, block.rows), BYTES[dtype]) : 0,
    sums: block.carried,
    output: isLarge((m * n) / 2) && !isTurned(product),
  };
}

/** B must be the same matrix throughout the batch. */
function prepackedForm(product: Product, tile: Tile, workspace: Workspace, target: CpuTarget): BufferSlot {
  const { dtype, n, k, b } = product;
  const { type, bytes } = arithmeticOf(dtype, target);
  const strides = b.strides.slice(-2);
  const block = { k: 256, n: 16 * widthOf(tile) };
  const grid = [ceilDivide(k, block.k), ceilDivide(n, block.n)];
  const spec: PrepackSpec = {
    tile: { ...tile, rows: 1 },
    form: buffer(0, type, true),
    b: operandSpec({ input: 0, strides, offset: b.offset }, dtype),
    grid: grid.map(size),
    whole: { n: size(n), k: size(k) },
    block: { n: size(block.n), k: size(block.k) },
  };
  const launch = launchOf(prepack, spec, {
    name: 'prepack',
    dialect: target,
    groups: [sizeOf(grid)],
    threads: threadsFor(n * k, target),
  });
  return workspace.form(type, {
    input: b.input,
    key: `panels ${widthOf(tile)} ${dtype} ${k}x${n} ${strides} ${b.offset}`,
    bytes: roundUp(n, widthOf(tile)) * k * bytes,
    maker: { launches: [launch], forms: [], scratch: [] },
  });
}

export function blockedLaunches(
  product: Product,
  blocking: Blocking,
  workspace: Workspace,
  target: CpuTarget,
): Launch[] {
  const { dtype, batch, m, n, k } = product;
  const { tile, source } = blocking;
  const arithmetic = arithmeticOf(dtype, target);
  const { type, bytes, lanes } = arithmetic;
  const width = widthOf(tile);
  const depth = evenPart(k, blocking.depth, Math.min(blocking.depth, lanes));
  const chunks = ceilDivide(k, depth);
  const turns = isTurned(product);
  const fitsOutput = product.output.memory.element === type && columnStride(product.output) === 1;

  const cycles = blockCycles(product, blocking, target);
  const allCycles = sizeOf(batch) * cycles(m, n);
  const share = SCRATCH_BYTES / threadsFor(allCycles, target);
  const panelBytes = Math.min(target.cacheBytes[1] * blocking.cacheShare, share * PANELS_SHARE);
  const sumsBytes = Math.min(turns ? MAX_TURNED_BYTES : MAX_BLOCK_BYTES, share * (1 - PANELS_SHARE));
  const mostColumns = Math.min(panelBytes / (depth * bytes), MAX_BLOCK_COLUMNS);
  const widest = evenPart(n, mostColumns, width);
  const block = chooseBlock({
    copies: sizeOf(batch),
    rows: { length: m, unit: tile.rows, most: sumsBytes / (widest * bytes) },
    columns: { length: n, unit: width, most: widest },
    threads: threadsFor(allCycles, target),
    mostCycles: MAX_TASK_CYCLES * chunks,
    cycles,
  });
  const grid = [...batch, ceilDivide(m, block.rows), ceilDivide(n, block.columns)];
  const blocks = sizeOf(grid);
  const passDepth = depth * evenPart(chunks, (chunks * MAX_TASK_CYCLES) / block.cycles);
  const carried = passDepth < k;

  const sumsInOutput = carried && fitsOutput;
  const pitch = pitchFor(block.columns);
  const keepsBlock = chunks > 1 || turns;
  const sumsLength = (keepsBlock ? block.rows : tile.rows) * pitch;
  const threads = Math.min(blocks, threadsFor(allCycles, target));
  const wave = carried && !sumsInOutput ? evenPart(blocks, WAVE_BYTES / (sumsLength * bytes), threads) : blocks;

  const operand = operandSpec(product.b, dtype);
  const epilogue = epilogueSpec(product.output, target);
  const isBrief = epilogueCost(product.output.epilogue) <= MAX_INLINE_COST && epilogue.lanes === lanes;
  const writesTiles = chunks === 1 && isBrief && !turns;
  const hasPartialVector = (source === 'inPlace' || writesTiles || sumsInOutput) && n % lanes !== 0;
  const sourceSpec = (): SourceSpec => {
    if (source === 'inPlace')
      return {
        kind: source,
        operand,
        streamAhead: blocking.prefetches ? size(rowStride(product.b)) : undefined,
      };
    if (source === 'prepacked') return { kind: source, memory: prepackedForm(product, tile, workspace, target) };
    return { kind: source, operand, panels: privateScratch(workspace, type, depth * block.columns, threads) };
  };
  const tiling = tilingOf(tile, m, n);
  const narrowColumns = source === 'packed' ? narrowColumnsOf(product, blocking, lanes) : 0;
  const turnedPitch = pitchFor(block.rows);
  const { items } = shareItems(wave, block.cycles, threads);
  const spec: BlockedSpec = {
    pass: { firstBlock: size(0), from: size(0), to: size(k), items },
    tiling: hasPartialVector && tiling.edgeVectors === 0 ? { ...tiling, edgeVectors: tile.vectors } : tiling,
    streaming: blocking.depth <= MAX_STREAMS ? { streams: blocking.depth, chunks: size(chunks) } : undefined,
    guard: blocking.guard,
    grid: grid.map(size),
    whole: { m: size(m), n: size(n), k: size(k) },
    block: { m: size(block.rows), n: size(block.columns), k: size(depth) },
    a: operandSpec(product.a, dtype),
    staging: blocking.stagesA ? stagingFor(workspace, arithmetic, block.rows, depth, threads) : undefined,
    b: sourceSpec(),
    narrow:
      narrowColumns > 0
        ? {
            ...privateScratch(workspace, type, narrowColumns * pitchFor(depth), threads),
            columns: narrowColumns,
            pitch: size(pitchFor(depth)),
          }
        : undefined,
    sums: sumsInOutput
      ? { kind: 'output' }
      : {
          kind: 'scratch',
          ...privateScratch(workspace, type, sumsLength, carried ? Math.min(wave, blocks) : threads),
          pitch: size(pitch),
          stripPitch: size(keepsBlock ? pitch : 0),
          carried: size(Number(carried)),
        },
    turned: turns
      ? { ...privateScratch(workspace, type, block.columns * turnedPitch, threads), pitch: size(turnedPitch) }
      : undefined,
    epilogue,
    hasPartialVector,
    writesTiles,
    cold: coldParts(product, blocking, { ...block, depth, carried }, target),
  };

  // A huge product has thousands of passes. They differ only in `pass`, which makes the kernel's first arguments.
  const template = launchOf<BlockedSpec>(guarded(blockedProduct), spec, {
    name: 'blocked_product',
    dialect: target,
    groups: [],
    threads,
  });
  const launches: Launch[] = [];
  for (let first = 0; first < blocks; first += wave) {
    const count = Math.min(wave, blocks - first);
    const groups = [ceilDivide(count, items.perTask.value as number)];
    for (let from = 0; from < k; from += passDepth) {
      const pass = [first, from, Math.min(k, from + passDepth), count];
      launches.push({ ...template, groups, arguments: [...pass, ...template.arguments.slice(pass.length)] });
    }
  }
  return launches;
}

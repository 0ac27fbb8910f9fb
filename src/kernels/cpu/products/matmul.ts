/** The ways to run a matrix product, ranked by estimates that leave out the thread count. */

import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { Candidate, Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import {
  BLOCK_CYCLES,
  type Blocking,
  blockCycles,
  blockedLaunches,
  FETCH_CYCLES,
  MAX_STREAMS,
  mustStageA,
} from './blocked.ts';
import { dotCycles, dotRows, dotsLaunch, MAX_DOT_COLUMNS } from './dots.ts';
import { epilogueCost, MAX_INLINE_COST } from './epilogue.ts';
import { withFallback } from './guard.ts';
import type { Tile } from './microkernel.ts';
import { canPrefetch } from './microkernel.ts';
import { arithmeticOf, columnStride, isStoredAsSummed, type Product, rowStride, transposed } from './product.ts';
import { smallCycles, smallLaunch, smallTiles } from './small.ts';
import { entriesOf, sparseCycles, sparseLaunch, sparseWidths } from './sparse.ts';
import { splitLaunches } from './split.ts';
import { evenPart, SCRATCH_BYTES } from './tasks.ts';
import { multiplyCycles, TILE_BIAS, tileName, tilesFor, widthOf } from './tiles.ts';
import type { Method, Workspace } from './workspace.ts';
import { ranked } from './workspace.ts';

/** An algorithm with its choices made. It also runs products that differ only in their batch and depth. */
interface Way extends Candidate {
  /** For one matrix of the batch. */
  readonly cycles: number;
  /** How many threads one matrix could keep busy without splitting its depth. */
  readonly breadth: number;
  readonly mostDepth?: number;
  launches(product: Product, workspace: Workspace): Launch[];
}

/** A strip of A this long leaves most of the first-level cache to B. */
const CHUNK_BYTES = 1536;
/** Of the second-level cache, for a chunk of B. In a large one, narrower blocks make more tasks at little cost. */
const CACHE_SHARE = { small: 0.4, large: 0.25 };
const LARGE_CACHE_BYTES = 2 ** 20;
const USUAL_BLOCK_ROWS = 512;
const NARROW_COLUMNS = 24;
/** A strip of a transposed A touches a cache line a column, and this many stay in cache wherever they fall. */
const FEW_COLUMNS = 16;
/** Rows of B that stream from memory side by side: as many as prefetchers follow. */
const STREAMED_DEPTH = 8;
/** Cycles to start a row of B, and to fetch 32 bytes of it. */
const STREAMED_ROW_CYCLES = 8;
const STREAMED_FETCH_CYCLES = 3.5;
/** Tiles this shallow spend much of their time loading and storing sums. */
const STREAMED_SLOWDOWN = 1.8;
/** Up to this many rows, packing B would cost more than multiplying by it. */
const MAX_STREAMED_ROWS = 8;
/** A packed copy doubles the memory of a weight, so it has to save this share of the time: more if it is large. */
const FORM_GAIN = { small: 0.04, large: 0.3 };
const LARGE_FORM_BYTES = 2 ** 24;
/** Keeps a task of dot products short, and their vectors in the second-level cache. */
const MAX_DOT_DEPTH = 2 ** 16;
const GATHER_CYCLES = 3;
/** A split aims at this many tasks whatever the machine, so that the order of summation is the same on all. */
const SPLIT_BREADTH = 32;
const MIN_PART_CYCLES = 2e5;
const MIN_PART_DEPTH = 256;

function smallWays(product: Product, target: CpuTarget): Way[] {
  const { dtype, batch, m, n, k, a } = product;
  const [firstLevel, secondLevel] = target.cacheBytes;
  const bytes = k * n * BYTES[dtype];
  if (bytes > secondLevel / 2 || epilogueCost(product.output.epilogue) > MAX_INLINE_COST) return [];
  const isAwkward =
    !isStoredAsSummed(dtype) || (columnStride(a) !== 1 && k > FEW_COLUMNS && m * k * BYTES[dtype] > firstLevel);
  const slowdown = (isAwkward ? 2 : 1) * (bytes > firstLevel ? 1.5 : 1);
  const fetching = ((m + n) * k * BYTES[dtype] * FETCH_CYCLES) / 32;
  // Only a long batch of tiny matrices gains enough to compile for by default.
  const specialises = sizeOf(batch) >= 1024 && m * n * k <= 512;
  return smallTiles(product, target).flatMap((tile, rank) =>
    [specialises, !specialises].map((specialised) => ({
      family: 'matmul.small',
      schedule: { tile: tileName(tile), specialised },
      cycles: (smallCycles(product, tile, target) * slowdown + fetching) * (1 + rank * TILE_BIAS),
      breadth: ceilDivide(m, 4 * tile.rows),
      launches: (part) => [smallLaunch(part, tile, specialised, target)],
    })),
  );
}

function dotWays(product: Product, target: CpuTarget): Way[] {
  if (product.n > MAX_DOT_COLUMNS || columnStride(product.a) !== 1) return [];
  const { lanes } = arithmeticOf(product.dtype, target);
  const cycles = product.m * (dotCycles(product) + (product.n * ceilDivide(product.k, lanes)) / 2) + BLOCK_CYCLES;
  const gathering = rowStride(product.b) === 1 ? 0 : product.k * product.n * GATHER_CYCLES;
  return dotRows(product, target).map((rows) => ({
    family: 'matmul.dots',
    schedule: { rows },
    cycles: cycles + gathering,
    breadth: ceilDivide(product.m, 16),
    mostDepth: MAX_DOT_DEPTH,
    launches: (part, workspace) => [dotsLaunch(part, rows, workspace, target)],
  }));
}

/** Short tiles overlap each other and the wait for memory, so their shape hardly matters. */
function streamedCycles({ dtype, m, n, k }: Product, target: CpuTarget): number {
  const arithmetic = arithmeticOf(dtype, target);
  const perVector =
    m * multiplyCycles(arithmetic, target) * STREAMED_SLOWDOWN + (STREAMED_FETCH_CYCLES * target.vectorBytes) / 32;
  return BLOCK_CYCLES + k * (STREAMED_ROW_CYCLES + ceilDivide(n, arithmetic.lanes) * perVector);
}

function blockedWay(product: Product, blocking: Blocking, bias: number, target: CpuTarget): Way {
  const { m, n } = product;
  const { tile, depth, cacheShare, source, stagesA, prefetches } = blocking;
  const streams = depth <= MAX_STREAMS;
  const room =
    (target.cacheBytes[1] * cacheShare) / (Math.min(depth, product.k) * arithmeticOf(product.dtype, target).bytes);
  const [rows, columns] = [evenPart(m, USUAL_BLOCK_ROWS, tile.rows), evenPart(n, room, widthOf(tile))];
  return {
    family: streams ? 'matmul.streamed' : `matmul.${source}`,
    schedule: {
      tile: tileName(tile),
      depth,
      cacheShare,
      stagesA,
      prefetches,
    },
    cycles:
      (streams
        ? streamedCycles(product, target)
        : blockCycles(product, blocking, target)(m, n, ceilDivide(m, rows), ceilDivide(n, columns))) * bias,
    breadth: streams ? ceilDivide(n, 4096) : ceilDivide(m, 48) * ceilDivide(n, 64),
    launches: (part, workspace) => {
      const lostItsForm = source === 'prepacked' && !part.b.reused;
      return blockedLaunches(part, lostItsForm ? { ...blocking, source: 'packed' } : blocking, workspace, target);
    },
  };
}

function usualBlocking(product: Product, tile: Tile, target: CpuTarget): Blocking {
  // Few columns leave room for deep chunks, in which A streams better.
  const isNarrow = product.n <= NARROW_COLUMNS && !mustStageA(product, tile);
  const depth = ((isNarrow ? 4 : 1) * CHUNK_BYTES) / arithmeticOf(product.dtype, target).bytes;
  return {
    tile,
    depth,
    cacheShare: target.cacheBytes[1] > LARGE_CACHE_BYTES ? CACHE_SHARE.large : CACHE_SHARE.small,
    source: 'packed',
    stagesA: mustStageA(product, tile),
    prefetches: canPrefetch(target),
  };
}

/** A tile one cache line wide draws on all the streams evenly, which prefetching needs. */
function streamedBlockings(usual: Blocking, isCold: boolean): Blocking[] {
  const wide: Blocking = { ...usual, source: 'inPlace', depth: STREAMED_DEPTH, prefetches: false };
  if (!usual.prefetches) return [wide];
  const narrow = { ...wide, tile: { ...usual.tile, vectors: Math.min(2, usual.tile.vectors) }, prefetches: true };
  return isCold ? [narrow, wide] : [wide, narrow];
}

function blockedWays(product: Product, target: CpuTarget, varied: boolean): Way[] {
  const { dtype, m, n, k, b } = product;
  const arithmetic = arithmeticOf(dtype, target);
  const waysOf = (tile: Tile, rank: number): Way[] => {
    const usual = usualBlocking(product, tile, target);
    const bias = 1 + rank * TILE_BIAS;
    const bases: [Blocking, number][] = [[usual, bias]];
    const gain = k * n * arithmetic.bytes < LARGE_FORM_BYTES ? FORM_GAIN.small : FORM_GAIN.large;
    const isShared = b.strides.slice(0, -2).every((stride) => stride === 0);
    if (b.reused && isShared && n >= widthOf(tile) / 2) bases.push([{ ...usual, source: 'prepacked' }, bias + gain]);
    if (columnStride(b) === 1) {
      const isCold = sizeOf(product.batch) * k * n * BYTES[dtype] > target.cacheBytes[2] / 2;
      const isCached = k * Math.abs(rowStride(b)) * BYTES[dtype] <= target.cacheBytes[0];
      if (m <= MAX_STREAMED_ROWS && !isCached)
        bases.push(...streamedBlockings(usual, isCold).map((blocking): [Blocking, number] => [blocking, bias]));
      else if (isCached || m <= 8 * tile.rows)
        bases.push([{ ...usual, source: 'inPlace' }, isCached ? bias : 2 * bias]);
    }
    const variations = (base: Blocking): Blocking[] => [
      ...(base.prefetches ? [{ ...base, prefetches: false }] : []),
      ...[2 / 3, 4 / 3, 2].map((scale) => ({ ...base, depth: roundUp(base.depth * scale, 4) })),
      ...[0.15, 0.6].map((cacheShare) => ({ ...base, cacheShare })),
      ...(base.stagesA ? [] : [{ ...base, stagesA: true }]),
    ];
    return bases.flatMap(([base, factor]) =>
      (varied ? variations(base) : [base]).map((blocking) => blockedWay(product, blocking, factor, target)),
    );
  };
  const narrowed = (tile: Tile): Tile => ({ ...tile, vectors: Math.min(tile.vectors, ceilDivide(n, tile.lanes)) });
  return tilesFor(m, arithmetic, target).map(narrowed).flatMap(waysOf);
}

function sparseWays(product: Product, target: CpuTarget): Way[] {
  const entries = entriesOf(product);
  if (entries === undefined) return [];
  const [tile] = tilesFor(product.m, arithmeticOf(product.dtype, target), target);
  const dense = usualBlocking(product, tile, target);
  return sparseWidths(product, target).map((vectors) => ({
    family: 'matmul.sparse',
    schedule: { vectors },
    cycles: sparseCycles(product, entries, vectors, target),
    breadth: Infinity,
    launches: (part, workspace) =>
      withFallback(
        (flag) => [sparseLaunch(part, vectors, flag, workspace, target)],
        (guard) => (part.dtype === 'i32' ? [] : blockedLaunches(part, { ...dense, guard }, workspace, target)),
        workspace,
        target,
      ),
  }));
}

function bothOrientations(product: Product, list: (oriented: Product) => Way[]): Way[] {
  const swapped = list(transposed(product)).map(
    (way): Way => ({
      ...way,
      schedule: { ...way.schedule, swapped: true },
      cycles: way.cycles * (1 + TILE_BIAS),
      launches: (part, workspace) => way.launches(transposed(part), workspace),
    }),
  );
  return [...list(product), ...swapped];
}

/** How many parts to cut the depth into, to reach `breadth` tasks. */
function partsFor(product: Product, way: Way, breadth: number): number {
  const { dtype, batch, m, n, k } = product;
  const matrices = sizeOf(batch);
  const affordable = SCRATCH_BYTES / 2 / (matrices * m * n * Math.max(BYTES[dtype], 4));
  const useful = Math.min(breadth / (matrices * way.breadth), way.cycles / MIN_PART_CYCLES, k / MIN_PART_DEPTH);
  const needed = ceilDivide(k, way.mostDepth ?? k);
  return Math.max(1, Math.floor(Math.min(affordable, Math.max(useful >= 4 ? useful : 1, needed))));
}

interface ProductMethod extends Method {
  /** `part` may be fewer matrices of the product, from other buffers. */
  launches(workspace: Workspace, part?: Product): Launch[];
}

function methodOf(product: Product, way: Way, breadth: number, target: CpuTarget): ProductMethod {
  const parts = partsFor(product, way, breadth);
  const depth = roundUp(product.k / parts, 16);
  return {
    family: way.family,
    schedule: breadth === SPLIT_BREADTH ? way.schedule : { ...way.schedule, splitTasks: breadth },
    cycles: sizeOf(product.batch) * way.cycles,
    launches: (workspace, whole = product) =>
      parts === 1
        ? way.launches(whole, workspace)
        : splitLaunches(whole, depth, (part) => way.launches(part, workspace), workspace, target),
  };
}

/** Ways estimated to take this many times as long as the best are not worth timing, or not worth varying. */
const HOPELESS = 3;
const UNPROMISING = 1.25;

export function* matmulMethods(product: Product, target: CpuTarget): Generator<ProductMethod> {
  const usual = (oriented: Product): Way[] => [
    ...dotWays(oriented, target),
    ...sparseWays(oriented, target),
    ...blockedWays(oriented, target, false),
  ];
  const ways = ranked([...smallWays(product, target), ...bothOrientations(product, usual)]);
  const [best] = ways;
  // How sparse A is shows only roughly in an estimate, so the dense ways stay in the race.
  const dense = ways.find(({ family }) => family !== 'matmul.sparse') ?? best;
  function* within(factor: number, list: Way[]): Generator<ProductMethod> {
    for (const way of list)
      if (way.cycles <= dense.cycles * factor) yield methodOf(product, way, SPLIT_BREADTH, target);
  }
  yield* within(HOPELESS, ways);
  const seen = new Set([partsFor(product, best, SPLIT_BREADTH)]);
  for (const breadth of [1, 8, 128]) {
    const parts = partsFor(product, best, breadth);
    if (!seen.has(parts)) yield methodOf(product, best, breadth, target);
    seen.add(parts);
  }
  yield* within(UNPROMISING, ranked(bothOrientations(product, (oriented) => blockedWays(oriented, target, true))));
}

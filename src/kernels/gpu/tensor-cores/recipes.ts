/**
 * Every way to run a step on an NVIDIA card: the portable kernels, and for products, tensor cores.
 * A rough count of clock cycles orders them, which picks the default. The tuner's timings have the last word.
 */
import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { Step } from '../../../graph/step.ts';
import type { Recipe } from '../../program.ts';
import { occupancyOf, residentGroups } from '../grid.ts';
import { gpuRecipes } from '../recipes.ts';
import { type MmaSchedule, mmaFootprint, mmaLaunch } from './mma.ts';
import { directHalves, type Halves, packingOf } from './operands.ts';
import { type Product, pairingsOf, productOf, type Source, STAGE_BYTES, stagesOf } from './product.ts';
import { productProgram } from './program.ts';
import type { CudaTarget } from './target.ts';
import { BLOCK_LINES, fitsCopyEngine } from './tensor-maps.ts';
import { tileCount } from './tiles.ts';
import { WARPGROUP_ROWS, type WgmmaSchedule, wgmmaLaunch, wgmmaThreads } from './wgmma.ts';

/** Thinner products are bound by memory, and packing them only adds to that. */
const MIN_SIDE = 8;
/** Leaves room for padding, below the limit of 32-bit indices. */
const MAX_NARROW_ELEMENTS = 2 ** 30;
const MAX_COORDINATE = 2 ** 30;
/** Tensor-core schedules that the tuner tries before the best FMA kernel, when they look faster. */
const LEADING_SCHEDULES = 3;

/** Estimates, in clock cycles of one compute unit. */
const CLOCKS = { launch: 3500, packStart: 3000, tileStart: 1500, perOutput: 0.3 } as const;
const PER_CLOCK = { cacheBytes: 56, memoryBytes: 11 } as const;
/** The share of the peak rate that each kind of kernel reaches. */
const EFFICIENCY = { fma: 0.75, mma: 0.55, wgmma: 0.8 } as const;
/** Of computing and moving data, the share of the shorter that the longer does not hide. */
const EXPOSED = { fma: 0.5, tensorCores: 0.1 } as const;
/** Packing gives whole lines to a workgroup, so a few long lines leave most of the card idle. */
const MIN_STRIP_LINES = 4;
/** The most sums that one thread can hold, beside what else it needs. */
const MAX_SUMS = 192;

const MMA_SCHEDULES: readonly MmaSchedule[] = [
  { rows: 128, columns: 128, warps: 8, depth: 3 },
  { rows: 128, columns: 256, warps: 8, depth: 3 },
  { rows: 128, columns: 128, warps: 4, depth: 3 },
  { rows: 64, columns: 128, warps: 4, depth: 3 },
  { rows: 64, columns: 64, warps: 4, depth: 4 },
  { rows: 32, columns: 64, warps: 4, depth: 4 },
];

/** Earlier ones win ties: staged kernels compile soonest. */
const WGMMA_SCHEDULES: readonly WgmmaSchedule[] = [true, false].flatMap((staged) => [
  ...(staged ? [128, 96, 64] : [128, 256, 176, 192, 96, 64]).flatMap((columns) =>
    [1, 2].map((cluster) => ({ rows: 128, columns, consumers: 2, cluster, staged })),
  ),
  ...[256, 128].map((columns) => ({ rows: 64, columns, consumers: 2, cluster: 1, staged })),
  ...[64, 32].map((columns) => ({ rows: 64, columns, consumers: 1, cluster: 1, staged })),
]);

interface Estimate {
  readonly recipe: Recipe;
  readonly clocks: number;
}

export function* cudaRecipes(step: Step, target: CudaTarget): Iterable<Recipe> {
  const product = target.hasMma && (step.kind === 'matmul' || step.kind === 'conv') ? productOf(step) : undefined;
  if (
    !product ||
    Math.min(product.m, product.n) < MIN_SIDE ||
    Math.max(product.m, product.n, product.k, product.batches) > MAX_COORDINATE
  ) {
    yield* gpuRecipes(step, target);
    return;
  }
  const lengths = [step.output, ...step.inputs].map(({ length }) => length);
  const words = [product.a, product.b].map((source) => packingOf(source, product.method).bytes / 4);
  const indexed: CudaTarget =
    Math.max(...lengths, ...words) < MAX_NARROW_ELEMENTS ? { ...target, indexBits: 32 } : target;
  const estimates = [...wgmmaEstimates(product, indexed), ...mmaEstimates(product, indexed)].sort(
    (a, b) => a.clocks - b.clocks,
  );
  const plainClocks = fmaClocks(product, target);
  const leading = Math.min(LEADING_SCHEDULES, estimates.filter(({ clocks }) => clocks < plainClocks).length);
  const recipes = estimates.map(({ recipe }) => recipe);
  yield* recipes.splice(0, leading);
  for (const plain of gpuRecipes(step, target)) {
    yield plain;
    yield* recipes.splice(0, leading > 0 ? LEADING_SCHEDULES : 1);
  }
  yield* recipes;
}

function* wgmmaEstimates(product: Product, target: CudaTarget): Iterable<Estimate> {
  if (!target.hasWgmma || !fitsCopyEngine(product)) return;
  const direct = [product.a, product.b].map((source) => directHalves(source, product.method));
  for (const schedule of WGMMA_SCHEDULES) {
    const { rows, columns, consumers, cluster } = schedule;
    const width = (columns * rows) / WARPGROUP_ROWS / consumers;
    if ((product.method === 'split' ? width : width / 2) > MAX_SUMS || (cluster > 1 && product.m <= rows)) continue;
    if (direct[1]?.isTransposed && (width % BLOCK_LINES !== 0 || (columns / cluster) % BLOCK_LINES !== 0)) continue;
    // Each instruction reads its 64 rows from shared memory again, which a narrow one cannot hide.
    const rate =
      EFFICIENCY.wgmma * target.halfProductsPerClock * Math.min(1, (1.25 * width) / (width + WARPGROUP_ROWS / 2));
    const tiles = cluster * tileCount(product, rows * cluster, columns);
    const fetchedLines = rows + columns / cluster;
    yield {
      clocks:
        packClocks(product, direct, target) +
        tileClocks(product, { rows, columns, tiles, rate, fetchedLines, staged: schedule.staged }, target),
      recipe: {
        family: `${product.step.kind}.wgmma.${product.method}`,
        schedule: { ...schedule },
        occupancy: wgmmaThreads(schedule) / target.maxThreadsPerUnit,
        program: () => productProgram(product, direct, target, (placed) => wgmmaLaunch(placed, schedule, target)),
      },
    };
  }
}

function* mmaEstimates(product: Product, target: CudaTarget): Iterable<Estimate> {
  for (const schedule of MMA_SCHEDULES) {
    const { rows, columns } = schedule;
    const footprint = mmaFootprint(schedule, product.method);
    if (footprint.registers > MAX_SUMS || residentGroups(target, footprint) === 0) continue;
    const rate = (target.hasWgmma ? EFFICIENCY.mma / 1.5 : EFFICIENCY.mma) * target.halfProductsPerClock;
    const work = { rows, columns, tiles: tileCount(product, rows, columns), rate, fetchedLines: rows + columns };
    yield {
      clocks: packClocks(product, [], target) + tileClocks(product, work, target),
      recipe: {
        family: `${product.step.kind}.mma.${product.method}`,
        schedule: { ...schedule },
        occupancy: occupancyOf(target, footprint),
        program: () => productProgram(product, [], target, (placed) => mmaLaunch(placed, schedule, target)),
      },
    };
  }
}

interface TileWork {
  readonly rows: number;
  readonly columns: number;
  readonly tiles: number;
  /** Multiply-adds per clock. */
  readonly rate: number;
  readonly fetchedLines: number;
  readonly staged?: boolean;
}

function tileClocks(
  product: Product,
  { rows, columns, tiles, rate, fetchedLines, staged }: TileWork,
  target: CudaTarget,
): number {
  const multiplying = (rows * columns * 16 * pairingsOf(product.method).length) / rate;
  const stage = Math.max(multiplying, (fetchedLines * STAGE_BYTES) / PER_CLOCK.cacheBytes);
  const [summing, storing] = [CLOCKS.tileStart + stagesOf(product) * stage, rows * columns * CLOCKS.perOutput];
  const laterTiles =
    (ceilDivide(tiles, target.computeUnits) - 1) * (staged ? Math.max(summing, storing) : summing + storing);
  return CLOCKS.launch + overlapped(summing + storing + laterTiles, memoryClocks(product, target), EXPOSED.tensorCores);
}

/** Includes the launches of the idle fallback and of measuring an image. */
function packClocks(
  { a, b, method, step }: Product,
  direct: readonly (Halves | undefined)[],
  target: CudaTarget,
): number {
  const fresh = [a, b].filter((source, operand) => !direct[operand] && !step.inputs[source.input].reused);
  const moving = fresh.map((source) => {
    const strips = source.isImage ? Infinity : (sizeOf(source.batch) * source.lines) / MIN_STRIP_LINES;
    const bytes = bytesOf(source) + packingOf(source, method).bytes;
    return bytes / (PER_CLOCK.memoryBytes * Math.min(strips, target.computeUnits));
  });
  const launches = method === 'halves' ? Math.min(1, fresh.length) : 2 + Number(b.isImage);
  return moving.reduce(
    (total, clocks) => total + clocks,
    launches * CLOCKS.launch + Math.sign(fresh.length) * CLOCKS.packStart,
  );
}

function fmaClocks(product: Product, target: CudaTarget): number {
  const { batches, m, n, k } = product;
  const products = batches * roundUp(m, MIN_SIDE) * roundUp(n, MIN_SIDE) * k;
  const multiplying = products / (EFFICIENCY.fma * target.floatProductsPerClock * target.computeUnits);
  return 2 * CLOCKS.launch + overlapped(multiplying, memoryClocks(product, target), EXPOSED.fma);
}

function overlapped(computing: number, moving: number, exposed: number): number {
  return Math.max(computing, moving) + exposed * Math.min(computing, moving);
}

function memoryClocks({ a, b, step: { output } }: Product, target: CudaTarget): number {
  return (
    (bytesOf(a) + bytesOf(b) + output.length * BYTES[output.dtype]) / (PER_CLOCK.memoryBytes * target.computeUnits)
  );
}

function bytesOf({ batch, lines, segments, length, dtype }: Source): number {
  return sizeOf(batch) * lines * segments * length * BYTES[dtype];
}

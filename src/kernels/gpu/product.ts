/** Schedules for the tiled product, in the order of a simple model of their time. */
import { BYTES, type DType } from '../../core/dtype.ts';
import { contiguous, type Layout } from '../../core/layout.ts';
import { ceilDivide, roundUp, type Shape, sizeOf } from '../../core/shape.ts';
import type { Formula } from '../../graph/step.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import { buffer, size } from '../launch.ts';
import type { Launch } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { epilogueSpec } from './epilogue.ts';
import {
  ceilPowerOfTwo,
  type Footprint,
  gpuLaunch,
  occupancyOf,
  residentGroups,
  VECTOR_BYTES,
  wholeOrSingle,
} from './grid.ts';
import { type ProductSpec, productKernel } from './product-kernel.ts';
import { sumPartials } from './reduction.ts';
import { inputsOf, overAxes, pickAxes } from './rewrite.ts';
import { Domain } from './site.ts';
import { teamSharedBytes } from './team.ts';
import { loaderSpec, type Operand, tileBytes } from './tile-loader.ts';

interface ProductSize {
  readonly dtype: DType;
  readonly batch: number;
  readonly m: number;
  readonly n: number;
  readonly k: number;
  readonly epilogue: Formula;
}

export interface Product {
  readonly dtype: DType;
  readonly a: Operand;
  readonly b: Operand;
  /** The result's axes as they lie in memory, which the epilogue is over. */
  readonly shape: Shape;
  readonly epilogue: Formula;
  /** Which of those axes make up [batch], [rows] and [columns]. */
  readonly axes: readonly (readonly number[])[];
}

export type ProductSchedule = {
  tileRows: number;
  tileColumns: number;
  tileDepth: number;
  rows: number;
  columns: number;
  slices: number;
  stages: number;
  splits: number;
};

/** [tile rows, tile columns, thread rows, thread columns, slices, ...tile depths] */
type Tiles = readonly (readonly number[])[];

/** Defaults come from these unless another is clearly faster, so that different shapes share their kernels. */
const USUAL_TILES: Tiles = [
  [128, 256, 8, 16, 1, 16],
  [64, 128, 8, 8, 1, 16],
  [64, 64, 8, 4, 1, 16],
  [32, 64, 4, 4, 2, 32],
  [16, 32, 4, 4, 4, 64],
];
const OTHER_TILES: Tiles = [
  [128, 128, 8, 8, 1, 8, 16],
  [128, 128, 16, 8, 1, 8],
  [128, 64, 8, 8, 1, 8, 16],
  [64, 128, 8, 8, 1, 8],
  [64, 256, 8, 8, 1, 8],
  [128, 64, 8, 4, 1, 16],
  [64, 128, 4, 8, 1, 16],
  [64, 64, 8, 4, 2, 32],
  [64, 64, 4, 4, 1, 8, 16, 32],
  [32, 128, 4, 8, 1, 16],
  [128, 32, 8, 4, 1, 16],
  [32, 64, 4, 4, 1, 16],
  [64, 32, 4, 4, 2, 32],
  [32, 32, 4, 4, 1, 16],
  [32, 32, 4, 4, 4, 32, 64],
  [16, 128, 4, 4, 1, 16],
  [128, 16, 4, 4, 1, 16],
  [8, 128, 8, 4, 4, 32],
  [128, 8, 4, 8, 4, 32],
  [16, 16, 2, 2, 1, 16],
  [16, 16, 2, 2, 4, 64],
];

/** The model's figures, in cycles of one compute unit. Only their ratios matter. */
const MODEL = {
  lanesPerCycle: 128,
  /** Shared elements that a unit's threads read in a cycle. */
  sharedPerCycle: 64,
  /** Instructions to move an element from global to shared memory, and to run the loop once. */
  perElementMoved: 3,
  perTile: 20,
  perResult: 6,
  memoryLatency: 700,
  /** A workgroup's first fetch and last store. */
  perGroup: 2000,
  secondLaunch: 5000,
  bytesPerCycle: 16,
  /** Threads that a unit needs to keep its multipliers busy. */
  saturatingThreads: 256,
  /** How much slower the pipeline depth is that does not suit the target. */
  otherStages: 1.2,
  otherTile: 1.15,
};
const BASE_REGISTERS = 32;
const MAX_REGISTERS = 255;
const SPLITS = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512];
/** Schedules that the model puts this many times behind its best are not worth compiling. */
const MAX_SLOWDOWN = 1.6;
const MAX_SCHEDULES = 40;

function threadsOf({ tileRows, tileColumns, rows, columns, slices }: ProductSchedule): number {
  return (tileRows / rows) * (tileColumns / columns) * slices;
}

function footprintOf(schedule: ProductSchedule, dtype: DType, target: GpuTarget): Footprint {
  const { tileRows, tileColumns, tileDepth, rows, columns, slices, stages } = schedule;
  const workgroupSize = threadsOf(schedule);
  const bytes = BYTES[REGISTER_TYPE[dtype]];
  const fetched = ((tileRows + tileColumns) * tileDepth) / workgroupSize;
  const team = { size: slices, spacing: workgroupSize / slices };
  const stageBytes = tileBytes(tileRows, tileDepth, dtype) + tileBytes(tileColumns, tileDepth, dtype);
  return {
    workgroupSize,
    registers: BASE_REGISTERS + ((rows * columns + rows + columns + fetched) * bytes) / 4,
    sharedBytes: stages * stageBytes + teamSharedBytes(target, workgroupSize, team, rows * columns, bytes),
  };
}

/** The depth that each split takes. */
function depthOf(k: number, { splits, tileDepth }: ProductSchedule): number {
  return roundUp(ceilDivide(k, splits), tileDepth);
}

function cyclesOf(
  { dtype, batch, m, n, k }: ProductSize,
  schedule: ProductSchedule,
  resident: number,
  units: number,
): number {
  const { tileRows, tileColumns, tileDepth, rows, columns, slices, splits } = schedule;
  const threads = threadsOf(schedule);
  const steps = tileDepth / slices;
  const moved = (tileRows + tileColumns) * tileDepth;
  const instructions = threads * (steps * (rows * columns + (rows + columns) / 4) + MODEL.perTile);
  const issue = (instructions + moved * MODEL.perElementMoved) / MODEL.lanesPerCycle;
  const shared = (threads * steps * (rows + columns) + 2 * moved) / MODEL.sharedPerCycle;
  const tiles = depthOf(k, schedule) / tileDepth;
  const storing = (threads * rows * columns * MODEL.perResult * slices) / MODEL.lanesPerCycle;
  const wave = (groups: number): number => {
    const starved = Math.max(1, MODEL.saturatingThreads / (groups * threads)) ** 0.5;
    const perTile = Math.max(MODEL.memoryLatency, groups * Math.max(issue, shared) * starved);
    return groups === 0 ? 0 : tiles * perTile + groups * storing + MODEL.perGroup;
  };
  const perUnit = ceilDivide(batch * ceilDivide(m, tileRows) * ceilDivide(n, tileColumns) * splits, units);
  const partialBytes = 2 * splits * batch * m * n * BYTES[REGISTER_TYPE[dtype]];
  const finishing = splits > 1 ? MODEL.secondLaunch + partialBytes / (MODEL.bytesPerCycle * units) : 0;
  return Math.floor(perUnit / resident) * wave(resident) + wave(perUnit % resident) + finishing;
}

function* unsplitSchedules(tiles: Tiles): Generator<ProductSchedule> {
  for (const [tileRows, tileColumns, rows, columns, slices, ...depths] of tiles) {
    for (const tileDepth of depths) {
      for (const stages of [2, 1]) yield { tileRows, tileColumns, tileDepth, rows, columns, slices, stages, splits: 1 };
    }
  }
}

export function productSchedules(
  product: ProductSize,
  target: GpuTarget,
): { schedule: ProductSchedule; occupancy: number }[] {
  const { dtype, batch, m, n, k, epilogue } = product;
  // The launch that finishes a split binds the partial products as well as the output.
  const maySplit = inputsOf(epilogue) + 2 <= target.maxBuffersPerKernel;
  const ranked: { schedule: ProductSchedule; occupancy: number; cycles: number }[] = [];
  const usual = [...unsplitSchedules(USUAL_TILES)];
  for (const whole of [...usual, ...unsplitSchedules(OTHER_TILES)]) {
    const footprint = footprintOf(whole, dtype, target);
    const resident = residentGroups(target, footprint);
    if (resident === 0 || footprint.registers > MAX_REGISTERS) continue;
    const groups = batch * ceilDivide(m, whole.tileRows) * ceilDivide(n, whole.tileColumns);
    const most = maySplit
      ? Math.min(ceilPowerOfTwo((target.computeUnits * resident) / groups), k / whole.tileDepth / 2)
      : 1;
    const suits = whole.stages === (target.scarceSharedMemory ? 1 : 2);
    const handicap = (suits ? 1 : MODEL.otherStages) * (usual.includes(whole) ? 1 : MODEL.otherTile);
    for (const splits of SPLITS.filter((count) => count === 1 || count <= most)) {
      const schedule = { ...whole, splits };
      // The last split must have some depth left.
      if (depthOf(k, schedule) * (splits - 1) >= k) continue;
      const cycles = handicap * cyclesOf(product, schedule, resident, target.computeUnits);
      ranked.push({ schedule, occupancy: occupancyOf(target, footprint), cycles });
    }
  }
  ranked.sort((x, y) => x.cycles - y.cycles);
  return ranked.filter(({ cycles }) => cycles <= ranked[0].cycles * MAX_SLOWDOWN).slice(0, MAX_SCHEDULES);
}

/** `scratchAt` is the position of the buffer for partial products, whose bytes are returned when one is needed. */
export function productLaunches(
  product: Product,
  schedule: ProductSchedule,
  scratchAt: number,
  target: GpuTarget,
): { launches: Launch[]; scratch: number[] } {
  const { dtype, shape, axes } = product;
  const { tileRows, tileColumns, tileDepth, rows, columns, slices, stages, splits } = schedule;
  const dimensions = axes.map((list) => list.map((axis) => shape[axis]));
  const [batch, m, n] = dimensions.map(sizeOf);
  const k = sizeOf(product.a.domain.dimensions[2]);
  const threads = threadsOf(schedule);
  const wide = REGISTER_TYPE[dtype];
  const access = { along: 2, lanes: wholeOrSingle(Math.min(columns, VECTOR_BYTES / BYTES[wide]), [n]) };
  const written = pickAxes(contiguous(shape), axes.flat());
  const partials: Layout = { strides: [sizeOf(shape), ...written.strides], offset: 0 };
  const partialsDomain = new Domain(dimensions.with(0, [splits, ...dimensions[0]]));
  const [down, across] = [ceilDivide(m, tileRows), ceilDivide(n, tileColumns)];
  const spec: ProductSpec = {
    a: loaderSpec(product.a, dtype, { extent: tileRows, depth: tileDepth, threads }),
    b: loaderSpec(product.b, dtype, { extent: tileColumns, depth: tileDepth, threads }),
    epilogue:
      splits > 1
        ? epilogueSpec(
            [{ kind: 'anchor', dtype: wide }],
            partialsDomain,
            access,
            partials,
            buffer(scratchAt, wide, true),
          )
        : epilogueSpec(overAxes(product.epilogue, axes.flat()), new Domain(dimensions), access, written),
    outputLanes: access.lanes,
    rows,
    columns,
    slices,
    stages,
    depth: size(k),
    ragged: k % tileDepth !== 0,
    tiles: {
      fewer: size(Math.min(down, across)),
      more: size(Math.max(down, across)),
      fewerRows: size(Number(down < across)),
    },
    split: splits > 1 ? { batches: size(batch), depth: size(depthOf(k, schedule)) } : undefined,
  };
  const groups = splits * batch * down * across;
  const resident = residentGroups(target, footprintOf(schedule, dtype, target));
  const grid = { name: 'product', target, workgroupSize: threads, groups, residentGroups: resident };
  const launch = gpuLaunch(productKernel, spec, grid);
  if (splits === 1) return { launches: [launch], scratch: [] };
  const finish = sumPartials({ position: scratchAt, dtype: wide, splits, shape }, product.epilogue, target);
  return { launches: [launch, finish], scratch: [splits * sizeOf(shape) * BYTES[wide]] };
}

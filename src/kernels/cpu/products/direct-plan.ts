/** Chooses the blocks and planes of a direct convolution. */
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import type { CpuTarget } from '../../target.ts';
import { pitchFor } from './block.ts';
import { epilogueCost } from './epilogue.ts';
import type { Tile } from './microkernel.ts';
import { arithmeticOf } from './product.ts';
import { chooseBlock, evenPart, MAX_TASK_CYCLES, threadsFor } from './tasks.ts';
import { multiplyCycles, stepCycles } from './tiles.ts';

export interface DirectSchedule {
  readonly tile: Tile;
  /** The most steps in one chunk, which is at least one channel. */
  readonly depth: number;
  /** The share of the second-level cache that the planes of a chunk may fill. */
  readonly cacheShare: number;
}

/** Tap t reads plane t mod `phases`, ⌊t / phases⌋ × `shift` positions on. No tap goes further than `halo`. */
interface Phasing {
  readonly phases: number;
  readonly shift: number;
  readonly halo: number;
}

export interface DirectPlan {
  /** [down, across], with the outputs in a block. */
  readonly axes: readonly (Phasing & { readonly block: number })[];
  readonly blockFilters: number;
  readonly chunkChannels: number;
  readonly pitch: number;
  readonly planeLength: number;
  readonly planesLength: number;
  /** From the first output of a block to its last, halos included. */
  readonly columns: number;
  readonly threads: number;
  readonly blockCycles: number;
  /** Of the whole step, on one thread. */
  readonly cycles: number;
}

const MAX_BLOCK_WIDTH = 512;
/** The most outputs of one filter in a block: a strip of their sums should stay in the first-level cache. */
const MAX_COLUMNS = 1024;
const MAX_SUMS_BYTES = 2 ** 19;
/** Cycles to copy a vector into a plane, to start a row, and to set up a block. */
const COPY_CYCLES = 4;
const ROW_CYCLES = 8;
const BLOCK_CYCLES = 200;
const FILTER_FETCH_CYCLES = 0.4;

function greatestCommonDivisor(a: number, b: number): number {
  return b === 0 ? a : greatestCommonDivisor(b, a % b);
}

/** Taps share planes, unless that leaves a halo over `mostHalo`; then each has its own. */
function phasingOf({ window }: ConvStep, axis: number, mostHalo: number): Phasing {
  const [taps, stride, dilation] = [window.size[axis], window.stride[axis], window.dilation[axis]];
  const common = greatestCommonDivisor(stride, dilation);
  const phases = Math.min(taps, stride / common);
  const shift = dilation / common;
  const halo = Math.floor((taps - 1) / phases) * shift;
  return halo <= mostHalo ? { phases, shift, halo } : { phases: taps, shift: 0, halo: 0 };
}

/** How many of the zeros after a whole row can be those before the next. */
function sharedPadding({ window, imageShape, outputShape }: ConvStep, { phases, halo }: Phasing): number {
  if (phases > 1 || window.stride[1] > 1) return 0;
  const before = window.padding[1];
  return Math.max(0, Math.min(before, outputShape[3] + halo - before - imageShape[3], halo));
}

export function planDirect(step: ConvStep, schedule: DirectSchedule, target: CpuTarget): DirectPlan {
  const { tile } = schedule;
  const { groups, window } = step;
  const [images, allFilters, height, width] = step.outputShape;
  const [channels, filters] = [step.imageShape[1] / groups, allFilters / groups];
  const arithmetic = arithmeticOf(step.inputs[step.image].dtype, target);
  const { lanes, bytes } = arithmetic;
  const taps = sizeOf(window.size);
  const chunkChannels = evenPart(channels, schedule.depth / taps);
  const room = (target.cacheBytes[1] * schedule.cacheShare) / (bytes * chunkChannels);

  // A halo across is multiplied as well as copied, so with many filters it has to be narrow.
  const haloAcross = height === 1 ? 64 * window.size[1] : Math.min(width, MAX_BLOCK_WIDTH) * Math.min(1, 4 / filters);
  const y = phasingOf(step, 0, 4 * (window.size[0] - 1));
  const x = phasingOf(step, 1, haloAcross);
  const planes = y.phases * x.phases;
  const perPlane = room / planes;
  const blockWidth = evenPart(width, Math.min(MAX_BLOCK_WIDTH, Math.max(perPlane / (1 + y.halo) - x.halo, lanes)));
  const shared = blockWidth === width ? sharedPadding(step, x) : 0;
  const pitch = blockWidth + x.halo - shared;
  const columnsOf = (rows: number): number => (rows - 1) * pitch + blockWidth;

  const perMultiply = multiplyCycles(arithmetic, target);
  const perOutputRow = ROW_CYCLES + ceilDivide(blockWidth, lanes) * (2 + epilogueCost(step.epilogue) / 2);
  const perPlaneRow = ROW_CYCLES + ceilDivide(pitch, lanes) * COPY_CYCLES;
  const cycles = (count: number, rows: number): number =>
    channels * taps * (stepCycles(tile, count, columnsOf(rows), perMultiply) + count * FILTER_FETCH_CYCLES) +
    channels * planes * (rows + y.halo) * perPlaneRow +
    count * rows * perOutputRow +
    BLOCK_CYCLES;
  const copies = images * groups * ceilDivide(width, blockWidth);
  const mostRows = evenPart(height, Math.min(MAX_COLUMNS / pitch, perPlane / pitch - y.halo));
  const allCycles = copies * (height / mostRows) * cycles(filters, mostRows);
  const block = chooseBlock({
    copies,
    rows: { length: filters, unit: tile.rows, most: MAX_SUMS_BYTES / (bytes * columnsOf(mostRows)) },
    columns: { length: height, unit: 1, most: mostRows },
    threads: threadsFor(allCycles, target),
    mostCycles: MAX_TASK_CYCLES,
    cycles,
  });

  const columns = columnsOf(block.columns);
  const planeLength = pitchFor((block.columns + y.halo) * pitch + shared);
  const planesLength = roundUp(chunkChannels * planes * planeLength, lanes);
  const ownBytes = (planesLength + block.rows * columns + chunkChannels * taps) * bytes;
  return {
    axes: [
      { ...y, block: block.columns },
      { ...x, block: blockWidth },
    ],
    blockFilters: block.rows,
    chunkChannels,
    pitch,
    planeLength,
    planesLength,
    columns,
    threads: threadsFor(allCycles, target, ownBytes),
    blockCycles: block.cycles,
    cycles: allCycles,
  };
}

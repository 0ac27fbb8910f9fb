/**
 * 3×3 convolution by Winograd's method: a patch of 4×4 outputs takes 36 multiplications per channel and filter, not 144.
 *
 * A task takes a run of patches through all three stages in its own cache: transform the data, multiply at each point of
 * the transform, and transform back. Lanes run along channels and filters, so small images fill vectors as well as large.
 * Where the filters are shared out among several tasks, the first stage is a launch of its own.
 *
 * The transforms mix a patch's inputs, so one NaN or infinity, or an overflow inside them, would spoil outputs that it
 * should not reach. It always shows in some output, and then the direct method does the step again.
 */

import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import { type BufferSlot, inputBuffer, launchOf, size } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { linesAheadFor, pitchFor, privateScratch } from './block.ts';
import { epilogueCost, epilogueSpec } from './epilogue.ts';
import type { Tile } from './microkernel.ts';
import { arithmeticOf, destinationOf } from './product.ts';
import { chooseBlock, evenPart, MAX_TASK_CYCLES, SCRATCH_BYTES, threadsFor } from './tasks.ts';
import { multiplyCycles, stepCycles, tilingOf, widthOf } from './tiles.ts';
import { transformBlock, type WinogradSpec, winogradConvolution } from './winograd-kernel.ts';
import type { PatchSize } from './winograd-transforms.ts';
import { pointsOf, TAPS } from './winograd-transforms.ts';
import { FILTER_CYCLES, weightsFor, weightsLength } from './winograd-weights.ts';
import type { Workspace } from './workspace.ts';

export interface WinogradSchedule {
  readonly patch: PatchSize;
  readonly tile: Tile;
  /** The most patches in a block. More reuse the weights better, and fewer keep the data in cache. */
  readonly patches: number;
  /** Panels of filters that are multiplied together, and so share each read of the data. */
  readonly panels: number;
}

/** With fewer channels, the transforms' rounding could pass the bound of a plain dot product of that depth. */
const MIN_CHANNELS: Readonly<Record<PatchSize, number>> = { 2: 16, 4: 32 };
/** Keeps a block's data within a few megabytes, and its sums short. */
const MAX_CHANNELS = 2048;
/** Of data that is transformed ahead of its tasks. It should still be in the shared cache when they read it. */
const WAVE_BYTES = 2 ** 23;
/** Cycles to transform one vector at one point, with its share of turning and writing. */
const DATA_CYCLES = 9;
const RESULT_CYCLES = 8;
/** Cycles to fetch 32 bytes of weights, which no block finds in its core's cache. */
const FETCH_CYCLES = 3;

export function suitsWinograd(step: ConvStep, schedule: WinogradSchedule, target: CpuTarget): boolean {
  const { size: taps, stride, dilation } = step.window;
  const { dtype, reused } = step.inputs[step.filter];
  const channels = step.imageShape[1];
  const isPlain = [0, 1].every((axis) => taps[axis] === TAPS && stride[axis] === 1 && dilation[axis] === 1);
  const hasRoom = reused || weightsLength(step, schedule) * arithmeticOf(dtype, target).bytes <= SCRATCH_BYTES / 2;
  return (
    isPlain && hasRoom && step.groups === 1 && channels >= MIN_CHANNELS[schedule.patch] && channels <= MAX_CHANNELS
  );
}

function patchGrid({ outputShape }: ConvStep, patch: PatchSize): number[] {
  return [outputShape[0], ceilDivide(outputShape[2], patch), ceilDivide(outputShape[3], patch)];
}

function blockCycles(
  step: ConvStep,
  schedule: WinogradSchedule,
  target: CpuTarget,
  patches: number,
  filters: number,
): number {
  const { tile, patch } = schedule;
  const arithmetic = arithmeticOf(step.inputs[step.image].dtype, target);
  const channels = step.imageShape[1];
  const padded = roundUp(filters, widthOf(tile));
  const perStep =
    stepCycles(tile, patches, padded, multiplyCycles(arithmetic, target)) +
    (padded * arithmetic.bytes * FETCH_CYCLES) / 32;
  // Tasks that share a block of patches share the transforming of its data too, at the price of fetching it.
  const share = filters / step.outputShape[1];
  const transforms =
    channels * (DATA_CYCLES * share + (share < 1 ? 2 * FETCH_CYCLES : 0)) +
    filters * (RESULT_CYCLES + epilogueCost(step.epilogue) / 4);
  return pointsOf(patch) * (channels * perStep + (patches * transforms) / tile.lanes);
}

/** Of the whole step, on one thread. */
export function winogradCycles(step: ConvStep, schedule: WinogradSchedule, target: CpuTarget): number {
  const patches = sizeOf(patchGrid(step, schedule.patch));
  const perBlock = Math.min(patches, schedule.patches);
  const making = step.inputs[step.filter].reused
    ? 0
    : (weightsLength(step, schedule) * FILTER_CYCLES) / schedule.tile.lanes;
  return (patches / perBlock) * blockCycles(step, schedule, target, perBlock, step.outputShape[1]) + making;
}

/** They raise `flag` if an output is not finite. */
export function winogradLaunches(
  step: ConvStep,
  schedule: WinogradSchedule,
  flag: BufferSlot,
  workspace: Workspace,
  target: CpuTarget,
): Launch[] {
  const { patch, tile } = schedule;
  const { imageShape, outputShape } = step;
  const { dtype } = step.inputs[step.image];
  const { type, bytes, lanes } = arithmeticOf(dtype, target);
  const [channels, filters] = [imageShape[1], outputShape[1]];
  const [images, down, across] = patchGrid(step, patch);
  const patches = images * down * across;
  const cycles = winogradCycles(step, schedule, target);
  const block = chooseBlock({
    copies: 1,
    rows: { length: patches, unit: tile.rows, most: roundUp(schedule.patches, tile.rows) },
    columns: { length: filters, unit: widthOf(tile), most: Infinity },
    threads: threadsFor(cycles, target),
    mostCycles: MAX_TASK_CYCLES,
    cycles: (rows, columns) => blockCycles(step, schedule, target, rows, columns),
  });
  const [blocks, parts] = [ceilDivide(patches, block.rows), ceilDivide(filters, block.columns)];

  const perGroup = schedule.panels * widthOf(tile);
  const [dataPitch, productPitch] = [pitchFor(channels), pitchFor(perGroup)];
  const bandPitch = pitchFor((Math.min(block.rows, across) * patch + TAPS - 1 + lanes) * lanes);
  const bandLength = (patch + TAPS - 1) * bandPitch;
  const length = 2 * bandLength + block.rows * pointsOf(patch) * productPitch;
  const pointStride = pitchFor(block.rows * dataPitch);
  const dataLength = pointsOf(patch) * pointStride;
  const threads = threadsFor(cycles, target, length * bytes);
  const isShared = parts > 1 || threads * (length + dataLength) * bytes > SCRATCH_BYTES;
  const wave = isShared ? evenPart(blocks, WAVE_BYTES / (dataLength * bytes)) : blocks;
  const blockChannels = isShared ? evenPart(channels, (channels * wave) / (4 * threads), lanes) : channels;
  const [weights, making] = weightsFor(step, schedule, workspace, target);
  const spec: Omit<WinogradSpec, 'grid' | 'firstBlock'> = {
    patch,
    tiling: tilingOf(tile, patches, widthOf(tile)),

    patches: { all: size(patches), perBlock: size(block.rows), down: size(down), across: size(across) },
    filters: { all: size(filters), perBlock: size(block.columns), perGroup },
    channels: size(channels),
    blockChannels: size(blockChannels),
    dtype,
    image: inputBuffer(step.image, dtype),
    input: imageShape.slice(2).map(size),
    padding: step.window.padding.map(size),
    output: outputShape.slice(2).map(size),
    weights,
    scratch: privateScratch(workspace, type, length, threads),
    bandLength: size(bandLength),
    bandPitch: size(bandPitch),
    data: {
      ...privateScratch(workspace, type, dataLength, isShared ? wave : threads),
      pitch: dataPitch,
      pointStride: size(pointStride),
      isShared,
    },
    products: { start: size(2 * bandLength), pitch: productPitch },
    linesAhead: linesAheadFor(tile, Math.min(patches, block.rows), bytes),
    flag,
    epilogue: epilogueSpec(destinationOf(step, outputShape, step.epilogue), target),
  };
  const launches = [...making];
  for (let first = 0; first < blocks; first += wave) {
    const count = Math.min(wave, blocks - first);
    const launch = (generate: typeof transformBlock, name: string, each: number): Launch =>
      launchOf<WinogradSpec>(
        generate,
        { ...spec, grid: [count, each].map(size), firstBlock: size(first) },
        { name, dialect: target, groups: [count * each], threads },
      );
    if (isShared) launches.push(launch(transformBlock, 'winograd_data', ceilDivide(channels, blockChannels)));
    launches.push(launch(winogradConvolution, 'winograd_convolution', parts));
  }
  return launches;
}

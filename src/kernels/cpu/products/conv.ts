/** The ways to run a convolution, ranked by estimates that leave out the thread count. */
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import type { CpuTarget } from '../../target.ts';
import { directLaunch } from './direct.ts';
import { type DirectSchedule, planDirect } from './direct-plan.ts';
import { withFallback } from './guard.ts';
import { matmulMethods } from './matmul.ts';
import { arithmeticOf, destinationOf, operandOf, type Product, restride } from './product.ts';
import { tileName, tilesFor, widthOf } from './tiles.ts';
import { suitsWinograd, type WinogradSchedule, winogradCycles, winogradLaunches } from './winograd.ts';
import type { Method } from './workspace.ts';

/** Of a chunk of one filter. Taps read a plane several times, so a shorter chunk keeps it in the first-level cache. */
const CHUNK_BYTES = { oneTap: 1536, severalTaps: 640 };
const CACHE_SHARE = 0.3;
const TILE_BIAS = 0.03;
/** Winograd's weights take up to four times the memory, so it has to save this share of the time. */
const WINOGRAD_GAIN = 0.15;
/** Up to this many channels, a block's transformed data stays in the second-level cache. */
const FEW_CHANNELS = 64;
const WINOGRAD_PATCHES = 24;
const WINOGRAD_FILTERS = 64;

/** A 1×1 convolution that visits every pixel is a product of the filters and the image as it lies. */
function pointwiseProduct(step: ConvStep): Product | undefined {
  const { window, groups, imageShape, outputShape } = step;
  const [images, filters, height, width] = outputShape;
  const isPointwise = [0, 1].every(
    (axis) =>
      window.size[axis] === 1 &&
      window.stride[axis] === 1 &&
      window.padding[axis] === 0 &&
      imageShape[2 + axis] === outputShape[2 + axis],
  );
  const joinsRows = (strides: readonly number[]): boolean =>
    height === 1 || width === 1 || strides[2] === width * strides[3];
  if (!isPointwise || !step.epilogue.every((term) => !('strides' in term) || joinsRows(term.strides))) return undefined;
  const [m, n, k] = [filters / groups, height * width, imageShape[1] / groups];
  const output = restride(destinationOf(step, outputShape, step.epilogue), ([image, filter, down, across]) => [
    image,
    filter * m,
    filter,
    width === 1 ? down : across,
  ]);
  const a = operandOf(step, { input: step.filter, strides: [0, groups > 1 ? m * k : 0, k, 1], offset: 0 });
  const b = operandOf(step, { input: step.image, strides: [groups * k * n, k * n, n, 1], offset: 0 });
  return { dtype: step.inputs[step.image].dtype, batch: [images, groups], m, n, k, a, b, output };
}

interface Estimate<Schedule> {
  readonly schedule: Schedule;
  readonly cycles: number;
}

function fastestFirst<Item extends Estimate<unknown>>(estimates: Item[]): Item[] {
  return estimates.sort((first, second) => first.cycles - second.cycles);
}

function directEstimates(step: ConvStep, target: CpuTarget): Estimate<DirectSchedule>[] {
  const arithmetic = arithmeticOf(step.inputs[step.image].dtype, target);
  const chunkBytes = sizeOf(step.window.size) === 1 ? CHUNK_BYTES.oneTap : CHUNK_BYTES.severalTaps;
  return tilesFor(step.outputShape[1] / step.groups, arithmetic, target).map((tile, rank) => {
    const schedule = { tile, depth: chunkBytes / arithmetic.bytes, cacheShare: CACHE_SHARE };
    return { schedule, cycles: planDirect(step, schedule, { ...target, threads: 1 }).cycles * (1 + rank * TILE_BIAS) };
  });
}

function winogradEstimates(step: ConvStep, target: CpuTarget): Estimate<WinogradSchedule>[] {
  const arithmetic = arithmeticOf(step.inputs[step.image].dtype, target);
  const channels = step.imageShape[1];
  return tilesFor(Infinity, arithmetic, target).flatMap((tile, rank) =>
    ([4, 2] as const).flatMap((patch) => {
      const patches = channels > FEW_CHANNELS ? 2 * WINOGRAD_PATCHES : WINOGRAD_PATCHES;
      const panels = channels > FEW_CHANNELS ? ceilDivide(WINOGRAD_FILTERS, widthOf(tile)) : 1;
      const schedule = { patch, tile, patches, panels };
      if (!suitsWinograd(step, schedule, target)) return [];
      return [{ schedule, cycles: winogradCycles(step, schedule, target) * (1 + WINOGRAD_GAIN + rank * TILE_BIAS) }];
    }),
  );
}

function directMethod(step: ConvStep, schedule: DirectSchedule, target: CpuTarget): Method {
  return {
    family: step.imageShape[1] === step.groups && step.groups > 1 ? 'conv.depthwise' : 'conv.direct',
    schedule: { ...schedule, tile: tileName(schedule.tile) },
    launches: (workspace) => [directLaunch(step, schedule, workspace, target)],
  };
}

function winogradMethod(
  step: ConvStep,
  schedule: WinogradSchedule,
  fallback: DirectSchedule,
  target: CpuTarget,
): Method {
  return {
    family: 'conv.winograd',
    schedule: { ...schedule, tile: tileName(schedule.tile) },
    launches: (workspace) =>
      withFallback(
        (flag) => winogradLaunches(step, schedule, flag, workspace, target),
        (guard) => [directLaunch(step, fallback, workspace, target, guard)],
        workspace,
        target,
      ),
  };
}

function directVariations(schedule: DirectSchedule): DirectSchedule[] {
  return [
    ...[0.1, 0.6].map((cacheShare) => ({ ...schedule, cacheShare })),
    ...[0.5, 2].map((scale) => ({ ...schedule, depth: schedule.depth * scale })),
  ];
}

function winogradVariations(schedule: WinogradSchedule): WinogradSchedule[] {
  return [
    ...[0.5, 2].map((scale) => ({ ...schedule, patches: schedule.patches * scale })),
    ...[1, 2, 4].map((panels) => ({ ...schedule, panels })),
  ];
}

export function* convMethods(step: ConvStep, target: CpuTarget): Generator<Method> {
  const product = pointwiseProduct(step);
  if (product) {
    yield* matmulMethods(product, target);
    return;
  }
  const direct = fastestFirst(directEstimates(step, target));
  const winograd = fastestFirst(winogradEstimates(step, target));
  const asDirect = (schedule: DirectSchedule): Method => directMethod(step, schedule, target);
  const asWinograd = (schedule: WinogradSchedule): Method => winogradMethod(step, schedule, direct[0].schedule, target);
  const all = fastestFirst([
    ...direct.map(({ schedule, cycles }) => ({ schedule: asDirect(schedule), cycles })),
    ...winograd.map(({ schedule, cycles }) => ({ schedule: asWinograd(schedule), cycles })),
  ]);
  for (const { schedule } of all) yield schedule;
  if (all[0].schedule.family === 'conv.winograd') yield* winogradVariations(winograd[0].schedule).map(asWinograd);
  else yield* directVariations(direct[0].schedule).map(asDirect);
}

/** The ways to run a convolution, ranked by estimates that leave out the thread count. */
import type { ConvStep } from '../../../graph/step.ts';
import type { CpuTarget } from '../../target.ts';
import { directLaunch } from './direct.ts';
import { type DirectSchedule, planDirect } from './direct-plan.ts';
import { matmulMethods } from './matmul.ts';
import { arithmeticOf, destinationOf, operandOf, type Product, restride } from './product.ts';
import { tileName, tilesFor } from './tiles.ts';
import type { Method } from './workspace.ts';

/** As in the blocked product: a strip of filters this long leaves most of the first-level cache to the image. */
const CHUNK_BYTES = 1536;
const CACHE_SHARE = 0.3;
const TILE_BIAS = 0.03;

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

function directSchedules(step: ConvStep, target: CpuTarget): DirectSchedule[] {
  const arithmetic = arithmeticOf(step.inputs[step.image].dtype, target);
  const estimates = tilesFor(step.outputShape[1] / step.groups, arithmetic, target).map((tile, rank) => {
    const schedule = { tile, depth: CHUNK_BYTES / arithmetic.bytes, cacheShare: CACHE_SHARE };
    return { schedule, cycles: planDirect(step, schedule, { ...target, threads: 1 }).cycles * (1 + rank * TILE_BIAS) };
  });
  return estimates.sort((first, second) => first.cycles - second.cycles).map(({ schedule }) => schedule);
}

function directMethod(step: ConvStep, schedule: DirectSchedule, target: CpuTarget): Method {
  return {
    family: step.imageShape[1] === step.groups && step.groups > 1 ? 'conv.depthwise' : 'conv.direct',
    schedule: { ...schedule, tile: tileName(schedule.tile) },
    launches: (workspace) => [directLaunch(step, schedule, workspace, target)],
  };
}

export function* convMethods(step: ConvStep, target: CpuTarget): Generator<Method> {
  const product = pointwiseProduct(step);
  if (product) {
    yield* matmulMethods(product, target);
    return;
  }
  const schedules = directSchedules(step, target);
  for (const schedule of schedules) yield directMethod(step, schedule, target);
  const [best] = schedules;
  for (const cacheShare of [0.05, 0.6]) yield directMethod(step, { ...best, cacheShare }, target);
  for (const scale of [0.5, 2]) yield directMethod(step, { ...best, depth: best.depth * scale }, target);
}

/** Pooling. A window that never meets the padding is also an ordinary reduction over a strided view. */
import { BYTES, isHalf } from '../../../core/dtype.ts';
import { collapseAxes, contiguous } from '../../../core/layout.ts';
import { roundUp, sizeOf } from '../../../core/shape.ts';
import type { PoolStep, Term } from '../../../graph/step.ts';
import { REGISTER_TYPE } from '../../../ops/storage.ts';
import type { Pair } from '../../../ops/window.ts';
import { buffer, fixed, formulaSpec, inputBuffer, launchOf, layoutSpec, outputBuffer, size } from '../../launch.ts';
import type { Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { strideSlot } from '../access.ts';
import { cyclesPerPoint } from '../cost.ts';
import { lanesFor } from '../cursor.ts';
import { type Family, type ProgramWriter, recipesOf, sharingChoices } from '../program-writer.ts';
import { levelsFor } from '../reduce/fold.ts';
import type { Reduction } from '../reduce/plan.ts';
import { reductionFamily } from '../reduce/recipes.ts';
import { splice, withStrides } from '../reduce/terms.ts';
import {
  axisSpecs,
  DEFAULT_SHARING,
  growTile,
  lanesWithin,
  launchOptions,
  partsOf,
  pointsPerTask,
  type Sharing,
  TILE_GRANULE,
} from '../tasks.ts';
import { type PoolSpec, poolSeparable, type SlideSpec } from './kernel.ts';

/** Windows up to this size along an axis get straight-line code. */
const MAX_UNROLLED_TAPS = 16;

function writeSeparable(writer: ProgramWriter, step: PoolStep, schedule: Sharing): void {
  const { target } = writer;
  const { window, imageShape, outputShape, epilogue } = step;
  const { dtype } = step.inputs[step.image];
  const held = REGISTER_TYPE[dtype];
  const widest = lanesFor([...epilogue, { kind: 'anchor', dtype }], target);
  const loads = window.size[0] * window.stride[1] + window.size[1] * window.stride[1];
  const points = pointsPerTask(cyclesPerPoint(epilogue, 3, widest, loads * BYTES[held]), schedule);
  // One plane of a tile's lines should stay in the first-level cache.
  const linePoints = Math.min(points, target.cacheBytes[0] / 2 / BYTES[held] / window.stride[1]);
  const tile = growTile(
    outputShape,
    [1, 0],
    points,
    growTile(outputShape, [3, 2], linePoints, [1, 1, 1, TILE_GRANULE]),
  );
  const reach = (tile[3] - 1) * window.stride[1] + (window.size[1] - 1) * window.dilation[1] + 1;
  const pitch = roundUp(reach + 2 * widest, widest);
  const options = launchOptions('pool', sizeOf(partsOf(outputShape, tile)), schedule, target);
  const slide = (axis: number): SlideSpec => ({
    extent: size(imageShape[2 + axis]),
    taps: (window.size[axis] <= MAX_UNROLLED_TAPS ? fixed : size)(window.size[axis]),
    stride: strideSlot(window.stride[axis]),
    dilation: strideSlot(window.dilation[axis]),
    padding: size(window.padding[axis]),
    levels: step.op === 'sum' ? levelsFor(window.size[axis]) : 1,
  });
  const spec: PoolSpec = {
    op: step.op,
    dtype,
    image: inputBuffer(step.image, dtype),
    epilogue: formulaSpec(epilogue),
    output: { memory: outputBuffer(step.output.dtype), layout: layoutSpec(contiguous(outputShape)) },
    axes: axisSpecs(outputShape, tile),
    down: slide(0),
    along: slide(1),
    lines: buffer(writer.allocate(options.threads * tile[2] * pitch * BYTES[held]), held, true),
    pitch: size(pitch),
    imageLanes: lanesWithin(imageShape[3], widest),
    outputLanes: lanesWithin(outputShape[3], widest),
  };
  writer.launches.push(launchOf(poolSeparable, spec, options));
}

function asReduction({
  op,
  image,
  inputs,
  imageShape,
  outputShape,
  window,
  epilogue,
}: PoolStep): Reduction | undefined {
  const reach = (axis: number): number =>
    (outputShape[2 + axis] - 1) * window.stride[axis] + (window.size[axis] - 1) * window.dilation[axis];
  if ([0, 1].some((axis) => window.padding[axis] > 0 || reach(axis) >= imageShape[2 + axis])) return undefined;
  const [imagePitch, planePitch, rowPitch] = contiguous(imageShape).strides;
  const perOutput = [imagePitch, planePitch, rowPitch * window.stride[0], window.stride[1]];
  const perTaps = [rowPitch * window.dilation[0], window.dilation[1]];
  const { shape: inner, strideLists } = collapseAxes(window.size, [perTaps]);
  const { dtype } = inputs[image];
  const load: Term = { kind: 'load', dtype, input: image, strides: [...perOutput, ...strideLists[0]], offset: 0 };
  const reduce: Term = { kind: 'reduce', op, args: [0], dtype: op === 'sum' ? REGISTER_TYPE[dtype] : dtype };
  const widened = withStrides(epilogue, (strides) => [...strides, ...inner.map(() => 0)]);
  const formula = splice(widened, ({ kind }) => kind === 'anchor', [load, reduce]);
  return { kind: 'reduce', outer: outputShape, inner, formula, perElement: false, output: 0 };
}

/** An image of one column is the same memory as an image of one row, along which vectors can run. */
function laidFlat(step: PoolStep): PoolStep {
  const { imageShape, outputShape, window, epilogue } = step;
  if (imageShape[3] > 1 || outputShape[3] > 1) return step;
  const turn = ([image, channel, row, column]: readonly number[]): number[] => [image, channel, column, row];
  const swap = ([height, width]: Pair): Pair => [width, height];
  return {
    ...step,
    imageShape: turn(imageShape),
    outputShape: turn(outputShape),
    window: {
      size: swap(window.size),
      stride: swap(window.stride),
      dilation: swap(window.dilation),
      padding: swap(window.padding),
    },
    epilogue: withStrides(epilogue, turn),
  };
}

export function poolRecipes(given: PoolStep, target: CpuTarget): Iterable<Recipe> {
  const step = laidFlat(given);
  const separable: Family<Sharing> = {
    name: 'pool.separable',
    initial: DEFAULT_SHARING,
    choices: sharingChoices(sizeOf(step.imageShape), target),
    write: (writer, schedule) => writeSeparable(writer, step, schedule),
  };
  const reduction = asReduction(step);
  if (!reduction) return recipesOf(step, target, [separable]);
  const direct = reductionFamily('pool.direct', reduction, target) as Family<Sharing>;
  const overlaps = step.output.length * sizeOf(step.window.size) > 1.5 * sizeOf(step.imageShape);
  // Halves are cheaper to convert where they lie than to pick out first.
  const picksHalves =
    isHalf(step.inputs[step.image].dtype) && step.window.stride[1] > 1 && step.outputShape[3] >= TILE_GRANULE;
  return recipesOf(
    step,
    target,
    (overlaps || picksHalves) && step.output.length > TILE_GRANULE ? [separable, direct] : [direct, separable],
  );
}

/**
 * Convolution as a product of the filter with a view of the image, whose columns are output pixels and whose depth is
 * channels and taps. Groups with few output channels would leave a tile mostly empty, and run directly.
 */
import { contiguous } from '../../core/layout.ts';
import type { ConvStep, View } from '../../graph/step.ts';
import { ELEMENT_TYPE } from '../../ops/storage.ts';
import { buffer } from '../launch.ts';
import type { Program, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { copyLaunch } from './map.ts';
import { type Product, type ProductSchedule, productLaunches, productSchedules } from './product.ts';
import { overAxes, pickAxes } from './rewrite.ts';
import { alternate } from './search.ts';
import { Domain } from './site.ts';
import type { Operand } from './tile-loader.ts';
import { overhangs, windowRecipes } from './window.ts';

/** With fewer output channels in a group than this, even the smallest tile is mostly empty. */
const MIN_TILED_CHANNELS = 12;
/** With a shorter sum than this, filling tiles costs more than they save. */
const MIN_TILED_DEPTH = 16;

/** `order` arranges the depth's axes, which are [channel, tap row, tap column]. */
function imageOperand(step: ConvStep, order: readonly number[]): Operand {
  const { size, stride, dilation, padding } = step.window;
  const [images, channels, height, width] = step.imageShape;
  const perGroup = channels / step.groups;
  const plane = height * width;
  const depth = (values: readonly number[]): number[] => order.map((axis) => values[axis]);
  const domain = new Domain([[step.groups], [images, ...step.outputShape.slice(2)], depth([perGroup, ...size])], 2);
  const pixels = [channels * plane, stride[0] * width, stride[1]];
  const strides = [perGroup * plane, ...pixels, ...depth([plane, dilation[0] * width, dilation[1]])];
  const bounds = [
    { strides: [0, 0, stride[0], 0, ...depth([0, dilation[0], 0])], offset: -padding[0], limit: height },
    { strides: [0, 0, 0, stride[1], ...depth([0, 0, dilation[1]])], offset: -padding[1], limit: width },
  ];
  const view = { input: step.image, strides, offset: -(padding[0] * width + padding[1]) };
  return { domain, view, bounds: bounds.filter((_, axis) => overhangs(step, axis)) };
}

function tiledProgram(step: ConvStep, schedule: ProductSchedule, target: GpuTarget): Program {
  const { groups, inputs, window } = step;
  const { dtype, reused } = inputs[step.filter];
  const [images, outputs, height, width] = step.outputShape;
  const [rows, channels, taps] = [outputs / groups, step.imageShape[1] / groups, window.size[0] * window.size[1]];
  const spare = 1 + inputs.length;
  const productOf = (filter: View, order: readonly number[]): Product => ({
    dtype,
    a: { domain: new Domain([[groups], [rows], [channels * taps]]), view: filter, bounds: [] },
    b: imageOperand(step, order),
    shape: [images, groups, rows, height, width],
    epilogue: overAxes(step.epilogue, [0, 1, 1, 2, 3]).map((term) =>
      'strides' in term ? { ...term, strides: term.strides.with(1, term.strides[1] * rows) } : term,
    ),
    axes: [[1], [2], [0, 3, 4]],
  });
  if (taps === 1 || channels % schedule.tileDepth !== 0) {
    const filter = { input: step.filter, ...contiguous([groups, rows, channels * taps]) };
    return {
      ...productLaunches(productOf(filter, taps === 1 ? [1, 2, 0] : [0, 1, 2]), schedule, spare, target),
      forms: [],
    };
  }

  // With channels innermost, a whole tile shares one tap, and so one test of the bounds. The filter is reordered to match.
  const shape = [groups, taps, channels, rows];
  const reorder = (input: number, to: number): ReturnType<typeof copyLaunch> => {
    const view = pickAxes({ input, dtype, ...contiguous([groups, rows, channels, taps]) }, [0, 3, 2, 1]);
    return copyLaunch(view, shape, buffer(to, ELEMENT_TYPE[dtype], true), target);
  };
  const filter = pickAxes({ input: spare - 1, ...contiguous([groups, taps * channels, rows]) }, [0, 2, 1]);
  const { launches, scratch } = productLaunches(productOf(filter, [1, 2, 0]), schedule, spare + 1, target);
  const { launch, bytes } = reused ? reorder(0, 0) : reorder(step.filter, spare);
  if (!reused) return { launches: [launch, ...launches], forms: [], scratch: [bytes, ...scratch] };
  const maker = { launches: [launch], forms: [], scratch: [] };
  return { launches, forms: [{ input: step.filter, key: `filter by tap ${shape.join()}`, bytes, maker }], scratch };
}

export function convRecipes(step: ConvStep, target: GpuTarget): Iterable<Recipe> {
  const { groups, window } = step;
  const [images, outputs, height, width] = step.outputShape;
  const k = (step.imageShape[1] / groups) * window.size[0] * window.size[1];
  const product = {
    dtype: step.inputs[step.image].dtype,
    batch: groups,
    m: outputs / groups,
    n: images * height * width,
    k,
    epilogue: step.epilogue,
  };
  function* tiled(): Generator<Recipe> {
    for (const { schedule, occupancy } of productSchedules(product, target)) {
      yield { family: 'conv.tiled', schedule, occupancy, program: () => tiledProgram(step, schedule, target) };
    }
  }
  const direct = windowRecipes(step, target);
  if (product.m === 1 && step.imageShape[1] === groups) return direct;
  const fewChannels = product.m < MIN_TILED_CHANNELS && product.n * groups > k;
  if (fewChannels || k < MIN_TILED_DEPTH) return alternate(direct, tiled());
  return step.imageShape[1] / groups < MIN_TILED_CHANNELS ? alternate(tiled(), direct) : tiled();
}

/** Convolution and pooling. One spatial axis is run as two, with a height of 1. */
import { ModelError, ShapeError } from '../../core/errors.ts';
import { formatShape, sizeOf } from '../../core/shape.ts';
import type { Pair } from '../../ops/window.ts';
import type { Tensor } from '../../runtime/tensor.ts';
import type { Attributes, Call, Operators } from './operator.ts';
import { pick } from './shapes.ts';

interface Sliding {
  /** NCHW */
  readonly image: Tensor;
  readonly size: Pair;
  readonly stride: Pair;
  readonly dilation: Pair;
  /** [top, left, bottom, right] */
  readonly padding: readonly [number, number, number, number];
  readonly ceilMode: boolean;
}

/** The positions of maxima cost a few operations for each tap of the window. */
const MAX_INDEXED_TAPS = 4096;

function asImage(x: Tensor): Tensor {
  if (x.shape.length !== 3 && x.shape.length !== 4) {
    throw new ShapeError(`only one or two spatial axes are supported, and the shape is ${formatShape(x.shape)}`);
  }
  return x.shape.length === 3 ? x.unsqueeze(2) : x;
}

function likeInput(call: Call, image: Tensor): Tensor {
  return call.value(0).shape.length === 3 ? image.squeeze(2) : image;
}

function slidingOf(call: Call, kernelShape: readonly number[]): Sliding {
  const image = asImage(call.tensor(0));
  const rank = call.value(0).shape.length - 2;
  const pair = (name: string, list: readonly number[], fallback: number): Pair => {
    if (list.length === 0) return [fallback, fallback];
    if (list.length !== rank) throw new ModelError(`${name} does not fit ${rank} spatial axes`);
    return rank === 1 ? [fallback, list[0]] : [list[0], list[1]];
  };
  const size = pair('kernel_shape', kernelShape, 1);
  const stride = pair('strides', call.list('strides', []), 1);
  const dilation = pair('dilations', call.list('dilations', []), 1);
  const automatic = call.choice('auto_pad', ['NOTSET', 'VALID', 'SAME_UPPER', 'SAME_LOWER']);
  if (automatic === 'NOTSET') {
    const pads = call.list('pads', []);
    const half = pads.length / 2;
    const padding = [...pair('pads', pads.slice(0, half), 0), ...pair('pads', pads.slice(half), 0)] as const;
    return { image, size, stride, dilation, padding, ceilMode: call.flag('ceil_mode') };
  }
  const [height, width] = image.shape.slice(2).map((length, axis) => {
    const reach = (Math.ceil(length / stride[axis]) - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1;
    return automatic === 'VALID' ? 0 : Math.max(0, reach - length);
  });
  const [top, left] = [height / 2, width / 2].map(automatic === 'SAME_LOWER' ? Math.ceil : Math.floor);
  return { image, size, stride, dilation, padding: [top, left, height - top, width - left], ceilMode: false };
}

function convolve(call: Call): Tensor {
  const { image, stride, dilation, padding } = slidingOf(call, call.value(1).shape.slice(2));
  const options = { bias: call.optionalTensor(2), stride, dilation, padding, groups: call.number('group', 1) };
  return likeInput(call, image.conv2d(asImage(call.tensor(1)), options));
}

function averagePool(call: Call): Tensor {
  const { image, size, ...options } = slidingOf(call, call.list('kernel_shape'));
  return likeInput(call, image.avgPool2d(size, { ...options, countIncludePad: call.flag('count_include_pad') }));
}

/** For each window, the flat index in the whole input of the first tap that holds its maximum. */
function positionsOfMaxima(call: Call, { image, size, stride, dilation, padding }: Sliding, maxima: Tensor): Tensor {
  if (sizeOf(size) > MAX_INDEXED_TAPS) throw new ModelError(`indices need a window of ${MAX_INDEXED_TAPS} or less`);
  const { library } = call;
  const flat = library.positions(sizeOf(image.shape));
  const columnMajor = [0, 1, 3, 2];
  const positions = call.flag('storage_order')
    ? flat.reshape(columnMajor.map((axis) => image.shape[axis])).transpose(columnMajor)
    : flat.reshape(image.shape);
  // The far edges get a stride more, for the windows that ceil mode adds.
  const pairs = [0, 1].map((axis): Pair => [padding[axis], padding[axis + 2] + stride[axis]]);
  const paddedImage = image.pad([[0, 0], [0, 0], ...pairs]);
  const paddedPositions = positions.pad([[0, 0], [0, 0], ...pairs], { value: -1 });
  let found: Tensor = library.full(maxima.shape, -1, 'i32');
  for (let tap = sizeOf(size) - 1; tap >= 0; tap--) {
    const starts = [0, 0, Math.floor(tap / size[1]) * dilation[0], (tap % size[1]) * dilation[1]];
    const [value, position] = [paddedImage, paddedPositions].map((x) =>
      pick(x, starts, maxima.shape, [1, 1, ...stride]),
    );
    found = library.where(position.ge(0).and(value.eq(maxima).or(value.ne(value))), position, found);
  }
  return found;
}

function maxPool(call: Call): Tensor[] {
  const sliding = slidingOf(call, call.list('kernel_shape'));
  const { image, size, ...options } = sliding;
  const maxima = image.maxPool2d(size, options);
  const outputs = call.wants(1) ? [maxima, positionsOfMaxima(call, sliding, maxima)] : [maxima];
  return outputs.map((output) => likeInput(call, output));
}

function refuse(node: Attributes): string | undefined {
  const rank = Math.max(...['kernel_shape', 'strides', 'dilations'].map((name) => node.list(name, []).length));
  return rank > 2 ? `in ${rank} dimensions` : undefined;
}

const SHARED = ['auto_pad', 'dilations', 'kernel_shape', 'pads', 'strides'];

export const WINDOW_OPERATORS: Operators = {
  AveragePool: { inputs: [1, 1], attributes: [...SHARED, 'ceil_mode', 'count_include_pad'], refuse, run: averagePool },
  Conv: { inputs: [2, 3], attributes: [...SHARED, 'group'], isProduct: true, refuse, run: convolve },
  MaxPool: { inputs: [1, 1], outputs: 2, attributes: [...SHARED, 'ceil_mode', 'storage_order'], refuse, run: maxPool },
};

/** Convolution and pooling, with PyTorch's shape rules. */
import { checkOptionTypes, type OptionTypes } from '../../core/arguments.ts';
import { promote } from '../../core/dtype.ts';
import { ArgumentError, ShapeError } from '../../core/errors.ts';
import { checkShape, formatShape, type Shape, sameShape } from '../../core/shape.ts';
import type { Pair, Window } from '../../ops/window.ts';
import { labelled, Node } from '../node.ts';
import { operation } from '../operation.ts';
import { position } from './creation.ts';
import { binary, cast, clip, floatOf, scalar, unary, wideFloatOf } from './elementwise.ts';
import { withShape } from './views.ts';

/** One number for both directions, or [height, width]. */
export type Size2d = number | readonly number[];

export interface WindowOptions {
  readonly stride?: Size2d;
  /** A number, [height, width] or [top, left, bottom, right]. */
  readonly padding?: number | readonly number[];
  readonly dilation?: Size2d;
}

export interface PoolOptions extends WindowOptions {
  /** Keeps a last window that hangs over the padded edge. */
  readonly ceilMode?: boolean;
}

export interface AveragePoolOptions extends PoolOptions {
  /** Whether padding counts in the divisor, as it does by default. */
  readonly countIncludePad?: boolean;
}

export const WINDOW_OPTIONS: OptionTypes = {
  stride: 'checked later',
  padding: 'checked later',
  dilation: 'checked later',
};
const POOL_OPTIONS: OptionTypes = { ...WINDOW_OPTIONS, ceilMode: 'boolean' };

interface Geometry {
  readonly window: Window;
  readonly outputSize: Pair;
  readonly paddingAfter: Pair;
}

function wholeNumbers(
  op: string,
  name: string,
  value: Size2d,
  least: number,
  lengths: readonly number[],
): readonly number[] {
  const list = typeof value === 'number' ? [value, value] : value;
  const isWhole = (entry: number): boolean => Number.isInteger(entry) && entry >= least && entry < 2 ** 31;
  if (Array.isArray(list) && lengths.includes(list.length) && list.every(isWhole)) return list;
  throw new ArgumentError(
    `${op}: ${name} must be a whole number from ${least}, or ${lengths.join(' or ')} of them, not ${JSON.stringify(value)}`,
  );
}

function slide(op: string, image: Shape, requestedSize: Size2d, options: PoolOptions, defaultStride: Size2d): Geometry {
  const pair = (name: string, value: Size2d): Pair => [...wholeNumbers(op, name, value, 1, [2])] as [number, number];
  const size = pair('the window size', requestedSize);
  const stride = pair('stride', options.stride ?? defaultStride);
  const dilation = pair('dilation', options.dilation ?? 1);
  const [top, left, bottom = top, right = left] = wholeNumbers(op, 'padding', options.padding ?? 0, 0, [2, 4]);
  const window: Window = { size, stride, dilation, padding: [top, left] };
  const paddingAfter: Pair = [bottom, right];
  const count = (axis: number): number => {
    const before = image[2 + axis] + window.padding[axis];
    const room = before + paddingAfter[axis] - (size[axis] - 1) * dilation[axis] - 1;
    const last = (options.ceilMode ? Math.ceil : Math.floor)(room / stride[axis]);
    if (last < 0) {
      throw new ShapeError(
        `${op}: a ${size.join('×')} window with dilation [${dilation.join(', ')}] does not fit the padded image of ${formatShape(image)}`,
      );
    }
    // Rounding up may not add a window that starts beyond the image.
    return options.ceilMode && last > 0 && last * stride[axis] >= before ? last : last + 1;
  };
  return { window, outputSize: [count(0), count(1)], paddingAfter };
}

/** Runs `compute` on NCHW, adding and removing the batch axis of a lone CHW image. */
function onBatch(op: string, x: Node, compute: (image: Node) => Node): Node {
  if (x.shape.length === 4) return compute(x);
  if (x.shape.length !== 3) throw new ShapeError(`${op}: the input must be NCHW or CHW, not ${formatShape(x.shape)}`);
  const result = compute(withShape(x, [1, ...x.shape]));
  return withShape(result, result.shape.slice(1));
}

export function conv2d(x: Node, filter: Node, bias: Node | undefined, groups: number, options: WindowOptions): Node {
  return onBatch('conv2d', x, (image) => {
    const shapes = `input ${formatShape(x.shape)} and filter ${formatShape(filter.shape)}`;
    const [outputs, channels, height, width] = filter.shape;
    if (filter.shape.length !== 4 || height * width === 0)
      throw new ShapeError(`conv2d: the filter must be OIHW, with at least one tap: ${shapes}`);
    if (!Number.isInteger(groups) || groups < 1)
      throw new ArgumentError(`conv2d: groups must be a whole number from 1, not ${String(groups)}`);
    if (channels * groups !== image.shape[1] || outputs % groups !== 0) {
      throw new ShapeError(`conv2d: the channels of ${shapes} do not match with groups ${groups}`);
    }
    if (bias && !sameShape(bias.shape, [outputs]))
      throw new ShapeError(`conv2d: bias ${formatShape(bias.shape)} must be [${outputs}] for ${shapes}`);
    const { window, outputSize } = slide('conv2d', image.shape, [height, width], { ...options, ceilMode: false }, 1);
    const shape = checkShape('conv2d', [image.shape[0], outputs, ...outputSize]);
    const dtype = floatOf(promote(image.dtype, filter.dtype));
    // Halves are rounded once, after the bias.
    const wide = wideFloatOf(dtype);
    const operands = [cast(image, dtype), cast(filter, dtype)];
    const product =
      image.byteLength === 0
        ? scalar(0, wide, shape)
        : new Node(operation({ kind: 'conv', window, groups }), operands, shape, wide);
    const biased = bias ? binary('add', product, withShape(bias, [outputs, 1, 1])) : product;
    const result = labelled('', cast(biased, bias ? promote(dtype, bias.dtype) : dtype), x, filter, bias);
    // The bias may be fused into a later step, so the name goes with the product.
    product.label = 'conv2d';
    return result;
  });
}

function pool(op: 'max' | 'sum', image: Node, { window, outputSize }: Geometry): Node {
  const shape = checkShape(`${op} pooling`, [image.shape[0], image.shape[1], ...outputSize]);
  const dtype = op === 'sum' ? wideFloatOf(image.dtype) : image.dtype;
  if (image.byteLength === 0) return scalar(op === 'max' && dtype !== 'bool' ? -Infinity : 0, dtype, shape);
  return new Node(operation({ kind: 'pool', op, window }), [image], shape, dtype);
}

export function maxPool2d(x: Node, size: Size2d, options: PoolOptions): Node {
  checkOptionTypes('maxPool2d', options, POOL_OPTIONS);
  const pooled = (image: Node): Node => pool('max', image, slide('maxPool2d', image.shape, size, options, size));
  return labelled('maxPool2d', onBatch('maxPool2d', x, pooled), x);
}

/** For each output along `axis`, how many taps count in its average; a number where all agree. */
function tapsCounted(
  image: Node,
  { window, outputSize, paddingAfter }: Geometry,
  axis: number,
  withPadding: boolean,
): Node | number {
  const [size, stride, dilation] = [window.size[axis], window.stride[axis], window.dilation[axis]];
  const low = withPadding ? 0 : window.padding[axis];
  const high = window.padding[axis] + image.shape[2 + axis] + (withPadding ? paddingAfter[axis] : 0);
  if (low === 0 && (outputSize[axis] - 1) * stride + (size - 1) * dilation < high) return size;
  const shape = axis === 0 ? [outputSize[0], 1] : [1, outputSize[1]];
  const tapsBefore = (edge: number): Node => {
    const distance = position(shape, { strides: [-stride, -stride], offset: edge });
    // ⌈distance / dilation⌉, kept half a step from whole numbers so that an inexact division cannot cross one.
    const taps = unary('floor', binary('div', binary('add', distance, dilation - 0.5), dilation));
    return clip(taps, 0, size);
  };
  return binary('sub', tapsBefore(high), tapsBefore(low));
}

export function avgPool2d(x: Node, size: Size2d, options: AveragePoolOptions): Node {
  checkOptionTypes('avgPool2d', options, { ...POOL_OPTIONS, countIncludePad: 'boolean' });
  const averaged = (image: Node): Node => {
    const geometry = slide('avgPool2d', image.shape, size, options, size);
    const [rows, columns] = [0, 1].map((axis) => tapsCounted(image, geometry, axis, options.countIncludePad ?? true));
    const divisor =
      typeof rows !== 'number'
        ? binary('mul', rows, columns)
        : typeof columns !== 'number'
          ? binary('mul', columns, rows)
          : rows * columns;
    const dtype = floatOf(image.dtype);
    return cast(binary('div', pool('sum', cast(image, dtype), geometry), divisor), dtype);
  };
  return labelled('avgPool2d', onBatch('avgPool2d', x, averaged), x);
}

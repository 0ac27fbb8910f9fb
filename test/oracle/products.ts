/** Matrix products, convolutions and pooling. */
import {
  blank,
  type Dense,
  ifFinite,
  isFloat,
  likeBound,
  promote,
  put,
  roundoff,
  sizeOf,
  smallestNormal,
} from './dense.ts';
import { cast } from './elementwise.ts';
import { broadcastShape, broadcastTo, reshape, transpose } from './views.ts';

/** The error allowed in a dot product of `terms` terms of random data, whose magnitudes sum to `magnitude`. */
function dotBound(terms: number, magnitude: number, dtype: string) {
  const always = (terms + 16) * roundoff(dtype);
  const flushed = terms * smallestNormal(dtype);
  return magnitude * (terms <= 4096 ? Math.min(always, likeBound(1e-5, dtype)) : always) + flushed;
}

const isInexact = ({ errors }: Dense) => errors.some((error) => error !== 0);

export function matmul(left: Dense, right: Dense): Dense {
  if (left.shape.length === 1) {
    const product = matmul(reshape(left, [1, ...left.shape]), right);
    return reshape(product, product.shape.toSpliced(right.shape.length === 1 ? -1 : -2, 1));
  }
  if (right.shape.length === 1)
    return reshape(matmul(left, reshape(right, [...right.shape, 1])), left.shape.slice(0, -1));
  const dtype = promote(left.dtype, right.dtype);
  const [[m, k], [, n]] = [left.shape.slice(-2), right.shape.slice(-2)];
  const batch = broadcastShape(left.shape.slice(0, -2), right.shape.slice(0, -2));
  const a = broadcastTo(cast(left, dtype), [...batch, m, k]);
  const b = transpose(broadcastTo(cast(right, dtype), [...batch, k, n]), [...batch.keys(), -1, -2]);
  const inexact = isInexact(a) || isInexact(b);
  const result = blank([...batch, m, n], dtype);
  const [x, y, float] = [a.values, b.values, isFloat(dtype)];
  for (let at = 0; at < result.values.length; at++) {
    const row = Math.floor(at / n) * k;
    const column = (Math.floor(at / (m * n)) * n + (at % n)) * k;
    let sum = 0;
    let magnitude = 0;
    let carried = 0;
    for (let i = 0; i < k; i++) {
      const term = float ? x[row + i] * y[column + i] : Math.imul(x[row + i], y[column + i]);
      sum += term;
      magnitude += Math.abs(term);
    }
    for (let i = 0; inexact && i < k; i++) {
      const [dx, dy] = [a.errors[row + i], b.errors[column + i]];
      carried += dx * Math.abs(y[column + i]) + dy * Math.abs(x[row + i]) + dx * dy;
    }
    put(result, at, sum, carried + (float ? ifFinite(sum, dotBound(k, magnitude, dtype)) : 0));
  }
  return result;
}

const pair = (value: number | number[]) => (typeof value === 'number' ? [value, value] : value);

/** The output's height and width, and for each output pixel where its taps lie in an image plane: -1 for padding. */
function windows(image: Dense, size: number[], stride, padding, dilation) {
  const [strides, dilations, lengths] = [pair(stride), pair(dilation), image.shape.slice(2)];
  const pads = [...pair(padding), ...pair(padding)];
  const extent = [0, 1].map((axis) => {
    const reach = (size[axis] - 1) * dilations[axis] + 1;
    return Math.floor((lengths[axis] + pads[axis] + pads[axis + 2] - reach) / strides[axis]) + 1;
  });
  const taps = Array.from({ length: sizeOf(extent) }, (_, pixel) =>
    Int32Array.from({ length: sizeOf(size) }, (_, tap) => {
      const y = Math.floor(pixel / extent[1]) * strides[0] + Math.floor(tap / size[1]) * dilations[0] - pads[0];
      const x = (pixel % extent[1]) * strides[1] + (tap % size[1]) * dilations[1] - pads[1];
      return y < 0 || x < 0 || y >= lengths[0] || x >= lengths[1] ? -1 : y * lengths[1] + x;
    }),
  );
  return { extent, taps, plane: sizeOf(lengths) };
}

/** For an exact filter and bias. Each output's bound uses the largest magnitude in its image and channel. */
export function conv2d(image: Dense, filter: Dense, options = {}): Dense {
  const {
    bias,
    stride = 1,
    padding = 0,
    dilation = 1,
    groups = 1,
  } = options as { bias?: Dense; groups?: number } & Record<string, unknown>;
  const [[images, channels], [outputs, inputs]] = [image.shape, filter.shape];
  const { extent, taps, plane } = windows(image, filter.shape.slice(2), stride, padding, dilation);
  const result = blank([images, outputs, ...extent], image.dtype);
  const inexact = isInexact(image);
  const terms = sizeOf(filter.shape.slice(1));
  const [sums, carried] = [new Float64Array(taps.length), new Float64Array(taps.length)];
  for (let map = 0; map < images * outputs; map++) {
    const output = map % outputs;
    const firstChannel = Math.floor(map / outputs) * channels + Math.floor(output / (outputs / groups)) * inputs;
    let largest = 0;
    taps.forEach((window, pixel) => {
      let sum = bias?.values[output] ?? 0;
      let magnitude = Math.abs(sum);
      let error = 0;
      for (let channel = firstChannel, next = output * terms; channel < firstChannel + inputs; channel++) {
        for (let tap = 0; tap < window.length; tap++) {
          const weight = filter.values[next++];
          const term = weight * (window[tap] < 0 ? 0 : image.values[channel * plane + window[tap]]);
          if (inexact && window[tap] >= 0) error += Math.abs(weight) * image.errors[channel * plane + window[tap]];
          sum += term;
          magnitude += Math.abs(term);
        }
      }
      sums[pixel] = sum;
      carried[pixel] = error;
      if (Number.isFinite(magnitude)) largest = Math.max(largest, magnitude);
    });
    const bound = dotBound(terms, largest, image.dtype);
    for (const [pixel, sum] of sums.entries()) put(result, map * taps.length + pixel, sum, carried[pixel] + bound);
  }
  return result;
}

/** As in PyTorch, the stride is the size unless given, and an average counts the padding as zeros. */
export function pool2d(kind: 'max' | 'average', image: Dense, size, { stride = size, padding = 0 } = {}): Dense {
  const { extent, taps, plane } = windows(image, pair(size), stride, padding, 1);
  const result = blank([...image.shape.slice(0, 2), ...extent], image.dtype);
  for (let at = 0; at < result.values.length; at++) {
    const window = taps[at % taps.length];
    let [best, sum, magnitude, carried] = [-Infinity, 0, 0, 0];
    for (const tap of window) {
      if (tap < 0) continue;
      const from = Math.floor(at / taps.length) * plane + tap;
      best = Math.max(best, image.values[from]);
      sum += image.values[from] / window.length;
      magnitude += Math.abs(image.values[from]) / window.length;
      carried = Math.max(carried, image.errors[from]);
    }
    if (kind === 'max') put(result, at, best, carried);
    else put(result, at, sum, carried + ifFinite(sum, dotBound(window.length, magnitude, image.dtype)));
  }
  return result;
}

/**
 * A matmul or a convolution, as tensor cores see it: sums over k of the lines of `a` (rows) times those of `b` (columns).
 * A convolution's rows are its filters and its columns are windows of the image, with k running over taps, then channels.
 *
 * Tensor cores multiply halves, so f32 is first scaled by a power of two per line, to put its largest element near
 * 2¹⁵. Then each element is rounded to one half, or split into two whose sum keeps 22 bits or more (Ootomo and Yokota).
 * A split product is high × high + high × low + low × high.
 */
import type { DType } from '../../../core/dtype.ts';
import { contiguous, type Layout } from '../../../core/layout.ts';
import { ceilDivide, type Shape, sizeOf } from '../../../core/shape.ts';
import type { ConvStep, Formula, MatmulStep, Precision, View } from '../../../graph/step.ts';

import { overhangs } from '../window.ts';

export type Method = 'halves' | 'rounded' | 'split';

/** Kernels move 64 halves of each line at a time, a stage: 64 k, or when split, 32 high parts and then their low parts. */
export const STAGE_HALVES = 64;
export const STAGE_BYTES = 2 * STAGE_HALVES;

/** A view over [...batch, ...lineShape, segments, length]. Each segment of k is padded to whole stages. */
export interface Source extends View {
  readonly dtype: DType;
  /** Empty when every product of the batch shares it. */
  readonly batch: Shape;
  readonly lineShape: Shape;
  readonly lines: number;
  readonly segments: number;
  readonly length: number;
  /** Its lines are pixels, which a window adds together, so each image has a single scale. */
  readonly isImage: boolean;
  /** Which of its scales applies at each point of the product's domain. */
  readonly scaleStrides: readonly number[];
}

export interface Product {
  readonly step: MatmulStep | ConvStep;
  readonly method: Method;
  readonly a: Source;
  readonly b: Source;
  readonly batches: number;
  readonly m: number;
  readonly n: number;
  readonly k: number;
  /** The axes of the batch, the rows and the columns, over which `epilogue` and `target` run. */
  readonly dimensions: readonly Shape[];
  readonly epilogue: Formula;
  readonly target: Layout;
  /** Columns come in runs of this length, which never cross from one image to the next. */
  readonly columnRun: number;
}

/** Below this, a plain dot product's error bound has no room for the tensor cores' truncation. */
const MIN_SPLIT_K = 64;

export function productOf(step: MatmulStep | ConvStep): Product | undefined {
  const { dtype } = step.inputs[step.kind === 'matmul' ? step.a.input : step.image];
  const method = methodFor(dtype, step.precision);
  if (!method || (step.kind === 'conv' && step.groups > 1)) return undefined;
  const product = step.kind === 'matmul' ? matmulProduct(step, dtype) : convProduct(step, dtype);
  return method === 'split' && product.k < MIN_SPLIT_K ? undefined : { ...product, step, method };
}

function methodFor(dtype: DType, precision: Precision): Method | undefined {
  if (dtype === 'f32') return precision === 'fast' ? 'rounded' : 'split';
  return dtype === 'f16' || dtype === 'bf16' ? 'halves' : undefined;
}

function matmulProduct({ batch, m, n, k, a, b, epilogue }: MatmulStep, dtype: DType): Omit<Product, 'step' | 'method'> {
  const sourceOf = (view: View, lines: number, isRows: boolean): Source => {
    const [down, across] = view.strides.slice(-2);
    const batchStrides = view.strides.slice(0, -2);
    const isShared = batchStrides.every((stride) => stride === 0);
    const strides = [...(isShared ? [] : batchStrides), ...(isRows ? [down, 0, across] : [across, 0, down])];
    const scaleBatch = isShared ? batchStrides : contiguous([...batch, lines]).strides.slice(0, -1);
    const scaleStrides = [...scaleBatch, Number(isRows), Number(!isRows)];
    const { input, offset } = view;
    return {
      input,
      offset,
      strides,
      dtype,
      batch: isShared ? [] : batch,
      lineShape: [lines],
      lines,
      segments: 1,
      length: k,
      isImage: false,
      scaleStrides,
    };
  };
  const operands = { a: sourceOf(a, m, true), b: sourceOf(b, n, false) };
  const target = contiguous([...batch, m, n]);
  return {
    ...operands,
    batches: sizeOf(batch),
    m,
    n,
    k,
    dimensions: [batch, [m], [n]],
    epilogue,
    target,
    columnRun: n,
  };
}

function convProduct(step: ConvStep, dtype: DType): Omit<Product, 'step' | 'method'> {
  const [images, channels, height, width] = step.imageShape;
  const [, filters, outputHeight, outputWidth] = step.outputShape;
  const [taps, pixels, columnRun] = [sizeOf(step.window.size), height * width, outputHeight * outputWidth];
  const common = { dtype, offset: 0, length: channels };
  const a: Source = {
    ...common,
    input: step.filter,
    strides: [channels * taps, 1, taps],
    batch: [],
    lineShape: [filters],
    lines: filters,
    segments: taps,
    isImage: false,
    scaleStrides: [1, 0, 0, 0],
  };
  const image: Source = {
    ...common,
    input: step.image,
    strides: [channels * pixels, 1, 0, pixels],
    batch: [images],
    lineShape: [pixels],
    lines: pixels,
    segments: 1,
    isImage: true,
    scaleStrides: [0, 1, 0, 0],
  };
  const { stride } = step.window;
  const lineShape = [images, outputHeight, outputWidth];
  // Windows of one pixel share nothing, so each is a plain line with its own scale.
  const b: Source =
    taps > 1 || [0, 1].some((axis) => overhangs(step, axis))
      ? image
      : {
          ...image,
          strides: [channels * pixels, stride[0] * width, stride[1], 0, pixels],
          batch: [],
          lineShape,
          lines: images * columnRun,
          isImage: false,
          scaleStrides: [0, ...contiguous(lineShape).strides],
        };
  const filtersFirst = ([first, second, ...rest]: readonly number[]): number[] => [second, first, ...rest];
  const epilogue = step.epilogue.map((term) =>
    'strides' in term ? { ...term, strides: filtersFirst(term.strides) } : term,
  );
  const target = { strides: filtersFirst(contiguous(step.outputShape).strides), offset: 0 };
  const dimensions = [[], [filters], lineShape];
  return {
    a,
    b,
    batches: 1,
    m: filters,
    n: images * columnRun,
    k: taps * channels,
    dimensions,
    epilogue,
    target,
    columnRun,
  };
}

export function stagesPerSegment({ length }: Source, method: Method): number {
  return ceilDivide(length, method === 'split' ? STAGE_HALVES / 2 : STAGE_HALVES);
}

/** The stages that one output takes. */
export function stagesOf({ a, method }: Product): number {
  return a.segments * stagesPerSegment(a, method);
}

/**
 * Which 16 halves of a stage of `a` meet which of `b`. A tensor core truncates to the largest term so far, so the
 * small products go first.
 */
export function pairingsOf(method: Method): (readonly [number, number])[] {
  // biome-ignore format: a table
  return method === 'split' ? [[2, 0], [0, 2], [3, 1], [1, 3], [0, 0], [1, 1]] : [[0, 0], [1, 1], [2, 2], [3, 3]];
}

/**
 * Convolution as an explicit product: filters times a matrix with one row per channel and tap, and one column per output.
 * Building that matrix costs little beside many filters, and for a 1×1 filter that visits every pixel it is the image.
 */
import type { DType } from '../../../core/dtype.ts';
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import type { Builder } from '../../../ir/builder.ts';
import { type Bound, type BufferSlot, inputBuffer, launchOf, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { pitchFor } from './block.ts';
import { copyExactly, type Matrix, plainPanels } from './copy.ts';
import {
  arithmeticOf,
  type Destination,
  destinationOf,
  isStoredAsSummed,
  operandOf,
  type Product,
  restride,
  type SumType,
} from './product.ts';
import { evenPart, forEachItem, type Items, shareItems, threadsFor } from './tasks.ts';
import { inside, type WindowAxis, windowAxis } from './window-axis.ts';
import type { Workspace } from './workspace.ts';

/** Images are unfolded about this much at a time, so that the product finds them in the shared cache. */
const WAVE_BYTES = 2 ** 23;
/** Cycles to copy a vector, to start a row, and to start a tap. */
const COPY_CYCLES = 4;
const ROW_CYCLES = 4;
const TAP_CYCLES = 50;

interface UnfoldSpec {
  /** An item is one channel of one image. */
  readonly items: Items;
  readonly first: ValueSlot;
  readonly axes: readonly WindowAxis[];
  readonly dtype: DType;
  readonly image: BufferSlot;
  readonly matrix: BufferSlot;
  readonly pitch: ValueSlot;
  readonly lanes: number;
}

function unfold(builder: Builder, spec: Bound<UnfoldSpec>): void {
  const { matrix, pitch, lanes, dtype } = spec;
  const [y, x] = spec.axes;
  const zero = builder.constant(matrix.element as SumType, 0, lanes);
  forEachItem(builder, spec.items, builder.builtin('groupX'), (item) => {
    builder.loop(0, y.taps, 1, (down) => {
      const rows = inside(y, { first: builder.index(0), length: y.output }, down);
      builder.loop(0, x.taps, 1, (across) => {
        const columns = inside(x, { first: builder.index(0), length: x.output }, across);
        const line = item.mul(y.taps).add(down).mul(x.taps).add(across).mul(pitch);
        builder.branch(rows.length.lt(y.output).or(columns.length.lt(x.output)), () =>
          builder.loop(line, line.add(pitch), lanes, (index) => builder.store(matrix, index, zero)),
        );
        const start = spec.first.add(item).mul(y.input).add(rows.source).mul(x.input).add(columns.source);
        const source: Matrix = {
          memory: spec.image,
          dtype,
          start,
          rowStride: y.stride.mul(x.input),
          columnStride: x.stride,
        };
        const target = plainPanels(matrix, line.add(rows.first.mul(x.output)).add(columns.first), x.output, lanes);
        copyExactly(source, target, rows.length, columns.length);
      });
    });
  });
}

export function isPointwise({ window, imageShape, outputShape }: ConvStep): boolean {
  const visitsAll = (axis: number): boolean =>
    window.stride[axis] === 1 && window.padding[axis] === 0 && imageShape[2 + axis] === outputShape[2 + axis];
  return sizeOf(window.size) === 1 && visitsAll(0) && visitsAll(1);
}

function linePitch(step: ConvStep): number {
  const pixels = sizeOf(step.outputShape.slice(2));
  return isPointwise(step) ? pixels : pitchFor(pixels);
}

function imageLength(step: ConvStep): number {
  return step.imageShape[1] * sizeOf(step.window.size) * linePitch(step);
}

/** The product whose B is the unfolded image, if there is room for that and the epilogue can take rows end to end. */
export function unfoldedProduct(step: ConvStep, target: CpuTarget): Product | undefined {
  const { groups, outputShape } = step;
  const { dtype } = step.inputs[step.image];
  const [images, filters, height, width] = outputShape;
  const joinsRows = (strides: readonly number[]): boolean =>
    height === 1 || width === 1 || strides[2] === width * strides[3];
  if (!step.epilogue.every((term) => !('strides' in term) || joinsRows(term.strides))) return undefined;
  const fits = isStoredAsSummed(dtype) && imageLength(step) * arithmeticOf(dtype, target).bytes <= WAVE_BYTES;
  if (!isPointwise(step) && !fits) return undefined;
  const [m, n, k] = [filters / groups, height * width, (step.imageShape[1] / groups) * sizeOf(step.window.size)];
  const output = restride(destinationOf(step, outputShape, step.epilogue), ([image, filter, down, across]) => [
    image,
    filter * m,
    filter,
    width === 1 ? down : across,
  ]);
  const pitch = linePitch(step);
  const a = operandOf(step, { input: step.filter, strides: [0, groups > 1 ? m * k : 0, k, 1], offset: 0 });
  const b = { input: step.image, reused: false, strides: [imageLength(step), k * pitch, pitch, 1], offset: 0 };
  return { dtype, batch: [images, groups], m, n, k, a, b, output };
}

/** Of one channel of one image. */
export function unfoldCycles(step: ConvStep, target: CpuTarget): number {
  const { lanes } = arithmeticOf(step.inputs[step.image].dtype, target);
  const [height, width] = step.outputShape.slice(2);
  return sizeOf(step.window.size) * (TAP_CYCLES + height * (ROW_CYCLES + ceilDivide(width, lanes) * COPY_CYCLES));
}

function fromImage(output: Destination, image: number): Destination {
  const epilogue = output.epilogue.map((term) =>
    'strides' in term ? { ...term, offset: term.offset + image * term.strides[0] } : term,
  );
  return { ...output, offset: output.offset + image * output.strides[0], epilogue };
}

/** `multiply` writes the launches for some images of `product`. */
export function unfoldedLaunches(
  step: ConvStep,
  product: Product,
  multiply: (part: Product) => Launch[],
  workspace: Workspace,
  target: CpuTarget,
): Launch[] {
  const { dtype } = product;
  const { type, bytes, lanes } = arithmeticOf(dtype, target);
  const [images, channels] = step.imageShape;
  const wave = evenPart(images, WAVE_BYTES / (imageLength(step) * bytes));
  const matrix = workspace.scratch(type, wave * imageLength(step));
  const cycles = unfoldCycles(step, target);
  const launches: Launch[] = [];
  for (let first = 0; first < images; first += wave) {
    const count = Math.min(wave, images - first);
    const threads = threadsFor(count * channels * cycles, target);
    const { items, tasks } = shareItems(count * channels, cycles, threads);
    const spec: UnfoldSpec = {
      items,
      first: size(first * channels),
      axes: [0, 1].map((axis) => windowAxis(step, axis)),
      dtype,
      image: inputBuffer(step.image, dtype),
      matrix,
      pitch: size(linePitch(step)),
      lanes,
    };
    const b = { ...product.b, input: matrix.position - 1 };
    const part = { ...product, batch: [count, step.groups], b, output: fromImage(product.output, first) };
    launches.push(launchOf(unfold, spec, { name: 'unfold', dialect: target, groups: [tasks], threads }));
    launches.push(...workspace.borrowing(() => multiply(part)));
  }
  return launches;
}

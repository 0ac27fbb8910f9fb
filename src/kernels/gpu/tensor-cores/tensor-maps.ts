/** Describes a product's operands to Hopper's copy engine. */
import type { Halves } from './operands.ts';
import { type Product, STAGE_HALVES } from './product.ts';
import type { TensorMap } from './target.ts';
import type { PlacedProduct } from './tiles.ts';

/** A transposed operand comes in square blocks. */
export const BLOCK_LINES = STAGE_HALVES;

/** For copies of one stage of this many rows, and of this many columns. */
export function tensorMapsFor(product: PlacedProduct, rows: number, columns: number): TensorMap[] {
  const [a, b] = product.halves;
  return [matrixMap(a, rows), imageMap(product, b, columns) ?? matrixMap(b, columns)];
}

function matrixMap(
  { buffer, offset, batches, lines, length, pitch, batchPitch, isTransposed }: Halves,
  boxLines: number,
): TensorMap {
  return {
    buffer,
    byteOffset: 2 * offset,
    sizes: isTransposed ? [lines, length, batches] : [length, lines, batches],
    byteStrides: [2 * pitch, 2 * batchPitch],
    box: [STAGE_HALVES, isTransposed ? BLOCK_LINES : boxLines, 1],
  };
}

/** Where the first and last windows' corners lie from the image's own corners, as [x, y]. */
function windowsOf({ step, b }: Product): TensorMap['windows'] {
  if (step.kind !== 'conv' || !b.isImage) return undefined;
  const { padding, stride } = step.window;
  const last = (axis: number): number => (step.outputShape[2 + axis] - 1) * stride[axis] - padding[axis];
  const upper = [1, 0].map((axis) => last(axis) - (step.imageShape[2 + axis] - 1));
  return { lower: [-padding[1], -padding[0]], upper, stride: [stride[1], stride[0]] };
}

/** The copy engine keeps a window's corners and taps in a byte each, and its stride in three bits. */
export function fitsCopyEngine(product: Product): boolean {
  const [windows, { step }] = [windowsOf(product), product];
  if (!windows || step.kind !== 'conv') return true;
  const reach = step.window.size.map((taps, axis) => (taps - 1) * step.window.dilation[axis]);
  return (
    [...windows.lower, ...windows.upper, ...reach].every((at) => Math.abs(at) < 128) && Math.max(...windows.stride) <= 8
  );
}

function imageMap(product: Product, { buffer, pitch, batchPitch }: Halves, pixels: number): TensorMap | undefined {
  if (product.step.kind !== 'conv' || !product.b.isImage) return undefined;
  const [images, , height, width] = product.step.imageShape;
  const byteStrides = [2 * pitch, 2 * pitch * width, 2 * batchPitch];
  const sizes = [pitch, width, height, images];
  return { buffer, byteOffset: 0, sizes, byteStrides, box: [STAGE_HALVES, pixels], windows: windowsOf(product) };
}

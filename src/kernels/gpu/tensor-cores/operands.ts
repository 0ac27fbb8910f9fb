/** Where a product's kernel finds its halves: in the input as it is, or in a packed copy. */
import { collapseAxes } from '../../../core/layout.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import { type Method, type Source, STAGE_HALVES, stagesPerSegment } from './product.ts';

/** The copy engine needs rows that start at multiples of 16 bytes. */
const ALIGNMENT_HALVES = 8;
/** One workgroup finds the largest of this many elements of an image, unless that makes more than `MAX_PEAKS` parts. */
const PEAK_ELEMENTS = 8192;
const MAX_PEAKS = 256;

/** An array of [batches, lines, length] halves, or if transposed, of [batches, length, lines]. Counts are in halves. */
export interface Halves {
  /** Position in the program's buffers. */
  readonly buffer: number;
  readonly offset: number;
  readonly batches: number;
  readonly lines: number;
  readonly length: number;
  readonly pitch: number;
  readonly batchPitch: number;
  readonly isTransposed: boolean;
}

/** A packed buffer holds the halves, line by line, and for f32 three tables of words after them. */
interface Packing {
  readonly pitch: number;
  /** The word at which each line's (or image's) inverse scale starts. It is 0 for a line of zeros. */
  readonly unscales: number;
  /** Likewise, how many of its elements were too small to keep their precision. */
  readonly losses: number;
  /** For images: the largest magnitude in each of `peaksPerImage` parts. */
  readonly peaks: number;
  readonly peaksPerImage: number;
  readonly bytes: number;
}

export function packingOf(source: Source, method: Method): Packing {
  const { lines, segments, length, isImage } = source;
  const batches = sizeOf(source.batch);
  const pitch = segments * stagesPerSegment(source, method) * STAGE_HALVES;
  const unscales = (batches * lines * pitch) / 2;
  const scales = method === 'halves' ? 0 : roundUp(isImage ? batches : batches * lines, 4);
  const peaksPerImage = isImage && scales > 0 ? Math.min(MAX_PEAKS, ceilDivide(lines * length, PEAK_ELEMENTS)) : 0;
  const peaks = unscales + 2 * scales;
  return {
    pitch,
    unscales,
    losses: unscales + scales,
    peaks,
    peaksPerImage,
    bytes: 4 * (peaks + batches * peaksPerImage),
  };
}

export function packedHalves(source: Source, method: Method, buffer: number): Halves {
  const { pitch } = packingOf(source, method);
  const { lines } = source;
  return {
    buffer,
    offset: 0,
    batches: sizeOf(source.batch),
    lines,
    length: pitch,
    pitch,
    batchPitch: lines * pitch,
    isTransposed: false,
  };
}

/** The input itself, if the copy engine can read it. */
export function directHalves(source: Source, method: Method): Halves | undefined {
  const { batch, lines, length, offset, strides } = source;
  if (method !== 'halves' || source.isImage || source.segments > 1 || source.lineShape.length > 1) return undefined;
  const [lineStride, , kStride] = strides.slice(-3);
  const walk = collapseAxes(batch, [strides.slice(0, -3)]);
  const isTransposed = kStride !== 1;
  const pitch = isTransposed ? kStride : lineStride;
  const [batches] = walk.shape;
  const batchPitch = batches > 1 ? walk.strideLists[0][0] : pitch;
  const isAligned = [offset, pitch, batchPitch].every((count) => count % ALIGNMENT_HALVES === 0);
  if (!isAligned || pitch <= 0 || batchPitch <= 0 || walk.shape.length > 1 || (isTransposed && lineStride !== 1))
    return undefined;
  return { buffer: 1 + source.input, offset, batches, lines, length, pitch, batchPitch, isTransposed };
}

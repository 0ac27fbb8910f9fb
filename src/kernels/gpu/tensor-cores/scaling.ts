/**
 * Fitting f32 into the range of f16, and knowing when that was not good enough.
 *
 * After scaling, an element is below 2¹⁶ and its halves are within 2⁻²⁵ of it or keep their full relative precision.
 * Elements that only have the first guarantee are lossy, and packing counts them per line. So an output's extra error
 * is at most 2⁻⁹ × the losses of its row and column, which the kernel compares with a lower bound on the sum of the
 * terms' magnitudes: the magnitudes of its own partial sums. NaN, infinity and overflow all fail that test too.
 */
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, buffer, size } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { GpuTarget } from '../../target.ts';
import { alignmentOf, gpuLaunch, type Thread } from '../grid.ts';
import { lanesOf } from '../site.ts';
import { Instructions, type Place, WARP } from './instructions.ts';
import { packingOf } from './operands.ts';
import type { PackJob } from './pack.ts';
import type { Method } from './product.ts';

const EXPONENT_BIAS = 127;
const MANTISSA_BITS = 23;
/** A line's largest element gets this exponent, one below the largest of f16, so that rounding cannot overflow. */
const PEAK_EXPONENT = 14;
/** Keeps the product of two inverse scales a normal number, and every term of an accepted sum finite. */
const SCALE_EXPONENTS = { least: -40, most: 63 } as const;
const ERROR_PER_LOSS = 2 ** -9;
/** The most that losses may add to a split product's error, in units of 2⁻²⁴ × the sum of the terms' magnitudes. */
const MAX_LOSS_ULPS = 64;
const PEAK_WORKGROUP_SIZE = 256;

/** As an integer, which orders NaN above infinity and so keeps it. */
export function magnitudeOf(float: Value): Value {
  return float.bitcast().and(0x7fffffff);
}

export function scaleFor(peak: Value): { scale: Value; unscale: Value } {
  const wanted = peak.like(PEAK_EXPONENT + EXPONENT_BIAS).sub(peak.shiftRight(MANTISSA_BITS));
  const exponent = wanted.max(SCALE_EXPONENTS.least).min(SCALE_EXPONENTS.most);
  const powerOfTwo = (power: Value): Value => power.add(EXPONENT_BIAS).shiftLeft(MANTISSA_BITS).bitcast();
  return { scale: powerOfTwo(exponent), unscale: peak.eq(0).select(0, powerOfTwo(exponent.neg())) };
}

/** Whether the last of the element's halves may be subnormal. */
export function isLossy(element: Value, scaled: Value, method: Method): Value {
  return element.ne(0).and(scaled.abs().lt(method === 'split' ? 2 ** -2 : 2 ** -14));
}

/** The sum of scaled magnitudes that an output needs for each loss. Losses may use a quarter of its error bound. */
export function magnitudePerLoss(method: Method, k: number): number {
  return ERROR_PER_LOSS / (method === 'split' ? Math.min(k / 4, MAX_LOSS_ULPS) * 2 ** -24 : 2 ** -11);
}

/** Raises a word of shared memory to the largest `peak` of `count` threads of a warp, which lie `spacing` apart. */
export function raisePeak({ builder, id }: Thread, place: Place, peak: Value, spacing: number, count: number): void {
  let largest = peak;
  for (let distance = spacing; distance < spacing * count; distance *= 2)
    largest = largest.max(largest.subgroupXor(distance));
  builder.branch(id.div(spacing).rem(count).eq(0), () => new Instructions(builder).atomic('max', place, largest));
}

/** An image is too large for one workgroup to measure. This measures its parts, and clears its count of losses. */
export function peakLaunches({ source, from, to }: PackJob, method: Method, target: GpuTarget): Launch[] {
  const { peaks, peaksPerImage, losses } = packingOf(source, method);
  if (peaksPerImage === 0) return [];
  const elements = source.lines * source.length;
  const lanes = alignmentOf(4, [elements]);
  const spec = {
    image: buffer(from, 'f32'),
    words: buffer(to, 'i32', true),
    lanes,
    elements: size(elements),
    partElements: size(roundUp(ceilDivide(elements, peaksPerImage), lanes)),
    parts: size(peaksPerImage),
    peaks: size(peaks),
    losses: size(losses),
  };
  const measure = (thread: Thread, bound: Bound<typeof spec>): void => {
    const { builder, id, group } = thread;
    const [image, part] = [group.div(bound.parts), group.rem(bound.parts)];
    const [shared, zero] = [builder.shared('i32', 1), builder.constant('i32', 0)];
    builder.branch(id.eq(0), () => builder.store(shared, 0, zero));
    builder.barrier();
    const peak = builder.variable(zero);
    const start = part.mul(bound.partElements);
    const end = start.add(bound.partElements).min(bound.elements);
    builder.loop(start.add(id.mul(bound.lanes)), end, PEAK_WORKGROUP_SIZE * bound.lanes, (position) => {
      const floats = builder.load(bound.image, image.mul(bound.elements).add(position), { lanes: bound.lanes });
      for (const magnitude of lanesOf(magnitudeOf(floats))) peak.set(peak.max(magnitude));
    });
    raisePeak(thread, [shared, builder.index(0)], peak, 1, WARP);
    builder.barrier();
    builder.branch(id.eq(0), () => {
      builder.store(bound.words, bound.peaks.add(group), builder.load(shared, 0));
      builder.branch(part.eq(0), () => builder.store(bound.words, bound.losses.add(image), zero));
    });
  };
  const groups = sizeOf(source.batch) * peaksPerImage;
  return [gpuLaunch(measure, spec, { name: 'image_peaks', target, workgroupSize: PEAK_WORKGROUP_SIZE, groups })];
}

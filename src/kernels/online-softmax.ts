/**
 * A softmax taken a run of keys at a time. Each query keeps the peak of its scores so far, and sums weighted by
 * e^(score − peak). When a later run raises the peak, the sums fade by e^(old peak − new peak).
 */
import { exp } from '../ir/maths/exponential.ts';
import type { Value } from '../ir/value.ts';
import { ValueSlot } from './launch.ts';

/**
 * The lowest finite f32. Against −∞, a masked score would give NaN, not 0. A row that is all masked ends as 0 / 0.
 * A peak may drop NaN, since that score's own weight is NaN.
 */
export const FIRST_PEAK: number = -(2 - 2 ** -23) * 2 ** 127;

/** The weight of a peak score: a power of two that keeps the total within 1, so that no sum of finite values overflows. */
export function peakWeight(keys: number): ValueSlot {
  return new ValueSlot('f32', 2 ** -Math.ceil(Math.log2(keys)), false);
}

export function weightOf(score: Value, peak: Value, ofPeak: Value): Value {
  return exp(score.sub(peak)).mul(ofPeak);
}

export function fadeOf(oldPeak: Value, peak: Value): Value {
  return exp(oldPeak.sub(peak));
}

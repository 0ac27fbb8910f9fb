/** How well a step runs on a device, against what the device can do. */
import { type Candidate, candidateName } from '../kernels/program.ts';
import type { Binding } from './binding.ts';
import { bandwidthAt, peakFlops } from './profile.ts';

export interface StepPerformance {
  readonly family: string;
  readonly schedule: Candidate['schedule'];
  /** `default` until a race has begun for shapes like this one, and `tuned` once it has tried every candidate. */
  readonly tuning: 'default' | 'tuning' | 'tuned';
  readonly candidatesTried: number;
  /** The winner's speed over the default's, as raced. */
  readonly speedUp: number;
  readonly recentMs: readonly number[];
  readonly predictedMs: number;
  /** Rates are `null` until the step has been timed, and shares until the device's peaks have been measured. */
  readonly gflopsPerSecond: number | null;
  readonly gigabytesPerSecond: number | null;
  readonly shareOfComputePeak: number | null;
  readonly shareOfMemoryPeak: number | null;
  /** An estimate from the kernel's registers and shared memory; GPUs only. */
  readonly occupancy: number | null;
}

export function performanceOf({
  candidate,
  job,
  station,
  standings,
  timings,
  typicalMs: ms,
  expectedMs,
}: Binding): StepPerformance | null {
  if (!candidate) return null;
  const { flops, bytes, dtype } = job.workload;
  const { profile } = station;
  const rate = (amount: number, unit: number): number | null => (ms === undefined ? null : (1000 * amount) / ms / unit);
  const share = (amount: number, peak: number): number | null =>
    profile.source === 'estimate' ? null : rate(amount, peak);
  return {
    family: candidate.family,
    schedule: candidate.schedule,
    tuning: standings.isComplete ? 'tuned' : standings.tried > 0 ? 'tuning' : 'default',
    candidatesTried: standings.tried,
    speedUp: candidateName(candidate) === standings.winner ? standings.speedUp : 1,
    recentMs: [...timings.values],
    predictedMs: expectedMs,
    gflopsPerSecond: rate(flops, 1e9),
    gigabytesPerSecond: rate(bytes, 1e9),
    shareOfComputePeak: share(flops, peakFlops(profile, dtype)),
    shareOfMemoryPeak: share(bytes, bandwidthAt(profile, bytes)),
    occupancy: candidate.occupancy ?? null,
  };
}

import { AbortError, ArgumentError, DeviceUnavailableError, OutOfMemoryError } from '../core/errors.ts';
import { powerOf, wattsAt } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import { SUITE, type SuiteName, suiteNames } from '../graph/suite.ts';
import type { Engine } from '../runtime/engine.ts';
import { isPresent, valueIn } from '../sensors/reading.ts';
import { bandwidthAt, peakFlops } from '../tune/profile.ts';
import { Exercise } from './exercise.ts';
import { WINDOW_MS } from './meter.ts';
import { profileAll } from './profiling.ts';
import type { Sampler } from './sampler.ts';

export interface BenchmarkCase {
  readonly operation: SuiteName;
  readonly size: number;
  /** What `size` counts. */
  readonly unit: string;
  readonly device: string;
}

export interface BenchmarkOptions {
  /** By default, the whole suite. */
  readonly operation?: SuiteName;
  /** By default, each operation's small, medium and large size. */
  readonly sizes?: readonly number[];
  /** For each case; the default is 100. From 2,000 on, its energy is read from the chip's own counter. */
  readonly durationMs?: number;
  readonly signal?: AbortSignal;
  readonly onProgress?: (next: BenchmarkCase & { readonly done: number; readonly total: number }) => void;
}

export interface BenchmarkResult extends BenchmarkCase {
  readonly kernel: string;
  /** A call on operands that are already on the device, and its kernel alone, which the rates are of. */
  readonly callMs: number;
  readonly kernelMs: number;
  readonly gflopsPerSecond: number;
  readonly gigabytesPerSecond: number;
  /** Operations per byte. */
  readonly intensity: number;
  /** Of the measured peak that binds it. */
  readonly shareOfPeak: number;
  readonly bound: 'compute' | 'memory';
  /** Of one call: from the `counter` during this case, from the chip's `profile` under load, or an `estimate`. */
  readonly joules: number;
  readonly energyBasis: 'counter' | 'profile' | 'estimate';
}

const DEFAULT_DURATION_MS = 100;

async function measure(
  engine: Engine,
  sampler: Sampler,
  seat: Seat,
  work: BenchmarkCase,
  { durationMs = DEFAULT_DURATION_MS, signal }: BenchmarkOptions,
): Promise<BenchmarkResult> {
  const chip = sampler.machine.chipOf(seat);
  const isMetered = durationMs >= WINDOW_MS.busy && chip !== undefined && isPresent(chip.reading.watts);
  const timing = await Exercise.with(engine, seat, SUITE[work.operation], work.size, async (exercise) =>
    isMetered
      ? exercise.meterFor(durationMs, sampler, signal)
      : { ...(await exercise.runFor(durationMs, signal)), watts: undefined },
  );
  const { callMs, kernelMs, effort, last } = timing;
  const { flops, bytes, intensity, dtype } = last.workload;
  const [flopsPerSecond, bytesPerSecond] = [flops, bytes].map((amount) => (1000 * amount) / kernelMs);
  const computeShare = flopsPerSecond / peakFlops(seat.profile, dtype);
  const memoryShare = bytesPerSecond / bandwidthAt(seat.profile, bytes);
  const power = powerOf(seat.device.info, seat.profile, engine.dispatcher.conditions);
  const counted = valueIn(timing.watts);
  const watts = counted ?? wattsAt(power, effort * Math.min(1, kernelMs / callMs));
  return {
    ...work,
    kernel: last.kernel,
    callMs,
    kernelMs,
    gflopsPerSecond: flopsPerSecond / 1e9,
    gigabytesPerSecond: bytesPerSecond / 1e9,
    intensity,
    shareOfPeak: Math.max(computeShare, memoryShare),
    bound: computeShare > memoryShare ? 'compute' : 'memory',
    joules: (watts * callMs) / 1000,
    energyBasis: counted !== undefined ? 'counter' : power.isMeasured ? 'profile' : 'estimate',
  };
}

function check({ sizes, durationMs = DEFAULT_DURATION_MS, operation }: BenchmarkOptions): void {
  if (!(Number.isFinite(durationMs) && durationMs > 0))
    throw new ArgumentError(`benchmark: durationMs must be above 0, not ${String(durationMs)}`);
  if (sizes === undefined) return;
  if (!(Array.isArray(sizes) && sizes.length > 0 && sizes.every((size) => Number.isInteger(size) && size > 0)))
    throw new ArgumentError(`benchmark: sizes must be a list of whole numbers above 0, not ${JSON.stringify(sizes)}`);
  if (operation === undefined)
    throw new ArgumentError('benchmark: sizes needs an operation, since each has its own unit');
}

export async function benchmark(
  engine: Engine,
  sampler: Sampler,
  options: BenchmarkOptions,
): Promise<BenchmarkResult[]> {
  const names = suiteNames('benchmark', options.operation);
  check(options);
  const seats = await profileAll(engine, sampler, {});
  const cases = names.flatMap((operation) =>
    (options.sizes ?? SUITE[operation].sizes).flatMap((size) =>
      seats.map((seat) => ({ seat, work: { operation, size, unit: SUITE[operation].unit, device: seat.id } })),
    ),
  );
  const results: BenchmarkResult[] = [];
  let refusal: Error | undefined;
  for (const [done, { seat, work }] of cases.entries()) {
    options.onProgress?.({ ...work, done, total: cases.length });
    try {
      if (!options.signal?.aborted) results.push(await measure(engine, sampler, seat, work, options));
    } catch (error) {
      // A device with no kernel or no room for a case sits it out.
      if (!(error instanceof OutOfMemoryError || error instanceof DeviceUnavailableError)) throw error;
      refusal = error;
    }
    if (options.signal?.aborted) throw new AbortError('benchmark: aborted', { cause: options.signal.reason });
  }
  if (refusal && results.length === 0) throw refusal;
  return results;
}

import { AbortError, ArgumentError, DeviceUnavailableError, OutOfMemoryError } from '../core/errors.ts';
import { powerOf, wattsAt } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import { SUITE, type SuiteName, suiteNames } from '../graph/suite.ts';
import type { Engine } from '../runtime/engine.ts';
import { isPresent, type Reading, valueIn } from '../sensors/reading.ts';
import { bandwidthAt, peakFlops } from '../tune/profile.ts';
import { Exercise, type Timing } from './exercise.ts';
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
  /** Medians: of a call on operands that are already on the device, and of its kernel alone, which the rates are of. */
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
/** A product that beats the profile by more shows that the profile was measured while the machine was busy. */
const STALE_PEAK_RATIO = 1.15;
/** Shorter timings are too coarse to set a peak by. */
const LEAST_PEAK_MS = 0.5;

interface Measurement extends Timing {
  readonly seat: Seat;
  readonly work: BenchmarkCase;
  readonly watts: Reading | undefined;
}

async function measure(
  engine: Engine,
  sampler: Sampler,
  seat: Seat,
  work: BenchmarkCase,
  { durationMs = DEFAULT_DURATION_MS, signal }: BenchmarkOptions,
): Promise<Measurement> {
  const chip = sampler.machine.chipOf(seat);
  const isMetered = durationMs >= WINDOW_MS.busy && chip !== undefined && isPresent(chip.reading.watts);
  const timing = await Exercise.with(engine, seat, SUITE[work.operation], work.size, async (exercise) =>
    isMetered
      ? exercise.meterFor(durationMs, sampler, signal)
      : { ...(await exercise.runFor(durationMs, signal)), watts: undefined },
  );
  return { ...timing, seat, work };
}

function raisePeak(engine: Engine, { seat: { knowledge }, work, last, kernelMs }: Measurement): void {
  const [{ profile }, f32] = [knowledge, (1000 * last.workload.flops) / kernelMs];
  const isTimed = last.measuredMs !== null && kernelMs >= LEAST_PEAK_MS;
  if (work.operation !== 'matmul' || !isTimed || !profile || f32 < STALE_PEAK_RATIO * profile.flopsPerSecond.f32)
    return;
  knowledge.profile = { ...profile, flopsPerSecond: { ...profile.flopsPerSecond, f32 }, measuredAt: Date.now() };
  engine.fleet.epoch++;
}

function resultOf(engine: Engine, { seat, work, watts, ...timing }: Measurement): BenchmarkResult {
  const { meanMs, callMs, kernelMs, effort, last } = timing;
  const { flops, bytes, intensity, dtype } = last.workload;
  const [flopsPerSecond, bytesPerSecond] = [flops, bytes].map((amount) => (1000 * amount) / kernelMs);
  const computeShare = flopsPerSecond / peakFlops(seat.profile, dtype);
  // A small copy's rate is held down by the launch, and is no peak.
  const larger = seat.profile.bandwidth.filter((point) => point.bytes >= bytes).map((point) => point.bytesPerSecond);
  const memoryShare = bytesPerSecond / Math.max(bandwidthAt(seat.profile, bytes), ...larger);
  const power = powerOf(seat.device.info, seat.profile, engine.dispatcher.conditions);
  const counted = valueIn(watts);
  const modelledWatts = wattsAt(power, effort * Math.min(1, kernelMs / callMs));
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
    joules: (counted === undefined ? modelledWatts * callMs : counted * meanMs) / 1000,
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
  const measurements: Measurement[] = [];
  let refusal: Error | undefined;
  for (const [done, { seat, work }] of cases.entries()) {
    options.onProgress?.({ ...work, done, total: cases.length });
    try {
      if (!options.signal?.aborted) measurements.push(await measure(engine, sampler, seat, work, options));
    } catch (error) {
      // A device with no kernel or no room for a case sits it out.
      if (!(error instanceof OutOfMemoryError || error instanceof DeviceUnavailableError)) throw error;
      refusal = error;
    }
    if (options.signal?.aborted) throw new AbortError('benchmark: aborted', { cause: options.signal.reason });
  }
  if (refusal && measurements.length === 0) throw refusal;
  for (const measurement of measurements) raisePeak(engine, measurement);
  return measurements.map((measurement) => resultOf(engine, measurement));
}

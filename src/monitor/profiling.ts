/** Brings every device's profile up to date: its peaks, and where it has sensors, its heat and power under load. */
import { RidgepointError } from '../core/errors.ts';
import type { Seat } from '../dispatch/seat.ts';
import { SUITE } from '../graph/suite.ts';
import type { Engine } from '../runtime/engine.ts';
import { isPresent, valueIn } from '../sensors/reading.ts';
import type { ChipReading } from '../sensors/sensors.ts';
import { STALE_MS } from '../tune/tuner.ts';
import { Exercise } from './exercise.ts';
import { FULL_SHARE, fullLoadWatts, WINDOW_MS } from './meter.ts';
import { type Sampler, sleep } from './sampler.ts';

export interface ProfilingOptions {
  /** Measures again, however recent the cached profile is. */
  readonly refresh?: boolean;
  /** Called before each device is measured. */
  readonly onProgress?: (device: string) => void;
}

/** The load is a product of about this long: longer keeps a GPU busier, shorter needs less memory. */
const LOAD_PRODUCT_MS = 5;
const LOAD_SIZES = [4096, 2048, 1024, 512];
/** Power readings are averages over the last second. */
const SETTLING_MS = 1000;

function isCurrent({ knowledge: { profile } }: Seat): boolean {
  return profile?.source === 'full' && Date.now() - (profile.measuredAt ?? 0) < STALE_MS;
}

async function measureLoad(engine: Engine, sampler: Sampler, seat: Seat, idle: ChipReading): Promise<void> {
  const affordableFlops = (seat.profile.flopsPerSecond.f32 * LOAD_PRODUCT_MS) / 1000;
  const size = LOAD_SIZES.find((side) => 2 * side ** 3 <= affordableFlops) ?? 256;
  const { watts, reading, meanMs, kernelMs, last } = await Exercise.with(engine, seat, SUITE.matmul, size, (exercise) =>
    exercise.meterFor(WINDOW_MS.busy, sampler),
  );
  const [idleWatts, meanWatts] = [valueIn(idle.watts), valueIn(watts)];
  const share = kernelMs / meanMs;
  const figures = {
    idleWatts,
    busyWatts: meanWatts && (share >= FULL_SHARE ? meanWatts : fullLoadWatts(meanWatts, share, idleWatts)),
    idleC: valueIn(idle.temperatureC),
    busyC: valueIn(reading.temperatureC),
    busyClockMHz: valueIn(reading.clockMHz),
    flopsPerJoule: meanWatts && (1000 * last.workload.flops) / (meanMs * meanWatts),
  };
  const load = Object.fromEntries(Object.entries(figures).filter(([, figure]) => figure !== undefined && figure > 0));
  const { knowledge } = seat;
  if (knowledge.profile) knowledge.profile = { ...knowledge.profile, load, measuredAt: Date.now() };
}

export async function profileAll(engine: Engine, sampler: Sampler, options: ProfilingOptions): Promise<Seat[]> {
  const seats = await engine.openAll();
  await profileSeats(engine, sampler, seats, options);
  return seats.filter((seat) => engine.fleet.seats.includes(seat));
}

export async function profileSeats(
  engine: Engine,
  sampler: Sampler,
  seats: readonly Seat[],
  options: ProfilingOptions,
): Promise<void> {
  const machine = await sampler.read();
  const hasSensors = (seat: Seat): boolean => {
    const reading = machine.chipOf(seat)?.reading;
    return reading !== undefined && (isPresent(reading.watts) || isPresent(reading.temperatureC));
  };
  const stale = seats.filter((seat) => options.refresh || !isCurrent(seat));
  const unloaded = seats.filter((seat) => hasSensors(seat) && (stale.includes(seat) || !seat.knowledge.profile?.load));
  if (unloaded.length > 0) await sleep(SETTLING_MS).then(() => sampler.read());
  const atRest = new Map(unloaded.map((seat) => [seat, machine.chipOf(seat)?.reading]));

  for (const seat of new Set([...stale, ...unloaded])) {
    options.onProgress?.(seat.id);
    const idle = atRest.get(seat);
    try {
      if (stale.includes(seat)) await engine.tuner.profile(seat, 'full');
      if (idle) await measureLoad(engine, sampler, seat, idle);
    } catch (error) {
      // A device that fails or has no room keeps the figures that it has, and its profile says what they are.
      if (!(error instanceof RidgepointError)) throw error;
    }
  }
  if (unloaded.length === 0) return;
  engine.fleet.epoch++;
  await engine.tuner.save();
}

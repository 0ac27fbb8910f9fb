/** Measures a device's profile with the same kernels that serve users. */
import type { DType } from '../core/dtype.ts';
import { OutOfMemoryError } from '../core/errors.ts';
import { type Awaitable, pace } from '../core/pacing.ts';
import type { Link } from '../devices/device.ts';
import { unary } from '../graph/build/elementwise.ts';
import { matmul } from '../graph/build/matmul.ts';
import type { Node } from '../graph/node.ts';
import { placeholder, planOf } from '../graph/placeholder.ts';
import type { Memory } from '../memory/memory.ts';
import type { Profile } from './profile.ts';
import { quantile } from './samples.ts';
import type { Trial, Workbench } from './workbench.ts';

const MIB = 2 ** 20;

/** A product's size doubles until it takes `productMs`, and a copy's working set grows up to `copyBytes`. */
const DEPTHS = {
  quick: {
    dtypes: ['f32'],
    productMs: 0.6,
    largestProduct: 2048,
    copyBytes: { host: 32 * MIB, other: 512 * MIB },
    rounds: 1,
  },
  full: {
    dtypes: ['f32', 'f64', 'f16', 'bf16'],
    productMs: 5,
    largestProduct: 4096,
    copyBytes: { host: 256 * MIB, other: 1024 * MIB },
    rounds: 3,
  },
} as const;

export type Depth = keyof typeof DEPTHS;

const FAST_BYTES_PER_SECOND = 300e9;
const LINK_BYTES = 8 * MIB;
const QUEUED_LAUNCHES = 50;

/** `undefined` when the device has no kernel or no room for it. */
async function trialOf(bench: Workbench, root: Node, needsValues: boolean): Promise<Trial | undefined> {
  const [{ step }] = planOf(root).steps;
  const [candidate] = bench.station.device.candidates(step);
  if (!candidate) return undefined;
  try {
    if (needsValues) return await bench.prepare(await bench.setUp(step, []), candidate);
    const [output, input] = [await bench.allocate(root.byteLength), await bench.allocate(root.byteLength)];
    return await bench.prepare({ step, scalars: [], output: output.buffer, inputs: [input.buffer] }, candidate);
  } catch (error) {
    if (error instanceof OutOfMemoryError) return undefined;
    throw error;
  }
}

function copyOf(bytes: number): Node {
  return unary('neg', placeholder([bytes / 8], 'i32'));
}

async function bestTime(bench: Workbench, trial: Trial | undefined, rounds: number): Promise<number | undefined> {
  let best = Infinity;
  for (let round = 0; trial && round < rounds; round++) best = Math.min(best, await bench.time(trial));
  bench.release();
  return trial && best;
}

/** Times as the caller sees them. */
function wallTimes(bench: Workbench, repeats: number, work: () => Awaitable<void>): Promise<number[]> {
  return bench.undisturbed(async () => {
    const times: number[] = [];
    while (times.length < repeats) {
      await pace();
      const start = performance.now();
      const done = work();
      if (done) await done;
      times.push(Math.max(performance.now() - start, 1e-5));
    }
    return times;
  });
}

async function wallTime(bench: Workbench, repeats: number, work: () => Awaitable<void>): Promise<number> {
  return quantile(await wallTimes(bench, repeats, work), 0.5) as number;
}

async function peakFlops(bench: Workbench, dtype: DType, depth: Depth, firstSize: number): Promise<number | undefined> {
  const { productMs, largestProduct, rounds } = DEPTHS[depth];
  let peak: number | undefined;
  for (let size = firstSize; size <= largestProduct; size *= 2) {
    const product = matmul(placeholder([size, size], dtype), placeholder([size, size], dtype));
    const ms = await bestTime(bench, await trialOf(bench, product, true), rounds);
    if (ms === undefined) break;
    peak = Math.max(peak ?? 0, (2000 * size ** 3) / ms);
    if (ms > productMs) break;
  }
  return peak;
}

async function bandwidths(bench: Workbench, depth: Depth): Promise<Profile['bandwidth']> {
  const { info } = bench.station.device;
  const { copyBytes, rounds } = DEPTHS[depth];
  const points: Profile['bandwidth'][number][] = [];
  for (
    let bytes = copyBytes[info.chip === 'host' ? 'host' : 'other'];
    bytes >= 16_384;
    bytes /= depth === 'full' ? 4 : 8
  ) {
    const trial = await trialOf(bench, copyOf(bytes), false);
    // Pages that were never written all read from one page of zeros, which would measure the cache.
    if (trial)
      await bench.launch({ ...trial, buffers: trial.buffers.with(0, trial.buffers[1]).with(1, trial.buffers[0]) });
    const ms = await bestTime(bench, trial, rounds + 1);
    if (ms !== undefined) points.unshift({ bytes, bytesPerSecond: (1000 * bytes) / ms });
  }
  return points;
}

async function links(bench: Workbench, memory: Memory): Promise<{ upload: Link; download: Link }> {
  const { device } = bench.station;
  const { buffer } = await bench.allocate(LINK_BYTES);
  const [small, large] = [memory.allocateHost(64), memory.allocateHost(LINK_BYTES)];
  const measure = async (direction: 'read' | 'write'): Promise<Link> => {
    const latencyMs = await wallTime(bench, 9, () => device[direction](buffer, small));
    const ms = await wallTime(bench, 4, async () => {
      await device[direction](buffer, large);
      await device.finish();
    });
    return { latencyMs, bytesPerSecond: (1000 * LINK_BYTES) / Math.max(ms - latencyMs, ms / 4) };
  };
  const measured = { upload: await measure('write'), download: await measure('read') };
  bench.release();
  return measured;
}

/** The times from the first of some tiny launches until the device reports them done. */
async function roundTrips(bench: Workbench, launches: number, repeats: number): Promise<number[]> {
  const trial = await trialOf(bench, copyOf(32), true);
  if (!trial) throw new OutOfMemoryError(`${bench.station.id} cannot run a probe`);
  const times = await wallTimes(bench, repeats, async () => {
    for (let launch = 0; launch < launches; launch++) {
      const queued = bench.launch(trial);
      if (queued) await queued;
    }
    await bench.station.device.finish();
  });
  bench.release();
  return times;
}

/** How long a tiny launch takes now, which another process's time slices would lengthen. */
export async function measureDelay(bench: Workbench): Promise<number> {
  return quantile(await roundTrips(bench, 1, 3), 0.5) as number;
}

export async function measureProfile(bench: Workbench, memory: Memory, depth: Depth): Promise<Profile> {
  const own = bench.station.device.figures?.();
  if (own) return { ...own, source: 'quick', measuredAt: Date.now(), openMs: bench.station.openMs };
  const roundTripMs = quantile(await roundTrips(bench, 1, 9), 0.5) as number;
  const queueMs = quantile(await roundTrips(bench, QUEUED_LAUNCHES, 4), 0.5) as number;
  const launchMs = Math.max(queueMs - roundTripMs, queueMs / 10) / QUEUED_LAUNCHES;
  const bandwidth = await bandwidths(bench, depth);
  // Each size may cost a GPU a compile, so one with fast memory starts large.
  const isFast = bandwidth.some(({ bytesPerSecond }) => bytesPerSecond > FAST_BYTES_PER_SECOND);
  const firstSize = bench.station.device.info.chip === 'host' ? 128 : isFast ? 2048 : 512;
  const rates: Partial<Record<DType, number>> = {};
  for (const dtype of DEPTHS[depth].dtypes) {
    const rate = await peakFlops(bench, dtype, depth, firstSize);
    if (rate !== undefined) rates[dtype] = rate;
  }
  if (rates.f32 === undefined || bandwidth.length === 0)
    throw new OutOfMemoryError(`${bench.station.id} has no room to be measured in`);
  return {
    source: depth,
    basis: 'measured with square products and copies',
    measuredAt: Date.now(),
    flopsPerSecond: { ...rates, f32: rates.f32 },
    bandwidth,
    launchMs,
    finishMs: Math.max(roundTripMs - launchMs, 0),
    ...(await links(bench, memory)),
    openMs: bench.station.openMs,
  };
}

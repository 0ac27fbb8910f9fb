/** A device's peaks and costs, and the roofline that they give. */
import type { DType } from '../core/dtype.ts';
import type { DeviceInfo, DeviceKind, Figures, Link } from '../devices/device.ts';
import type { Workload } from './workload.ts';

export const LOAD_FIGURES = ['idleWatts', 'busyWatts', 'idleC', 'busyC', 'busyClockMHz', 'flopsPerJoule'] as const;

export interface Profile extends Figures {
  /** `quick` probes take tens of milliseconds and cover f32; `full` ones cover every float dtype and larger sizes. */
  readonly source: 'estimate' | 'quick' | 'full' | 'override';
  /** Milliseconds since 1970; `null` for an estimate. */
  readonly measuredAt: number | null;
  readonly openMs: number;
  /** At rest and under a sustained product, as far as sensors tell. */
  readonly load?: Readonly<Partial<Record<(typeof LOAD_FIGURES)[number], number>>>;
}

function estimate(
  basis: string,
  flops: number,
  bandwidth: number,
  launchMs: number,
  link: Link,
  openMs: number,
): Profile {
  return {
    source: 'estimate',
    basis,
    measuredAt: null,
    flopsPerSecond: { f32: flops },
    bandwidth: [{ bytes: 1, bytesPerSecond: bandwidth }],
    launchMs,
    finishMs: link.latencyMs,
    upload: link,
    download: link,
    openMs,
  };
}

const ASSUMED_CLOCK_MHZ = 2500;

/** Stands in until the device has been measured, and decides whether opening it could be worth the time. */
export function estimatedProfile(kind: DeviceKind, info?: DeviceInfo): Profile {
  if (kind === 'cpu' || kind === 'wasm' || info?.software) {
    const { computeUnits, vectorBytes, clockMHz } = info?.hardware ?? {};
    const cores = computeUnits ?? 1;
    const lanes = (vectorBytes ?? 16) / 4;
    // Two pipes of one multiply and one add each; without FMA, half that.
    const flops = cores * lanes * (kind === 'cpu' ? 4 : 2) * (clockMHz ?? ASSUMED_CLOCK_MHZ) * 1e6;
    const basis = `estimated from ${cores} cores of ${lanes} lanes`;
    return estimate(basis, flops, 15e9 * Math.sqrt(cores), 2e-4, { latencyMs: 1e-4, bytesPerSecond: 10e9 }, 5);
  }
  if (kind === 'cuda') {
    return estimate(
      'estimated from a mid-range NVIDIA card',
      15e12,
      500e9,
      0.005,
      { latencyMs: 0.015, bytesPerSecond: 10e9 },
      500,
    );
  }
  if (kind === 'remote') {
    return estimate(
      'estimated from a server on a gigabit network',
      500e9,
      50e9,
      0.1,
      { latencyMs: 0.5, bytesPerSecond: 0.1e9 },
      200,
    );
  }
  return estimate(
    'estimated from an integrated accelerator',
    1.5e12,
    100e9,
    0.03,
    { latencyMs: 0.3, bytesPerSecond: 4e9 },
    700,
  );
}

export function transferMs({ latencyMs, bytesPerSecond }: Link, bytes: number): number {
  return latencyMs + (1000 * bytes) / bytesPerSecond;
}

/** Interpolates between the measured working sets, on logarithmic scales. */
export function bandwidthAt({ bandwidth }: Profile, bytes: number): number {
  const above = bandwidth.findIndex((point) => point.bytes >= bytes);
  if (above <= 0) return (bandwidth.at(above) as Profile['bandwidth'][number]).bytesPerSecond;
  const [low, high] = [bandwidth[above - 1], bandwidth[above]];
  const share = Math.log(bytes / low.bytes) / Math.log(high.bytes / low.bytes);
  return low.bytesPerSecond * (high.bytesPerSecond / low.bytesPerSecond) ** share;
}

export function peakFlops({ flopsPerSecond }: Profile, dtype: DType): number {
  return flopsPerSecond[dtype] ?? flopsPerSecond.f32 / (dtype === 'f64' ? 2 : 1);
}

/** The larger of the compute and memory times, with the corner rounded as it is on real hardware. */
export function rooflineMs(
  profile: Profile,
  { flops, bytes, dtype }: Pick<Workload, 'flops' | 'bytes' | 'dtype'>,
): number {
  return profile.launchMs + 1000 * Math.hypot(flops / peakFlops(profile, dtype), bytes / bandwidthAt(profile, bytes));
}

/** A kernel that reaches this share of a peak, or runs this long, has the whole chip going. Any wakes some of it. */
const EFFORT = { fullAtShare: 0.25, fullAtMs: 0.2, least: 0.05 };

/** The share of a chip's draw above idle that a step causes while it runs, for `ms`. */
export function effortOf(profile: Profile, { flops, bytes, dtype }: Workload, ms: number): number {
  const bestRate = Math.max(...profile.bandwidth.map(({ bytesPerSecond }) => bytesPerSecond));
  const share = (1000 * Math.max(flops / peakFlops(profile, dtype), bytes / bestRate)) / ms;
  return Math.min(1, EFFORT.least + Math.max(share / EFFORT.fullAtShare || 0, ms / EFFORT.fullAtMs));
}

/** Measures the way to one worker from the traffic on it, and grades it. */
import type { Link, NetworkReading } from '../device.ts';

/** More is steadier, and slower to follow a change. */
const SAMPLES_KEPT = 9;
/** The weight of each request in the share lost. */
const LOSS_WEIGHT = 1 / 128;

/** The first grade whose every bound holds. */
const GRADES = [
  { quality: 'excellent', latencyMs: 2, bytesPerSecond: 100e6, lostShare: 0.001 },
  { quality: 'good', latencyMs: 20, bytesPerSecond: 10e6, lostShare: 0.01 },
  { quality: 'fair', latencyMs: 100, bytesPerSecond: 1e6, lostShare: 0.05 },
] as const;

export type Direction = 'upload' | 'download';

function keep(samples: number[], sample: number): void {
  if (samples.push(sample) > SAMPLES_KEPT) samples.shift();
}

const medianOf = (samples: readonly number[]): number => samples.toSorted((a, b) => a - b)[samples.length >> 1];

/** It has no figures until a round trip, and a transfer in each direction, have been noted. */
export class Gauge {
  readonly #roundTripsMs: number[] = [];
  readonly #rates: Record<Direction, number[]> = { upload: [], download: [] };
  #lostShare = 0;

  get latencyMs(): number {
    return medianOf(this.#roundTripsMs);
  }

  noteRoundTrip(ms: number): void {
    keep(this.#roundTripsMs, ms);
  }

  noteTransfer(direction: Direction, bytes: number, ms: number): void {
    keep(this.#rates[direction], (1000 * bytes) / Math.max(ms - this.latencyMs, ms / 4));
  }

  noteRequest(wasLost: boolean): void {
    this.#lostShare += LOSS_WEIGHT * (+wasLost - this.#lostShare);
  }

  /** A lost request costs the wait until it is missed and sent again. */
  link(direction: Direction, retryMs: number): Link {
    const latencyMs = this.latencyMs + this.#lostShare * retryMs;
    return { latencyMs, bytesPerSecond: medianOf(this.#rates[direction]) };
  }

  reading(isReachable: boolean): Omit<NetworkReading, 'worker'> {
    const { latencyMs } = this;
    const lostShare = this.#lostShare;
    const [upload, download] = [this.#rates.upload, this.#rates.download].map(medianOf);
    const grade = GRADES.find(
      (bounds) =>
        latencyMs <= bounds.latencyMs &&
        Math.min(upload, download) >= bounds.bytesPerSecond &&
        lostShare <= bounds.lostShare,
    );
    const quality = isReachable ? (grade?.quality ?? 'poor') : 'unavailable';
    return { latencyMs, uploadBytesPerSecond: upload, downloadBytesPerSecond: download, lostShare, quality };
  }
}

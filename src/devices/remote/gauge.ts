/** Measures the way to one worker from the traffic on it, and grades it. */
import type { Link, NetworkReading } from '../device.ts';
import { NO_PAYLOAD, WINDOW } from './protocol.ts';

/** More is steadier, and slower to follow a change. */
const SAMPLES_KEPT = 9;
/** The weight of each request in the share lost. */
const LOSS_WEIGHT = 1 / 128;
/** A probe of the link grows until it takes this long, or would overfill the window. */
const PROBE_MS = 10;
const FIRST_PROBE_BYTES = 2 ** 16;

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
    keep(this.#roundTripsMs, Math.max(ms, 0));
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

/** Notes a transfer in each direction. `echo` sends a payload, and asks for some bytes in return. */
export async function probeLink(
  gauge: Gauge,
  chunkBytes: number,
  echo: (bytes: number, payload: Uint8Array) => Promise<unknown>,
): Promise<void> {
  const filler = new Uint8Array(chunkBytes);
  for (const direction of ['upload', 'download'] as const) {
    for (let bytes = Math.min(FIRST_PROBE_BYTES, chunkBytes); ; bytes *= 4) {
      const part = filler.subarray(0, bytes);
      const parts = Math.ceil(bytes / part.length);
      const send = (): Promise<unknown> => (direction === 'upload' ? echo(0, part) : echo(part.length, NO_PAYLOAD));
      const time = async (): Promise<number> => {
        const start = performance.now();
        await Promise.all(Array.from({ length: parts }, send));
        return performance.now() - start;
      };
      const isLast = (ms: number): boolean => ms - gauge.latencyMs > PROBE_MS || 4 * parts > WINDOW;
      let ms = await time();
      // One pause of either process would otherwise pass for the link's speed.
      if (isLast(ms)) ms = Math.min(ms, await time());
      if (!isLast(ms)) continue;
      gauge.noteTransfer(direction, parts * part.length, ms);
      break;
    }
  }
}

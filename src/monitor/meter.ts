/**
 * Learns what a chip draws at rest and at work. Its counter moves in steps of about 100 ms and counts everything on
 * the chip, so energy is set against our own work over windows of seconds:
 *
 *   mean watts = idle + effort share × (busy − idle)
 */
import { Samples } from '../tune/samples.ts';

interface Interval {
  readonly ms: number;
  readonly joules: number;
  /** The share of it in which this runtime kept the chip busy, that weighted by effort, and the share of anyone. */
  readonly busyShare: number;
  readonly effortShare: number;
  readonly utilization: number | undefined;
}

/** Longer windows see past the counter's steps; shorter ones learn sooner. */
export const WINDOW_MS = { idle: 1000, busy: 2000 };
const WINDOWS_KEPT = 9;
const MOST_IDLE_SHARE = 0.05;
/** Below this, dividing by the share would magnify the counter's error too much. */
const LEAST_SHARE = 0.1;
/** From this on, a window needs no idle figure to stand for full load. */
export const FULL_SHARE = 0.85;
/** Use beyond our own by this much is another process's, whose energy is not ours to learn from. */
const FOREIGN_SHARE = 0.3;
const EMPTY_WINDOW = { ms: 0, joules: 0, effortMs: 0 };

type Phase = keyof typeof WINDOW_MS;

function phaseOf({ busyShare, utilization = busyShare }: Interval): Phase | undefined {
  if (Math.max(busyShare, utilization) <= MOST_IDLE_SHARE) return 'idle';
  return busyShare >= LEAST_SHARE && utilization <= busyShare + FOREIGN_SHARE ? 'busy' : undefined;
}

/** The draw of a chip that is never idle, from one that was at work for a share of the time. */
export function fullLoadWatts(meanWatts: number, share: number, idleWatts: number | undefined): number | undefined {
  if (idleWatts === undefined) return share >= FULL_SHARE ? meanWatts : undefined;
  return share >= LEAST_SHARE ? Math.max(0, idleWatts + (meanWatts - idleWatts) / share) : undefined;
}

export class Meter {
  readonly #watts = { idle: new Samples(WINDOWS_KEPT), busy: new Samples(WINDOWS_KEPT) };
  /** The lowest single reading at rest, for work that never leaves an idle window. */
  #restingWatts: number | undefined;
  #phase: Phase | undefined;
  #window = EMPTY_WINDOW;

  get busyWatts(): number | undefined {
    return this.#watts.busy.median();
  }

  idleWatts(profiledWatts: number | undefined): number | undefined {
    return this.#watts.idle.median() ?? profiledWatts ?? this.#restingWatts;
  }

  glance(watts: number | undefined, utilization: number | undefined): void {
    if (watts && utilization === 0) this.#restingWatts = Math.min(watts, this.#restingWatts ?? watts);
  }

  /** Gives the draw while our work ran, where the interval tells it. */
  add(interval: Interval, profiledIdleWatts: number | undefined): number | undefined {
    const phase = phaseOf(interval);
    const idleWatts = this.idleWatts(profiledIdleWatts);
    // The first interval of a phase holds the end of the one before.
    if (phase !== undefined && phase === this.#phase) this.#extendWindow(phase, interval, idleWatts);
    else this.#window = EMPTY_WINDOW;
    this.#phase = phase;
    const { joules, ms, busyShare } = interval;
    return phase === 'busy' ? fullLoadWatts((1000 * joules) / ms, busyShare, idleWatts) : undefined;
  }

  #extendWindow(phase: Phase, interval: Interval, idleWatts: number | undefined): void {
    const ms = this.#window.ms + interval.ms;
    const joules = this.#window.joules + interval.joules;
    const effortMs = this.#window.effortMs + interval.effortShare * interval.ms;
    this.#window = { ms, joules, effortMs };
    if (ms < WINDOW_MS[phase]) return;
    this.#window = EMPTY_WINDOW;
    const mean = (1000 * joules) / ms;
    const watts = phase === 'idle' ? mean : fullLoadWatts(mean, effortMs / ms, idleWatts);
    if (watts !== undefined) this.#watts[phase].add(watts);
  }
}

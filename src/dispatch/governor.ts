/** Tracks the load on each device, ours and other processes', and paces work to the power budget. */
import type { Tuner } from '../tune/tuner.ts';
import type { Decision } from './decision.ts';
import type { Fleet } from './fleet.ts';
import { LEAST_DUTY } from './placement.ts';
import type { Seat } from './seat.ts';

/** Work may run this far ahead of the budget before it pauses. Less holds the average over shorter windows. */
const BURST_MS = 20;
/** How often a device that seems shared is probed, while there is work. */
const PROBE_INTERVAL_MS = 250;
/** A time slice of another process is about a millisecond or more; less than this is our own noise. */
const LEAST_CONTENTION_MS = 0.25;
const OVERRUN_RATIO = 1.4;

export class Governor {
  /** Time spent waiting for the power budget. */
  pacedMs = 0;
  readonly #fleet: Fleet;
  readonly #tuner: Tuner;
  /** When the energy spent so far will have been earned. */
  #earnedAt = 0;
  /** How much longer than predicted the work has to be spread, by what the sensors have shown. */
  #stretch = 1;

  constructor(fleet: Fleet, tuner: Tuner) {
    this.#fleet = fleet;
    this.#tuner = tuner;
  }

  /** Charges the work to the power budget, or gives the pause that has to come first. */
  admit({ outcome }: Decision): Promise<void> | undefined {
    for (const seat of this.#fleet.seats) if (seat.contentionMs > 0) this.#probe(seat);
    if (outcome.pacedMs === 0) return undefined;
    const now = performance.now();
    const aheadMs = this.#earnedAt - now;
    if (aheadMs > BURST_MS) {
      this.pacedMs += aheadMs;
      return new Promise((resolve) => setTimeout(resolve, aheadMs));
    }
    const spreadMs = Math.min(outcome.pacedMs * this.#stretch, outcome.busyMs / LEAST_DUTY);
    this.#earnedAt = Math.max(this.#earnedAt, now - BURST_MS) + spreadMs;
    return undefined;
  }

  /** Closes the loop, since a predicted draw may be a guess. `ratio` is the draw just read, over the budget. */
  noteDraw(ratio: number): void {
    this.#stretch = Math.min(Math.max(1, this.#stretch * ratio), 1 / LEAST_DUTY);
  }

  enqueue({ seats, seatMs }: Decision, sign: 1 | -1): void {
    seats.forEach((seat, index) => {
      seat.queuedMs = Math.max(0, seat.queuedMs + sign * seatMs[index]);
    });
  }

  /** An evaluation that ran alone took `wallMs`. Repeated overruns prompt a probe, which tells whose fault they are. */
  observe({ seats, outcome, bindings }: Decision, wallMs: number): void {
    const isOverrun = wallMs > OVERRUN_RATIO * outcome.ms + LEAST_CONTENTION_MS;
    for (const seat of seats) {
      if (seat.device.info.chip === 'host') continue;
      seat.overruns.add(+isOverrun);
      if (!isOverrun || seat.overruns.values.filter(Boolean).length < 2) continue;
      if (performance.now() - seat.lastProbedAt >= PROBE_INTERVAL_MS)
        for (const binding of bindings) binding.timeNext();
      this.#probe(seat);
    }
  }

  #probe(seat: Seat): void {
    const now = performance.now();
    if (now - seat.lastProbedAt < PROBE_INTERVAL_MS) return;
    seat.lastProbedAt = Infinity;
    void this.#tuner.delayOf(seat).then((delayMs) => {
      seat.lastProbedAt = performance.now();
      const contentionMs = delayMs > LEAST_CONTENTION_MS + seat.profile.finishMs ? delayMs : 0;
      if (contentionMs > 0 || seat.contentionMs > 0) this.#fleet.epoch++;
      seat.contentionMs = contentionMs;
    });
  }
}

/** Measures what a worker says of its speed. Clients that think it slow send it nothing, and so would never learn better. */
import type { AnswerOf } from '../devices/remote/protocol.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { Tuner } from '../tune/tuner.ts';

type Peaks = AnswerOf<'open'>['peaks'];

/** The best of these counts, since a neighbour can only slow a measurement down. */
const MEASUREMENTS_KEPT = 4;
const FIRST_MEASUREMENTS = 2;
/** Workers often start on a busy machine, so the pauses between measurements begin short, and grow. */
const PAUSE_MS = { first: 4000, growth: 4, longest: 3_600_000 };

export class Speedometer {
  readonly #seat: Seat;
  readonly #tuner: Tuner;
  readonly #measured: Peaks[] = [];
  #pauseMs = PAUSE_MS.first;
  #dueAt = 0;

  /** The seat has a profile already. */
  constructor(seat: Seat, tuner: Tuner) {
    this.#seat = seat;
    this.#tuner = tuner;
    this.#keep();
  }

  get peaks(): Peaks {
    return this.#measured.reduce((best, other) => (other.flopsPerSecond.f32 > best.flopsPerSecond.f32 ? other : best));
  }

  async start(): Promise<void> {
    while (this.#measured.length < FIRST_MEASUREMENTS) await this.#measure();
  }

  /** Call when there is no work. */
  refresh(): void {
    if (performance.now() < this.#dueAt) return;
    this.#pauseMs = Math.min(this.#pauseMs * PAUSE_MS.growth, PAUSE_MS.longest);
    void this.#measure();
  }

  async #measure(): Promise<void> {
    this.#dueAt = Infinity;
    // After a failure, the earlier profile stands.
    await this.#tuner.profile(this.#seat, 'quick').catch(() => {});
    this.#keep();
    this.#dueAt = performance.now() + this.#pauseMs;
  }

  #keep(): void {
    const { flopsPerSecond, bandwidth, launchMs } = this.#seat.profile;
    const peaks = { flopsPerSecond, bandwidth: [...bandwidth], launchMs };
    if (this.#measured.push(peaks) > MEASUREMENTS_KEPT) this.#measured.shift();
  }
}

/** Keeps users' work and the runtime's own measurements out of each other's timings. */

/** Under load that never pauses, a measurement waits this long and then holds new work back until it has run. */
const PATIENCE_MS = 1000;

export class Activity {
  /** Evaluations in flight. */
  inFlight = 0;
  /** Set while a measurement runs. Work that would disturb it waits for this. */
  gate: Promise<void> | undefined = undefined;
  lastClockMs = 0;
  readonly #onIdle: (() => void)[] = [];

  readClock(): number {
    this.lastClockMs = performance.now();
    return this.lastClockMs;
  }

  leave(): void {
    if (--this.inFlight === 0) for (const resume of this.#onIdle.splice(0)) resume();
  }

  async idle(): Promise<void> {
    while (this.inFlight > 0) await new Promise<void>((resolve) => this.#onIdle.push(resolve));
  }

  /** Runs `measure` at a moment when no evaluation is in flight. */
  async exclusively<T>(measure: () => Promise<T>): Promise<T> {
    if (this.inFlight > 0) {
      await new Promise<void>((resolve) => {
        this.#onIdle.push(resolve);
        setTimeout(resolve, PATIENCE_MS).unref?.();
      });
    }
    while (this.gate) await this.gate;
    const measured = this.idle().then(measure);
    const reopen = (): void => {
      this.gate = undefined;
    };
    this.gate = measured.then(reopen, reopen);
    return measured;
  }
}

const WINDOW_MS = 2000;

/** A moving average of the share of time spent on one client's commands. */
export class Load {
  #share = 0;
  #notedAt = 0;

  get share(): number {
    return this.#share * Math.exp((this.#notedAt - performance.now()) / WINDOW_MS);
  }

  /** For a command that has just ended. */
  note(ms: number): void {
    this.#share = this.share - Math.expm1(-ms / WINDOW_MS);
    this.#notedAt = performance.now();
  }
}

/** The latest few values of a series. Older ones are forgotten, which is how estimates follow drift. */
export class Samples {
  readonly #capacity: number;
  #values: number[] = [];

  constructor(capacity: number) {
    this.#capacity = capacity;
  }

  /** Oldest first. */
  get values(): readonly number[] {
    return this.#values;
  }

  add(value: number): void {
    if (this.#values.push(value) > this.#capacity) this.#values.shift();
  }

  keepLatest(count: number): void {
    this.#values = this.#values.slice(Math.max(0, this.#values.length - count));
  }

  /** The lower one of an even count, since noise only ever adds time. */
  median(): number | undefined {
    return quantile(this.#values, 0.5);
  }
}

/** The least value that at least `share` of them do not exceed. */
export function quantile(values: readonly number[], share: number): number | undefined {
  return values.toSorted((a, b) => a - b)[Math.max(0, Math.ceil(share * values.length) - 1)];
}

/**
 * A quantile of timings. A browser's coarse clock reads zero for most short launches and a whole tick for the rest, and
 * then only their mean is right. `undefined` if it has seen nothing.
 */
export function typicalTime(times: readonly number[], share: number): number | undefined {
  const isCoarse = times.includes(0);
  return (isCoarse ? times.reduce((sum, ms) => sum + ms) / times.length : quantile(times, share)) || undefined;
}

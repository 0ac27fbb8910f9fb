/** A cache in two generations: whatever goes unused while the newer one fills is dropped, and a hit costs one lookup. */
export class RecentMap<Key, Value> {
  readonly #capacity: number;
  readonly #weigh: (value: Value) => number;
  #recent = new Map<Key, Value>();
  #older = new Map<Key, Value>();
  #weight = 0;

  constructor(capacity: number, weigh: (value: Value) => number = () => 1) {
    this.#capacity = capacity;
    this.#weigh = weigh;
  }

  get(key: Key): Value | undefined {
    const value = this.#recent.get(key);
    if (value !== undefined) return value;
    const old = this.#older.get(key);
    if (old !== undefined) this.set(key, old);
    return old;
  }

  set(key: Key, value: Value): void {
    if (this.#weight >= this.#capacity / 2) [this.#older, this.#recent, this.#weight] = [this.#recent, new Map(), 0];
    this.#weight += this.#weigh(value);
    this.#recent.set(key, value);
  }

  /** Oldest first. */
  entries(): [Key, Value][] {
    return [...[...this.#older].filter(([key]) => !this.#recent.has(key)), ...this.#recent];
  }
}

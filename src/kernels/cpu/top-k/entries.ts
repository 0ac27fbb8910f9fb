/**
 * Elements as entries in a total order: the larger key wins, then the lower rank.
 *
 * The key is the value, reversed when the smallest are wanted. NaN becomes an infinity, and the sign bit of the rank
 * puts it on the right side of a true infinity. The rank's other bits are the position.
 */
import type { AccessOptions } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import type { BufferSlot } from '../../launch.ts';

export interface Entry {
  readonly key: Value;
  readonly rank: Value;
}

export interface EntriesSpec {
  readonly keys: BufferSlot;
  readonly ranks: BufferSlot;
}

interface Entries {
  readonly keys: Memory;
  readonly ranks: Memory;
}

const SIGN = -(2 ** 31);
/** No heap or binary search over `i32` positions takes more steps. */
export const MAX_HALVINGS = 32;

/** The key of anything but NaN, which stays NaN. */
export function oriented(value: Value, largest: boolean): Value {
  if (largest) return value;
  return value.type === 'i32' ? value.not() : value.neg();
}

export function entryOf(value: Value, position: Value, largest: boolean): Entry {
  const [key, rank] = [oriented(value, largest), position.convert('i32')];
  if (value.type === 'i32') return { key, rank };
  const missing = value.isNaN();
  const early = rank.or(SIGN);
  return {
    key: missing.select(largest ? Infinity : -Infinity, key),
    rank: largest ? missing.select(early, rank) : missing.select(rank, early),
  };
}

export function positionOf({ rank }: Entry): Value {
  return rank.and(~SIGN);
}

export function beats(a: Entry, b: Entry): Value {
  return a.key.gt(b.key).or(a.key.eq(b.key).and(a.rank.lt(b.rank)));
}

export function pick(condition: Value, a: Entry, b: Entry): Entry {
  return { key: condition.select(a.key, b.key), rank: condition.select(a.rank, b.rank) };
}

export function loadEntry({ keys, ranks }: Entries, at: Value, options?: AccessOptions): Entry {
  return { key: at.builder.load(keys, at, options), rank: at.builder.load(ranks, at, options) };
}

export function storeEntry({ keys, ranks }: Entries, at: Value, { key, rank }: Entry): void {
  at.builder.store(keys, at, key);
  at.builder.store(ranks, at, rank);
}

/** A binary heap from `base` on, with the worst entry at its root. */
export class Heap {
  readonly #entries: Entries;
  readonly #base: Value;

  constructor(entries: Entries, base: Value) {
    this.#entries = entries;
    this.#base = base;
  }

  at(slot: Value | number): Entry {
    return loadEntry(this.#entries, this.#base.add(slot));
  }

  put(slot: Value, entry: Entry): void {
    storeEntry(this.#entries, this.#base.add(slot), entry);
  }

  /** Adds an entry to a heap of `count`. */
  push(count: Value, entry: Entry): void {
    const { builder } = count;
    const hole = builder.variable(count);
    builder.loop(0, MAX_HALVINGS, 1, () => {
      builder.branch(hole.eq(0), () => builder.break());
      const slot = hole.sub(1).div(2);
      const parent = this.at(slot);
      builder.branch(beats(entry, parent), () => builder.break());
      this.put(hole, parent);
      hole.set(slot);
    });
    this.put(hole, entry);
  }

  replaceRoot(count: Value, entry: Entry): void {
    const { builder } = count;
    const hole = builder.variable(builder.index(0));
    const last = count.sub(1);
    builder.loop(0, MAX_HALVINGS, 1, () => {
      const left = hole.add(hole).add(1);
      builder.branch(left.gt(last), () => builder.break());
      const right = left.add(1).min(last);
      const slot = beats(this.at(left), this.at(right)).select(right, left);
      const child = this.at(slot);
      builder.branch(beats(child, entry), () => builder.break());
      this.put(hole, child);
      hole.set(slot);
    });
    this.put(hole, entry);
  }

  /** Empties a heap of `count`, from the worst entry to the best. `emit` may overwrite the heap's slot `place`. */
  drain(count: Value, emit: (place: Value, entry: Entry) => void): void {
    count.builder.loop(0, count, 1, (done) => {
      const place = count.sub(done).sub(1);
      const worst = this.at(0);
      this.replaceRoot(place, this.at(place));
      emit(place, worst);
    });
  }
}

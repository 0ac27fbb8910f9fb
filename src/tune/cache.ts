/**
 * Keeps knowledge between processes. To save, a process merges every snapshot in the store, adds the result as a new
 * one, and only then removes those that it merged. Whoever dies or races, nothing is removed that is not also elsewhere.
 */
import { nextTurn } from '../core/pacing.ts';
import type { CacheStore } from '../devices/platform.ts';
import type { Knowledge } from './knowledge.ts';

export class Cache {
  readonly #store: CacheStore;
  readonly #knowledge: Knowledge;
  readonly #merged = new Set<string>();
  #queue: Promise<void> = Promise.resolve();
  #isSaveQueued = false;

  constructor(store: CacheStore, knowledge: Knowledge) {
    this.#store = store;
    this.#knowledge = knowledge;
  }

  /** A cache that cannot be read or written costs only retuning, so neither this nor `save` rejects. */
  load(): Promise<void> {
    return this.#inTurn(() => this.#merge()).catch(() => {});
  }

  save(): Promise<void> {
    if (this.#isSaveQueued) return this.#queue;
    this.#isSaveQueued = true;
    return this.write().catch(() => {});
  }

  /** As `save`, for a caller who has to know. */
  write(): Promise<void> {
    return this.#inTurn(async () => {
      this.#isSaveQueued = false;
      await this.#merge();
      const { writeSnapshot } = await import('./snapshot.ts');
      const name = await this.#store.add(writeSnapshot(this.#knowledge));
      await this.#store.remove([...this.#merged]);
      this.#merged.clear();
      this.#merged.add(name);
    });
  }

  clear(): Promise<void> {
    return this.#inTurn(async () => this.#store.remove([...(await this.#store.read()).keys()]));
  }

  async #merge(): Promise<void> {
    for (const [name, text] of await this.#store.read()) {
      if (this.#merged.has(name)) continue;
      this.#merged.add(name);
      const { mergeRecords, readSnapshot } = await import('./snapshot.ts');
      try {
        await nextTurn();
        const records = readSnapshot(text);
        await nextTurn();
        mergeRecords(this.#knowledge, records);
      } catch {
        // Corrupt or foreign. The next save removes it.
      }
    }
  }

  #inTurn(work: () => Promise<void>): Promise<void> {
    const done = this.#queue.then(work);
    this.#queue = done.catch(() => {});
    return done;
  }
}

import { createStore, delMany, entries, set } from 'idb-keyval';
import type { CacheStore } from '../devices/platform.ts';

/** The tuning cache of a page or Web Worker, in the origin's IndexedDB. Its tabs share it. */
export function indexedDbStore(database: string): CacheStore {
  const store = createStore(database, 'snapshots');
  return {
    read: async () => new Map(await entries<string, string>(store)),
    async add(text): Promise<string> {
      const name = crypto.getRandomValues(new Uint32Array(4)).join('-');
      await set(name, text, store);
      return name;
    },
    remove: async (names) => delMany([...names], store),
  };
}

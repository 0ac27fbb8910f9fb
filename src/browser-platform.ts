import { messageOf, OutOfMemoryError } from './core/errors.ts';
import type { Platform } from './devices/platform.ts';
import { indexedDbStore } from './tune/indexed-db-store.ts';

function allocateResult(byteLength: number): ArrayBuffer {
  try {
    return new ArrayBuffer(byteLength);
  } catch (error) {
    throw new OutOfMemoryError(`cannot allocate ${byteLength} bytes of host memory: ${messageOf(error)}`);
  }
}

/** Each back end is loaded only when it is opened. `cacheDir` names the IndexedDB database. */
export const browserPlatform: Platform = {
  allocateHost: (byteLength) => ({ buffer: allocateResult(byteLength), byteOffset: 0, byteLength }),
  allocateResult,
  openCache: (cacheDir = 'ridgepoint') => indexedDbStore(cacheDir),
  backends: {
    wasm: async (options) => (await import('./devices/wasm/open-browser.ts')).openWasm(options),
    webgpu: async (options) => (await import('./devices/webgpu/open-browser.ts')).openWebgpu(options),
  },
};

import envPaths from 'env-paths';
import { allocateHost, allocateResult } from './devices/cpu/host-memory.ts';
import type { Platform } from './devices/platform.ts';
import type { Options } from './runtime/options.ts';
import { folderStore } from './tune/folder-store.ts';

/** Each back end is loaded only when it is opened. */
export const nodePlatform: Platform = {
  allocateHost,
  allocateResult,
  openCache: (cacheDir) => (cacheDir === undefined ? undefined : folderStore(cacheDir)),
  backends: {
    cpu: async (options) => (await import('./devices/cpu/open.ts')).openCpu(options),
    wasm: async (options) => (await import('./devices/wasm/open.ts')).openWasm(options),
    cuda: async () => (await import('./devices/cuda/open.ts')).openCuda(),
    webgpu: async (options) => (await import('./devices/webgpu/open.ts')).openWebgpu(options),
  },
};

export function optionsFromEnvironment(): Options {
  const { RIDGEPOINT_DEVICES = '', RIDGEPOINT_CACHE_DIR } = process.env;
  const devices = RIDGEPOINT_DEVICES.split(/[\s,]+/).filter(Boolean);
  return {
    devices: devices.length > 0 ? devices : undefined,
    cacheDir: RIDGEPOINT_CACHE_DIR || envPaths('ridgepoint', { suffix: '' }).cache,
  };
}

import { existsSync } from 'node:fs';
import envPaths from 'env-paths';
import { allowsHalves } from './devices/coreml/halves.ts';
import { allocateHost, allocateResult } from './devices/cpu/host-memory.ts';
import { openCpu } from './devices/cpu/open.ts';
import type { DeviceKind, OpenOptions } from './devices/device.ts';
import type { Platform } from './devices/platform.ts';
import type { Options } from './runtime/options.ts';
import { folderStore } from './tune/folder-store.ts';

/** Linux shows GPUs as device nodes: NVIDIA's, those of other makers, and the one that WSL passes through. */
function mayHave(kind: DeviceKind, { remote }: OpenOptions): boolean {
  const hasNode = (...names: string[]): boolean => names.some((name) => existsSync(`/dev/${name}`));
  switch (kind) {
    case 'cuda':
      return process.platform === 'win32'
        ? existsSync(`${process.env.SystemRoot}\\System32\\nvcuda.dll`)
        : hasNode('nvidiactl', 'dxg');
    case 'webgpu':
    case 'opencl':
      return process.platform !== 'linux' || hasNode('nvidiactl', 'dri', 'kfd', 'dxg');
    case 'coreml':
      return process.platform === 'darwin' && process.arch === 'arm64';
    default:
      return kind !== 'remote' || remote !== undefined;
  }
}

/** Nearly every run starts on `cpu`. The other back ends are loaded only when they are opened. */
export const nodePlatform: Platform = {
  allocateHost,
  allocateResult,
  openCache: (cacheDir) => (cacheDir === undefined ? undefined : folderStore(cacheDir)),
  mayHave,
  mayTake: (kind, step) => kind !== 'coreml' || allowsHalves(step),
  backends: {
    cpu: openCpu,
    wasm: async (options) => (await import('./devices/wasm/open.ts')).openWasm(options),
    cuda: async (options) => (await import('./devices/cuda/open.ts')).openCuda(options),
    opencl: async () => (await import('./devices/opencl/open.ts')).openOpencl(),
    webgpu: async (options) => (await import('./devices/webgpu/open.ts')).openWebgpu(options),
    coreml: async (options) => (await import('./devices/coreml/open.ts')).openCoreml(options),
    remote: async (options, arrivals) => (await import('./devices/remote/open.ts')).openRemote(options, arrivals),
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

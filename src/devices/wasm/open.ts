/** The WebAssembly device in Node, on worker threads. */
import type { OpenDevices } from '../device.ts';
import { threadCount } from '../host/thread-count.ts';
import { openWasmOn } from './device.ts';
import { spawnThread } from './spawn-thread.ts';

export const openWasm: OpenDevices = async (options) => {
  const engine = `V8 ${process.versions.v8}`;
  const device = openWasmOn({ engine, threads: threadCount(options.threads), spawn: spawnThread });
  if (process.platform !== 'darwin') return [device];
  const { withAccelerate } = await import('../cpu/blas.ts');
  return [withAccelerate(device, options, (buffer) => device.spanOf(buffer))];
};

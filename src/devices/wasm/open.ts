/** The WebAssembly device in Node, on worker threads. */
import type { OpenDevices } from '../device.ts';
import { threadCount } from '../host/thread-count.ts';
import { openWasmOn } from './device.ts';
import { spawnThread } from './spawn-thread.ts';

export const openWasm: OpenDevices = ({ threads }) =>
  openWasmOn({ engine: `V8 ${process.versions.v8}`, threads: threadCount(threads), spawn: spawnThread });

/** The WebAssembly device in a page or Web Worker. It has threads only where the page is cross-origin isolated. */
import type { OpenDevices } from '../device.ts';
import { openWasmOn } from './device.ts';
import type { Spawn } from './pool.ts';

const spawnWebWorker: Spawn = (source, setup, onMessage, onError) => {
  const script = `onmessage = ({ data }) => ${source}(data, (message) => postMessage(message));`;
  const url = URL.createObjectURL(new Blob([script], { type: 'text/javascript' }));
  const worker = new Worker(url);
  worker.onmessage = ({ data }): void => onMessage(data);
  worker.onerror = (event): void => {
    event.preventDefault();
    onError(event.message);
  };
  worker.postMessage(setup);
  const terminate = (): void => {
    worker.terminate();
    URL.revokeObjectURL(url);
  };
  return { keepAlive: () => {}, terminate };
};

export const openWasm: OpenDevices = ({ threads = Number.POSITIVE_INFINITY }) => {
  const engine = navigator.userAgent;
  if (!globalThis.crossOriginIsolated) return [openWasmOn({ engine, threads: 1 })];
  return [
    openWasmOn({ engine, threads: Math.min(threads, navigator.hardwareConcurrency || 1), spawn: spawnWebWorker }),
  ];
};

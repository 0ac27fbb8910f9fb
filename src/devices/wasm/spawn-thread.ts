import { Worker } from 'node:worker_threads';
import { messageOf } from '../../core/errors.ts';
import type { Spawn } from './pool.ts';

export const spawnThread: Spawn = (source, setup, onMessage, onError) => {
  const script = `const { workerData, parentPort } = require('node:worker_threads');
    ${source}(workerData, (message) => parentPort.postMessage(message));`;
  // Without the parent's flags and environment, a worker does not run its loaders and preloaded modules again.
  const worker = new Worker(script, { eval: true, workerData: setup, execArgv: [], env: {} });
  worker.on('message', onMessage);
  worker.on('error', (error) => onError(messageOf(error)));
  worker.on('exit', (code) => onError(`it exited with code ${code}`));
  worker.unref();
  return { keepAlive: (on) => (on ? worker.ref() : worker.unref()), terminate: () => worker.terminate() };
};

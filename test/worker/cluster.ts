/** Workers in this process, where a test can see inside them. */
import { nodePlatform } from '../../src/node-platform.ts';
import { openNodeSensors } from '../../src/sensors/node.ts';
import { defaultLimits } from '../../src/worker/limits.ts';
import { serve } from '../../src/worker/service.ts';
import { Worker } from '../../src/worker/worker.ts';

export function makeWorker({ limits = {}, backends = nodePlatform.backends, sensors = openNodeSensors } = {}) {
  const options = { devices: ['cpu'], tuning: 'off', threads: 1, cacheDir: process.env.RIDGEPOINT_CACHE_DIR };
  return new Worker({ ...nodePlatform, backends }, options, { ...defaultLimits(), ...limits }, sensors);
}

export async function startWorker(remote, name: string, settings = {}) {
  const worker = makeWorker(settings);
  return { worker, ...(await serve(worker, name, remote)) };
}

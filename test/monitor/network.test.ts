import { describe, expect, it, onTestFinished } from 'vitest';
import { createRuntime } from '../../src/node.ts';
import { openNodeSensors } from '../../src/sensors/node.ts';
import { serve } from '../../src/worker/service.ts';
import { ARM_BOARD, plant } from '../sensors/trees.ts';
import { makeWorker } from '../worker/cluster.ts';
import { hasNatsServer, startServer } from '../worker/processes.ts';

describe.skipIf(!hasNatsServer || process.platform !== 'linux')('with a worker (needs nats-server)', () => {
  it("gives the link and the worker's heat, or why there is none", async () => {
    const server = await startServer();
    const remote = { servers: server.url };
    const api = createRuntime({ remote, devices: ['remote'] });
    const { root } = plant({ ...ARM_BOARD, 'sys/class/thermal/thermal_zone0/temp': 79_500 });
    const worker = makeWorker({ sensors: () => openNodeSensors(root) });
    onTestFinished(async () => {
      await api.close();
      await worker.stop();
      await server.kill();
    });
    const alone = await api.environment();
    expect([alone.network, alone.unavailable.network]).toEqual([[], expect.stringMatching(/worker/)]);

    const { stop } = await serve(worker, 'board', remote);
    await expect
      .poll(async () => (await api.environment()).network, { timeout: 30_000 })
      .toMatchObject([
        { device: 'remote:board', latencyMs: expect.any(Number), worker: { thermal: 'critical', celsius: 79.5 } },
      ]);
    await api.close();
    await stop();
  });
});

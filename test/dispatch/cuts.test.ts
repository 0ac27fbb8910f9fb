/** When work is shared among devices. That its parts add up to the right answer is tested with the assembly. */
import { expect, it } from 'vitest';
import { DeviceLostError } from '../../src/core/errors.ts';
import { simulate, useFakeClock } from './simulation.ts';

useFakeClock();

function cluster(workers: object[], options = {}) {
  const simulation = simulate({ card: null, workers, devices: ['remote'], ...options });
  const [x, w] = [simulation.matrix(256, 1024), simulation.matrix(1024)];
  const network = () => [1, 2, 3, 4].reduce((layer) => layer.matmul(w).relu(), x).max(1);
  const stepsOf = async (build = network) => {
    await simulation.repeat(12, build);
    return (await simulation.api.plan(build())).steps;
  };
  return { ...simulation, network, stepsOf };
}

function countsOf(steps) {
  const counts = {};
  for (const { device } of steps) counts[device] = (counts[device] ?? 0) + 1;
  return counts;
}

it('takes a share of a batch through a whole network on each worker, and moves only the results', async () => {
  const { stepsOf, run, network, runtime } = cluster([{}, {}, {}, {}]);
  const steps = await stepsOf();
  expect(countsOf(steps)).toEqual({ 'remote:0': 5, 'remote:1': 5, 'remote:2': 5, 'remote:3': 5 });
  expect(steps[5].reason).toMatch(/^part 2 of 4; /);
  const { traffic } = runtime.engine.memory;
  [traffic.uploadedBytes, traffic.downloadedBytes] = [0, 0];
  await run(network);
  expect([traffic.uploadedBytes, traffic.downloadedBytes]).toEqual([0, 4 * 256]);
});

it('gives a faster worker more parts', async () => {
  expect(countsOf(await cluster([{ gflops: 15 }, { gflops: 5 }]).stepsOf())).toEqual({
    'remote:0': 30,
    'remote:1': 10,
  });
});

it('leaves out a worker that is too hot, or behind a slow link', async () => {
  const { stepsOf, sense } = cluster([{}, { linkGbps: 0.001, waitMs: 50 }, {}, {}]);
  sense({ chips: { 'remote:2': { thermal: 'critical' } } });
  expect(Object.keys(countsOf(await stepsOf())).sort()).toEqual(['remote:0', 'remote:3']);
});

it('spreads weights that no one worker could hold, and uploads them once', async () => {
  const slow = { memoryBytes: 6 * 2 ** 20, gflops: 10 };
  const { stepsOf, matrix, run, runtime } = cluster([slow, slow]);
  const corpus = matrix(4096, 512);
  const search = () => matrix(32, 512).matmul(corpus.T);
  expect(countsOf(await stepsOf(search))).toEqual({ 'remote:0': 1, 'remote:1': 1 });
  const { traffic } = runtime.engine.memory;
  traffic.uploadedBytes = 0;
  await run(search);
  expect(traffic.uploadedBytes).toBe(2 * 4 * 32 * 512);
});

it('shares the work out again when a worker is lost', async () => {
  const { stepsOf, workers, run, network } = cluster([{}, {}, {}]);
  await stepsOf();
  workers[1].fault = new DeviceLostError('simulated');
  expect(await run(network)).not.toContain('remote:1');
});

it('keeps work whole when it is small, pinned or deterministic', async () => {
  const { stepsOf, matrix, api } = cluster([{}, {}]);
  const [small, large] = [matrix(128), matrix(1024)];
  expect(await stepsOf(() => small.matmul(small))).toHaveLength(1);
  expect(Object.keys(countsOf(await stepsOf(() => large.to('remote:1').matmul(large))))).toEqual(['remote:1']);
  api.configure({ deterministic: true });
  expect(await stepsOf(() => large.matmul(large))).toHaveLength(1);
});

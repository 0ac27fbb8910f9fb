/** Readings on their way to the dispatcher. */
import { describe, expect, it } from 'vitest';
import { ArgumentError } from '../../src/core/errors.ts';
import { absentHost } from '../../src/sensors/sensors.ts';
import { DRAW, useFakeTime, watched } from './machine.ts';

useFakeTime();

describe('sampling', () => {
  it('spares a short script, follows lasting work, and stops after it', async () => {
    const { work, rest, reads } = await watched();
    await work(500);
    expect(reads.host).toBe(0);
    await work(2000);
    expect(reads.host).toBeGreaterThan(1);
    await rest(4000);
    const count = reads.host;
    await rest(60_000);
    expect(reads.host).toBe(count);
  });

  it('goes on for a listener, until that is removed or the runtime closes', async () => {
    const { monitor, environment, rest, reads } = await watched();
    await environment();
    const readsIn = async (ms: number) => {
      const before = reads.host;
      await rest(ms);
      return reads.host - before;
    };
    monitor.on('deviceLost', () => {});
    expect(await readsIn(5000)).toBe(0);
    const remove = monitor.on('thermalAlert', () => {});
    expect(await readsIn(5000)).toBe(11);
    remove();
    await rest(1000);
    expect(await readsIn(5000)).toBe(0);
    monitor.on('thermalAlert', () => {});
    await rest(1000);
    await monitor.close();
    expect(await readsIn(5000)).toBe(0);
  });

  it('does not wake a card that the work does not use', async () => {
    const { work, reads } = await watched({ devices: ['cpu'] });
    await work(3000);
    expect([reads.host > 0, reads.gpus]).toEqual([true, 0]);
  });

  it('lets work go on when a reader fails, and recovers', async () => {
    const { work, sensed, environment } = await watched();
    sensed.fault = new Error('it broke');
    expect(await work(2000)).toBe('cuda:0');
    await expect(environment()).rejects.toThrow('it broke');
    delete sensed.fault;
    expect((await environment()).gpus[0].devices).toEqual(['cuda:0']);
  });

  it('names the events that there are', async () => {
    const { monitor } = await watched();
    expect(() => monitor.on('heat', () => {})).toThrow(ArgumentError);
    expect(() => monitor.on('heat', () => {})).toThrow(/thermalAlert.*not heat/);
  });
});

describe('placement', () => {
  it('leaves a card that gets too hot, and returns once it has cooled', async () => {
    const { work, gpu, monitor } = await watched();
    gpu.throttleC = 89;
    expect(await work(1500)).toBe('cuda:0');
    gpu.temperatureC = 88;
    expect(await work(1000)).toBe('cpu');
    gpu.temperatureC = 50;
    expect(await work(1500)).toBe('cuda:0');
    expect(monitor.eventHistory().find(({ type }) => type === 'thermalAlert')).toMatchObject({
      device: 'cuda:0',
      reason: 'critical at 88 °C',
      action: 'work goes to another device where one can serve',
      durationMs: expect.any(Number),
    });
  });

  it('asks no more of a card than another process has left of its memory', async () => {
    const { work, gpu, matrix, api, runtime } = await watched();
    const mostBytesOnCard = async () => {
      const { steps } = await api.plan(matrix(2048, 512).matmul(matrix(512, 2048)));
      return Math.max(0, ...steps.map(({ device, workload }) => (device === 'cuda:0' ? workload.memoryBytes : 0)));
    };
    await work(1500);
    expect(await mostBytesOnCard()).toBeGreaterThan(2 ** 24);
    runtime.engine.fleet.find('cuda').space.trim(0);
    gpu.memory = { totalBytes: 2 ** 36, usedBytes: 2 ** 36, freeBytes: 0 };
    await work(600);
    expect(await mostBytesOnCard()).toBeLessThan(2 ** 22);
  });

  it('leans auto by the battery and by memory, and forgets what it no longer watches', async () => {
    const { work, rest, sensed, api, product } = await watched();
    const reason = async () => (await api.plan(product())).steps[0].reason;
    sensed.battery = { level: 0.1, discharging: true };
    sensed.memory = { ...absentHost('').memory, utilization: 0.95 };
    await work(2000);
    expect(await reason()).toMatch(/on battery, short of power, short of memory/);
    await rest(4000);
    expect(await reason()).not.toMatch(/short of/);
  });
});

describe('energy', () => {
  it('learns the draw at work and at rest from the counter', async () => {
    const { work, rest, runtime, api, product, monitor, joules } = await watched();
    await work(100);
    expect((await api.plan(product())).steps[0].energyBasis).toBe('estimate');
    await work(5000);
    const [counted, charged] = [joules(), monitor.stats().devices['cuda:0'].joules];
    await work(5000);
    expect((monitor.stats().devices['cuda:0'].joules - charged) / (joules() - counted)).toBeCloseTo(1, 1);
    await rest(4000);
    const { power } = runtime.engine.dispatcher.conditions.chips['cuda:0'];
    expect(power.idleWatts / DRAW.idleWatts).toBeCloseTo(1, 1);
    expect(power.busyWatts / DRAW.busyWatts).toBeCloseTo(1, 1);
    const [step] = (await api.plan(product())).steps;
    expect(step.energyBasis).toBe('counter');
    expect((1000 * step.predictedJoules) / step.predictedMs / DRAW.busyWatts).toBeCloseTo(1, 1);
  });

  it("does not learn another process's draw as its own", async () => {
    const { work, rest, gpu, runtime } = await watched();
    gpu.utilization = 1;
    for (let round = 0; round < 40; round++) await work(60).then(() => rest(140));
    expect(runtime.engine.dispatcher.conditions.chips['cuda:0'].power).toEqual({});
  });

  it('moves to the frugal device once the counter shows the card to be hungry', async () => {
    const { work, api } = await watched({ host: { gflops: 2.5 } });
    api.configure({ strategy: 'energy' });
    expect(await work(1000)).toBe('cuda:0');
    expect(await work(5000)).toBe('cpu');
    api.configure({ strategy: 'latency' });
    expect(await work(300)).toBe('cuda:0');
  });

  it('holds a budget on a card that draws twice its estimate', async () => {
    const { work, joules, monitor, environment } = await watched({ devices: ['cuda'], powerBudgetWatts: 150 });
    await work(3000);
    const [startJoules, startMs] = [joules(), performance.now()];
    await work(5000);
    const watts = (1000 * (joules() - startJoules)) / (performance.now() - startMs);
    expect(watts).toBeGreaterThan(130);
    expect(watts).toBeLessThan(155);
    expect(monitor.stats().time.pacedMs).toBeGreaterThan(3000);
    expect(monitor.eventHistory().map(({ type }) => type)).toContain('budgetAlert');
    expect((await environment()).power.budgetWatts).toBe(150);
  });
});

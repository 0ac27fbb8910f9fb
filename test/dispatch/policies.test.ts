import { describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError } from '../../src/core/errors.ts';
import { simulate, useFakeClock } from './simulation.ts';

useFakeClock();

const BOTH = ['cpu', 'cuda'];

/** A product that the card wins by far, transfers included. */
async function withCardInUse(settings = {}) {
  const simulation = simulate({ devices: BOTH, ...settings });
  const [a, b] = [simulation.matrix(512), simulation.matrix(512)];
  const product = () => a.matmul(b);
  expect((await simulation.repeat(30, product)).at(-1)).toBe('cuda:0');
  return { ...simulation, product };
}

describe('rent or buy', () => {
  it('never opens the card for small work', async () => {
    const { matrix, repeat, opened } = simulate();
    const a = matrix(16);
    expect(new Set(await repeat(300, () => a.matmul(a)))).toEqual(new Set(['cpu']));
    expect(opened).toEqual(['cpu']);
  });

  it('opens the card once staying has cost as much as opening', async () => {
    const { matrix, repeat } = simulate();
    const a = matrix(1024);
    const places = await repeat(80, () => a.matmul(a));
    // Each call on the host loses about 20 ms, and opening is estimated at 500.
    expect(places.indexOf('cuda:0')).toBeGreaterThan(15);
    expect(places.slice(60)).not.toContain('cpu');
  });

  it('waits for the card when one call repays it', async () => {
    const { api, run } = simulate();
    expect(
      await run(() =>
        api
          .ones([5000, 5000])
          .matmul(api.ones([5000, 5000]))
          .max(),
      ),
    ).toContain('cuda:0');
  });

  it('moves reused weights, though no single call repays the upload', async () => {
    const { matrix, repeat, runtime } = simulate({ devices: BOTH, card: { linkGbps: 2 } });
    const weights = matrix(1024);
    const places = await repeat(40, () => matrix(1, 1024).matmul(weights));
    expect(places[0]).toBe('cpu');
    expect(places.slice(30)).not.toContain('cpu');
    expect(runtime.engine.memory.traffic.uploadedBytes).toBeLessThan(1.1 * 4 * 1024 ** 2);
  });

  it('keeps fresh data off a slow link', async () => {
    const { matrix, repeat } = simulate({ devices: BOTH, card: { linkGbps: 0.05 } });
    expect(new Set(await repeat(30, () => matrix(256).matmul(matrix(256))))).toEqual(new Set(['cpu']));
  });
});

describe('heat', () => {
  it('avoids a critical device, and returns when it has cooled', async () => {
    const { run, product, sense } = await withCardInUse();
    sense({ chips: { 'cuda:0': { thermal: 'critical' } } });
    expect(await run(product)).toBe('cpu');
    sense({ chips: { 'cuda:0': { thermal: 'normal' } } });
    expect(await run(product)).toBe('cuda:0');
  });

  it('uses a critical device when nothing else can serve', async () => {
    const { run, matrix, sense } = simulate({ devices: ['cuda'] });
    sense({ chips: { 'cuda:0': { thermal: 'critical' } } });
    expect(await run(() => matrix(8).relu())).toBe('cuda:0');
  });

  it('gives up a narrow lead on an elevated device', async () => {
    const { repeat, product, sense } = await withCardInUse({
      card: { gflops: 130, linkGbps: 100 },
      strategy: 'latency',
    });
    sense({ chips: { 'cuda:0': { thermal: 'elevated' } } });
    expect((await repeat(5, product)).at(-1)).toBe('cpu');
  });
});

describe('strategies', () => {
  const HUNGRY_CARD = { chips: { 'cuda:0': { thermal: 'normal', power: { idleWatts: 5, busyWatts: 400 } } } };
  const SLIGHTLY_FASTER = { card: { gflops: 200, linkGbps: 100 } };

  it('lets one read ask for energy', async () => {
    const { run, product, sense } = await withCardInUse(SLIGHTLY_FASTER);
    sense(HUNGRY_CARD);
    expect([await run(product, { strategy: 'energy' }), await run(product)]).toEqual(['cpu', 'cuda:0']);
    expect(await run(product, { strategy: { time: 1, energy: 0.001 } })).toBe('cuda:0');
  });

  it('makes no second copy for memory', async () => {
    const { api, matrix, repeat } = await withCardInUse();
    api.configure({ strategy: 'memory' });
    expect(new Set(await repeat(5, () => matrix(512).matmul(matrix(512))))).toEqual(new Set(['cpu']));
  });

  it('leans auto to energy on battery, and back', async () => {
    const { repeat, product, sense } = await withCardInUse(SLIGHTLY_FASTER);
    sense({ ...HUNGRY_CARD, onBattery: true });
    expect((await repeat(5, product)).at(-1)).toBe('cpu');
    sense(HUNGRY_CARD);
    expect((await repeat(5, product)).at(-1)).toBe('cuda:0');
  });

  it('holds a power budget by pacing', async () => {
    const { matrix, repeat, sense, runtime } = simulate({ card: null, powerBudgetWatts: 30 });
    sense({ chips: { cpu: { thermal: 'normal', power: { idleWatts: 10, busyWatts: 110 } } } });
    const a = matrix(512);
    await repeat(5, () => a.matmul(a));
    const [seat] = runtime.engine.fleet.seats;
    const [start, busyBefore] = [performance.now(), seat.busyMs];
    await repeat(100, () => a.matmul(a));
    const watts = 10 + (100 * (seat.busyMs - busyBefore)) / (performance.now() - start);
    expect(watts).toBeGreaterThan(25);
    expect(watts).toBeLessThan(31);
  });
});

describe('trouble', () => {
  it('quarantines a failing device, backs off, and takes it back', async () => {
    const { run, repeat, product, card, spend, runtime } = await withCardInUse();
    const events = [];
    for (const type of ['deviceQuarantined', 'deviceRestored'])
      runtime.events.on(type, (event) => events.push([event.type, event.retryMs]));
    card.fault = new DeviceError('simulated');
    expect(await repeat(3, product)).toEqual(['cpu', 'cpu', 'cpu']);
    spend(1100);
    expect(await run(product)).toBe('cpu');
    card.fault = undefined;
    spend(2100);
    expect((await repeat(3, product)).at(-1)).toBe('cuda:0');
    expect(events).toEqual([
      ['deviceQuarantined', 1000],
      ['deviceQuarantined', 2000],
      ['deviceRestored', null],
    ]);
  });

  it('moves work off a lost device, and names a tensor that was only there', async () => {
    const { run, product, card } = await withCardInUse();
    const stranded = await product().ready();
    card.fault = new DeviceLostError('simulated');
    expect(await run(product)).toBe('cpu');
    await expect(stranded.data()).rejects.toMatchObject({ code: 'DATA_LOST' });
  });

  it('makes failover an error when deterministic', async () => {
    const { run, matrix, card } = simulate({ devices: ['cuda', 'cpu'], deterministic: true });
    expect(await run(() => matrix(4).relu())).toBe('cuda:0');
    card.fault = new DeviceError('simulated');
    await expect(run(() => matrix(4).relu())).rejects.toMatchObject({ code: 'DEVICE' });
  });

  it('tiles work for a full device, or moves it where the tiles would cost too much', async () => {
    const { api, repeat, product, runtime } = await withCardInUse();
    api.configure({ memoryLimit: { 'cuda:0': 2.5 * 2 ** 20 } });
    expect((await api.plan(product())).steps[0].reason).toContain('a tile, to fit in memory');
    expect((await repeat(2, product)).at(-1)).toContain('cuda:0');
    expect(runtime.engine.fleet.find('cuda').space.usedBytes).toBeLessThanOrEqual(2.5 * 2 ** 20);
    api.configure({ memoryLimit: { 'cuda:0': 2 ** 14 } });
    expect(await repeat(2, product)).toEqual(['cpu', 'cpu']);
  });

  it('does not flap on a noisy device', async () => {
    const { repeat, product } = await withCardInUse({ card: { gflops: 400, linkGbps: 50, noise: 3 } });
    expect((await repeat(200, product)).filter((place) => place === 'cpu').length).toBeLessThan(10);
  });

  it('leaves a card that another process loads, and comes back, each within 2 s', async () => {
    const { run, product, card } = await withCardInUse();
    const until = async (place: string) => {
      const start = performance.now();
      while ((await run(product)) !== place && performance.now() - start < 3000);
      return performance.now() - start;
    };
    card.waitMs = 8;
    expect(await until('cpu')).toBeLessThan(2000);
    card.waitMs = 0.015;
    expect(await until('cuda:0')).toBeLessThan(2000);
  });

  it('follows a device that slows down, and tries it again later', async () => {
    const { repeat, product, card, api } = await withCardInUse();
    api.configure({ tuning: 'auto' });
    card.gflops = 50;
    expect((await repeat(20, product)).at(-1)).toBe('cpu');
    card.gflops = 10_000;
    expect((await repeat(800, product)).at(-1)).toBe('cuda:0');
  });
});

describe('predictions', () => {
  it('plans without running, and gives each device a figure', async () => {
    const { api, matrix, runtime } = await withCardInUse();
    const launches = runtime.engine.history.count;
    const [step] = (await api.plan(matrix(700).matmul(matrix(700)))).steps;
    expect(runtime.engine.history.count).toBe(launches);
    expect(step).toMatchObject({ device: 'cuda:0', measuredMs: null, alternatives: [{ device: 'cpu' }] });
    expect(step.predictedMs / (0.004 + (2 * 700 ** 3) / 1e10)).toBeCloseTo(1, 0);
    expect(step.alternatives[0].predictedMs / ((2 * 700 ** 3) / 1e8)).toBeCloseTo(1, 0);
  });

  it('finds where the card overtakes the host', async () => {
    const { api } = simulate({ devices: BOTH });
    const found = await api.crossovers('matmul');
    expect(found.map(({ data, from, to }) => [data, from, to])).toEqual([
      ['resident', 'cpu', 'cuda:0'],
      ['host', 'cpu', 'cuda:0'],
    ]);
    expect(found[0].size).toBeGreaterThan(64);
    expect(found[1].size).toBeLessThan(260);
  });

  it.each([
    ['two cards of one model', '0000:02:00.0', 2],
    ['one card that is reached in two ways', undefined, 1],
  ])('knows %s', async (_, pciBusId, used) => {
    const card = { chip: 'model', gflops: 1000, linkGbps: 1000 };
    const workers = [
      { ...card, pciBusId: '0000:01:00.0' },
      { ...card, pciBusId },
    ];
    const { api, matrix } = simulate({ card: null, workers, devices: ['remote'] });
    const [a, b] = [matrix(2048), matrix(2048)];
    const { steps } = await api.plan([a.matmul(a), b.matmul(b)], { everyDevice: true });
    expect(new Set(steps.map(({ device }) => device)).size).toBe(used);
  });

  it('does not give up on a device after one cold launch', async () => {
    const { matrix, repeat, card } = await withCardInUse({ card: { gflops: 150, linkGbps: 1000 } });
    card.coldness = 1.8;
    const a = matrix(480);
    expect(new Set(await repeat(6, () => a.matmul(a)))).toEqual(new Set(['cuda:0']));
  });

  it('runs independent steps on two devices at once', async () => {
    const { api, matrix } = await withCardInUse({ card: { gflops: 110, linkGbps: 100 } });
    const [a, b] = [matrix(1024), matrix(1024)];
    const { steps } = await api.plan([a.matmul(a), b.matmul(b)]);
    expect(steps.map(({ device }) => device).sort()).toEqual(['cpu', 'cuda:0']);
  });
});

/** Profiles, benchmarks, totals and their exports. */
import { MeterProvider, MetricReader } from '@opentelemetry/sdk-metrics';
import { describe, expect, it } from 'vitest';
import { AbortError, ArgumentError, DeviceError } from '../../src/core/errors.ts';
import { awake, DRAW, useFakeTime, watched } from './machine.ts';

useFakeTime();

const MIB = 2 ** 20;
const state = (name: string, maxClockMHz: number) => ({ name, minClockMHz: 200, maxClockMHz, memoryClockMHz: 1 });

describe('devices', () => {
  it('measures peaks and draw once, and advises a power state from them', async () => {
    const { monitor, gpu } = await watched({ devices: ['cuda'] });
    Object.assign(gpu, { clockMHz: 2000, limitWatts: 450, powerStates: [state('P0', 2000), state('P8', 600)] });
    const measured = [];
    const options = { onProgress: (id: string) => measured.push(id) };
    const [card] = await awake(monitor.devices(options));
    expect(card.profile.flopsPerSecond.f32 / 13e9).toBeCloseTo(1, 1);
    expect(card.power).toMatchObject({ idleWatts: DRAW.idleWatts, limitWatts: 450, volts: null });
    expect(card.power.peakWatts / DRAW.busyWatts).toBeCloseTo(1, 1);
    expect((card.power.flopsPerJoule * DRAW.busyWatts) / 13e9).toBeCloseTo(1, 1);
    expect(card.unavailable['thermal.celsiusPerWatt']).toBe('it did not rise under load');

    const advice = (target: object) => awake(monitor.recommendPowerState('cuda:0', target));
    expect(await advice({ shareOfPeak: 0.25 })).toMatchObject({ state: 'P8', clockMHz: 500 });
    expect(await advice({ flopsPerSecond: 10e9 })).toMatchObject({ state: 'P0' });
    expect(await advice({ shareOfPeak: 2 })).toMatchObject({
      state: null,
      reason: expect.stringMatching(/2.00 times/),
    });
    await expect(advice({})).rejects.toThrow(/either flopsPerSecond or shareOfPeak/);

    await awake(monitor.devices(options));
    expect(measured).toEqual(['cuda:0']);
  });

  it("prefers the user's figures", async () => {
    const profiles = { cpu: { flopsPerSecond: { f32: 7e9 }, load: { idleWatts: 1, busyWatts: 1000 } } };
    const { monitor, work } = await watched({ devices: ['cpu'], profiles });
    const [cpu] = await awake(monitor.devices());
    expect(cpu).toMatchObject({
      profile: { source: 'override', flopsPerSecond: { f32: 7e9 } },
      power: { idleWatts: 1 },
    });
    await work(1);
    const { joules, busyMs } = monitor.stats().devices.cpu;
    expect(joules / busyMs).toBeGreaterThan(0.5);
  });
});

describe('benchmark', () => {
  it('gives time, rate, share of peak and energy, from the counter where a case is long', async () => {
    const { monitor } = await watched();
    const results = await awake(monitor.benchmark({ operation: 'matmul', sizes: [512], durationMs: 2000 }));
    expect(results).toMatchObject([
      { device: 'cpu', bound: 'compute', energyBasis: 'estimate' },
      { device: 'cuda:0', bound: 'compute', energyBasis: 'counter' },
    ]);
    const { gflopsPerSecond, shareOfPeak, joules, callMs } = results[1];
    for (const ratio of [gflopsPerSecond / 13, shareOfPeak, (1000 * joules) / callMs / DRAW.busyWatts])
      expect(ratio).toBeCloseTo(1, 1);
    expect(monitor.stats().memory['cuda:0'].usedBytes).toBe(0);
  });

  it('raises a peak that was measured while the machine was busy', async () => {
    const { monitor, host } = await watched({ devices: ['cpu'] });
    await awake(monitor.devices());
    host.gflops = 3;
    const [{ shareOfPeak }] = await awake(monitor.benchmark({ operation: 'matmul', sizes: [256] }));
    expect(shareOfPeak).toBeCloseTo(1);
    expect((await awake(monitor.devices()))[0].profile.flopsPerSecond.f32 / 3e9).toBeCloseTo(1);
  });

  it('credits no device with work that moved off it', async () => {
    const { monitor, card } = await watched();
    await awake(monitor.devices());
    card.fault = new DeviceError('it broke');
    expect(await awake(monitor.benchmark({ operation: 'relu', sizes: [2 ** 20] }))).toMatchObject([{ device: 'cpu' }]);
  });

  it('refuses bad options, and stops when told', async () => {
    const { monitor } = await watched({ devices: ['cpu'] });
    for (const options of [{ operation: 'fft' }, { sizes: [8] }, { operation: 'relu', sizes: [0] }, { durationMs: -1 }])
      await expect(awake(monitor.benchmark(options))).rejects.toThrow(ArgumentError);
    await expect(awake(monitor.benchmark({ signal: AbortSignal.abort() }))).rejects.toThrow(AbortError);
  });
});

describe('stats', () => {
  it('is empty before any work', async () => {
    const { monitor } = await watched();
    expect(monitor.stats()).toMatchObject({ operations: 0, time: { meanMs: null, p99Ms: null }, executions: [] });
  });

  it('counts work, traffic and what residency saved, and keeps them across a close', async () => {
    const { monitor, repeat, product } = await watched({ devices: ['cuda'] });
    await repeat(10, product);
    const { time, transfers, devices, executions } = monitor.stats();
    expect(executions).toHaveLength(10);
    for (const ms of [time.meanMs, time.p50Ms, time.p99Ms]) expect(ms).toBeCloseTo((2 * 512 ** 3) / 13e6, 1);
    expect(transfers).toMatchObject({ uploadedBytes: MIB, downloadedBytes: 10 * MIB });
    expect(transfers.savedBytes).toBeGreaterThanOrEqual(9 * MIB);
    expect(transfers.estimatedSavedMs).toBeGreaterThan(0);
    await monitor.close();
    expect(monitor.stats().devices['cuda:0'].joules).toBe(devices['cuda:0'].joules);
    await repeat(1, product);
    expect(monitor.stats().devices['cuda:0'].operations).toBe(11);
  });

  it('exports a trace whose spans on a device do not overlap', async () => {
    const { monitor, work } = await watched();
    await work(2000);
    const { traceEvents } = JSON.parse(await monitor.exportTrace());
    const track = traceEvents.find(({ ph, args }) => ph === 'M' && args.name === 'cuda:0').tid;
    const spans = traceEvents.filter(({ ph, tid }) => ph === 'X' && tid === track);
    expect(spans).toHaveLength(monitor.stats().devices['cuda:0'].operations);
    expect(spans.filter(({ ts }, at) => at > 0 && ts + 1e-6 < spans[at - 1].ts + spans[at - 1].dur)).toEqual([]);
    expect(spans[0].name).toBe('matmul');
    expect(traceEvents).toContainEqual(expect.objectContaining({ ph: 'C', name: 'cuda:0 watts' }));
    expect(traceEvents).toContainEqual(expect.objectContaining({ ph: 'i', name: 'deviceOpened' }));
  });

  it('reports to OpenTelemetry, leaving out what is absent', async () => {
    const { monitor, repeat, product } = await watched({ devices: ['cuda'] });
    const reader = new (class extends MetricReader {
      async onForceFlush() {}
      async onShutdown() {}
    })();
    await expect(monitor.exportMetrics({})).rejects.toThrow(/expected an OpenTelemetry meter/);
    const stop = await monitor.exportMetrics(new MeterProvider({ readers: [reader] }).getMeter('ridgepoint'));
    await repeat(3, product);
    const { resourceMetrics, errors } = await awake(reader.collect());
    const pointsOf = (name: string) =>
      resourceMetrics.scopeMetrics[0].metrics.find(({ descriptor }) => descriptor.name === name).dataPoints;
    expect(errors).toEqual([]);
    expect(pointsOf('ridgepoint.operations')).toMatchObject([{ value: 3, attributes: { device: 'cuda:0' } }]);
    expect(pointsOf('ridgepoint.temperature')).toMatchObject([{ value: 40, attributes: { chip: 'gpu:0' } }]);
    stop();
    const count = monitor.sensorHistory().length;
    await awake(reader.collect());
    expect(monitor.sensorHistory()).toHaveLength(count);
  });
});

/** Simulated devices under scripted sensors. The card's counter runs on the time that its launches really take. */
import { afterEach, beforeEach, vi } from 'vitest';
import { monitorFunctions } from '../../src/monitor/monitor-functions.ts';
import { Absent } from '../../src/sensors/reading.ts';
import { absentChip, absentHost } from '../../src/sensors/sensors.ts';
import { simulate } from '../dispatch/simulation.ts';

export const DRAW = { idleWatts: 50, busyWatts: 400 };
const COUNTER_STEP_MS = 100;

export function useFakeTime() {
  const toFake = ['performance', 'Date', 'setTimeout', 'clearTimeout', 'setInterval', 'clearInterval'] as const;
  beforeEach(() => void vi.useFakeTimers({ toFake: [...toFake] }));
  afterEach(() => void vi.useRealTimers());
}

/** Awaits something that sleeps. Time jumps only once nothing else moves it and no module is loading. */
export async function awake<T>(pending: Promise<T>): Promise<T> {
  let isDone = false;
  const end = () => {
    isDone = true;
  };
  pending.then(end, end);
  for (let stillTurns = 0; !isDone; ) {
    const before = performance.now();
    await new Promise(setImmediate);
    stillTurns = performance.now() === before ? stillTurns + 1 : 0;
    if (isDone || stillTurns < 20) continue;
    await vi.dynamicImportSettled();
    if (!isDone && performance.now() === before) vi.advanceTimersToNextTimer();
    stillTurns = 0;
  }
  return pending;
}

/** Tests lay readings over the usual ones through `gpu` and `host`. A product takes about 20 ms on the card. */
export async function watched(options = {}) {
  const simulation = simulate({ devices: ['cpu', 'cuda'], card: { gflops: 13 }, host: { gflops: 1 }, ...options });
  const { runtime, matrix } = simulation;
  const [gpu, host]: Record<string, unknown>[] = [{}, {}];
  const reads = { host: 0, gpus: 0 };
  let busyMs = 0;
  const joulesAt = (ms: number) => (DRAW.idleWatts * ms + (DRAW.busyWatts - DRAW.idleWatts) * busyMs) / 1000;
  let last = { atMs: -1, busyMs };

  async function readGpus() {
    reads.gpus++;
    const atMs = performance.now();
    const utilization = (busyMs - last.busyMs) / (atMs - last.atMs) || 0;
    const watts = DRAW.idleWatts + utilization * (DRAW.busyWatts - DRAW.idleWatts);
    last = { atMs, busyMs };
    const energyJoules = joulesAt(atMs) - (watts * (atMs % COUNTER_STEP_MS)) / 1000;
    const unread = new Absent('not scripted');
    const facts = { name: 'Card', pciBusId: '00000000:3b:00.0', memory: unread, memoryClockMHz: unread };
    const live = { utilization, watts, energyJoules, temperatureC: 40, powerBraked: false };
    return [{ ...absentChip(unread.reason), ...facts, ...live, ...gpu }];
  }

  async function readHost() {
    reads.host++;
    if (host.fault) throw host.fault;
    return { ...absentHost('not scripted'), ...host };
  }

  const monitor = monitorFunctions(runtime, async () => ({ readHost, readGpus }));
  await runtime.engine.start();
  const { device } = runtime.engine.fleet.find('cuda') ?? { device: { info: {}, launch() {} } };
  const { launch } = device;
  device.info.pciBusId = '0000:3b:00.0';
  device.launch = (...values) => {
    const start = performance.now();
    launch(...values);
    busyMs += performance.now() - start;
  };

  const a = matrix(512);
  const product = () => a.matmul(a);

  /** Says where the last product ran. */
  async function work(ms: number) {
    const end = performance.now() + ms;
    for (;;) {
      const result = product();
      await awake(result.ready());
      const place = performance.now() >= end && (await result.explain()).steps[0].device;
      result.dispose();
      // The sampler is loaded in real time, which the fake clock must not outrun.
      if (reads.host === 0) await vi.dynamicImportSettled();
      if (place) return place;
    }
  }

  const environment = () => awake(monitor.environment());
  const joules = () => joulesAt(performance.now());
  const rest = (ms: number) => vi.advanceTimersByTimeAsync(ms);
  return { ...simulation, monitor, gpu, sensed: host, reads, product, work, rest, environment, joules };
}

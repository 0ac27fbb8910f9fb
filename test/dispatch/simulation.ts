/** Devices that compute nothing, and move a fake clock on by what the work would have taken. */
import { afterEach, beforeEach, vi } from 'vitest';
import { nodePlatform } from '../../src/node-platform.ts';
import { runtimeFunctions } from '../../src/runtime/api.ts';
import { Runtime } from '../../src/runtime/runtime.ts';
import '../../src/tune/probe.ts';
import '../../src/tune/workbench.ts';
import { workloadOf } from '../../src/tune/workload.ts';
import { randomStream } from '../conformance/inputs.ts';

const HOST = { id: 'cpu', gflops: 100, gbps: 20, launchMs: 0.0002, linkGbps: 20, waitMs: 0, openMs: 1 };
const CARD = { id: 'cuda:0', gflops: 10_000, gbps: 1000, launchMs: 0.004, linkGbps: 10, waitMs: 0.015, openMs: 400 };
const WORKER = { gflops: 100, gbps: 20, launchMs: 0.01, linkGbps: 1, waitMs: 0.2 };

export function useFakeClock() {
  beforeEach(() => void vi.useFakeTimers({ toFake: ['performance', 'setTimeout', 'clearTimeout'] }));
  afterEach(() => void vi.useRealTimers());
}

const spend = (ms: number) => void vi.advanceTimersByTime(ms);

function simulatedDevice(traits) {
  const random = randomStream(7);
  const isHost = traits.id === 'cpu';
  const guard = () => {
    if (traits.fault) throw traits.fault;
  };
  const copy = (bytes: number) => {
    guard();
    spend(traits.waitMs + bytes / traits.linkGbps / 1e6);
  };
  return {
    info: {
      id: traits.id,
      kind: traits.id.split(':')[0],
      name: `simulated ${traits.id}`,
      driver: '1',
      chip: isHost ? 'host' : (traits.chip ?? traits.id),
      pciBusId: traits.pciBusId,
      software: false,
      sharesHostMemory: isHost,
      memoryBytes: traits.memoryBytes ?? 2 ** 36,
      maxBufferBytes: 2 ** 36,
      hardware: {
        computeUnits: 2,
        clockMHz: null,
        cacheBytes: {},
        vectorBytes: 32,
        tensorCores: [],
        features: [],
        deviations: [],
      },
    },
    candidates: () => Object.keys(traits.kernels ?? { plain: 1 }).map((family) => ({ family, schedule: {} })),
    compile: (step, { family }) => ({ forms: [], scratch: [], family, workload: workloadOf(step) }),
    allocate: (byteLength) => (isHost ? nodePlatform.allocateHost(byteLength) : { byteLength }),
    free() {},
    write: (_, source) => copy(source.byteLength),
    read: async (_, target) => copy(target.byteLength),
    launch(routine, _buffers, _scalars, onTimed) {
      guard();
      const { workload, family, isWarm } = routine;
      routine.isWarm = true;
      const coldness = isWarm ? 1 : (traits.coldness ?? 1);
      const ideal = traits.launchMs + Math.max(workload.flops / traits.gflops, workload.bytes / traits.gbps) / 1e6;
      const ms = coldness * ideal * (traits.kernels?.[family] ?? 1) * (1 + (traits.noise ?? 0) * random() ** 2);
      spend(ms);
      onTimed?.(ms);
    },
    finish: async () => spend(traits.waitMs),
    close() {},
  };
}

/** Tests change `host` and `card` as they go. `card: null` leaves the card out. */
export function simulate({
  host: hostTraits = {},
  card: cardTraits = {},
  workers: workerTraits = [],
  ...options
}: Record<string, object | null | string | number | boolean> = {}) {
  const host: Record<string, unknown> = { ...HOST, ...(hostTraits as object) };
  const card: Record<string, unknown> = { ...CARD, ...(cardTraits as object) };
  const opened: unknown[] = [];
  const opener = (traits) => () => {
    opened.push(traits.id);
    spend(traits.openMs);
    return [simulatedDevice(traits)];
  };
  const backends = cardTraits ? { cpu: opener(host), cuda: opener(card) } : { cpu: opener(host) };
  const workers = (workerTraits as object[]).map((traits, index) => ({ ...WORKER, id: `remote:${index}`, ...traits }));
  if (workers.length > 0) backends.remote = () => workers.map(simulatedDevice);
  const runtime = new Runtime({ ...nodePlatform, mayHave: undefined, backends }, {}, { tuning: 'off', ...options });
  const api = runtimeFunctions(runtime);
  const matrix = (rows: number, columns = rows) =>
    api.tensor(new Float32Array(rows * columns).fill(1), [rows, columns]);

  /** Reads what `build` makes, and says where its steps ran. Sleeps pass at once. */
  async function run(build, readOptions?) {
    const result = build();
    let isDone = false;
    const read = result.data(readOptions).finally(() => {
      isDone = true;
    });
    read.catch(() => {});
    while (!isDone) {
      await new Promise(setImmediate);
      if (!isDone && options.powerBudgetWatts) spend(1);
    }
    await read;
    const { steps } = await result.explain();
    result.dispose();
    return [...new Set(steps.map(({ device }) => device))].join();
  }

  async function repeat(count: number, build) {
    const places: string[] = [];
    while (places.length < count) places.push(await run(build));
    return places;
  }

  const sense = (conditions) => {
    runtime.engine.dispatcher.conditions = {
      onBattery: false,
      powerConstrained: false,
      memoryPressure: 0,
      chips: {},
      ...conditions,
    };
  };
  return { api, runtime, host, card, workers, opened, matrix, run, repeat, sense, spend };
}

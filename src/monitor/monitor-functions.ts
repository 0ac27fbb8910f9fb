/** The monitor's public functions. Only the event log and the totals load with the package; sensors wait for a need. */
import { UNKNOWN_CONDITIONS } from '../dispatch/conditions.ts';
import { objectiveOf } from '../dispatch/strategy.ts';
import { checkDeviceName, type Options } from '../runtime/options.ts';
import type { Runtime } from '../runtime/runtime.ts';
import type { OpenSensors } from '../sensors/sensors.ts';
import type { BenchmarkOptions, BenchmarkResult } from './benchmark.ts';
import type { DeviceDescription, PowerAdvice, PowerTarget } from './devices.ts';
import type { Environment } from './environment.ts';
import { EventLog, type EventType, type RuntimeEvent } from './events.ts';
import type { MetricsMeter } from './metrics.ts';
import type { ProfilingOptions } from './profiling.ts';
import type { Sampler, SensorSample } from './sampler.ts';
import { Ledger, type Stats } from './stats.ts';

export interface MonitorFunctions {
  /** Opens every allowed device, and measures those with no recent profile, which takes a few seconds each. */
  devices(options?: ProfilingOptions): Promise<DeviceDescription[]>;
  /** Load, heat and power now. It opens devices only where `remote` is set, to reach the workers. */
  environment(): Promise<Environment>;
  stats(): Stats;
  /** Times the standard operations, or one of them, on every allowed device. */
  benchmark(options?: BenchmarkOptions): Promise<BenchmarkResult[]>;
  /** The lowest power state that would meet a target. Nothing is changed. */
  recommendPowerState(device: string, target: PowerTarget): Promise<PowerAdvice>;
  /** Returns the function that removes the listener. A listener does not keep the process alive. */
  on(event: EventType, listener: (event: RuntimeEvent) => void): () => void;
  /** The last 1,000 events, oldest first. */
  eventHistory(): RuntimeEvent[];
  /** The last 1,200 readings of use, temperature and power, oldest first. */
  sensorHistory(): SensorSample[];
  /** The recent executions, events and readings, as the text of a Chrome trace. */
  exportTrace(): Promise<string>;
  /** Reports through an OpenTelemetry meter. Resolves to the function that stops that. */
  exportMetrics(meter: MetricsMeter): Promise<() => void>;
  /** Frees the devices and threads, and stops sampling. Tensors stay readable, and the next use opens them again. */
  close(): Promise<void>;
}

/** Sampling begins once there has been work in this many separate spans, so that a short script never pays for it. */
const SPAN_MS = 250;
const SPANS_BEFORE_SAMPLING = 5;

function mindsEnergy({ powerBudgetWatts, strategy = 'auto' }: Options): boolean {
  return powerBudgetWatts !== undefined || objectiveOf(strategy, UNKNOWN_CONDITIONS, false).energy > 0;
}

export function monitorFunctions(runtime: Runtime, openSensors: OpenSensors): MonitorFunctions {
  const { engine } = runtime;
  const log = new EventLog();
  const ledger = new Ledger(engine);
  log.follow(runtime.events);
  runtime.events.on('deviceOpened', () => ledger.settle());
  runtime.events.on('deviceLost', () => ledger.settle());

  let sampler: Sampler | undefined;
  let opening: Promise<Sampler> | undefined;
  function open(): Promise<Sampler> {
    opening ??= Promise.all([import('./sampler.ts'), openSensors()]).then(([{ Sampler }, sensors]) => {
      sampler = new Sampler(engine, sensors, log);
      return sampler;
    });
    return opening;
  }

  function wake(): void {
    // Work goes on without sensors, and whoever asks for a reading gets the error.
    open().then(
      (opened) => opened.wake(),
      () => {},
    );
  }

  let spans = 0;
  let nextSpanAtMs = 0;
  runtime.onWork = () => {
    const now = engine.activity.lastClockMs;
    if (now < nextSpanAtMs) return;
    nextSpanAtMs = now + SPAN_MS;
    if (++spans >= SPANS_BEFORE_SAMPLING || log.hasSensorListeners || mindsEnergy(engine.options)) wake();
  };

  /** Two at once would each measure the other. */
  let measuring: Promise<unknown> = Promise.resolve();
  function inTurn<T>(measure: (opened: Sampler) => Promise<T>): Promise<T> {
    const result = measuring.then(open).then(measure);
    measuring = result.catch(() => {});
    return result;
  }

  async function environment(): Promise<Environment> {
    const [{ readEnvironment }, opened] = await Promise.all([import('./environment.ts'), open()]);
    return readEnvironment(engine, opened);
  }

  const stats = (): Stats => ledger.stats();
  const sensorHistory = (): SensorSample[] => structuredClone(sampler?.history ?? []);
  return {
    environment,
    stats,
    sensorHistory,
    eventHistory: () => log.list(),
    devices: (options = {}) =>
      inTurn(async (opened) => {
        const seats = await (await import('./profiling.ts')).profileAll(engine, opened, options);
        const { describeDevice } = await import('./devices.ts');
        return seats.map((seat) => describeDevice(seat, opened.machine));
      }),
    benchmark: (options = {}) =>
      inTurn(async (opened) => (await import('./benchmark.ts')).benchmark(engine, opened, options)),
    recommendPowerState: (device, target) =>
      inTurn(async (opened) => {
        const { advisePowerState, checkTarget } = await import('./devices.ts');
        checkTarget(target);
        await engine.start();
        const seat = await engine.fleet.require(checkDeviceName('recommendPowerState', device));
        await (await import('./profiling.ts')).profileSeats(engine, opened, [seat], {});
        return advisePowerState(seat, opened.machine, target);
      }),
    on(event, listener) {
      const remove = log.on(event, listener);
      if (log.hasSensorListeners) wake();
      return remove;
    },
    exportTrace: async () =>
      (await import('./trace.ts')).chromeTrace(engine.history.list(), log.list(), sensorHistory()),
    exportMetrics: async (meter) => (await import('./metrics.ts')).observeMetrics(meter, stats, environment),
    async close() {
      await measuring;
      ledger.settle();
      await engine.close();
      ledger.settle();
      await opening?.then(
        (opened) => opened.stop(),
        () => {},
      );
    },
  };
}

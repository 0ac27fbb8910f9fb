/** Decides when the sensors are read: on request, and on a timer while there is work or a listener. */
import type { Engine } from '../runtime/engine.ts';
import { isPresent, valueIn } from '../sensors/reading.ts';
import type { Sensors } from '../sensors/sensors.ts';
import { advise, holdings } from './advice.ts';
import type { EventLog } from './events.ts';
import { Machine } from './machine.ts';

export interface SensorSample {
  /** Milliseconds since 1970. */
  readonly at: number;
  readonly chips: readonly {
    readonly device: string;
    readonly utilization: number | null;
    readonly temperatureC: number | null;
    readonly watts: number | null;
  }[];
}

/** More often would notice heat sooner, and take more from the work. */
const INTERVAL_MS = 500;
/** Sampling outlasts the work by this much, which is when idle power is learned. */
const LINGER_MS = 2500;
/** The kernel counts time in ticks of 10 ms, and cards count energy in steps of 100 ms. */
const SHORTEST_SPAN_MS = 100;
/** A rate over a longer span would not describe the present. */
const LONGEST_SPAN_MS = 2500;
const SAMPLES_KEPT = 1200;

export function sleep(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

export class Sampler {
  readonly machine: Machine;
  readonly history: SensorSample[] = [];
  readonly #engine: Engine;
  readonly #sensors: Sensors;
  readonly #log: EventLog;
  #timer: ReturnType<typeof setInterval> | undefined;
  #reading: Promise<void> | undefined;
  #request: Promise<Machine> | undefined;
  #readAtMs = -Infinity;
  #workedAtMs = -Infinity;

  constructor(engine: Engine, sensors: Sensors, log: EventLog) {
    this.#engine = engine;
    this.#sensors = sensors;
    this.#log = log;
    this.machine = new Machine(engine, log);
  }

  /** Keeps the timer going for a while yet. */
  wake(): void {
    this.#workedAtMs = performance.now();
    if (this.#timer !== undefined) return;
    this.#timer = setInterval(() => this.#tick(), INTERVAL_MS);
    this.#timer.unref?.();
    this.#tick();
  }

  /** A reading of everything, taken after this call. */
  read(): Promise<Machine> {
    this.#request ??= this.#readAfresh();
    return this.#request;
  }

  async stop(): Promise<void> {
    clearInterval(this.#timer);
    this.#timer = undefined;
    await this.#reading;
    if (this.#timer === undefined) this.#rest();
  }

  async #readAfresh(): Promise<Machine> {
    try {
      await this.#reading;
      if (performance.now() - this.#readAtMs > LONGEST_SPAN_MS) await this.#sample(true);
      await sleep(Math.max(0, this.#readAtMs + SHORTEST_SPAN_MS - performance.now()));
    } finally {
      this.#request = undefined;
    }
    await this.#sample(true);
    if (this.#timer === undefined) this.#sensors.rest?.();
    return this.machine;
  }

  #tick(): void {
    const now = performance.now();
    const { activity, fleet } = this.#engine;
    const hasListeners = this.#log.hasSensorListeners;
    if (activity.inFlight > 0) this.#workedAtMs = now;
    if (!hasListeners && now - this.#workedAtMs > LINGER_MS) return void this.stop();
    if (this.#reading || this.#request || now - this.#readAtMs < INTERVAL_MS / 2) return;
    const usesCard = fleet.seats.some(({ device: { info } }) => info.chip !== 'host' && info.kind !== 'remote');
    void this.#sample(hasListeners || usesCard || isPresent(this.machine.gpus));
  }

  #rest(): void {
    this.#sensors.rest?.();
    this.#log.endSensorConditions();
    advise(this.#engine, this.machine);
  }

  #sample(withGpus: boolean): Promise<void> {
    const take = async (): Promise<void> => {
      const held = holdings(this.#engine.fleet.seats);
      const host = await this.#sensors.readHost();
      const gpus = withGpus ? await this.#sensors.readGpus() : undefined;
      this.#readAtMs = performance.now();
      this.machine.update(host, gpus, this.#readAtMs);
      if (this.#timer !== undefined) advise(this.#engine, this.machine, held);
      this.#record();
    };
    const taken = (this.#reading ?? Promise.resolve()).then(take);
    const end = (): void => {
      if (this.#reading === reading) this.#reading = undefined;
    };
    // A failure reaches whoever asked for the reading, and never the work.
    const reading: Promise<void> = taken.then(end, end);
    this.#reading = reading;
    return taken;
  }

  #record(): void {
    const chips = this.machine.chips.map(({ name, reading }) => ({
      device: name,
      utilization: valueIn(reading.utilization) ?? null,
      temperatureC: valueIn(reading.temperatureC) ?? null,
      watts: valueIn(reading.watts) ?? null,
    }));
    if (this.history.push({ at: Date.now(), chips }) > SAMPLES_KEPT) this.history.shift();
  }
}

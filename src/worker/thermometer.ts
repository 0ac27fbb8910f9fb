import type { NetworkReading } from '../devices/device.ts';
import type { Environment } from '../monitor/environment.ts';

type Heat = Pick<NetworkReading['worker'], 'thermal' | 'celsius'>;

const STATES_BY_HEAT = ['critical', 'elevated', 'normal', 'unknown'] as const;
/** However often clients ask, the sensors are read no more often than this. */
const FRESH_MS = 1000;

/** The heat of the hottest chip that a worker computes on. Asking never waits: it prompts the next reading. */
export class Thermometer {
  #heat: Heat = { thermal: 'unknown', celsius: null };
  #dueAt = 0;
  readonly #sense: () => Promise<Environment>;

  constructor(sense: () => Promise<Environment>) {
    this.#sense = sense;
  }

  latest(): Heat {
    if (performance.now() >= this.#dueAt) void this.refresh();
    return this.#heat;
  }

  /** Never rejects: a worker serves without sensors. */
  async refresh(): Promise<void> {
    this.#dueAt = Infinity;
    const reading = await this.#sense().catch(() => undefined);
    const chips = reading ? [reading.cpu, ...reading.gpus].filter(({ devices }) => devices.length > 0) : [];
    const temperatures = chips.flatMap(({ temperatureC }) => temperatureC ?? []);
    this.#heat = {
      thermal: STATES_BY_HEAT.find((state) => chips.some(({ thermal }) => thermal === state)) ?? 'unknown',
      celsius: temperatures.length > 0 ? Math.max(...temperatures) : null,
    };
    this.#dueAt = performance.now() + FRESH_MS;
  }
}

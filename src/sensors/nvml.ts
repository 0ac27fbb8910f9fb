/** NVIDIA's management library, called on a helper thread because a query takes up to milliseconds. Getters only. */
import { messageOf } from '../core/errors.ts';
import { type Argument, type Call, HelperThreads, preload, prototypeOf } from '../devices/library.ts';
import { Absent, derive, type Reading } from './reading.ts';

/** Each `void *` is a cell for a result. */
const FUNCTIONS = {
  nvmlInit_v2: '',
  nvmlDeviceGetCount_v2: 'void *',
  nvmlDeviceGetHandleByIndex_v2: 'uint, void *',
  nvmlDeviceGetName: 'uintptr_t, void *, uint',
  nvmlDeviceGetPciInfo_v3: 'uintptr_t, void *',
  nvmlDeviceGetUtilizationRates: 'uintptr_t, void *',
  nvmlDeviceGetMemoryInfo: 'uintptr_t, void *',
  nvmlDeviceGetMemoryInfo_v2: 'uintptr_t, void *',
  nvmlDeviceGetTemperature: 'uintptr_t, int, void *',
  nvmlDeviceGetTemperatureThreshold: 'uintptr_t, int, void *',
  nvmlDeviceGetFanSpeed: 'uintptr_t, void *',
  nvmlDeviceGetPowerUsage: 'uintptr_t, void *',
  nvmlDeviceGetEnforcedPowerLimit: 'uintptr_t, void *',
  nvmlDeviceGetTotalEnergyConsumption: 'uintptr_t, void *',
  nvmlDeviceGetClockInfo: 'uintptr_t, int, void *',
  nvmlDeviceGetCurrentClocksThrottleReasons: 'uintptr_t, void *',
  nvmlDeviceGetPerformanceState: 'uintptr_t, void *',
  nvmlDeviceGetSupportedPerformanceStates: 'uintptr_t, void *, uint',
  nvmlDeviceGetMinMaxClockOfPState: 'uintptr_t, int, int, void *, void *',
} as const;

const NOT_FOUND = 13;
/** Statuses that asking again will not change. */
const LASTING: Readonly<Record<number, string>> = {
  2: 'the driver does not know this query',
  3: 'the card does not support it',
  4: 'it needs more privileges',
  [NOT_FOUND]: 'the driver is too old for it',
};
const PASSING: Readonly<Record<number, string>> = {
  9: 'the driver is not loaded',
  15: 'the card has fallen off the bus',
  18: 'the library does not match the driver',
};

/** Room for the largest result, which is a name. */
export const CELL_BYTES = 96;

export function cell(): Uint32Array {
  return new Uint32Array(new ArrayBuffer(CELL_BYTES));
}

/** A call that can be repeated. It leaves its result in the first cell among its arguments. */
export class Query {
  readonly name: keyof typeof FUNCTIONS;
  readonly args: readonly Argument[];
  /** Of the latest call. */
  status: number | undefined = undefined;

  constructor(name: keyof typeof FUNCTIONS, ...args: Argument[]) {
    this.name = name;
    this.args = args;
  }

  get words(): Reading<Uint32Array> {
    const status = this.status as number;
    if (status === 0) return this.args.find(ArrayBuffer.isView) as Uint32Array;
    return new Absent(`${this.name}: ${LASTING[status] ?? PASSING[status] ?? `it failed with status ${status}`}`);
  }

  /** The 32-bit result, of which `perUnit` make one unit. */
  number(perUnit = 1): Reading {
    return derive(this.words, ([value]) => value / perUnit);
  }
}

/** The 64-bit field at a position among such fields. */
export function wide(words: Uint32Array, position = 0): number {
  return words[2 * position] + 2 ** 32 * words[2 * position + 1];
}

const opened = new Map<string, Promise<Reading<Nvml>>>();

export class Nvml {
  readonly #library: string;
  readonly #helpers: HelperThreads;

  /** One per process and library. */
  static open(library: string): Promise<Reading<Nvml>> {
    const nvml = opened.get(library) ?? Nvml.#start(library).catch((error) => new Absent(messageOf(error)));
    opened.set(library, nvml);
    return nvml;
  }

  static async #start(library: string): Promise<Reading<Nvml>> {
    const { default: koffi } = await import('koffi');
    if (!(await preload(koffi, library))) return new Absent(`no NVIDIA driver was found (${library} does not load)`);
    const nvml = new Nvml(library, new HelperThreads(koffi));
    return derive((await nvml.ask('nvmlInit_v2')).words, () => nvml);
  }

  private constructor(library: string, helpers: HelperThreads) {
    this.#library = library;
    this.#helpers = helpers;
  }

  async ask(name: keyof typeof FUNCTIONS, ...args: Argument[]): Promise<Query> {
    const query = new Query(name, ...args);
    await this.run([query]);
    return query;
  }

  /** Queries that have worked go to the thread as one message. New ones go alone, since the library may lack them. */
  async run(queries: readonly Query[]): Promise<void> {
    const proven = queries.filter(({ status }) => status !== undefined && !LASTING[status]);
    for (const query of queries.filter(({ status }) => status === undefined)) await this.#runAll([query]);
    await this.#runAll(proven);
  }

  async #runAll(queries: readonly Query[]): Promise<void> {
    if (queries.length === 0) return;
    const callOf = ({ name, args }: Query): Call => ({
      library: this.#library,
      prototype: prototypeOf(name, FUNCTIONS),
      args,
    });
    const { status, position } = await this.#helpers
      .run(queries.map(callOf))
      .catch(() => ({ status: NOT_FOUND, position: 0 }));
    const reached = status === 0 ? queries.length : position + 1;
    for (let index = 0; index < reached; index++) queries[index].status = index === position ? status : 0;
    await this.#runAll(queries.slice(reached));
  }
}

/** NVIDIA cards, read through NVML. The constants are those of nvml.h. */
import { textOf } from '../devices/library.ts';
import { Counter } from './counter.ts';
import { CELL_BYTES, cell, Nvml, Query, wide } from './nvml.ts';
import { Absent, combine, derive, isPresent, type Reading, valueIn } from './reading.ts';
import type { GpuReading, PowerState, Sensors } from './sensors.ts';

const MILLI = 1000;
const CORE_SENSOR = 0;
const THRESHOLDS = { shutdown: 0, slowdown: 1, operatingMax: 3 };
const CLOCKS = { graphics: 0, multiprocessor: 1, memory: 2 };
/** Why the clock is held down. The other bits are benign, such as being idle. */
const REASONS = { powerCap: 0x4, softwareThermal: 0x20, hardwareThermal: 0x40, powerBrake: 0x80 };
const STATE_COUNT = 16;
/** `nvmlMemory_v2_t` starts with its version and size. */
const MEMORY_V2 = (2 << 24) | 40;

const textIn = ({ words }: Query): Reading<string> => derive(words, ({ buffer }) => textOf(new Uint8Array(buffer)));

async function readStates(nvml: Nvml, handle: number): Promise<Reading<PowerState[]>> {
  const { words } = await nvml.ask('nvmlDeviceGetSupportedPerformanceStates', handle, cell(), 4 * STATE_COUNT);
  if (!isPresent(words)) return words;
  const rangeOf = async (clock: number, state: number): Promise<Reading<number[]>> => {
    const highest = cell();
    const query = await nvml.ask('nvmlDeviceGetMinMaxClockOfPState', handle, clock, state, cell(), highest);
    return derive(query.number(), (lowest) => [lowest, highest[0]]);
  };
  const states: PowerState[] = [];
  for (const state of new Set(words.slice(0, STATE_COUNT).sort())) {
    if (state >= STATE_COUNT) break;
    const core = await rangeOf(CLOCKS.graphics, state);
    if (!isPresent(core)) return core;
    const memoryClockMHz = derive(await rangeOf(CLOCKS.memory, state), ([, highest]) => highest);
    states.push({ name: `P${state}`, minClockMHz: core[0], maxClockMHz: core[1], memoryClockMHz });
  }
  return states.length > 0 ? states : new Absent('the driver lists no power state');
}

type Facts = Pick<GpuReading, 'name' | 'pciBusId' | 'throttleC' | 'shutdownC' | 'powerStates' | 'volts'>;

async function readFacts(nvml: Nvml, handle: number): Promise<Facts> {
  const threshold = async (kind: number): Promise<Reading> =>
    (await nvml.ask('nvmlDeviceGetTemperatureThreshold', handle, kind, cell())).number();
  const throttles = [await threshold(THRESHOLDS.slowdown), await threshold(THRESHOLDS.operatingMax)];
  return {
    name: valueIn(textIn(await nvml.ask('nvmlDeviceGetName', handle, cell(), CELL_BYTES))) ?? 'NVIDIA card',
    pciBusId: derive(textIn(await nvml.ask('nvmlDeviceGetPciInfo_v3', handle, cell())), (id) => id.toLowerCase()),
    throttleC: combine(throttles, Math.min, ''),
    shutdownC: await threshold(THRESHOLDS.shutdown),
    powerStates: await readStates(nvml, handle),
    volts: new Absent('NVML does not report voltage'),
  };
}

/** The older query counts the driver's own reserve as used, which `nvidia-smi` does not. */
async function memoryQuery(nvml: Nvml, handle: number): Promise<Query> {
  const query = await nvml.ask('nvmlDeviceGetMemoryInfo_v2', handle, cell().fill(MEMORY_V2, 0, 1));
  return query.status === 0 ? query : new Query('nvmlDeviceGetMemoryInfo', handle, cell());
}

function memoryIn({ name, words }: Query): GpuReading['memory'] {
  const [total, free, used] = name === 'nvmlDeviceGetMemoryInfo' ? [0, 1, 2] : [1, 3, 4];
  return derive(words, (fields) => ({
    totalBytes: wide(fields, total),
    usedBytes: wide(fields, used),
    freeBytes: wide(fields, free),
  }));
}

async function openCard(nvml: Nvml, handle: number): Promise<() => Promise<GpuReading>> {
  const facts = await readFacts(nvml, handle);
  const queries = {
    use: new Query('nvmlDeviceGetUtilizationRates', handle, cell()),
    memory: await memoryQuery(nvml, handle),
    temperature: new Query('nvmlDeviceGetTemperature', handle, CORE_SENSOR, cell()),
    fan: new Query('nvmlDeviceGetFanSpeed', handle, cell()),
    power: new Query('nvmlDeviceGetPowerUsage', handle, cell()),
    limit: new Query('nvmlDeviceGetEnforcedPowerLimit', handle, cell()),
    clock: new Query('nvmlDeviceGetClockInfo', handle, CLOCKS.multiprocessor, cell()),
    memoryClock: new Query('nvmlDeviceGetClockInfo', handle, CLOCKS.memory, cell()),
    reasons: new Query('nvmlDeviceGetCurrentClocksThrottleReasons', handle, cell()),
    state: new Query('nvmlDeviceGetPerformanceState', handle, cell()),
    // Last, to be nearest to the time that the reading is stamped with.
    energy: new Query('nvmlDeviceGetTotalEnergyConsumption', handle, cell()),
  };
  const isHeldBy = (bits: number): Reading<boolean> => derive(queries.reasons.number(), (set) => (set & bits) !== 0);
  const counter = new Counter();
  let totalJoules = 0;
  return async () => {
    await nvml.run(Object.values(queries));
    const count = derive(queries.energy.words, (words) => wide(words) / MILLI);
    totalJoules += valueIn(counter.rise(count)) ?? 0;
    return {
      ...facts,
      utilization: queries.use.number(100),
      memory: memoryIn(queries.memory),
      temperatureC: queries.temperature.number(),
      fanRunning: derive(queries.fan.number(), (percent) => percent > 0),
      watts: queries.power.number(MILLI),
      limitWatts: queries.limit.number(MILLI),
      energyJoules: derive(count, () => totalJoules),
      clockMHz: queries.clock.number(),
      memoryClockMHz: queries.memoryClock.number(),
      thermalThrottled: isHeldBy(REASONS.softwareThermal | REASONS.hardwareThermal),
      powerThrottled: isHeldBy(REASONS.powerCap | REASONS.powerBrake),
      powerBraked: isHeldBy(REASONS.powerBrake),
      powerState: derive(queries.state.number(), (state) =>
        state < STATE_COUNT ? `P${state}` : new Absent('the driver does not know it'),
      ),
    };
  };
}

async function openCards(library: string): Promise<Reading<(() => Promise<GpuReading>)[]>> {
  const nvml = await Nvml.open(library);
  if (!isPresent(nvml)) return nvml;
  const count = (await nvml.ask('nvmlDeviceGetCount_v2', cell())).number();
  if (!isPresent(count)) return count;
  const readers = [];
  for (let index = 0; index < count; index++) {
    // A container may be barred from some of the cards.
    const { words } = await nvml.ask('nvmlDeviceGetHandleByIndex_v2', index, cell());
    if (isPresent(words)) readers.push(await openCard(nvml, wide(words)));
  }
  return readers;
}

/** The library is loaded at the first reading. */
export function nvidiaReader(library: string): Sensors['readGpus'] {
  let cards: ReturnType<typeof openCards> | undefined;
  return async () => {
    cards ??= openCards(library);
    const readers = await cards;
    if (!isPresent(readers)) return readers;
    const readings: GpuReading[] = [];
    for (const read of readers) readings.push(await read());
    return readings;
  };
}

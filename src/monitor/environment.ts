/** The machine's state as users see it. */
import type { NetworkReading } from '../devices/device.ts';
import type { ThermalState } from '../dispatch/conditions.ts';
import type { Engine } from '../runtime/engine.ts';
import {
  clampShare,
  combine,
  derive,
  type Explained,
  isPresent,
  orAbsent,
  type Reading,
  type Settled,
  settle,
} from '../sensors/reading.ts';
import {
  type Battery,
  type ChipReading,
  type CpuReading,
  type GpuReading,
  type MemoryReading,
  PRESSURE_STATES,
} from '../sensors/sensors.ts';
import type { Chip } from './chip.ts';
import type { Machine } from './machine.ts';
import type { Sampler } from './sampler.ts';
import { isHot, thresholdsOf } from './thermal.ts';

type ChipState<Read> = Omit<Read, 'powerStates'> & {
  readonly thermal: ThermalState;
  /** The ids of this runtime's open devices that run on it. */
  readonly devices: readonly string[];
};

type HealthPart = 'thermal' | 'memory' | 'cpu' | 'power';

interface Readings {
  /** Milliseconds since 1970. */
  readonly at: number;
  readonly cpu: ChipState<CpuReading>;
  readonly memory: MemoryReading;
  /** Empty where none can be read, with the reason in `unavailable.gpus`. */
  readonly gpus: readonly ChipState<GpuReading>[];
  readonly ambientC: Reading;
  readonly power: {
    /** Both are sums over the chips that have a meter, whoever is using them. Energy counts from the first reading. */
    readonly watts: Reading;
    readonly energyJoules: Reading;
    readonly budgetWatts: Reading;
    readonly battery: Reading<Battery>;
  };
  /** Each remote device's link, and its worker's load and heat. */
  readonly network: readonly (NetworkReading & { readonly device: string })[];
  readonly thermalStressed: boolean;
  readonly powerConstrained: boolean;
  /** 1 is untroubled, and the score is the lowest part. */
  readonly health: { readonly score: Reading; readonly parts: Readonly<Record<HealthPart, Reading>> };
}

export type Environment = Settled<Readings> & Explained;

/** Thermal health falls from 1 to 0 over this range below the critical temperature. */
const THERMAL_RANGE_C = 30;
/** Memory and a power budget count as healthy until this share is in use. */
const COMFORTABLE_SHARE = 0.7;

const headroom = (share: number): number => clampShare((1 - share) / (1 - COMFORTABLE_SHARE));

function thermalHealth({ reading }: Chip): Reading {
  if (reading.thermalThrottled === true) return 0;
  return derive(reading.temperatureC, (celsius) =>
    clampShare((thresholdsOf(reading).criticalC - celsius) / THERMAL_RANGE_C),
  );
}

function healthOf(machine: Machine, budgetWatts: Reading): Readings['health'] {
  const { cpu, memory, battery } = machine.host;
  const lowest = (...readings: Reading[]): Reading => combine(readings, Math.min, 'there is no sensor for it');
  const parts = {
    thermal: lowest(...machine.chips.map(thermalHealth)),
    memory: lowest(
      derive(memory.utilization, headroom),
      derive(memory.stall, (share) => 1 - share),
    ),
    // A busy processor is healthy; tasks that have to wait for one are not.
    cpu: lowest(
      derive(cpu.stall, (share) => 1 - share),
      derive(cpu.ioWait, (share) => 1 - share),
      derive(cpu.pressure, (state) => 1 - PRESSURE_STATES.indexOf(state) / (PRESSURE_STATES.length - 1)),
    ),
    power: lowest(
      derive(budgetWatts, (budget) => headroom(machine.budgetedWatts / budget)),
      derive(battery, ({ level, discharging }) => (discharging ? level : 1)),
      ...machine.cards.map(({ reading }) => derive(reading.powerBraked, (isBraked) => (isBraked ? 0 : 1))),
    ),
  };
  return { score: lowest(...Object.values(parts)), parts };
}

function stateOf<Read extends ChipReading>({ reading, thermal, seats }: Chip<Read>): ChipState<Read> {
  const { powerStates: _, ...live } = reading;
  return { ...live, thermal, devices: seats.map(({ id }) => id) };
}

export async function readEnvironment(engine: Engine, sampler: Sampler): Promise<Environment> {
  const { fleet, options } = engine;
  const remote = fleet.backendOf('remote');
  // A failure to connect is kept as the backend's absence.
  if (options.remote)
    await engine.start().then(
      () => remote.opening,
      () => {},
    );
  const machine = await sampler.read();
  const { memory, ambientC, battery } = machine.host;
  const budgetWatts = orAbsent(options.powerBudgetWatts, 'powerBudgetWatts is not set');
  const environment = settle<Readings>({
    at: Date.now(),
    cpu: stateOf(machine.cpu),
    memory,
    gpus: machine.cards.map(stateOf),
    ambientC,
    power: { watts: machine.metered('watts'), energyJoules: machine.metered('energyJoules'), budgetWatts, battery },
    network: fleet.seats.flatMap(({ id, device }) => (device.network ? [{ device: id, ...device.network() }] : [])),
    thermalStressed: machine.chips.some(({ thermal }) => isHot(thermal)),
    powerConstrained: machine.isPowerConstrained,
    health: healthOf(machine, budgetWatts),
  });
  const unavailable = { ...environment.unavailable };
  if (!isPresent(machine.gpus)) unavailable.gpus = machine.gpus.reason;
  if (environment.network.length === 0)
    unavailable.network = options.remote ? (remote.absence ?? 'no worker is in use') : 'the remote option is not set';
  return { ...environment, unavailable };
}

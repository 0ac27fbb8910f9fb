/** The interface between the monitor and whatever can be read on this platform. Nothing behind it writes a setting. */
import { Absent, type Reading } from './reading.ts';

export interface PowerState {
  readonly name: string;
  readonly minClockMHz: number;
  readonly maxClockMHz: number;
  readonly memoryClockMHz: Reading;
}

/** What processors and cards have in common. Shares run from 0 to 1. */
export interface ChipReading {
  readonly utilization: Reading;
  readonly clockMHz: Reading;
  readonly temperatureC: Reading;
  /** The temperatures at which it slows itself and turns itself off. */
  readonly throttleC: Reading;
  readonly shutdownC: Reading;
  readonly watts: Reading;
  readonly limitWatts: Reading;
  readonly volts: Reading;
  /** Used by the whole chip since the first reading. */
  readonly energyJoules: Reading;
  readonly fanRunning: Reading<boolean>;
  readonly thermalThrottled: Reading<boolean>;
  readonly powerThrottled: Reading<boolean>;
  readonly powerState: Reading<string>;
  /** Fastest first. */
  readonly powerStates: Reading<readonly PowerState[]>;
}

export const PRESSURE_STATES = ['nominal', 'fair', 'serious', 'critical'] as const;

export interface CpuReading extends ChipReading {
  readonly cores: Reading;
  /** The cgroup's quota. */
  readonly limitCores: Reading;
  readonly ioWait: Reading;
  /** The share of time in which some task waited for a core. */
  readonly stall: Reading;
  /** A browser's verdict on load and heat together. */
  readonly pressure: Reading<(typeof PRESSURE_STATES)[number]>;
}

export interface MemoryReading {
  readonly totalBytes: Reading;
  /** The cgroup's limit. */
  readonly limitBytes: Reading;
  /** Within that limit, counting caches that can be dropped as free. */
  readonly availableBytes: Reading;
  readonly utilization: Reading;
  /** The share of time in which some task waited for memory. */
  readonly stall: Reading;
}

export interface GpuReading extends ChipReading {
  readonly name: string;
  readonly pciBusId: Reading<string>;
  readonly memoryClockMHz: Reading;
  readonly memory: Reading<{ readonly totalBytes: number; readonly usedBytes: number; readonly freeBytes: number }>;
  /** The power supply has told the card to slow down, which unlike its own cap is not normal under load. */
  readonly powerBraked: Reading<boolean>;
}

export interface Battery {
  readonly level: number;
  readonly discharging: boolean;
}

export interface HostReading {
  readonly cpu: CpuReading;
  readonly memory: MemoryReading;
  readonly ambientC: Reading;
  readonly battery: Reading<Battery>;
}

/** Calls come one at a time and never reject. Rates cover the time since the call before. */
export interface Sensors {
  readHost(): Promise<HostReading>;
  /** Apart from the host, since asking wakes a sleeping card. */
  readGpus(): Promise<Reading<readonly GpuReading[]>>;
  /** Stops anything that watches between readings. The next reading starts it again. */
  rest?(): void;
}

export type OpenSensors = () => Promise<Sensors>;

export function absentChip(reason: string): Record<keyof ChipReading, Absent> {
  const absent = new Absent(reason);
  // biome-ignore format: a list of names
  return {
    utilization: absent, clockMHz: absent, temperatureC: absent, throttleC: absent, shutdownC: absent,
    watts: absent, limitWatts: absent, volts: absent, energyJoules: absent, fanRunning: absent,
    thermalThrottled: absent, powerThrottled: absent, powerState: absent, powerStates: absent,
  };
}

/** For a platform to lay what it can read over. */
export function absentHost(reason: string): HostReading {
  const absent = new Absent(reason);
  return {
    cpu: { ...absentChip(reason), cores: absent, limitCores: absent, ioWait: absent, stall: absent, pressure: absent },
    memory: { totalBytes: absent, limitBytes: absent, availableBytes: absent, utilization: absent, stall: absent },
    ambientC: absent,
    battery: absent,
  };
}

export const NO_BATTERY = 'there is no battery';

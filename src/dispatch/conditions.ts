/** What the dispatcher is told about the machine's state. Whoever reads the sensors supplies it. */
import type { DeviceInfo } from '../devices/device.ts';
import type { Profile } from '../tune/profile.ts';

export type ThermalState = 'normal' | 'elevated' | 'critical' | 'unknown';

export interface PowerDraw {
  readonly idleWatts: number;
  readonly busyWatts: number;
  /** Learned from an energy counter, or else an estimate. */
  readonly isMeasured: boolean;
}

export interface ChipConditions {
  readonly thermal: ThermalState;
  /** Only the figures that a counter or driver gave. */
  readonly power?: Partial<Omit<PowerDraw, 'isMeasured'>>;
  /** Memory that no process is using. */
  readonly freeBytes?: number;
}

export interface Conditions {
  readonly onBattery: boolean;
  readonly powerConstrained: boolean;
  /** The share of host memory in use, or of the container's limit. */
  readonly memoryPressure: number;
  /** The chip behind each device, by the device's id: two cards of one model have the same `DeviceInfo.chip`. */
  readonly chips: Readonly<Record<string, ChipConditions>>;
}

export const UNKNOWN_CONDITIONS: Conditions = {
  onBattery: false,
  powerConstrained: false,
  memoryPressure: 0,
  chips: {},
};

/** Typical of server and desktop parts: a package's rated power shared among its cores, and a mid-range card. */
const ESTIMATED_CORE = { idleWatts: 2, busyWatts: 8 };
const ESTIMATED_ACCELERATOR = { idleWatts: 25, busyWatts: 200 };

/** What this process has learned comes first, then the profile. `info` is absent for a device that has not been opened. */
export function powerOf(info: DeviceInfo | undefined, { load }: Profile, conditions: Conditions): PowerDraw {
  const cores = info?.chip === 'host' ? (info.hardware.computeUnits ?? 1) : 0;
  const guess = cores
    ? { idleWatts: cores * ESTIMATED_CORE.idleWatts, busyWatts: cores * ESTIMATED_CORE.busyWatts }
    : ESTIMATED_ACCELERATOR;
  const learned = info && conditions.chips[info.id]?.power;
  const idleWatts = learned?.idleWatts ?? load?.idleWatts ?? guess.idleWatts;
  const measuredWatts = learned?.busyWatts ?? load?.busyWatts;
  const busyWatts = Math.max(idleWatts, measuredWatts ?? idleWatts + guess.busyWatts - guess.idleWatts);
  return { idleWatts, busyWatts, isMeasured: measuredWatts !== undefined };
}

/** The draw of a chip of which the share `effort` is at work. */
export function wattsAt({ idleWatts, busyWatts }: PowerDraw, effort: number): number {
  return idleWatts + effort * (busyWatts - idleWatts);
}

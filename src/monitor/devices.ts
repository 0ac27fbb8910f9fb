/** A device as users see it: what its driver says, what was measured, and what its sensors give. */
import { ArgumentError } from '../core/errors.ts';
import type { DeviceInfo } from '../devices/device.ts';
import type { ThermalState } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import {
  Absent,
  derive,
  type Explained,
  isPresent,
  orAbsent,
  type Reading,
  type Settled,
  settle,
} from '../sensors/reading.ts';
import { absentChip, type ChipReading, type PowerState } from '../sensors/sensors.ts';
import type { Profile } from '../tune/profile.ts';
import type { Machine } from './machine.ts';

interface Sensed {
  readonly thermal: Pick<ChipReading, 'temperatureC' | 'throttleC' | 'shutdownC'> & {
    readonly state: ThermalState;
    readonly idleC: Reading;
    /** After two seconds of products, which a large cooler takes longer than to level off. */
    readonly loadC: Reading;
    readonly celsiusPerWatt: Reading;
  };
  readonly power: Pick<ChipReading, 'watts' | 'limitWatts' | 'volts'> & {
    readonly idleWatts: Reading;
    /** Under sustained f32 products, as are the next two. */
    readonly peakWatts: Reading;
    readonly loadClockMHz: Reading;
    readonly flopsPerJoule: Reading;
    readonly state: Reading<string>;
    readonly states: Reading<readonly PowerState[]>;
  };
}

export interface DeviceDescription
  extends Pick<DeviceInfo, 'id' | 'kind' | 'name' | 'driver' | 'software' | 'memoryBytes' | 'hardware'>,
    Settled<Sensed>,
    Explained {
  readonly profile: Profile;
}

export interface PowerTarget {
  /** The f32 rate wanted, or else its share of the device's peak. */
  readonly flopsPerSecond?: number;
  readonly shareOfPeak?: number;
}

export interface PowerAdvice {
  /** `null` when no state is known to meet the target. */
  readonly state: string | null;
  /** The lowest clock of that state that meets it. */
  readonly clockMHz: number | null;
  readonly estimatedFlopsPerSecond: number | null;
  readonly reason: string;
}

function sensedOf(seat: Seat, machine: Machine): Sensed {
  const chip = machine.chipOf(seat);
  const reading = chip?.reading ?? absentChip(`no sensor is known for ${seat.id}`);
  const { temperatureC, throttleC, shutdownC, watts, limitWatts, volts } = reading;
  const profiled = (name: keyof NonNullable<Profile['load']>, sensor: Reading): Reading =>
    seat.profile.load?.[name] ?? derive(sensor, () => new Absent('it could not be measured under load'));
  const [idleC, loadC] = [profiled('idleC', temperatureC), profiled('busyC', temperatureC)];
  const [idleWatts, peakWatts] = [profiled('idleWatts', watts), profiled('busyWatts', watts)];
  const rise = (low: Reading, high: Reading): Reading =>
    derive(low, (from) => derive(high, (to) => (to > from ? to - from : new Absent('it did not rise under load'))));
  const celsiusPerWatt = derive(rise(idleC, loadC), (celsius) =>
    derive(rise(idleWatts, peakWatts), (drawn) => celsius / drawn),
  );
  return {
    thermal: {
      state: chip?.thermal ?? seat.device.network?.().worker.thermal ?? 'unknown',
      ...{ temperatureC, idleC, loadC, throttleC, shutdownC, celsiusPerWatt },
    },
    power: {
      ...{ watts, idleWatts, peakWatts, limitWatts, volts },
      loadClockMHz: profiled('busyClockMHz', reading.clockMHz),
      flopsPerJoule: profiled('flopsPerJoule', watts),
      state: reading.powerState,
      states: reading.powerStates,
    },
  };
}

export function describeDevice(seat: Seat, machine: Machine): DeviceDescription {
  const { id, kind, name, driver, software, memoryBytes, hardware } = seat.device.info;
  const facts = Object.entries(hardware).map(([key, value]) => [key, orAbsent(value, `${kind} does not report it`)]);
  const sensed = settle({ hardware: Object.fromEntries(facts), ...sensedOf(seat, machine) });
  return { id, kind, name, driver, software, memoryBytes, profile: structuredClone(seat.profile), ...sensed };
}

export function checkTarget(target: PowerTarget): void {
  const given = [target?.flopsPerSecond, target?.shareOfPeak].filter((figure) => figure !== undefined);
  if (given.length === 1 && Number.isFinite(given[0]) && given[0] > 0) return;
  throw new ArgumentError(
    `recommendPowerState: give either flopsPerSecond or shareOfPeak, above 0, not ${JSON.stringify(target)}`,
  );
}

/** No state can be tried without changing a setting, so the peak is scaled by the clock. */
export function advisePowerState(seat: Seat, machine: Machine, target: PowerTarget): PowerAdvice {
  const { states, loadClockMHz } = sensedOf(seat, machine).power;
  const none = { state: null, clockMHz: null, estimatedFlopsPerSecond: null };
  if (!isPresent(states)) return { ...none, reason: states.reason };
  const peak = seat.profile.flopsPerSecond.f32;
  const share = target.shareOfPeak ?? (target.flopsPerSecond as number) / peak;
  const peakClockMHz = isPresent(loadClockMHz) ? loadClockMHz : states[0].maxClockMHz;
  const neededMHz = Math.ceil(share * peakClockMHz);
  const state = share <= 1 ? states.findLast(({ maxClockMHz }) => maxClockMHz >= neededMHz) : undefined;
  if (!state) return { ...none, reason: `the target is ${share.toPrecision(3)} times the peak of ${seat.id}` };
  const clockMHz = Math.max(neededMHz, state.minClockMHz);
  return {
    state: state.name,
    clockMHz,
    estimatedFlopsPerSecond: peak * Math.min(1, clockMHz / peakClockMHz),
    reason: `estimated by scaling the f32 peak from ${Math.round(peakClockMHz)} MHz`,
  };
}

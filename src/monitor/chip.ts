/** One piece of silicon over time: its latest reading, its thermal state, what it draws, and the events it raises. */
import type { ChipConditions, ThermalState } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import { Counter } from '../sensors/counter.ts';
import { clampShare, isPresent, valueIn } from '../sensors/reading.ts';
import type { ChipReading } from '../sensors/sensors.ts';
import type { EventLog, SensorEventType } from './events.ts';
import { Meter } from './meter.ts';
import { isHot, nextThermalState } from './thermal.ts';

/** Smaller changes are routine, and would crowd the history. */
const TREND_C = 5;
const SPIKE_RATIO = 1.3;
const LEAST_SPIKE_WATTS = 10;
/** A card at its power cap meets and leaves it many times a second, which counts as one spell. */
const THROTTLING_GAP_MS = 2000;

const THERMAL_ACTIONS: Partial<Record<ThermalState, string>> = {
  elevated: 'placement counts it as slower',
  critical: 'work goes to another device where one can serve',
};

interface Mark {
  readonly value: number;
  readonly atMs: number;
}

/** A seat's totals at the last reading, how much of that work had run by then, and the effort of the latest. */
type Tally = Readonly<Record<'busyMs' | 'effortMs' | 'doneMs' | 'effort', number>>;

export class Chip<Read extends ChipReading = ChipReading> {
  reading: Read;
  /** The open devices that run on it. */
  seats: readonly Seat[] = [];
  thermal: ThermalState = 'unknown';
  /** Of the latest interval, the share in which this runtime kept it busy, weighted by effort. */
  effortShare = 0;
  readonly #fallbackName: string;
  readonly #log: EventLog;
  readonly #counters = { clock: new Counter(), energy: new Counter() };
  readonly #tallies = new WeakMap<Seat, Tally>();
  readonly #marks: { celsius?: Mark; watts?: Mark } = {};
  readonly #throttledAtMs = { thermalThrottling: -Infinity, powerThrottling: -Infinity };
  #meter = new Meter();
  #isFanStarted = false;

  constructor(fallbackName: string, reading: Read, log: EventLog) {
    this.#fallbackName = fallbackName;
    this.reading = reading;
    this.#log = log;
  }

  get name(): string {
    return this.seats[0]?.id ?? this.#fallbackName;
  }

  /** As learned from this process's work, unless the user has given figures. */
  powerFor({ override, profile }: Seat): ChipConditions['power'] {
    if (override?.load) return undefined;
    return { idleWatts: this.#meter.idleWatts(profile.load?.idleWatts), busyWatts: this.#meter.busyWatts };
  }

  update(reading: Read, seats: readonly Seat[], nowMs: number): void {
    const before = { reading: this.reading, thermal: this.thermal };
    // A card idles higher once it is open.
    if (this.seats.length === 0 && seats.length > 0) this.#meter = new Meter();
    this.reading = reading;
    this.seats = seats;
    this.thermal = nextThermalState(this.thermal, reading);
    this.#learn(nowMs);
    this.#reportHeat(before.thermal, nowMs);
    this.#reportFan(before.reading);
    this.#reportPower(before.reading, nowMs);
    this.#reportThrottling('thermalThrottling', reading.thermalThrottled === true, nowMs);
    this.#reportThrottling('powerThrottling', reading.powerThrottled === true, nowMs);
  }

  /** Work is counted when it is launched, so what is still in flight may fill later intervals too. */
  #workDone(seat: Seat, intervalMs: number): { ms: number; effort: number } {
    const { busyMs, effortMs, queuedMs } = seat;
    const before = this.#tallies.get(seat) ?? { busyMs: 0, effortMs: 0, doneMs: 0, effort: 1 };
    const launchedMs = busyMs - before.busyMs;
    const effort = launchedMs > 0 ? clampShare((effortMs - before.effortMs) / launchedMs) : before.effort;
    const ms = Math.min(intervalMs, Math.max(0, busyMs - before.doneMs));
    this.#tallies.set(seat, { busyMs, effortMs, effort, doneMs: Math.max(before.doneMs + ms, busyMs - queuedMs) });
    return { ms, effort };
  }

  #learn(nowMs: number): void {
    const [watts, utilization] = [valueIn(this.reading.watts), valueIn(this.reading.utilization)];
    const ms = valueIn(this.#counters.clock.rise(nowMs)) ?? 0;
    const counted = valueIn(this.#counters.energy.rise(this.reading.energyJoules));
    const done = this.seats.map((seat) => this.#workDone(seat, ms));
    this.#meter.glance(watts, utilization);
    if (ms === 0) return;
    const busyShare = clampShare(done.reduce((sum, work) => sum + work.ms, 0) / ms);
    this.effortShare = clampShare(done.reduce((sum, work) => sum + work.ms * work.effort, 0) / ms);
    const joules = counted ?? (watts && (watts * ms) / 1000);
    // An interval with no draw is one in which the counter could not be followed.
    if (!joules) return;
    const interval = { ms, joules, busyShare, effortShare: this.effortShare, utilization };
    const workingWatts = this.#meter.add(interval, this.seats[0]?.profile.load?.idleWatts);
    if (workingWatts === undefined) return;
    this.seats.forEach(({ metered }, index) => {
      metered.busyMs += done[index].ms;
      metered.joules += (workingWatts * done[index].ms) / 1000;
    });
  }

  #reportHeat(before: ThermalState, nowMs: number): void {
    const celsius = valueIn(this.reading.temperatureC);
    const alert = {
      type: 'thermalAlert',
      device: this.name,
      reason: celsius === undefined ? this.thermal : `${this.thermal} at ${celsius} °C`,
      action: this.seats.length > 0 ? THERMAL_ACTIONS[this.thermal] : null,
    } as const;
    if (this.thermal !== before) this.#log.track(false, alert);
    this.#log.track(isHot(this.thermal), { ...alert, action: alert.action ?? null });

    const mark = this.#marks.celsius;
    if (celsius === undefined || (mark && Math.abs(celsius - mark.value) < TREND_C)) return;
    this.#marks.celsius = { value: celsius, atMs: nowMs };
    if (mark)
      this.#change(celsius > mark.value ? 'temperatureRising' : 'temperatureFalling', mark, celsius, '°C', nowMs);
  }

  #reportFan(before: ChipReading): void {
    this.#isFanStarted = this.reading.fanRunning === true && (this.#isFanStarted || before.fanRunning === false);
    this.#log.track(this.#isFanStarted, { type: 'fanStart', device: this.name, reason: 'the fan began to turn' });
  }

  #reportPower(before: ChipReading, nowMs: number): void {
    const [from, to] = [before.powerState, this.reading.powerState];
    if (isPresent(from) && isPresent(to) && from !== to)
      this.#log.note({ type: 'powerStateChange', device: this.name, reason: `from ${from} to ${to}` });

    const [mark, watts] = [this.#marks.watts, valueIn(this.reading.watts)];
    this.#marks.watts = watts === undefined ? undefined : { value: watts, atMs: nowMs };
    if (!mark || watts === undefined) return;
    const [low, high] = [Math.min(watts, mark.value), Math.max(watts, mark.value)];
    if (high >= SPIKE_RATIO * low && high - low >= LEAST_SPIKE_WATTS)
      this.#change(watts > mark.value ? 'powerSpike' : 'powerDrop', mark, watts, 'W', nowMs);
  }

  #reportThrottling(type: 'thermalThrottling' | 'powerThrottling', isThrottled: boolean, nowMs: number): void {
    if (isThrottled) this.#throttledAtMs[type] = nowMs;
    const isThermal = type === 'thermalThrottling';
    this.#log.track(nowMs - this.#throttledAtMs[type] < THROTTLING_GAP_MS, {
      type,
      device: this.name,
      reason: `the chip slowed itself ${isThermal ? 'to cool down' : 'to keep within its power limit'}`,
      action: (isThermal && this.seats.length > 0 && THERMAL_ACTIONS.critical) || null,
    });
  }

  #change(type: SensorEventType, from: Mark, to: number, unit: string, nowMs: number): void {
    const reason = `from ${Math.round(from.value)} to ${Math.round(to)} ${unit}`;
    this.#log.note({ type, device: this.name, reason }, Math.round(nowMs - from.atMs));
  }
}

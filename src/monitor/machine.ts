/** The state of the whole machine, as of the latest readings. It reads nothing and keeps no time itself. */
import { chipNamed } from '../devices/chip.ts';
import type { DeviceInfo } from '../devices/device.ts';
import { powerOf, UNKNOWN_CONDITIONS, wattsAt } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { Engine } from '../runtime/engine.ts';
import { Absent, combine, derive, isPresent, type Reading, valueIn } from '../sensors/reading.ts';
import { absentHost, type CpuReading, type GpuReading, type HostReading } from '../sensors/sensors.ts';
import { Chip } from './chip.ts';
import type { EventLog } from './events.ts';

/** The shares of the budget at which the alert begins and ends. Pacing holds the draw near the budget itself. */
const BUDGET_SHARES = { begins: 0.9, ends: 0.8 };
/** A miss of the budget is corrected over this long, however often it is read. Sooner would overshoot, as drivers average. */
const CORRECTION_MS = 600;
const LOW_BATTERY = 0.2;
const NOT_READ = 'the sensors have not been read';

/** Drivers differ in the width of the domain. */
const slotOf = (pciBusId: string): string => pciBusId.replace(/^0+/, '');

/** By PCI address, or for an API that gives none, by a name that only one card has. */
function isOnCard({ pciBusId, chip }: DeviceInfo, card: GpuReading, cards: readonly GpuReading[]): boolean {
  if (pciBusId && isPresent(card.pciBusId)) return slotOf(pciBusId) === slotOf(card.pciBusId);
  return chip === chipNamed(card.name) && cards.filter(({ name }) => name === card.name).length === 1;
}

export class Machine {
  host: HostReading = absentHost(NOT_READ);
  readonly cpu: Chip<CpuReading>;
  gpus: Reading<Chip<GpuReading>[]> = new Absent(NOT_READ);
  isNearBudget = false;
  #updatedAtMs = -Infinity;
  readonly #engine: Engine;
  readonly #log: EventLog;

  constructor(engine: Engine, log: EventLog) {
    this.#engine = engine;
    this.#log = log;
    this.cpu = new Chip('cpu', this.host.cpu, log);
  }

  get cards(): readonly Chip<GpuReading>[] {
    return valueIn(this.gpus) ?? [];
  }

  get chips(): Chip[] {
    return [this.cpu, ...this.cards];
  }

  chipOf(seat: Seat): Chip | undefined {
    return this.chips.find(({ seats }) => seats.includes(seat));
  }

  /** The sum over the chips that have such a meter. */
  metered(figure: 'watts' | 'energyJoules'): Reading {
    const readings = this.chips.map(({ reading }) => reading[figure]);
    return combine(readings, (a, b) => a + b, NOT_READ);
  }

  /** What the budget covers: the host and the open cards. A chip with no meter counts by how busy we keep it. */
  get budgetedWatts(): number {
    const drawOf = ({ reading, seats: [seat], effortShare }: Chip): number => {
      if (isPresent(reading.watts) || !seat) return valueIn(reading.watts) ?? 0;
      return wattsAt(powerOf(seat.device.info, seat.profile, UNKNOWN_CONDITIONS), effortShare);
    };
    const covered = this.chips.filter((chip) => chip === this.cpu || chip.seats.length > 0);
    return covered.reduce((sum, chip) => sum + drawOf(chip), 0);
  }

  get isPowerConstrained(): boolean {
    const battery = valueIn(this.host.battery);
    const isBatteryLow = battery?.discharging === true && battery.level <= LOW_BATTERY;
    return this.isNearBudget || isBatteryLow || this.cards.some(({ reading }) => reading.powerBraked === true);
  }

  /** `gpus` is left out when they were not read. */
  update(host: HostReading, gpus: Reading<readonly GpuReading[]> | undefined, nowMs: number): void {
    const seatsWhere = (isOn: (info: DeviceInfo) => boolean): Seat[] =>
      this.#engine.fleet.seats.filter(({ device }) => isOn(device.info));
    this.host = host;
    this.cpu.update(
      host.cpu,
      seatsWhere(({ chip }) => chip === 'host'),
      nowMs,
    );
    const follow = (card: GpuReading, index: number, cards: readonly GpuReading[]): Chip<GpuReading> => {
      const chip = this.cards[index] ?? new Chip(`gpu:${index}`, card, this.#log);
      const seats = seatsWhere((info) => info.kind !== 'remote' && isOnCard(info, card, cards));
      chip.update(card, seats, nowMs);
      return chip;
    };
    if (gpus) this.gpus = derive(gpus, (cards) => cards.map(follow));
    this.#checkBudget(nowMs - this.#updatedAtMs);
    this.#updatedAtMs = nowMs;
  }

  #checkBudget(elapsedMs: number): void {
    const { powerBudgetWatts = Infinity } = this.#engine.options;
    const watts = this.budgetedWatts;
    const isMetered = this.chips.every(({ seats, reading }) => seats.length === 0 || isPresent(reading.watts));
    this.#engine.governor.noteDraw((watts / powerBudgetWatts) ** Math.min(1, elapsedMs / CORRECTION_MS));
    this.isNearBudget = watts > powerBudgetWatts * BUDGET_SHARES[this.isNearBudget ? 'ends' : 'begins'];
    this.#log.track(this.isNearBudget, {
      type: 'budgetAlert',
      device: 'machine',
      reason: `${isMetered ? '' : 'an estimated '}${Math.round(watts)} W against a budget of ${powerBudgetWatts} W`,
      action: 'work is paced, and the auto strategy favours energy',
    });
  }
}

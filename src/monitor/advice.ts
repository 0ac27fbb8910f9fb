/** Tells the dispatcher about the machine. Each telling voids its cached decisions, so small changes are kept back. */
import type { ChipConditions, Conditions } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { Engine } from '../runtime/engine.ts';
import { valueIn } from '../sensors/reading.ts';
import type { Machine } from './machine.ts';

/** Changes below these would rarely alter a placement. */
const MATERIAL = { memoryPressure: 0.02, wattsRatio: 0.15, freeRatio: 0.05 };

function heldBytes(seats: readonly Seat[]): number {
  return seats.reduce((sum, { space }) => sum + space.usedBytes + space.pooledBytes, 0);
}

/** What each seat holds now. Taken before a reading, since the reading may still count what is freed meanwhile. */
export function holdings(seats: readonly Seat[]): Map<Seat, number> {
  return new Map(seats.map((seat) => [seat, heldBytes([seat])]));
}

function chipConditions(machine: Machine, seat: Seat, heldBefore: Map<Seat, number> | undefined): ChipConditions {
  const chip = machine.chipOf(seat);
  const power = chip?.powerFor(seat);
  if (!heldBefore) return { thermal: 'unknown', power };
  const thermal = chip?.thermal ?? 'unknown';
  const card = machine.cards.find((other) => other === chip);
  const memory = card && valueIn(card.reading.memory);
  // A device that claims much more than the card has, as an integrated one does, also draws on the host's memory.
  if (!card || !memory || seat.device.info.memoryBytes > 1.25 * memory.totalBytes) return { thermal, power };
  const { seats } = card;
  const earlierBytes = seats.reduce((sum, other) => sum + (heldBefore.get(other) ?? 0), 0);
  const roomBytes = memory.freeBytes + Math.max(earlierBytes, heldBytes(seats));
  return {
    thermal,
    power,
    // What we allocate and free between readings counts at once, or memory that we gave back would look taken.
    get freeBytes(): number {
      return Math.max(0, roomBytes - heldBytes(seats));
    },
  };
}

function differs(a: number | undefined, b: number | undefined, ratio: number): boolean {
  return a === undefined || b === undefined ? a !== b : Math.abs(a - b) > ratio * Math.max(a, b);
}

function isMaterial(before: Conditions, after: Conditions): boolean {
  const hasChanged = (key: string): boolean => {
    const [old, fresh]: (ChipConditions | undefined)[] = [before.chips[key], after.chips[key]];
    return (
      (old?.thermal ?? 'unknown') !== (fresh?.thermal ?? 'unknown') ||
      differs(old?.power?.idleWatts, fresh?.power?.idleWatts, MATERIAL.wattsRatio) ||
      differs(old?.power?.busyWatts, fresh?.power?.busyWatts, MATERIAL.wattsRatio) ||
      differs(old?.freeBytes, fresh?.freeBytes, MATERIAL.freeRatio)
    );
  };
  return (
    before.onBattery !== after.onBattery ||
    before.powerConstrained !== after.powerConstrained ||
    Math.abs(before.memoryPressure - after.memoryPressure) > MATERIAL.memoryPressure ||
    Object.keys({ ...before.chips, ...after.chips }).some(hasChanged)
  );
}

/** Without `heldBefore`, no further reading is coming: only what stays true is told, so that nothing stale bars a device. */
export function advise({ dispatcher, fleet }: Engine, machine: Machine, heldBefore?: Map<Seat, number>): void {
  const conditions: Conditions = {
    onBattery: valueIn(machine.host.battery)?.discharging ?? false,
    powerConstrained: heldBefore !== undefined && machine.isPowerConstrained,
    memoryPressure: (heldBefore && valueIn(machine.host.memory.utilization)) ?? 0,
    chips: Object.fromEntries(fleet.seats.map((seat) => [seat.id, chipConditions(machine, seat, heldBefore)])),
  };
  if (isMaterial(dispatcher.conditions, conditions)) dispatcher.conditions = conditions;
}

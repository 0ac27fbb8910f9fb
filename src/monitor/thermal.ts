import type { ThermalState } from '../dispatch/conditions.ts';
import { isPresent, valueIn } from '../sensors/reading.ts';
import type { ChipReading } from '../sensors/sensors.ts';

const DEFAULT_THRESHOLDS_C = { elevatedC: 60, criticalC: 80 };
/** How far below a chip's own throttling point each state begins: sooner spares the chip, later keeps it in use. */
const MARGINS_C = { elevated: 12, critical: 2 };
/** A state is left only this far below where it began, so that a wavering reading does not move work to and fro. */
const HYSTERESIS_C = 3;

export function thresholdsOf({ throttleC }: Pick<ChipReading, 'throttleC'>): typeof DEFAULT_THRESHOLDS_C {
  if (!isPresent(throttleC)) return DEFAULT_THRESHOLDS_C;
  return { elevatedC: throttleC - MARGINS_C.elevated, criticalC: throttleC - MARGINS_C.critical };
}

export function isHot(state: ThermalState): boolean {
  return state === 'elevated' || state === 'critical';
}

export function nextThermalState(before: ThermalState, reading: ChipReading): ThermalState {
  if (reading.thermalThrottled === true) return 'critical';
  const celsius = valueIn(reading.temperatureC);
  if (celsius === undefined) return 'unknown';
  const { elevatedC, criticalC } = thresholdsOf(reading);
  if (celsius >= criticalC - (before === 'critical' ? HYSTERESIS_C : 0)) return 'critical';
  return celsius >= elevatedC - (isHot(before) ? HYSTERESIS_C : 0) ? 'elevated' : 'normal';
}

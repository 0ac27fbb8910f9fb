/** Readings in words, with a dash for one that is absent. */
import { figure } from './output.ts';

const DECIMAL = ['', 'k', 'M', 'G', 'T', 'P'];
const BINARY = ['', 'Ki', 'Mi', 'Gi', 'Ti'];

function prefixed(value: number | null, unit: string, base: number, prefixes: readonly string[]): string {
  if (value === null) return '-';
  const power = Math.min(Math.max(0, Math.floor(Math.log2(value) / Math.log2(base))), prefixes.length - 1);
  return `${figure(value / base ** power)} ${prefixes[power]}${unit}`;
}

export function scaled(value: number | null, unit: string): string {
  return prefixed(value, unit, 1000, DECIMAL);
}

export function bytes(value: number | null): string {
  return prefixed(value, 'B', 1024, BINARY);
}

export function whole(value: number | null, unit: string): string {
  return value === null ? '-' : `${Math.round(value)} ${unit}`;
}

export function percent(share: number | null): string {
  return share === null ? '-' : `${Math.round(100 * share)}%`;
}

export function joules(value: number): string {
  if (value >= 1) return scaled(value, 'J');
  return value >= 1e-3 ? `${figure(value * 1e3)} mJ` : `${figure(value * 1e6)} µJ`;
}

/** Local time, as in 2030-01-31 14:05. */
export function dateOf(at: number): string {
  return new Date(at).toLocaleString('sv-SE', { dateStyle: 'short', timeStyle: 'short' });
}

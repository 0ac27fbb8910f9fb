/** A figure that a sensor gave, or the reason why it gave none. */

export class Absent {
  readonly reason: string;

  constructor(reason: string) {
    this.reason = reason;
  }
}

export type Reading<T = number> = T | Absent;

/** Readings as users see them, with `null` for each absent one. */
export type Settled<T> = T extends Absent
  ? null
  : T extends object
    ? { readonly [Key in keyof T]: Settled<T[Key]> }
    : T;

export interface Explained {
  /** Why each `null` is one, by its path, such as `cpu.temperatureC`. */
  readonly unavailable: Readonly<Record<string, string>>;
}

export function isPresent<T>(reading: Reading<T>): reading is T {
  return !(reading instanceof Absent);
}

export function valueIn<T>(reading: Reading<T>): T | undefined {
  return isPresent(reading) ? reading : undefined;
}

export function orAbsent<T>(value: T | null | undefined, reason: string): Reading<T> {
  return value ?? new Absent(reason);
}

/** What follows from a reading is absent when it is, and for the same reason. */
export function derive<T, U>(reading: Reading<T>, compute: (value: T) => Reading<U>): Reading<U> {
  return isPresent(reading) ? compute(reading) : reading;
}

/** Joins those that are present. With none, the first one's reason stands, or else `reason`. */
export function combine<T>(readings: readonly Reading<T>[], join: (a: T, b: T) => T, reason: string): Reading<T> {
  const values = readings.filter((reading) => isPresent<T>(reading));
  return values.length > 0 ? values.reduce((a, b) => join(a, b)) : (readings[0] ?? new Absent(reason));
}

export function settle<T extends object>(readings: T): Settled<T> & Explained {
  const unavailable: Record<string, string> = {};
  const visit = (value: unknown, path: readonly string[]): unknown => {
    if (value instanceof Absent) {
      unavailable[path.join('.')] = value.reason;
      return null;
    }
    if (typeof value !== 'object' || value === null) return value;
    if (Array.isArray(value)) return value.map((item, index) => visit(item, [...path, String(index)]));
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, visit(item, [...path, key])]));
  };
  return { ...(visit(readings, []) as Settled<T>), unavailable };
}

export function clampShare(share: number): number {
  return Math.min(1, Math.max(0, share));
}

/** What a runtime has done. The launch path keeps only counters and a ring; the sums are made here, on request. */
import { type PowerDraw, powerOf, wattsAt } from '../dispatch/conditions.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { Engine } from '../runtime/engine.ts';
import type { Execution } from '../tune/history.ts';
import { quantile } from '../tune/samples.ts';

export interface DeviceStats {
  readonly operations: number;
  readonly busyMs: number;
  /** Its busy time over the runtime's age. */
  readonly utilization: number;
  /** What its chip drew in that time: by a `counter` and the draw learned from it, or else an `estimate`. */
  readonly joules: number;
  readonly energyBasis: 'counter' | 'estimate';
}

export interface MemoryStats {
  readonly usedBytes: number;
  /** Free, and held for reuse. */
  readonly pooledBytes: number;
  readonly peakBytes: number;
}

export interface Stats {
  /** Fused steps launched. */
  readonly operations: number;
  /** The mean is over all of them and the percentiles over `executions`, by prediction where one was not timed. */
  readonly time: Readonly<Record<'meanMs' | 'p50Ms' | 'p95Ms' | 'p99Ms', number | null>> & {
    readonly busyMs: number;
    readonly tuningMs: number;
    /** Waiting for the power budget. */
    readonly pacedMs: number;
  };
  /** The host's is under `cpu`. */
  readonly memory: Readonly<Record<string, MemoryStats>>;
  readonly energy: { readonly joules: number; readonly basis: DeviceStats['energyBasis'] };
  readonly devices: Readonly<Record<string, DeviceStats>>;
  readonly transfers: Readonly<Record<'uploadedBytes' | 'downloadedBytes' | 'savedBytes' | 'estimatedSavedMs', number>>;
  /** The last 1,000, oldest first. */
  readonly executions: readonly Execution[];
}

type Account = Omit<DeviceStats, 'utilization'>;

const EMPTY: Account = { operations: 0, busyMs: 0, joules: 0, energyBasis: 'counter' };

function sum(a: Account, b: Account): Account {
  const isEstimate = [a, b].some(({ energyBasis, busyMs }) => energyBasis === 'estimate' && busyMs > 0);
  return {
    operations: a.operations + b.operations,
    busyMs: a.busyMs + b.busyMs,
    joules: a.joules + b.joules,
    energyBasis: isEstimate || a.busyMs + b.busyMs === 0 ? 'estimate' : 'counter',
  };
}

/** Carries each device's totals across its closing and reopening. */
export class Ledger {
  readonly #engine: Engine;
  readonly #startMs = performance.now();
  readonly #open = new Map<Seat, PowerDraw>();
  readonly #closed = new Map<string, Account>();

  constructor(engine: Engine) {
    this.#engine = engine;
  }

  /** Call when a device opens, and before and after one closes. */
  settle(): void {
    const { fleet, dispatcher } = this.#engine;
    for (const seat of fleet.seats)
      this.#open.set(seat, powerOf(seat.device.info, seat.profile, dispatcher.conditions));
    for (const [seat, account] of this.#openAccounts()) {
      if (fleet.seats.includes(seat)) continue;
      this.#closed.set(seat.id, sum(this.#closed.get(seat.id) ?? EMPTY, account));
      this.#open.delete(seat);
    }
  }

  stats(): Stats {
    this.settle();
    const { history, memory, fleet, tuner, governor } = this.#engine;
    const accounts = new Map(this.#closed);
    for (const [{ id }, account] of this.#openAccounts()) accounts.set(id, sum(accounts.get(id) ?? EMPTY, account));
    const total = [...accounts.values()].reduce(sum, sum(EMPTY, EMPTY));
    const ageMs = performance.now() - this.#startMs;
    const executions = history.list();
    const times = executions.map(({ measuredMs, predictedMs }) => measuredMs ?? predictedMs);
    const [p50Ms, p95Ms, p99Ms] = [0.5, 0.95, 0.99].map((share) => quantile(times, share) ?? null);
    const meanMs = total.operations > 0 ? total.busyMs / total.operations : null;
    const spaces = [memory.host, ...fleet.seats.map(({ space }) => space)];
    const { uploadedBytes, downloadedBytes, savedBytes, savedMs } = memory.traffic;
    return {
      operations: history.count,
      time: {
        meanMs,
        p50Ms,
        p95Ms,
        p99Ms,
        busyMs: total.busyMs,
        tuningMs: tuner.backgroundMs,
        pacedMs: governor.pacedMs,
      },
      memory: Object.fromEntries(
        spaces.map(({ id, usedBytes, pooledBytes, peakBytes }) => [id, { usedBytes, pooledBytes, peakBytes }]),
      ),
      energy: { joules: total.joules, basis: total.energyBasis },
      devices: Object.fromEntries(
        [...accounts].map(([id, account]) => [id, { ...account, utilization: Math.min(1, account.busyMs / ageMs) }]),
      ),
      transfers: { uploadedBytes, downloadedBytes, savedBytes, estimatedSavedMs: savedMs },
      executions,
    };
  }

  #openAccounts(): [Seat, Account][] {
    return [...this.#open].map(([seat, power]) => {
      const { launches, busyMs, effortMs, metered } = seat;
      const unmeteredMs = Math.max(0, busyMs - metered.busyMs);
      const joules = metered.joules + (wattsAt(power, effortMs / busyMs || 0) * unmeteredMs) / 1000;
      const energyBasis = power.isMeasured || metered.busyMs > unmeteredMs ? 'counter' : 'estimate';
      return [seat, { operations: launches, busyMs, joules, energyBasis }];
    });
  }
}

/** The latest launches, kept in a ring so that noting one allocates nothing. */
import { type Candidate, candidateName } from '../kernels/program.ts';
import type { Binding } from './binding.ts';
import type { Workload } from './workload.ts';

export const EXECUTIONS_KEPT = 1000;

export interface Execution {
  readonly ops: readonly string[];
  readonly device: string;
  readonly kernel: string;
  /** When it was launched, on the clock of `performance.now()`. Tiny launches share a recent reading of it. */
  readonly startMs: number;
  readonly predictedMs: number;
  /** `null` for a launch that was not timed: short ones are only sampled. */
  readonly measuredMs: number | null;
  readonly workload: Workload;
}

export class History {
  /** Launches ever noted. */
  count = 0;
  readonly #bindings = new Array<Binding | undefined>(EXECUTIONS_KEPT).fill(undefined);
  readonly #candidates = new Array<Candidate | undefined>(EXECUTIONS_KEPT).fill(undefined);
  readonly #startMs = new Float64Array(EXECUTIONS_KEPT);
  readonly #predictedMs = new Float64Array(EXECUTIONS_KEPT);
  readonly #measuredMs = new Float64Array(EXECUTIONS_KEPT);

  /** Returns a ticket for `measured`. */
  note(binding: Binding, startMs: number): number {
    const slot = this.count % EXECUTIONS_KEPT;
    this.#bindings[slot] = binding;
    this.#candidates[slot] = binding.candidate;
    this.#startMs[slot] = startMs;
    this.#predictedMs[slot] = binding.expectedMs;
    this.#measuredMs[slot] = -1;
    return this.count++;
  }

  measured(ticket: number, ms: number): void {
    if (this.count - ticket <= EXECUTIONS_KEPT) this.#measuredMs[ticket % EXECUTIONS_KEPT] = ms;
  }

  /** Oldest first. */
  list(): Execution[] {
    const length = Math.min(this.count, EXECUTIONS_KEPT);
    return Array.from({ length }, (_, index) => {
      const slot = (this.count - length + index) % EXECUTIONS_KEPT;
      const { job, station } = this.#bindings[slot] as Binding;
      return {
        ops: job.ops,
        device: station.id,
        kernel: candidateName(this.#candidates[slot] as Candidate),
        startMs: this.#startMs[slot],
        predictedMs: this.#predictedMs[slot],
        measuredMs: this.#measuredMs[slot] < 0 ? null : this.#measuredMs[slot],
        workload: job.workload,
      };
    });
  }
}

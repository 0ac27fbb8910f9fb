/** The work on a context's stream. Launches are held back until the current task ends, to be recognised as a sequence. */
import { messageOf } from '../../core/errors.ts';
import { type Awaitable, andThen } from '../../core/pacing.ts';
import type { Context } from './context.ts';
import { GraphCache } from './graphs.ts';
import type { CudaRoutine, Run } from './routine.ts';

/** Longer batches make fewer graphs; shorter ones start the card sooner. */
const MAX_BATCH = 24;
const EVENT_WITH_TIMING = 0;

interface Timing {
  readonly start: number;
  readonly end: number;
  report(ms: number): void;
}

export class Queue {
  /** Counts the work given to the stream, so that a buffer can say when it was last used. */
  issued = 0;
  /** All work up to this count is known to be done. */
  completed = 0;
  readonly #context: Context;
  readonly #graphs: GraphCache;
  /** Routines that the driver has accepted, so that holding them back hides no refusal. */
  readonly #accepted = new WeakSet<CudaRoutine>();
  readonly #timings: Timing[] = [];
  readonly #spareTimers: number[] = [];
  #batch: Run[] = [];
  #discarded: number[] = [];
  #cleaning: Promise<void> | undefined;
  #isFlushScheduled = false;

  constructor(context: Context) {
    this.#context = context;
    this.#graphs = new GraphCache(context, (handle) => this.discard(handle));
  }

  /** Settles once what has been discarded so far is destroyed; `undefined` when it already is. */
  get cleaning(): Promise<void> | undefined {
    return this.#cleaning;
  }

  add(run: Run, onTimed?: (ms: number) => void): void {
    const { routine } = run;
    this.issued++;
    if (onTimed || !this.#accepted.has(routine)) {
      this.flush();
      if (onTimed) this.#startTimed(run, onTimed);
      else routine.start(run.addresses, run.scalars);
      if (routine.kernels.length > 0) this.#accepted.add(routine);
    } else if (this.#batch.push(run) >= MAX_BATCH) this.flush();
    else if (!this.#isFlushScheduled) {
      this.#isFlushScheduled = true;
      queueMicrotask(this.#flushLate);
    }
  }

  /** Enters the context, and gives the stream everything held back. */
  flush(): void {
    this.#context.enter();
    const runs = this.#batch;
    if (runs.length === 0) return;
    this.#batch = [];
    try {
      if (!this.#graphs.replay(runs)) for (const run of runs) run.routine.start(run.addresses, run.scalars);
    } catch (error) {
      // The callers have moved on, and whatever they queued next would read outputs that were never written.
      throw this.#context.lose(messageOf(error));
    }
  }

  finish(): Awaitable<void> {
    this.flush();
    const { issued } = this;
    return andThen(this.#context.wait(this.#context.mark(this.#context.stream)), () => this.reached(issued));
  }

  /** Notes that the work up to `count` is done. */
  reached(count: number): void {
    this.completed = Math.max(this.completed, count);
    this.#reportTimings();
  }

  /** Destroys an object once the work queued so far is done. The driver would wait for that itself, holding its lock. */
  discard(handle: number): void {
    this.#discarded.push(handle);
    this.#cleaning ??= this.#clean();
  }

  async #clean(): Promise<void> {
    // Whatever else the current task discards joins this round.
    await undefined;
    try {
      while (this.#discarded.length > 0) {
        const handles = this.#discarded;
        this.#discarded = [];
        await this.finish();
        await this.#context.destroy(handles);
      }
    } catch (error) {
      this.#context.lose(messageOf(error));
    }
    this.#cleaning = undefined;
  }

  readonly #flushLate = (): void => {
    this.#isFlushScheduled = false;
    try {
      if (this.#batch.length > 0) this.flush();
    } catch (error) {
      this.#context.lose(messageOf(error));
    }
  };

  #startTimed({ routine, addresses, scalars }: Run, report: (ms: number) => void): void {
    const context = this.#context;
    this.#reportTimings();
    const timer = (): number =>
      this.#spareTimers.pop() ?? context.create('cuEventCreate', 'cuEventDestroy_v2', EVENT_WITH_TIMING);
    const [start, end] = [timer(), timer()];
    context.check(context.api.cuEventRecord(start, context.stream), 'cuEventRecord');
    routine.start(addresses, scalars);
    context.check(context.api.cuEventRecord(end, context.stream), 'cuEventRecord');
    this.#timings.push({ start, end, report });
  }

  #reportTimings(): void {
    const context = this.#context;
    while (this.#timings.length > 0) {
      context.enter();
      if (!context.hasHappened(this.#timings[0].end)) return;
      const [{ start, end, report }] = this.#timings.splice(0, 1);
      const ms = new Float32Array(1);
      context.check(context.api.cuEventElapsedTime(ms, start, end), 'cuEventElapsedTime');
      this.#spareTimers.push(start, end);
      report(ms[0]);
    }
  }
}

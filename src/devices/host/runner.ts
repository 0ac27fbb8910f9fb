/**
 * Decides where a routine runs, from how long it took before. Brief serial work runs inline, even while the pool is
 * busy. Work that fits a slice of the event loop runs on the pool with the caller's help, and returns at once. The
 * rest, and whatever has never been timed, runs in the background, one job at a time.
 */
import { DeviceLostError } from '../../core/errors.ts';
import { type Awaitable, SLICE_MS } from '../../core/pacing.ts';
import type { DeviceBuffer } from '../device.ts';
import type { HostCode, HostRoutine } from './job.ts';

/** Below this, reading the clock twice would be a visible share of the work, so it is timed only on request. */
const UNTIMED_MS = 0.02;
/** Work on this few bytes cannot outlast a slice, so its first run need not pay for a trip to another thread. */
const SURELY_BRIEF_BYTES = 16_384;
/** The caller stays this long with a job that was expected to fit a slice. Longer saves hand-overs, but delays timers. */
const HOLD_MS = 1.5 * SLICE_MS;
/** One run can raise the expected time only by this factor, since it may just have been pre-empted. */
const MAX_GROWTH = 4;

/** Runs jobs (see `job.ts`). An inline job may run while a pooled one is in flight, so each has its own table. */
export interface Executor<Buffer, Code extends HostCode = HostCode> {
  addressOf(buffer: Buffer): number;
  /** Where to write the next inline job: at least `length` doubles. */
  inlineTable(length: number): Float64Array;
  /** Runs every task of that job on the calling thread, as thread 0. */
  runInline(routine: HostRoutine<Code>): void;
  /** Where to write the next pooled job. Neither this nor `runPooled` is called while one is in flight. */
  poolTable(length: number): Float64Array;
  /**
   * Runs that job on up to `routine.threads` threads. The caller may take part for about `holdMs`, which is 0 when a
   * single task could be long. If the job is not done by then, it goes on without holding the event loop.
   */
  runPooled(routine: HostRoutine<Code>, holdMs: number): Awaitable<void>;
}

type OnTimed = (ms: number) => void;

export class Runner<Buffer extends DeviceBuffer, Code extends HostCode = HostCode> {
  readonly #executor: Executor<Buffer, Code>;
  /** Settles after the last job that is in flight or waiting for the pool. */
  #tail: Promise<void> | undefined;
  /** The routine and buffers in flight. Threads know them only by address, which the garbage collector cannot see. */
  readonly #held = new Set<object>();
  #closed = false;

  constructor(executor: Executor<Buffer, Code>) {
    this.#executor = executor;
  }

  launch(
    routine: HostRoutine<Code>,
    buffers: readonly Buffer[],
    scalars: readonly number[],
    onTimed?: OnTimed,
  ): Awaitable<void> {
    if (this.#closed) throw new DeviceLostError('launch: the device is closed');
    if (routine.threads === 1 && routine.expectedMs < UNTIMED_MS && onTimed === undefined) {
      return this.#runInline(routine, buffers, scalars);
    }
    if (this.#belongsInline(routine, buffers)) {
      const start = performance.now();
      this.#runInline(routine, buffers, scalars);
      // A serial run says little about how long the pool would take.
      return record(routine, performance.now() - start, onTimed, routine.threads);
    }
    const run = (): Awaitable<void> => this.#runPooled(routine, buffers, scalars, onTimed);
    const running = this.#tail ? this.#tail.then(run) : run();
    if (running instanceof Promise) this.#enqueue(running);
    return running;
  }

  /** Holds the caller for as long as it takes. Only for executors that never need the event loop to finish a job. */
  launchBlocking(routine: HostRoutine<Code>, buffers: readonly Buffer[]): void {
    if (this.#closed) throw new DeviceLostError('launch: the device is closed');
    if (this.#tail) {
      this.#runInline(routine, buffers, []);
    } else {
      this.#write(this.#executor.poolTable(routine.template.length), routine, buffers, []);
      this.#executor.runPooled(routine, Number.POSITIVE_INFINITY);
    }
  }

  /** Waits for the jobs launched so far. Their failures are reported by their own launches. */
  finish(): Awaitable<void> {
    return this.#tail;
  }

  /** Refuses new launches, and waits for the earlier ones. */
  close(): Awaitable<void> {
    this.#closed = true;
    return this.#tail;
  }

  #belongsInline(routine: HostRoutine<Code>, buffers: readonly Buffer[]): boolean {
    if (routine.threads > 1 && this.#tail === undefined) return false;
    if (Number.isFinite(routine.expectedMs)) return routine.expectedMs * routine.threads <= SLICE_MS;
    return buffers.reduce((bytes, buffer) => bytes + buffer.byteLength, 0) <= SURELY_BRIEF_BYTES;
  }

  #runInline(routine: HostRoutine<Code>, buffers: readonly Buffer[], scalars: readonly number[]): void {
    this.#write(this.#executor.inlineTable(routine.template.length), routine, buffers, scalars);
    this.#executor.runInline(routine);
  }

  #runPooled(
    routine: HostRoutine<Code>,
    buffers: readonly Buffer[],
    scalars: readonly number[],
    onTimed: OnTimed | undefined,
  ): Awaitable<void> {
    const start = performance.now();
    this.#write(this.#executor.poolTable(routine.template.length), routine, buffers, scalars);
    const running = this.#executor.runPooled(routine, routine.expectedMs <= SLICE_MS ? HOLD_MS : 0);
    if (!(running instanceof Promise)) return record(routine, performance.now() - start, onTimed);
    const operands = [routine, ...buffers];
    this.#held.add(operands);
    return running
      .finally(() => this.#held.delete(operands))
      .then(() => record(routine, performance.now() - start, onTimed));
  }

  #enqueue(running: Promise<void>): void {
    const release = (): void => {
      if (this.#tail === tail) this.#tail = undefined;
    };
    const tail: Promise<void> = running.then(release, release);
    this.#tail = tail;
  }

  #write(table: Float64Array, routine: HostRoutine, buffers: readonly Buffer[], scalars: readonly number[]): void {
    const { template, bufferSlots, scalarSlots } = routine;
    for (let position = 0; position < template.length; position++) table[position] = template[position];
    for (let pair = 0; pair < bufferSlots.length; pair += 2) {
      table[bufferSlots[pair]] = this.#executor.addressOf(buffers[bufferSlots[pair + 1]]);
    }
    for (let pair = 0; pair < scalarSlots.length; pair += 2) table[scalarSlots[pair]] = scalars[scalarSlots[pair + 1]];
  }
}

function record(routine: HostRoutine, ms: number, onTimed: OnTimed | undefined, unusedSpeedUp = 1): void {
  routine.expectedMs = Math.min(ms / unusedSpeedUp, Math.max(routine.expectedMs, UNTIMED_MS) * MAX_GROWTH);
  onTimed?.(ms);
}

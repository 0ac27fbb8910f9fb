/**
 * Runs jobs on bare operating-system threads (see `pool-code.ts`). They start in microseconds, hold no JavaScript heap,
 * and do not keep the process alive. A job that outlasts the caller's time is led to its end from one of libuv's
 * threads, which does keep the process alive, and reports back through the event loop.
 */
import { DeviceError, messageOf } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import type { Awaitable } from '../../core/pacing.ts';
import type { HostRoutine } from '../host/job.ts';
import type { Executor } from '../host/runner.ts';
import {
  callable,
  freeCode,
  HOST_CONVENTION,
  mapPages,
  type NativeCode,
  type NativeFunction,
  placeCode,
} from './code-memory.ts';
import { addressOf, allocateHost } from './host-memory.ts';
import {
  emitDismissal,
  emitInlineRunner,
  emitLeader,
  emitWorker,
  SLOT,
  SLOT_BYTES,
  STATE,
  TICKS_PER_MS,
} from './pool-code.ts';
import type { Semaphore, System, Thread } from './system.ts';

const NO_TIME_LIMIT = Number.MAX_SAFE_INTEGER;
const SMALLEST_TABLE = 512;

interface PoolThread {
  readonly slot: number;
  readonly semaphore: Semaphore;
  readonly thread: Thread | undefined;
}

/** Memory for a job, which grows to fit. */
class Table {
  values: Float64Array = new Float64Array(0);
  address = 0;

  reserve(length: number): Float64Array {
    if (length > this.values.length) {
      const span = allocateHost(8 * Math.max(2 * length, SMALLEST_TABLE));
      this.values = new Float64Array(span.buffer, span.byteOffset, span.byteLength / 8);
      this.address = addressOf(span);
    }
    return this.values;
  }
}

export class ThreadPool implements Executor<HostBuffer> {
  readonly addressOf = addressOf;
  readonly #system: System;
  readonly #threads: number;
  readonly #controlBytes: number;
  readonly #inline = new Table();
  readonly #pooled = new Table();
  readonly #codes: NativeCode[] = [];
  readonly #runInline: NativeFunction;
  /** Mapped, and not an `ArrayBuffer`, since the threads may outlive a worker's heap. 0 until the first pooled job. */
  #control = 0;
  #lead: NativeFunction | undefined;
  #workerEntry: number | undefined;
  #exitKey: number | undefined;
  readonly #workers: PoolThread[] = [];

  constructor(system: System, threads: number) {
    this.#system = system;
    this.#threads = threads;
    this.#controlBytes = SLOT_BYTES * (threads + 1);
    this.#runInline = callable(this.#place(emitInlineRunner(HOST_CONVENTION)), 1);
  }

  inlineTable(length: number): Float64Array {
    return this.#inline.reserve(length);
  }

  runInline(): void {
    this.#runInline(this.#inline.address);
  }

  poolTable(length: number): Float64Array {
    return this.#pooled.reserve(length);
  }

  runPooled(routine: HostRoutine, holdMs: number): Awaitable<void> {
    const lead = this.#lead ?? this.#prepare();
    const control = this.#control;
    while (this.#workers.length + 1 < routine.threads) this.#startWorker();
    if (lead(control, this.#pooled.address, Math.min(Math.round(holdMs * TICKS_PER_MS), NO_TIME_LIMIT)) === 1) return;
    return new Promise((resolve, reject) => {
      try {
        lead.async(control, 0, NO_TIME_LIMIT, () => resolve());
      } catch (error) {
        // The workers are already writing to the buffers, which the caller may free as soon as this settles.
        lead(control, 0, NO_TIME_LIMIT);
        reject(new DeviceError(`cpu: cannot run work in the background: ${messageOf(error)}`));
      }
    });
  }

  /** No job may be in flight, or be run afterwards. */
  close(): void {
    if (this.#exitKey !== undefined) this.#system.threadExit?.deleteKey(this.#exitKey);
    this.#exitKey = undefined;
    for (const { slot, semaphore } of this.#workers) {
      this.#write(slot + SLOT.state, STATE.stopped);
      semaphore.post();
    }
    for (const { semaphore, thread } of this.#workers.splice(0)) {
      thread?.join();
      semaphore.destroy();
    }
    for (const code of this.#codes.splice(0)) freeCode(this.#system, code);
    if (this.#control) this.#system.unmap(this.#control, this.#controlBytes);
    this.#control = 0;
  }

  #prepare(): NativeFunction {
    this.#control ||= mapPages(this.#system, this.#controlBytes);
    this.#write(this.#control, ...this.#system.entries);
    const { threadExit } = this.#system;
    if (threadExit) {
      const { entry } = this.#place(emitDismissal(HOST_CONVENTION, this.#threads, threadExit));
      this.#exitKey ??= threadExit.register(entry, this.#control);
      this.#write(this.#control + SLOT_BYTES + SLOT.handle, this.#exitKey ?? 0);
    }
    this.#lead = callable(this.#place(emitLeader(HOST_CONVENTION)), 3);
    return this.#lead;
  }

  /** If the system has no thread to give, the others take over this one's tasks. */
  #startWorker(): void {
    const number = this.#workers.length + 1;
    const slot = this.#control + SLOT_BYTES * (number + 1);
    this.#workerEntry ??= this.#place(emitWorker(HOST_CONVENTION)).entry;
    const semaphore = this.#system.createSemaphore(slot + SLOT.semaphoreStorage);
    this.#write(slot + SLOT.semaphore, semaphore.handle);
    this.#write(slot + SLOT.thread, number);
    const thread = this.#system.startThread(this.#workerEntry, slot);
    this.#write(slot + SLOT.handle, thread?.handle ?? 0);
    this.#workers.push({ slot, semaphore, thread });
  }

  #write(address: number, ...values: number[]): void {
    this.#system.copy(address, BigInt64Array.from(values, BigInt));
  }

  #place(bytes: Uint8Array): NativeCode {
    const code = placeCode(this.#system, bytes);
    this.#codes.push(code);
    return code;
  }
}

/**
 * Runs jobs on workers. They start only once there has been enough work to repay it. Until they are up, and wherever
 * there can be none, the caller runs the tasks itself and gives the event loop a turn between slices.
 */
import { DeviceError } from '../../core/errors.ts';
import { type Awaitable, nextTurn, SLICE_MS } from '../../core/pacing.ts';
import type { Entry } from './engine.ts';
import type { Heap } from './heap.ts';
import {
  PROTOCOL,
  runTask,
  type Seat,
  startLaunch,
  type WorkerMessage,
  type WorkerSetup,
  workerSource,
} from './tasks.ts';

/** Work done alone before workers are started. Each costs some 10 MB and tens of milliseconds of another core. */
const START_AFTER_MS = 5;

const { word: WORD, state: STATE } = PROTOCOL;

export interface WorkerHandle {
  /** Whether this worker keeps the process alive. At first it does not. */
  keepAlive(on: boolean): void;
  terminate(): Awaitable<unknown>;
}

/** Starts a worker that evaluates `source` (see `workerSource`) and calls it. */
export type Spawn = (
  source: string,
  setup: WorkerSetup,
  onMessage: (message: WorkerMessage) => void,
  onError: (reason: string) => void,
) => WorkerHandle;

export class Pool {
  readonly #heap: Heap;
  readonly #threads: number;
  readonly #seat: Seat;
  readonly #control: Int32Array;
  readonly #workers: WorkerHandle[] = [];
  /** Unset once no more workers are to be started. */
  #spawn: Spawn | undefined;
  #canDelegate = false;
  #aloneMs = 0;
  #onDone: (() => void) | undefined;
  #failure: string | undefined;

  constructor(heap: Heap, threads: number, kernel: (entry: number) => Entry, spawn: Spawn | undefined) {
    this.#heap = heap;
    this.#threads = threads;
    this.#spawn = spawn;
    const Words = spawn ? SharedArrayBuffer : ArrayBuffer;
    this.#control = new Int32Array(new Words(PROTOCOL.wordCount * Int32Array.BYTES_PER_ELEMENT));
    this.#seat = {
      protocol: PROTOCOL,
      control: this.#control,
      thread: 0,
      onlyWhile: undefined,
      doubles: () => heap.doubles,
      kernel,
      reportDone: () => {},
    };
  }

  /** Runs the job at `address`. The caller takes part for about `holdMs`, or for as long as no worker can stand in. */
  run(address: number, holdMs: number): Awaitable<void> {
    this.#failure = undefined;
    this.#control[WORD.failed] = 0;
    this.#control[WORD.heapDoubles] = this.#heap.doubles.length;
    Atomics.store(this.#control, WORD.state, STATE.held);
    startLaunch(this.#seat, address / Float64Array.BYTES_PER_ELEMENT);
    return this.#takePart(this.#canDelegate ? holdMs : SLICE_MS) ? this.#throwIfFailed() : this.#finishLater();
  }

  async close(): Promise<void> {
    this.#spawn = undefined;
    this.#canDelegate = false;
    await Promise.all(this.#workers.splice(0).map((worker) => worker.terminate()));
  }

  /** Returns whether the job is done. */
  #takePart(limitMs: number): boolean {
    const start = performance.now();
    const isDone = (): boolean => Atomics.load(this.#control, WORD.state) === STATE.done;
    while (!isDone() && performance.now() - start < limitMs) runTask(this.#seat, startLaunch);
    if (this.#aloneMs < START_AFTER_MS) {
      this.#aloneMs += performance.now() - start;
      if (this.#aloneMs >= START_AFTER_MS) void this.#startWorkers();
    }
    return isDone();
  }

  async #finishLater(): Promise<void> {
    while (!this.#canDelegate) {
      await nextTurn();
      if (this.#takePart(SLICE_MS)) return this.#throwIfFailed();
    }
    if (Atomics.compareExchange(this.#control, WORD.state, STATE.held, STATE.delegated) === STATE.held) {
      Atomics.notify(this.#control, WORD.state);
      const [standIn] = this.#workers;
      standIn.keepAlive(true);
      await new Promise<void>((resolve) => {
        this.#onDone = resolve;
      });
      standIn.keepAlive(false);
    }
    this.#throwIfFailed();
  }

  #throwIfFailed(): void {
    if (Atomics.load(this.#control, WORD.failed) === 0) return;
    throw new DeviceError(`wasm: ${this.#failure ?? 'a kernel trapped'}`);
  }

  /** One a turn, because starting each holds the event loop for a millisecond or two. */
  async #startWorkers(): Promise<void> {
    for (let thread = 0; thread < this.#threads; thread++) {
      await nextTurn();
      const setup = { protocol: PROTOCOL, control: this.#control, memory: this.#heap.memory, thread };
      let started = false;
      const onMessage = (message: WorkerMessage): void => {
        started = true;
        if (message === 'done') this.#onDone?.();
        else if (thread === 0 && this.#workers.length > 0) this.#canDelegate = true;
      };
      const onError = (reason: string): void => {
        // One that never started, as under a content security policy, has claimed nothing and is not missed.
        if (started) void this.#abandonWorkers(reason);
      };
      try {
        if (!this.#spawn) return;
        this.#workers.push(this.#spawn(workerSource(), setup, onMessage, onError));
      } catch {
        return;
      }
    }
  }

  /** A dead worker may have held a task. Once the others have stopped too, fails the job and goes on without them. */
  async #abandonWorkers(reason: string): Promise<void> {
    if (this.#workers.length === 0) return;
    await this.close();
    this.#failure = `a worker stopped: ${reason}`;
    Atomics.store(this.#control, WORD.failed, 1);
    Atomics.store(this.#control, WORD.next, Atomics.load(this.#control, WORD.end));
    Atomics.store(this.#control, WORD.state, STATE.done);
    this.#onDone?.();
  }
}

/** One card's context: what we have made in it, waiting for its events, and whether it has been lost. */
import { setTimeout as sleep } from 'node:timers/promises';
import { DeviceLostError } from '../../core/errors.ts';
import { type Awaitable, nextTurn } from '../../core/pacing.ts';
import { type Argument, type Call, resultCell } from '../library.ts';
import type { Card } from './card.ts';
import { type Driver, type DriverFunction, NOT_READY } from './driver.ts';

/** A wait first spins, which answers soonest; then polls between turns of the event loop; then sleeps, using no CPU. */
const SPIN_MS = 0.06;
const POLL_MS = 20;

const STREAM_NON_BLOCKING = 1;
const EVENT_DISABLE_TIMING = 2;

export class Context {
  readonly driver: Driver;
  readonly api: Driver['api'];
  readonly card: Card;
  /** Kernels run here, in order. */
  readonly stream: number;
  readonly #handle: number;
  /** Each object that closing must free, and the function that does it. Others in the process may share the context. */
  readonly #owned = new Map<number, DriverFunction | Call>();
  readonly #spareEvents: number[] = [];
  readonly #background = new Set<Promise<unknown>>();
  #closing: Promise<void> | undefined;
  #failure: DeviceLostError | undefined;

  static async open(driver: Driver, card: Card): Promise<Context> {
    const [handle, stream] = [resultCell(), resultCell()];
    await driver.offThread(driver.call('cuDevicePrimaryCtxRetain', handle, card.handle));
    const enter = driver.call('cuCtxSetCurrent', Number(handle[0]));
    await driver.offThread(enter, driver.call('cuStreamCreate', stream, STREAM_NON_BLOCKING));
    return new Context(driver, card, Number(handle[0]), Number(stream[0]));
  }

  private constructor(driver: Driver, card: Card, handle: number, stream: number) {
    this.driver = driver;
    this.api = driver.api;
    this.card = card;
    this.#handle = handle;
    this.stream = this.own(stream, 'cuStreamDestroy_v2');
  }

  /** Makes this the thread's context. Needed after every await, as other cards and libraries use the thread too. */
  enter(): void {
    if (this.#failure) throw this.#failure;
    this.check(this.api.cuCtxSetCurrent(this.#handle), 'cuCtxSetCurrent');
  }

  check(status: number, name: string): void {
    if (status === 0) return;
    try {
      this.driver.check(status, name);
    } catch (error) {
      throw this.#noted(error);
    }
  }

  /** Every later call fails with this. */
  lose(cause: string): DeviceLostError {
    this.#failure ??= new DeviceLostError(`${this.card.info.id} was lost: ${cause}`);
    return this.#failure;
  }

  async offThread(...calls: Call[]): Promise<void> {
    if (this.#failure) throw this.#failure;
    try {
      await this.track(this.driver.offThread(this.driver.call('cuCtxSetCurrent', this.#handle), ...calls));
    } catch (error) {
      throw this.#noted(error);
    }
  }

  /** Closing waits for `work`, which uses the context's memory from another thread. */
  track<T>(work: Promise<T>): Promise<T> {
    const forget = (): boolean => this.#background.delete(work);
    this.#background.add(work);
    work.then(forget, forget);
    return work;
  }

  own(handle: number, destructor: DriverFunction | Call): number {
    this.#owned.set(handle, destructor);
    return handle;
  }

  /** Calls a quick function whose first parameter receives its result. */
  query(name: DriverFunction, ...args: Argument[]): number {
    try {
      return this.driver.query(name, ...args);
    } catch (error) {
      throw this.#noted(error);
    }
  }

  create(name: DriverFunction, destructor: DriverFunction, ...args: Argument[]): number {
    return this.own(this.query(name, ...args), destructor);
  }

  /** Like `create`, for a slow function. */
  createOffThread(name: DriverFunction, destructor: DriverFunction, ...args: Argument[]): Promise<number> {
    const cell = resultCell();
    return this.track(
      this.offThread(this.driver.call(name, cell, ...args)).then(() => this.own(Number(cell[0]), destructor)),
    );
  }

  createStream(): Promise<number> {
    return this.createOffThread('cuStreamCreate', 'cuStreamDestroy_v2', STREAM_NON_BLOCKING);
  }

  destroy(handles: readonly number[]): Promise<void> {
    return this.offThread(...this.#disown(handles));
  }

  /** An event that happens once the work now on `stream` is done. `wait` or `follow` takes it back. */
  mark(stream: number): number {
    const event = this.#spareEvents.pop() ?? this.create('cuEventCreate', 'cuEventDestroy_v2', EVENT_DISABLE_TIMING);
    this.check(this.api.cuEventRecord(event, stream), 'cuEventRecord');
    return event;
  }

  /** Holds later work on `stream` until the event has happened. */
  follow(stream: number, event: number): void {
    this.check(this.api.cuStreamWaitEvent(stream, event, 0), 'cuStreamWaitEvent');
    this.#spareEvents.push(event);
  }

  hasHappened(event: number): boolean {
    const status = this.api.cuEventQuery(event);
    if (status !== NOT_READY) this.check(status, 'cuEventQuery');
    return status === 0;
  }

  wait(event: number): Awaitable<void> {
    const start = performance.now();
    while (!this.hasHappened(event)) if (performance.now() - start > SPIN_MS) return this.#poll(event, start);
    this.#spareEvents.push(event);
  }

  close(): Promise<void> {
    this.#closing ??= this.#close();
    return this.#closing;
  }

  async #close(): Promise<void> {
    const { driver } = this;
    const wasLost = this.#failure !== undefined;
    this.#failure ??= new DeviceLostError(`${this.card.info.id} is closed`);
    await Promise.allSettled(this.#background);
    const destructors = this.#disown([...this.#owned.keys()].reverse());
    try {
      await driver.offThread(
        driver.call('cuCtxSetCurrent', this.#handle),
        driver.call('cuCtxSynchronize'),
        ...destructors,
      );
    } catch (error) {
      // A faulted context refuses every call, and its memory goes when it does.
      if (!wasLost && !(error instanceof DeviceLostError)) throw error;
    } finally {
      await driver.offThread(driver.call('cuDevicePrimaryCtxRelease_v2', this.card.handle));
    }
  }

  async #poll(event: number, start: number): Promise<void> {
    do {
      await (performance.now() - start < POLL_MS ? nextTurn() : sleep(1));
      this.enter();
    } while (!this.hasHappened(event));
    this.#spareEvents.push(event);
  }

  #disown(handles: readonly number[]): Call[] {
    return handles.flatMap((handle) => {
      const destructor = this.#owned.get(handle);
      this.#owned.delete(handle);
      return typeof destructor === 'string' ? this.driver.call(destructor, handle) : (destructor ?? []);
    });
  }

  #noted(error: unknown): unknown {
    return error instanceof DeviceLostError ? this.lose(error.message) : error;
  }
}

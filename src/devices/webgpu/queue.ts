/**
 * Gathers launches into batches, one submit each, and traces failures. A batch is known to have failed only some time
 * after it was sent. So verdicts are taken in order: the outputs of a failed batch are marked, and so is whatever is
 * later computed from a marked buffer, and reading one is an error.
 */
import { DeviceError, DeviceLostError, messageOf, OutOfMemoryError } from '../../core/errors.ts';
import { bytesOf, type HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, nextTurn, pace } from '../../core/pacing.ts';
import { ceilDivide, roundUp } from '../../core/shape.ts';
import type { DeviceBuffer } from '../device.ts';
import { type Dispatch, type Link, PIECE_BYTES, PIECES_IN_FLIGHT, WISHES } from './link.ts';

/** Kernels see a buffer as an array of vectors. */
export const BUFFER_ALIGNMENT = 16;
/** Smaller buffers are used without waiting to hear that they fit. If one does not, the work on it fails. */
const CONFIRMED_BYTES = 1 << 20;
/** A smaller piece would take longer to ask for than to copy. */
const SMALLEST_PIECE_BYTES = 1 << 20;
/** Browsers round timestamps, so a short launch can seem to take no time. */
const SHORTEST_MS = 0.001;

export interface GpuBuffer extends DeviceBuffer {
  readonly id: number;
  /** Why its contents are not to be trusted, as of the last verdict. */
  failure: string | undefined;
}

interface Work {
  readonly dispatches: readonly Dispatch[];
  readonly output: GpuBuffer;
  readonly inputs: readonly GpuBuffer[];
  readonly onTimed?: (ms: number) => void;
  /** Whatever must not be collected before the work is submitted. */
  readonly owner?: object;
}

/** Moves pieces on several lanes at once. It settles only when every lane has stopped touching the caller's memory. */
async function inPieces(host: HostBuffer, move: (offset: number, bytes: Uint8Array) => Awaitable<void>): Promise<void> {
  const even = roundUp(ceilDivide(host.byteLength, PIECES_IN_FLIGHT), SMALLEST_PIECE_BYTES);
  const pieceBytes = Math.min(PIECE_BYTES, even);
  let next = 0;
  const lane = async (): Promise<void> => {
    for (let turn = pace(); next < host.byteLength; turn = pace()) {
      if (turn) {
        await turn;
        continue;
      }
      const offset = next;
      next = Math.min(host.byteLength, offset + pieceBytes);
      await move(offset, bytesOf(host, offset, next));
    }
  };
  const length = Math.min(PIECES_IN_FLIGHT, ceilDivide(host.byteLength, pieceBytes));
  for (const outcome of await Promise.allSettled(Array.from({ length }, lane))) {
    if (outcome.status === 'rejected') throw outcome.reason;
  }
}

export class Queue {
  readonly #link: Link;
  #batch: Work[] = [];
  /** Resolves once everything sent so far has had its verdict. */
  #verdicts: Promise<void> = Promise.resolve();
  /** The first failure since the last `finish`. */
  #failure: string | undefined;
  #nextFinish: Promise<void> | undefined;
  #lost: string | undefined;
  #nextId = 0;

  constructor(link: Link) {
    this.#link = link;
    void link.lost.then((reason) => {
      this.#lost ??= reason;
    });
  }

  allocate(byteLength: number): Awaitable<GpuBuffer> {
    this.#checkAlive();
    const buffer: GpuBuffer = { id: this.#nextId++, byteLength, failure: undefined };
    const created = this.#link.createBuffer(buffer.id, roundUp(byteLength, BUFFER_ALIGNMENT));
    if (byteLength < CONFIRMED_BYTES) {
      created.catch(() => {});
      return buffer;
    }
    const refuse = (error: unknown): never => {
      this.release(buffer.id);
      this.#checkAlive();
      throw new OutOfMemoryError(`webgpu: no room for ${byteLength} bytes: ${messageOf(error)}`);
    };
    return created.then(() => buffer, refuse);
  }

  async createPipeline(source: string, writable: readonly boolean[]): Promise<number> {
    const id = this.#nextId++;
    await this.#named('a shader did not compile', this.#link.createPipeline(id, source, writable));
    return id;
  }

  release(id: number): void {
    this.#flush();
    this.#link.release(id);
  }

  launch(work: Work): void {
    this.#checkAlive();
    const waiting = this.#batch.push(work);
    if (waiting === WISHES.launchesPerBatch) this.#flush();
    else if (waiting === 1) void nextTurn().then(() => this.#flush());
  }

  write(buffer: GpuBuffer, source: HostBuffer): Promise<void> {
    this.#checkAlive();
    this.#flush();
    this.#verdicts = this.#verdicts.then(() => {
      buffer.failure = undefined;
    });
    return this.#named(
      'a write failed',
      inPieces(source, (offset, bytes) => this.#link.write(buffer.id, offset, bytes)),
    );
  }

  async read(buffer: GpuBuffer, target: HostBuffer): Promise<void> {
    this.#checkAlive();
    this.#flush();
    const verdict = this.#verdicts.then(() => buffer.failure);
    await this.#named(
      'a read failed',
      inPieces(target, (offset, bytes) => this.#link.read(buffer.id, offset, bytes)),
    );
    this.#checkWork(await verdict);
  }

  /** Evaluations that end in the same turn share one submit and one wait. */
  finish(): Promise<void> {
    this.#nextFinish ??= this.#finishAfterTurn();
    return this.#nextFinish;
  }

  async #finishAfterTurn(): Promise<void> {
    await nextTurn();
    this.#nextFinish = undefined;
    this.#checkAlive();
    this.#flush();
    await this.#named('waiting failed', Promise.all([this.#link.finish(), this.#verdicts]));
    const failure = this.#failure;
    this.#failure = undefined;
    this.#checkWork(failure);
  }

  close(): Awaitable<void> {
    this.#lost ??= 'the device is closed';
    this.#batch = [];
    return this.#link.close();
  }

  #flush(): void {
    const batch = this.#batch;
    if (batch.length === 0) return;
    this.#batch = [];
    const runs = batch.map(({ dispatches, onTimed }) => ({ dispatches, timed: onTimed !== undefined }));
    const sent = this.#link.submit(runs).catch(messageOf);
    this.#verdicts = Promise.all([sent, this.#verdicts]).then(([outcome]) => {
      const failed = typeof outcome === 'string';
      if (failed) this.#failure ??= outcome;
      for (const { output, inputs, onTimed } of batch) {
        output.failure = failed ? outcome : inputs.find(({ failure }) => failure !== undefined)?.failure;
        if (!failed) onTimed?.(Math.max(outcome.shift() ?? 0, SHORTEST_MS));
      }
    });
  }

  async #named(what: string, call: Promise<unknown>): Promise<void> {
    try {
      await call;
    } catch (error) {
      // News of a loss can come just after the failures that it causes.
      await nextTurn();
      this.#checkAlive();
      throw new DeviceError(`webgpu: ${what}: ${messageOf(error)}`, { cause: error });
    }
  }

  #checkWork(failure: string | undefined): void {
    this.#checkAlive();
    if (failure !== undefined) throw new DeviceError(`webgpu: a launch failed: ${failure}`);
  }

  #checkAlive(): void {
    if (this.#lost !== undefined) throw new DeviceLostError(`webgpu: the device was lost: ${this.#lost}`);
  }
}

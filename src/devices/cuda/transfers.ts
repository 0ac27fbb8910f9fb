/**
 * Copies between host and card. The card can only reach pinned memory, so data passes through a few pinned slots.
 *
 * One thread fills a slot several times slower than the card empties it. So a large copy is cut into chunks that pool
 * threads copy side by side, while the card moves the finished ones on streams of their own, beside running kernels.
 */
import { bytesOf, type HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, andThen } from '../../core/pacing.ts';
import type { DeviceBuffer } from '../device.ts';
import type { Context } from './context.ts';
import type { Queue } from './queue.ts';

const SLOTS = 12;
const SLOT_BYTES = 2 * 2 ** 20;
/** The driver puts writes up to this size in the command stream itself. */
const INLINE_BYTES = 64 * 2 ** 10;
/** Copying this much takes about as long as handing it to another thread. */
const MIN_CHUNK_BYTES = 512 * 2 ** 10;
/** Chunks of one copy in flight: enough to keep Node's four pool threads and the card busy. */
const LANES = 8;

export interface CudaBuffer extends DeviceBuffer {
  readonly address: number;
  /** The queue's count at the last work that touches it. */
  lastUse: number;
}

interface Slot {
  readonly address: number;
  /** Happens when the card has read what an upload left here. */
  emptied?: number;
}

type Memcpy = ((to: number, from: number, bytes: number) => void) & {
  async(to: number, from: number, bytes: number, done: (error: unknown) => void): void;
};

export class Transfers {
  readonly #context: Context;
  readonly #queue: Queue;
  readonly #uploads: number;
  readonly #downloads: number;
  readonly #memcpy: Memcpy;
  /** Longest unused first. */
  readonly #free: Slot[];
  readonly #waiting: ((slot: Slot) => void)[] = [];

  static async open(context: Context, queue: Queue): Promise<Transfers> {
    const pinned = await context.createOffThread('cuMemHostAlloc', 'cuMemFreeHost', SLOTS * SLOT_BYTES, 0);
    return new Transfers(context, queue, pinned, await context.createStream(), await context.createStream());
  }

  private constructor(context: Context, queue: Queue, pinned: number, uploads: number, downloads: number) {
    this.#context = context;
    this.#queue = queue;
    this.#uploads = uploads;
    this.#downloads = downloads;
    this.#free = Array.from({ length: SLOTS }, (_, slot) => ({ address: pinned + slot * SLOT_BYTES }));
    const library = context.driver.koffi.load(process.platform === 'win32' ? 'msvcrt.dll' : null);
    this.#memcpy = library.func('void memcpy(uintptr_t, uintptr_t, size_t)');
  }

  write(buffer: CudaBuffer, source: HostBuffer): Awaitable<void> {
    const [context, queue] = [this.#context, this.#queue];
    queue.flush();
    if (source.byteLength > INLINE_BYTES) return this.#upload(buffer, source);
    buffer.lastUse = ++queue.issued;
    const status = context.api.cuMemcpyHtoDAsync_v2(
      buffer.address,
      this.#addressOf(source),
      source.byteLength,
      context.stream,
    );
    context.check(status, 'cuMemcpyHtoDAsync_v2');
  }

  read(buffer: CudaBuffer, target: HostBuffer): Awaitable<void> {
    const [context, queue] = [this.#context, this.#queue];
    queue.flush();
    const { issued } = queue;
    const isSmall = target.byteLength <= MIN_CHUNK_BYTES;
    const stream = isSmall ? context.stream : this.#downloads;
    if (!isSmall) context.order(context.stream, stream);
    const copied = this.#inChunks(target, (slot, start, bytes) => {
      context.enter();
      context.check(
        context.api.cuMemcpyDtoHAsync_v2(slot.address, buffer.address + start, bytes, stream),
        'cuMemcpyDtoHAsync_v2',
      );
      return andThen(context.wait(context.mark(stream)), () =>
        this.#copy(this.#addressOf(target) + start, slot.address, bytes, isSmall),
      );
    });
    return andThen(copied, () => queue.reached(issued));
  }

  #upload(buffer: CudaBuffer, source: HostBuffer): Awaitable<void> {
    const [context, queue, stream] = [this.#context, this.#queue, this.#uploads];
    if (buffer.lastUse > queue.completed) context.order(context.stream, stream);
    const isSmall = source.byteLength <= MIN_CHUNK_BYTES;
    const staged = this.#inChunks(source, (slot, start, bytes) =>
      andThen(this.#copy(slot.address, this.#addressOf(source) + start, bytes, isSmall), () => {
        context.enter();
        context.check(
          context.api.cuMemcpyHtoDAsync_v2(buffer.address + start, slot.address, bytes, stream),
          'cuMemcpyHtoDAsync_v2',
        );
        slot.emptied = context.mark(stream);
      }),
    );
    return andThen(staged, () => {
      queue.flush();
      context.order(stream, context.stream);
      buffer.lastUse = ++queue.issued;
    });
  }

  /** Runs `move` on each chunk of `host`, with a slot to itself. Even on failure, no chunk is still moving afterwards. */
  #inChunks(host: HostBuffer, move: (slot: Slot, start: number, bytes: number) => Awaitable<void>): Awaitable<void> {
    const total = host.byteLength;
    if (total <= MIN_CHUNK_BYTES) return this.#withSlot((slot) => move(slot, 0, total));
    const chunkBytes = Math.min(SLOT_BYTES, MIN_CHUNK_BYTES * Math.ceil(total / LANES / MIN_CHUNK_BYTES));
    let next = 0;
    const lane = async (): Promise<void> => {
      while (next < total) {
        const start = next;
        next += chunkBytes;
        await this.#withSlot((slot) => move(slot, start, Math.min(chunkBytes, total - start)));
      }
    };
    return Promise.allSettled(Array.from({ length: LANES }, lane)).then((lanes) => {
      for (const outcome of lanes) if (outcome.status === 'rejected') throw outcome.reason;
    });
  }

  #withSlot(use: (slot: Slot) => Awaitable<void>): Awaitable<void> {
    const taken = this.#free.shift() ?? new Promise<Slot>((resolve) => this.#waiting.push(resolve));
    return andThen(taken, (slot) => {
      const release = (): void => {
        const waiter = this.#waiting.shift();
        if (waiter) waiter(slot);
        else this.#free.push(slot);
      };
      let used: Awaitable<void> | undefined;
      try {
        const { emptied } = slot;
        slot.emptied = undefined;
        if (emptied !== undefined) this.#context.enter();
        used = andThen(emptied === undefined ? undefined : this.#context.wait(emptied), () => use(slot));
      } finally {
        if (!(used instanceof Promise)) release();
      }
      return used instanceof Promise ? used.finally(release) : used;
    });
  }

  #copy(to: number, from: number, bytes: number, isSmall: boolean): Awaitable<void> {
    // Closing frees the slots, so a closed context must stop us here.
    this.#context.enter();
    if (isSmall) return this.#memcpy(to, from, bytes);
    return this.#context.track(
      new Promise((resolve, reject) =>
        this.#memcpy.async(to, from, bytes, (error) => (error ? reject(error) : resolve())),
      ),
    );
  }

  #addressOf(host: HostBuffer): number {
    return host.address ?? this.#context.driver.addressOf(bytesOf(host, 0, Math.min(1, host.byteLength)));
  }
}

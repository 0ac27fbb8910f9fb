/**
 * Copies between host and card. The card can only reach pinned memory, so data passes through a few pinned slots:
 * while the processor copies one chunk, the card moves another. Each direction has its own slots and stream, so both
 * can run beside each other and beside kernels.
 */
import { bytesOf, type HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, andThen, inSequence, pace } from '../../core/pacing.ts';
import { roundUp } from '../../core/shape.ts';
import { addressOf, allocateHost } from '../cpu/host-memory.ts';
import type { DeviceBuffer } from '../device.ts';
import type { Context } from './context.ts';
import type { Queue } from './queue.ts';

const SLOTS = 3;
/** Larger slots spread the page faults of a fresh array over more threads; smaller ones pin less memory. */
const SLOT_BYTES = 8 * 2 ** 20;
/** A copy is cut into this many chunks where it can be: more overlap better, fewer cost less to start. */
const CHUNKS = 4;
const MIN_CHUNK_BYTES = 512 * 2 ** 10;
/** The driver puts writes up to this size in the command stream itself. */
const INLINE_BYTES = 64 * 2 ** 10;
const PAGE_BYTES = 65_536;

/** The garbage collector must never free memory that is still pinned, even of a device that was dropped unclosed. */
const pinned = new Set<HostBuffer>();

export interface CudaBuffer extends DeviceBuffer {
  readonly address: number;
  /** The queue's count at the last work that touches it. */
  lastUse: number;
}

export type CopyHost = (target: HostBuffer, source: HostBuffer) => void;

export const copyOnOneThread: CopyHost = (target, source) => bytesOf(target).set(bytesOf(source));

function partOf(host: HostBuffer, start: number, byteLength: number): Required<HostBuffer> {
  return { buffer: host.buffer, byteOffset: host.byteOffset + start, byteLength, address: addressOf(host) + start };
}

interface Chunk {
  readonly start: number;
  readonly host: HostBuffer;
  readonly slot: number;
  readonly staged: Required<HostBuffer>;
}

/** One direction. Its copies take turns. */
class Channel {
  readonly stream: number;
  readonly #context: Context;
  readonly #memory: HostBuffer;
  /** By slot: the event of the card's last copy to or from it, until that has been waited for. */
  readonly #events: (number | undefined)[] = [];
  #nextSlot = 0;
  #tail: Promise<unknown> | undefined;

  constructor(context: Context, stream: number, memory: HostBuffer) {
    this.#context = context;
    this.stream = stream;
    this.#memory = memory;
  }

  get isIdle(): boolean {
    return this.#tail === undefined;
  }

  /** Once it is this copy's turn, gives `copy` its chunks. They may not start before the event `after`. */
  run(host: HostBuffer, after: number | undefined, copy: (chunks: Chunk[]) => Awaitable<void>): Awaitable<void> {
    const start = (): Awaitable<void> => {
      this.#context.enter();
      if (after !== undefined) this.#context.follow(this.stream, after);
      return copy(this.#cut(host));
    };
    const running = this.#tail ? this.#tail.then(start) : start();
    if (running instanceof Promise) {
      const release = (): void => {
        if (this.#tail === tail) this.#tail = undefined;
      };
      const tail: Promise<void> = running.then(release, release);
      this.#tail = tail;
    }
    return running;
  }

  /** Notes that the card's copy of a chunk has been queued on `stream`. */
  queued({ slot }: Chunk, stream: number): void {
    this.#events[slot] = this.#context.mark(stream);
  }

  /** Runs `use` once the card is done with the chunk's slot, and the event loop has had any turn that is due. */
  whenMoved({ slot, start }: Chunk, use: () => void): Awaitable<void> {
    const context = this.#context;
    const moved = andThen(start > 0 ? pace() : undefined, () => {
      const event = this.#events[slot];
      this.#events[slot] = undefined;
      context.enter();
      return event === undefined ? undefined : context.wait(event);
    });
    return andThen(moved, () => {
      context.enter();
      use();
    });
  }

  #cut(host: HostBuffer): Chunk[] {
    const total = host.byteLength;
    const chunkBytes = Math.min(SLOT_BYTES, roundUp(total / CHUNKS, MIN_CHUNK_BYTES));
    const chunks: Chunk[] = [];
    for (let start = 0; start < total; start += chunkBytes) {
      const [slot, bytes] = [this.#nextSlot, Math.min(chunkBytes, total - start)];
      this.#nextSlot = (slot + 1) % SLOTS;
      chunks.push({
        start,
        slot,
        host: partOf(host, start, bytes),
        staged: partOf(this.#memory, slot * SLOT_BYTES, bytes),
      });
    }
    return chunks;
  }
}

export class Transfers {
  readonly #context: Context;
  readonly #queue: Queue;
  readonly #copyHost: CopyHost;
  readonly #memory: HostBuffer;
  readonly #uploads: Channel;
  readonly #downloads: Channel;

  static async open(context: Context, queue: Queue, copyHost: CopyHost): Promise<Transfers> {
    const streams = [await context.createStream(), await context.createStream()];
    const bytes = streams.length * SLOTS * SLOT_BYTES;
    const span = allocateHost(bytes + PAGE_BYTES);
    const memory = partOf(span, roundUp(addressOf(span), PAGE_BYTES) - addressOf(span), bytes);
    const pinning = context.offThread(context.driver.call('cuMemHostRegister_v2', memory.address, bytes, 0));
    await context.track(pinning.then(() => context.own(memory.address, 'cuMemHostUnregister')));
    pinned.add(memory);
    return new Transfers(context, queue, copyHost, memory, streams);
  }

  private constructor(
    context: Context,
    queue: Queue,
    copyHost: CopyHost,
    memory: HostBuffer,
    streams: readonly number[],
  ) {
    this.#context = context;
    this.#queue = queue;
    this.#copyHost = copyHost;
    this.#memory = memory;
    const bytes = SLOTS * SLOT_BYTES;
    [this.#uploads, this.#downloads] = streams.map(
      (stream, at) => new Channel(context, stream, partOf(memory, at * bytes, bytes)),
    );
  }

  write(buffer: CudaBuffer, source: HostBuffer): Awaitable<void> {
    const [context, queue, channel] = [this.#context, this.#queue, this.#uploads];
    const send = (start: number, from: HostBuffer, stream: number): void =>
      context.check(
        context.api.cuMemcpyHtoDAsync_v2(buffer.address + start, addressOf(from), from.byteLength, stream),
        'cuMemcpyHtoDAsync_v2',
      );
    queue.flush();
    if (source.byteLength <= INLINE_BYTES) {
      buffer.lastUse = ++queue.issued;
      return send(0, source, context.stream);
    }
    const mayBeInUse = buffer.lastUse > queue.completed;
    const sent = channel.run(source, mayBeInUse ? context.mark(context.stream) : undefined, (chunks) =>
      inSequence(chunks.length, (at) =>
        channel.whenMoved(chunks[at], () => {
          const { start, staged, host } = chunks[at];
          this.#copyHost(staged, host);
          send(start, staged, channel.stream);
          channel.queued(chunks[at], channel.stream);
        }),
      ),
    );
    return andThen(sent, () => {
      queue.flush();
      context.follow(context.stream, context.mark(channel.stream));
      buffer.lastUse = ++queue.issued;
    });
  }

  read(buffer: CudaBuffer, target: HostBuffer): Awaitable<void> {
    const [context, queue, channel] = [this.#context, this.#queue, this.#downloads];
    queue.flush();
    const { issued } = queue;
    // Crossing to another stream would add microseconds to a copy too short to overlap with anything.
    const isBrief = channel.isIdle && target.byteLength <= MIN_CHUNK_BYTES;
    const stream = isBrief ? context.stream : channel.stream;
    const fetch = (chunk: Chunk): void => {
      const { start, staged } = chunk;
      context.check(
        context.api.cuMemcpyDtoHAsync_v2(staged.address, buffer.address + start, staged.byteLength, stream),
        'cuMemcpyDtoHAsync_v2',
      );
      channel.queued(chunk, stream);
    };
    const received = channel.run(target, isBrief ? undefined : context.mark(context.stream), (chunks) => {
      for (const chunk of chunks.slice(0, SLOTS)) fetch(chunk);
      return inSequence(chunks.length, (at) =>
        channel.whenMoved(chunks[at], () => {
          this.#copyHost(chunks[at].host, chunks[at].staged);
          if (at + SLOTS < chunks.length) fetch(chunks[at + SLOTS]);
        }),
      );
    });
    return andThen(received, () => queue.reached(issued));
  }

  /** For after the context has closed, which unpins the slots. */
  release(): void {
    pinned.delete(this.#memory);
  }
}

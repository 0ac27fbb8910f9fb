/** The memory of one device, or of the host: a pool of buffers, and an account of them against a limit. */
import { OutOfMemoryError } from '../core/errors.ts';
import type { HostAllocator } from '../core/host-buffer.ts';
import { type Awaitable, andThen } from '../core/pacing.ts';
import type { Device, DeviceBuffer } from '../devices/device.ts';
import { onDevice } from './traffic.ts';

export interface Block {
  readonly space: Space;
  readonly buffer: DeviceBuffer;
  readonly capacity: number;
}

/** Free memory worth holding on to whatever the use: more saves allocations, less keeps the process small. */
const POOL_FLOOR_BYTES = 64 * 2 ** 20;
/** A pool that nothing has drawn on for this long is given back. */
const IDLE_MS = 5000;
const SMALLEST_CAPACITY = 256;

/** Eight sizes to each doubling, so that near sizes share buffers and at most an eighth is wasted. */
function capacityFor(bytes: number): number {
  if (bytes <= SMALLEST_CAPACITY) return SMALLEST_CAPACITY;
  const grain = bytes < 2 ** 31 ? 1 << (28 - Math.clz32(bytes)) : 2 ** 28;
  return Math.ceil(bytes / grain) * grain;
}

let spacesMade = 0;

export class Space {
  readonly id: string;
  /** Sums of these tell sets of spaces apart, nearly always. */
  readonly code: number = 4 << (spacesMade++ % 24);
  /** Absent for the host, whose memory needs no device to be open. */
  readonly device: Device | undefined;
  limitBytes: number;
  usedBytes = 0;
  pooledBytes = 0;
  peakBytes = 0;
  /** Its device is closed or lost, and its buffers went with it. */
  isGone = false;
  readonly #allocate: (bytes: number) => Awaitable<DeviceBuffer>;
  /** By capacity; the sizes freed longest ago come first. */
  readonly #pool = new Map<number, Block[]>();
  #recentPeakBytes = 0;
  #idleTimer: ReturnType<typeof setTimeout> | undefined;
  #wasUsed = false;

  constructor(source: Device | HostAllocator, limitBytes: number) {
    this.device = typeof source === 'function' ? undefined : source;
    this.#allocate = typeof source === 'function' ? source : (bytes) => onDevice(source, () => source.allocate(bytes));
    this.id = this.device?.info.id ?? 'cpu';
    this.limitBytes = limitBytes;
  }

  /** A pooled block of up to twice the size, if there is one. */
  reuse(bytes: number): Block | undefined {
    this.#wasUsed = true;
    if (this.pooledBytes < bytes) return undefined;
    const least = capacityFor(bytes);
    for (let capacity = least; capacity <= 2 * least; capacity = capacityFor(capacity + 1)) {
      const block = this.#pool.get(capacity)?.pop();
      if (block === undefined) continue;
      this.pooledBytes -= capacity;
      this.charge(capacity);
      return block;
    }
    return undefined;
  }

  fits(bytes: number): boolean {
    return this.usedBytes + bytes <= this.limitBytes;
  }

  /** Allocates anew. The caller decides whether the limit allows it. */
  grow(bytes: number): Awaitable<Block> {
    const rounded = capacityFor(bytes);
    const isRoundable = this.fits(rounded) && rounded <= (this.device?.info.maxBufferBytes ?? Infinity);
    const capacity = isRoundable ? rounded : bytes;
    this.charge(capacity);
    const worthKeeping = Math.max(POOL_FLOOR_BYTES, 1.5 * this.#recentPeakBytes - this.usedBytes);
    this.trim(Math.min(worthKeeping, this.limitBytes - this.usedBytes));
    const refund = (error: unknown): never => {
      this.charge(-capacity);
      if (!(error instanceof RangeError)) throw error;
      throw new OutOfMemoryError(`${this.id} could not allocate ${bytes} bytes`, { cause: error });
    };
    try {
      const buffer = this.#allocate(capacity);
      return andThen(buffer instanceof Promise ? buffer.catch(refund) : buffer, (made) => ({
        space: this,
        buffer: made,
        capacity,
      }));
    } catch (error) {
      return refund(error);
    }
  }

  /** Counts memory that the pool does not own. */
  charge(bytes: number): void {
    this.usedBytes += bytes;
    if (this.usedBytes <= this.#recentPeakBytes) return;
    this.#recentPeakBytes = this.usedBytes;
    this.peakBytes = Math.max(this.peakBytes, this.usedBytes);
  }

  /** `isGarbage`: found by the collector. Pooling all of that on the host would put off each collection further. */
  release(block: Block, isGarbage = false): void {
    this.usedBytes -= block.capacity;
    if (this.isGone) return;
    if (
      block.capacity !== capacityFor(block.capacity) ||
      (isGarbage && !this.device && this.pooledBytes >= POOL_FLOOR_BYTES)
    ) {
      this.device?.free(block.buffer);
      return;
    }
    const blocks = this.#pool.get(block.capacity);
    if (blocks) blocks.push(block);
    else this.#pool.set(block.capacity, [block]);
    this.pooledBytes += block.capacity;
    if (this.#idleTimer === undefined) this.#watchForIdleness();
  }

  /** Frees pooled blocks until at most `bytes` of them remain. */
  trim(bytes: number): void {
    if (this.pooledBytes <= bytes) return;
    for (const [capacity, blocks] of this.#pool) {
      while (this.pooledBytes > bytes && blocks.length > 0) {
        const { buffer } = blocks.shift() as Block;
        this.pooledBytes -= capacity;
        if (!this.isGone) this.device?.free(buffer);
      }
      if (blocks.length === 0) this.#pool.delete(capacity);
    }
  }

  #watchForIdleness(): void {
    this.#wasUsed = false;
    this.#idleTimer = setTimeout(() => {
      this.#idleTimer = undefined;
      if (this.#wasUsed) return this.#watchForIdleness();
      this.#recentPeakBytes = 0;
      this.trim(0);
    }, IDLE_MS);
    this.#idleTimer.unref?.();
  }
}

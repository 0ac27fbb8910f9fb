/**
 * Residency. Device memory is a cache: under pressure the least recently used copies are dropped, and a copy that is
 * the only one is first spilled to the host.
 */
import { DataLostError, OutOfMemoryError } from '../core/errors.ts';
import type { HostAllocator, HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, andThen, attempt } from '../core/pacing.ts';
import type { Device, DeviceBuffer } from '../devices/device.ts';
import { collectGarbage, finalizer } from './garbage.ts';
import { type Block, Space } from './space.ts';
import { Residence, Storage } from './storage.ts';
import { Traffic } from './traffic.ts';

/** Below this, pooling and a finalizer would cost more than the arithmetic. */
export const TINY_BYTES = 8192;
/** How long to wait for the collector: briefly to keep garbage down, and longer before declaring memory full. */
const TIDYING_PATIENCE_MS = 30;
const FULL_PATIENCE_MS = 500;
/** Garbage on a device may reach this share of its memory. More means fewer collections. */
const GARBAGE_SHARE = 1 / 16;
const MOST_GARBAGE_BYTES = 4 * 2 ** 30;

export class Memory {
  readonly host: Space;
  readonly allocateHost: HostAllocator;
  readonly traffic = new Traffic();
  readonly #residences = new Set<Residence>();
  /** The use of each device at which to look for garbage next. */
  readonly #watermarks = new WeakMap<Space, number>();
  readonly #lent = new WeakMap<HostBuffer, Block>();
  #clock = 0;

  constructor(allocateHost: HostAllocator) {
    this.allocateHost = allocateHost;
    this.host = new Space(allocateHost, Infinity);
  }

  spaceFor(device: Device): Space {
    return device.info.sharesHostMemory ? this.host : new Space(device, device.info.memoryBytes);
  }

  /** Memory for `adopt`. Pages from the pool are already mapped, which makes filling them several times faster. */
  allocateOwn(bytes: number): HostBuffer {
    if (bytes < TINY_BYTES) return this.allocateHost(bytes);
    const block = this.host.reuse(bytes) ?? (this.host.grow(bytes) as Block);
    this.host.charge(-block.capacity);
    const span = spanOf(block.buffer, bytes);
    this.#lent.set(span, block);
    return span;
  }

  /** Takes over host memory that holds a tensor's values. */
  adopt(data: HostBuffer): Storage {
    const storage = new Storage(data.byteLength, data);
    storage.isWatched = true;
    storage.ownBlock = this.#lent.get(data);
    this.#lent.delete(data);
    if (data.byteLength >= TINY_BYTES) {
      this.residenceOf(storage).chargedTo = this.host;
      this.host.charge(data.byteLength);
    }
    return storage;
  }

  /** For a storage that outlives its evaluation, and that nobody has to release. */
  watch(storage: Storage): void {
    if (storage.isWatched) return;
    storage.isWatched = true;
    if (storage.residence) finalizer.register(storage, storage.residence);
  }

  residenceOf(storage: Storage): Residence {
    if (storage.residence === undefined) {
      storage.residence = new Residence(storage.byteLength, storage.own !== undefined, this.#residences);
      if (storage.isWatched) finalizer.register(storage, storage.residence);
    }
    return storage.residence;
  }

  touch({ residence }: Storage): void {
    if (residence !== undefined) residence.lastUse = ++this.#clock;
  }

  /** The storage takes the block. */
  attach(storage: Storage, block: Block, form?: string): void {
    if (block.space.isGone) block.space.release(block);
    else this.residenceOf(storage).copies.push({ block, form });
    this.touch(storage);
  }

  allocate(space: Space, bytes: number): Awaitable<Block> {
    const pooled = space.reuse(bytes);
    if (pooled) return pooled;
    if (!space.fits(bytes) || space.usedBytes > this.#watermark(space))
      return this.#allocateUnderPressure(space, bytes);
    return attempt(
      () => space.grow(bytes),
      (error) =>
        error instanceof OutOfMemoryError ? this.#allocateUnderPressure(space, bytes, error) : Promise.reject(error),
    );
  }

  /** Makes sure that the values are on `space`. The caller has locked the storage. */
  fetch(storage: Storage, space: Space): Awaitable<unknown> {
    if (storage.bufferOn(space)) return undefined;
    if (space !== this.host && !storage.bufferOn(this.host)) {
      return andThen(this.fetch(storage, this.host), () => this.fetch(storage, space));
    }
    return this.change(storage, () => (storage.bufferOn(space) ? undefined : this.#transfer(storage, space)));
  }

  /** Copies the values out, leaving no copy behind. The caller has locked the storage. */
  read(storage: Storage, target: HostBuffer, hostDevice: Device | undefined): Awaitable<void> {
    const onHost = storage.bufferOn(this.host) as HostBuffer | undefined;
    if (onHost) return this.traffic.copyOnHost(onHost, target, hostDevice);
    return this.traffic.download(sourceOf(storage.residence), target);
  }

  /** Runs one transfer or packing of a storage at a time, so that two evaluations never make the same copy. */
  change(storage: Storage, work: () => Awaitable<unknown>): Awaitable<unknown> {
    return changeResidence(this.residenceOf(storage), work);
  }

  /** Moves a tiny result out of a heap on the same chip, where it would need a finalizer. */
  bringHome(storage: Storage, block: Block): Awaitable<void> {
    const own = this.allocateHost(storage.byteLength);
    return andThen(this.traffic.download(block, own), () => {
      storage.own = own;
      if (storage.residence) storage.residence.hasOwnCopy = true;
    });
  }

  /** Before a device closes: whatever only it holds moves to the host. */
  async evacuate(space: Space): Promise<void> {
    if (space !== this.host && space.usedBytes > 0) await collectGarbage(TIDYING_PATIENCE_MS);
    for (const residence of [...this.#residences]) await this.#evictFrom(residence, space);
    space.trim(0);
  }

  /** The device is gone. Tensors that only it held will report that when read. */
  abandon(space: Space): void {
    if (space === this.host) return;
    space.isGone = true;
    for (const residence of this.#residences) residence.drop(space);
    space.trim(0);
  }

  #watermark(space: Space): number {
    // The collector sees host buffers by itself.
    if (space === this.host) return Infinity;
    return Math.min(space.limitBytes * GARBAGE_SHARE, MOST_GARBAGE_BYTES) + (this.#watermarks.get(space) ?? 0);
  }

  #transfer(storage: Storage, space: Space): Awaitable<unknown> {
    const { byteLength } = storage;
    return andThen(this.allocate(space, byteLength), (block) => {
      const copy = (): Awaitable<void> =>
        space === this.host
          ? this.traffic.download(sourceOf(storage.residence), spanOf(block.buffer, byteLength))
          : this.traffic.upload(spanOf(storage.bufferOn(this.host) as DeviceBuffer, byteLength), block);
      return andThen(attempt(copy, releasing(block)), () => this.attach(storage, block));
    });
  }

  async #allocateUnderPressure(space: Space, bytes: number, earlier?: OutOfMemoryError): Promise<Block> {
    let refusal = earlier;
    if (bytes <= space.limitBytes) {
      const patienceMs = refusal || !space.fits(bytes) ? FULL_PATIENCE_MS : TIDYING_PATIENCE_MS;
      if (await collectGarbage(patienceMs)) this.#watermarks.set(space, 1.5 * space.usedBytes);
      do {
        const pooled = space.reuse(bytes);
        if (pooled) return pooled;
        if (!space.fits(bytes)) continue;
        if (refusal) space.trim(0);
        try {
          return await space.grow(bytes);
        } catch (error) {
          if (!(error instanceof OutOfMemoryError)) throw error;
          refusal = error;
        }
      } while ((space.pooledBytes > 0 && space.fits(bytes)) || (await this.#evict(space, bytes)));
    }
    const limit = Number.isFinite(space.limitBytes) ? ` of ${space.limitBytes}` : '';
    throw new OutOfMemoryError(
      `${space.id} has no room for ${bytes} more bytes, with ${space.usedBytes}${limit} in use`,
      { cause: refusal },
    );
  }

  /** Frees about `bytes`, or at least something, and says whether it could. */
  async #evict(space: Space, bytes: number): Promise<boolean> {
    const goal = space.fits(bytes) ? space.usedBytes - bytes : space.limitBytes - bytes;
    const before = space.usedBytes;
    const residents = [...this.#residences].filter(({ copies }) => copies.some(({ block }) => block.space === space));
    for (const residence of residents.sort((a, b) => a.lastUse - b.lastUse)) {
      if (space.usedBytes <= goal) break;
      if (residence.locks === 0) await this.#evictFrom(residence, space);
    }
    return space.usedBytes < before;
  }

  async #evictFrom(residence: Residence, space: Space): Promise<void> {
    const isSole = (): boolean =>
      !residence.hasOwnCopy && residence.copies.every(({ block, form }) => block.space === space || form !== undefined);
    if (space !== this.host && residence.find(space) && isSole())
      await changeResidence(residence, () => this.#spill(residence, space));
    // The host is where everything else is evicted to, so only derived forms can leave it.
    if (residence.locks === 0) residence.drop(space, space === this.host);
  }

  /** The host's limit does not refuse a spill: that would lose data. */
  async #spill(residence: Residence, space: Space): Promise<void> {
    const source = residence.find(space);
    if (!source || residence.find(this.host)) return;
    const { byteLength } = residence;
    const block = this.host.reuse(byteLength) ?? (await this.host.grow(byteLength));
    await attempt(() => this.traffic.download(source.block, spanOf(block.buffer, byteLength)), releasing(block));
    residence.copies.push({ block, form: undefined });
  }
}

/** The first `byteLength` bytes of a host block, which the pool may have rounded up. */
export function spanOf(hostBuffer: DeviceBuffer, byteLength: number): HostBuffer {
  const host = hostBuffer as HostBuffer;
  return host.byteLength === byteLength
    ? host
    : { buffer: host.buffer, byteOffset: host.byteOffset, byteLength, address: host.address };
}

/** A failure handler that gives the block back. */
export function releasing(block: Block): (error: unknown) => never {
  return (error) => {
    block.space.release(block);
    throw error;
  };
}

function sourceOf(residence: Residence | undefined): Block {
  const copy = residence?.copies.find(({ form }) => form === undefined);
  if (copy) return copy.block;
  throw new DataLostError('the only copy of a tensor was on a device that was lost, and it cannot be recomputed');
}

function changeResidence(residence: Residence, work: () => Awaitable<unknown>): Awaitable<unknown> {
  if (residence.changing) return residence.changing.then(() => changeResidence(residence, work));
  const result = work();
  if (!(result instanceof Promise)) return result;
  const finish = (): void => {
    residence.changing = undefined;
  };
  residence.changing = result.then(finish, finish);
  return result;
}

/** The values of a tensor, wherever they are. */
import type { HostBuffer } from '../core/host-buffer.ts';
import type { DeviceBuffer } from '../devices/device.ts';
import type { Stored } from '../graph/node.ts';
import type { Block, Space } from './space.ts';

interface Copy {
  readonly block: Block;
  /** The key of a derived form; absent for the values themselves. */
  readonly form: string | undefined;
}

/** Per tensor and device. Shapes that call for more take turns, which costs one packing each time. */
const MAX_FORMS = 3;

/** The pooled blocks of one storage. It does not refer back to the storage, so it can be its finalizer's argument. */
export class Residence {
  readonly byteLength: number;
  copies: Copy[] = [];
  /** Work in flight is using it, so it may not be evicted. */
  locks = 0;
  lastUse = 0;
  /** The storage has a host copy of its own, outside any pool. */
  hasOwnCopy: boolean;
  /** Where that copy is counted, if it is large enough to count. */
  chargedTo: Space | undefined = undefined;
  /** The transfer or packing in progress; it never rejects. */
  changing: Promise<void> | undefined = undefined;
  readonly #all: Set<Residence>;
  #droppedForms: ReadonlySet<string> | undefined;
  #takesTurns = false;

  constructor(byteLength: number, hasOwnCopy: boolean, all: Set<Residence>) {
    this.byteLength = byteLength;
    this.hasOwnCopy = hasOwnCopy;
    this.#all = all;
    all.add(this);
  }

  find(space: Space, form?: string): Copy | undefined {
    for (const copy of this.copies) if (copy.block.space === space && copy.form === form) return copy;
    return undefined;
  }

  drop(space: Space, formsOnly = false): void {
    const isDropped = ({ block, form }: Copy): boolean => block.space === space && (!formsOnly || form !== undefined);
    for (const { block } of this.copies.filter(isDropped)) space.release(block);
    this.copies = this.copies.filter((copy) => !isDropped(copy));
  }

  /**
   * Drops the oldest forms past the limit, unless work other than the caller's may be using them. A new form mostly
   * follows a change of kernel, so it replaces the others until one that was dropped is needed again.
   */
  makeRoomForForm(space: Space, needed: readonly { readonly key: string }[]): void {
    this.#takesTurns ||= needed.some(({ key }) => this.#droppedForms?.has(key));
    const forms = this.copies.filter(
      ({ block, form }) => block.space === space && form !== undefined && !needed.some(({ key }) => key === form),
    );
    const stale =
      this.locks > 1 ? [] : forms.slice(0, Math.max(0, forms.length + 1 - (this.#takesTurns ? MAX_FORMS : 1)));
    for (const { block, form } of stale) {
      space.release(block);
      if (!this.#takesTurns) this.#droppedForms = new Set(this.#droppedForms).add(form as string);
    }
    this.copies = this.copies.filter((copy) => !stale.includes(copy));
  }

  free(isGarbage = false): void {
    if (this.changing) {
      void this.changing.then(() => this.free(isGarbage));
      return;
    }
    for (const { block } of this.copies) block.space.release(block, isGarbage);
    this.copies = [];
    this.chargedTo?.charge(-this.byteLength);
    this.chargedTo = undefined;
    this.#all.delete(this);
  }
}

export class Storage implements Stored {
  readonly byteLength: number;
  /**
   * A host copy that the garbage collector frees directly, as it must for tensors made in a loop that never yields
   * to a finalizer. Tiny results have only this, and cost no bookkeeping.
   */
  own: HostBuffer | undefined;
  /** The block behind `own`, if that came from the pool and can go back to it. */
  ownBlock: Block | undefined = undefined;
  /** The block that is `own`, and may be longer than the values, for a storage that is sure to be released. */
  borrowed: Block | undefined = undefined;
  residence: Residence | undefined = undefined;
  /** Steps made it, so the next value of a loop's state will appear wherever those steps run. */
  isComputed = false;
  /** A finalizer will free its residence. */
  isWatched = false;
  uses = 0;
  productUses = 0;
  nonZeros: number | undefined = undefined;
  /** The least and greatest element, once checked as indices. */
  indexRange: readonly [number, number] | undefined = undefined;
  /** The time that evaluations have lost because it was not on a better device. */
  rentMs = 0;
  /** Regions of it that parts of steps have used, which it retains. */
  slices: Map<string, Storage> | undefined = undefined;
  #owners = 0;

  constructor(byteLength: number, own: HostBuffer | undefined) {
    this.byteLength = byteLength;
    this.own = own;
  }

  bufferOn(space: Space): DeviceBuffer | undefined {
    if (this.own !== undefined && space.device === undefined) return this.own;
    return this.residence?.find(space)?.block.buffer;
  }

  retain(): void {
    this.#owners++;
  }

  release(): void {
    if (--this.#owners > 0) return;
    const { ownBlock, borrowed } = this;
    this.own = this.ownBlock = this.borrowed = undefined;
    borrowed?.space.release(borrowed);
    if (this.slices !== undefined) for (const slice of this.slices.values()) slice.release();
    this.residence?.free();
    ownBlock?.space.charge(ownBlock.capacity);
    ownBlock?.space.release(ownBlock);
  }
}

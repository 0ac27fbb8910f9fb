/**
 * Which value each register holds at the point being emitted, and the moves, spills and reloads that change that.
 * A live value that is in no register is in its home: a stack slot, or the constant pool. Nothing here alters the flags.
 */
import { type Assembler, at, fitsInt32, type Memory, NONE, RSP } from './assembler.ts';
import { type Bank, X86 } from './encodings.ts';
import type { Virtual } from './machine.ts';

export const BANKS: readonly Bank[] = ['general', 'vector', 'mask'];

const LOAD = { general: X86.mov, vector: X86.vmovups, mask: X86.kmovw };
const STORE = { general: X86.movStore, vector: X86.vmovupsStore, mask: X86.kmovwStore };
const SCALAR_SLOT_BYTES = 8;

/** Where values are when control reaches a label. */
export type Placement = Map<Virtual, { readonly register: number; readonly dirty: boolean }>;

export class RegisterFile {
  /** Bit sets of the registers that may be allocated, those that are free, and those that were ever written. */
  readonly usable: Readonly<Record<Bank, number>>;
  readonly free: Record<Bank, number>;
  readonly touched: Record<Bank, number> = { general: 0, vector: 0, mask: 0 };
  readonly holders: Readonly<Record<Bank, (Virtual | undefined)[]>> = {
    general: Array(16).fill(undefined),
    vector: Array(32).fill(undefined),
    mask: Array(8).fill(undefined),
  };
  /** The position being emitted. */
  position = 0;
  frameBytes = 0;
  readonly #assembler: Assembler;
  readonly #vectorBytes: number;
  readonly #slotOwners: Virtual[] = [];

  constructor(assembler: Assembler, vectorBytes: number) {
    this.#assembler = assembler;
    this.#vectorBytes = vectorBytes;
    // k0 cannot be a write mask.
    this.usable = { general: 0xffff & ~(1 << RSP), vector: vectorBytes === 64 ? ~0 : 0xffff, mask: 0xfe };
    this.free = { ...this.usable };
  }

  held(bank: Bank): Virtual[] {
    return this.holders[bank].filter((value) => value !== undefined);
  }

  occupy(value: Virtual, register: number, dirty: boolean): void {
    this.holders[value.bank][register] = value;
    this.free[value.bank] &= ~(1 << register);
    this.touched[value.bank] |= 1 << register;
    value.register = register;
    value.dirty = dirty;
  }

  /** Frees the value's register without saving it. */
  release(value: Virtual): void {
    if (value.register === NONE) return;
    this.holders[value.bank][value.register] = undefined;
    this.free[value.bank] |= 1 << value.register;
    value.register = NONE;
  }

  spill(value: Virtual): void {
    if (value.dirty) {
      if (value.slot < 0) this.#assignSlot(value);
      this.#assembler.emit(STORE[value.bank], value.bytes, value.register, NONE, this.home(value));
    }
    this.release(value);
  }

  home(value: Virtual): Memory {
    if (value.words) return this.#assembler.constant(value.words);
    if (value.slot < 0) throw new RangeError('x86: a value is read outside the block that defines it');
    return at(RSP, value.slot);
  }

  /** Copies the value from wherever it is to a register, and records nothing. */
  copy(value: Virtual, register: number): void {
    const { bank, bytes, integer } = value;
    if (value.register !== NONE) {
      this.#assembler.emit(LOAD[bank], bytes, register, NONE, value.register);
    } else if (integer !== undefined && fitsInt32(integer)) {
      this.#assembler.emit(X86.movImmediate, 8, NONE, NONE, register, integer);
    } else if (bank === 'vector' && value.words?.every((word) => word === 0)) {
      this.#assembler.emit(X86.vxorps, 16, register, register, register);
    } else {
      this.#assembler.emit(LOAD[bank], bytes, register, NONE, this.home(value));
    }
  }

  /** Makes `register`, which is free, the one that holds the value. */
  bring(value: Virtual, register: number): void {
    const dirty = value.register !== NONE && value.dirty;
    this.copy(value, register);
    this.release(value);
    this.occupy(value, register, dirty);
  }

  /** The present places of the values that live to `end`. Those about to be assigned count as dirty. */
  placement(end: number, assigned?: ReadonlySet<Virtual>): Placement {
    const placement: Placement = new Map();
    for (const bank of BANKS) {
      for (const value of this.holders[bank]) {
        if (!value || value.end < end) continue;
        placement.set(value, { register: value.register, dirty: value.dirty || assigned?.has(value) === true });
      }
    }
    return placement;
  }

  /** Emits what brings about `target`. Values that it leaves out go home if they live to `end`. */
  arrange(target: Placement, end: number): void {
    let misplaced: [Virtual, number][] = [];
    for (const bank of BANKS) {
      for (const value of this.holders[bank]) {
        if (!value) continue;
        const register = target.get(value)?.register;
        if (register === undefined && value.end >= end) this.spill(value);
        else if (register === undefined) this.release(value);
        else if (register !== value.register) misplaced.push([value, register]);
      }
    }
    while (misplaced.length > 0) {
      const blocked: [Virtual, number][] = [];
      for (const [value, register] of misplaced) {
        if (this.holders[value.bank][register]) blocked.push([value, register]);
        else this.bring(value, register);
      }
      // When none could move they form cycles, and one has to go round through memory.
      if (blocked.length === misplaced.length) this.spill(blocked.splice(0, 1)[0][0]);
      misplaced = blocked;
    }
    for (const [value, { register }] of target) if (value.register === NONE) this.bring(value, register);
  }

  /** Takes `placement` as given, where emission goes on at a label. */
  assume(placement: Placement): void {
    for (const bank of BANKS) for (const value of this.holders[bank]) if (value) this.release(value);
    for (const [value, { register, dirty }] of placement) {
      if (value.end > this.position) this.occupy(value, register, dirty);
    }
  }

  #assignSlot(value: Virtual): void {
    const isVector = value.bank === 'vector';
    const vacant = this.#slotOwners.findIndex(
      (owner) => owner.end < this.position && (owner.bank === 'vector') === isVector,
    );
    if (vacant >= 0) {
      value.slot = this.#slotOwners[vacant].slot;
      this.#slotOwners[vacant] = value;
      return;
    }
    const bytes = isVector ? this.#vectorBytes : SCALAR_SLOT_BYTES;
    value.slot = Math.ceil(this.frameBytes / bytes) * bytes;
    this.frameBytes = value.slot + bytes;
    this.#slotOwners.push(value);
  }
}

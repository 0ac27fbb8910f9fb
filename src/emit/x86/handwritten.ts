/** For the few functions that the kernel IR cannot express: 64-bit integer code on registers chosen by hand. */
import { Assembler, type Label, type Memory, NONE, RAX, RDX, wordsOf } from './assembler.ts';
import { type Convention, enterFrame, type Frame, leaveFrame } from './convention.ts';
import { BARE, CONDITION, type Encoding, X86 } from './encodings.ts';

/** A register's number, a place in memory, or a constant. */
type Source = number | Memory | { readonly value: number };

/** Windows lets a callee use this much of its caller's frame. */
const SHADOW_BYTES = 32;

export class Handwritten extends Assembler {
  readonly arguments: readonly number[];
  readonly #frame: Frame;

  /** Starts a function that may use every general register, and call others. */
  constructor(convention: Convention) {
    super();
    this.arguments = convention.arguments;
    this.#frame = { general: convention.savedGeneral, vectors: [], localBytes: SHADOW_BYTES };
    enterFrame(this, this.#frame);
  }

  op(encoding: Encoding, reg: number, source: Source, immediate = 0): void {
    const rm = typeof source === 'object' && 'value' in source ? this.constant(wordsOf(source.value)) : source;
    this.emit(encoding, encoding.scheme === 'legacy' ? 8 : 16, reg, NONE, rm, immediate);
  }

  load(register: number, source: Source): void {
    this.op(X86.mov, register, source);
  }

  store(target: Memory, source: number | { readonly value: number }): void {
    if (typeof source === 'number') this.op(X86.movStore, source, target);
    else this.op(X86.movImmediate, NONE, target, source.value);
  }

  atomic(encoding: Encoding, register: number, target: Memory): void {
    this.bare(BARE.lock);
    this.op(encoding, register, target);
  }

  jumpWhen(register: number, relation: keyof typeof CONDITION, other: Source, label: Label): void {
    this.op(X86.cmp, register, other);
    this.jumpIf(CONDITION[relation], label);
  }

  /** The sources may not use argument registers. */
  call(target: Source, ...values: Source[]): void {
    for (const [position, value] of values.entries()) this.load(this.arguments[position], value);
    this.op(X86.call, NONE, target);
  }

  /** Leaves the time-stamp counter in rax, and overwrites rdx. */
  readClock(): void {
    this.bare(BARE.rdtsc);
    this.op(X86.shl, NONE, RDX, 32);
    this.op(X86.or, RAX, RDX);
  }

  return(value: number): void {
    this.load(RAX, { value });
    leaveFrame(this, this.#frame);
    this.bare(BARE.ret);
  }
}

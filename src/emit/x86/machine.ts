/** Machine code before register allocation: x86 instructions over virtual registers, in structured control flow. */
import type { Bank, Encoding } from './encodings.ts';

export class Virtual {
  readonly id: number;
  readonly bank: Bank;
  /** What a move or a spill has to copy. */
  bytes: number;
  /** The 32-bit words of a constant, which has no defining instruction. */
  words: readonly number[] | undefined = undefined;
  /** The value of a constant in the general bank. */
  integer: number | undefined = undefined;
  /** A variable, which moves write any number of times. Every other register is written once, by `origin`. */
  mutable = false;
  origin: Operation | undefined = undefined;

  // Kept while the code is being built.
  /** The nesting level of the innermost block in which it can change. */
  level = 0;
  changedAt = 0;

  // Filled in by the analyses.
  readCount = 0;
  /** The variable that it is on its way to. */
  hint: Virtual | undefined = undefined;
  /** Positions of its reads, in order. */
  readonly reads: number[] = [];
  start = 0;
  end = 0;
  /** Loops around its first write. */
  depth = 0;

  // Kept by the register allocator.
  register = -1;
  /** Where the enclosing loop or branch expects it. */
  preferred = -1;
  /** Its register holds something that memory does not. */
  dirty = false;
  slot = -1;
  readsPassed = 0;

  constructor(id: number, bank: Bank, bytes: number) {
    this.id = id;
    this.bank = bank;
    this.bytes = bytes;
  }
}

export interface Address {
  readonly base: Virtual;
  readonly index: Virtual | undefined;
  readonly scale: number;
  readonly displacement: number;
  readonly broadcast: boolean;
}

export function addressAt(base: Virtual, displacement = 0, index?: Virtual, scale = 1): Address {
  return { base, index, scale, displacement, broadcast: false };
}

/** Sources, by the field that encodes them. One in the field that the result takes is overwritten by it. */
export interface Fields {
  readonly reg?: Virtual;
  readonly vvvv?: Virtual;
  readonly rm?: Virtual | Address;
  /** The write mask, or the selector of a blend. */
  readonly mask?: Virtual;
  readonly zeroing?: boolean;
  readonly immediate?: number;
}

export interface Operation {
  readonly kind: 'operation';
  /** Without one, this copies `rm` to the variable `result`. */
  readonly encoding: Encoding | undefined;
  readonly size: number;
  result: Virtual | undefined;
  readonly reg: Virtual | undefined;
  vvvv: Virtual | undefined;
  rm: Virtual | Address | undefined;
  readonly mask: Virtual | undefined;
  readonly zeroing: boolean;
  readonly immediate: number;
  /** Every register that it reads. */
  sources: readonly Virtual[];
  readonly madeAt: number;
  /** Memory and addresses are the same for all operations of one epoch. */
  readonly epoch: number;
  /** Variables that it reads for the last time before they are written again. */
  releases: Virtual[] | undefined;
  /** On the first of a run of straight code: the variables that the run writes before it reads them. */
  discards: Virtual[] | undefined;
}

interface Region {
  start: number;
  end: number;
  /** The variables written inside. */
  readonly assigned: Set<Virtual>;
}

/** Runs `body`, which ends by setting the flags, again for as long as `repeatIf` holds. */
export interface Loop extends Region {
  readonly kind: 'loop';
  /** Tested on the flags that the operation before it left. */
  readonly skipIf: number | undefined;
  readonly repeatIf: number;
  readonly body: Node[];
  /** For each register from outside that it uses, about how often in one round. */
  readonly weights: Map<Virtual, number>;
  /** The most registers of each bank that it needs for values of its own. */
  readonly pressure: Record<Bank, number>;
}

export interface Branch extends Region {
  readonly kind: 'branch';
  readonly condition: number;
  readonly taken: Node[];
  readonly otherwise: Node[];
}

/** Passes over the code are generators, which pause this often so that their driver can let other work run. */
export const INSTRUCTIONS_PER_PAUSE = 64;

export type Node = Operation | Loop | Branch | { readonly kind: 'break' };

export function sourcesOf({ reg, vvvv, rm, mask }: Fields): Virtual[] {
  const sources: Virtual[] = [];
  if (reg) sources.push(reg);
  if (vvvv) sources.push(vvvv);
  if (mask) sources.push(mask);
  if (rm instanceof Virtual) sources.push(rm);
  else if (rm?.index) sources.push(rm.base, rm.index);
  else if (rm) sources.push(rm.base);
  return sources;
}

export function isAddress(operand: Virtual | Address | undefined): operand is Address {
  return operand !== undefined && !(operand instanceof Virtual);
}

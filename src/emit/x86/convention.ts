/** The two x86-64 calling conventions, and the stack frame that keeps either. */
import {
  type Assembler,
  at,
  NONE,
  R8,
  R9,
  R12,
  R13,
  R14,
  R15,
  RAX,
  RBP,
  RBX,
  RCX,
  RDI,
  RDX,
  RSI,
  RSP,
} from './assembler.ts';
import { X86 } from './encodings.ts';

export interface Convention {
  /** The registers of the first four integer arguments. */
  readonly arguments: readonly number[];
  readonly savedGeneral: readonly number[];
  /** Registers whose low 16 bytes the callee keeps. */
  readonly savedVectors: readonly number[];
}

export const SYSTEM_V: Convention = {
  arguments: [RDI, RSI, RDX, RCX],
  savedGeneral: [RBX, RBP, R12, R13, R14, R15],
  savedVectors: [],
};

export const WINDOWS: Convention = {
  arguments: [RCX, RDX, R8, R9],
  savedGeneral: [RBX, RBP, RSI, RDI, R12, R13, R14, R15],
  savedVectors: [6, 7, 8, 9, 10, 11, 12, 13, 14, 15],
};

/** Windows grows a stack only when its next page is touched. */
const PAGE_BYTES = 4096;
const FRAME_ALIGNMENT = 64;

/** `localBytes` from the aligned stack pointer up, then the caller's stack pointer, then the saved vectors. */
export interface Frame {
  readonly general: readonly number[];
  readonly vectors: readonly number[];
  readonly localBytes: number;
}

/** Overwrites rax, which carries no argument in either convention. */
export function enterFrame(assembler: Assembler, { general, vectors, localBytes }: Frame): void {
  for (const register of general) assembler.emit(X86.push, 4, NONE, NONE, register);
  if (localBytes + vectors.length === 0) return;
  const bytes = localBytes + 16 + 16 * vectors.length;
  assembler.emit(X86.mov, 8, RAX, NONE, RSP);
  for (let depth = PAGE_BYTES; depth <= bytes + FRAME_ALIGNMENT; depth += PAGE_BYTES) {
    assembler.emit(X86.cmp, 4, RAX, NONE, at(RSP, -depth));
  }
  assembler.emit(X86.subImmediate, 8, NONE, NONE, RSP, bytes);
  assembler.emit(X86.andImmediate, 8, NONE, NONE, RSP, -FRAME_ALIGNMENT);
  assembler.emit(X86.movStore, 8, RAX, NONE, at(RSP, localBytes));
  for (const [position, register] of vectors.entries()) {
    assembler.emit(X86.vmovupsStore, 16, register, NONE, at(RSP, localBytes + 16 + 16 * position));
  }
}

export function leaveFrame(assembler: Assembler, { general, vectors, localBytes }: Frame): void {
  for (const [position, register] of vectors.entries()) {
    assembler.emit(X86.vmovups, 16, register, NONE, at(RSP, localBytes + 16 + 16 * position));
  }
  if (localBytes + vectors.length > 0) assembler.emit(X86.mov, 8, RSP, NONE, at(RSP, localBytes));
  for (const register of general.toReversed()) assembler.emit(X86.pop, 4, NONE, NONE, register);
}

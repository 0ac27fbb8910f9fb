/**
 * The kernel IR: structured control flow over typed virtual registers. Emitters are pure functions of a `Kernel`.
 *
 * A register is written once, by the instruction that names it as `result`, and is visible to the end of that block.
 * The exception is a variable: `declare` makes it and `assign` overwrites it.
 */

/** `index` is a signed integer of `Kernel.indexBits` bits, always one lane. `bool` is a predicate or lane mask. */
export type ScalarType = 'f32' | 'f64' | 'i32' | 'index' | 'bool';

/** What memory holds. `u8` and `u16` load zero-extended to `i32`, and store its low bits. */
export type ElementType = 'f32' | 'f64' | 'i32' | 'u16' | 'u8';

export interface Operand {
  /** Unique in its kernel; -1 for a constant. */
  readonly id: number;
  readonly type: ScalarType;
  /** A power of two. On CPUs, at most one hardware register of `type`. GPUs treat lanes as separate scalars. */
  readonly lanes: number;
  /** Set on constants, which have this value in every lane and no defining instruction. `true` is 1. */
  readonly constant?: number | undefined;
}

export interface Memory {
  /** `global` is a bound buffer, `shared` belongs to a GPU workgroup. */
  readonly space: 'global' | 'shared';
  /** Position in `Kernel.buffers` or `Kernel.shared`. */
  readonly slot: number;
  readonly element: ElementType;
  /** Elements; shared memory only. */
  readonly length: number;
  readonly writable: boolean;
}

/**
 * Operands have the result's type and lanes unless noted.
 *
 * - `round` takes halves to even. `div` and `sqrt` on floats are correctly rounded where the target can be.
 * - Integers wrap. Integer `div` and `rem` take one lane, a dividend ≥ 0 and a divisor > 0.
 * - Float `min` and `max` return either operand when one is NaN. `minNaN` and `maxNaN` return NaN.
 * - `and`, `or`, `xor` and `not` take integers or bools. Shifts take integers and a constant count.
 * - Comparisons and `isNaN` give `bool`; only `ne` is true of NaN. They do not take bools.
 * - `fma(a, b, c)` is a × b + c, fused where the target can. Emitters never fuse a `mul` and an `add` themselves.
 * - `select(mask, a, b)` has a mask of the same lanes.
 * - `convert` changes the type between numbers. Float to integer truncates, and is arbitrary out of range (no trap).
 * - `bitcast` is between `f32` and `i32`. `highWord` gives the top 32 bits of an `f64`, and `fromHighWord` makes an
 *   `f64` whose low 32 bits are zero. `toHalf` rounds an `f32` to IEEE half bits in an `i32`; `fromHalf` undoes it.
 *   `toBfloat` is the same for bfloat16.
 * - `splat` repeats a scalar, `pack` takes one scalar per lane, and `extract` takes lane `immediates[0]`.
 * - `shuffle(a, b)` takes lane `immediates[i]` of a and b laid end to end. `anyLane` is a scalar: is any lane true?
 * - CPUs only, on vectors of `i32`: the `…Bytes` operations take each lane as four unsigned bytes. `zipParts(a, b)`
 *   alternates parts of `immediates[0]` bytes (1 or 2) from half `immediates[1]` of each 16-byte block of a and b.
 * - `subgroupXor` gives the operand as held by the thread whose id differs by xor with `immediates[0]`.
 */
export type Opcode =
  | ('neg' | 'abs' | 'sqrt' | 'floor' | 'round' | 'not' | 'isNaN')
  | ('add' | 'sub' | 'mul' | 'div' | 'rem' | 'min' | 'max' | 'minNaN' | 'maxNaN' | 'fma' | 'select')
  | ('and' | 'or' | 'xor' | 'shiftLeft' | 'shiftRight' | 'shiftRightUnsigned')
  | ('eq' | 'ne' | 'lt' | 'le' | 'gt' | 'ge')
  | ('convert' | 'bitcast' | 'highWord' | 'fromHighWord' | 'toHalf' | 'fromHalf' | 'toBfloat')
  | ('splat' | 'pack' | 'extract' | 'shuffle' | 'anyLane' | 'subgroupXor')
  | (ByteOpcode | 'zipParts');

export type ByteOpcode = 'addBytes' | 'subBytes' | 'minBytes' | 'maxBytes';

/**
 * On a GPU, `thread` is the position in a one-dimensional workgroup and `group*` the position in the grid.
 * On a CPU, `groupX` is the task and `thread` the pool thread that runs it, for addressing per-thread scratch.
 */
export type Builtin = 'thread' | 'groupX' | 'groupY' | 'groupZ';

/**
 * Lanes are consecutive elements from `index + offset`. On a GPU that position is a multiple of the lanes, which span
 * at most 16 bytes; CPUs need no alignment.
 */
export interface Access {
  readonly memory: Memory;
  readonly index: Operand;
  /** A constant number of elements, which folds into the addressing mode. */
  readonly offset: number;
  /** CPUs only: touch just the first `count` lanes (an index from 0 to the lanes). The rest load as zero. */
  readonly count?: Operand;
  /** CPUs only, for whole vectors of `u8` or `u16`: each lane is 32 bits of memory, and so holds several elements. */
  readonly packed?: boolean;
}

export type Instruction =
  | { kind: 'compute'; op: Opcode; result: Operand; operands: readonly Operand[]; immediates: readonly number[] }
  | { kind: 'argument'; result: Operand; slot: number }
  | { kind: 'builtin'; result: Operand; name: Builtin }
  | { kind: 'declare'; result: Operand; value: Operand }
  | { kind: 'assign'; variable: Operand; value: Operand }
  /** With `splat`, one element fills every lane. */
  | ({ kind: 'load'; result: Operand; splat: boolean } & Access)
  /** `streaming` hints that the data will not be read again soon. */
  | ({ kind: 'store'; value: Operand; streaming: boolean } & Access)
  /** A hint, which may point outside the buffer and which emitters may drop. */
  | ({ kind: 'prefetch' } & Access)
  /** for (counter = start; counter < end; counter += step). `end` and `step` do not change while it runs. */
  | { kind: 'loop'; counter: Operand; start: Operand; end: Operand; step: Operand; body: Instruction[] }
  /** Leaves the innermost loop. */
  | { kind: 'break' }
  | { kind: 'branch'; condition: Operand; taken: Instruction[]; otherwise: Instruction[] }
  /** Orders the workgroup's shared and global accesses. Every thread of the workgroup must reach it. */
  | { kind: 'barrier' }
  /** An operation that only one emitter knows, such as a tensor-core product. It may also overwrite variables. */
  | {
      kind: 'intrinsic';
      name: string;
      results: readonly Operand[];
      operands: readonly Operand[];
      memories: readonly Memory[];
      immediates: readonly (number | string)[];
    };

export interface Kernel {
  /** A valid identifier in every target language. */
  readonly name: string;
  readonly buffers: readonly Memory[];
  readonly shared: readonly Memory[];
  /** Scalars passed at launch. */
  readonly arguments: readonly ScalarType[];
  /** Threads per workgroup; 1 on CPUs. */
  readonly workgroupSize: number;
  /** A hint on GPUs: use few enough registers that this many workgroups share a compute unit. */
  readonly residentGroups?: number;
  readonly indexBits: 32 | 64;
  readonly body: readonly Instruction[];
}

export const ELEMENT_BYTES: Readonly<Record<ElementType, number>> = { f32: 4, f64: 8, i32: 4, u16: 2, u8: 1 };

/** The bytes of memory behind each lane. */
export function bytesPerLane({ memory, packed }: Access): number {
  return ELEMENT_BYTES[packed ? 'i32' : memory.element];
}

/** The operands that an instruction itself reads, leaving out its nested blocks. */
export function operandsOf(instruction: Instruction): readonly Operand[] {
  switch (instruction.kind) {
    case 'compute':
    case 'intrinsic':
      return instruction.operands;
    case 'declare':
    case 'assign':
      return [instruction.value];
    case 'load':
    case 'prefetch':
      return instruction.count ? [instruction.index, instruction.count] : [instruction.index];
    case 'store':
      return [instruction.value, instruction.index, ...(instruction.count ? [instruction.count] : [])];
    case 'loop':
      return [instruction.start, instruction.end, instruction.step];
    case 'branch':
      return [instruction.condition];
    default:
      return [];
  }
}

export function blocksOf(instruction: Instruction): Instruction[][] {
  if (instruction.kind === 'loop') return [instruction.body];
  return instruction.kind === 'branch' ? [instruction.taken, instruction.otherwise] : [];
}

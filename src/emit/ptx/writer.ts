/** The text of one PTX function as it grows, and the names that it gives to operands and memories. */
import { ELEMENT_BYTES, type Kernel, type Memory, type Operand, type ScalarType } from '../../ir/kernel.ts';

/**
 * The instruction sets that we write for. Drivers compile the first two for every later card too; `sm_90a` adds
 * Hopper's own instructions and runs nowhere else.
 */
export type Architecture = 'sm_50' | 'sm_80' | 'sm_90a';

type Bits = 'pred' | 'b16' | 'b32' | 'b64';
type PtxType = 'f32' | 'f64' | 's32' | 's64' | 'pred';

/** Wide enough for any vector access. */
const SHARED_ALIGNMENT = 16;

export class Writer {
  readonly architecture: Architecture;
  readonly lines: string[] = [];
  /** Performance directives, which go between the parameters and the body. */
  readonly directives = new Set<string>();
  readonly sharedBytes: number;
  /** How many tensor maps follow the kernel's arguments. */
  tensorMaps = 0;
  readonly #indexType: PtxType;
  readonly #sharedOffsets: number[] = [];
  readonly #names = new Map<number, string[]>();
  readonly #counts = { pred: 0, b16: 0, b32: 0, b64: 0 };
  #labels = 0;

  constructor(kernel: Kernel, architecture: Architecture) {
    this.architecture = architecture;
    this.#indexType = kernel.indexBits === 32 ? 's32' : 's64';
    let bytes = 0;
    for (const { element, length } of kernel.shared) {
      this.#sharedOffsets.push(bytes);
      bytes += Math.ceil((length * ELEMENT_BYTES[element]) / SHARED_ALIGNMENT) * SHARED_ALIGNMENT;
    }
    this.sharedBytes = bytes;
  }

  line(mnemonic: string, ...operands: (string | number)[]): void {
    this.lines.push(`  ${mnemonic} ${operands.join(', ')};`);
  }

  label(): string {
    return `L${this.#labels++}`;
  }

  place(label: string): void {
    this.lines.push(`${label}:`);
  }

  typeOf(type: ScalarType): PtxType {
    if (type === 'index') return this.#indexType;
    if (type === 'i32') return 's32';
    return type === 'bool' ? 'pred' : type;
  }

  /** The untyped spelling, which bitwise instructions take. */
  bitsOf(type: ScalarType): 'pred' | 'b32' | 'b64' {
    const name = this.typeOf(type);
    if (name === 'pred') return name;
    return name.endsWith('64') ? 'b64' : 'b32';
  }

  temporary(bits: Bits): string {
    return `%${bits}_${this.#counts[bits]++}`;
  }

  /** Writes an instruction whose result goes to a new register, and returns that. */
  derive(bits: Bits, mnemonic: string, ...inputs: (string | number)[]): string {
    const result = this.temporary(bits);
    this.line(mnemonic, result, ...inputs);
    return result;
  }

  /** A register or literal for each lane. */
  lanes(operand: Operand): string[] {
    const { id, type, lanes, constant } = operand;
    if (constant !== undefined) return new Array<string>(lanes).fill(literal(type, constant));
    let names = this.#names.get(id);
    if (!names) {
      names = Array.from({ length: lanes }, () => this.temporary(this.bitsOf(type)));
      this.#names.set(id, names);
    }
    return names;
  }

  /** Like `lanes`, for the places where a literal is not allowed. */
  registers(operand: Operand): string[] {
    if (operand.constant === undefined) return this.lanes(operand);
    const register = this.derive(this.bitsOf(operand.type), `mov.${this.typeOf(operand.type)}`, this.scalar(operand));
    return new Array<string>(operand.lanes).fill(register);
  }

  scalar(operand: Operand): string {
    return this.lanes(operand)[0];
  }

  /** An integer operand as 32 bits. */
  word(operand: Operand): string {
    if (operand.constant !== undefined || this.bitsOf(operand.type) === 'b32') return this.scalar(operand);
    return this.derive('b32', 'cvt.u32.u64', this.scalar(operand));
  }

  /** A register with the address of an element, in the memory's own state space. */
  pointer(memory: Memory, index: Operand): string {
    const bytes = ELEMENT_BYTES[memory.element];
    if (memory.space === 'shared') {
      const pointer = this.temporary('b32');
      this.line('mad.lo.s32', pointer, this.word(index), bytes, '%shared');
      const start = this.#sharedOffsets[memory.slot];
      if (start > 0) this.line('add.s32', pointer, pointer, start);
      return pointer;
    }
    const pointer = this.temporary('b64');
    const multiplyAdd = this.bitsOf(index.type) === 'b32' ? 'mad.wide.s32' : 'mad.lo.s64';
    this.line(multiplyAdd, pointer, this.scalar(index), bytes, `%buffer${memory.slot}`);
    return pointer;
  }

  /** The bracketed address of the element at `index + offset`. */
  address(memory: Memory, index: Operand, offset = 0): string {
    const pointer = this.pointer(memory, index);
    const bytes = offset * ELEMENT_BYTES[memory.element];
    if (bytes === (bytes | 0)) return `[${pointer}+${bytes}]`;
    this.line('add.s64', pointer, pointer, bytes);
    return `[${pointer}]`;
  }

  declarations(): string[] {
    return Object.entries(this.#counts).map(([bits, count]) => `  .reg .${bits} %${bits}_<${count + 1}>;`);
  }
}

export function vector(names: readonly string[]): string {
  return `{${names.join(', ')}}`;
}

const scratch = new DataView(new ArrayBuffer(8));

function literal(type: ScalarType, value: number): string {
  const hex = (position: number): string => scratch.getUint32(position).toString(16).padStart(8, '0');
  if (type === 'f32') {
    scratch.setFloat32(0, value);
    return `0f${hex(0)}`;
  }
  if (type === 'f64') {
    scratch.setFloat64(0, value);
    return `0d${hex(0)}${hex(4)}`;
  }
  if (type === 'bool') return value ? '%true' : '%false';
  return String(value);
}

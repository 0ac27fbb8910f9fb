/** Turns rows of the encoding table and physical operands into bytes, with labels and a pool of constants. */
import { BARE, type Encoding, JUMP, memoryBytes, NOPS } from './encodings.ts';

export const [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15] = Array(16).keys();

/** Stands for a register field that the instruction does not use. */
export const NONE = -1;

const LEGACY_PREFIXES = [0, 0x66, 0xf3, 0xf2];
const [REX, ESCAPE, VEX2, VEX3, EVEX] = [0x40, 0x0f, 0xc5, 0xc4, 0x62];
const WIDEST_VECTOR = 64;

export class Label {
  offset = -1;
}

export interface Memory {
  /** A label is addressed relative to the instruction pointer, and takes no index. */
  readonly base: number | Label;
  readonly index: number;
  readonly scale: number;
  readonly displacement: number;
  readonly broadcast: boolean;
}

export function at(base: number | Label, displacement = 0, index: number = NONE, scale = 1): Memory {
  return { base, index, scale, displacement, broadcast: false };
}

export function fitsInt32(value: number): boolean {
  return (value | 0) === value;
}

/** The low and the high word of a 64-bit integer. */
export function wordsOf(value: number): number[] {
  return [value | 0, Math.floor(value / 2 ** 32) | 0];
}

function fitsInt8(value: number): boolean {
  return (value << 24) >> 24 === value;
}

export class Assembler {
  readonly #bytes: number[] = [];
  /** 32-bit fields that hold the distance from the end of their instruction to a label. */
  readonly #references: { field: number; end: number; label: Label }[] = [];
  readonly #constants = new Map<readonly number[], Label>();

  /** `size` is the operand size of a legacy instruction, and the vector length of the others, in bytes. */
  emit(
    encoding: Encoding,
    size: number,
    reg: number,
    vvvv: number,
    rm: number | Memory,
    immediate = 0,
    mask = 0,
    zeroing = false,
  ): void {
    const { scheme, prefix, map } = encoding;
    const bytes = this.#bytes;
    const regField = encoding.digit < 0 ? reg : encoding.digit;
    const direct = typeof rm === 'number';
    const broadcast = !direct && rm.broadcast;
    const base = direct ? rm : typeof rm.base === 'number' ? rm.base : 0;
    const r = (regField >> 3) & 1;
    const x = direct ? rm >> 4 : rm.index >= R8 ? 1 : 0;
    const b = (base >> 3) & 1;
    const v = Math.max(vvvv, 0);
    const extended = size === 64 || mask > 0 || broadcast || (regField | v | base) > 15;
    let displacementUnit = 1;
    if (scheme === 'legacy') {
      if (prefix) bytes.push(LEGACY_PREFIXES[prefix]);
      const bits = (size === 8 ? 8 : 0) | (r << 2) | (x << 1) | b;
      // Without a REX prefix, byte registers 4 to 7 would be ah to bh.
      if (bits || size === 1) bytes.push(REX | bits);
      if (map) bytes.push(ESCAPE);
    } else if (scheme === 'evex' || extended) {
      if (scheme === 'vex') throw new RangeError('x86: these operands need an EVEX form that the instruction lacks');
      bytes.push(
        EVEX,
        (~((r << 7) | (x << 6) | (b << 5) | (regField & 16)) & 0xf0) | map,
        (encoding.evexW << 7) | ((~v & 15) << 3) | 4 | prefix,
        (zeroing ? 0x80 : 0) | ((size >> 5) << 5) | (broadcast ? 16 : 0) | ((~v & 16) >> 1) | mask,
      );
      displacementUnit = broadcast ? encoding.broadcastBytes : memoryBytes(encoding, size);
    } else {
      const tail = ((~v & 15) << 3) | (size === 32 ? 4 : 0) | prefix;
      if (map === 1 && !(x | b | encoding.w)) bytes.push(VEX2, ((r ^ 1) << 7) | tail);
      else bytes.push(VEX3, (~((r << 7) | (x << 6) | (b << 5)) & 0xe0) | map, (encoding.w << 7) | tail);
    }
    bytes.push(encoding.opcode);
    if (direct) bytes.push(0xc0 | ((regField & 7) << 3) | (rm & 7));
    else this.#address((regField & 7) << 3, rm, displacementUnit, encoding.immediateBytes);
    this.#integer(immediate, encoding.immediateBytes);
  }

  bare(instruction: readonly number[]): void {
    this.#bytes.push(...instruction);
  }

  bind(label: Label = new Label()): Label {
    label.offset = this.#bytes.length;
    return label;
  }

  jump(label: Label): void {
    this.bare(JUMP.always);
    this.#reference(label, 0);
  }

  jumpIf(condition: number, label: Label): void {
    const distance = label.offset - (this.#bytes.length + 2);
    if (label.offset >= 0 && fitsInt8(distance)) {
      this.#bytes.push(JUMP.shortConditional[0] + condition, distance & 0xff);
      return;
    }
    this.#bytes.push(JUMP.conditional[0], JUMP.conditional[1] + condition);
    this.#reference(label, 0);
  }

  align(multiple: number): void {
    for (let gap = -this.#bytes.length & (multiple - 1); gap > 0; gap -= NOPS.length) {
      this.bare(NOPS[Math.min(gap, NOPS.length) - 1]);
    }
  }

  /** Where these 32-bit words will lie, after the code. Their number is a power of two. */
  constant(words: readonly number[]): Memory {
    const label = this.#constants.get(words) ?? new Label();
    this.#constants.set(words, label);
    return at(label);
  }

  /** The code and its constants, to be placed at a multiple of 64 bytes. */
  finish(): Uint8Array {
    const bytes = this.#bytes;
    if (this.#constants.size > 0) {
      while (bytes.length % WIDEST_VECTOR) this.bare(BARE.int3);
      for (const [words, label] of [...this.#constants].sort(([a], [b]) => b.length - a.length)) {
        this.bind(label);
        for (const word of words) this.#integer(word, 4);
      }
      // An instruction may read a whole vector where only its first lanes matter.
      for (let spare = 0; spare < WIDEST_VECTOR; spare++) bytes.push(0);
    }
    const code = new Uint8Array(bytes);
    for (const { field, end, label } of this.#references) {
      for (let byte = 0; byte < 4; byte++) code[field + byte] = (label.offset - end) >> (8 * byte);
    }
    return code;
  }

  /** EVEX counts an 8-bit displacement in units of the memory operand's size. */
  #address(regBits: number, { base, index, scale, displacement }: Memory, unit: number, immediateBytes: number): void {
    if (typeof base !== 'number') {
      this.#bytes.push(regBits | RBP);
      this.#reference(base, immediateBytes);
      return;
    }
    const mode = displacement === 0 && (base & 7) !== RBP ? 0 : fitsInt8(displacement / unit) ? 1 : 2;
    if (index === NONE && (base & 7) !== RSP) {
      this.#bytes.push((mode << 6) | regBits | (base & 7));
    } else {
      const indexBits = (index === NONE ? RSP : index & 7) << 3;
      this.#bytes.push((mode << 6) | regBits | RSP, ((31 - Math.clz32(scale)) << 6) | indexBits | (base & 7));
    }
    if (mode === 1) this.#integer(displacement / unit, 1);
    if (mode === 2) this.#integer(displacement, 4);
  }

  #reference(label: Label, bytesAfter: number): void {
    const field = this.#bytes.length;
    this.#references.push({ field, end: field + 4 + bytesAfter, label });
    this.#integer(0, 4);
  }

  #integer(value: number, byteCount: number): void {
    for (let byte = 0; byte < byteCount; byte++) this.#bytes.push((value >> (8 * byte)) & 0xff);
  }
}

/**
 * Writes one function's instructions, and keeps IR registers in its locals.
 *
 * A vector sits in the low lanes of a `v128`, and the rest of it is arbitrary. A mask always fills the `v128`: four
 * lanes of 32 bits or two of 64, whatever was compared.
 */
import type { Operand } from '../../ir/kernel.ts';
import { EMPTY_BLOCK, PARAMETER_COUNT, signed, unsigned, type ValueType } from './binary.ts';
import { encodingOf } from './opcodes.ts';

export const VECTOR_BYTES = 16;

/** The prefix of the instructions that work on this operand. */
export function shapeOf({ type, lanes }: Pick<Operand, 'type' | 'lanes'>): string {
  if (type === 'f32') return lanes > 1 ? 'f32x4' : 'f32';
  if (type === 'f64') return lanes > 1 ? 'f64x2' : 'f64';
  return lanes > 1 ? 'i32x4' : 'i32';
}

export function laneBytesOf({ type, lanes }: Operand): number {
  return type === 'f64' || (type === 'bool' && lanes === 2) ? 8 : 4;
}

function valueTypeOf(operand: Operand): ValueType {
  if (operand.lanes * laneBytesOf(operand) > VECTOR_BYTES) {
    throw new TypeError(`WebAssembly emitter: ${operand.type}×${operand.lanes} is wider than a register`);
  }
  return operand.lanes > 1 ? 'v128' : (shapeOf(operand) as ValueType);
}

function constantBytes({ type, lanes }: Operand, values: readonly number[]): number[] {
  const Lanes = type === 'f32' ? Float32Array : type === 'f64' ? Float64Array : Int32Array;
  const filled = new Lanes(lanes > 1 ? VECTOR_BYTES / Lanes.BYTES_PER_ELEMENT : 1);
  for (const lane of filled.keys()) filled[lane] = values[lane % values.length] * (type === 'bool' ? -1 : 1);
  return [...new Uint8Array(filled.buffer)];
}

export class Assembler {
  readonly locals: ValueType[] = [];
  /** Code that runs once, on entry. */
  readonly prologue: number[] = [];
  readonly body: number[] = [];
  #code = this.body;
  readonly #registers = new Map<number, number>();
  readonly #hoisted = new Map<string, number>();
  readonly #spare: Record<ValueType, number[]> = { i32: [], f32: [], f64: [], v128: [] };

  /** Appends an instruction, with immediates that are single bytes. */
  op(name: string, ...immediates: number[]): this {
    this.#code.push(...encodingOf(name), ...immediates);
    return this;
  }

  /** Appends an instruction whose immediate is a local or a label. */
  indexed(name: string, index: number): this {
    return this.op(name, ...unsigned(index));
  }

  /** Appends a load or store. Its alignment hint is one byte, which costs nothing on any engine. */
  access(name: string, offset: number, ...lane: number[]): this {
    return this.op(name, 0, ...unsigned(offset), ...lane);
  }

  open(name: 'block' | 'loop' | 'if'): this {
    return this.op(name, EMPTY_BLOCK);
  }

  integer(value: number): this {
    return this.op('i32.const', ...signed(value | 0));
  }

  /** Takes lanes of `laneBytes` from the two vectors on the stack. Lanes that are not listed repeat the list. */
  shuffle(laneBytes: number, positions: readonly number[]): this {
    const byteAt = (_: unknown, at: number): number =>
      positions[Math.floor(at / laneBytes) % positions.length] * laneBytes + (at % laneBytes);
    return this.op('i8x16.shuffle', ...Array.from({ length: VECTOR_BYTES }, byteAt));
  }

  get(...operands: Operand[]): this {
    for (const operand of operands) {
      if (operand.constant === undefined) this.indexed('local.get', this.#localOf(operand));
      else this.constant(operand, [operand.constant]);
    }
    return this;
  }

  set(register: Operand): this {
    if (!this.#registers.has(register.id)) this.#registers.set(register.id, this.#take(valueTypeOf(register)));
    return this.indexed('local.set', this.#localOf(register));
  }

  /** Lets a later register have this one's local. Engines compile in time that grows with locals × branches. */
  release(register: Operand): void {
    this.#spare[valueTypeOf(register)].push(this.#localOf(register));
    this.#registers.delete(register.id);
  }

  /** Pushes a value that `compute` works out once, on entry. */
  hoist(key: string, type: ValueType, compute: () => void): this {
    let local = this.#hoisted.get(key);
    if (local === undefined) {
      local = this.#declare(type);
      this.#hoisted.set(key, local);
      this.#code = this.prologue;
      compute();
      this.indexed('local.set', local);
      this.#code = this.body;
    }
    return this.indexed('local.get', local);
  }

  /** Pushes a constant of this operand's type. Lanes past the `values` repeat them. */
  constant(operand: Operand, values: readonly number[]): void {
    const type = valueTypeOf(operand);
    if (type === 'i32') {
      this.integer(values[0]);
      return;
    }
    const make = (): void => void this.op(`${type}.const`, ...constantBytes(operand, values));
    // V8 builds a vector constant in four instructions wherever it is written. From a local it is at worst one load.
    if (type !== 'v128' || values.every((value) => Object.is(value, 0))) make();
    else this.hoist(`${operand.type} ${values.map((value) => (Object.is(value, -0) ? '-0' : value))}`, type, make);
  }

  #localOf({ id }: Operand): number {
    const local = this.#registers.get(id);
    if (local === undefined) throw new TypeError(`WebAssembly emitter: register ${id} is read outside its block`);
    return local;
  }

  #take(type: ValueType): number {
    return this.#spare[type].pop() ?? this.#declare(type);
  }

  #declare(type: ValueType): number {
    return PARAMETER_COUNT + this.locals.push(type) - 1;
  }
}

import type { Access, Builtin, ElementType, Instruction, Kernel, Memory, Opcode, ScalarType } from './kernel.ts';
import { dropUnused, foldIndex } from './simplify.ts';
import { Value, type ValueLike, Variable } from './value.ts';

/** What generators of target-independent code need to know about the target. */
export interface Dialect {
  readonly indexBits: 32 | 64;
  /** Whether `fma` is known to round once. */
  readonly fusedMultiplyAdd: boolean;
  /** Whether the emitter has `toHalf` and `fromHalf`; otherwise they are spelled out in integer arithmetic. */
  readonly nativeHalf: boolean;
  /** The same for `toBfloat`. */
  readonly nativeBfloat?: boolean;
}

export interface AccessOptions {
  readonly lanes?: number;
  readonly offset?: number;
  readonly count?: ValueLike;
  readonly packed?: boolean;
  readonly splat?: boolean;
  readonly streaming?: boolean;
}

/** Records a kernel as its generator runs. Mismatched types throw here, at the line that made them. */
export class Builder {
  readonly dialect: Dialect;
  readonly #buffers: Memory[] = [];
  readonly #shared: Memory[] = [];
  readonly #arguments: ScalarType[] = [];
  readonly #entry: Instruction[] = [];
  #block: Instruction[] = [];
  #nextId = 0;

  constructor(dialect: Dialect) {
    this.dialect = dialect;
  }

  /** Declares the next bound buffer. */
  buffer(element: ElementType, writable = false): Memory {
    const memory: Memory = { space: 'global', slot: this.#buffers.length, element, length: 0, writable };
    this.#buffers.push(memory);
    return memory;
  }

  shared(element: ElementType, length: number): Memory {
    const memory: Memory = { space: 'shared', slot: this.#shared.length, element, length, writable: true };
    this.#shared.push(memory);
    return memory;
  }

  /** Declares the next launch argument. Like a builtin, it is visible in the whole kernel. */
  argument(type: Exclude<ScalarType, 'bool'>): Value {
    const result = this.register(type, 1);
    this.#entry.push({ kind: 'argument', result, slot: this.#arguments.push(type) - 1 });
    return result;
  }

  builtin(name: Builtin): Value {
    const result = this.register('index', 1);
    this.#entry.push({ kind: 'builtin', result, name });
    return result;
  }

  constant(type: ScalarType, value: number, lanes = 1): Value {
    const exact = type === 'f32' ? Math.fround(value) : type === 'i32' ? value | 0 : value;
    return new Value(this, -1, type, lanes, type === 'index' ? Math.trunc(value) + 0 : exact);
  }

  index(value: ValueLike): Value {
    return this.coerce(value, 'index', 1);
  }

  variable(initial: Value): Variable {
    const result = new Variable(this, this.#nextId++, initial.type, initial.lanes);
    this.emit({ kind: 'declare', result, value: initial });
    return result;
  }

  pack(scalars: readonly Value[]): Value {
    return scalars.length === 1 ? scalars[0] : this.compute('pack', scalars[0].type, scalars.length, scalars);
  }

  load(memory: Memory, index: ValueLike, options: AccessOptions = {}): Value {
    const result = this.register(registerType(memory), options.lanes ?? 1);
    const splat = options.splat === true && result.lanes > 1;
    this.emit({ kind: 'load', result, splat, ...this.#access(memory, index, result.lanes, options) });
    return result;
  }

  store(memory: Memory, index: ValueLike, stored: Value, options: AccessOptions = {}): void {
    const value = this.coerce(stored, registerType(memory), options.lanes ?? stored.lanes);
    const streaming = options.streaming === true;
    this.emit({ kind: 'store', value, streaming, ...this.#access(memory, index, value.lanes, options) });
  }

  prefetch(memory: Memory, index: ValueLike, offset = 0): void {
    this.emit({ kind: 'prefetch', memory, index: this.index(index), offset });
  }

  loop(from: ValueLike, to: ValueLike, by: ValueLike, body: (counter: Value) => void): void {
    const [start, end, step] = [this.index(from), this.index(to), this.index(by)];
    if (start.constant !== undefined && end.constant !== undefined && start.constant >= end.constant) return;
    const counter = this.register('index', 1);
    this.emit({ kind: 'loop', counter, start, end, step, body: this.#nested(() => body(counter)) });
  }

  break(): void {
    this.emit({ kind: 'break' });
  }

  /** A constant condition generates only the side that it takes. */
  branch(test: Value, taken: () => void, otherwise: () => void = () => {}): void {
    const condition = this.coerce(test, 'bool', 1);
    if (condition.constant !== undefined) (condition.constant ? taken : otherwise)();
    else this.emit({ kind: 'branch', condition, taken: this.#nested(taken), otherwise: this.#nested(otherwise) });
  }

  /** Generates independent pieces of code and deals their instructions out in turn, so that their latencies overlap. */
  interleave<Result>(count: number, generate: (copy: number) => Result): Result[] {
    const results: Result[] = [];
    const blocks = Array.from({ length: count }, (_, copy) => this.#nested(() => results.push(generate(copy))));
    const longest = Math.max(...blocks.map((block) => block.length));
    for (let at = 0; at < longest; at++) for (const block of blocks) if (at < block.length) this.emit(block[at]);
    return results;
  }

  barrier(): void {
    this.emit({ kind: 'barrier' });
  }

  finish(name: string, workgroupSize = 1): Kernel {
    const body = this.#entry.concat(this.#block);
    dropUnused(body);
    const { indexBits } = this.dialect;
    const [buffers, shared] = [this.#buffers, this.#shared];
    return { name, buffers, shared, arguments: this.#arguments, workgroupSize, indexBits, body };
  }

  register(type: ScalarType, lanes: number): Value {
    return new Value(this, this.#nextId++, type, lanes);
  }

  emit(instruction: Instruction): void {
    this.#block.push(instruction);
  }

  compute(
    op: Opcode,
    type: ScalarType,
    lanes: number,
    operands: readonly Value[],
    immediates: readonly number[] = [],
  ): Value {
    if (operands.length === 2 && operands[0].type === 'index') {
      const folded = foldIndex(op, operands[0], operands[1]);
      if (folded !== undefined) return this.coerce(folded, type, lanes);
    }
    const result = this.register(type, lanes);
    this.emit({ kind: 'compute', op, result, operands, immediates });
    return result;
  }

  coerce(value: ValueLike, type: ScalarType, lanes: number): Value {
    if (typeof value === 'number') return this.constant(type, value, lanes);
    if (value.type !== type || (value.lanes !== lanes && value.lanes !== 1)) {
      throw new TypeError(`kernel IR: expected ${type}×${lanes}, got ${value.type}×${value.lanes}`);
    }
    if (value.lanes === lanes) return value;
    if (value.constant !== undefined) return this.constant(type, value.constant, lanes);
    return this.compute('splat', type, lanes, [value]);
  }

  #access(memory: Memory, index: ValueLike, lanes: number, options: AccessOptions): Access {
    const count = options.count === undefined ? undefined : this.index(options.count);
    const partial = count?.constant === lanes ? undefined : count;
    return { memory, index: this.index(index), offset: options.offset ?? 0, count: partial, packed: options.packed };
  }

  #nested(generate: () => void): Instruction[] {
    const outer = this.#block;
    const inner: Instruction[] = [];
    this.#block = inner;
    generate();
    this.#block = outer;
    return inner;
  }
}

function registerType({ element }: Memory): ScalarType {
  return element === 'u8' || element === 'u16' ? 'i32' : element;
}

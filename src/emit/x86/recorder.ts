/**
 * Records machine code as the lowering makes it. A pure operation moves out of every loop that cannot change its
 * sources, and address arithmetic is computed once, so that lowering can be local and careless of both.
 */
import { wordsOf } from './assembler.ts';
import { type Bank, type Encoding, X86 } from './encodings.ts';
import { type Address, type Fields, isAddress, type Node, type Operation, sourcesOf, Virtual } from './machine.ts';

interface Block {
  readonly nodes: Node[];
  /** The level of the innermost branch, out of which nothing moves: it may be rarely taken. */
  readonly floor: number;
  readonly known: Map<string, Virtual>;
}

export class Recorder {
  readonly #blocks: Block[] = [{ nodes: [], floor: 0, known: new Map() }];
  readonly #constants = new Map<string, Virtual>();
  readonly #integers = new Map<number, Virtual>();
  #clock = 0;
  #epoch = 0;

  get nodes(): Node[] {
    return this.#blocks[0].nodes;
  }

  /** How deeply the code being recorded is nested. */
  get level(): number {
    return this.#blocks.length - 1;
  }

  /** The outermost level at which work on this register could be done. */
  levelOf(virtual: Virtual): number {
    return Math.max(virtual.level, this.#blocks[this.level].floor);
  }

  virtual(bank: Bank, bytes: number): Virtual {
    return new Virtual(this.#clock++, bank, bytes);
  }

  /** `words` are repeated to fill `bytes`. */
  constant(bank: Bank, bytes: number, words: readonly number[]): Virtual {
    const key = `${bank}${bytes} ${words}`;
    let constant = this.#constants.get(key);
    if (!constant) {
      constant = this.virtual(bank, bytes);
      const filled: number[] = [];
      for (let word = 0; word < bytes / 4; word++) filled.push(words[word % words.length]);
      constant.words = filled;
      this.#constants.set(key, constant);
    }
    return constant;
  }

  integer(value: number): Virtual {
    let constant = this.#integers.get(value);
    if (!constant) {
      constant = this.virtual('general', 8);
      constant.words = wordsOf(value);
      constant.integer = value;
      this.#integers.set(value, constant);
    }
    return constant;
  }

  compute(encoding: Encoding, size: number, fields: Fields): Virtual {
    const sources = sourcesOf(fields);
    const pure = encoding.role !== 'conditional' && (encoding === X86.lea || !isAddress(fields.rm));
    let level = pure ? this.#blocks[this.level].floor : this.level;
    for (const source of sources) if (source.level > level) level = source.level;
    // Vector arithmetic is seldom repeated, and keeping it for reuse would cost registers.
    const shared = pure && (encoding.bank === 'general' || level < this.level);
    const key = shared ? keyOf(encoding, size, fields, sources) : '';
    for (let outer = shared ? level : -1; outer >= 0; outer--) {
      const known = this.#blocks[outer].known.get(key);
      if (known) return known;
    }
    const result = this.virtual(encoding.bank, encoding.bank === 'vector' ? size : 8);
    result.level = level;
    result.origin = this.#record(level, encoding, size, fields, sources, result);
    if (shared) this.#blocks[level].known.set(key, result);
    return result;
  }

  unary(encoding: Encoding, size: number, rm: Virtual | Address, immediate = 0): Virtual {
    return this.compute(encoding, size, { rm, immediate });
  }

  binary(encoding: Encoding, size: number, first: Virtual, rm: Virtual | Address, immediate = 0): Virtual {
    const fields = encoding.scheme === 'legacy' ? { reg: first, rm, immediate } : { vvvv: first, rm, immediate };
    return this.compute(encoding, size, fields);
  }

  /** A store, a prefetch, or a comparison for the very next operation, loop or branch. */
  effect(encoding: Encoding, size: number, fields: Fields): void {
    if (encoding.role !== 'flags' && encoding !== X86.prefetcht0) this.#epoch++;
    this.#record(this.level, encoding, size, fields, sourcesOf(fields));
  }

  variable(initial: Virtual, bytes: number = initial.bytes): Virtual {
    const variable = this.virtual(initial.bank, bytes);
    variable.mutable = true;
    variable.level = this.level;
    this.assign(variable, initial);
    return variable;
  }

  assign(variable: Virtual, value: Virtual): void {
    if (variable === value) return;
    if (variable.bank === 'general') this.#epoch++;
    this.#record(this.level, undefined, variable.bytes, { rm: value }, [value], variable);
    variable.changedAt = this.#clock++;
  }

  /** What the register holds now, whatever is assigned to it later. */
  snapshot(virtual: Virtual): Virtual {
    return virtual.mutable ? this.variable(virtual) : virtual;
  }

  /** The operation that made this register, if repeating it here would give the same value. */
  originOf({ origin }: Virtual): Operation | undefined {
    if (!origin || (origin.encoding !== X86.lea && isAddress(origin.rm) && origin.epoch !== this.#epoch)) return;
    return this.unchangedSince(origin.madeAt, origin.sources) ? origin : undefined;
  }

  unchangedSince(time: number, sources: readonly Virtual[]): boolean {
    for (let position = 0; position < sources.length; position++) if (sources[position].changedAt >= time) return false;
    return true;
  }

  /** `guard` and `body` each set the flags last, and return the condition to skip the loop or to repeat it. */
  *loop(changing: readonly Virtual[], guard: () => number | undefined, body: Generator<void, number>): Generator<void> {
    const levels = changing.map((variable) => variable.level);
    for (const variable of changing) {
      variable.level = this.level + 1;
      variable.changedAt = this.#clock++;
    }
    this.#open(this.#blocks[this.level].floor);
    const repeatIf = yield* body;
    const nodes = this.closeBlock();
    for (const [position, variable] of changing.entries()) variable.level = levels[position];
    const skipIf = guard();
    const pressure = { general: 0, vector: 0, mask: 0 };
    const region = { start: 0, end: 0, assigned: new Set<Virtual>() };
    this.#blocks[this.level].nodes.push({
      kind: 'loop',
      skipIf,
      repeatIf,
      body: nodes,
      weights: new Map(),
      pressure,
      ...region,
    });
  }

  /** Starts one side of a branch. */
  openSide(): void {
    this.#open(this.level + 1);
  }

  closeBlock(): Node[] {
    this.#epoch++;
    return (this.#blocks.pop() as Block).nodes;
  }

  side(generate: () => void): Node[] {
    this.openSide();
    generate();
    return this.closeBlock();
  }

  branch(condition: number, taken: Node[], otherwise: Node[] = []): void {
    this.#blocks[this.level].nodes.push({
      kind: 'branch',
      condition,
      taken,
      otherwise,
      start: 0,
      end: 0,
      assigned: new Set(),
    });
  }

  break(): void {
    this.#blocks[this.level].nodes.push({ kind: 'break' });
  }

  #open(floor: number): void {
    this.#epoch++;
    this.#blocks.push({ nodes: [], floor, known: new Map() });
  }

  #record(
    level: number,
    encoding: Encoding | undefined,
    size: number,
    fields: Fields,
    sources: readonly Virtual[],
    result?: Virtual,
  ): Operation {
    const operation: Operation = {
      kind: 'operation',
      encoding,
      size,
      result,
      reg: fields.reg,
      vvvv: fields.vvvv,
      rm: fields.rm,
      mask: fields.mask,
      zeroing: fields.zeroing ?? false,
      immediate: fields.immediate ?? 0,
      sources,
      madeAt: ++this.#clock,
      epoch: this.#epoch,
      releases: undefined,
      discards: undefined,
    };
    this.#blocks[level].nodes.push(operation);
    return operation;
  }
}

function keyOf(encoding: Encoding, size: number, fields: Fields, sources: readonly Virtual[]): string {
  const { opcode, map, prefix, digit, evexW } = encoding;
  const instruction = opcode | (map << 8) | (prefix << 10) | (evexW << 12) | ((digit + 1) << 13) | (size << 17);
  let key = `${fields.zeroing ? -instruction : instruction} ${fields.immediate ?? 0}`;
  for (const source of sources) key += source.mutable ? ` ${source.id}@${source.changedAt}` : ` ${source.id}`;
  return isAddress(fields.rm) ? `${key}*${fields.rm.scale}+${fields.rm.displacement}` : key;
}

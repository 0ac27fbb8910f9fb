/**
 * Writes a kernel's body as the statements of a C-like language. Each lane becomes a scalar of its own, so a
 * `Language` spells only scalar operations, and vectors appear again only where memory is accessed.
 */
import type { Builtin, Instruction, Opcode, Operand, ScalarType } from '../../ir/kernel.ts';

export type InstructionOf<Kind extends Instruction['kind']> = Extract<Instruction, { kind: Kind }>;

/** One lane of an operand. `text` is a name or a literal, so it is safe to repeat and needs no brackets. */
export interface Scalar {
  readonly text: string;
  readonly type: ScalarType;
  readonly constant?: number;
}

/** The operations that only move lanes about are the writer's own. */
export type ScalarOpcode = Exclude<Opcode, 'splat' | 'pack' | 'extract' | 'shuffle' | 'anyLane'>;

export interface Language {
  literal(type: ScalarType, value: number): string;
  /** A declaration up to its `=`. */
  declaration(name: string, type: ScalarType, mutable: boolean): string;
  operation(op: ScalarOpcode, operands: readonly Scalar[], result: ScalarType, immediates: readonly number[]): string;
  argument(slot: number, type: ScalarType): string;
  builtin(name: Builtin): string;
  /** Returns an expression for each lane that is read: a single one for a splat. */
  load(writer: SourceWriter, load: InstructionOf<'load'>): string[];
  store(writer: SourceWriter, store: InstructionOf<'store'>): void;
  readonly barrier: string;
  intrinsic?(writer: SourceWriter, intrinsic: InstructionOf<'intrinsic'>): void;
}

const INSTRUCTIONS_PER_STEP = 16;

const ARITHMETIC: Readonly<Partial<Record<Opcode, string>>> = { add: '+', sub: '-', mul: '*', div: '/', rem: '%' };
const LOGIC: Readonly<Partial<Record<Opcode, string>>> = { and: '&', or: '|', xor: '^' };
const COMPARISONS: Readonly<Partial<Record<Opcode, string>>> = {
  eq: '==',
  ne: '!=',
  lt: '<',
  le: '<=',
  gt: '>',
  ge: '>=',
};

/** The operator that every C-like language has for this operation, applied; undefined where there is none. */
export function withOperator(op: Opcode, [a, b]: readonly Scalar[]): string | undefined {
  if (op === 'neg') return `-${a.text}`;
  if (op === 'not') return `${a.type === 'bool' ? '!' : '~'}${a.text}`;
  const operator = op === 'xor' && a.type === 'bool' ? '!=' : (ARITHMETIC[op] ?? LOGIC[op] ?? COMPARISONS[op]);
  return operator && `${a.text} ${operator} ${b.text}`;
}

export class SourceWriter {
  readonly #language: Language;
  readonly #lines: string[] = [];
  readonly #registers = new Map<number, readonly Scalar[]>();
  /** The names of variables' lanes. */
  readonly #mutable = new Set<string>();
  #indent = '  ';
  #names = 0;

  constructor(language: Language) {
    this.#language = language;
  }

  /** The statements written so far, indented for a function's body. */
  text(): string {
    return this.#lines.join('\n');
  }

  line(statement: string): void {
    this.#lines.push(this.#indent + statement);
  }

  newName(): string {
    return `v${this.#names++}`;
  }

  /** Evaluates an expression here, into a new name. */
  define(type: ScalarType, expression: string, mutable = false): Scalar {
    const text = this.newName();
    this.line(`${this.#language.declaration(text, type, mutable)} = ${expression};`);
    if (mutable) this.#mutable.add(text);
    return { text, type };
  }

  lanes({ id, type, lanes, constant }: Operand): readonly Scalar[] {
    if (constant !== undefined) {
      return new Array<Scalar>(lanes).fill({ text: this.#language.literal(type, constant), type, constant });
    }
    const scalars = this.#registers.get(id);
    if (!scalars) throw new TypeError(`source emitter: register ${id} is read before it is written`);
    return scalars;
  }

  scalar(operand: Operand): string {
    return this.lanes(operand)[0].text;
  }

  /** Yields now and then, so that a large kernel need not hold the event loop. */
  *block(block: readonly Instruction[]): Generator<void> {
    for (let position = 0; position < block.length; position++) {
      const instruction = block[position];
      if (instruction.kind === 'loop') yield* this.#loop(instruction);
      else if (instruction.kind === 'branch') yield* this.#branch(instruction);
      else this.#instruction(instruction);
      if (position % INSTRUCTIONS_PER_STEP === 0) yield;
    }
  }

  #instruction(instruction: Exclude<Instruction, { kind: 'loop' | 'branch' }>): unknown {
    const language = this.#language;
    switch (instruction.kind) {
      case 'compute':
        return this.#registers.set(instruction.result.id, this.#compute(instruction));
      case 'argument':
        return this.#bind(instruction.result, [language.argument(instruction.slot, instruction.result.type)]);
      case 'builtin':
        return this.#bind(instruction.result, [language.builtin(instruction.name)]);
      case 'declare':
        return this.#bind(
          instruction.result,
          this.lanes(instruction.value).map(({ text }) => text),
          true,
        );
      case 'assign': {
        const values = this.lanes(instruction.value);
        for (const [lane, { text }] of this.lanes(instruction.variable).entries())
          this.line(`${text} = ${values[lane].text};`);
        return undefined;
      }
      case 'load':
        return this.#bind(instruction.result, language.load(this, instruction));
      case 'store':
        return language.store(this, instruction);
      case 'break':
        return this.line('break;');
      case 'barrier':
        return this.line(language.barrier);
      case 'prefetch':
        return undefined;
      case 'intrinsic':
        if (!language.intrinsic) throw new TypeError(`source emitter: no intrinsic ${instruction.name}`);
        return language.intrinsic(this, instruction);
    }
  }

  /** A single expression serves every lane. */
  #bind({ id, type, lanes }: Operand, expressions: readonly string[], mutable = false): void {
    const scalars = expressions.map((expression) => this.define(type, expression, mutable));
    this.#registers.set(id, scalars.length === lanes ? scalars : new Array<Scalar>(lanes).fill(scalars[0]));
  }

  #compute({ op, result, operands, immediates }: InstructionOf<'compute'>): readonly Scalar[] {
    const columns = operands.map((operand) => this.lanes(operand));
    const all = columns.flat();
    switch (op) {
      case 'splat':
        return new Array<Scalar>(result.lanes).fill(this.#settled(all[0]));
      case 'pack':
        return all.map((scalar) => this.#settled(scalar));
      case 'extract':
      case 'shuffle':
        return immediates.map((lane) => this.#settled(all[lane]));
      case 'anyLane':
        return [this.define('bool', all.map(({ text }) => text).join(' | '))];
      default:
        return columns[0].map((_, lane) => {
          const scalars = columns.map((column) => column[lane]);
          // Compilers work out expressions of literals themselves, and some reject those that overflow.
          if (scalars.every(({ constant }) => constant !== undefined))
            scalars[0] = this.define(scalars[0].type, scalars[0].text);
          return this.define(result.type, this.#language.operation(op, scalars, result.type, immediates));
        });
    }
  }

  /** A lane that is only moved keeps its name, unless it is a variable's and so may change. */
  #settled(scalar: Scalar): Scalar {
    return this.#mutable.has(scalar.text) ? this.define(scalar.type, scalar.text) : scalar;
  }

  *#branch({ condition, taken, otherwise }: InstructionOf<'branch'>): Generator<void> {
    yield* this.#nested(`if (${this.scalar(condition)}) {`, taken);
    if (otherwise.length > 0) yield* this.#nested('} else {', otherwise);
    this.line('}');
  }

  *#loop({ counter, start, end, step, body }: InstructionOf<'loop'>): Generator<void> {
    const name = this.newName();
    this.#mutable.add(name);
    this.#registers.set(counter.id, [{ text: name, type: 'index' }]);
    const first = `${this.#language.declaration(name, 'index', true)} = ${this.scalar(start)}`;
    yield* this.#nested(`for (${first}; ${name} < ${this.scalar(end)}; ${name} += ${this.scalar(step)}) {`, body);
    this.line('}');
  }

  *#nested(opening: string, block: readonly Instruction[]): Generator<void> {
    const outer = this.#indent;
    this.line(opening);
    this.#indent = `${outer}  `;
    yield* this.block(block);
    this.#indent = outer;
  }
}

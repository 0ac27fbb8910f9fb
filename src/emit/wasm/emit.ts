/**
 * Turns a kernel into a WebAssembly module that exports `kernel(block, task, thread)`. `block` is the address of
 * doubles: each buffer's address, then each argument. A negative task does nothing.
 */
import { blocksOf, type Instruction, type Kernel, type Operand, operandsOf } from '../../ir/kernel.ts';
import { emitLoad, emitStore, readBlock, readInteger } from './access.ts';
import { Assembler } from './assembler.ts';
import { encodeModule } from './binary.ts';
import { emitCompute } from './compute.ts';

export interface WasmFeatures {
  readonly relaxedSimd: boolean;
  readonly sharedMemory: boolean;
}

const TASK_PARAMETER = 1;
const THREAD_PARAMETER = 2;
const INSTRUCTIONS_PER_STEP = 16;

/** Yields now and then, so that a large kernel need not hold the event loop. */
export function* emitWasm(kernel: Kernel, features: WasmFeatures): Generator<void, Uint8Array<ArrayBuffer>> {
  const code = new Assembler();
  yield* new FunctionWriter(code, kernel, features.relaxedSimd).block(kernel.body, 0);
  code.op('end').op('end');
  const guard = new Assembler().indexed('local.get', TASK_PARAMETER).integer(0).op('i32.ge_s').open('if');
  return encodeModule(code.locals, guard.body.concat(code.prologue, code.body), features.sharedMemory);
}

/** For each instruction, the registers made in its block that nothing after it uses. */
function findDeaths(body: readonly Instruction[]): Map<Instruction, Operand[]> {
  const lives = new Map<number, { register: Operand; depth: number; last: Instruction }>();
  /** The instructions around the one being visited, outermost first, and then itself. */
  const path: Instruction[] = [];
  const use = ({ id }: Operand): void => {
    const life = lives.get(id);
    if (life) life.last = path[life.depth];
  };
  const visit = (block: readonly Instruction[], depth: number): void => {
    for (const instruction of block) {
      path[depth] = instruction;
      operandsOf(instruction).forEach(use);
      if (instruction.kind === 'assign') use(instruction.variable);
      for (const nested of blocksOf(instruction)) visit(nested, depth + 1);
      if ('result' in instruction)
        lives.set(instruction.result.id, { register: instruction.result, depth, last: instruction });
    }
  };
  visit(body, 0);
  const deaths = new Map<Instruction, Operand[]>();
  for (const { register, last } of lives.values()) {
    if (!deaths.get(last)?.push(register)) deaths.set(last, [register]);
  }
  return deaths;
}

class FunctionWriter {
  readonly #code: Assembler;
  readonly #kernel: Kernel;
  readonly #relaxed: boolean;
  readonly #deaths: ReadonlyMap<Instruction, readonly Operand[]>;

  constructor(code: Assembler, kernel: Kernel, relaxed: boolean) {
    this.#code = code;
    this.#kernel = kernel;
    this.#relaxed = relaxed;
    this.#deaths = findDeaths(kernel.body);
  }

  /** `exitLabel` is how many labels out the end of the innermost loop lies. */
  *block(block: readonly Instruction[], exitLabel: number): Generator<void> {
    for (let position = 0; position < block.length; position++) {
      const instruction = block[position];
      if (instruction.kind === 'loop') yield* this.#loop(instruction);
      else if (instruction.kind === 'branch') yield* this.#branch(instruction, exitLabel);
      else this.#instruction(instruction, exitLabel);
      for (const register of this.#deaths.get(instruction) ?? []) this.#code.release(register);
      if (position % INSTRUCTIONS_PER_STEP === 0) yield;
    }
  }

  #instruction(instruction: Exclude<Instruction, { kind: 'loop' | 'branch' }>, exitLabel: number): unknown {
    const code = this.#code;
    switch (instruction.kind) {
      case 'compute':
        emitCompute(code, instruction, this.#relaxed);
        return code.set(instruction.result);
      case 'argument': {
        const { result, slot } = instruction;
        const read = result.type === 'f32' || result.type === 'f64' ? readBlock : readInteger;
        read(code, this.#kernel.buffers.length + slot);
        if (result.type === 'f32') code.op('f32.demote_f64');
        return code.set(result);
      }
      case 'builtin':
        if (instruction.name === 'groupY' || instruction.name === 'groupZ') code.integer(0);
        else code.indexed('local.get', instruction.name === 'groupX' ? TASK_PARAMETER : THREAD_PARAMETER);
        return code.set(instruction.result);
      case 'declare':
        return code.get(instruction.value).set(instruction.result);
      case 'assign':
        return code.get(instruction.value).set(instruction.variable);
      case 'load':
        return emitLoad(code, instruction);
      case 'store':
        return emitStore(code, instruction);
      case 'break':
        return code.indexed('br', exitLabel);
      case 'prefetch':
      case 'barrier':
        return undefined;
      case 'intrinsic':
        throw new TypeError(`WebAssembly emitter: no intrinsic ${instruction.name}`);
    }
  }

  *#branch(
    { condition, taken, otherwise }: Extract<Instruction, { kind: 'branch' }>,
    exitLabel: number,
  ): Generator<void> {
    this.#code.get(condition).open('if');
    yield* this.block(taken, exitLabel + 1);
    if (otherwise.length > 0) this.#code.op('else');
    yield* this.block(otherwise, exitLabel + 1);
    this.#code.op('end');
  }

  /** Tested at the bottom, so that a round takes one jump. */
  *#loop({ counter, start, end, step, body }: Extract<Instruction, { kind: 'loop' }>): Generator<void> {
    const code = this.#code;
    code.get(start).set(counter).get(counter, end).op('i32.lt_s').open('if').open('loop');
    yield* this.block(body, 1);
    code.get(counter, step).op('i32.add').set(counter);
    code.get(counter, end).op('i32.lt_s').indexed('br_if', 0).op('end').op('end');
    code.release(counter);
  }
}

/**
 * Turns a kernel into a WebAssembly module that exports `kernel(block, task, thread)`. `block` is the address of
 * doubles: each buffer's address, then each argument. A negative task does nothing.
 */
import { blocksOf, type Instruction, type Kernel, type Operand, operandsOf } from '../../ir/kernel.ts';
import { emitLoad, emitStore, readBlock } from './access.ts';
import { Assembler } from './assembler.ts';
import { encodeModule } from './binary.ts';
import { emitCompute } from './compute.ts';

export interface WasmFeatures {
  readonly relaxedSimd: boolean;
  readonly sharedMemory: boolean;
}

const TASK_PARAMETER = 1;
const THREAD_PARAMETER = 2;

export function emitWasm(kernel: Kernel, features: WasmFeatures): Uint8Array<ArrayBuffer> {
  const code = new Assembler();
  new FunctionWriter(code, kernel, features.relaxedSimd).block(kernel.body, 0);
  code.op('end').op('end');
  const guard = new Assembler().indexed('local.get', TASK_PARAMETER).integer(0).op('i32.ge_s').open('if');
  return encodeModule(code.locals, guard.body.concat(code.prologue, code.body), features.sharedMemory);
}

/** For each position in a block, the registers made in that block which nothing later uses. */
function deathsIn(block: readonly Instruction[]): Map<number, Operand[]> {
  const lastUses = new Map<number, { register: Operand; position: number }>();
  const visit = (instruction: Instruction, position: number): void => {
    const used = operandsOf(instruction).concat(instruction.kind === 'assign' ? [instruction.variable] : []);
    for (const { id } of used) {
      const lastUse = lastUses.get(id);
      if (lastUse) lastUse.position = position;
    }
    for (const nested of blocksOf(instruction)) for (const inner of nested) visit(inner, position);
  };
  block.forEach((instruction, position) => {
    visit(instruction, position);
    if ('result' in instruction) lastUses.set(instruction.result.id, { register: instruction.result, position });
  });
  const deaths = new Map<number, Operand[]>();
  for (const { register, position } of lastUses.values()) {
    deaths.set(position, [...(deaths.get(position) ?? []), register]);
  }
  return deaths;
}

class FunctionWriter {
  readonly #code: Assembler;
  readonly #kernel: Kernel;
  readonly #relaxed: boolean;

  constructor(code: Assembler, kernel: Kernel, relaxed: boolean) {
    this.#code = code;
    this.#kernel = kernel;
    this.#relaxed = relaxed;
  }

  /** `exitLabel` is how many labels out the end of the innermost loop lies. */
  block(block: readonly Instruction[], exitLabel: number): void {
    const deaths = deathsIn(block);
    block.forEach((instruction, position) => {
      this.#instruction(instruction, exitLabel);
      for (const register of deaths.get(position) ?? []) this.#code.release(register);
    });
  }

  #instruction(instruction: Instruction, exitLabel: number): unknown {
    const code = this.#code;
    switch (instruction.kind) {
      case 'compute':
        emitCompute(code, instruction, this.#relaxed);
        return code.set(instruction.result);
      case 'argument': {
        const { result, slot } = instruction;
        readBlock(code, this.#kernel.buffers.length + slot);
        if (result.type !== 'f64') code.op(result.type === 'f32' ? 'f32.demote_f64' : 'i32.trunc_sat_f64_s');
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
      case 'loop':
        return this.#loop(instruction);
      case 'break':
        return code.indexed('br', exitLabel);
      case 'branch':
        code.get(instruction.condition).open('if');
        this.block(instruction.taken, exitLabel + 1);
        if (instruction.otherwise.length > 0) code.op('else');
        this.block(instruction.otherwise, exitLabel + 1);
        return code.op('end');
      case 'prefetch':
      case 'barrier':
        return undefined;
      case 'intrinsic':
        throw new TypeError(`WebAssembly emitter: no intrinsic ${instruction.name}`);
    }
  }

  /** Tested at the bottom, so that a round takes one jump. */
  #loop({ counter, start, end, step, body }: Extract<Instruction, { kind: 'loop' }>): void {
    const code = this.#code;
    code.get(start).set(counter).get(counter, end).op('i32.lt_s').open('if').open('loop');
    this.block(body, 1);
    code.get(counter, step).op('i32.add').set(counter);
    code.get(counter, end).op('i32.lt_s').indexed('br_if', 0).op('end').op('end');
    code.release(counter);
  }
}

/** Walks a kernel, and hands each instruction to the lowering for its kind. */
import { blocksOf, type Instruction, type Kernel, type Operand } from '../../../ir/kernel.ts';
import { CONDITION, X86 } from '../encodings.ts';
import { type Address, addressAt, INSTRUCTIONS_PER_PAUSE, type Node, type Virtual } from '../machine.ts';
import { addressOf, lowerLoad, lowerStore } from './access.ts';
import { lowerFloat, lowerInteger } from './arithmetic.ts';
import { type Compute, Lowering, laneBytes, sizeOf, unsupported, vectorSize } from './context.ts';
import { convert, fromHalf, toHalf } from './conversions.ts';
import { add, compare, lowerIndex } from './indices.ts';
import { broadcast, extract, highWords, pack, shuffle } from './lanes.ts';
import {
  asBit,
  asMask,
  blend,
  compareIntegers,
  lowerAnyLane,
  lowerComparison,
  lowerLogic,
  lowerSelect,
  spreadBit,
  testBool,
  widthOf,
} from './masks.ts';

interface LoweredKernel {
  readonly nodes: Node[];
  /** The block, the task and the thread. */
  readonly parameters: readonly Virtual[];
  /** Whether it has non-temporal stores. */
  readonly streams: boolean;
}

export function* lowerKernel(kernel: Kernel, vectorBytes: number): Generator<void, LoweredKernel> {
  const code = new Lowering(vectorBytes);
  const [block, task, thread] = [0, 1, 2].map(() => code.virtual('general', 8));
  const field = (position: number): Address => addressAt(block, 8 * position);
  for (const { slot } of kernel.buffers) code.buffers.push(code.unary(X86.vcvttsd2si, 16, field(slot)));
  for (const instruction of kernel.body) {
    if (instruction.kind === 'argument') {
      const { result, slot } = instruction;
      code.values[result.id] = lowerArgument(code, result, field(kernel.buffers.length + slot));
    } else if (instruction.kind === 'builtin') {
      const { result, name } = instruction;
      code.values[result.id] = name === 'groupX' ? task : name === 'thread' ? thread : code.integer(0);
    }
  }
  yield* lowerBlock(code, kernel.body);
  return { nodes: code.nodes, parameters: [block, task, thread], streams: code.streams };
}

function lowerArgument(code: Lowering, { type }: Operand, field: Address): Virtual {
  if (type === 'f64') return code.unary(X86.vmovsd, 16, field);
  if (type === 'f32') return code.unary(X86.vcvtpd2ps, 16, code.unary(X86.vmovsd, 16, field));
  const integer = code.unary(X86.vcvttsd2si, 16, field);
  return type === 'index' ? integer : code.unary(X86.vmovd, 16, integer);
}

function* lowerBlock(code: Lowering, block: readonly Instruction[]): Generator<void> {
  for (let position = 0; position < block.length; position++) {
    const instruction = block[position];
    if (position % INSTRUCTIONS_PER_PAUSE === 0) yield;
    if (instruction.kind === 'loop') {
      yield* lowerLoop(code, instruction);
    } else if (instruction.kind === 'branch') {
      const condition = testBool(code, instruction.condition);
      code.branch(condition, yield* lowerSide(code, instruction.taken), yield* lowerSide(code, instruction.otherwise));
    } else {
      lowerInstruction(code, instruction);
    }
  }
}

function* lowerSide(code: Lowering, block: readonly Instruction[]): Generator<void, Node[]> {
  code.openSide();
  yield* lowerBlock(code, block);
  return code.closeBlock();
}

function lowerInstruction(code: Lowering, instruction: Instruction): void {
  switch (instruction.kind) {
    case 'compute':
      code.values[instruction.result.id] = lowerCompute(code, instruction);
      break;
    case 'load':
      code.values[instruction.result.id] = lowerLoad(code, instruction);
      break;
    case 'store':
      lowerStore(code, instruction);
      break;
    case 'prefetch':
      code.effect(X86.prefetcht0, 4, { rm: addressOf(code, instruction) });
      break;
    case 'declare':
      declare(code, instruction.result, instruction.value);
      break;
    case 'assign':
      code.assign(code.value(instruction.variable), valueFor(code, instruction.variable, instruction.value));
      break;
    case 'break':
      code.break();
      break;
    case 'intrinsic':
      throw new TypeError(`x86: cannot emit the intrinsic ${instruction.name}`);
  }
}

function declare(code: Lowering, variable: Operand, initial: Operand): void {
  if (variable.type === 'bool') code.maskWidths[variable.id] = widthOf(code, initial);
  const value = valueFor(code, variable, initial);
  const width = variable.type === 'bool' ? widthOf(code, variable) : laneBytes(variable);
  code.values[variable.id] = code.variable(value, value.bank === 'vector' ? vectorSize(variable.lanes, width) : 8);
}

/** `value` in the form that `variable` holds. */
function valueFor(code: Lowering, variable: Operand, value: Operand): Virtual {
  if (variable.type !== 'bool') return code.value(value);
  return variable.lanes === 1 ? asBit(code, value) : asMask(code, value, widthOf(code, variable));
}

function lowerLoop(code: Lowering, loop: Extract<Instruction, { kind: 'loop' }>): Generator<void> {
  const [end, step] = [code.value(loop.end), code.value(loop.step)];
  const counter = code.variable(code.value(loop.start));
  code.values[loop.counter.id] = counter;
  const changing = new Set([counter]);
  collectAssigned(code, loop.body, changing);
  const surelyRuns = (loop.start.constant ?? Number.NaN) < (loop.end.constant ?? Number.NaN);
  const guard = (): number | undefined => {
    if (surelyRuns) return undefined;
    compare(code, counter, end);
    return CONDITION.ge;
  };
  function* body(): Generator<void, number> {
    yield* lowerBlock(code, loop.body);
    code.assign(counter, add(code, counter, step));
    compare(code, counter, end);
    return CONDITION.lt;
  }
  return code.loop([...changing], guard, body());
}

/** Finds the variables declared so far that the block assigns. */
function collectAssigned(code: Lowering, block: readonly Instruction[], assigned: Set<Virtual>): void {
  for (const instruction of block) {
    const variable = instruction.kind === 'assign' ? code.values[instruction.variable.id] : undefined;
    if (variable) assigned.add(variable);
    else for (const nested of blocksOf(instruction)) collectAssigned(code, nested, assigned);
  }
}

function lowerCompute(code: Lowering, instruction: Compute): Virtual {
  const { op, result, operands } = instruction;
  const [first] = operands;
  switch (op) {
    case 'eq':
    case 'ne':
    case 'lt':
    case 'le':
    case 'gt':
    case 'ge':
    case 'isNaN':
      return lowerComparison(code, op, instruction);
    case 'anyLane':
      return lowerAnyLane(code, first);
    case 'splat':
    case 'pack':
    case 'extract':
    case 'shuffle':
      if (result.type === 'bool') return moveBoolLanes(code, instruction);
      return moveLanes(
        code,
        instruction,
        operands.map((operand) => code.value(operand)),
      );
    case 'convert':
      return convert(code, first, result);
    case 'bitcast':
      return code.snapshot(code.value(first));
    case 'highWord':
      return highWords(code, code.value(first), first.lanes);
    case 'fromHighWord':
      return code.unary(X86.vpsllq, sizeOf(result), code.unary(X86.vpmovzxdq, sizeOf(result), code.value(first)), 32);
    case 'toHalf':
      return toHalf(code, first);
    case 'fromHalf':
      return fromHalf(code, first);
    case 'subgroupXor':
      return unsupported(instruction);
  }
  if (result.type === 'bool') return lowerLogic(code, instruction);
  if (op === 'select') return lowerSelect(code, instruction);
  if (result.type === 'index') return lowerIndex(code, instruction);
  return result.type === 'i32' ? lowerInteger(code, instruction) : lowerFloat(code, instruction);
}

function moveLanes(code: Lowering, { op, result, immediates }: Compute, sources: readonly Virtual[]): Virtual {
  const width = laneBytes(result);
  if (op === 'splat') return broadcast(code, sources[0], width, sizeOf(result));
  if (op === 'pack') return pack(code, sources, width);
  if (op === 'extract') return extract(code, sources[0], immediates[0], width);
  return shuffle(code, sources[0], sources[1], immediates, width);
}

/** Bools change lanes as 32-bit words of all ones or all zeros. */
function moveBoolLanes(code: Lowering, instruction: Compute): Virtual {
  const size = sizeOf(instruction.result);
  if (instruction.op === 'splat') return spreadBit(code, asBit(code, instruction.operands[0]), size);
  const words = instruction.operands.map((operand) => {
    const [mask, bytes] = [asMask(code, operand, 4), sizeOf(operand)];
    return code.avx512 ? blend(code, mask, 4, bytes, code.vector(bytes, [-1]), code.vector(bytes, [0])) : mask;
  });
  const moved = moveLanes(code, instruction, words);
  return code.avx512 ? compareIntegers(code, 'ne', size, moved, code.vector(size, [0])) : moved;
}

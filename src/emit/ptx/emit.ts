/**
 * Kernel IR to PTX. The driver's assembler allocates registers and schedules, so this is a direct translation.
 * A kernel's parameters are its buffers, then its arguments, then its tensor maps. All shared memory is dynamic.
 */
import type { Builtin, Instruction, Kernel } from '../../ir/kernel.ts';
import { writeLoad, writeStore } from './access.ts';
import { writeCompute } from './compute.ts';
import { writeIntrinsic } from './intrinsics.ts';
import { type Architecture, Writer } from './writer.ts';

interface PtxModule {
  readonly text: string;
  /** What a launch must ask for. */
  readonly sharedBytes: number;
}

/** The oldest version that knows each architecture, so that old drivers work. */
const VERSION: Readonly<Record<Architecture, string>> = { sm_50: '6.0', sm_80: '7.0', sm_90a: '8.0' };

const INSTRUCTIONS_PER_YIELD = 64;

const SPECIAL_REGISTER: Readonly<Record<Builtin, string>> = {
  thread: '%tid.x',
  groupX: '%ctaid.x',
  groupY: '%ctaid.y',
  groupZ: '%ctaid.z',
};

/** Large kernels take tens of milliseconds, so this yields now and then. */
export function* emitPtx(kernel: Kernel, architecture: Architecture): Generator<void, PtxModule> {
  const writer = new Writer(kernel, architecture);
  writer.line('setp.eq.s32', '%true', 0, 0);
  writer.line('not.pred', '%false', '%true');
  writer.line('mov.u32', '%shared', 'shared_memory');
  for (const { slot } of kernel.buffers) {
    writer.line('ld.param.u64', `%buffer${slot}`, `[buffer${slot}]`);
    writer.line('cvta.to.global.u64', `%buffer${slot}`, `%buffer${slot}`);
  }
  if (architecture === 'sm_90a') awaitEarlierKernels(writer);
  yield* writeBlock(writer, kernel.body, '');

  const parameters = [
    ...kernel.buffers.map(({ slot }) => `.param .u64 buffer${slot}`),
    ...kernel.arguments.map((type, slot) => `.param .${writer.typeOf(type)} argument${slot}`),
    ...Array.from({ length: writer.tensorMaps }, (_, slot) => `.param .align 64 .b8 map${slot}[128]`),
  ];
  const text = [
    `.version ${VERSION[architecture]}`,
    `.target ${architecture}`,
    '.address_size 64',
    // Swizzled tiles repeat their pattern every 1024 bytes.
    '.extern .shared .align 1024 .b8 shared_memory[];',
    `.visible .entry ${kernel.name}(${parameters.join(', ')})`,
    `.reqntid ${kernel.workgroupSize}, 1, 1`,
    ...(kernel.residentGroups ? [`.minnctapersm ${kernel.residentGroups}`] : []),
    ...writer.directives,
    '{',
    '  .reg .pred %true, %false;',
    '  .reg .b32 %shared;',
    `  .reg .b64 %buffer<${kernel.buffers.length + 1}>;`,
    ...writer.declarations(),
    writer.lines.join('\n'),
    '  ret;',
    '}\n',
  ].join('\n');
  return { text, sharedBytes: writer.sharedBytes };
}

/**
 * On Hopper a kernel may be started before the one ahead of it has ended, and then waits here. The exit is never taken:
 * it keeps the assembler from moving read-only loads above the wait.
 */
function awaitEarlierKernels(writer: Writer): void {
  writer.line('griddepcontrol.wait');
  const depth = writer.derive('b32', 'mov.u32', '%ctaid.z');
  const isOutside = writer.derive('pred', 'setp.ge.u32', depth, writer.derive('b32', 'mov.u32', '%nctaid.z'));
  writer.line(`@${isOutside} exit`);
}

/** `exit` is the label that follows the innermost loop. */
function* writeBlock(writer: Writer, block: readonly Instruction[], exit: string): Generator<void> {
  for (const [position, instruction] of block.entries()) {
    if (position % INSTRUCTIONS_PER_YIELD === 0) yield;
    switch (instruction.kind) {
      case 'compute':
        writeCompute(writer, instruction);
        break;
      case 'argument': {
        const { result, slot } = instruction;
        writer.line(`ld.param.${writer.typeOf(result.type)}`, writer.scalar(result), `[argument${slot}]`);
        break;
      }
      case 'builtin': {
        const widen = writer.bitsOf('index') === 'b64' ? 'cvt.u64.u32' : 'mov.u32';
        writer.line(widen, writer.scalar(instruction.result), SPECIAL_REGISTER[instruction.name]);
        break;
      }
      case 'declare':
      case 'assign': {
        const variable = instruction.kind === 'declare' ? instruction.result : instruction.variable;
        const values = writer.lanes(instruction.value);
        for (const [lane, name] of writer.lanes(variable).entries()) {
          writer.line(`mov.${writer.typeOf(variable.type)}`, name, values[lane]);
        }
        break;
      }
      case 'load':
        writeLoad(writer, instruction);
        break;
      case 'store':
        writeStore(writer, instruction);
        break;
      case 'prefetch': {
        const { memory, index, offset } = instruction;
        if (memory.space === 'global') writer.line('prefetch.global.L2', writer.address(memory, index, offset));
        break;
      }
      case 'loop':
        yield* writeLoop(writer, instruction);
        break;
      case 'break':
        writer.line('bra', exit);
        break;
      case 'branch':
        yield* writeBranch(writer, instruction, exit);
        break;
      case 'barrier':
        writer.line('bar.sync', 0);
        break;
      case 'intrinsic':
        writeIntrinsic(writer, instruction);
        break;
    }
  }
}

function* writeLoop(writer: Writer, loop: Extract<Instruction, { kind: 'loop' }>): Generator<void> {
  const [counter, start, end, step] = [loop.counter, loop.start, loop.end, loop.step].map((x) => writer.scalar(x));
  const [top, exit, more] = [writer.label(), writer.label(), writer.temporary('pred')];
  const type = writer.typeOf('index');
  writer.line(`mov.${type}`, counter, start);
  writer.line(`setp.lt.${type}`, more, counter, end);
  writer.line(`@!${more} bra`, exit);
  writer.place(top);
  yield* writeBlock(writer, loop.body, exit);
  writer.line(`add.${type}`, counter, counter, step);
  writer.line(`setp.lt.${type}`, more, counter, end);
  writer.line(`@${more} bra`, top);
  writer.place(exit);
}

function* writeBranch(writer: Writer, branch: Extract<Instruction, { kind: 'branch' }>, exit: string): Generator<void> {
  const [otherwise, end] = [writer.label(), writer.label()];
  writer.line(`@!${writer.scalar(branch.condition)} bra`, otherwise);
  yield* writeBlock(writer, branch.taken, exit);
  if (branch.otherwise.length > 0) writer.line('bra', end);
  writer.place(otherwise);
  yield* writeBlock(writer, branch.otherwise, exit);
  writer.place(end);
}

/**
 * Turns a kernel into a WGSL module whose entry point is `main`. Binding 0 is a uniform buffer with one 32-bit word for
 * each argument, and then a zero. Each window of each buffer follows, in order.
 */
import { type Builtin, blocksOf, type Instruction, type Kernel, type Memory } from '../../ir/kernel.ts';
import { type Language, SourceWriter } from '../source/writer.ts';
import { FRAGMENT_DIRECTIVES, fragmentStatement } from './fragments.ts';
import { helpers, literal, operation, typeName } from './operations.ts';
import { type MemoryAccess, Storage, type StorageOptions } from './storage.ts';

interface WgslOptions extends StorageOptions {
  /** For each buffer, how many bindings it spans. */
  readonly windows: readonly number[];
}

const BUILTINS: Readonly<Record<Builtin, string>> = {
  thread: 'thread',
  groupX: 'group.x',
  groupY: 'group.y',
  groupZ: 'group.z',
};
const PARAMETERS = '@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>';

function argumentWord(slot: number): string {
  return `arguments[${slot >> 2}][${slot & 3}]`;
}

function flatten(block: readonly Instruction[]): Instruction[] {
  return block.flatMap((instruction) => [instruction, ...blocksOf(instruction).flatMap(flatten)]);
}

function isAccess(instruction: Instruction): instruction is MemoryAccess {
  return instruction.kind === 'load' || instruction.kind === 'store';
}

export function* emitWgsl(kernel: Kernel, options: WgslOptions): Generator<void, string> {
  const instructions = flatten(kernel.body);
  const accesses = instructions.filter(isAccess);
  const storageFor = (memory: Memory): Storage => {
    const own = accesses.filter((access) => access.memory === memory);
    return new Storage(memory, own, memory.space === 'global' ? options.windows[memory.slot] : 1, options);
  };
  const storages = { global: kernel.buffers.map(storageFor), shared: kernel.shared.map(storageFor) };
  const storageOf = ({ space, slot }: Memory): Storage => storages[space][slot];
  // Only a kernel that reads back what it wrote needs its global accesses ordered.
  const readsOwnWrites = accesses.some(
    ({ kind, memory }) => kind === 'load' && memory.space === 'global' && memory.writable,
  );
  const language: Language = {
    literal,
    operation,
    declaration: (name, _, mutable) => `${mutable ? 'var' : 'let'} ${name}`,
    argument: (slot, type) => `bitcast<${typeName(type)}>(${argumentWord(slot)})`,
    builtin: (name) => `i32(${BUILTINS[name]})`,
    load: (writer, load) => storageOf(load.memory).load(writer, load),
    store: (writer, store) => storageOf(store.memory).store(writer, store),
    intrinsic: (writer, intrinsic) =>
      writer.line(fragmentStatement(writer, intrinsic, intrinsic.memories.map(storageOf))),
    barrier: readsOwnWrites ? 'storageBarrier(); workgroupBarrier();' : 'workgroupBarrier();',
  };
  const writer = new SourceWriter(language);
  yield* writer.block(kernel.body);

  const usesSubgroups = instructions.some(
    (instruction) => instruction.kind === 'compute' && instruction.op === 'subgroupXor',
  );
  const bindings = [
    `var<uniform> arguments: array<vec4<u32>, ${(kernel.arguments.length >> 2) + 1}>;`,
    ...storages.global.flatMap((storage) => storage.declarations()),
  ];
  return [
    ...(usesSubgroups ? ['enable subgroups;'] : []),
    ...(instructions.some(({ kind }) => kind === 'intrinsic') ? FRAGMENT_DIRECTIVES : []),
    // Whole subgroups reach each exchange, but WGSL can only prove that of whole workgroups.
    ...(usesSubgroups ? ['diagnostic(off, subgroup_uniformity);'] : []),
    ...bindings.map((declaration, binding) => `@group(0) @binding(${binding}) ${declaration}`),
    ...storages.shared.flatMap((storage) => storage.declarations()),
    ...helpers(argumentWord(kernel.arguments.length)),
    `@compute @workgroup_size(${kernel.workgroupSize})`,
    `fn main(${PARAMETERS}) {`,
    writer.text(),
    '}',
  ].join('\n');
}

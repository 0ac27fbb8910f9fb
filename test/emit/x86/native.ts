/** Runs emitted code on this machine, and reads it back with objdump. */
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { callable, freeCode, HOST_CONVENTION, placeCode } from '../../../src/devices/cpu/code-memory.ts';
import { addressOf } from '../../../src/devices/cpu/host-memory.ts';
import { readProcessor, vectorBytesOf } from '../../../src/devices/cpu/processor.ts';
import { bindSystem, loadKoffi } from '../../../src/devices/cpu/system.ts';
import { emitX86 } from '../../../src/emit/x86/emit.ts';

export const system = process.arch === 'x64' ? bindSystem(loadKoffi()) : undefined;
const widest = system ? vectorBytesOf(readProcessor(system)) : 0;

export const canRun = (vectorBytes: number) => vectorBytes <= widest;

export const isInstalled = (program: string) => spawnSync(program, ['--version']).status === 0;

const callDirectly = (code, block: number, task: number) => callable(code, 3)(block, task, 0);

export function run(
  kernel,
  vectorBytes,
  buffers,
  scalars = [],
  task = 0,
  convention = HOST_CONVENTION,
  call = callDirectly,
) {
  const code = placeCode(system, emitX86(kernel, { vectorBytes, convention }));
  const block = Float64Array.from([...buffers.map(addressOf), ...scalars]);
  const result = call(code, addressOf(block), task);
  freeCode(system, code);
  return { result, block };
}

export function inScratchFolder(work: (folder: string) => unknown) {
  const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-'));
  try {
    return work(folder);
  } finally {
    rmSync(folder, { recursive: true });
  }
}

/** One line of Intel syntax for each instruction, with its offset. */
export function disassemble(code: Uint8Array): { offset: number; text: string }[] {
  const listing = inScratchFolder((folder) => {
    writeFileSync(join(folder, 'code'), code);
    const options = ['-D', '-b', 'binary', '-mi386:x86-64', '-Mintel', '--no-show-raw-insn', join(folder, 'code')];
    return execFileSync('objdump', options, { encoding: 'utf8', maxBuffer: 2 ** 28 });
  });
  return [...listing.matchAll(/^ *([0-9a-f]+):\t(.*)$/gm)].map(([, offset, text]) => ({
    offset: Number.parseInt(offset, 16),
    text: text.replace(/ +/g, ' ').trim(),
  }));
}

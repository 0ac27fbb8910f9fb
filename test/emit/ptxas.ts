import { spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { runToEnd } from '../../src/core/pacing.ts';
import { emitPtx } from '../../src/emit/ptx/emit.ts';
import type { Architecture } from '../../src/emit/ptx/writer.ts';
import type { Kernel } from '../../src/ir/kernel.ts';

export const hasPtxas = spawnSync('ptxas', ['--version']).status === 0;

/** Assembles a kernel, and returns the assembler's report of its registers, spills and warnings. */
export function assemble(kernel: Kernel, architecture: Architecture): string {
  const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-ptx-'));
  try {
    writeFileSync(join(folder, 'kernel.ptx'), runToEnd(emitPtx(kernel, architecture)).text);
    // Recent toolkits still read PTX for old cards, but no longer generate their machine code.
    const card = architecture === 'sm_50' ? 'sm_75' : architecture;
    const { status, stderr } = spawnSync('ptxas', ['-v', `-arch=${card}`, 'kernel.ptx'], {
      cwd: folder,
      encoding: 'utf8',
    });
    if (status !== 0) throw new Error(`ptxas refused ${kernel.name}:\n${stderr}`);
    return stderr;
  } finally {
    rmSync(folder, { recursive: true });
  }
}

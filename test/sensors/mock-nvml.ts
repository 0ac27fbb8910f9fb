import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';

export const canCompile = process.platform === 'linux' && spawnSync('gcc', ['--version']).status === 0;

/** Gives the library's path. It has the real one's name, so a child process finds it through `LD_LIBRARY_PATH`. */
export function buildNvml(...flags: string[]) {
  const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-nvml-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const library = join(folder, 'libnvidia-ml.so.1');
  execFileSync('gcc', ['-shared', '-fPIC', ...flags, '-o', library, join(import.meta.dirname, 'mock-nvml.c')]);
  return library;
}

import { mkdtempSync, readdirSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, it } from 'vitest';
import { emitQuery } from '../../../src/devices/cpu/processor.ts';
import { tryCode, tryKernels } from '../../../src/devices/cpu/self-test.ts';
import { BARE } from '../../../src/emit/x86/encodings.ts';
import { canRun } from '../../emit/x86/native.ts';

const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-'));
afterAll(() => rmSync(folder, { recursive: true }));

describe.runIf(canRun(32))('the self-test', () => {
  it('passes for sound code, and is not run again', async () => {
    const cacheDir = join(folder, 'passing');
    const records = () => readdirSync(cacheDir).map((name) => statSync(join(cacheDir, name)).mtimeMs);
    await Promise.all([tryCode(emitQuery(BARE.cpuid), cacheDir), tryKernels(canRun(64) ? 64 : 32, cacheDir)]);
    const first = records();
    await tryKernels(canRun(64) ? 64 : 32, cacheDir);
    expect(first).toHaveLength(2);
    expect(records()).toEqual(first);
  }, 30_000);

  it('reports a crash, survives it, and remembers no pass', async () => {
    const cacheDir = join(folder, 'failing');
    await expect(tryCode(Uint8Array.from(BARE.int3), cacheDir)).rejects.toThrow(/failed a self-test.*ended with/);
    expect(readdirSync(folder)).not.toContain('failing');
  }, 30_000);
});

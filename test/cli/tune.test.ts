import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, expect, it } from 'vitest';
import { ridgepoint } from './command.ts';

const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-'));
afterAll(() => rmSync(folder, { recursive: true }));

const original = 'test/tune/tuning-v1.json.txt';
const reformatted = `\ufeff${JSON.stringify(JSON.parse(readFileSync(original, 'utf8')), null, 2)}`.replaceAll(
  '\n',
  '\r\n',
);

it.each(['utf8', 'utf16le'])('imports a tuning file that Windows saved as %s', async (encoding) => {
  const path = join(folder, encoding);
  writeFileSync(path, reformatted, encoding);
  const clean = await ridgepoint('tune', '--import', original, '--json');
  expect(JSON.parse(clean.stdout).imported.length).toBeGreaterThan(0);
  expect(await ridgepoint('tune', '--import', path, '--json')).toEqual(clean);
});

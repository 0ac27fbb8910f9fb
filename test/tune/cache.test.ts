import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { buildSync } from 'esbuild';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { FileError } from '../../src/core/errors.ts';
import { hashOfText } from '../../src/core/hash.ts';
import { Cache } from '../../src/tune/cache.ts';
import { folderStore } from '../../src/tune/folder-store.ts';
import { Knowledge, MAX_BUCKETS } from '../../src/tune/knowledge.ts';
import { mergeRecords, readSnapshot, writeSnapshot } from '../../src/tune/snapshot.ts';
import { fuzzing } from '../formats/samples.ts';
import { start } from '../runtime/harness.ts';

const scratch = () => mkdtempSync(join(tmpdir(), 'ridgepoint-cache-'));
const IDENTITY = { kind: 'cpu', name: 'test', driver: '1', generator: 'source' };

const WRITER = join(scratch(), 'writer.mjs');
buildSync({
  entryPoints: [join(import.meta.dirname, 'cache-writer.ts')],
  outfile: WRITER,
  bundle: true,
  platform: 'node',
  format: 'esm',
});
const startWriter = (...args) =>
  spawn(process.execPath, [WRITER, ...args.map(String)], { stdio: ['ignore', 'pipe', 'inherit'] });

async function bucketsIn(folder: string) {
  const knowledge = new Knowledge();
  await new Cache(folderStore(folder), knowledge).load();
  return knowledge
    .byIdentity(IDENTITY)
    .buckets.entries()
    .map(([bucket]) => bucket);
}

describe('the cache', () => {
  it("loses none of four racing processes' results", async () => {
    const folder = scratch();
    await Promise.all(['a', 'b', 'c', 'd'].map((name) => once(startWriter(folder, name, 40), 'exit')));
    expect(new Set(await bucketsIn(folder)).size).toBe(160);
    expect(readdirSync(folder).length).toBeLessThanOrEqual(4);
  });

  it('keeps every finished save when a process is killed while writing', async () => {
    const folder = scratch();
    for (const name of ['a', 'b', 'c']) {
      const writer = startWriter(folder, name, 1e6);
      let saved = '';
      writer.stdout.on('data', (lines) => {
        saved += lines;
        if (saved.length > 60) writer.kill('SIGKILL');
      });
      await once(writer, 'close');
      expect(await bucketsIn(folder)).toEqual(expect.arrayContaining(saved.split('\n').slice(0, -1)));
    }
  });

  async function tuned(cacheDir: string) {
    const runtime = start({ cacheDir, devices: ['wasm'], threads: 1 });
    const ones = () => runtime.tensor(new Float32Array(48 * 48).fill(1), [48, 48]);
    const product = () => ones().matmul(ones());
    const triedBefore = (await runtime.plan(product())).steps.at(-1).performance.candidatesTried;
    const controller = new AbortController();
    await runtime.tune(await product().ready(), {
      budgetMs: 1e6,
      signal: controller.signal,
      onProgress: () => controller.abort(),
    });
    expect(await product().min().item()).toBe(48);
    await runtime.close();
    return { ...runtime, triedBefore };
  }

  const DAMAGE = {
    scrambled: (text) => text.replace(/(?<=[.:]\d)\d/g, (digit) => (Number(digit) + 3) % 10),
    truncated: (text) => text.slice(0, text.length / 2),
    foreign: () => '{"format":"something else"}',
    'of another version': (text) => text.replace('"version":1', '"version":7'),
  };
  it.each(Object.entries(DAMAGE))('costs only retuning when it is %s', async (_, damage) => {
    const folder = scratch();
    await tuned(folder);
    for (const name of readdirSync(folder))
      writeFileSync(join(folder, name), damage(readFileSync(join(folder, name), 'utf8')));
    expect((await tuned(folder)).triedBefore).toBe(0);
    expect((await tuned(folder)).triedBefore).toBeGreaterThan(0);
  });

  it('works where it cannot be written, and says so only when asked to write', async () => {
    const blocker = join(scratch(), 'a file');
    writeFileSync(blocker, '');
    const runtime = await tuned(join(blocker, 'cache'));
    await expect(runtime.importTuning(await runtime.exportTuning())).rejects.toThrow(/cannot write the tuning cache/);
  });

  it('moves to another folder by export and import, and clears without touching other files', async () => {
    const text = await (await tuned(scratch())).exportTuning();
    const folder = scratch();
    writeFileSync(join(folder, 'notes.json'), '{}');
    const runtime = start({ cacheDir: folder });
    const asEditorsSaveIt = `\uFEFF${JSON.stringify(JSON.parse(text), undefined, 2).replaceAll('\n', '\r\n')}`;
    expect(await runtime.importTuning(asEditorsSaveIt)).toMatchObject([{ isCurrent: true }]);
    expect((await tuned(folder)).triedBefore).toBeGreaterThan(0);
    await expect(runtime.importTuning(text.replace('"tried":', '"tried":1'))).rejects.toThrow(/checksum/);
    await runtime.clearTuning();
    expect(readdirSync(folder)).toEqual(['notes.json']);
  });

  it('is bounded', () => {
    const knowledge = new Knowledge();
    for (let index = 0; index < 5000; index++)
      knowledge.byIdentity(IDENTITY).standings(`bucket ${index}`).updatedAt = 1;
    for (let index = 0; index < 40; index++)
      knowledge.byIdentity({ ...IDENTITY, driver: `old ${index}` }).usedAt = -index;
    knowledge.byIdentity(IDENTITY).usedAt = 1;
    for (const known of knowledge.all()) known.usedAt += 100;
    const records = readSnapshot(writeSnapshot(knowledge));
    expect(records).toHaveLength(16);
    expect(records[0].buckets.length).toBeLessThanOrEqual(MAX_BUCKETS);
    expect(records[0].buckets.at(-1).bucket).toBe('bucket 4999');
  });
});

it('opens a version 1 tuning file whole', () => {
  const text = readFileSync(join(import.meta.dirname, 'tuning-v1.json.txt'), 'utf8');
  const knowledge = new Knowledge();
  mergeRecords(knowledge, readSnapshot(text));
  expect(JSON.parse(writeSnapshot(knowledge)).devices).toEqual(JSON.parse(text).devices);
});

it('refuses a tuning file that would fill the heap', () => {
  expect(() => readSnapshot('['.repeat(2e6))).toThrow(/over the limit of 1100000 parts/);
});

it('refuses a damaged tuning file whose checksum is right, or computes rightly with it', { timeout: 0 }, async () => {
  const productOn = ({ ones }) => ones([24, 24]).matmul(ones([24, 24]));
  const source = start({ devices: ['wasm'], threads: 1 });
  await source.tune(productOn(source), { budgetMs: 20 });
  const original = await source.exportTuning();
  const odd = fc.constantFrom(0, 1e-12, 1e308, -1e308, '', '__proto__', 'matmul.small tile=0x0', null, [], {}, true);
  const edits = fc.array(fc.tuple(fc.noBias(fc.nat()), odd), { minLength: 1, maxLength: 2 });
  const property = fc.asyncProperty(edits, async (changes) => {
    const file = JSON.parse(original);
    const placesIn = (holder) =>
      Object.entries(holder).flatMap(([key, value]) => [
        [holder, key],
        ...(typeof value === 'object' ? placesIn(value) : []),
      ]);
    const places = placesIn(file.devices);
    for (const [at, value] of changes) Reflect.set(...places[at % places.length], value);
    const runtime = start({ devices: ['wasm'], threads: 1 });
    const text = JSON.stringify({ ...file, checksum: hashOfText(JSON.stringify(file.devices)) });
    const outcome = await runtime.importTuning(text).catch((error) => error);
    if (outcome instanceof Error) return void expect(outcome).toBeInstanceOf(FileError);
    expect(await productOn(runtime).data()).toEqual(new Float32Array(24 * 24).fill(24));
    await runtime.close();
  });
  await fc.assert(property, fuzzing(60));
});

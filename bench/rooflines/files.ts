/** Loading and saving. Their roofline is a plain read, or a plain write and flush, of as many bytes in the same folder. */
import { mkdtemp, open, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createRuntime, type Tensor } from '../../src/node.ts';

export interface Timing {
  readonly ms: number;
  readonly floorMs: number;
  readonly bytes: number;
}

const SIDE = 4096;
const REPEATS = 5;

async function bestMs(work: () => Promise<unknown>): Promise<number> {
  let best = Infinity;
  for (let repeat = 0; repeat < REPEATS; repeat++) {
    const start = performance.now();
    await work();
    best = Math.min(best, performance.now() - start);
  }
  return best;
}

async function readPlainly(path: string, into: Buffer): Promise<void> {
  const file = await open(path);
  await file.read(into, 0, into.length, 0);
  await file.close();
}

export async function timeFiles(device: string): Promise<Map<string, Timing>> {
  const api = createRuntime({ devices: [device], tuning: 'off' });
  const folder = await mkdtemp(join(tmpdir(), 'ridgepoint-files-'));
  const timings = new Map<string, Timing>();
  try {
    const x = await api.rand([SIDE, SIDE], { seed: 1 }).ready();
    for (const format of ['npy', 'npz', 'safetensors']) {
      const path = join(folder, `x.${format}`);
      const saveMs = await bestMs(() => api.save(path, format === 'npy' ? x : { x }));
      const content = await readFile(path);
      const bytes = content.length;
      const writeMs = await bestMs(() => writeFile(join(folder, 'plain'), content, { flush: true }));
      const load = async (): Promise<Tensor> => (format === 'npy' ? api.load(path) : (await api.loadAll(path)).x);
      const loadMs = await bestMs(async () => (await load()).dispose());
      timings.set(`save ${format}`, { ms: saveMs, floorMs: writeMs, bytes });
      timings.set(`load ${format}`, { ms: loadMs, floorMs: await bestMs(() => readPlainly(path, content)), bytes });
    }
  } finally {
    await rm(folder, { recursive: true });
    await api.close();
  }
  return timings;
}

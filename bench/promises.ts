/**
 * The promises that are about time and memory, each measured in a new process with an empty cache.
 *
 *   npm run build && node bench/promises.ts [--devices IDS] [PART OF A NAME...]
 */
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseArgs } from 'node:util';
import { median, rounded } from './figures.ts';

const { values: options, positionals: filters } = parseArgs({
  allowPositionals: true,
  options: { devices: { type: 'string', default: '' }, child: { type: 'string' } },
});

const load = () => import('../dist/node.js');
const ones = (size: number): Float32Array => new Float32Array(size * size).fill(1);

/** The longest that a 1 ms timer was kept waiting. The promise exempts garbage collection, which can be left out. */
async function longestHoldMs(work: () => Promise<unknown>, countsCollection: boolean): Promise<number> {
  const pauses: PerformanceEntry[] = [];
  const observer = new PerformanceObserver((list) => pauses.push(...list.getEntries()));
  if (!countsCollection) observer.observe({ entryTypes: ['gc'] });
  const ticks = [performance.now()];
  const timer = setInterval(() => ticks.push(performance.now()), 1);
  await work();
  ticks.push(performance.now());
  clearInterval(timer);
  await sleep(10);
  const holds = ticks.slice(1).map((end, at) => {
    const within = pauses.filter(({ startTime }) => startTime >= ticks[at] && startTime < end);
    return within.reduce((ms, { duration }) => ms - duration, end - ticks[at]);
  });
  return Math.max(...holds);
}

async function firstResultMs(size: number, op: 'add' | 'matmul'): Promise<number> {
  const start = performance.now();
  const x = (await load()).tensor(ones(size), [size, size]);
  await x[op](x).data();
  return performance.now() - start;
}

async function holdDuringProductMs(warmUps: number, countsCollection = true): Promise<number> {
  const { tensor } = await load();
  const x = tensor(ones(2048), [2048, 2048]);
  for (let call = 0; call < warmUps; call++) await x.matmul(x).data();
  return longestHoldMs(() => x.matmul(x).data(), countsCollection);
}

const MEASURES: Record<string, () => Promise<number>> = {
  'import to first add, ms': () => firstResultMs(2, 'add'),
  'import to first 64×64 product, ms': () => firstResultMs(64, 'matmul'),
  'longest hold, first 2048 product, ms': () => holdDuringProductMs(0),
  'longest hold, first 2048 product, less garbage collection, ms': () => holdDuringProductMs(0, false),
  'longest hold, later 2048 product, ms': () => holdDuringProductMs(1),
  async 'peak memory of a 3072 product over its three tensors, MB'() {
    const { ones: filled, ready } = await load();
    await filled([2, 2])
      .matmul(filled([2, 2]))
      .data();
    const before = process.memoryUsage.rss();
    const [a, b] = [filled([3072, 3072]), filled([3072, 3072])];
    await ready(a, b);
    await a.matmul(b).ready();
    return (process.resourceUsage().maxRSS * 1024 - before - 3 * 4 * 3072 ** 2) / 1e6;
  },
  async 'idle CPU after a product, % of a core'() {
    const x = (await load()).tensor(ones(512), [512, 512]);
    await x.matmul(x).data();
    await sleep(300);
    const before = process.cpuUsage();
    await sleep(1000);
    const { user, system } = process.cpuUsage(before);
    return (user + system) / 1e4;
  },
};

if (options.child) {
  console.log(await MEASURES[options.child]());
} else {
  for (const name of Object.keys(MEASURES).filter(
    (each) => filters.length === 0 || filters.some((part) => each.includes(part)),
  )) {
    const figures = Array.from({ length: /import|hold/.test(name) ? 7 : 1 }, () => {
      const cache = mkdtempSync(join(tmpdir(), 'ridgepoint-promises-'));
      const env = { ...process.env, RIDGEPOINT_CACHE_DIR: cache, RIDGEPOINT_DEVICES: options.devices };
      // Steps of incremental marking are reported nowhere, so they could not be left out.
      const flags = [...process.execArgv, ...(name.includes('less garbage') ? ['--no-incremental-marking'] : [])];
      const output = execFileSync(process.execPath, [...flags, process.argv[1], '--child', name], { env });
      rmSync(cache, { recursive: true });
      return Number(output);
    });
    console.log(`${name}: median ${rounded(median(figures))}, worst ${rounded(Math.max(...figures))}`);
  }
}

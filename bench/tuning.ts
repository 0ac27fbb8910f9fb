/**
 * How close the default and two seconds of tuning come to the best of every candidate, on twenty shapes drawn at
 * random; the share of copy bandwidth that streaming kernels reach; and what a warm cache adds to start-up.
 *
 *   npm run build && node bench/tuning.ts [--device ID] [--seed N] [search] [bandwidth] [start-up]
 */
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readdirSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import type { Decision } from '../src/dispatch/decision.ts';
import { candidateName } from '../src/kernels/program.ts';
import { nodePlatform } from '../src/node-platform.ts';
import { runtimeFunctions } from '../src/runtime/api.ts';
import { Runtime } from '../src/runtime/runtime.ts';
import type { Tensor } from '../src/runtime/tensor.ts';
import { type Trial, Workbench } from '../src/tune/workbench.ts';
import { drawSizes, geometricMean, median, rounded } from './figures.ts';

const { values: options, positionals: parts } = parseArgs({
  allowPositionals: true,
  options: { device: { type: 'string', default: 'cpu' }, seed: { type: 'string', default: '1' } },
});
const FINALISTS = 4;
const FINAL_ROUNDS = 9;

const runtime = new Runtime(nodePlatform, {}, { devices: [options.device], tuning: 'off' });
const { engine } = runtime;
const api = runtimeFunctions(runtime);
const [seat] = await engine.openAll();
const isGpu = seat.device.info.chip !== 'host';

const between = drawSizes(Number(options.seed));

type Work = [name: string, shapes: number[][], build: (...operands: Tensor[]) => Tensor];

function drawWork(): Work[] {
  const scale = isGpu ? 4 : 1;
  const side = (low: number, high: number): number => between(low * scale, high * scale);
  const product = (name: string, batch: number[], m: number, k: number, n: number): Work => [
    name,
    [
      [...batch, m, k],
      [...batch, k, n],
    ],
    (a, b) => a.matmul(b),
  ];
  const conv = (size: number, stride: number): Work => {
    const [channels, pixels] = [8 * between(2, 16), between(14, 64)];
    const shapes = [
      [side(1, 3), channels, pixels, pixels],
      [8 * between(2, 16), channels, size, size],
    ];
    return [`conv ${size}×${size}/${stride}`, shapes, (x, w) => x.conv2d(w, { stride, padding: size >> 1 })];
  };
  const streaming = (name: string, build: Work[2]): Work => [name, [[side(200, 2000), side(200, 2000)]], build];
  return [
    ...[1, 2, 3, 4].map(() => product('matmul', [], side(60, 700), side(60, 700), side(60, 700))),
    product('skinny matmul', [], between(2, 24), side(300, 1500), side(300, 1500)),
    product('batched matmul', [side(8, 40)], between(20, 130), between(20, 130), between(20, 130)),
    product('matvec', [], side(500, 3000), side(500, 3000), 1),
    product('vecmat', [], 1, side(500, 3000), side(500, 3000)),
    product('batched matvec', [side(16, 100)], side(30, 200), side(30, 200), 1),
    conv(3, 1),
    conv(3, 2),
    conv(1, 1),
    conv(5, 1),
    streaming('gelu', (x) => x.gelu()),
    streaming('relu', (x) => x.relu()),
    streaming('sigmoid', (x) => x.sigmoid()),
    streaming('softmax', (x) => x.softmax()),
    streaming('sum', (x) => x.sum()),
    streaming('sum of rows', (x) => x.sum(1)),
    streaming('max of columns', (x) => x.max(0)),
  ];
}

/** Runs the work once, and gives its result and its binding. */
async function bind([, shapes, build]: Work) {
  const operands = shapes.map((shape, seed) => api.randn(shape, { seed }));
  await api.ready(...operands);
  const result = await build(...operands).ready();
  const [binding] = (result.node('bench').record as Decision).bindings;
  for (const tensor of [...operands, result]) tensor.dispose();
  return binding;
}

async function timeInTurns(bench: Workbench, trials: Trial[]): Promise<number[]> {
  const times: number[][] = trials.map(() => []);
  for (let round = 0; round < FINAL_ROUNDS; round++)
    for (const [index, trial] of trials.entries()) times[index].push(await bench.time(trial));
  return times.map(median);
}

async function search(): Promise<void> {
  const rows = [];
  for (const work of drawWork()) {
    const binding = await bind(work);
    await engine.tuner.race(binding, { budgetMs: 2000, isCancelled: () => false });
    const bench = new Workbench(engine, seat, Infinity);
    const setup = await bench.setUp(binding.job.step, binding.scalars);
    // Libraries are left out, as they are of a two-second race.
    const all = [...seat.device.candidates(binding.job.step)].filter(({ loadMs }) => !loadMs);
    await Promise.all(all.map((candidate) => seat.device.compile(binding.job.step, candidate)));
    const firstTimes = new Map();
    for (const candidate of all) {
      const trial = await bench.prepare(setup, candidate);
      firstTimes.set(candidate, Math.min(await bench.time(trial), await bench.time(trial)));
      bench.release(trial.blocks);
    }
    const finalists = [
      all[0],
      binding.candidate,
      ...all.toSorted((a, b) => firstTimes.get(a) - firstTimes.get(b)).slice(0, FINALISTS),
    ];
    const names = finalists.map(candidateName);
    const distinct = [...new Set(names)];
    const trials: Trial[] = [];
    for (const name of distinct) trials.push(await bench.prepare(setup, finalists[names.indexOf(name)]));
    const times = await timeInTurns(bench, trials);
    bench.release();
    const best = Math.min(...times);
    const [usual, tuned] = names.map((name) => rounded(times[distinct.indexOf(name)] / best));
    rows.push({
      work: `${work[0]} ${work[1].map((shape) => shape.join('×')).join(' ')}`,
      candidates: all.length,
      tried: binding.standings.tried,
      'best ms': rounded(best),
      default: usual,
      tuned,
    });
    console.error(JSON.stringify(rows.at(-1)), `default: ${names[0]}; best: ${distinct[times.indexOf(best)]}`);
  }
  console.table(rows);
  for (const column of ['default', 'tuned'] as const) {
    const ratios = rows.map((row) => row[column]);
    console.log(
      `${column} over best: ${rounded(geometricMean(ratios))} in geometric mean, ${Math.max(...ratios)} at worst`,
    );
  }
}

async function bandwidth(): Promise<void> {
  const { l2 = 0, l3 = 0 } = seat.device.info.hardware.cacheBytes;
  const side = 128 * Math.ceil(Math.sqrt(Math.max(l2, l3, 2 ** 25) * 2) / 128);
  const whole = [side, side];
  const works: Work[] = [
    ['copy', [whole], (x) => x.neg()],
    ['matvec', [whole, [side]], (a, x) => a.matmul(x)],
    ['vecmat', [[side], whole], (x, a) => x.matmul(a)],
    [
      'batched matvec',
      [
        [256, side / 16, side / 16],
        [256, side / 16, 1],
      ],
      (a, x) => a.matmul(x),
    ],
    ...(['relu', 'sigmoid', 'tanh', 'gelu', 'softmax', 'layerNorm', 'sum'] as const).map(
      (op): Work => [op, [whole], (x) => x[op]()],
    ),
    ['sum of rows', [whole], (x) => x.sum(1)],
    ['sum of columns', [whole], (x) => x.sum(0)],
    ['argmax of rows', [whole], (x) => x.argmax(1)],
  ];
  const rows = [];
  for (const work of works) {
    const binding = await bind(work);
    const bench = new Workbench(engine, seat, Infinity);
    const [ms] = await timeInTurns(bench, [
      await bench.prepare(await bench.setUp(binding.job.step, binding.scalars), binding.candidate),
    ]);
    bench.release();
    const rate = binding.job.workload.bytes / ms / 1e6;
    rows.push({ work: work[0], 'GB/s': rounded(rate), 'of copy': rounded(rate / (rows[0]?.['GB/s'] ?? rate)) });
  }
  console.log(`Default kernels on ${side}×${side} f32`);
  console.table(rows);
}

async function startUp(): Promise<void> {
  const [warm, cold] = ['warm', 'cold'].map((name) => mkdtempSync(join(tmpdir(), `ridgepoint-${name}-`)));
  const dist = (name: string): URL => new URL(`../dist/${name}`, import.meta.url);
  const run = (folder: string, ...args: string[]): string =>
    execFileSync(process.execPath, args, { env: { ...process.env, RIDGEPOINT_CACHE_DIR: folder }, encoding: 'utf8' });
  run(warm, dist('cli.js').pathname, 'tune', '--budget', '50', '--device', options.device);
  const script = `const start = performance.now(); const { tensor } = await import('${dist('node.js')}');
    await tensor([1, 2, 3, 4]).add(1).data(); console.log(performance.now() - start);`;
  const times = Array.from({ length: 15 }, () =>
    [cold, warm].map((folder) => Number(run(folder, '--input-type=module', '-e', script))),
  );
  const [coldMs, warmMs] = [0, 1].map((which) => rounded(median(times.map((pair) => pair[which]))));
  const bytes = readdirSync(warm).reduce((sum, name) => sum + statSync(join(warm, name)).size, 0);
  console.log(`Import to first result: ${coldMs} ms with no cache, ${warmMs} ms with one of ${bytes} bytes`);
  for (const folder of [warm, cold]) rmSync(folder, { recursive: true });
}

console.log(`${seat.id}: ${seat.device.info.name}`);
for (const [name, part] of Object.entries({ search, bandwidth, 'start-up': startUp }))
  if (parts.length === 0 || parts.includes(name)) await part();
await api.close();

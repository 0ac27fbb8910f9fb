/**
 * WebGPU through Dawn, beside tfjs-webgpu and jax-js. It needs Node 22 or later.
 *
 *   npm run build && npm ci --prefix bench && node bench/webgpu.ts [--tune MS] [--shrink N] [NAME_PATTERN]
 *
 * "Resident" queues a burst of results from inputs that are on the GPU, and waits once. "Host to host" goes from typed
 * arrays to a new typed array. The libraries take turns, and their outputs are compared.
 */
import { parseArgs } from 'node:util';
import Table from 'cli-table3';
import { geometricMean, median, noise, sizeOf } from './figures.ts';
import { type Case, cases, type Side } from './webgpu/cases.ts';
import { jaxJs, ridgepoint, runtime, tfjs } from './webgpu/libraries.ts';

const BURST = 10;
const ROUNDS = { resident: 5, 'host to host': 3 };
/** Of the largest output. */
const TOLERANCE = { f32: 1e-4, f16: 5e-3 };

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: { tune: { type: 'string', default: '3000' }, shrink: { type: 'string', default: '1' } },
});

async function resident(side: Side, inputs: unknown[]): Promise<number> {
  const start = performance.now();
  const results = Array.from({ length: BURST }, () => side.compute(inputs));
  await side.wait(results);
  const ms = (performance.now() - start) / BURST;
  side.free(results);
  return ms;
}

async function hostToHost(side: Side): Promise<number> {
  const start = performance.now();
  const inputs = side.upload();
  const result = side.compute(inputs);
  await side.read(result);
  const ms = performance.now() - start;
  side.free([...inputs, result]);
  return ms;
}

async function outputOf(side: Side, inputs: unknown[]): Promise<ArrayLike<number>> {
  const result = side.compute(inputs);
  const values = await (side.readInOrder ?? side.read)(result);
  side.free([result]);
  return values;
}

function assertClose(label: string, actual: ArrayLike<number>, expected: ArrayLike<number>, tolerance: number): void {
  let [error, largest] = [0, 0];
  for (let at = 0; at < expected.length; at++) {
    error = Math.max(error, Math.abs(actual[at] - expected[at]));
    largest = Math.max(largest, Math.abs(expected[at]));
  }
  if (!(error <= tolerance * largest)) throw new Error(`${label}: outputs differ by ${error / largest}`);
}

const peers = [await tfjs(), await jaxJs()];

/** Median milliseconds of Ridgepoint and then each peer, which always computes in f32. */
async function measure(chosen: Case, dtype: 'f32' | 'f16', modes: (keyof typeof ROUNDS)[]): Promise<number[][]> {
  const data = chosen.shapes.map((shape, seed) => noise(sizeOf(shape), seed));
  const sides: Side[] = [];
  for (const library of [ridgepoint(dtype), ...peers]) sides.push(await library(chosen, data));
  const inputs = sides.map((side) => side.upload());
  const ours = await outputOf(sides[0], inputs[0]);
  for (const peer of [1, 2])
    assertClose(chosen.name, ours, await outputOf(sides[peer], inputs[peer]), TOLERANCE[dtype]);
  await runtime.tune(sides[0].compute(inputs[0]), { budgetMs: Number(options.tune) });
  const medians: number[][] = [];
  for (const mode of modes) {
    const times: number[][] = sides.map(() => []);
    for (let round = 0; round <= ROUNDS[mode]; round++) {
      for (const [at, side] of sides.entries()) {
        const ms = await (mode === 'resident' ? resident(side, inputs[at]) : hostToHost(side));
        if (round > 0) times[at].push(ms);
      }
    }
    medians.push(times.map(median));
  }
  for (const [at, side] of sides.entries()) side.free(inputs[at]);
  return medians;
}

const table = new Table({
  head: ['case', '', 'ridgepoint ms', 'tfjs ms', 'jax-js ms', 'speed-up'],
  style: { compact: true, head: [], border: [] },
});
function report(name: string, mode: string, [ours, ...others]: number[]): number {
  const ratio = Math.min(...others) / ours;
  const row = [name, mode, ...[ours, ...others].map((ms) => ms.toPrecision(3)), `${ratio.toFixed(2)}×`];
  table.push(row);
  console.error(row.join('  '));
  return ratio;
}

const all = cases(Number(options.shrink));
const pattern = new RegExp(positionals[0] ?? '');
if (pattern.test(`f16 ${all[1].name}`))
  report(`f16 ${all[1].name}`, 'resident, peers in f32', (await measure(all[1], 'f16', ['resident']))[0]);
const modes = ['resident', 'host to host'] as const;
const ratios: number[][] = [[], []];
for (const chosen of all.filter(({ name }) => pattern.test(name))) {
  const medians = await measure(chosen, 'f32', [...modes]);
  for (const [at, mode] of modes.entries()) ratios[at].push(report(chosen.name, mode, medians[at]));
}
console.log(table.toString());
for (const [at, mode] of modes.entries())
  console.log(`geometric mean, ${mode}: ${geometricMean(ratios[at]).toFixed(2)}×`);
console.log(`geometric mean, all: ${geometricMean(ratios.flat()).toFixed(2)}×`);
await runtime.close();
// The peers' Dawn devices would keep the process alive.
process.exit();

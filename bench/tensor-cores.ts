/**
 * Products on an NVIDIA card, beside PyTorch on the same data: `npm run build && node bench/tensor-cores.ts [NAME_PATTERN]`.
 *
 * Both sides queue a burst of products and wait once. Ours get fresh operands each time, so splitting is included;
 * only a layer's weights come back. Tuning is off, so these are the default kernels and cuBLAS is never loaded.
 * The error is the largest over a sample of outputs, against float64, divided by the sum of the terms' magnitudes.
 */
import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import Table from 'cli-table3';
import { createRuntime, type Tensor } from '../dist/node.js';
import { median } from './figures.ts';

interface Case {
  readonly name: string;
  readonly op: 'matmul' | 'gelu' | 'conv';
  readonly shapes: readonly number[][];
  readonly target: number;
  readonly dtype?: 'f16' | 'bf16';
  /** From arrays on the host to a new array on the host. */
  readonly host?: boolean;
}

const ROUNDS = 9;
/** Weights are packed from their third use, which takes other kernels. */
const COMPILING_ROUNDS = 2;
/** Long enough for V8 to optimise the calls, and for the card's clocks to settle. */
const WARM_MS = 300;
const BURST = 10;
const SAMPLED_ROWS = 32;

const product = (m: number, k = m, n = m): Pick<Case, 'op' | 'shapes'> => ({
  op: 'matmul',
  shapes: [
    [m, k],
    [k, n],
  ],
});

const CASES: readonly Case[] = [
  ...[256, 512, 1024].map((n) => ({ name: `f32 ${n}`, ...product(n), target: 0.9 })),
  { name: 'f32 2048', ...product(2048), target: 2 },
  ...[4096, 8192].map((n) => ({ name: `f32 ${n}`, ...product(n), target: 3 })),
  { name: 'f32 4093×4099×4001', ...product(4093, 4099, 4001), target: 2 },
  { name: 'gelu(x@W+b) 4096×768×3072', op: 'gelu', shapes: [[4096, 768], [768, 3072], [3072]], target: 2.5 },
  {
    name: 'conv 32×64×56×56, 3×3',
    op: 'conv',
    shapes: [
      [32, 64, 56, 56],
      [64, 64, 3, 3],
    ],
    target: 1.5,
  },
  ...(['f16', 'bf16'] as const).map((dtype) => ({ name: `${dtype} 4096`, ...product(4096), dtype, target: 0.85 })),
  ...[1024, 4096].map((n) => ({ name: `host to host ${n}`, ...product(n), host: true, target: 2 })),
];

const runtime = createRuntime({ devices: ['cuda:0'], tuning: 'off' });

function compute({ op }: Case, [x, weights, bias]: readonly Tensor[]): Tensor {
  if (op === 'conv') return x.conv2d(weights, { padding: 1 });
  return op === 'gelu' ? x.matmul(weights).add(bias).gelu() : x.matmul(weights);
}

async function medianMs(round: () => Promise<number>): Promise<number> {
  const times: number[] = [];
  for (let count = 0; count < COMPILING_ROUNDS; count++) await round();
  for (const end = performance.now() + WARM_MS; performance.now() < end; ) await round();
  while (times.length < ROUNDS) times.push(await round());
  return median(times);
}

function timeOnCard(job: Case, operands: readonly Tensor[]): Promise<number> {
  const isFresh = (position: number): boolean => job.op === 'matmul' || position === 0;
  return medianMs(async () => {
    const sets = Array.from({ length: BURST }, () => operands.map((x, at) => (isFresh(at) ? x.neg() : x)));
    await runtime.ready(...sets.flat());
    const start = performance.now();
    const results = runtime.scope(() => sets.map((set) => compute(job, set)));
    await runtime.ready(...results);
    const ms = (performance.now() - start) / BURST;
    for (const tensor of [...results, ...sets.flatMap((set) => set.filter((_, at) => isFresh(at)))]) tensor.dispose();
    return ms;
  });
}

async function timeFromHost(job: Case, operands: readonly Tensor[]): Promise<number> {
  const arrays = await Promise.all(operands.map((operand) => operand.data()));
  return medianMs(async () => {
    const start = performance.now();
    const result = runtime.scope(() =>
      compute(
        job,
        arrays.map((array, at) => runtime.tensor(array, job.shapes[at])),
      ),
    );
    await result.data();
    result.dispose();
    return performance.now() - start;
  });
}

const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-bench-'));
const cases = CASES.filter(({ name }) => new RegExp(process.argv[2] ?? '').test(name));
const ours: { ms: number; kernel: string }[] = [];
for (const [index, job] of cases.entries()) {
  const operands = job.shapes.map((shape, seed) => runtime.randn(shape, { seed }).cast(job.dtype ?? 'f32'));
  await runtime.ready(...operands);
  const ms = await (job.host ? timeFromHost : timeOnCard)(job, operands);
  const result = compute(job, operands);
  await result.ready();
  ours.push({ ms, kernel: (await result.explain()).steps.at(-1)?.kernel ?? '' });
  const sampled = (x: Tensor): Tensor => x.slice([0], [x.shape[0]], [Math.ceil(x.shape[0] / SAMPLED_ROWS)]);
  const [x, ...rest] = operands;
  const record = Object.fromEntries([sampled(result), sampled(x), ...rest].map((tensor, at) => [at, tensor]));
  await runtime.save(join(folder, `${index}.safetensors`), record);
}
await runtime.close();

writeFileSync(join(folder, 'cases.json'), JSON.stringify({ cases, ROUNDS, WARM_MS, BURST }));
const script = join(import.meta.dirname, 'tensor_cores.py');
const theirs = JSON.parse(execFileSync('python3', [script, folder], { encoding: 'utf8' }));
rmSync(folder, { recursive: true });

const head = ['case', 'ours, ms', 'PyTorch, ms', 'speed', 'target', 'our error', 'its error', 'kernel'];
const table = new Table({ head, style: { head: [], border: [], compact: true } });
for (const [index, { name, target }] of cases.entries()) {
  const [{ ms, kernel }, peer] = [ours[index], theirs.results[index]];
  const errors = peer.errors.map((error: number) => error.toExponential(1));
  table.push([
    name,
    ms.toFixed(4),
    peer.ms.toFixed(4),
    `${(peer.ms / ms).toFixed(2)}×`,
    `${target}×`,
    ...errors,
    kernel,
  ]);
}
console.log(`${theirs.card}, PyTorch ${theirs.version}\n${table}`);

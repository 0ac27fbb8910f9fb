/**
 * Whole models beside onnxruntime-node on the CPU or, with --gpu, beside eager PyTorch in true f32.
 *
 *   npm run build && npm ci --prefix bench && node bench/models.ts [--gpu] [--devices IDS] [--seconds N] [CASE...]
 *
 * A case is a network or a network and batch, such as resnet50 or encoder:32. Both sides keep their default options,
 * take turns, and have their outputs compared.
 */
import { execFileSync } from 'node:child_process';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { geometricMean, median, rounded } from './figures.ts';
import { NETWORKS } from './models/networks.ts';
import type { Reply } from './models/peer.ts';
import { startSide } from './sides.ts';

const BATCHES = [1, 32];
const TURNS = 3;
/** Of the largest output. Both sides round in f32, through dozens of layers. */
const TOLERANCE = 1e-4;

const { values: options, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: { gpu: { type: 'boolean' }, devices: { type: 'string' }, seconds: { type: 'string', default: '4' } },
});

function scriptOf(name: string): URL {
  return new URL(`models/${name}`, import.meta.url);
}

function relativeError(actual: number[], expected: number[]): number {
  const largest = (values: number[]) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  return largest(expected.map((value, index) => value - actual[index])) / largest(expected);
}

async function measure(folder: string, network: string, batch: number) {
  const args = [folder, network, String(batch)];
  const devices = options.devices ?? (options.gpu ? undefined : 'cpu');
  const start = (script: string, ...all: string[]) => startSide<number, Reply>(scriptOf(script), all);
  const sides = [
    start('peer.ts', 'ridgepoint', ...args, ...(devices ? [devices] : [])),
    options.gpu ? start('torch-peer.py', ...args) : start('peer.ts', 'onnxruntime', ...args),
  ];
  // Each side spends half of its time warming up.
  const halfMs = (Number(options.seconds) * 1000) / 2;
  const replies: Reply[][] = [[], []];
  try {
    for (const side of sides) for (let turn = 0; turn < TURNS; turn++) await side.ask(halfMs / TURNS);
    for (let turn = 0; turn < TURNS; turn++) {
      for (const [index, side] of sides.entries()) replies[index].push(await side.ask(halfMs / TURNS));
    }
  } finally {
    await Promise.all(sides.map((side) => side.stop()));
  }
  const [ours, theirs] = replies.map((turns) => ({
    ...turns[TURNS - 1],
    ms: median(turns.flatMap(({ timesMs }) => timesMs)),
  }));
  const error = relativeError(ours.output, theirs.output);
  if (!(error <= TOLERANCE)) throw new Error(`${network} at batch ${batch}: the outputs differ by ${error}`);
  return {
    ms: ours.ms,
    'peer ms': theirs.ms,
    speedup: theirs.ms / ours.ms,
    'peak MB': ours.peakBytes / 1e6,
    'peer peak MB': theirs.peakBytes / 1e6,
    error,
  };
}

const folder = await mkdtemp(join(tmpdir(), 'ridgepoint-models-'));
const rows: Record<string, Record<string, number>> = {};
try {
  for (const network of Object.keys(NETWORKS)) {
    const batches = BATCHES.filter(
      (batch) => chosen.length === 0 || chosen.includes(network) || chosen.includes(`${network}:${batch}`),
    );
    if (batches.length === 0) continue;
    // A child counts its parent's peak memory as its own, so this process must stay small.
    execFileSync(process.execPath, [
      ...process.execArgv,
      fileURLToPath(scriptOf('write.ts')),
      folder,
      network,
      ...(options.gpu ? batches.map(String) : []),
    ]);
    for (const batch of batches) {
      const row = Object.entries(await measure(folder, network, batch));
      rows[`${network}:${batch}`] = Object.fromEntries(row.map(([name, value]) => [name, rounded(value)]));
      console.error(`${network}:${batch}`, JSON.stringify(rows[`${network}:${batch}`]));
    }
  }
} finally {
  await rm(folder, { recursive: true });
}

const speedups = Object.values(rows).map(({ speedup }) => speedup);
if (speedups.length === 0) throw new Error(`no such case; the networks are ${Object.keys(NETWORKS).join(', ')}`);
console.table(rows);
const mean = geometricMean(speedups);
console.log(`${mean.toFixed(2)}× ${options.gpu ? 'eager PyTorch' : 'onnxruntime-node'} in geometric mean`);

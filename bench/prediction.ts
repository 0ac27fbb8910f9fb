/**
 * How well the cost model predicts shapes that it has never seen, after running others.
 *
 *   npm run build && node bench/prediction.ts [--device ID] [--seed N]
 */
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { createRuntime, type Tensor } from '../dist/node.js';
import { drawSizes, median, rounded } from './figures.ts';

const { values: options } = parseArgs({
  options: { device: { type: 'string', default: 'cpu' }, seed: { type: 'string', default: '1' } },
});
const [LEARNING_ROUNDS, SCORED_ROUNDS] = [30, 20];

const cacheDir = mkdtempSync(join(tmpdir(), 'ridgepoint-prediction-'));
const api = createRuntime({ devices: [options.device], cacheDir, tuning: 'off' });
const between = drawSizes(Number(options.seed));
const scale = /^(cpu|wasm)$/.test(options.device) ? 1 : 4;
const side = (low: number, high: number): number => between(low * scale, high * scale);

type Work = [shapes: number[][], build: (...operands: Tensor[]) => Tensor];
const product = (m: number, k: number, n: number): Work => [
  [
    [m, k],
    [k, n],
  ],
  (a, b) => a.matmul(b),
];
const KINDS: Record<string, () => Work> = {
  matmul: () => product(side(32, 600), side(32, 600), side(32, 600)),
  matvec: () => product(side(200, 2000), side(200, 2000), 1),
  conv() {
    const [channels, pixels] = [8 * between(2, 12), between(14, 56)];
    return [
      [
        [side(1, 2), channels, pixels, pixels],
        [8 * between(2, 12), channels, 3, 3],
      ],
      (x, w) => x.conv2d(w, { padding: 1 }),
    ];
  },
  gelu: () => [[[side(50, 1000) * side(50, 1000)]], (x) => x.gelu()],
  softmax: () => [[[side(50, 1000), side(50, 1000)]], (x) => x.softmax()],
  sum: () => [[[side(50, 1000), side(50, 1000)]], (x) => x.sum(1)],
};

/** Predicts, then runs. The operands are new each time, so every run is the step that was predicted. */
async function outcomeOf([shapes, build]: Work) {
  const times: number[] = [];
  let prediction: { predictedMs: number; intervalMs: readonly number[] | null } | undefined;
  for (let run = 0; run < 7; run++) {
    const operands = shapes.map((shape, seed) => api.rand(shape, { seed }));
    await api.ready(...operands);
    const result = build(...operands);
    prediction ??= (await api.plan(result)).steps[0];
    times.push((await result.explain()).steps[0].measuredMs);
    for (const tensor of [...operands, result]) tensor.dispose();
  }
  const ms = median(times.slice(2));
  const [low, high] = prediction.intervalMs ?? [];
  return { error: Math.abs(prediction.predictedMs - ms) / ms, isHeld: low <= ms && ms <= high };
}

await api.plan(api.ones([1]), { everyDevice: true });
const outcomes: Record<string, { error: number; isHeld: boolean }[]> = {};
for (let round = 0; round < LEARNING_ROUNDS + SCORED_ROUNDS; round++) {
  for (const [kind, draw] of Object.entries(KINDS)) {
    const outcome = await outcomeOf(draw());
    if (round >= LEARNING_ROUNDS)
      for (const name of [kind, 'all']) outcomes[name] = [...(outcomes[name] ?? []), outcome];
  }
}
const summary = Object.entries(outcomes).map(([kind, list]) => ({
  kind,
  'median error': rounded(median(list.map(({ error }) => error))),
  'inside the 90% interval': rounded(list.filter(({ isHeld }) => isHeld).length / list.length),
}));
console.table(summary);
await api.close();
rmSync(cacheDir, { recursive: true });

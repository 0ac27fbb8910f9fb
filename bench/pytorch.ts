/**
 * A large product on every core, beside PyTorch's on the CPU. The sides take turns, and times are medians.
 *
 *   npm run build && node bench/pytorch.ts [SIDE]
 */
import { createRuntime } from '../dist/node.js';
import { median, rounded } from './figures.ts';
import { startSide } from './sides.ts';

const side = Number(process.argv[2] ?? 4096);
const [WARM_UPS, TURNS] = [2, 9];

const api = createRuntime({ devices: ['cpu'] });
const [a, b] = [1, 2].map((seed) => api.randn([side, side], { seed }));
await api.ready(a, b);
const peer = startSide<'product', number>(new URL('pytorch_product.py', import.meta.url), [String(side)]);
const times: number[][] = [[], []];
for (let turn = -WARM_UPS; turn < TURNS; turn++) {
  const theirs = await peer.ask('product');
  const start = performance.now();
  (await a.matmul(b).ready()).dispose();
  if (turn >= 0) for (const [at, ms] of [performance.now() - start, theirs].entries()) times[at].push(ms);
}
await Promise.all([peer.stop(), api.close()]);
const [ours, theirs] = times.map(median);
console.log(`product of ${side}: ${rounded(ours)} ms, PyTorch ${rounded(theirs)} ms, ${rounded(theirs / ours)}×`);

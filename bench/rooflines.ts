/**
 * Every kind of operation, by dtype and layout, as a share of the device's measured roofline, worst first. The time is
 * from the call until the result is ready on the device, and the work is the least that the operation could do.
 *
 *   node bench/rooflines.ts [--device ID] [--side N] [--worst N] [PART OF A NAME...]
 */
import { parseArgs } from 'node:util';
import { BYTES, DTYPES, isFloat } from '../src/core/dtype.ts';
import { nodePlatform } from '../src/node-platform.ts';
import { runtimeFunctions } from '../src/runtime/api.ts';
import { Runtime } from '../src/runtime/runtime.ts';
import type { Tensor } from '../src/runtime/tensor.ts';
import { bandwidthAt, peakFlops } from '../src/tune/profile.ts';
import { median, rounded } from './figures.ts';

const { values: options, positionals: filters } = parseArgs({
  allowPositionals: true,
  options: {
    device: { type: 'string', default: 'cpu' },
    side: { type: 'string', default: '2039' },
    worst: { type: 'string', default: '30' },
  },
});
const side = Number(options.side);
const runtime = new Runtime(nodePlatform, {}, { devices: [options.device], tuning: 'off' });
const api = runtimeFunctions(runtime);
const [seat] = await runtime.engine.openAll();
await runtime.engine.tuner.profile(seat, 'full');

const image = (x: Tensor): Tensor => x.reshape([1, 1, side, side]);
const order = await api.rand([side], { seed: 3 }).mul(side).cast('i32').ready();
const named = (names: string, call: (x: Tensor, name: string) => Tensor) =>
  names.split(' ').map((name) => [name, (x: Tensor) => call(x, name)]);
const OPERATIONS: Record<string, (x: Tensor) => Tensor> = Object.fromEntries([
  ...named('abs relu sqrt exp log sin erf tanh sigmoid silu softplus gelu', (x, name) => x[name]()),
  ...named('add div maximum pow lt', (x, name) => x[name](x.slice([0], [1]))),
  ...named('softmax layerNorm sum max argmax', (x, name) => x[name]()),
  ...named('sum max argmax var', (x, name) => x[name](1)).map(([name, call]) => [`${name} of rows`, call]),
  ['topK', (x: Tensor) => x.topK(8).indices],
  ['take', (x: Tensor) => x.take(order, 0)],
  ['concat', (x: Tensor) => api.concat([x, x], 1)],
  ['pad', (x: Tensor) => x.pad(1)],
  ['maxPool2d', (x: Tensor) => image(x).maxPool2d(2)],
  ['avgPool2d', (x: Tensor) => image(x).avgPool2d(3, { stride: 2, padding: 1 })],
  ['matvec', (x: Tensor) => x.matmul(x.slice([0], [1]).T)],
  ['matmul', (x: Tensor) => x.matmul(x.slice([0, 0], [side, side >> 3]))],
]);
const FLOAT_ONLY = /sqrt|exp|log|sin|erf|tanh|sigmoid|silu|soft|gelu|div|pow|Norm|var|avg|mat/;

async function timeOf(build: () => Tensor): Promise<{ ms: number; outputBytes: number }> {
  const times: number[] = [];
  let outputBytes = 0;
  while (times.length < 7) {
    const start = performance.now();
    const result = await api.scope(build).ready();
    times.push(performance.now() - start);
    outputBytes = result.size * BYTES[result.dtype];
    result.dispose();
  }
  return { ms: median(times.slice(2)), outputBytes };
}

const rows = [];
for (const dtype of DTYPES.filter((each) => each !== 'bool' && (each !== 'f64' || seat.profile.flopsPerSecond.f64))) {
  const x = await api.rand([side, side], { seed: 1 }).mul(4).add(0.5).cast(dtype).ready();
  for (const [name, call] of Object.entries(OPERATIONS)) {
    for (const view of ['', '.T']) {
      const label = `${name} ${dtype}${view}`;
      if (
        (!isFloat(dtype) && FLOAT_ONLY.test(name)) ||
        (filters.length > 0 && !filters.some((part) => label.includes(part)))
      )
        continue;
      const { ms, outputBytes } = await timeOf(() => call(view ? x.T : x));
      const bytes = x.size * BYTES[dtype] + outputBytes;
      const flops = name === 'matmul' ? 2 * side * side * (side >> 3) : 0;
      const floorMs =
        seat.profile.finishMs +
        1000 * Math.max(bytes / bandwidthAt(seat.profile, bytes), flops / peakFlops(seat.profile, dtype));
      rows.push({ case: label, ms: rounded(ms), 'GB/s': rounded(bytes / ms / 1e6), share: rounded(floorMs / ms) });
    }
  }
  x.dispose();
}
rows.sort((a, b) => a.share - b.share);
console.table(rows.slice(0, Number(options.worst)));
const under = rows.filter(({ share }) => share < 0.5).length;
console.log(
  `${seat.id}: ${under} of ${rows.length} cases are under half of the roofline; the median share is ${median(rows.map(({ share }) => share))}`,
);
await api.close();

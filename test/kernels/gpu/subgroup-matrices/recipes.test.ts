import { afterAll, expect, it } from 'vitest';
import { contiguous } from '../../../../src/core/layout.ts';
import { openWebgpu } from '../../../../src/devices/webgpu/open.ts';
import { candidateName } from '../../../../src/kernels/program.ts';
import { unavailable } from '../../../devices/webgpu/dawn.ts';

const [device] = unavailable ? [] : await openWebgpu({});
afterAll(() => device?.close());

const HALF_BITS = new Map([
  [-2, 0xc000],
  [-1, 0xbc00],
  [0, 0],
  [1, 0x3c00],
  [2, 0x4000],
]);
const BATCH = 2;

function operand(input, rows, columns, transposed) {
  const strides = transposed ? [rows * columns, 1, rows] : contiguous([BATCH, rows, columns]).strides;
  const values = Array.from(
    { length: BATCH * rows * columns },
    (_, at) => ((((at + input) * 2654435761) % 2 ** 31) % 5) - 2,
  );
  const at = (layer, row, column) => values[layer * strides[0] + row * strides[1] + column * strides[2]];
  return { view: { input, strides, offset: 0 }, bits: Uint16Array.from(values, (value) => HALF_BITS.get(value)), at };
}

it.for([
  { m: 72, n: 136, k: 40, transposed: false },
  { m: 40, n: 24, k: 128, transposed: true },
  { m: 35, n: 19, k: 53, transposed: false },
  { m: 17, n: 34, k: 20, transposed: true },
])('multiplies small integers exactly: %j', { timeout: 60_000 }, async ({ m, n, k, transposed }, { skip }) => {
  if (!device?.info.hardware.tensorCores.length) skip('no WebGPU adapter with subgroup matrices');
  const [a, b] = [operand(0, m, k, transposed), operand(1, k, n, transposed)];
  const result = new Float32Array(BATCH * m * n);
  const step = {
    ...{ kind: 'matmul', batch: [BATCH], m, n, k, a: a.view, b: b.view, precision: 'full', scalarCount: 0 },
    inputs: [a, b].map(({ bits }) => ({ dtype: 'f16', length: bits.length, reused: false })),
    output: { dtype: 'f32', length: result.length },
    epilogue: [
      { kind: 'anchor', dtype: 'f16' },
      { kind: 'apply', op: 'cast', args: [0], dtype: 'f32' },
    ],
  };
  const expected = result.map((_, at) => {
    const [layer, row, column] = [Math.floor(at / (m * n)), Math.floor(at / n) % m, at % n];
    let sum = 0;
    for (let depth = 0; depth < k; depth++) sum += a.at(layer, row, depth) * b.at(layer, depth, column);
    return sum;
  });
  const hosts = [result, a.bits, b.bits];
  const buffers = await Promise.all(hosts.map(({ byteLength }) => device.allocate(byteLength)));
  const candidates = [...device.candidates(step)].filter(({ family }) => family === 'matmul.matrices');
  // A software driver takes many seconds to compile all but the smallest tile.
  const smallest = candidates.filter(({ schedule }) => schedule.rows === 1);
  expect(smallest).toHaveLength(1);
  for (const candidate of device.info.software ? smallest : candidates) {
    result.fill(Number.NaN);
    await Promise.all(hosts.map((host, at) => device.write(buffers[at], host)));
    device.launch(await device.compile(step, candidate), buffers, []);
    await device.read(buffers[0], result);
    expect(
      result.findIndex((value, at) => value !== expected[at]),
      candidateName(candidate),
    ).toBe(-1);
  }
});

import { describe, expect, it } from 'vitest';
import { BlasDevice } from '../../../src/devices/cpu/blas.ts';
import { openCpuDevice } from '../../../src/devices/cpu/open.ts';
import { loadKoffi } from '../../../src/devices/cpu/system.ts';
import { preload } from '../../../src/devices/library.ts';
import { nodePlatform } from '../../../src/node-platform.ts';
import { sample } from '../../conformance/inputs.ts';
import { probe } from '../../conformance/probe.ts';
import { canRun } from '../../emit/x86/native.ts';
import { createRuntimeOn } from '../../runtime/on-platform.ts';

const OPENBLAS = 'libopenblas.so.0';
const isPresent = canRun(32) && (await preload(loadKoffi(), OPENBLAS));
const open = async (library: string) => new BlasDevice(await openCpuDevice({}), library, (buffer) => buffer);

const CASES = {
  plain: [
    [
      [37, 53],
      [53, 29],
    ],
    (a, b) => a.matmul(b),
  ],
  transposed: [
    [
      [53, 37],
      [29, 53],
    ],
    (a, b) => a.T.matmul(b.T),
  ],
  sliced: [
    [
      [40, 60],
      [53, 29],
    ],
    (a, b) => a.slice([2, 3], [39, 56]).matmul(b),
  ],
  'matrix-vector': [[[37, 53], [53]], (a, b) => a.matmul(b)],
  'broadcast batch': [
    [
      [3, 1, 9, 20],
      [2, 20, 11],
    ],
    (a, b) => a.matmul(b),
  ],
  'fused epilogue': [[[130, 200], [200, 150], [150]], (a, b, bias) => a.matmul(b).add(bias).mul(0.5).relu()],
};

describe.runIf(isPresent)('OpenBLAS, where it is installed', () => {
  it.each(['f32', 'f64'])(
    'multiplies %s on a helper thread and inline',
    async (dtype) => {
      const device = await open(OPENBLAS);
      // The first candidate of the second family is the library.
      const probed = probe(device, 1);
      const platform = { ...nodePlatform, backends: { cpu: () => [probed.device] } };
      const runtime = createRuntimeOn(platform, { devices: ['cpu'], tuning: 'off' });
      for (const [name, [shapes, compute]] of Object.entries(CASES)) {
        const inputs = shapes.map((shape, seed) => sample(shape, dtype, 'normal', seed));
        const tensors = inputs.map(({ values, shape }) => runtime.tensor(values, shape, dtype));
        for (let use = 0; use < 3; use++) {
          probed.ran.clear();
          expect(compute(...inputs).mismatch(await compute(...tensors).data()), name).toBeUndefined();
          expect([...probed.ran], name).toEqual(['matmul.cblas']);
        }
      }
      await runtime.close();
      await device.close();
    },
    30_000,
  );
});

it.runIf(canRun(32))('names a library that is missing, and stops offering it', async () => {
  const device = await open('libmissing-cblas.so');
  const matrix = { dtype: 'f32', length: 4, reused: false };
  const [a, b] = [0, 1].map((input) => ({ input, strides: [2, 1], offset: 0 }));
  const product = { kind: 'matmul', batch: [], m: 2, n: 2, k: 2, a, b, epilogue: [{ kind: 'anchor', dtype: 'f32' }] };
  const step = { ...product, inputs: [matrix, matrix], output: matrix, scalarCount: 0, precision: 'full' };
  const offered = () => [...device.candidates(step)].find(({ family }) => family === 'matmul.cblas');
  await expect(device.compile(step, offered())).rejects.toThrow(/cannot use libmissing-cblas/);
  expect(offered()).toBeUndefined();
  await device.close();
});

/** What the conformance suite cannot see: whether the fallback ran, several tiles per workgroup, and replayed graphs. */
import { afterAll, describe, expect, it } from 'vitest';
import { DeviceUnavailableError } from '../../../../src/core/errors.ts';
import { candidateName } from '../../../../src/kernels/program.ts';
import { nodePlatform } from '../../../../src/node-platform.ts';
import { sample } from '../../../conformance/inputs.ts';
import { probe } from '../../../conformance/probe.ts';
import { oracle } from '../../../oracle/reference.ts';
import { createRuntimeOn } from '../../../runtime/on-platform.ts';

const [card] = await nodePlatform.backends.cuda({}).catch((error) => {
  if (error instanceof DeviceUnavailableError) return [];
  throw error;
});
const features = card?.info.hardware.features ?? [];
const FLAG_BYTES = 4;

function runtimeOn(device, pattern: RegExp) {
  const candidates = (step) =>
    [...card.candidates(step)].filter((each) => pattern.test(candidateName(each))).slice(0, 1);
  const platform = { ...nodePlatform, backends: { cuda: () => [{ ...device, candidates }] } };
  return createRuntimeOn(platform, { devices: ['cuda'], tuning: 'off' });
}

/** Checks a computation under the first candidate that matches, and says whether it asked for the fallback. */
async function fallsBack(pattern: RegExp, inputs, compute) {
  const { device } = probe(card);
  const flag = Int32Array.of(-1);
  const forced = {
    ...device,

    async launch(routine, buffers, scalars) {
      await device.launch(routine, buffers, scalars);
      await card.read(buffers.at(routine.scratch.indexOf(FLAG_BYTES) - routine.scratch.length), flag);
    },
  };
  const runtime = runtimeOn(forced, pattern);
  const result = await compute(...inputs.map(({ values, shape }) => runtime.tensor(values, shape, 'f32'))).data();
  await runtime.close();
  expect(compute(...inputs).mismatch(result)).toBeUndefined();
  return [false, true][flag[0]];
}

const product = (a, b) => a.matmul(b);
const changed = ({ values, shape }, change) => oracle.tensor(values.map(change), shape);

afterAll(() => card?.close());

for (const [feature, pattern] of [
  ['mma', /\.mma/],
  ['wgmma', /wgmma.*rows=128 columns=64 .*cluster=2 staged=true/],
  ['wgmma', /wgmma.*rows=128 columns=64 .*cluster=1 staged=false/],
] as const) {
  describe.skipIf(!features.includes(feature))(`${pattern} (needs an NVIDIA card with ${feature})`, () => {
    const [a, b] = [sample([200, 264]), sample([264, 136])];

    it('takes tile after tile', async () => {
      expect(await fallsBack(pattern, [sample([2300, 67]), sample([67, 1301])], product)).toBe(false);
    });

    it('follows new inputs when a chain of products is replayed', async () => {
      const { device } = probe(card);
      const launch = (routine, buffers, scalars) => card.launch(routine, buffers, scalars);
      const runtime = runtimeOn({ ...device, launch }, pattern);
      const weights = changed(sample([136, 136]), (value) => value / 12);
      const stored = runtime.tensor(weights.values, weights.shape, 'f32');
      for (let round = 0; round < 8; round++) {
        const { values, shape } = sample([200, 136], 'f32', 'normal', round);
        const input = runtime.tensor(values, shape, 'f32');
        let stepwise = input;
        for (let link = 0; link < 3; link++) {
          stepwise = stepwise.matmul(stored);
          await stepwise.ready();
        }
        expect(await input.matmul(stored).matmul(stored).matmul(stored).data()).toEqual(await stepwise.data());
      }
      await runtime.close();
    });

    it('needs no fallback for lines of any scale, zeros, or a few tiny elements', async () => {
      const rows = changed(a, (value, at) => (at < 264 ? 0 : value * 10 ** ((Math.floor(at / 264) % 21) - 10)));
      const specks = changed(b, (value, at) => (at % 1000 === 0 ? value * 1e-20 : value));
      expect(await fallsBack(pattern, [rows, specks], product)).toBe(false);
    });

    it('needs no fallback for a convolution of rectified images', async () => {
      const image = changed(sample([3, 40, 13, 9]), (value) => Math.max(value, 0));
      const convolve = (x, w) => x.conv2d(w, { stride: [2, 1], dilation: [1, 3], padding: [2, 1, 0, 3] });
      expect(await fallsBack(pattern, [image, sample([150, 40, 3, 2])], convolve)).toBe(false);
    });

    it('falls back when an output is made only of elements that the split lost', async () => {
      const identity = changed(b, (_, at) => Number(Math.floor(at / 136) === at % 136));
      expect(
        await fallsBack(pattern, [changed(a, (value, at) => (at === 97 ? 1e-12 : value)), identity], product),
      ).toBe(true);
    });

    it.each([Number.NaN, Infinity, 1e30])('falls back on %d', async (special) => {
      expect(await fallsBack(pattern, [changed(a, (value, at) => (at === 777 ? special : value)), b], product)).toBe(
        true,
      );
    });
  });
}

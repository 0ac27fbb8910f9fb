/** Sizes at which other libraries run into a limit of the device, and go wrong without a word. */
import { expect, it } from 'vitest';
import { sample } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

async function expectAll(tensor, value: number, length: number) {
  const values = await tensor.data();
  expect(values.length).toBe(length);
  let at = 0;
  while (values[at] === value) at++;
  expect(at, `the first element that is not ${value} is ${values[at]}`).toBe(length);
}

await onEveryDevice((device) => {
  const { runtime } = device;
  /** Unlike `ones`, this is in memory, so that nothing can be folded away. */
  const stored = (shape, value) => runtime.tensor(new Float32Array(shape.reduce((a, b) => a * b)).fill(value), shape);

  it('does not round the operands of a product', () =>
    expectAll(stored([512, 512], 1024.5).matmul(runtime.eye(512)), 1024.5, 512 * 512));

  it('reaches the last element past the limit of a grid', () =>
    expectAll(runtime.ones([16_777_217]).add(1), 2, 16_777_217));

  it('multiplies a batch past the limit of a grid', () =>
    device.check([sample([65_536, 2, 2]), sample([65_536, 2, 2], 'f32', 'normal', 1)], (a, b) => a.matmul(b)));

  it('reaches the last element past a binding of 128 MiB', () =>
    expectAll(stored([33_554_433], 1).add(1), 2, 33_554_433));

  it('makes no temporary for the terms of a transposed product', async () => {
    const operandsAndResult = 4 * (2048 * 256 + 2048 * 4096 + 256 * 4096);
    const limited = device.runtimeWith({ memoryLimit: 1.25 * operandsAndResult + 64e6 });
    await expectAll(limited.ones([2048, 256]).T.matmul(limited.ones([2048, 4096])), 2048, 256 * 4096);
    await limited.close();
  });
});

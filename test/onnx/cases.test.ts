import { existsSync, readdirSync } from 'node:fs';
import { afterAll, expect, it } from 'vitest';
import { createRuntime } from '../../src/node.ts';
import { onEveryDevice } from '../conformance/suite.ts';

const DATA = '../shared/data';
const isPresent = existsSync(DATA);
const cases = isPresent ? readdirSync(`${DATA}/onnx-cases`) : [];

/** ONNX's own tolerance. */
async function expectClose(actual, expected, absolute = 1e-7) {
  expect([actual.dtype, actual.shape]).toEqual([expected.dtype, expected.shape]);
  const [got, wanted] = [await actual.data(), await expected.data()];
  const isClose = (value, index) =>
    Object.is(value, got[index]) || Math.abs(value - got[index]) <= absolute + 1e-3 * Math.abs(value);
  if (!wanted.every(isClose)) expect(got).toEqual(wanted);
}

function defineCases(subject) {
  const api = createRuntime({ devices: [subject.info.id], tuning: 'off' });
  afterAll(() => api.close());

  async function check(folder: string, context, absolute?: number) {
    const model = await api.loadOnnx(`${folder}/model.onnx`);
    const ports = [...model.inputs, ...model.outputs];
    context.skip(
      ports.some(({ dtype }) => subject.lacks(dtype)),
      'the device has no f64',
    );
    const [inputs, expected] = [await api.loadAll(`${folder}/inputs.npz`), await api.loadAll(`${folder}/outputs.npz`)];
    // The second run takes the path for shapes seen before.
    for (let run = 0; run < 2; run++) {
      const outputs = await model.run(inputs);
      expect(Object.keys(outputs).sort()).toEqual(Object.keys(expected).sort());
      for (const name of Object.keys(expected)) await expectClose(outputs[name], expected[name], absolute);
    }
  }

  it.for(cases)("passes ONNX's case %s", (name, context) => check(`${DATA}/onnx-cases/${name}`, context));

  it('runs an exported encoder', (context) => check(`${DATA}/encoder`, context, 1e-6));

  it('runs the MNIST model', async () => {
    const model = await api.loadOnnx(`${DATA}/mnist/model.onnx`);
    const [images, logits] = [await api.load(`${DATA}/mnist/images.npy`), await api.load(`${DATA}/mnist/logits.npy`)];
    for (let image = 0; image < 8; image++) {
      const pixels = images
        .slice([image], [image + 1])
        .cast('f32')
        .reshape([1, 1, 28, 28]);
      const [output] = Object.values(await model.run({ Input3: pixels }));
      await expectClose(output, logits.slice([image], [image + 1]).cast('f32'), 1e-2);
    }
  });
}

if (isPresent) await onEveryDevice(defineCases);
else it.skip(`ONNX's own cases need ${DATA}`, () => {});

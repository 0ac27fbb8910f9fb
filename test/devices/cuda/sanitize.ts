/**
 * Launches kernels of every family on buffers of exactly the size that they asked for, which the pool would round up.
 *
 *   compute-sanitizer --tool memcheck node test/devices/cuda/sanitize.ts [DEVICE KIND]
 */
import { BYTES } from '../../../src/core/dtype.ts';
import { runToEnd } from '../../../src/core/pacing.ts';
import { fillSpecimen } from '../../../src/devices/specimens.ts';
import { candidateName } from '../../../src/kernels/program.ts';
import { nodePlatform } from '../../../src/node-platform.ts';
import { runtimeFunctions } from '../../../src/runtime/api.ts';
import { Runtime } from '../../../src/runtime/runtime.ts';

const runtime = new Runtime(nodePlatform, {}, { devices: [process.argv[2] ?? 'cuda'], tuning: 'off' });
const api = runtimeFunctions(runtime);
const [{ device }] = await runtime.engine.openAll();

const product = (a, b) => a.matmul(b);
const conv = (x, w) => x.conv2d(w, { padding: 1, stride: [1, 2] });
const WORK = [
  ['f32', product, [301, 203], [203, 271]],
  ['f32', (x, w, b) => x.matmul(w.T).add(b).gelu(), [2, 136, 192], [264, 192], [264]],
  ['f32', conv, [3, 40, 13, 19], [70, 40, 3, 3]],
  ['f16', product, [264, 200], [200, 136]],
  ['bf16', (a, b) => a.T.matmul(b), [203, 301], [203, 271]],
  ['f16', conv, [3, 40, 13, 19], [70, 40, 3, 3]],
  ['f32', product, [301, 1203], [1203]],
  ['f32', (q, k, v) => q.matmul(k.T).softmax().matmul(v), [5, 77, 40], [5, 93, 40], [5, 93, 40]],
  ['f32', (x) => x.softmax(), [301, 1203]],
  ['f32', (x) => x.T.gelu(), [301, 203]],
  ['f32', (x) => x.sum(0), [1301, 203]],
];

const allocateAll = (sizes) => Promise.all(sizes.map((bytes) => device.allocate(bytes || 1)));

async function filled(input) {
  const host = nodePlatform.allocateHost(input.length * BYTES[input.dtype]);
  runToEnd(fillSpecimen(host, input, 8));
  const buffer = await device.allocate(host.byteLength);
  await device.write(buffer, host);
  return buffer;
}

/** The first of each family, and the first that spans a cluster. */
function shortlist(step) {
  const all = [...device.candidates(step)].filter(({ loadMs }) => !loadMs);
  const kindOf = ({ family, schedule }) => `${family} ${schedule.cluster}`;
  return all.filter((candidate, at) => all.findIndex((other) => kindOf(other) === kindOf(candidate)) === at);
}

for (const [dtype, build, ...shapes] of WORK) {
  const operands = shapes.map((shape) => api.tensor(new Float32Array(shape.reduce((a, b) => a * b)), shape, dtype));
  await api.ready(...operands);
  const result = await build(...operands).ready();
  for (const { step } of result.node('sanitize').record.jobs) {
    const inputs = await Promise.all(step.inputs.map(filled));
    for (const candidate of shortlist(step)) {
      const routine = await device.compile(step, candidate);
      const [output, ...extras] = await allocateAll([
        step.output.length * BYTES[step.output.dtype],
        ...routine.forms.map(({ bytes }) => bytes),
        ...routine.scratch,
      ]);
      for (const [at, { input, maker }] of routine.forms.entries())
        await device.launch(maker, [extras[at], inputs[input], ...(await allocateAll(maker.scratch))], []);
      await device.launch(routine, [output, ...inputs, ...extras], new Array(step.scalarCount).fill(1));
      await device.finish();
      console.log(dtype, candidateName(candidate));
    }
  }
}
await api.close();

/** The device measures itself, since the runtime's probes are of dtypes that it does not take. */
import { BYTES } from '../../core/dtype.ts';
import { paced } from '../../core/pacing.ts';
import { unary } from '../../graph/build/elementwise.ts';
import { matmul } from '../../graph/build/matmul.ts';
import type { Node } from '../../graph/node.ts';
import { placeholder, planOf } from '../../graph/placeholder.ts';
import { withReuse } from '../../graph/step.ts';
import type { Figures } from '../device.ts';
import { fillSpecimen } from '../specimens.ts';
import type { CoremlDevice } from './device.ts';

const SIDE = 512;
const COPY_ELEMENTS = 2 ** 19;
const RUNS = 3;

/** The best time of a step whose second input, if it has one, is fixed. */
async function time(device: CoremlDevice, root: Node): Promise<number> {
  const step = withReuse(planOf(root).steps[0].step, [1]);
  const code = await device.compile(step);
  const buffers = [step.output, ...step.inputs].map(({ dtype, length }) => device.allocate(length * BYTES[dtype]));
  for (const [input, sized] of step.inputs.entries()) await paced(fillSpecimen(buffers[1 + input], sized, 0));
  try {
    for (const { input, maker } of code.forms) {
      buffers.push(device.allocate(1));
      await device.launch(maker as typeof code, [buffers[buffers.length - 1], buffers[1 + input]], []);
    }
    const times: number[] = [];
    while (times.length < RUNS) await device.launch(code, buffers, [], (ms) => times.push(ms));
    return Math.min(...times);
  } finally {
    for (const buffer of buffers) device.free(buffer);
  }
}

export async function measure(device: CoremlDevice): Promise<Figures> {
  const activation = (length: number): Node => unary('relu', placeholder([length], 'f16'));
  const launchMs = await time(device, activation(2));
  const beyondLaunch = async (root: Node): Promise<number> => {
    const ms = await time(device, root);
    return Math.max(ms - launchMs, ms / 4);
  };
  const productMs = await beyondLaunch(matmul(placeholder([SIDE, SIDE], 'f16'), placeholder([SIDE, SIDE], 'f16')));
  const flops = (2000 * SIDE ** 3) / productMs;
  const bytes = 2 * COPY_ELEMENTS * BYTES.f16;
  const bandwidth = [{ bytes, bytesPerSecond: (1000 * bytes) / (await beyondLaunch(activation(COPY_ELEMENTS))) }];

  const [source, target] = [device.allocate(bytes), device.allocate(bytes)];
  await device.write(target, source);
  const start = performance.now();
  await device.write(target, source);
  const link = { latencyMs: 0, bytesPerSecond: (1000 * bytes) / (performance.now() - start) };
  const basis = 'measured with an f16 product and activations';
  return {
    basis,
    flopsPerSecond: { f32: flops, f16: flops },
    bandwidth,
    launchMs,
    finishMs: 0,
    upload: link,
    download: link,
  };
}

/**
 * Whatever passes the check has to be safe for every kernel. Mutant steps run between guard pages and on a simulated GPU,
 * in buffers of exactly their size. `CONFORMANCE_EFFORT` and `CONFORMANCE_SEED` give more and other ones.
 */
import { afterAll, expect, it } from 'vitest';
import { BYTES } from '../../../src/core/dtype.ts';
import { ArgumentError } from '../../../src/core/errors.ts';
import { runToEnd } from '../../../src/core/pacing.ts';
import { openCpuDevice } from '../../../src/devices/cpu/open.ts';
import { fillSpecimen } from '../../../src/devices/specimens.ts';
import { checkStep } from '../../../src/graph/check/step.ts';
import { operandsOf, withReuse } from '../../../src/graph/step.ts';
import { candidateName } from '../../../src/kernels/program.ts';
import { workloadOf } from '../../../src/tune/workload.ts';
import { pick, randomStream } from '../../conformance/inputs.ts';
import { EFFORT } from '../../conformance/settings.ts';
import { guarded } from '../../devices/cpu/guard-pages.ts';
import { CRAMPED, ROOMY, simulatedGpu } from '../../kernels/gpu/simulator.ts';
import { mutantOf, plannedSteps } from './mutants.ts';

const MOST_WORK = 1e6;
const MOST_SCRATCH_BYTES = 2 ** 26;

const PLANNED = await plannedSteps();
const cpu = guarded(await openCpuDevice({ threads: 1 }));
const gpus = [simulatedGpu('roomy', ROOMY), simulatedGpu('cramped', CRAMPED)];
afterAll(() => cpu.close());

function accepted(mutant) {
  try {
    return checkStep(mutant).step;
  } catch (error) {
    expect(error).toBeInstanceOf(ArgumentError);
    return undefined;
  }
}

/** The output, in a buffer that was full of `poison`. Nothing where the scratch space is too large to try. */
async function run(device, step, candidate, inputs: Uint8Array[], poison: number) {
  const routine = await device.compile(step, candidate);
  const sizes = [...routine.forms.map(({ bytes }) => bytes), ...routine.scratch];
  if (Math.max(...sizes) > MOST_SCRATCH_BYTES) return undefined;
  const holding = async (bytes: Uint8Array) => {
    const buffer = await device.allocate(bytes.length);
    await device.write(buffer, bytes);
    return buffer;
  };
  const poisoned = (length: number) => holding(new Uint8Array(length || 1).fill(poison));
  const output = new Uint8Array(step.output.length * BYTES[step.output.dtype]);
  const buffers = await Promise.all([poisoned(output.length), ...inputs.map(holding), ...sizes.map(poisoned)]);
  for (const [index, { input, maker }] of routine.forms.entries()) {
    const scratch = await Promise.all(maker.scratch.map(poisoned));
    await device.launch(maker, [buffers[1 + inputs.length + index], buffers[1 + input], ...scratch], []);
  }
  await device.launch(routine, buffers, new Array(step.scalarCount).fill(1));
  await device.read(buffers[0], output);
  return output;
}

async function tryKernels(step, random: () => number) {
  const tame = step.inputs.map((input) => {
    const bytes = new Uint8Array(input.length * BYTES[input.dtype]);
    runToEnd(fillSpecimen({ buffer: bytes.buffer, byteOffset: 0, byteLength: bytes.length }, input, 2));
    return bytes;
  });
  // Indices out of range, bools other than 0 and 1, and every kind of NaN.
  const wild = tame.map((bytes) => bytes.map(() => (random() < 0.3 ? 255 : 256 * random())));
  for (const device of random() < 0.3 ? [cpu, pick(random, gpus)] : [cpu]) {
    const all = [...device.candidates(step)];
    const family = pick(random, [...new Set(all.map(({ family }) => family))]);
    if (!family) continue;
    const candidate = pick(
      random,
      all.filter((each) => each.family === family),
    );
    const label = `${device.info.name}: ${candidateName(candidate)} on ${JSON.stringify(step)}`;
    const attempt = (inputs, poison) =>
      run(device, step, candidate, inputs, poison).catch((cause) => Promise.reject(new Error(label, { cause })));
    // An answer that depends on what a buffer held before would show one client the data of another.
    const [first, second] = [await attempt(tame, 0x11), await attempt(tame, 0xff)];
    expect(!first || Buffer.compare(first, second) === 0, label).toBe(true);
    await attempt(wild, 0x7b);
  }
}

it.each(Object.keys(PLANNED))(
  'lets through no %s step that leaves its buffers or its output unwritten',
  async (kind) => {
    const random = randomStream(kind.length + kind.charCodeAt(0));
    const counts = { refused: 0, ran: 0 };
    while (counts.ran < 5 * EFFORT || counts.refused === 0) {
      const step = accepted(mutantOf(pick(random, PLANNED[kind]), random));
      const { flops = 0, memoryBytes = 0, bytes = 0 } = step ? workloadOf(step) : {};
      if (!step) counts.refused++;
      if (!step || Math.max(flops, memoryBytes, bytes) > MOST_WORK) continue;
      await tryKernels(
        withReuse(
          step,
          operandsOf(step).filter(() => random() < 0.5),
        ),
        random,
      );
      counts.ran++;
    }
  },
  120_000 * EFFORT,
);

it('has a planned step of every kind, and accepts each', () => {
  expect(Object.keys(PLANNED).sort()).toEqual([
    'attention',
    'conv',
    'map',
    'matmul',
    'pool',
    'reduce',
    'rows',
    'take',
    'topK',
  ]);
  for (const step of Object.values(PLANNED).flat()) expect(checkStep(step).step).toEqual(step);
});

it.each([
  ['a load past the end', 'map', (step) => step.pieces[0].formula[0].offset++, /outside its buffer/],
  ['an operand before the start', 'matmul', (step) => step.b.offset--, /outside its buffer/],
  ['a short output', 'conv', (step) => step.output.length--, /output’s length/],
  ['a short filter', 'conv', (step) => step.inputs[step.filter].length--, /filter does not match/],
  ['heads that overlap', 'attention', (step) => step.target.strides.fill(1, 0, 1), /does not tile/],
  ['more results than elements', 'topK', (step) => Object.assign(step, { k: step.length + 1 }), /too large/],
  ['indices that are floats', 'take', (step) => Object.assign(step.inputs[step.indices], { dtype: 'f32' }), /dtypes/],
])('names the fault in %s', (_, kind, spoil, fault) => {
  const step = structuredClone(PLANNED[kind][0]);
  spoil(step);
  expect(() => checkStep(step)).toThrow(fault);
});

it('refuses pieces that overlap, though their sizes add up', () => {
  const step = structuredClone(PLANNED.map.find(({ pieces }) => pieces.length === 2));
  step.pieces[1].target.offset--;
  expect(() => checkStep(step)).toThrow(/do not tile/);
});

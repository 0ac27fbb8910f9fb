/** Every family of GPU kernel, on simulated devices that refuse any stray access, race or broken limit. */
import { describe, expect, it } from 'vitest';
import { gpuRecipes } from '../../../src/kernels/gpu/recipes.ts';
import { randomStream, sample, viewed } from '../../conformance/inputs.ts';
import { Subject } from '../../conformance/suite.ts';
import { oracle } from '../../oracle/reference.ts';
import { CRAMPED, ROOMY, simulatedGpu } from './simulator.ts';

const product = (a, b, bias) => a.matmul(b).add(bias);
const operands = (left, right, dtype = 'f32', layouts = ['contiguous', 'contiguous']) => [
  viewed(layouts[0], left, dtype),
  viewed(layouts[1], right, dtype, 'normal', 1),
  sample(right.slice(-1), dtype),
];
const convolution = (image, filter, options, dtype = 'f32') => [
  [sample(image, dtype, 'special'), sample(filter, dtype), sample([filter[0]], dtype, 'tiny')],
  (x, weights, bias) => x.conv2d(weights, { ...options, bias }),
];
const best = (k) => (x) => x.topK(k).indices;

const CASES = {
  'adds a row to odd rows': [[sample([37, 67]), sample([67])], (x, row) => x.add(row)],
  'maps bytes with a tail': [[sample([5003], 'u8')], (x) => x.mul(x)],
  'turns two transposed views': [
    [viewed('swapped', [2, 36, 52]), viewed('swapped', [2, 36, 52], 'f16')],
    (x, y) => x.add(y),
  ],
  'turns three long planes': [[viewed('swapped', [3, 701])], (x) => x.neg()],
  'sums one long unaligned row': [[viewed('inset', [40_003], 'f32', 'positive')], (x) => x.sum()],
  'sums rows that start anywhere': [[sample([5, 1027], 'f16')], (x) => x.sum(1)],
  'finds the best down long columns': [[sample([2501, 4], 'f32', 'ties')], (x) => x.argmax(0)],
  'finds the first of columns that are as bad as can be': [
    [oracle.tensor(new Array(600).fill([-Infinity, Infinity]).flat(), [600, 2])],
    (x) => [x.argmax(0), x.argmin(0)],
  ],
  'finds the first NaN down columns': [[sample([300, 8], 'f16', 'edges')], (x) => x.argmin(0)],
  'finds the least of a reversed view': [[viewed('transposed', [31, 44, 3], 'f64', 'special')], (x) => x.argmin()],
  'normalises rows': [[sample([7, 300]), sample([300])], (x, weight) => x.layerNorm({ weight })],
  'normalises odd rows': [[sample([3, 1027], 'bf16')], (x) => x.softmax()],
  'normalises columns': [[sample([2, 45, 12])], (x) => x.softmax(1)],
  'multiplies ragged tiles': [operands([37, 41], [41, 35]), product],
  'applies a costly epilogue': [operands([70, 9], [9, 40]), (a, b, bias) => product(a, b, bias).tanh()],
  'multiplies transposed halves': [operands([2, 20, 48], [2, 48, 24], 'f16', ['swapped', 'swapped']), product],
  'multiplies strided integers': [operands([17, 19], [19, 12], 'i32', ['strided', 'reversed']), product],
  'splits a deep product': [operands([12, 1030], [1030, 12], 'f64'), product],
  'multiplies a batch of matrices by vectors': [operands([3, 21, 260], [3, 260, 1]), product],
  'multiplies a vector by a deep matrix': [operands([1, 1500], [1500, 12]), product],
  'multiplies a few rows by odd columns': [operands([5, 301], [301, 14], 'f32', ['contiguous', 'swapped']), product],
  'multiplies many tiny matrices': [operands([150, 2, 3], [150, 3, 2]), product],
  'attends over ragged tiles': [
    [sample([2, 19, 10]), sample([2, 37, 10], 'f32', 'normal', 1), sample([2, 37, 9]), sample([37])],
    (q, k, v, mask) => q.matmul(k.T).add(mask).softmax().matmul(v),
  ],
  'convolves tap by tap': convolution([1, 32, 5, 4], [12, 32, 3, 3], { padding: 1 }),
  'convolves groups of few channels': convolution([2, 6, 9, 8], [24, 3, 3, 2], { groups: 2, stride: 2, padding: 1 }),
  'convolves single taps': convolution([2, 20, 4, 6], [16, 20, 1, 1], {}, 'bf16'),
  'convolves each channel alone': convolution([2, 5, 13, 11], [5, 1, 3, 3], { groups: 5, dilation: 2 }),
  'pools padded bytes': [[sample([2, 3, 13, 9], 'u8')], (x) => x.maxPool2d(3, { stride: 2, padding: 1 })],
  'pools large windows': [[sample([2, 3, 17, 8])], (x) => x.avgPool2d(8, { stride: 3 })],
  'takes rows': [[sample([2, 9, 8], 'f16'), oracle.tensor([8, -1, 0, -9, 3], [5], 'i32')], (x, at) => x.take(at, 1)],
  'selects a few of many': [[sample([2, 1300], 'f32', 'edges')], best(7)],
  'selects from short rows': [[sample([50, 6], 'i32', 'edges')], best(6)],
  'selects most of a long row': [[sample([2300], 'f32', 'ties')], best(1500)],
};

describe.each([
  ['a roomy GPU', ROOMY],
  ['a cramped GPU', CRAMPED],
])('%s', (name, target) => {
  const device = new Subject(simulatedGpu(name, target), name);

  it.each(Object.keys(CASES))('%s', (title) =>
    target === ROOMY ? device.checkCandidates(...CASES[title]) : device.check(...CASES[title]),
  );

  it('normalises long rows of a transposed view', () =>
    device.check([viewed('swapped', [17, 515], 'f16')], (x) => x.layerNorm()));

  it('reorders a reused filter once', () => device.checkCandidates(...CASES['convolves tap by tap'], { reuse: true }));

  it.each([
    [[40, 70], [70, 1], 0, 'f32'],
    [[40, 70], [2, 70, 12], 0, 'f16'],
    [[5, 70], [70, 40], 1, 'f64'],
    [[8, 70], [70, 40], 1, 'i32'],
  ])('skips zeros in %j by %j, but not against NaN or infinity', async (left, right, sparseAt, dtype) => {
    const random = randomStream(0);
    const inputs = [left, right].map((shape) => sample(shape, dtype));
    const zeroed = inputs[sparseAt].values.map((value) => (random() < 0.1 ? value : 0));
    inputs[sparseAt] = oracle.tensor(zeroed, inputs[sparseAt].shape, dtype);
    const sparsity = { reused: true, nonZeros: zeroed.filter(Boolean).length };
    const candidates = (step) => {
      if (step.kind !== 'matmul') return gpuRecipes(step, target);
      const marked = step.inputs.map((input) => (input.length === zeroed.length ? { ...input, ...sparsity } : input));
      return [...gpuRecipes({ ...step, inputs: marked }, target)].filter(({ family }) => family === 'matmul.sparse');
    };
    const sparse = new Subject({ ...simulatedGpu(name, target), candidates }, name);
    await sparse.check(inputs, (a, b) => a.matmul(b));
    if (dtype !== 'i32') inputs[1 - sparseAt].values[3] = Infinity;
    await sparse.check(inputs, (a, b) => a.matmul(b));
  });
});

describe('a copy', () => {
  const copy = (length: number, dtype = 'u8') => {
    const buffer = { dtype, length, reused: false };
    const layout = { strides: [1], offset: 0 };
    const pieces = [{ shape: [length], formula: [{ kind: 'load', input: 0, dtype, ...layout }], target: layout }];
    return { kind: 'map', inputs: [buffer], output: buffer, scalarCount: 0, pieces };
  };
  const launchOf = (step) => [...gpuRecipes(step, ROOMY)][0].program().launches[0];

  it('takes wide indices only when its buffers need them', () => {
    expect([2 ** 30, 2 ** 32].map((length) => launchOf(copy(length)).build().indexBits)).toEqual([32, 64]);
  });

  it('has no candidates on a target that cannot hold it', () => {
    expect([...gpuRecipes(copy(2 ** 32), CRAMPED), ...gpuRecipes(copy(8, 'f64'), CRAMPED)]).toEqual([]);
  });

  it('keeps its kernel when its length changes', () => {
    expect(launchOf(copy(1003)).key).toBe(launchOf(copy(2001)).key);
  });
});

import fc from 'fast-check';
import { afterAll, describe, expect, it } from 'vitest';
import { openWasm } from '../../src/devices/wasm/open.ts';
import { oracle } from '../oracle/reference.ts';
import { layouts, sample, seeds, viewed } from './inputs.ts';
import { onEveryDevice, Subject } from './suite.ts';

const attend = (scores, v) => scores.softmax().matmul(v);
const plain = (q, k, v) => attend(q.matmul(k.T), v);
const operands = (batch, queries, keys, depth, width = depth) => [
  sample([...batch, queries, depth]),
  sample([...batch, keys, depth], 'f32', 'normal', 1),
  sample([...batch, keys, width], 'f32', 'normal', 2),
];
const filled = (shape, dtype, at) =>
  oracle.tensor(
    Array.from({ length: shape[0] * shape[1] }, (_, flat) => at(Math.floor(flat / shape[1]), flat % shape[1])),
    shape,
    dtype,
  );

/** Heads that are split from one projection, masked by key, and merged again. */
function encoder(x, padding) {
  const [batch, length, width] = x.shape;
  const heads = (part) =>
    x
      .slice([0, 0, (part * width) / 3], [batch, length, ((part + 1) * width) / 3])
      .reshape([batch, length, 2, width / 6])
      .transpose([0, 2, 1, 3]);
  const mixed = attend(heads(0).matmul(heads(1).T).div(5.5).add(padding), heads(2));
  return mixed.transpose([0, 2, 1, 3]).reshape([batch, length, width / 3]);
}

const SCORES = {
  plain: (product) => product,
  scaled: (product) => product.mul(0.25),
  biased: (product, bias) => product.div(3).add(bias),
  masked: (product, bias, library) => library.where(bias.gt(-0.5), product, -Infinity),
  capped: (product, bias) => product.div(8).tanh().mul(8).add(bias.cast('f32')),
};

async function stepsOf({ runtime }, inputs, compute) {
  const tensors = inputs.map(({ values, shape, dtype }) => runtime.tensor(values, shape, dtype));
  return (await runtime.plan(compute(...tensors, runtime))).steps.length;
}

await onEveryDevice((device) => {
  // Emulated GPUs take seconds to compile these kernels. The simulated GPUs run the other tiles.
  const checkFused = async (inputs, compute, all = false) => {
    expect(await stepsOf(device, inputs, compute)).toBe(1);
    await device[all && !device.info.software ? 'checkCandidates' : 'check'](inputs, compute);
  };

  it('attends in one step, from split heads to merged ones', async () => {
    const inputs = [sample([2, 46, 192]), sample([2, 1, 1, 46])];
    await checkFused(inputs, encoder, true);
  });

  it('attends over any layout, size and formula', () =>
    device.forAll(
      8,
      {
        batch: fc.constantFrom([], [3], [2, 1, 2]),
        queries: fc.constantFrom(16, 17, 31, 64, 77),
        keys: fc.constantFrom(32, 35, 64, 67, 125),
        sizes: fc.tuple(...[0, 1].map(() => fc.constantFrom(8, 9, 16, 22, 32, 40, 64))),
        views: fc.tuple(layouts, layouts, layouts, layouts),
        formula: fc.constantFrom(...Object.keys(SCORES)),
        biasType: fc.constantFrom('f32', 'f16', 'u8'),
        data: fc.constantFrom('normal', 'normal', 'special'),
        turns: fc.boolean(),
        seed: seeds,
      },
      ({ batch, queries, keys, sizes: [depth, width], views, formula, biasType, data, turns, seed }) => {
        const shapes = [
          [...batch, queries, depth],
          [...batch, keys, depth],
          [...batch.slice(1), keys, width],
          [queries, keys],
        ];
        const inputs = shapes.map((shape, at) => viewed(views[at], shape, at < 3 ? 'f32' : biasType, data, seed + at));
        return device.check(inputs, (q, k, v, bias, library) => {
          const mixed = attend(SCORES[formula](q.matmul(k.T), bias, library), v);
          return turns ? mixed.transpose() : mixed;
        });
      },
    ));

  it('gives masked keys no weight, and NaN for a query with none left', async () => {
    // Query 3 sees nothing. Each of the others sees nothing until long after the first chunk of keys.
    const mask = filled([45, 300], 'bool', (query, key) => query !== 3 && key > 250 + query);
    await checkFused(
      [...operands([2], 45, 300, 16), mask],
      (q, k, v, seen, { where }) => attend(where(seen, q.matmul(k.T), -Infinity), v),
      true,
    );
  });

  it('follows a peak that keeps rising, and scores at the ends of the range', async () => {
    const extremes = [-3.4028234e38, 3e38, Infinity, Number.NaN];
    const bias = filled(
      [40, 290],
      'f32',
      (query, key) => (query === 0 || key === 200 ? extremes[query] : undefined) ?? (key * query) / 16,
    );
    await checkFused([...operands([], 40, 290, 8), bias], (q, k, v, added) => attend(q.matmul(k.T).add(added), v));
  });

  it('averages the largest values without overflow', () =>
    checkFused([sample([20, 8], 'f32', 'tiny'), sample([50, 8]), filled([50, 8], 'f32', () => 3e38)], plain));
});

describe('fusion', async () => {
  const device = new Subject((await openWasm({}))[0]);
  afterAll(() => device.close());

  it('recognises a softmax that is spelled out', async () => {
    const spelled = (q, k, v) => {
      const scores = q.matmul(k.T);
      const raised = scores.sub(scores.max(-1, { keepDims: true })).exp();
      return raised.div(raised.sum(-1, { keepDims: true })).matmul(v);
    };
    expect(await stepsOf(device, operands([2], 32, 32, 16), spelled)).toBe(1);
    await device.check(operands([2], 32, 32, 16), spelled);
  });

  it.each([
    ['the weights are used again', (q, k, v) => ((weights) => weights.matmul(v).add(weights))(q.matmul(k.T).softmax())],
    ['the scores are used again', (q, k, v) => ((scores) => attend(scores, v).add(scores))(q.matmul(k.T))],
    ['the softmax runs along the queries', (q, k, v) => q.matmul(k.T).softmax(-2).matmul(v)],
    ['the scores are no product', (q, k, v) => attend(q.add(k), v)],
    ['the scores are normalised first', (q, k, v) => attend(q.matmul(k.T).layerNorm(), v)],
    ['there is one query', (q, k, v) => plain(q.slice([0, 0, 0], [2, 1, 24]), k, v)],
  ])('keeps plain steps where %s', async (_, compute) => {
    expect(await stepsOf(device, operands([2], 24, 24, 24), compute)).toBeGreaterThan(1);
    await device.check(operands([2], 24, 24, 24), compute);
  });
});

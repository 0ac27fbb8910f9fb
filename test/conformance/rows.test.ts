import fc from 'fast-check';
import { it } from 'vitest';
import { oracle } from '../oracle/reference.ts';
import { dtypes, floats, layouts, lengths, padded, sample, seeds, shapes, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const data = fc.constantFrom('normal', 'offset', 'special', 'ties');

await onEveryDevice((device) => {
  it.each(['softmax', 'logSoftmax'])('takes a stable %s along any axis', (op) =>
    device.forAll(
      20,
      { shape: shapes(1), axis: fc.nat(3), dtype: floats, layout: layouts, data, seed: seeds },
      ({ shape, axis, dtype, layout, data, seed }) =>
        device.check([viewed(layout, shape, dtype, data, seed)], (x) => x[op](-1 - (axis % shape.length))),
    ),
  );

  it('gives masked and far-off scores no weight', async () => {
    for (const scores of [
      [-Infinity, 1, 2],
      [-1e30, 1e30, 0],
      [-Infinity, -Infinity],
    ]) {
      await device.checkCandidates([oracle.tensor(padded(scores))], (x) => [x.softmax(), x.logSoftmax()]);
    }
  });

  it('normalises layers, with and without weights', () =>
    device.forAll(
      20,
      { shape: shapes(1), affine: fc.boolean(), dtype: floats, layout: layouts, data, seed: seeds },
      ({ shape, affine, dtype, layout, data, seed }) => {
        const row = (offset) => sample(shape.slice(-1), dtype, 'normal', seed + offset);
        return device.check([viewed(layout, shape, dtype, data, seed), row(1), row(2)], (x, weight, bias) =>
          x.layerNorm(affine ? { weight, bias, eps: 1e-3 } : undefined),
        );
      },
    ));

  it.each([[[131, 1027]], [[9001, 10]], [[3, 20_011]], [[2, 70_001]]])(
    'runs the rows of %j under each candidate',
    async (shape) => {
      await device.checkCandidates([sample(shape)], (x) => x.softmax(), { label: 'softmax' });
      await device.checkCandidates([sample(shape, 'f32', 'offset')], (x) => [x.layerNorm(), x.var(-1)], {
        label: 'layerNorm, var',
      });
    },
  );

  // Large enough that CPUs go in stages.
  it('runs long rows that lie across memory under each candidate', () =>
    device.checkCandidates([sample([601, 523])], (x) => [x.T.softmax(), x.T.layerNorm()]));

  it('selects the top k along any axis, best first', () =>
    device.forAll(
      30,
      {
        shape: shapes(1, lengths),
        along: fc.nat(3),
        wanted: fc.nat(200),
        dtype: dtypes,
        layout: layouts,
        data,
        seed: seeds,
      },
      ({ shape, along, wanted, dtype, layout, data, seed }) => {
        const axis = along % shape.length;
        return device.check([viewed(layout, shape, dtype, data, seed)], (x) => {
          const { values, indices } = x.topK(1 + (wanted % shape[axis]), { axis });
          return [indices, values];
        });
      },
    ));

  it.each([
    [[50_021], 10, 'special'],
    [[3, 10_007], 300, 'ties'],
    [[301, 131], 5, 'normal'],
    [[2053], 2053, 'edges'],
  ])('selects from %j the top %i of %s data under each candidate', (shape, k, data) =>
    device.checkCandidates([sample(shape, 'f32', data)], (x) => x.topK(k).indices),
  );
});

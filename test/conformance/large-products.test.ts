/** Shapes that reach several tasks, split sums and tensor cores, with the data that shortcuts get wrong. */
import { it } from 'vitest';
import { oracle } from '../oracle/reference.ts';
import { randomStream, sample, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const product = (a, b) => a.matmul(b);

await onEveryDevice((device) => {
  it.each([
    [[257, 300], [300, 263], 'contiguous', 'f32'],
    [[256, 128], [128, 256], 'swapped', 'f32'],
    [[1, 1031], [1031, 517], 'contiguous', 'f32'],
    [[517, 1031], [1031, 1], 'contiguous', 'f32'],
    [[5, 384], [384, 2003], 'swapped', 'f32'],
    [[7, 20_011], [20_011, 9], 'contiguous', 'f32'],
    [[5, 65, 72], [5, 72, 136], 'contiguous', 'f32'],
    [[136, 264], [264, 144], 'contiguous', 'f16'],
    [[131, 257], [257, 133], 'swapped', 'bf16'],
    [[131, 257], [257, 133], 'contiguous', 'f64'],
  ])('multiplies %j by %j, %s %s, under each candidate', (left, right, layout, dtype) =>
    device.checkCandidates(
      [sample(left, dtype), viewed(layout, right, dtype, 'normal', 1), sample(right.slice(-1), dtype)],
      (x, weights, bias) => x.matmul(weights).add(bias),
      { reuse: true },
    ),
  );

  it('keeps its bound on a long sum of positive terms', () =>
    device.checkCandidates([sample([65, 4096], 'f32', 'positive'), sample([4096, 130], 'f32', 'positive')], product));

  it.each(['wide', 'tiny', 'special'])('keeps its bound on %s data', (data) =>
    device.checkCandidates([sample([130, 264], 'f32', data), sample([264, 136], 'f32', data)], product, {
      reuse: true,
    }),
  );

  it('keeps its bound when columns of one operand and rows of the other have opposite scales', () => {
    const random = randomStream(0);
    const scales = Array.from({ length: 264 }, () => 10 ** (12 * random() - 6));
    const [a, b] = [sample([130, 264]), sample([264, 136])];
    const left = a.values.map((value, at) => value * scales[at % 264]);
    const right = b.values.map((value, at) => value / scales[Math.floor(at / 136)]);
    return device.checkCandidates([oracle.tensor(left, a.shape), oracle.tensor(right, b.shape)], product, {
      reuse: true,
    });
  });

  it('lets infinities and NaN meet the zeros of sparse weights', () => {
    const random = randomStream(0);
    const weights = sample([264, 136]).values.map((value) => (random() < 0.03 ? value : 0));
    const inputs = [sample([33, 264], 'f32', 'special'), oracle.tensor(weights, [264, 136])];
    inputs[0].values[5] = Infinity;
    return device.checkCandidates(inputs, product, { reuse: true });
  });
});

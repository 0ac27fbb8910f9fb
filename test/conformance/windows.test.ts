import fc from 'fast-check';
import { expect, it } from 'vitest';
import { ShapeError } from '../../src/core/errors.ts';
import { dtypes, floats, layouts, sample, seeds, viewed } from './inputs.ts';
import { onEveryDevice } from './suite.ts';

const upTo = (max: number) => fc.integer({ min: 1, max });
const pairs = (each) => fc.tuple(each, each);
const data = fc.constantFrom('normal', 'positive', 'special');

await onEveryDevice((device) => {
  it('convolves with any window, stride, padding, dilation and groups', () =>
    device.forAll(
      30,
      {
        images: fc.constantFrom(1, 1, 2, 3, 0),
        channels: pairs(fc.constantFrom(1, 1, 2, 3, 8, 17)),
        groups: fc.constantFrom(1, 1, 2, 5),
        size: pairs(fc.constantFrom(1, 2, 3, 3, 5)),
        spare: pairs(fc.nat(18)),
        stride: pairs(fc.constantFrom(1, 1, 2, 3)),
        dilation: pairs(fc.constantFrom(1, 1, 2)),
        padding: fc.oneof(fc.nat(2), pairs(fc.nat(2)), fc.array(fc.nat(3), { minLength: 4, maxLength: 4 })),
        dtype: floats,
        layout: layouts,
        data,
        seed: seeds,
      },
      ({ images, channels: [inputs, outputs], size, spare, dtype, layout, data, seed, ...options }) => {
        const extent = size.map((taps, axis) => (taps - 1) * options.dilation[axis] + 1 + spare[axis]);
        const image = viewed(layout, [images, inputs * options.groups, ...extent], dtype, data, seed);
        const filter = sample([outputs * options.groups, inputs, ...size], dtype, data, seed + 1);
        return device.check([image, filter, sample(filter.shape.slice(0, 1), dtype)], (x, weights, bias) =>
          x.conv2d(weights, seed % 2 ? { ...options, bias } : options),
        );
      },
    ));

  it.each([
    [[2, 33, 23, 21], [35, 33, 3, 3], { padding: 1 }, 'normal'],
    [[1, 64, 14, 14], [64, 64, 3, 3], { padding: 1 }, 'positive'],
    [[1, 32, 17, 19], [32, 32, 3, 3], {}, 'wide'],
    [[1, 32, 17, 19], [32, 32, 3, 3], {}, 'tiny'],
    [[2, 32, 17, 19], [32, 32, 3, 3], { padding: 1 }, 'special'],
    [[2, 67, 15, 17], [40, 67, 1, 1], {}, 'normal'],
    [[2, 24, 37, 41], [24, 1, 3, 3], { padding: 1, groups: 24 }, 'special'],
    [[1, 3, 61, 67], [16, 3, 7, 7], { padding: 3, stride: 2 }, 'normal'],
    [[37, 1, 28, 28], [8, 1, 5, 5], { padding: 2 }, 'normal'],
  ])('convolves %j with %j, %j, on %s data under each candidate', (image, filter, options, data) =>
    device.checkCandidates(
      [
        sample(image, 'f32', data),
        sample(filter, 'f32', data === 'special' ? 'normal' : data, 1),
        sample([filter[0]], 'f32', 'tiny'),
      ],
      (x, weights, bias) => x.conv2d(weights, { ...options, bias }).relu(),
      { reuse: true },
    ),
  );

  it('spreads a filter that is not finite as plain loops would', () => {
    const filter = sample([32, 32, 3, 3]);
    filter.values.set([Infinity], 300);
    filter.values.set([Number.NaN], 4000);
    return device.checkCandidates([sample([1, 32, 13, 14]), filter], (x, w) => x.conv2d(w, { padding: 1 }), {
      reuse: true,
    });
  });

  it.each([
    ['maxPool2d', dtypes],
    ['avgPool2d', floats],
  ])('runs %s with any window', (op, dtype) =>
    device.forAll(
      20,
      {
        planes: pairs(upTo(3)),
        size: pairs(upTo(4)),
        spare: pairs(fc.nat(35)),
        stride: fc.option(pairs(upTo(3))),
        padded: fc.boolean(),
        dtype,
        data,
        seed: seeds,
      },
      ({ planes, size, spare, stride, padded, dtype, data, seed }) => {
        const image = sample([...planes, size[0] + spare[0], size[1] + spare[1]], dtype, data, seed);
        const padding = size.map((taps) => (padded ? taps >> 1 : 0));
        return device.check([image], (x) => x[op](size, { stride: stride ?? undefined, padding }));
      },
    ),
  );

  it('pools a convolution whose last rows and columns no window reaches', async () => {
    const inputs = [sample([2, 3, 14, 11]), sample([8, 3, 5, 5]), sample([8]), sample([14, 11])];
    const features = (x, filter, bias) => x.conv2d(filter, { padding: 2, bias }).relu();
    await device.check(inputs, (x, filter, bias) => features(x, filter, bias).maxPool2d(3));
    await device.check(inputs, (x, filter, bias) => features(x, filter, bias).avgPool2d([5, 2], { padding: [1, 0] }));
    await device.check(inputs, (x, filter, bias, plane) => features(x, filter, bias).add(plane).maxPool2d(3));
    await device.check(inputs, (x, filter, bias) => {
      const whole = features(x, filter, bias);
      return [whole.maxPool2d(3), whole];
    });
  });

  it('pools a large batch under each candidate', () =>
    device.checkCandidates([sample([9, 16, 29, 45], 'f32', 'special')], (x) => [
      x.maxPool2d(2),
      x.avgPool2d(3, { stride: 1, padding: 1 }),
    ]));

  it('refuses a window that is larger than its image', () => {
    const { ones } = device.runtime;
    expect(() => ones([1, 1, 3, 3]).conv2d(ones([1, 1, 2, 2]), { dilation: [5, 4] })).toThrow(ShapeError);
  });
});

import { expect, it } from 'vitest';
import { unary } from '../../src/graph/build/elementwise.ts';
import { conv2d, maxPool2d } from '../../src/graph/build/windows.ts';
import { placeholder, planOf } from '../../src/graph/placeholder.ts';

it.each([
  [2, 3, [12, 9]],
  [2, 5, [12, 10]],
  [0, 3, [10, 7]],
])('crops a convolution with padding %i for a pool of %i, by its trailing padding at most', (padding, size, plane) => {
  const [image, filter] = [placeholder([1, 3, 14, 11], 'f32'), placeholder([8, 3, 5, 5], 'f32')];
  const { steps } = planOf(maxPool2d(unary('relu', conv2d(image, filter, undefined, 1, { padding })), size, {}));
  expect(steps[0].step.outputShape.slice(2)).toEqual(plane);
  expect(steps[1].step.imageShape.slice(2)).toEqual(plane);
});

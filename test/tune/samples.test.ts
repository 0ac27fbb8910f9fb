import { expect, it } from 'vitest';
import { typicalTime } from '../../src/tune/samples.ts';

it('takes a quantile of timings, but the mean of those from a coarse clock', () => {
  expect(typicalTime([9, 2, 3, 2.5], 0.5)).toBe(2.5);
  expect(typicalTime([0, 0, 0.1, 0], 0.5)).toBe(0.025);
  expect(typicalTime([0, 0], 0.5)).toBeUndefined();
  expect(typicalTime([], 0.5)).toBeUndefined();
});

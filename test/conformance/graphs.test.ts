import { it } from 'vitest';
import { sample, seeds } from './inputs.ts';
import { caseOf, programs } from './programs.ts';
import { onEveryDevice } from './suite.ts';

await onEveryDevice((device) => {
  it('matches the oracle on random graphs', () =>
    device.forAll(80, programs, (program) => device.check(...caseOf(program))));

  it('matches the oracle on random graphs under other schedules', () =>
    device.forAll(15, { ...programs, seed: seeds.map((seed) => seed + 1) }, (program) =>
      device.checkCandidates(...caseOf(program)),
    ));

  it('fuses a long chain with many inputs', () => {
    const inputs = Array.from({ length: 40 }, (_, seed) => sample([3, 37], 'f32', 'normal', seed));
    return device.check(inputs, (...all) => all.slice(0, -1).reduce((sum, x) => sum.mul(0.5).add(x).tanh()));
  });

  it.each([
    [[2, 3, 37, 16], 'f32'],
    [[1, 2, 130, 64], 'f32'],
    [[1, 2, 67, 32], 'f16'],
  ])('computes attention over %j in %s under each candidate', (shape, dtype) =>
    device.checkCandidates(
      [0, 1, 2].map((seed) => sample(shape, dtype, 'normal', seed)),
      (query, key, value) => query.matmul(key.T).mul(0.125).softmax().matmul(value),
    ),
  );
});

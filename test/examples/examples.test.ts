import { existsSync } from 'node:fs';
import { expect, it } from 'vitest';
import { node } from '../cli/command.ts';

const MNIST = '../shared/data/mnist';

async function outputOf(example: string, ...args: string[]) {
  const { code, stdout, stderr } = await node('--import', 'tsx', `examples/${example}.ts`, ...args);
  expect([code, stderr]).toEqual([0, '']);
  return stdout;
}

const errorIn = (output: string) => Number(/error: (\S+)/.exec(output)?.[1]);

it.skipIf(!existsSync(MNIST))(`mnist gets 1,968 digits right (needs ${MNIST})`, async () => {
  const output = await outputOf('mnist', MNIST);
  expect(output).toContain('1968 of 2000 right');
  expect(errorIn(output)).toBeLessThan(1e-5);
});

it('search finds the embedding behind every query', async () => {
  expect(await outputOf('search')).toContain('32 of 32 queries found');
});

it('conjugate-gradient solves to more digits than f32 has', async () => {
  expect(errorIn(await outputOf('conjugate-gradient', '301'))).toBeLessThan(1e-10);
});

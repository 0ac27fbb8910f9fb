import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { expect, it } from 'vitest';
import { ProgramCache } from '../../src/devices/programs.ts';

const launch = (key: string) => ({ key, build: () => ({ name: key }), buffers: [], arguments: [], groups: [1] });
const program = (keys: string, forms = []) => ({ launches: [...keys].map(launch), forms, scratch: [] });

it('compiles each key once, forms included, and forgets the least recently used', () => {
  const compiled = [];
  const cache = new ProgramCache({ compile: ({ name }) => compiled.push(name) }, 3);
  const routine = cache.compile(program('aba', [{ input: 0, key: 'packed', bytes: 4, maker: program('c') }]));
  expect(routine.launches.map(({ kernel }) => kernel.code)).toEqual([1, 2, 1]);
  expect(routine.forms[0].maker.launches[0].kernel.code).toBe(3);
  cache.compile(program('dab'));
  expect(compiled.join('')).toBe('abcdb');
});

it('shares a compilation in flight, and tries again after one fails', async () => {
  let attempts = 0;
  const cache = new ProgramCache({
    compile: async () => (++attempts === 1 ? Promise.reject(new Error('busy')) : attempts),
  });
  const failed = await Promise.allSettled([cache.compile(program('aa')), cache.compile(program('a'))]);
  expect(failed.map(({ status }) => status)).toEqual(['rejected', 'rejected']);
  await cache.compile(program('a'));
  expect(cache.compile(program('a')).launches[0].kernel.code).toBe(2);
});

it('frees code once no routine holds it, even after its cache is gone', async () => {
  setFlagsFromString('--expose-gc');
  const collect = runInNewContext('gc');
  const freed = [];
  const compiler = { compile: ({ name }) => name, free: (name) => freed.push(name) };
  const compileBoth = (cache) => [cache.compile(program('a')), cache.compile(program('b'))][0];
  const held = compileBoth(new ProgramCache(compiler));
  await expect.poll(() => collect() ?? freed).toEqual(['b']);
  expect(held.launches[0].kernel.code).toBe('a');
});

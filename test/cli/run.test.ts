import { spawnSync } from 'node:child_process';
import { mkdtempSync, openSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, describe, expect, it } from 'vitest';
import { openWorkload } from '../../src/cli/workload.ts';
import { createRuntime } from '../../src/node.ts';
import { ModelWriter } from '../onnx/writer.ts';
import { ridgepoint } from './command.ts';

const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-'));
const at = (name: string) => join(folder, name);
afterAll(() => rmSync(folder, { recursive: true }));

const api = createRuntime();
const [a, b] = [api.tensor([1, 2, 3, 4], [2, 2]), api.tensor([0, 1, 1, 0], [2, 2])];
await api.save(at('a.npy'), a);
await api.save(at('both.npz'), { b, a });
const writer = new ModelWriter();
writer.output(
  'difference',
  writer.op(
    'Sub',
    ['a', 'b'].map((name) => writer.input(name, 'f32', ['rows', 2])),
  ),
);
writeFileSync(at('model.onnx'), writer.bytes());

describe('ridgepoint run', () => {
  it('multiplies files, saves the result and explains it', async () => {
    const { code, stdout, stderr } = await ridgepoint(
      'run',
      'matmul',
      at('a.npy'),
      `${at('both.npz')}:b`,
      '-o',
      at('out.npy'),
      '--device',
      'wasm',
      '--explain',
    );
    expect([code, stderr]).toEqual([0, '']);
    expect(stdout).toMatch(/^matmul +wasm /m);
    expect(await (await api.load(at('out.npy'))).toArray()).toEqual([
      [2, 1],
      [4, 3],
    ]);
  });

  it('runs a model on an archive of inputs', async () => {
    const { stdout } = await ridgepoint('run', at('model.onnx'), at('both.npz'), '--json');
    expect(JSON.parse(stdout).results).toEqual([
      {
        name: 'difference',
        dtype: 'f32',
        shape: [2, 2],
        values: [
          [1, 1],
          [2, 4],
        ],
      },
    ]);
  });

  it('keeps NaN and infinity apart in JSON', async () => {
    await api.save(at('odd.npy'), api.tensor([Number.NaN, Infinity, 1]));
    const { stdout } = await ridgepoint('run', 'neg', at('odd.npy'), '--json');
    expect(JSON.parse(stdout).results[0].values).toEqual(['NaN', '-Infinity', -1]);
  });

  it.runIf(process.platform === 'linux')('fails with one line when the disk behind its output is full', () => {
    const stdio = ['ignore', openSync('/dev/full', 'w'), 'pipe'];
    const { status, stderr } = spawnSync(process.execPath, ['dist/cli.js', 'run', 'relu', '2'], { stdio });
    expect([status, String(stderr)]).toEqual([1, expect.stringMatching(/^ridgepoint: .*no space left.*\n$/)]);
  });

  it('searches at growing sizes when given nothing', async () => {
    const results = JSON.parse((await ridgepoint('run', '--json')).stdout);
    expect(results.map(({ embeddings }) => embeddings)).toEqual([100, 1000, 10_000, 100_000]);
    for (const { worstError } of results) expect(worstError).toBeLessThan(1e-5);
  });

  it.each([
    [['relu', at('absent.npy')], /absent\.npy: no such file/],
    [['topK', '2x3', '--k', '1', '-o', at('two.npy')], /values, indices: use \.npz/],
    [['--axis', '1'], /name the work/],
    [['relu', '2', '--axis', 'x'], /must be a whole number/],
  ])('fails with one line (%#)', async (args, cause) => {
    const { code, stdout, stderr } = await ridgepoint('run', ...args);
    expect([code, stdout]).toEqual([1, '']);
    expect(stderr).toMatch(/^ridgepoint: .*\n$/);
    expect(stderr).toMatch(cause);
  });
});

describe('naming work', () => {
  const build = async (words, options = {}) =>
    Object.values(await (await openWorkload(api, words, options)).build())[0];

  it('makes up operands from shapes, and inputs from a model', async () => {
    const image = await build(['conv2d', '1x3x8x8', '4x3x3x3'], { stride: 2, dtype: 'f16' });
    expect([image.dtype, image.shape]).toEqual(['f16', [1, 4, 3, 3]]);
    expect((await build([at('model.onnx')], { dim: new Map([['rows', 5]]) })).shape).toEqual([5, 2]);
  });

  it('gives unnamed inputs to the ports that are left', async () => {
    const difference = await build([at('model.onnx'), at('a.npy'), `a=${at('both.npz')}:b`]);
    expect(await difference.toArray()).toEqual([
      [-1, -1],
      [-2, -4],
    ]);
  });

  it.each([
    [/neither an \.onnx file nor one of matmul/, ['multiply'], {}],
    [/takes the operands A B, but got 1/, ['matmul', '2x2'], {}],
    [/relu takes no --axis/, ['relu', '2'], { axis: 0 }],
    [/holds b, a: choose one/, ['relu', at('both.npz')], {}],
    [/no axis batch; its dynamic axes are rows/, [at('model.onnx')], { dim: new Map([['batch', 2]]) }],
  ])('says %s', async (cause, words, options) => {
    await expect(build(words, options)).rejects.toThrow(cause);
  });
});

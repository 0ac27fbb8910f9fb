/** Runs the manual's samples against the built package. A block marked `ts fragment` or `sh fragment` needs more than is here. */
import { execFile } from 'node:child_process';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join, resolve } from 'node:path';
import { promisify } from 'node:util';
import { transformSync } from 'esbuild';
import { describe, expect, it } from 'vitest';

const PAGES = [
  'README.md',
  ...readdirSync('docs')
    .filter((name) => name.endsWith('.md'))
    .map((name) => join('docs', name)),
];

const ENCODER = resolve('../shared/data/encoder');
const lacksData = (sample: string) => sample.includes('encoder.onnx') && !existsSync(ENCODER);

function run(files: Record<string, string>, ...args: string[]) {
  const cwd = mkdtempSync(join(tmpdir(), 'ridgepoint-docs-'));
  mkdirSync(join(cwd, 'node_modules'));
  symlinkSync(resolve('.'), join(cwd, 'node_modules', 'ridgepoint'));
  if (existsSync(ENCODER)) {
    symlinkSync(join(ENCODER, 'model.onnx'), join(cwd, 'encoder.onnx'));
    symlinkSync(join(ENCODER, 'inputs.npz'), join(cwd, 'inputs.npz'));
  }
  for (const [name, text] of Object.entries(files)) writeFileSync(join(cwd, name), text);
  return promisify(execFile)(process.execPath, args, {
    cwd,
    env: { ...process.env, RIDGEPOINT_DEVICES: '', FORCE_COLOR: '0' },
  });
}

describe.each(PAGES)('%s', (page) => {
  const text = readFileSync(page, 'utf8');
  const blocksOf = (language: string) =>
    [...text.matchAll(new RegExp(`^\`\`\`${language}\\n(.*?)^\`\`\``, 'gms'))].map((match) => match[1]);

  it('links only to files that exist', () => {
    const targets = [...text.matchAll(/\]\((?!https?:)([^)#]+)/g)].map((match) => join(dirname(page), match[1]));
    expect(targets.filter((target) => !existsSync(target))).toEqual([]);
  });

  it.for(blocksOf('ts').map((sample, index) => [index + 1, sample]))(
    'runs sample %i, which prints what its arrows say',
    async ([, sample], { skip }) => {
      skip(lacksData(sample), 'the test data is absent');
      const { stdout, stderr } = await run(
        { 'sample.mjs': transformSync(sample, { loader: 'ts', target: 'node20' }).code },
        'sample.mjs',
      );
      expect(stderr).toBe('');
      const promised = [...sample.matchAll(/^\s*(?:if .*)?console\.log\(.*\);\s+\/\/ → (.*)$/gm)].map(
        (match) => match[1],
      );
      expect(stdout.split('\n')).toEqual(expect.arrayContaining(promised));
    },
  );

  const commands = blocksOf('sh')
    .flatMap((block) => block.split('\n'))
    .filter((line) => line.startsWith('ridgepoint '));
  it.for(commands)('runs %s', async (command, { skip }) => {
    skip(lacksData(command), 'the test data is absent');
    const { stdout } = await run(
      {},
      resolve('dist/cli.js'),
      ...command
        .replace(/\s+#.*/, '')
        .split(/\s+/)
        .slice(1),
    );
    expect(stdout).not.toBe('');
  });
});

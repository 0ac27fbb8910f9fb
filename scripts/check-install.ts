/** Installs the package outside the checkout, from a tarball and from git, and uses it as a user would. */
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';

const PROGRAM = `
import { tensor } from 'ridgepoint';
const x = tensor([[1, 2], [3, 4]]);
const y = x.matmul(x).add(1).relu();
const values: Float32Array<ArrayBuffer> = await y.data();
console.log(values.join(), (await y.explain()).steps[0].device);
`;

const root = mkdtempSync(join(tmpdir(), 'ridgepoint-install-'));
const env = { ...process.env, RIDGEPOINT_CACHE_DIR: join(root, 'cache'), RIDGEPOINT_DEVICES: '' };
const run = (cwd: string, command: string, ...args: string[]): string =>
  execFileSync(command, args, {
    cwd,
    env,
    encoding: 'utf8',
    stdio: ['ignore', 'pipe', 'inherit'],
    timeout: 600_000,
  }).trim();
const tool = (name: string): string => resolve('node_modules', '.bin', name);

function check(name: string, device: string, ...installing: string[]): void {
  const project = join(root, name);
  mkdirSync(project);
  writeFileSync(join(project, 'package.json'), '{ "private": true, "type": "module" }');
  writeFileSync(join(project, 'main.ts'), PROGRAM);
  run(project, 'npm', 'install', '--no-audit', '--no-fund', ...installing);
  run(
    project,
    tool('tsc'),
    '--strict',
    '--exactOptionalPropertyTypes',
    '--module',
    'nodenext',
    '--target',
    'es2022',
    'main.ts',
  );
  assert.equal(run(project, process.execPath, 'main.js'), `8,11,16,23 ${device}`);
  assert.match(run(project, 'npx', '--no', 'ridgepoint', 'run', 'matmul', '8x4', '4x2'), /f32 \[8, 2\]/);
  console.log(`installed and ran: ${name}`);
}

try {
  const tarball = join(
    root,
    run('.', 'npm', 'pack', '--silent', '--pack-destination', root).split('\n').at(-1) as string,
  );
  run('.', tool('publint'), '--strict', tarball);
  run('.', tool('attw'), '--profile', 'esm-only', tarball);
  const native = process.arch === 'x64' ? 'cpu' : 'wasm';
  check('tarball', native, tarball);
  check('tarball-without-optional-packages', 'wasm', '--omit=optional', tarball);
  check('git', native, `git+${pathToFileURL(resolve('.'))}`);
} finally {
  rmSync(root, { recursive: true, force: true });
}

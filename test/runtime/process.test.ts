/** The built package in whole processes. */
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { describe, expect, it } from 'vitest';

const PRELUDE = `
import * as api from '${pathToFileURL(resolve('dist/node.js'))}';
const product = ({ ones } = api, size = 400) => ones([size, size]).matmul(ones([size, size])).min().item();
`;

function launch(args: string[], env = {}) {
  const child = spawn(process.execPath, args, { env: { ...process.env, FORCE_COLOR: '0', ...env }, timeout: 90_000 });
  const streams = { stdout: '', stderr: '' };
  for (const name of Object.keys(streams)) {
    child[name].on('data', (text) => {
      streams[name] += text;
    });
  }
  const ended = once(child, 'close').then(([code, signal]) => ({ ...streams, end: signal ?? code }));
  return { child, ended };
}

function script(body: string, env = {}) {
  const path = join(mkdtempSync(join(tmpdir(), 'ridgepoint-process-')), 'script.mjs');
  writeFileSync(path, PRELUDE + body);
  return launch([path], env);
}

const printing = (stdout: string) => ({ stdout, stderr: '', end: 0 });

describe.each(['', 'wasm'])('a script with RIDGEPOINT_DEVICES=%j', (devices) => {
  const env = { RIDGEPOINT_DEVICES: devices };

  it('uses no CPU asleep, exits by itself and prints nothing unasked', async () => {
    // Compilers finish in the background first, so one quiet spell is enough.
    const body = `
      console.log(await product());
      for (let busyMs = Infinity, spells = 0; busyMs > 10; spells++) {
        if (spells === 50) throw new Error('never idle');
        const before = process.cpuUsage();
        await new Promise((resolve) => setTimeout(resolve, 200));
        const { user, system } = process.cpuUsage(before);
        busyMs = (user + system) / 1000;
      }`;
    expect(await script(body, env).ended).toEqual(printing('400\n'));
  });

  it('runs in worker threads, and outlives one that is terminated in mid-product', async () => {
    const body = `
      import { once } from 'node:events';
      import { isMainThread, parentPort, Worker } from 'node:worker_threads';
      if (isMainThread) {
        const workers = [0, 1].map(() => new Worker(new URL(import.meta.url)));
        const answers = await Promise.all(workers.map((worker) => once(worker, 'message')));
        await Promise.all(workers.map((worker) => worker.terminate()));
        console.log(answers.join(), await product());
      } else {
        parentPort.postMessage(await product());
        for (;;) await product(api, 900);
      }`;
    expect(await script(body, env).ended).toEqual(printing('400,400 400\n'));
  });

  it('stops at Ctrl-C', async () => {
    const { child, ended } = script('for (;;) console.log(await product(api, 900));', env);
    await once(child.stdout, 'data');
    child.kill('SIGINT');
    expect(await ended).toMatchObject({ stderr: '', end: 'SIGINT' });
  });
});

it('runs in a cluster, with several runtimes to a process', async () => {
  const body = `
    import cluster from 'node:cluster';
    if (cluster.isPrimary) for (const _ of [0, 1]) cluster.fork();
    else {
      console.log((await Promise.all([product(), product(api.createRuntime()), product(api.createRuntime({ threads: 1 }))])).join());
      process.disconnect();
    }`;
  expect(await script(body).ended).toEqual(printing('400,400,400\n'.repeat(2)));
});

it('needs no home folder', async () => {
  const env = { HOME: '/dev/null', XDG_CACHE_HOME: '', RIDGEPOINT_CACHE_DIR: '' };
  const body =
    'await product(); await api.tune(undefined, { budgetMs: 20 }); await api.close(); console.log(await product());';
  expect(await script(body, env).ended).toEqual(printing('400\n'));
});

it.runIf(process.platform !== 'win32')(
  'computes on a disk that takes no more, and leaves a saved file whole',
  async () => {
    const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-full-'));
    writeFileSync(join(folder, 'x.npy'), 'old');
    const body = `
    await api.tune(api.ones([64]).neg(), { budgetMs: 5 });
    await api.close();
    console.log(await product(), await api.save(${JSON.stringify(join(folder, 'x.npy'))}, api.ones([2])).catch((error) => error.code));`;
    const limited = [
      '-c',
      'ulimit -f 0 && exec "$@"',
      'sh',
      process.execPath,
      '--input-type=module',
      '-e',
      PRELUDE + body,
    ];
    const { stdout } = await promisify(execFile)('sh', limited, {
      env: { ...process.env, RIDGEPOINT_CACHE_DIR: folder },
    });
    expect([stdout, readdirSync(folder), readFileSync(join(folder, 'x.npy'), 'utf8')]).toEqual([
      '400 FILE\n',
      ['x.npy'],
      'old',
    ]);
  },
);

it('answers a service under load rightly', async () => {
  const { ended } = launch(['--import', 'tsx', 'bench/soak.ts', '--seconds', '5']);
  expect(await ended).toMatchObject({ stdout: expect.stringMatching(/\n[1-9]\d* answers, all right/), end: 0 });
});

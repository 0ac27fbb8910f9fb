/** A NATS server on loopback, with workers on it. */
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { nodePlatform } from '../../src/node-platform.ts';
import { defaultLimits } from '../../src/worker/limits.ts';
import { serve } from '../../src/worker/service.ts';
import { Worker } from '../../src/worker/worker.ts';

/** Debian puts it in sbin, which is not on every user's path. */
const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin` };

export const hasNatsServer = (() => {
  try {
    return execFileSync('nats-server', ['--version'], { env }).length > 0;
  } catch {
    return false;
  }
})();

/** Starts a process, and waits for it to print a line that matches. */
export async function startProcess(command: string, args: string[], stream: 'stdout' | 'stderr', ready: RegExp) {
  const child = spawn(command, args, { env, stdio: ['ignore', 'pipe', 'pipe'] });
  const exited = once(child, 'exit');
  let log = '';
  for (const output of [child.stdout, child.stderr]) output.on('data', (text) => (log += text));
  const match = await new Promise<RegExpMatchArray>((resolve, reject) => {
    createInterface(child[stream]).on('line', (line) => ready.test(line) && resolve(line.match(ready)));
    exited.then(() => reject(new Error(`${command} ended: ${log}`)), reject);
  });
  const kill = (signal: NodeJS.Signals = 'SIGKILL') => {
    child.kill(signal);
    return exited;
  };
  return { child, match, kill };
}

/** On a free port, unless one is given. */
export async function startServer(args: string[] = [], port = -1) {
  const listening = /client connections on 127\.0\.0\.1:(\d+)/;
  const options = ['--addr', '127.0.0.1', '--port', String(port), ...args];
  const { match, kill } = await startProcess('nats-server', options, 'stderr', listening);
  return { port: Number(match[1]), url: `nats://127.0.0.1:${match[1]}`, kill };
}

/** In this process. */
export async function startWorker(remote, name: string, limits = {}, options = {}, platform = nodePlatform) {
  const settings = { devices: ['cpu'], tuning: 'off', threads: 1, cacheDir: process.env.RIDGEPOINT_CACHE_DIR };
  const worker = new Worker(platform, { ...settings, ...options }, { ...defaultLimits(), ...limits });
  return { worker, ...(await serve(worker, name, remote)) };
}

/** A NATS server on loopback, and workers of the built package, each in a process of its own. */
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';

/** Debian puts it in sbin, which is not on every user's path. */
const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin` };
const CLI = fileURLToPath(new URL('../../dist/cli.js', import.meta.url));

const running = new Set<() => Promise<unknown>>();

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
  const exited = once(child, 'close').finally(() => running.delete(kill));
  const kill = (signal: NodeJS.Signals = 'SIGKILL') => {
    child.kill(signal);
    return exited;
  };
  running.add(kill);
  let log = '';
  for (const output of [child.stdout, child.stderr]) output.on('data', (text) => (log += text));
  const match = await new Promise<RegExpMatchArray>((resolve, reject) => {
    createInterface(child[stream]).on('line', (line) => ready.test(line) && resolve(line.match(ready)));
    exited.then(() => reject(new Error(`${command} ended: ${log}`)), reject);
  });
  return { child, match, kill };
}

export function killAll() {
  return Promise.all([...running].map((kill) => kill()));
}

/** On a free port, unless one is given. */
export async function startServer(args: string[] = [], port = -1) {
  const listening = /client connections on 127\.0\.0\.1:(\d+)/;
  const options = ['--addr', '127.0.0.1', '--port', String(port), ...args];
  const { match, ...server } = await startProcess('nats-server', options, 'stderr', listening);
  return { port: Number(match[1]), url: `nats://127.0.0.1:${match[1]}`, ...server };
}

/** `launcher` is a command that runs Node, such as `taskset`. */
export function startWorkerProcess(url: string, name: string, args: string[], launcher: string[] = []) {
  const [command, ...rest] = [...launcher, process.execPath, CLI, 'worker', '--server', url, '--name', name, ...args];
  return startProcess(command, rest, 'stdout', /^Serving .*/);
}

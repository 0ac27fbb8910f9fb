/** How many threads a Node process can keep busy. Unlike the rest of this folder, it is not for browsers. */
import { readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { posix } from 'node:path';

type ReadText = (path: string) => string | undefined;

/** The cores that this process may use, and no more than `requested`. */
export function threadCount(requested: number = Number.POSITIVE_INFINITY): number {
  const quota = process.platform === 'linux' ? cgroupCores(readText) : Number.POSITIVE_INFINITY;
  return Math.max(1, Math.floor(Math.min(requested, availableParallelism(), quota)));
}

/** The tightest CPU quota on this process's cgroup and its ancestors, which `availableParallelism` may overlook. */
export function cgroupCores(read: ReadText): number {
  const membership = read('/proc/self/cgroup') ?? '';
  const versionOne = /^\d+:(?:[^:]*,)?cpu(?:,[^:]*)?:(\/.*)$/m.exec(membership);
  let cores = Number.POSITIVE_INFINITY;
  for (let group = (versionOne ?? /^0::(\/.*)$/m.exec(membership))?.[1] ?? '/'; ; group = posix.dirname(group)) {
    const [quota, period] = versionOne
      ? ['quota', 'period'].map((name) => read(posix.join('/sys/fs/cgroup/cpu', group, `cpu.cfs_${name}_us`)))
      : (read(posix.join('/sys/fs/cgroup', group, 'cpu.max'))?.split(' ') ?? []);
    const share = Number(quota) / Number(period);
    if (share > 0) cores = Math.min(cores, share);
    if (group === '/') return cores;
  }
}

function readText(path: string): string | undefined {
  try {
    return readFileSync(path, 'utf8');
  } catch {
    return undefined;
  }
}

/** Processor use, pressure stalls and memory, within this process's cgroup. */
import { posix } from 'node:path';
import { cgroupCores } from '../../devices/host/thread-count.ts';
import { Share } from '../counter.ts';
import { Absent, clampShare, derive, isPresent, type Reading, valueIn } from '../reading.ts';
import type { CpuReading, MemoryReading } from '../sensors.ts';
import { numberIn, type Tree } from './tree.ts';

const MEMORY_FILES = {
  one: {
    mount: '/sys/fs/cgroup/memory',
    limit: 'limit_in_bytes',
    used: 'usage_in_bytes',
    cache: 'total_inactive_file',
  },
  two: { mount: '/sys/fs/cgroup', limit: 'max', used: 'current', cache: 'inactive_file' },
};
/** The columns of /proc/stat. Those after `steal` count guests, which `user` and `nice` already include. */
const [IDLE, IO_WAIT, STEAL] = [3, 4, 7];

interface Allowance {
  readonly totalBytes: number;
  readonly availableBytes: number;
}

/** The limits on this process's cgroup and its ancestors that are below the machine's memory. */
function cgroupAllowances(tree: Tree, machineBytes: number): Allowance[] {
  const membership = valueIn(tree.textNow('/proc/self/cgroup')) ?? '';
  const versionOne = /^\d+:(?:[^:]*,)?memory(?:,[^:]*)?:(\/.*)$/m.exec(membership);
  const { mount, limit, used, cache } = MEMORY_FILES[versionOne ? 'one' : 'two'];
  const allowances: Allowance[] = [];
  for (let group = (versionOne ?? /^0::(\/.*)$/m.exec(membership))?.[1] ?? '/'; ; group = posix.dirname(group)) {
    const read = (name: string, pattern?: RegExp): number | undefined =>
      valueIn(numberIn(tree.textNow(posix.join(mount, group, `memory.${name}`)), pattern));
    const totalBytes = read(limit) ?? Infinity;
    const usedBytes = totalBytes < machineBytes ? read(used) : undefined;
    if (usedBytes !== undefined) {
      const droppableBytes = read('stat', new RegExp(`^${cache} (\\d+)`, 'm')) ?? 0;
      allowances.push({ totalBytes, availableBytes: Math.max(0, totalBytes - usedBytes + droppableBytes) });
    }
    if (group === '/') return allowances;
  }
}

export class Load {
  readonly #tree: Tree;
  readonly #shares = { busy: new Share(), ioWait: new Share(), cpu: new Share(), memory: new Share() };

  constructor(tree: Tree) {
    this.#tree = tree;
  }

  cpu(): Pick<CpuReading, 'utilization' | 'ioWait' | 'stall' | 'cores' | 'limitCores'> {
    const stat = this.#tree.textNow('/proc/stat');
    const ticks = derive(stat, (text) => {
      const columns = /^cpu +(\d+(?: \d+){4,})/.exec(text)?.[1].split(' ');
      return columns?.slice(0, STEAL + 1).map(Number) ?? new Absent('/proc/stat has no processor times');
    });
    const all = derive(ticks, (columns) => columns.reduce((a, b) => a + b));
    const busy = derive(ticks, (columns) => (all as number) - columns[IDLE] - columns[IO_WAIT]);
    const waiting = derive(ticks, (columns) => columns[IO_WAIT]);
    const quota = cgroupCores((path) => valueIn(this.#tree.textNow(path)));
    return {
      utilization: this.#shares.busy.of(busy, all),
      ioWait: this.#shares.ioWait.of(waiting, all),
      stall: this.#stall('cpu'),
      cores: derive(stat, (text) => text.match(/^cpu\d/gm)?.length ?? new Absent('/proc/stat lists no processor')),
      limitCores: quota < Infinity ? quota : new Absent('no cgroup sets a quota'),
    };
  }

  memory(): MemoryReading {
    const info = this.#tree.textNow('/proc/meminfo');
    const [totalBytes, freeBytes] = [/^MemTotal: +(\d+)/m, /^MemAvailable: +(\d+)/m].map((pattern) =>
      derive(numberIn(info, pattern), (kibibytes) => 1024 * kibibytes),
    );
    const limits = cgroupAllowances(this.#tree, valueIn(totalBytes) ?? 2 ** 60);
    const machine = derive(totalBytes, (total) =>
      derive(freeBytes, (availableBytes) => ({ totalBytes: total, availableBytes })),
    );
    const [tightest = machine] = [...limits, ...(isPresent(machine) ? [machine] : [])].sort(
      (a, b) => a.availableBytes - b.availableBytes,
    );
    return {
      totalBytes,
      limitBytes:
        limits.length > 0 ? Math.min(...limits.map((limit) => limit.totalBytes)) : new Absent('no cgroup sets a limit'),
      availableBytes: derive(tightest, ({ availableBytes }) => availableBytes),
      utilization: derive(tightest, (room) => clampShare(1 - room.availableBytes / room.totalBytes)),
      stall: this.#stall('memory'),
    };
  }

  /** From the running total of microseconds, since the kernel's own averages lag by ten seconds. */
  #stall(resource: 'cpu' | 'memory'): Reading {
    const stalled = numberIn(this.#tree.textNow(`/proc/pressure/${resource}`), /^some .*total=(\d+)/m);
    return this.#shares[resource].of(stalled, 1000 * performance.now());
  }
}

import { expect, it } from 'vitest';
import { cgroupCores, threadCount } from '../../../src/devices/host/thread-count.ts';

const coresOf = (files) => cgroupCores((path) => files[path]);

it('takes the tightest quota of a cgroup and its ancestors', () => {
  const files = {
    '/proc/self/cgroup': '0::/pod/job\n',
    '/sys/fs/cgroup/pod/job/cpu.max': 'max 100000\n',
    '/sys/fs/cgroup/pod/cpu.max': '250000 100000\n',
    '/sys/fs/cgroup/cpu.max': '800000 100000\n',
  };
  expect(coresOf(files)).toBe(2.5);
});

it('reads a version 1 quota, where a container sees its own group as the root', () => {
  const files = {
    '/proc/self/cgroup': '5:cpuset:/other\n4:cpu,cpuacct:/docker/1\n0::/\n',
    '/sys/fs/cgroup/cpu/cpu.cfs_quota_us': '300000\n',
    '/sys/fs/cgroup/cpu/cpu.cfs_period_us': '100000\n',
  };
  expect(coresOf(files)).toBe(3);
  expect(coresOf({ ...files, '/sys/fs/cgroup/cpu/cpu.cfs_quota_us': '-1\n' })).toBe(Number.POSITIVE_INFINITY);
});

it('sets no limit without cgroups, and never passes the threads asked for', () => {
  expect(coresOf({})).toBe(Number.POSITIVE_INFINITY);
  expect(threadCount(1)).toBe(1);
});

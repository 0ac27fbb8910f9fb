import { chmodSync, mkdirSync, rmSync } from 'node:fs';
import { totalmem } from 'node:os';
import { join } from 'node:path';
import { afterEach, beforeEach, describe, expect, it, vi } from 'vitest';
import { amdReader } from '../../src/sensors/linux/amd.ts';
import { openLinuxHost } from '../../src/sensors/linux/host.ts';
import { Tree } from '../../src/sensors/linux/tree.ts';
import { openPortableHost } from '../../src/sensors/portable-host.ts';
import { settle } from '../../src/sensors/reading.ts';
import { AMD_DESKTOP, ARM_BOARD, CORE, INTEL_LAPTOP, PACKAGE, plant, under, VIRTUAL_MACHINE } from './trees.ts';

const GIB = 2 ** 30;

beforeEach(() => void vi.useFakeTimers({ toFake: ['performance'] }));
afterEach(() => void vi.useRealTimers());

/** `read` lets time pass and changes files first. */
async function machineOf(files) {
  const { root, write } = plant(files);
  const readHost = await openLinuxHost(new Tree(root));
  const read = async (changes = {}, ms = 1000) => {
    write(changes);
    vi.advanceTimersByTime(ms);
    return settle(await readHost());
  };
  return { root, read, first: await read() };
}

describe('load and memory', () => {
  it('gives shares of the time between two readings', async () => {
    const { first, read } = await machineOf(VIRTUAL_MACHINE);
    expect(first.unavailable['cpu.utilization']).toBe('a rate needs two readings');
    const { cpu, memory } = await read({
      // 120 ticks of work, of which 50 count again as a guest's, 60 idle and 20 waiting.
      'proc/stat': 'cpu  188173 11403 19139 64308 561 0 286 1224 50 0\ncpu0 1\ncpu1 1',
      'proc/pressure/cpu': 'some avg10=0.00 avg60=0.00 avg300=0.00 total=773601104',
    });
    expect(cpu).toMatchObject({ cores: 2, utilization: 0.6, ioWait: 0.1, stall: 0.25, limitCores: null });
    expect(memory).toMatchObject({ totalBytes: 24680144 * 1024, availableBytes: 22565640 * 1024, limitBytes: null });
  });

  it('gives no share where the counters stand still', async () => {
    const { read } = await machineOf({ 'proc/stat': 'cpu  0 0 0 0 0 0 0 0 0 0\ncpu0 0' });
    expect((await read()).unavailable['cpu.utilization']).toMatch(/did not advance/);
  });

  it.each([
    {
      'proc/self/cgroup': '0::/pod/app',
      ...under('sys/fs/cgroup/pod/app', { 'memory.max': 'max', 'memory.current': GIB, 'cpu.max': '150000 100000' }),
      ...under('sys/fs/cgroup/pod', {
        ...{ 'memory.max': 4 * GIB, 'memory.current': 4 * GIB },
        'memory.stat': `active_file 7\ninactive_file ${GIB}`,
      }),
    },
    {
      'proc/self/cgroup': '5:memory:/app\n4:cpu,cpuacct:/app\n0::/',
      ...under('sys/fs/cgroup/cpu/app', { 'cpu.cfs_quota_us': 150_000, 'cpu.cfs_period_us': 100_000 }),
      'sys/fs/cgroup/memory/memory.limit_in_bytes': '9223372036854771712',
      ...under('sys/fs/cgroup/memory/app', {
        ...{ 'memory.limit_in_bytes': 4 * GIB, 'memory.usage_in_bytes': 4 * GIB },
        'memory.stat': `inactive_file 7\ntotal_inactive_file ${GIB}`,
      }),
    },
  ])('keeps within the cgroup, counting dropped caches as free: layout %#', async (files) => {
    const { cpu, memory } = (await machineOf({ ...VIRTUAL_MACHINE, ...files })).first;
    expect(cpu.limitCores).toBe(1.5);
    expect(memory).toMatchObject({ limitBytes: 4 * GIB, availableBytes: GIB, utilization: 0.75 });
  });
});

describe('heat, clocks and battery', () => {
  it('reads an Intel laptop, and not its drive or its mouse', async () => {
    const { first, read } = await machineOf(INTEL_LAPTOP);
    expect(first).toMatchObject({
      cpu: { temperatureC: 58, throttleC: 100, shutdownC: 105, fanRunning: false, volts: 0.85, clockMHz: 1200 },
      ambientC: 27.5,
      battery: { level: 0.64, discharging: true },
    });
    expect((await read()).cpu.thermalThrottled).toBe(false);
    const { cpu, battery } = await read({
      [`${CORE}/thermal_throttle/package_throttle_total_time_ms`]: 90,
      'sys/class/hwmon/hwmon2/fan1_input': 2400,
      'sys/class/power_supply/BAT0/status': 'Charging',
    });
    expect([cpu.thermalThrottled, cpu.fanRunning, battery.discharging]).toEqual([true, true, false]);
  });

  it("does not pass AMD's control value off as a temperature", async () => {
    const { cpu, unavailable } = (await machineOf(AMD_DESKTOP)).first;
    expect([cpu.temperatureC, cpu.fanRunning]).toEqual([null, null]);
    expect(unavailable['cpu.temperatureC']).toMatch(/only Tctl/);
    const die = under('sys/class/hwmon/hwmon0', { temp3_label: 'Tccd1', temp3_input: 61_250 });
    expect((await machineOf({ ...AMD_DESKTOP, ...die })).first.cpu.temperatureC).toBe(61.25);
  });

  it('falls back on thermal zones, and lists fixed clocks as states', async () => {
    const { cpu } = (await machineOf(ARM_BOARD)).first;
    expect(cpu).toMatchObject({ temperatureC: 47.225, throttleC: 80, shutdownC: null, powerState: 'P1' });
    expect(cpu.powerStates.map(({ maxClockMHz }) => maxClockMHz)).toEqual([1500, 1000, 600]);
  });

  it('reads an AMD card', async () => {
    const { gpus } = settle({ gpus: await amdReader(new Tree(plant(AMD_DESKTOP).root))() });
    expect(gpus).toMatchObject([
      {
        ...{ pciBusId: '0000:0a:00.0', utilization: 0.12, clockMHz: 500, memoryClockMHz: 1000 },
        ...{ temperatureC: 49, throttleC: 100, shutdownC: 105, fanRunning: true },
        ...{ watts: 31, limitWatts: 255, volts: 0.775, energyJoules: null, powerState: 'DPM0' },
        memory: { totalBytes: 16 * GIB, usedBytes: GIB, freeBytes: 15 * GIB },
        powerStates: [{ maxClockMHz: 2475 }, { maxClockMHz: 500 }],
      },
    ]);
  });
});

describe('RAPL', () => {
  const count = (microjoules: number) => ({ [`${PACKAGE}/energy_uj`]: microjoules });

  it('follows the counter across its wrap', async () => {
    const { first, read } = await machineOf(INTEL_LAPTOP);
    expect(first.cpu).toMatchObject({ watts: null, energyJoules: 0, limitWatts: 28 });
    expect((await read(count(17_000_000), 2000)).cpu).toMatchObject({ watts: 10, energyJoules: 20 });
    expect((await read(count(22_000_000))).cpu).toMatchObject({ watts: 5, energyJoules: 25 });
  });

  it('does not guess after a pause in which it could have wrapped twice', async () => {
    const { read } = await machineOf(INTEL_LAPTOP);
    expect((await read(count(1), 3_600_000)).unavailable['cpu.watts']).toMatch(/wrapped twice/);
    expect((await read(count(7_000_001))).cpu.watts).toBeCloseTo(7);
  });

  it.skipIf(process.getuid?.() === 0)('says when it needs privileges (not as root)', async () => {
    const { root, read } = await machineOf(INTEL_LAPTOP);
    chmodSync(join(root, PACKAGE, 'energy_uj'), 0);
    expect((await read()).unavailable['cpu.watts']).toMatch(/energy_uj needs more privileges/);
  });
});

describe('what cannot be read', () => {
  it('is null with a reason, on a machine with no files at all', async () => {
    const { cpu, memory, unavailable, ...rest } = await (await machineOf({})).read();
    const paths = [
      ...Object.keys(cpu).map((name) => `cpu.${name}`),
      ...Object.keys(memory).map((name) => `memory.${name}`),
      ...Object.keys(rest),
    ];
    expect(new Set([cpu, memory, rest].flatMap(Object.values))).toEqual(new Set([null]));
    expect(paths.filter((path) => !unavailable[path])).toEqual([]);
  });

  it('leaves the other readings standing when files break or vanish', async () => {
    const { root, read } = await machineOf(INTEL_LAPTOP);
    rmSync(join(root, PACKAGE, 'energy_uj'));
    mkdirSync(join(root, PACKAGE, 'energy_uj'));
    rmSync(join(root, 'sys/class/power_supply/BAT0'), { recursive: true });
    const { ambientC, unavailable } = await read({ 'sys/class/hwmon/hwmon1/temp1_input': 'N/A', 'proc/stat': '' });
    expect(ambientC).toBe(27.5);
    expect(unavailable).toMatchObject({
      'cpu.energyJoules': expect.stringMatching(/energy_uj cannot be read \(EISDIR\)/),
      'cpu.temperatureC': 'the kernel gave no number for it',
      'cpu.utilization': '/proc/stat has no processor times',
      battery: 'there is no /sys/class/power_supply/BAT0/capacity',
    });
  });
});

it('reads other systems through systeminformation', async () => {
  const { cpu, memory, unavailable } = settle(await (await openPortableHost())());
  expect(memory.totalBytes).toBe(totalmem());
  expect(memory.availableBytes).toBeGreaterThan(0);
  expect(cpu.cores).toBeGreaterThan(0);
  expect(unavailable['cpu.watts']).toMatch(/cannot be read on/);
});

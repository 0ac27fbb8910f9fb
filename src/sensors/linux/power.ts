/** The processor's energy (RAPL), its clock (cpufreq) and the battery. */
import { Counter } from '../counter.ts';
import { Absent, combine, derive, isPresent, type Reading, valueIn } from '../reading.ts';
import { type Battery, type ChipReading, NO_BATTERY, type PowerState } from '../sensors.ts';
import type { Tree } from './tree.ts';

const MICRO = 1e6;
const KILO = 1000;
/** No package draws more. After a pause in which it could have filled the counter, the wraps cannot be counted. */
const MOST_WATTS = 1000;
const NO_RAPL = 'the kernel exposes no RAPL energy counter';
const FIRST_CORE = '/sys/devices/system/cpu/cpu0';

const add = (a: number, b: number): number => a + b;

type Energy = Pick<ChipReading, 'watts' | 'limitWatts' | 'energyJoules'>;
type Clock = Pick<ChipReading, 'clockMHz' | 'powerState' | 'powerStates' | 'thermalThrottled'>;

export async function openEnergy(tree: Tree): Promise<() => Promise<Energy>> {
  const packages: { path: string; rangeJoules: number | undefined; limitWatts: Reading; counter: Counter }[] = [];
  for (const zone of await tree.list('/sys/class/powercap', /^intel-rapl:\d+$/)) {
    // Other zones, such as `psys`, count the packages again.
    if (!valueIn(await tree.text(`${zone}/name`))?.startsWith('package')) continue;
    packages.push({
      path: `${zone}/energy_uj`,
      rangeJoules: valueIn(await tree.number(`${zone}/max_energy_range_uj`, MICRO)),
      limitWatts: await tree.number(`${zone}/constraint_0_power_limit_uw`, MICRO),
      counter: new Counter(),
    });
  }
  const limits = packages.map(({ limitWatts }) => limitWatts);
  const clock = new Counter();
  let totalJoules = 0;
  return async () => {
    const counts = await Promise.all(packages.map(({ path }) => tree.number(path, MICRO)));
    const seconds = valueIn(clock.rise(performance.now() / 1000)) ?? 0;
    const rises = packages.map(({ counter, rangeJoules }, index) => {
      const rise = counter.rise(counts[index], rangeJoules);
      return seconds * MOST_WATTS < (rangeJoules ?? Infinity) ? rise : new Absent('the counter may have wrapped twice');
    });
    // Some of the packages would pass for the whole.
    const joules = rises.find((rise) => !isPresent(rise)) ?? combine(rises, add, NO_RAPL);
    totalJoules += valueIn(joules) ?? 0;
    return {
      watts: derive(joules, (used) => (seconds > 0 ? used / seconds : new Absent('a rate needs two readings'))),
      limitWatts: combine(limits, add, NO_RAPL),
      energyJoules: derive(combine(counts, add, NO_RAPL), () => totalJoules),
    };
  };
}

/** A driver lists fixed frequencies, or else takes any between two. */
async function readStates(tree: Tree): Promise<Reading<PowerState[]>> {
  const memoryClockMHz = new Absent('memory has a clock of its own');
  const listed = valueIn(await tree.text(`${FIRST_CORE}/cpufreq/scaling_available_frequencies`))?.match(/\d+/g);
  if (listed) {
    const clocks = listed.map((text) => Number(text) / KILO).sort((a, b) => b - a);
    return clocks.map((clock, rank) => ({ name: `P${rank}`, minClockMHz: clock, maxClockMHz: clock, memoryClockMHz }));
  }
  const lowest = await tree.number(`${FIRST_CORE}/cpufreq/cpuinfo_min_freq`, KILO);
  const highest = await tree.number(`${FIRST_CORE}/cpufreq/cpuinfo_max_freq`, KILO);
  return derive(lowest, (minClockMHz) =>
    derive(highest, (maxClockMHz) => [{ name: 'P0', minClockMHz, maxClockMHz, memoryClockMHz }]),
  );
}

export async function openClock(tree: Tree): Promise<() => Promise<Clock>> {
  const powerStates = await readStates(tree);
  const throttlePath = `${FIRST_CORE}/thermal_throttle/package_throttle_total_time_ms`;
  const hasThrottleTime = await tree.number(throttlePath);
  const throttledMs = new Counter();
  return async () => {
    const clockMHz = await derive(powerStates, () => tree.number(`${FIRST_CORE}/cpufreq/scaling_cur_freq`, KILO));
    const throttled = throttledMs.rise(await derive(hasThrottleTime, () => tree.number(throttlePath)));
    const stateAt = (states: PowerState[], clock: number): string =>
      (states.findLast(({ maxClockMHz }) => maxClockMHz >= clock) ?? states[0]).name;
    return {
      clockMHz,
      powerStates,
      powerState: derive(powerStates, (states) => derive(clockMHz, (clock) => stateAt(states, clock))),
      thermalThrottled: derive(throttled, (ms) => ms > 0),
    };
  };
}

export async function openBattery(tree: Tree): Promise<() => Promise<Reading<Battery>>> {
  const folders: string[] = [];
  for (const folder of await tree.list('/sys/class/power_supply', /^/)) {
    // A mouse's battery has the scope `Device`.
    const isOurs = (await tree.text(`${folder}/scope`)) !== 'Device';
    if (isOurs && (await tree.text(`${folder}/type`)) === 'Battery') folders.push(folder);
  }
  return async () => {
    const levels = await Promise.all(folders.map((folder) => tree.number(`${folder}/capacity`, 100)));
    const statuses = await Promise.all(folders.map((folder) => tree.text(`${folder}/status`)));
    return derive(combine(levels, add, NO_BATTERY), (sum) => ({
      level: Math.min(1, sum / levels.filter(isPresent).length),
      discharging: statuses.includes('Discharging'),
    }));
  };
}

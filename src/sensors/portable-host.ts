/** macOS, Windows and the BSDs: processor times from Node, and the rest from `systeminformation`. */
import { cpus } from 'node:os';
import { messageOf } from '../core/errors.ts';
import { Share } from './counter.ts';
import { Absent, clampShare, derive, orAbsent, type Reading } from './reading.ts';
import { absentHost, NO_BATTERY, type Sensors } from './sensors.ts';

/** Most of these queries start a program, so each is repeated only once its cost is this share of the time gone by. */
const AFFORDABLE_SHARE = 0.002;

function rationed<T>(query: () => Promise<T>): () => Promise<Reading<T>> {
  let latest: Reading<T>;
  let dueAt = 0;
  return async () => {
    const start = performance.now();
    if (start < dueAt) return latest;
    latest = await query().catch((error) => new Absent(messageOf(error)));
    dueAt = start + (performance.now() - start) / AFFORDABLE_SHARE;
    return latest;
  };
}

export async function openPortableHost(): Promise<Sensors['readHost']> {
  // One module each, since the whole package takes over 100 ms to load.
  const [readMemory, readTemperature, readBatteries] = [
    rationed((await import('systeminformation/mem')).mem),
    rationed((await import('systeminformation/cpu-temperature')).cpuTemperature),
    rationed((await import('systeminformation/battery')).battery),
  ];
  const busy = new Share();
  const unread = absentHost(`it cannot be read on ${process.platform}`);
  return async () => {
    const [memory, temperature, batteries] = await Promise.all([readMemory(), readTemperature(), readBatteries()]);
    const cores = cpus();
    const idleMs = cores.reduce((sum, { times }) => sum + times.idle, 0);
    const busyMs = cores.reduce((sum, { times }) => sum + times.user + times.nice + times.sys + times.irq, 0);
    return {
      ...unread,
      cpu: {
        ...unread.cpu,
        cores: cores.length,
        utilization: busy.of(busyMs, busyMs + idleMs),
        temperatureC: derive(temperature, ({ main }) => orAbsent(main, 'the system exposes no processor temperature')),
      },
      memory: {
        ...unread.memory,
        totalBytes: derive(memory, ({ total }) => total),
        availableBytes: derive(memory, ({ available }) => available),
        utilization: derive(memory, ({ total, available }) => clampShare(1 - available / total)),
      },
      battery: derive(batteries, ([first]) =>
        derive(orAbsent(first?.percent, NO_BATTERY), (percent) => ({
          level: percent / 100,
          discharging: !first.acConnected,
        })),
      ),
    };
  };
}

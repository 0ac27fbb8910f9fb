/** AMD cards and integrated GPUs, from the files of the amdgpu driver. */
import { Absent, combine, derive, type Reading, valueIn } from '../reading.ts';
import { absentChip, type GpuReading, type PowerState } from '../sensors.ts';
import { threshold } from './heat.ts';
import type { Tree } from './tree.ts';

const MILLI = 1000;
const MICRO = 1e6;
const UNREAD = new Absent('amdgpu does not report it');

/** From lines such as `1: 1850Mhz *`, where the star marks the present one. */
function statesIn(table: string): Pick<GpuReading, 'powerState' | 'powerStates'> {
  const levels = [...table.matchAll(/^(\d+): +(\d+)Mhz( \*)?/gim)];
  const states = levels.map(([, level, clock]): PowerState => {
    return { name: `DPM${level}`, minClockMHz: Number(clock), maxClockMHz: Number(clock), memoryClockMHz: UNREAD };
  });
  return {
    powerState: states[levels.findIndex(([, , , star]) => star)]?.name ?? UNREAD,
    powerStates: states.length > 0 ? states.toReversed() : UNREAD,
  };
}

async function openCard(tree: Tree, monitor: string): Promise<() => Promise<GpuReading>> {
  const card = `${monitor}/device`;
  const facts = {
    ...absentChip(UNREAD.reason),
    name: valueIn(await tree.text(`${card}/product_name`)) || 'AMD GPU',
    pciBusId: derive(await tree.text(`${card}/uevent`), (text) => /^PCI_SLOT_NAME=(.+)$/m.exec(text)?.[1] ?? UNREAD),
    throttleC: await threshold(tree, `${monitor}/temp1_crit`),
    shutdownC: await threshold(tree, `${monitor}/temp1_emergency`),
    powerBraked: UNREAD,
  };
  const read = (name: string, perUnit?: number): Promise<Reading> => tree.number(`${monitor}/${name}`, perUnit);
  return async () => {
    const [total, used] = [await read('device/mem_info_vram_total'), await read('device/mem_info_vram_used')];
    // Older chips give an average, and newer ones the draw of the moment.
    const draws = [await read('power1_average', MICRO), await read('power1_input', MICRO)];
    return {
      ...facts,
      ...statesIn(valueIn(await tree.text(`${card}/pp_dpm_sclk`)) ?? ''),
      utilization: await read('device/gpu_busy_percent', 100),
      memory: derive(total, (totalBytes) =>
        derive(used, (usedBytes) => ({ totalBytes, usedBytes, freeBytes: totalBytes - usedBytes })),
      ),
      temperatureC: await read('temp1_input', MILLI),
      fanRunning: derive(await read('fan1_input'), (turnsPerMinute) => turnsPerMinute > 0),
      watts: combine(draws, (average) => average, UNREAD.reason),
      limitWatts: await read('power1_cap', MICRO),
      volts: await read('in0_input', MILLI),
      clockMHz: await read('freq1_input', MICRO),
      memoryClockMHz: await read('freq2_input', MICRO),
    };
  };
}

/** The cards are found at the first reading. */
export function amdReader(tree: Tree): () => Promise<GpuReading[]> {
  let readers: (() => Promise<GpuReading>)[] | undefined;
  return async () => {
    if (!readers) {
      readers = [];
      for (const monitor of await tree.list('/sys/class/hwmon', /^hwmon/))
        if ((await tree.text(`${monitor}/name`)) === 'amdgpu') readers.push(await openCard(tree, monitor));
    }
    return Promise.all(readers.map((read) => read()));
  };
}

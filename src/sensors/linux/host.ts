/** Linux is read directly: `systeminformation` starts programs for these figures, and gives no thresholds or energy. */
import { Absent } from '../reading.ts';
import type { Sensors } from '../sensors.ts';
import { openHeat } from './heat.ts';
import { Load } from './load.ts';
import { openBattery, openClock, openEnergy } from './power.ts';
import type { Tree } from './tree.ts';

export async function openLinuxHost(tree: Tree): Promise<Sensors['readHost']> {
  const load = new Load(tree);
  const readers = await Promise.all([openHeat(tree), openEnergy(tree), openClock(tree), openBattery(tree)]);
  const [readHeat, readEnergy, readClock, readBattery] = readers;
  const unread = {
    powerThrottled: new Absent('the kernel does not report it'),
    pressure: new Absent('only browsers report it'),
  };
  return async () => {
    const { ambientC, ...heat } = await readHeat();
    const cpu = { ...load.cpu(), ...heat, ...(await readEnergy()), ...(await readClock()), ...unread };
    return { cpu, memory: load.memory(), ambientC, battery: await readBattery() };
  };
}

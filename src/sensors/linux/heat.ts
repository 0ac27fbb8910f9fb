/** Temperatures, fans and core voltage, from hwmon and the thermal zones. */
import { Absent, combine, derive, type Reading, valueIn } from '../reading.ts';
import type { ChipReading } from '../sensors.ts';
import type { Tree } from './tree.ts';

const MILLI = 1000;
const CPU_DRIVERS = /^(coretemp|k10temp|zenpower|cpu_thermal)$/;
const CPU_ZONES = /^(x86_pkg_temp|cpu.*|soc.thermal)$/;
const GPU_DRIVERS = /^(amdgpu|radeon|nouveau|i915|xe)$/;
/** AMD's control value for fans, which is offset from any physical temperature. */
const NOT_A_TEMPERATURE = 'Tctl';
const NO_SENSOR = 'the kernel exposes no processor temperature';

interface Channel {
  readonly driver: string;
  readonly kind: string;
  readonly label: string;
  /** The path of its files, less the suffix. */
  readonly stem: string;
}

type Limits = Pick<ChipReading, 'throttleC' | 'shutdownC'>;
type Heat = Limits & Pick<ChipReading, 'temperatureC' | 'fanRunning' | 'volts'> & { readonly ambientC: Reading };

interface Thermometers extends Limits {
  readonly paths: readonly string[];
}

async function findChannels(tree: Tree): Promise<Channel[]> {
  const channels: Channel[] = [];
  for (const folder of await tree.list('/sys/class/hwmon', /^hwmon/)) {
    const driver = valueIn(await tree.text(`${folder}/name`)) ?? '';
    for (const input of await tree.list(folder, /^(temp|fan|in)\d+_input$/)) {
      const stem = input.replace(/_input$/, '');
      const kind = stem.slice(folder.length + 1).replace(/\d+/, '');
      channels.push({ driver, kind, stem, label: valueIn(await tree.text(`${stem}_label`)) ?? '' });
    }
  }
  return channels;
}

/** Firmware marks an unused threshold with zero or less. */
export async function threshold(tree: Tree, path: string | undefined): Promise<Reading> {
  const absent = new Absent('the kernel exposes no such threshold');
  return path ? derive(await tree.number(path, MILLI), (value) => (value > 0 ? value : absent)) : absent;
}

async function zoneThermometers(tree: Tree): Promise<Thermometers> {
  const paths: string[] = [];
  const trips = new Map<Reading<string>, string>();
  for (const zone of await tree.list('/sys/class/thermal', /^thermal_zone/)) {
    if (!CPU_ZONES.test(valueIn(await tree.text(`${zone}/type`)) ?? '')) continue;
    paths.push(`${zone}/temp`);
    for (const trip of (await tree.list(zone, /^trip_point_\d+_type$/)).reverse())
      trips.set(await tree.text(trip), trip.replace(/type$/, 'temp'));
  }
  return {
    paths,
    throttleC: await threshold(tree, trips.get('passive')),
    shutdownC: await threshold(tree, trips.get('critical')),
  };
}

async function cpuThermometers(tree: Tree, channels: readonly Channel[]): Promise<Thermometers> {
  const all = channels.filter(
    ({ driver, kind, label }) => kind === 'temp' && CPU_DRIVERS.test(driver) && label !== NOT_A_TEMPERATURE,
  );
  // A package's sensor follows its hottest core, which spares reading each.
  const packages = all.filter(({ label }) => /^(Package|Tdie)/.test(label));
  const chosen = packages.length > 0 ? packages : all;
  const zones = await zoneThermometers(tree);
  if (chosen.length === 0) return zones;
  const paths = chosen.map(({ stem }) => `${stem}_input`);
  if (chosen[0].driver !== 'coretemp') return { ...zones, paths };
  // Intel's `crit` is the junction limit, at which the processor throttles.
  return { ...zones, paths, throttleC: await threshold(tree, `${chosen[0].stem}_crit`) };
}

/** Finds the sensors once, and returns their reader. */
export async function openHeat(tree: Tree): Promise<() => Promise<Heat>> {
  const channels = (await findChannels(tree)).filter(({ driver }) => !GPU_DRIVERS.test(driver));
  const { paths, ...limits } = await cpuThermometers(tree, channels);
  const hasOnlyControl = channels.some(({ label }) => label === NOT_A_TEMPERATURE);
  const noTemperature = hasOnlyControl
    ? 'the processor gives only Tctl, which is not a physical temperature'
    : NO_SENSOR;
  const inputs = (wanted: string, pattern: RegExp): string[] =>
    channels.filter(({ kind, label }) => kind === wanted && pattern.test(label)).map(({ stem }) => `${stem}_input`);
  const [fans, cores, ambient] = [inputs('fan', /^/), inputs('in', /core/i), inputs('temp', /ambient|inlet/i)];
  const highest = async (files: readonly string[], perUnit: number, reason: string): Promise<Reading> =>
    combine(await Promise.all(files.map((path) => tree.number(path, perUnit))), Math.max, reason);
  return async () => ({
    ...limits,
    temperatureC: await highest(paths, MILLI, noTemperature),
    fanRunning: derive(await highest(fans, 1, 'the kernel exposes no fan'), (turnsPerMinute) => turnsPerMinute > 0),
    volts: await highest(cores, MILLI, 'the kernel exposes no core voltage'),
    ambientC: await highest(ambient, MILLI, 'no sensor is labelled as ambient or inlet'),
  });
}

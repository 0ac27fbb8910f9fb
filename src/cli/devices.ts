import type { Command } from 'commander';
import { formatMs } from '../dispatch/explanation.ts';
import type { DeviceDescription, Ridgepoint } from '../node.ts';
import { type CommonOptions, deviceOption, jsonOption, withRuntime } from './options.ts';
import { figure, oneLine, progress, report } from './output.ts';
import { bytes, dateOf, scaled, whole } from './units.ts';

interface DevicesOptions extends CommonOptions {
  readonly refresh?: boolean;
}

const LABEL_WIDTH = 16;
const USUAL_COLUMNS = 120;

/** Lists the figures that are known. */
function known(parts: Readonly<Record<string, string>>, otherwise = ''): string {
  const listed = Object.entries(parts).flatMap(([name, text]) => (text === '-' ? [] : `${name} ${text}`.trim()));
  return listed.join(', ') || otherwise;
}

function each<T>(record: Readonly<Record<string, T>>, word: (value: T) => string): string {
  return known(Object.fromEntries(Object.entries(record).map(([name, value]) => [name, word(value)])));
}

/** A device's description as labelled lines, which the report shows too. */
export function factsOf(device: DeviceDescription): [label: string, text: string][] {
  const { hardware, profile, thermal, power, unavailable } = device;
  const link = ({ latencyMs, bytesPerSecond }: typeof profile.upload): string =>
    `${formatMs(latencyMs)} + ${scaled(bytesPerSecond, 'B/s')}`;
  const count = (value: number | null): string => String(value ?? '-');
  const facts = {
    Driver: device.driver,
    Compute: known({
      units: count(hardware.computeUnits),
      clock: whole(hardware.clockMHz, 'MHz'),
      vector: bytes(hardware.vectorBytes),
      subgroup: count(hardware.subgroupSize),
      workgroup: count(hardware.maxWorkgroupSize),
    }),
    Memory: [bytes(device.memoryBytes), each(hardware.cacheBytes, bytes)].filter(Boolean).join(', '),
    'Tensor cores': hardware.tensorCores.map(({ precision, tile }) => `${precision} ${tile.join('×')}`).join(', '),
    Deviations: hardware.deviations.join(', '),
    Peak: each(profile.flopsPerSecond, (rate) => scaled(rate, 'FLOP/s')),
    Bandwidth: profile.bandwidth
      .map((point) => `${scaled(point.bytesPerSecond, 'B/s')} at ${bytes(point.bytes)}`)
      .join(', '),
    Costs: known({
      launch: formatMs(profile.launchMs),
      wait: formatMs(profile.finishMs),
      upload: link(profile.upload),
      download: link(profile.download),
      opening: formatMs(profile.openMs),
    }),
    Heat: known(
      {
        [thermal.state]: whole(thermal.temperatureC, '°C'),
        idle: whole(thermal.idleC, '°C'),
        loaded: whole(thermal.loadC, '°C'),
        'throttles at': whole(thermal.throttleC, '°C'),
        'shuts down at': whole(thermal.shutdownC, '°C'),
        '': thermal.celsiusPerWatt === null ? '-' : `${figure(thermal.celsiusPerWatt)} °C/W`,
      },
      `unknown: ${unavailable['thermal.temperatureC']}`,
    ),
    Power: known(
      {
        idle: whole(power.idleWatts, 'W'),
        peak: whole(power.peakWatts, 'W'),
        limit: whole(power.limitWatts, 'W'),
        core: scaled(power.volts, 'V'),
        '': scaled(power.flopsPerJoule, 'FLOP/J'),
      },
      `unknown: ${unavailable['power.watts']}`,
    ),
    'Power states': power.states
      ?.map((state) => `${state.name} ${state.minClockMHz}–${state.maxClockMHz} MHz`)
      .join(', '),
    Profile: [profile.basis, profile.measuredAt && dateOf(profile.measuredAt)].filter(Boolean).join(', '),
  };
  return Object.entries(facts).filter((fact): fact is [string, string] => Boolean(fact[1]));
}

/** Breaks a list between its items. */
function wrapped(list: string, width: number): string[] {
  const lines: string[] = [];
  for (const item of list.split(/(?<=,) /)) {
    const longer = `${lines.at(-1)} ${item}`;
    if (lines.length > 0 && longer.length <= width) lines[lines.length - 1] = longer;
    else lines.push(item);
  }
  return lines;
}

function describe(device: DeviceDescription): string {
  const lines = factsOf(device).flatMap(([label, text]) =>
    wrapped(oneLine(text), (process.stdout.columns || USUAL_COLUMNS) - LABEL_WIDTH).map(
      (line, row) => `  ${row === 0 ? label : ''}`.padEnd(LABEL_WIDTH) + line,
    ),
  );
  return [oneLine(`${device.id}: ${device.name}`), ...lines].join('\n');
}

export function measureDevices(api: Ridgepoint, refresh = false): Promise<DeviceDescription[]> {
  progress('opening devices');
  return api.devices({ refresh, onProgress: (device) => progress(`measuring ${device}`) });
}

export function registerDevices(program: Command): void {
  program
    .command('devices')
    .summary('describe each device')
    .description("Show each device's hardware, measured peaks, heat and power. The first run measures them.")
    .option('--refresh', 'measure again, ignoring the cached profiles')
    .addOption(deviceOption())
    .addOption(jsonOption())
    .action((options: DevicesOptions) =>
      withRuntime(options, async (api) =>
        report(options, await measureDevices(api, options.refresh), (devices) => devices.map(describe).join('\n\n')),
      ),
    );
}

import { setTimeout as sleep } from 'node:timers/promises';
import { type Command, Option } from 'commander';
import { ArgumentError } from '../core/errors.ts';
import type { Environment, Ridgepoint, RuntimeEvent } from '../node.ts';
import { type CommonOptions, jsonOption, parseInteger, withRuntime } from './options.ts';
import { oneLine, report, table } from './output.ts';
import { bytes, joules, percent, whole } from './units.ts';

interface TopOptions extends CommonOptions {
  readonly interval?: number;
}

const TERMINAL = {
  /** The alternate screen, with no cursor and no wrapping. */
  enter: '\x1b[?1049h\x1b[?25l\x1b[?7l',
  leave: '\x1b[?7h\x1b[?25h\x1b[?1049l',
  home: '\x1b[H',
  eraseLine: '\x1b[2K',
  eraseBelow: '\x1b[J',
};
const QUIT_KEYS = ['q', '\x03'];
const INTERVALS_MS = { least: 100, usual: 1000, most: 3_600_000 };
const LEVELS = '▁▂▃▄▅▆▇█';
const TREND_LENGTH = 12;
const EVENTS_SHOWN = 6;
const LABEL_WIDTH = 9;
/** The absences that a reader of this view would wonder about. */
const EXPLAINED = { 'cpu.temperatureC': 'CPU temperature', 'cpu.watts': 'CPU power', gpus: 'GPUs' };

type ChipOf = (reading: Environment) => Environment['cpu'] | Environment['gpus'][number] | undefined;

function chipRow(readings: readonly Environment[], name: string, chipOf: ChipOf, memory: string): string[] {
  const chip = chipOf(readings[readings.length - 1]) as Environment['cpu'];
  const levels = readings.map((reading) => chipOf(reading)?.utilization ?? null);
  const trend = levels.map((share) => (share === null ? ' ' : LEVELS[Math.round(share * (LEVELS.length - 1))]));
  const notes = [
    chip.thermal !== 'unknown' && chip.thermal,
    chip.powerThrottled && 'capped',
    chip.thermalThrottled && 'throttled',
  ];
  return [
    name,
    `${percent(chip.utilization)} ${trend.length > 1 ? trend.join('').padStart(TREND_LENGTH, '·') : ''}`,
    memory,
    whole(chip.temperatureC, '°C'),
    whole(chip.watts, 'W'),
    notes.filter(Boolean).join(', ') || '-',
  ];
}

const list = (...items: unknown[]): string => items.filter(Boolean).join(', ');
const timeOf = (at: number): string => new Date(at).toLocaleTimeString('en-GB');

function notesOf(reading: Environment): string[] {
  const { cpu, gpus, power, ambientC, unavailable } = reading;
  const machine = list(
    power.energyJoules && `${joules(power.energyJoules)} used since the start`,
    power.battery && `battery ${percent(power.battery.level)}${power.battery.discharging ? ' and falling' : ''}`,
    ambientC !== null && `ambient ${whole(ambientC, '°C')}`,
    reading.thermalStressed && 'running hot',
    reading.powerConstrained && 'short of power',
  );
  const processor = list(
    cpu.cores && `${cpu.cores} cores`,
    cpu.limitCores && `quota ${cpu.limitCores}`,
    cpu.clockMHz && whole(cpu.clockMHz, 'MHz'),
    cpu.ioWait !== null && `I/O wait ${percent(cpu.ioWait)}`,
    cpu.stall !== null && `stalled ${percent(cpu.stall)}`,
  );
  const cards = gpus.map(({ name, powerState, clockMHz, limitWatts }) =>
    list(name, powerState, clockMHz && whole(clockMHz, 'MHz'), limitWatts && `limit ${whole(limitWatts, 'W')}`),
  );
  const notes = [
    ['cpu', processor],
    ...cards.map((text, index) => [`gpu:${index}`, text]),
    ['machine', machine],
    ...Object.entries(EXPLAINED).map(([path, name]) => [
      'unread',
      unavailable[path] && `${name}: ${unavailable[path]}`,
    ]),
  ];
  return notes.flatMap(([label, text]) => (text ? `  ${label.padEnd(LABEL_WIDTH)}${oneLine(text)}` : []));
}

function describe(readings: readonly Environment[], events: readonly RuntimeEvent[]): string {
  const latest = readings[readings.length - 1];
  const { memory, health } = latest;
  const hostMemory = `${percent(memory.utilization)} of ${bytes(memory.limitBytes ?? memory.totalBytes)}`;
  const rows = latest.gpus.map(({ memory: own }, index) => {
    const used = own ? `${percent(own.usedBytes / own.totalBytes)} of ${bytes(own.totalBytes)}` : '-';
    return chipRow(readings, `gpu:${index}`, (reading) => reading.gpus[index], used);
  });
  const parts = Object.entries(health.parts).map(([name, part]) => part !== null && `${name} ${percent(part)}`);
  const happenings = events
    .slice(-EVENTS_SHOWN)
    .map(({ at, device, type, reason }) => `  ${oneLine(`${timeOf(at)} ${device} ${type}: ${reason}`)}`);
  return [
    `${timeOf(latest.at)}  health ${percent(health.score)} (${list(...parts)})`,
    table(
      ['Chip', 'Use', 'Memory', 'Heat', 'Power', 'State'],
      [chipRow(readings, 'cpu', (reading) => reading.cpu, hostMemory), ...rows],
    ),
    ...notesOf(latest),
    ...(happenings.length > 0 ? ['', ...happenings] : []),
  ].join('\n');
}

async function watch(api: Ridgepoint, intervalMs: number): Promise<void> {
  const { stdin, stdout } = process;
  const quitting = new AbortController();
  const quit = (): void => quitting.abort();
  process.once('SIGINT', quit).once('SIGTERM', quit);
  if (stdin.isTTY) stdin.setRawMode(true).on('data', (keys) => QUIT_KEYS.includes(String(keys)) && quit());
  stdout.write(TERMINAL.enter);
  try {
    let readings: Environment[] = [];
    while (!quitting.signal.aborted) {
      readings = [...readings, await api.environment()].slice(-TREND_LENGTH);
      const lines = `${describe(readings, api.eventHistory())}\n\nq quits`
        .split('\n')
        .slice(0, stdout.rows || undefined);
      stdout.write(TERMINAL.home + lines.map((line) => TERMINAL.eraseLine + line).join('\n') + TERMINAL.eraseBelow);
      await sleep(intervalMs, undefined, { signal: quitting.signal }).catch(() => {});
    }
  } finally {
    stdout.write(TERMINAL.leave);
    if (stdin.isTTY) stdin.setRawMode(false).pause();
  }
}

export function registerTop(program: Command): void {
  program
    .command('top')
    .summary("watch the machine's load, heat and power")
    .description('Show load, heat and power, live. With --json, or where the output is no terminal, print one reading.')
    .addOption(
      new Option('--interval <ms>', `the time between readings (default: ${INTERVALS_MS.usual})`).argParser(
        parseInteger,
      ),
    )
    .addOption(jsonOption())
    .action((options: TopOptions) =>
      withRuntime(options, async (api) => {
        const { interval = INTERVALS_MS.usual } = options;
        if (interval < INTERVALS_MS.least || interval > INTERVALS_MS.most)
          throw new ArgumentError(
            `--interval must be from ${INTERVALS_MS.least} to ${INTERVALS_MS.most}, not ${interval}`,
          );
        if (process.stdout.isTTY && !options.json) return watch(api, interval);
        report(options, await api.environment(), (reading) => describe([reading], api.eventHistory()));
      }),
    );
}

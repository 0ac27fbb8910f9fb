/** What the report shows, as plain data. */
import type { BenchmarkResult, Crossover, DeviceDescription, RuntimeEvent, SensorSample } from '../../node.ts';
import { cellsOf, RESULT_COLUMNS } from '../bench.ts';
import { factsOf } from '../devices.ts';
import type { Chart, Section, Series } from './page.ts';

export interface Findings {
  readonly devices: readonly DeviceDescription[];
  readonly results: readonly BenchmarkResult[];
  readonly crossovers: readonly Crossover[];
  readonly samples: readonly SensorSample[];
  readonly events: readonly RuntimeEvent[];
}

/** The last colour, which is the text's. */
const ROOF_COLOUR = 8;
const GIGA = 1e9;

const distinct = <T>(values: readonly T[]): T[] => [...new Set(values)];

function roofline({ id, profile }: DeviceDescription, all: readonly BenchmarkResult[]): Chart {
  const results = all.filter(({ device, intensity }) => device === id && intensity > 0);
  const peak = profile.flopsPerSecond.f32 / GIGA;
  const rates = profile.bandwidth.map(({ bytesPerSecond }) => bytesPerSecond / GIGA);
  const [memoryRate, cacheRate] = [rates[rates.length - 1], Math.max(...rates)];
  const ridge = peak / memoryRate;
  const span = [...results.map(({ intensity }) => intensity), peak / cacheRate, ridge];
  const [least, most] = [Math.min(...span) / 2, 2 * Math.max(...span)];
  const roof = (label: string, rate: number, style: Series['style']): Series => ({
    ...{ label, style, colour: ROOF_COLOUR },
    points: [least, peak / rate, most].map((x) => [x, Math.min(peak, x * rate)]),
  });
  const kernels = distinct(all.map(({ operation }) => operation)).map((label, colour): Series => {
    const own = results.filter(({ operation }) => operation === label).sort((a, b) => a.intensity - b.intensity);
    // The sizes of one operation can share an intensity, and a series has one value at each x.
    const points = own.map(
      ({ intensity, gflopsPerSecond }, rank) => [intensity * (1 + rank * 1e-6), gflopsPerSecond] as const,
    );
    return { label, style: 'dots', colour, points };
  });
  return {
    title: `Roofline of ${id}`,
    axes: ['FLOP per byte', 'GFLOP/s'],
    isLogarithmic: true,
    series: [
      roof('memory', memoryRate, 'line'),
      ...(cacheRate > memoryRate ? [roof('cache', cacheRate, 'dashes')] : []),
      ...kernels,
    ],
    marks: [{ x: ridge, label: 'ridge point' }],
  };
}

function marksOf(crossovers: readonly Crossover[]): Chart['marks'] {
  const marks = new Map<string, { x: number; label: string }>();
  for (const { size, to, data } of crossovers.toSorted((a, b) => a.size - b.size)) {
    const key = `${size} ${to}`;
    marks.set(key, { x: size, label: marks.has(key) ? `${to} leads` : `${to} leads (${data} data)` });
  }
  return [...marks.values()];
}

function timeAgainstSize({ devices, results, crossovers }: Findings): Chart[] {
  return distinct(results.map(({ operation }) => operation)).map((title) => {
    const own = results.filter(({ operation }) => operation === title).sort((a, b) => a.size - b.size);
    return {
      title,
      axes: [own[0].unit, 'ms per call'],
      isLogarithmic: true,
      series: devices.map(({ id }, colour) => ({
        ...{ label: id, style: 'both', colour },
        points: own.filter(({ device }) => device === id).map(({ size, callMs }) => [size, callMs]),
      })),
      marks: marksOf(crossovers.filter(({ operation }) => operation === title)),
    };
  });
}

function overTheRun({ devices, samples, events }: Findings): Section {
  const secondsAt = (at: number): number => (at - samples[0].at) / 1000;
  const chips = samples.at(-1)?.chips ?? [];
  const chartOf = (title: string, unit: string, figure: 'temperatureC' | 'watts' | 'utilization', scale = 1): Chart => {
    const series = chips.map(({ device }, colour): Series => {
      const values = samples.map(({ at, chips: all }) => [secondsAt(at), all[colour]?.[figure] ?? null] as const);
      return {
        label: device,
        style: 'line',
        colour,
        points: values.flatMap(([x, y]) => (y === null ? [] : [[x, y * scale]])),
      };
    });
    return {
      title,
      axes: ['seconds', unit],
      isLogarithmic: false,
      series: series.filter(({ points }) => points.length > 0),
    };
  };
  const charts = [
    chartOf('Temperature', '°C', 'temperatureC'),
    chartOf('Power', 'W', 'watts'),
    chartOf('Use', '%', 'utilization', 100),
  ];
  const absences = { 'thermal.temperatureC': 'temperature', 'power.watts': 'power reading' };
  const rows = events.map(({ at, device, type, reason, durationMs, action }) => [
    ...[secondsAt(at).toFixed(1), device, type, reason ?? ''],
    ...[durationMs === null ? 'to the end' : `${(durationMs / 1000).toFixed(1)} s`, action ?? ''],
  ]);
  return {
    title: 'Heat and power over the run',
    notes: Object.entries(absences).flatMap(([path, name]) =>
      distinct(devices.flatMap(({ unavailable }) => unavailable[path] ?? [])).map((reason) => {
        const ids = devices.filter(({ unavailable }) => unavailable[path] === reason).map(({ id }) => id);
        return `No ${name} for ${ids.join(', ')}: ${reason}.`;
      }),
    ),
    charts: charts.filter(({ series }) => series.length > 0),
    table: rows.length > 0 ? { head: ['Second', 'Device', 'Event', 'Reason', 'Lasted', 'Action'], rows } : undefined,
  };
}

export function sectionsOf(findings: Findings): Section[] {
  const { devices, results } = findings;
  return [
    ...devices.map((device) => ({ title: `${device.id}: ${device.name}`, table: { rows: factsOf(device) } })),
    {
      title: 'Rooflines',
      notes: [
        'The roofs are the measured f32 product and copy rates, and each dot is one size of an operation. A kernel can pass a roof by doing less work than is counted, as Winograd convolution and operands packed once do, or by only reading.',
      ],
      charts: devices.map((device) => roofline(device, results)),
    },
    {
      title: 'Time against size',
      notes: [
        'Operands are already on the device. Dashed lines mark crossovers: where the cost model expects another device to take the lead, with the data resident there or coming from the host and going back.',
      ],
      charts: timeAgainstSize(findings),
    },
    overTheRun(findings),
    { title: 'Measurements', table: { head: RESULT_COLUMNS, rows: results.map(cellsOf) } },
  ];
}

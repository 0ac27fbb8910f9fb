/** OpenTelemetry metrics. The application brings its own meter, so the package needs no copy of that API. */
import { ArgumentError } from '../core/errors.ts';
import type { Environment } from './environment.ts';
import type { Stats } from './stats.ts';

type Attributes = Record<string, string>;
type Point = readonly [value: number | null, attributes?: Attributes];
type Collect = (result: { observe(instrument: never, value: number, attributes?: Attributes): void }) => Promise<void>;

/** The part of `Meter` in `@opentelemetry/api` that is used. */
export interface MetricsMeter {
  createObservableCounter(name: string, options: { unit: string }): object;
  createObservableGauge(name: string, options: { unit: string }): object;
  addBatchObservableCallback(callback: Collect, instruments: object[]): void;
  removeBatchObservableCallback(callback: Collect, instruments: object[]): void;
}

type Metric = readonly [kind: 'Counter' | 'Gauge', unit: string, points: (stats: Stats, now: Environment) => Point[]];

const perDevice = <T>(record: Readonly<Record<string, T>>, pick: (entry: T) => number): Point[] =>
  Object.entries(record).map(([device, entry]) => [pick(entry), { device }]);

function perChip(figure: 'utilization' | 'temperatureC' | 'watts'): Metric[2] {
  return (_, { cpu, gpus }) => [
    [cpu[figure], { chip: 'cpu' }],
    ...gpus.map((gpu, index): Point => [gpu[figure], { chip: `gpu:${index}` }]),
  ];
}

const METRICS: Readonly<Record<string, Metric>> = {
  operations: ['Counter', '{operation}', ({ devices }) => perDevice(devices, ({ operations }) => operations)],
  'busy.time': ['Counter', 's', ({ devices }) => perDevice(devices, ({ busyMs }) => busyMs / 1000)],
  // A gauge, since the total is revised as the draw is learned.
  energy: [
    'Gauge',
    'J',
    ({ devices }) => Object.entries(devices).map(([device, use]) => [use.joules, { device, basis: use.energyBasis }]),
  ],
  'operation.duration': [
    'Gauge',
    's',
    ({ time }) =>
      Object.entries({ '0.5': time.p50Ms, '0.95': time.p95Ms, '0.99': time.p99Ms }).map(([quantile, ms]) => [
        ms && ms / 1000,
        { quantile },
      ]),
  ],
  'memory.used': ['Gauge', 'By', ({ memory }) => perDevice(memory, ({ usedBytes }) => usedBytes)],
  'memory.pooled': ['Gauge', 'By', ({ memory }) => perDevice(memory, ({ pooledBytes }) => pooledBytes)],
  transferred: [
    'Counter',
    'By',
    ({ transfers }) => [
      [transfers.uploadedBytes, { direction: 'upload' }],
      [transfers.downloadedBytes, { direction: 'download' }],
    ],
  ],
  'residency.saved': ['Counter', 'By', ({ transfers }) => [[transfers.savedBytes]]],
  utilization: ['Gauge', '1', perChip('utilization')],
  temperature: ['Gauge', 'Cel', perChip('temperatureC')],
  power: ['Gauge', 'W', perChip('watts')],
  health: ['Gauge', '1', (_, { health }) => [[health.score]]],
};

/** Everything is read when the application collects. Returns the function that stops it. */
export function observeMetrics(meter: MetricsMeter, stats: () => Stats, sense: () => Promise<Environment>): () => void {
  if (typeof meter?.addBatchObservableCallback !== 'function')
    throw new ArgumentError("exportMetrics: expected an OpenTelemetry meter, such as metrics.getMeter('ridgepoint')");
  const metrics = Object.entries(METRICS);
  const instruments = metrics.map(([name, [kind, unit]]) =>
    meter[`createObservable${kind}`](`ridgepoint.${name}`, { unit }),
  );
  const collect: Collect = async (result) => {
    const [now, totals] = [await sense(), stats()];
    for (const [index, [, [, , points]]] of metrics.entries()) {
      for (const [value, attributes] of points(totals, now))
        if (value !== null) result.observe(instruments[index] as never, value, attributes);
    }
  };
  meter.addBatchObservableCallback(collect, instruments);
  return () => meter.removeBatchObservableCallback(collect, instruments);
}

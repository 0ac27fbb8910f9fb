/** The Trace Event Format, which Perfetto and chrome://tracing open. Its times are in microseconds. */
import type { Execution } from '../tune/history.ts';
import type { RuntimeEvent } from './events.ts';
import type { SensorSample } from './sampler.ts';

const PHASES = { span: 'X', instant: 'i', counter: 'C', metadata: 'M' };
const PROCESS = 1;
const EVENTS_TRACK = 'events';

export function chromeTrace(
  executions: readonly Execution[],
  events: readonly RuntimeEvent[],
  samples: readonly SensorSample[],
): string {
  const tracks = [...new Set(executions.map(({ device }) => device)), EVENTS_TRACK];
  const on = (track: string): object => ({ pid: PROCESS, tid: tracks.indexOf(track) + 1 });
  const sinceStart = (at: number): number => 1000 * (at - performance.timeOrigin);

  // A launch is stamped when it is queued, and a device runs one at a time.
  const freeAtMs = new Map<string, number>();
  const spans = executions.map(({ ops, device, kernel, startMs, predictedMs, measuredMs, workload }) => {
    const [beginMs, ms] = [Math.max(startMs, freeAtMs.get(device) ?? 0), measuredMs ?? predictedMs];
    freeAtMs.set(device, beginMs + ms);
    const args = { kernel, predictedMs, measuredMs, flops: workload.flops, bytes: workload.bytes };
    return { ph: PHASES.span, name: ops.join(', '), ...on(device), ts: 1000 * beginMs, dur: 1000 * ms, args };
  });
  const counters = samples.flatMap(({ at, chips }) =>
    chips.flatMap(({ device, ...figures }) =>
      Object.entries(figures)
        .filter(([, value]) => value !== null)
        .map(([name, value]) => ({
          ph: PHASES.counter,
          name: `${device} ${name}`,
          pid: PROCESS,
          ts: sinceStart(at),
          args: { value },
        })),
    ),
  );
  const traceEvents = [
    ...tracks.map((name) => ({ ph: PHASES.metadata, name: 'thread_name', ...on(name), args: { name } })),
    ...spans,
    ...events.map(({ type, at, ...args }) => ({
      ph: PHASES.instant,
      name: type,
      ...on(EVENTS_TRACK),
      ts: sinceStart(at),
      args,
    })),
    ...counters,
  ];
  return JSON.stringify({ traceEvents, displayTimeUnit: 'ms' });
}

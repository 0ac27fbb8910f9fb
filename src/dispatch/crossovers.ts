/** The sizes at which one device overtakes another, by what the cost model has learned so far. */
import { placeholder, planOf } from '../graph/placeholder.ts';
import { type SizedOperation, SUITE, type SuiteName } from '../graph/suite.ts';
import { Job } from '../tune/binding.ts';
import { transferMs } from '../tune/profile.ts';
import type { Station } from '../tune/station.ts';

export interface Crossover {
  readonly operation: SuiteName;
  readonly unit: string;
  /** `host`: the operands start on the host and the result is read back. `resident`: both stay on the device. */
  readonly data: 'host' | 'resident';
  /** From this size on, `to` is predicted to be faster than `from`. */
  readonly size: number;
  readonly from: string;
  readonly to: string;
}

/** The sweep runs from this far below the operation's small size to this far above its large one. */
const MARGIN = 4;
const STEPS_PER_DOUBLING = 2;
/** A lead has to be this large to count, so that near ties do not read as a run of crossovers. */
const LEAD = 1.05;

function predictMs(
  operation: SizedOperation,
  size: number,
  stations: readonly Station[],
): Record<Crossover['data'], number>[] {
  const { steps, leaves, bytes } = planOf(
    operation.build(...operation.shapes(size).map((shape) => placeholder(shape, 'f32'))),
  );
  const jobs = steps.map(({ step, ops }) => new Job(step, ops));
  return stations.map((station) => {
    const { launchMs, finishMs, upload, download } = station.profile;
    const bindings = jobs.map((job) => job.on(station, false));
    const resident = bindings.reduce(
      (sum, { candidate, expectedMs }) => sum + (candidate ? Math.max(expectedMs, launchMs) : Infinity),
      finishMs,
    );
    const movingMs = leaves.reduce(
      (sum, leaf) => sum + transferMs(upload, bytes[leaf]),
      transferMs(download, bytes[bytes.length - 1]),
    );
    return { resident, host: resident + (station.space.device ? movingMs : 0) };
  });
}

/** Yields between sizes. */
export function* findCrossovers(
  names: readonly SuiteName[],
  stations: readonly Station[],
): Generator<void, Crossover[]> {
  const found: Crossover[] = [];
  for (const name of names) {
    const operation: SizedOperation = SUITE[name];
    const leaders: Partial<Record<Crossover['data'], number>> = {};
    for (
      let exact = operation.sizes[0] / MARGIN;
      exact <= operation.sizes[2] * MARGIN;
      exact *= 2 ** (1 / STEPS_PER_DOUBLING)
    ) {
      const size = Math.round(exact);
      const predicted = predictMs(operation, size, stations);
      for (const data of ['host', 'resident'] as const) {
        const times = predicted.map((ms) => ms[data]);
        const fastest = times.indexOf(Math.min(...times));
        const leader = leaders[data] ?? fastest;
        const isOvertaken = times[leader] > LEAD * times[fastest];
        if (isOvertaken)
          found.push({
            operation: name,
            unit: operation.unit,
            data,
            size,
            from: stations[leader].id,
            to: stations[fastest].id,
          });
        leaders[data] = isOvertaken ? fastest : leader;
      }
      yield;
    }
  }
  return found;
}

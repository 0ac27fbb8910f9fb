/** One runtime, set up by the environment, that runs the workloads as it is told. */
import * as api from '../../dist/node.js';
import { serve } from '../sides.ts';
import { type Part, workloadsOn } from './workloads.ts';

/** Rounds over the workloads, each repeated `repeats[name]` times a round, until either limit is reached. */
export interface Order {
  readonly repeats: Record<string, number>;
  readonly rounds?: number;
  readonly durationMs?: number;
}

export interface Timing {
  readonly roundMs: number;
  /** The mean time of each part, by workload. */
  readonly partsMs: Record<string, number[]>;
}

const [devices, cacheDir] = process.argv.slice(2);
api.configure({ devices: devices === 'auto' ? undefined : [devices], cacheDir });
const makers = workloadsOn(api as unknown as api.Ridgepoint);
const made: Record<string, Part[]> = {};

await serve(async ({ repeats, rounds = Infinity, durationMs = Infinity }: Order): Promise<Timing> => {
  const names = Object.keys(repeats);
  for (const name of names) made[name] ??= makers[name]();
  const totals = names.map((name) => made[name].map(() => 0));
  const start = performance.now();
  let [round, last] = [0, start];
  for (; round < rounds && last - start < durationMs; round++) {
    for (const [which, name] of names.entries()) {
      for (const [index, part] of made[name].entries()) {
        for (let repeat = 0; repeat < repeats[name]; repeat++) await part();
        const now = performance.now();
        totals[which][index] += now - last;
        last = now;
      }
    }
  }
  const partsMs = Object.fromEntries(
    names.map((name, which) => [name, totals[which].map((ms) => ms / round / repeats[name])]),
  );
  return { roundMs: (last - start) / round, partsMs };
});
await api.close();

/** One library, running whichever case it is asked for: side.ts LIBRARY. */
import { serve } from '../sides.ts';
import { CASES, expectedAt, inputsOf, samplePositions } from './cases.ts';
import { LIBRARIES, type Runner } from './libraries.ts';

export interface Turn {
  readonly name: string;
  readonly durationMs: number;
}

/** Calls shorter than this are timed in batches, so that reading the clock does not count. */
const BATCH_MS = 0.2;

const libraryName = process.argv[2] as keyof typeof LIBRARIES;
const library = await LIBRARIES[libraryName]();
let current: { name: string; runner: Runner | undefined; batch: number } | undefined;

async function prepare(name: string): Promise<Runner | undefined> {
  const data = inputsOf(CASES[name]);
  const runner = await library(CASES[name], data);
  if (!runner) return undefined;
  const output = await (runner.runInOrder ?? runner.run)();
  const expected = samplePositions(output.length).map((at) => [at, expectedAt(CASES[name], data, at)]);
  const allowed = (runner.isApproximate ? 1e-3 : 1e-4) * Math.max(...expected.map(([, value]) => Math.abs(value)));
  const wrong = expected.find(([at, value]) => !(Math.abs(output[at] - value) <= allowed));
  if (wrong) throw new Error(`${libraryName}, ${name}: output ${wrong[0]} is ${output[wrong[0]]}, not ${wrong[1]}`);
  return runner;
}

await serve(async ({ name, durationMs }: Turn) => {
  if (current?.name !== name) {
    await current?.runner?.free?.();
    current = { name, runner: await prepare(name), batch: 1 };
  }
  const timesMs: number[] = [];
  const { runner } = current;
  for (const end = performance.now() + durationMs; runner && performance.now() < end; ) {
    const start = performance.now();
    for (let call = 0; call < current.batch; call++) {
      const result = runner.run();
      if (result instanceof Promise) await result;
    }
    const elapsedMs = performance.now() - start;
    timesMs.push(elapsedMs / current.batch);
    if (elapsedMs < BATCH_MS) current.batch *= 2;
  }
  return timesMs;
});
process.exit();

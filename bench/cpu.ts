/**
 * Single operations on `cpu` and `wasm`, beside the JavaScript peers. Every library has its default options and a
 * process of its own; they take turns, and each one's output is checked against plain loops.
 *
 *   npm run bench -- [--seconds N] [--libraries cpu,ort-node] [PART OF A CASE'S NAME...]
 */
import { parseArgs } from 'node:util';
import { CASES, MAIN_CASES } from './cpu/cases.ts';
import { LIBRARIES } from './cpu/libraries.ts';
import type { Turn } from './cpu/side.ts';
import { geometricMean, median, rounded } from './figures.ts';
import { startSide } from './sides.ts';

const TURNS = 4;
const OURS = ['cpu', 'wasm'];

const { values: options, positionals: filters } = parseArgs({
  allowPositionals: true,
  options: {
    seconds: { type: 'string', default: '1.5' },
    libraries: { type: 'string', default: Object.keys(LIBRARIES).join() },
  },
});
// jax-js and numpy-ts need Node 22.
const runsHere = (name: string): boolean =>
  Number.parseInt(process.versions.node, 10) >= 22 || !['jax-js', 'numpy-ts'].includes(name);
const names = options.libraries.split(',').filter(runsHere);
const sides = names.map((name) => startSide<Turn, number[]>(new URL('cpu/side.ts', import.meta.url), [name]));

/** A third of each library's time warms it up, and the median of the rest counts. */
async function measure(name: string): Promise<Record<string, number>> {
  const durationMs = (1000 * Number(options.seconds)) / 3;
  for (const side of sides) await side.ask({ name, durationMs });
  const times: number[][] = sides.map(() => []);
  for (let turn = 0; turn < TURNS; turn++) {
    for (const [index, side] of sides.entries())
      times[index].push(...(await side.ask({ name, durationMs: (2 * durationMs) / TURNS })));
  }
  return Object.fromEntries(
    names.flatMap((library, index) => (times[index].length > 0 ? [[library, median(times[index])]] : [])),
  );
}

const results: Record<string, Record<string, number>> = {};
const rows: Record<string, object> = {};
try {
  for (const name of Object.keys(CASES).filter(
    (each) => filters.length === 0 || filters.some((part) => each.includes(part)),
  )) {
    const times = await measure(name);
    const fastestPeer = Math.min(
      ...Object.entries(times).map(([library, ms]) => (OURS.includes(library) ? Infinity : ms)),
    );
    results[name] = times;
    const shown = Object.fromEntries(Object.entries(times).map(([library, ms]) => [library, rounded(ms)]));
    rows[name] = { ...shown, 'cpu over fastest': rounded(fastestPeer / times.cpu), goal: CASES[name].goal };
    console.error(name, JSON.stringify(rows[name]));
  }
} finally {
  await Promise.all(sides.map((side) => side.stop()));
}

console.log(`Median milliseconds from call to result, on Node ${process.versions.node}`);
console.table(rows);
for (const [ours, peer] of [
  ['cpu', 'ort-node'],
  ['wasm', 'ort-web'],
  ['wasm', 'jax-js'],
  ['wasm', 'tfjs'],
]) {
  const ratios = Object.keys(MAIN_CASES)
    .map((name) => results[name]?.[peer] / results[name]?.[ours])
    .filter(Number.isFinite);
  if (ratios.length > 0)
    console.log(
      `${ours}: ${rounded(geometricMean(ratios))}× ${peer}, in geometric mean over ${ratios.length} headline cases`,
    );
}

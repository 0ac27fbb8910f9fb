/**
 * The dispatcher against the best placement found offline: each part of each workload on whichever single device ran
 * it fastest. Times are means, so deciding, exploring and tuning all count.
 *
 *   npm run build && node bench/placement.ts [--devices cpu,cuda] [--cold-seconds 10] [PART OF A WORKLOAD'S NAME...]
 */
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { median, rounded } from './figures.ts';
import type { Order, Timing } from './placement/side.ts';
import { workloadsOn } from './placement/workloads.ts';
import { startSide } from './sides.ts';

const { values: options, positionals: filters } = parseArgs({
  allowPositionals: true,
  options: { devices: { type: 'string', default: 'cpu,wasm' }, 'cold-seconds': { type: 'string', default: '10' } },
});
const WARM_UP_MS = 500;
const TURN_MS = 100;
const TURNS = 15;
/** Each workload's share of one interleaved round, in its best time. */
const SHARE_MS = 10;

const root = mkdtempSync(join(tmpdir(), 'ridgepoint-placement-'));
const start = (devices: string, cache: string) =>
  startSide<Order, Timing>(new URL('placement/side.ts', import.meta.url), [devices, join(root, cache)]);
const devices = options.devices.split(',');
const sides = [...devices, 'auto'].map((device) => start(device, 'warm'));
const auto = sides[devices.length];
const sum = (values: number[]): number => values.reduce((a, b) => a + b);

async function measure(repeats: Order['repeats']) {
  for (const side of sides) await side.ask({ repeats, durationMs: side === auto ? 3 * WARM_UP_MS : WARM_UP_MS });
  const turns: Timing[][] = sides.map(() => []);
  for (let turn = 0; turn < TURNS; turn++)
    for (const [index, side] of sides.entries()) turns[index].push(await side.ask({ repeats, durationMs: TURN_MS }));
  const roundsMs = turns.map((timings) => median(timings.map(({ roundMs }) => roundMs)));
  const bestOf = (name: string, part: number): number =>
    Math.min(...devices.map((_, index) => median(turns[index].map(({ partsMs }) => partsMs[name][part]))));
  const bestMs = sum(
    Object.entries(repeats).map(
      ([name, count]) => count * sum(turns[0][0].partsMs[name].map((_, part) => bestOf(name, part))),
    ),
  );

  const coldSeconds = Number(options['cold-seconds']);
  const cold = coldSeconds > 0 ? start('auto', `cold-${Math.random()}`) : undefined;
  const coldMs = (await cold?.ask({ repeats, durationMs: 1000 * coldSeconds }))?.roundMs ?? Number.NaN;
  await cold?.stop();
  const autoMs = roundsMs[devices.length];
  const singles = devices.map((device, index) => [`${device} ms`, rounded(roundsMs[index])]);
  const ratios = {
    'warm over best': autoMs / bestMs,
    'cold over best': coldMs / bestMs,
    'best single over warm': Math.min(...roundsMs.slice(0, -1)) / autoMs,
  };
  return {
    ...Object.fromEntries(singles),
    'best ms': rounded(bestMs),
    ...Object.fromEntries(Object.entries(ratios).map(([name, ratio]) => [name, rounded(ratio)])),
  };
}

const rows: Record<string, Record<string, number>> = {};
const shares: Order['repeats'] = {};
try {
  for (const name of Object.keys(workloadsOn({} as never)).filter(
    (each) => filters.length === 0 || filters.some((part) => each.includes(part)),
  )) {
    const repeats = name === 'tiny operations' ? 100 : 1;
    rows[name] = await measure({ [name]: repeats });
    shares[name] = repeats / rows[name]['best ms'];
    console.error(name, JSON.stringify(rows[name]));
  }
  const shareMs = Math.max(SHARE_MS, ...Object.values(shares).map((perMs) => 1 / perMs));
  if (filters.length === 0)
    rows.interleaved = await measure(
      Object.fromEntries(Object.entries(shares).map(([name, perMs]) => [name, Math.round(shareMs * perMs)])),
    );
} finally {
  await Promise.all(sides.map((side) => side.stop()));
  rmSync(root, { recursive: true });
}
console.table(rows);

/**
 * Keeps 64 requests of changing shapes in flight against an embedding-search service on loopback, and checks every
 * answer. It fails on a wrong answer or on memory that keeps growing, and reports the service's event-loop delay.
 *
 *   npm run build && node bench/soak.ts [--seconds 1200]
 */
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseArgs } from 'node:util';
import { drawSizes, noise, rounded } from './figures.ts';
import { startSide } from './sides.ts';
import { CORPUS, type Found, type Health, ROWS, type Search, WIDTH } from './soak/corpus.ts';

const { values: options } = parseArgs({ options: { seconds: { type: 'string', default: '1200' } } });
const CLIENTS = 64;
const WINDOWS = 10;
const TOLERANCE = 1e-5;
/** The collector and the pools saw between limits, so memory counts as level within this. */
const SLACK_MB = 200;

/** The caches of plans and kernels are bounded, and a shorter run is still filling them. */
const ANSWERS_TO_FILL_CACHES = 8000;

function dot(a: Float32Array, b: Float32Array): number {
  let sum = 0;
  for (let index = 0; index < a.length; index++) sum += a[index] * b[index];
  return sum;
}

const embeddings = Array.from({ length: ROWS }, (_, row) => CORPUS.subarray(row * WIDTH, (row + 1) * WIDTH));
const lengths = embeddings.map((embedding) => Math.sqrt(dot(embedding, embedding)));
const QUERIES = Array.from({ length: 32 }, (_, seed) => {
  const values = noise(WIDTH, 1000 + seed * 7919);
  const scores = embeddings.map(
    (embedding, row) => dot(values, embedding) / lengths[row] / Math.sqrt(dot(values, values)),
  );
  return { values: [...values], scores, ranking: [...scores.keys()].sort((a, b) => scores[b] - scores[a]) };
});

function check({ scores, ranking }: (typeof QUERIES)[number], rows: number, indices: number[], found: number[]): void {
  assert.equal(new Set(indices).size, indices.length);
  let rank = 0;
  for (const [place, index] of indices.entries()) {
    while (ranking[rank] >= rows) rank++;
    const expected = scores[ranking[rank++]];
    assert(
      index < rows && Math.abs(scores[index] - expected) < TOLERANCE && Math.abs(found[place] - expected) < TOLERANCE,
      'a wrong answer',
    );
  }
}

const service = startSide<'port' | 'health', number & Health>(new URL('soak/service.ts', import.meta.url), []);
const url = `http://127.0.0.1:${await service.ask('port')}/`;
const between = drawSizes(1);
let [answers, isOver] = [0, false];

async function client(): Promise<void> {
  while (!isOver) {
    const chosen = Array.from({ length: between(1, 12) }, () => QUERIES[between(1, QUERIES.length) - 1]);
    const search: Search = { queries: chosen.map(({ values }) => values), rows: between(500, ROWS), k: between(1, 20) };
    const { indices, scores } = (await (
      await fetch(url, { method: 'POST', body: JSON.stringify(search) })
    ).json()) as Found;
    assert.equal(indices.length, chosen.length * search.k);
    for (const [at, query] of chosen.entries()) {
      const part = (list: number[]): number[] => list.slice(at * search.k, (at + 1) * search.k);
      check(query, search.rows, part(indices), part(scores));
    }
    answers++;
  }
}

async function watch(): Promise<Health[]> {
  const windows = [];
  for (let before = 0; windows.length < WINDOWS; before = answers) {
    await sleep((1000 * Number(options.seconds)) / WINDOWS);
    const health = Object.entries(await service.ask('health')).map(([name, value]) => [name, rounded(value)]);
    windows.push({ answers: answers - before, ...Object.fromEntries(health) });
  }
  isOver = true;
  return windows;
}

const [windows] = await Promise.all([watch(), ...Array.from({ length: CLIENTS }, client)]).finally(() =>
  service.stop(),
);
console.table(windows);
const peakOf = (part: Health[]): number => Math.max(...part.map(({ residentMb }) => residentMb));
const growthMb = peakOf(windows.slice(WINDOWS / 2)) - peakOf(windows.slice(0, WINDOWS / 2));
assert(growthMb < SLACK_MB || answers < ANSWERS_TO_FILL_CACHES, 'memory did not level off');
console.log(`${answers} answers, all right`);

/** What `ridgepoint run` does when given nothing: a similarity search at growing sizes, checked against plain loops. */
import { DeviceError } from '../core/errors.ts';
import type { Ridgepoint, Tensor } from '../node.ts';
import { figure, progress, table } from './output.ts';

const WIDTH = 384;
const QUERIES = 32;
const NEAREST = 10;
const CORPUS_SIZES = [100, 1_000, 10_000, 100_000];
/** Each size repeats for this long, and at least `MIN_ROUNDS` times, so that packing and placement settle. */
const MEASURE_MS = 250;
const MIN_ROUNDS = 7;
/** Plain loops are slow, so they check as few as this of the queries. */
const CHECKED_QUERIES = 4;
/** They go on for this long, so that their best time is that of optimised code. */
const LOOP_MS = 30;
/** The bound on an f32 product of unit vectors. */
const TOLERANCE = 1e-5;

interface SearchResult {
  readonly embeddings: number;
  readonly device: string;
  /** The median, from the call to the results in JavaScript arrays. */
  readonly searchMs: number;
  readonly gflops: number;
  /** Against plain loops, per query. */
  readonly speedup: number;
  readonly worstError: number;
  readonly reason: string;
}

function unitRows(api: Ridgepoint, rows: number, seed: number): Tensor<'f32'> {
  const vectors = api.randn([rows, WIDTH], { seed });
  return vectors.div(vectors.norm(-1, { keepDims: true }));
}

/** Every similarity to one query, and the largest few in order. */
function searchByLoops(corpus: Float32Array, query: Float32Array): { scores: Float64Array; best: number[] } {
  const scores = new Float64Array(corpus.length / WIDTH);
  let best: number[] = [];
  for (let row = 0; row < scores.length; row++) {
    let score = 0;
    for (let column = 0; column < WIDTH; column++) score += corpus[row * WIDTH + column] * query[column];
    scores[row] = score;
    if (!(score <= best[NEAREST - 1])) best = [...best, score].sort((a, b) => b - a).slice(0, NEAREST);
  }
  return { scores, best };
}

function check(
  corpus: Float32Array,
  queries: Float32Array,
  values: Float32Array,
  indices: Int32Array,
): { worstError: number; loopMs: number } {
  let worstError = 0;
  let loopMs = Infinity;
  const end = performance.now() + LOOP_MS;
  for (let sample = 0; sample < CHECKED_QUERIES || performance.now() < end; sample++) {
    // An odd stride reaches every query, and spreads the first few out.
    const query = (sample * (QUERIES / CHECKED_QUERIES + 1)) % QUERIES;
    const start = performance.now();
    const { scores, best } = searchByLoops(corpus, queries.subarray(query * WIDTH, (query + 1) * WIDTH));
    loopMs = Math.min(loopMs, performance.now() - start);
    // Scores are compared and not positions, since rounding may swap two that nearly tie.
    best.forEach((score, rank) => {
      const at = query * NEAREST + rank;
      worstError = Math.max(worstError, Math.abs(values[at] - score), Math.abs(scores[indices[at]] - score));
    });
  }
  if (!(worstError <= TOLERANCE)) throw new DeviceError(`the search differs from plain loops by ${worstError}`);
  return { worstError, loopMs };
}

async function searchAtSize(api: Ridgepoint, embeddings: number): Promise<SearchResult> {
  const [corpus, queries] = [unitRows(api, embeddings, 1), unitRows(api, QUERIES, 2)];
  await api.ready(corpus, queries);
  const search = async (): Promise<[Float32Array, Int32Array, Tensor]> => {
    const { values, indices } = api.scope(() => queries.matmul(corpus.T).topK(NEAREST));
    await api.ready(values, indices);
    return [await values.data(), await indices.data(), values];
  };
  const times: number[] = [];
  let last = await search();
  for (const end = performance.now() + MEASURE_MS; times.length < MIN_ROUNDS || performance.now() < end; ) {
    const start = performance.now();
    last = await search();
    times.push(performance.now() - start);
  }
  const [values, indices, tensor] = last;
  const { steps } = await tensor.explain();
  const { device, reason } = steps.find(({ ops }) => ops.includes('matmul')) ?? steps[0];
  const { worstError, loopMs } = check(await corpus.data(), await queries.data(), values, indices);
  const searchMs = times.sort((a, b) => a - b)[times.length >> 1];
  const gflops = (2 * QUERIES * embeddings * WIDTH) / searchMs / 1e6;
  return { embeddings, device, searchMs, gflops, speedup: (loopMs * QUERIES) / searchMs, worstError, reason };
}

export async function runSearches(api: Ridgepoint): Promise<SearchResult[]> {
  const results: SearchResult[] = [];
  for (const embeddings of CORPUS_SIZES) {
    progress(`searching ${figure(embeddings)} embeddings`);
    results.push(await searchAtSize(api, embeddings));
  }
  return results;
}

export function describeSearches(results: readonly SearchResult[]): string {
  const rows = results.map(({ embeddings, device, searchMs, gflops, speedup, worstError }) => [
    figure(embeddings),
    device,
    figure(searchMs),
    figure(gflops),
    `${figure(speedup)}×`,
    worstError.toExponential(1),
  ]);
  return [
    `The ${NEAREST} nearest of N random embeddings of ${WIDTH} numbers, for ${QUERIES} queries at a time.`,
    table(['N', 'device', 'ms', 'GFLOP/s', 'vs plain loops', 'worst error'], rows),
    `Plain JavaScript loops checked and timed at least ${CHECKED_QUERIES} of the queries at each size. Why each device:`,
    ...results.map(({ embeddings, device, reason }) => `  ${figure(embeddings)} on ${device}: ${reason}`),
  ].join('\n');
}

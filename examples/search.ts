/**
 * Top-k cosine search over 100,000 embeddings of 384 numbers.
 *
 *   npx tsx examples/search.ts [EMBEDDINGS.npy]
 *
 * Each query is one of the embeddings with noise added, so the search should rank that one first.
 */
import { arange, load, randn, ready, type Tensor } from 'ridgepoint';

const QUERIES = 32;
const NEAREST = 5;
const ROUNDS = 8;

function normalise(vectors: Tensor): Tensor {
  return vectors.div(vectors.norm(-1, { keepDims: true }));
}

const [path] = process.argv.slice(2);
const corpus = normalise(path ? await load(path) : randn([100_000, 384], { seed: 1 }));
const [count, width] = corpus.shape;
const sources = arange(0, QUERIES, 1, 'i32').mul(Math.floor(count / QUERIES));
const queries = normalise(corpus.take(sources, 0).add(normalise(randn([QUERIES, width], { seed: 2 }))));
await ready(corpus, queries);

async function search(): Promise<{ values: Tensor; indices: Tensor }> {
  const nearest = queries.matmul(corpus.T).topK(NEAREST);
  await ready(nearest.values, nearest.indices);
  return nearest;
}

// The first rounds compile kernels and lay the corpus out for reuse.
for (let round = 1; round < ROUNDS; round++) await search();
const start = performance.now();
const { values, indices } = await search();
const elapsedMs = performance.now() - start;

const found = await indices.slice([0, 0], [QUERIES, 1]).squeeze(1).eq(sources).sum().item();
console.log(`searched ${count} embeddings for ${QUERIES} queries in ${elapsedMs.toFixed(1)} ms`);
console.log(`${found} of ${QUERIES} queries found the embedding that they came from`);
const [rows, scores] = [await indices.data(), await values.data()];
console.log('nearest to the first query:');
for (let rank = 0; rank < NEAREST; rank++) console.log(`  row ${rows[rank]}, cosine ${scores[rank].toFixed(3)}`);

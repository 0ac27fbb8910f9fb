/** An embedding search on loopback, written as carelessly as users may: default options, and no `dispose()`. */
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { json } from 'node:stream/consumers';
import { tensor } from '../../dist/node.js';
import { serve } from '../sides.ts';
import { CORPUS, type Found, type Health, ROWS, type Search, WIDTH } from './corpus.ts';

const unit = (x) => x.div(x.norm(1, { keepDims: true }));
const corpus = await unit(tensor(CORPUS, [ROWS, WIDTH])).ready();

async function search({ queries, rows, k }: Search): Promise<Found> {
  const { values, indices } = unit(tensor(queries))
    .matmul(corpus.slice([0], [rows]).T)
    .topK(k);
  return { indices: [...(await indices.data())], scores: [...(await values.data())] };
}

const server = createServer(async (request, response) =>
  response.end(JSON.stringify(await search((await json(request)) as Search))),
);
await new Promise<void>((resolve) => server.listen(0, '127.0.0.1', resolve));
const delay = monitorEventLoopDelay({ resolution: 1 });
delay.enable();

await serve(async (question: 'port' | 'health'): Promise<number | Health> => {
  if (question === 'port') return (server.address() as AddressInfo).port;
  const health = {
    residentMb: process.memoryUsage.rss() / 1e6,
    delayP99Ms: delay.percentile(99) / 1e6,
    delayMaxMs: delay.max / 1e6,
  };
  delay.reset();
  return health;
});
server.close();
server.closeAllConnections();

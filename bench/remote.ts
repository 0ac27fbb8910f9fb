/**
 * Workers over a NATS server on loopback, each in a process of its own. Rivals take turns, and times are medians.
 *
 *   npm run build && node bench/remote.ts [--cores LISTS] [link] [scaling] [gpu]
 *
 * `link` compares a resident step and transfers with bare NATS. `scaling` compares four two-core workers with one, and
 * needs Linux and ten cores; `--cores '0 1'` makes it two workers of one core.
 * `gpu` gives a client the choice between its own `cpu` and a worker with `--gpu` (cuda).
 */
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { parseArgs } from 'node:util';
import { connect } from '@nats-io/transport-node';
import { median, noise, rounded } from './figures.ts';

const cacheDir = mkdtempSync(join(tmpdir(), 'ridgepoint-remote-'));
process.env.RIDGEPOINT_CACHE_DIR = cacheDir;
const { createRuntime } = await import('../dist/node.js');
const { killAll, startProcess, startServer, startWorkerProcess } = await import('../test/worker/processes.ts');

const { values: options, positionals: parts } = parseArgs({
  allowPositionals: true,
  options: { gpu: { type: 'string', default: 'cuda' }, cores: { type: 'string' } },
});
const TRANSFER_BYTES = 32 * 2 ** 20;
/** Bare NATS gets the best of these message sizes. */
const MESSAGE_BYTES = [2 ** 16, 2 ** 18, 2 ** 20];
const IN_FLIGHT = 16;
const TOLERANCE = 1e-4;

type Rivals = Record<string, () => Promise<unknown>>;

/** Milliseconds per call. */
async function race(rivals: Rivals, turns: number, callsPerTurn = 1): Promise<Record<string, number>> {
  const times = Object.keys(rivals).map((): number[] => []);
  for (let turn = 0; turn < turns; turn++) {
    for (const [index, work] of Object.values(rivals).entries()) {
      for (let call = 0; call < callsPerTurn; call++) {
        const start = performance.now();
        await work();
        times[index].push(performance.now() - start);
      }
    }
  }
  return Object.fromEntries(Object.keys(rivals).map((name, index) => [name, median(times[index])]));
}

function checkAgreement(expected: Float32Array, found: Float32Array): void {
  const largest = expected.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  if (!expected.every((value, at) => Math.abs(value - found[at]) <= TOLERANCE * largest))
    throw new Error('the answers differ');
}

const placesOf = async (result): Promise<string> =>
  [...new Set((await result.explain()).steps.map(({ device }) => device))].join(' ');

async function link(url: string): Promise<void> {
  const responder = fileURLToPath(new URL('remote/responder.ts', import.meta.url));
  await startProcess(process.execPath, [...process.execArgv, responder, url], 'stdout', /listening/);
  await startWorkerProcess(url, 'near', ['--device', 'cpu', '--threads', '1']);
  const bare = await connect({ servers: url });
  const api = createRuntime({ devices: ['remote:near'], remote: { servers: url } });
  const x = await api.tensor(noise(16, 1)).to('remote:near').ready();
  const trips: Rivals = {
    bare: () => bare.request('bare.0', new Uint8Array(16)),
    'step, left there': async () => (await x.add(x).ready()).dispose(),
    'step, read back': async () => {
      const sum = x.add(x);
      await sum.data();
      sum.dispose();
    },
  };
  await race(trips, 5, 300);
  const tripMs = await race(trips, 10, 100);
  for (const [name, ms] of Object.entries(tripMs))
    console.log(`round trip, ${name}: ${rounded(1000 * ms)} µs, ${rounded(ms / tripMs.bare)}× bare`);

  const values = noise(TRANSFER_BYTES / 4, 2);
  const [bytes, into] = [new Uint8Array(values.buffer), new Float32Array(values.length)];
  const stream = (size: number, isUpload: boolean) => () => {
    let sent = 0;
    const lane = async (): Promise<void> => {
      while (sent < TRANSFER_BYTES) {
        sent += size;
        const payload = isUpload ? bytes.subarray(sent - size, sent) : undefined;
        await bare.request(`bare.${isUpload ? 0 : size}`, payload, { timeout: 10_000 });
      }
    };
    return Promise.all(Array.from({ length: IN_FLIGHT }, lane));
  };
  const turns = 7;
  const sources = Array.from({ length: turns + 1 }, () => api.tensor(values));
  const stored = await api.tensor(values).neg().ready();
  const transfers: Rivals = {
    async upload() {
      const source = sources.pop();
      (await source.to('remote:near').ready()).dispose();
      source.dispose();
    },
    download: () => stored.data({ into }),
  };
  for (const [direction, ours] of Object.entries(transfers)) {
    const rivals = {
      ours,
      ...Object.fromEntries(MESSAGE_BYTES.map((size) => [size, stream(size, ours === transfers.upload)])),
    };
    await race(rivals, 1);
    const { ours: ms, ...bareMs } = await race(rivals, turns);
    const [size, bestMs] = Object.entries(bareMs).sort((a, b) => a[1] - b[1])[0];
    const rate = (time: number): string => `${rounded(TRANSFER_BYTES / time / 1000)} MB/s`;
    console.log(
      `${direction}: ${rate(ms)}, ${Math.round((100 * bestMs) / ms)}% of bare ${rate(bestMs)} in messages of ${size}`,
    );
  }
  checkAgreement(
    values.map((value) => -value),
    into,
  );
  await Promise.all([api.close(), bare.close()]);
}

function allowedCores(): number[] {
  const ranges = /Cpus_allowed_list:\s*(.*)/.exec(readFileSync('/proc/self/status', 'utf8'))[1].split(',');
  return ranges.flatMap((range) => {
    const [first, last = first] = range.split('-').map(Number);
    return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
  });
}

/** 4096 rows through ten layers, 71 GFLOP in all. The rows are new at each call, and the result is read back. */
async function scaling(url: string): Promise<void> {
  const cores =
    options.cores?.split(' ') ??
    [0, 2, 4, 6].map((first) =>
      allowedCores()
        .slice(first, first + 2)
        .join(),
    );
  // The lone worker is no member of the team, which would see its load as another client's and avoid it.
  const names = ['alone', ...cores.map((_, at) => `team${at}`)];
  const pinnedTo = (list: string): [string[], string[]] => [
    ['--device', 'cpu', '--threads', String(list.split(',').length)],
    ['taskset', '-c', list],
  ];
  // A worker measures itself as it starts, so it must not start beside the one whose cores it shares.
  await startWorkerProcess(url, names[0], ...pinnedTo(cores[0]));
  await Promise.all(cores.map((list, at) => startWorkerProcess(url, names[at + 1], ...pinnedTo(list))));
  const [rows, widths] = [4096, [256, ...new Array(9).fill(1024), 16]];
  const batch = noise(rows * widths[0], 0);
  const clients = [names.slice(0, 1), names.slice(1)].map((workers) => {
    const api = createRuntime({ devices: workers.map((name) => `remote:${name}`), remote: { servers: url } });
    const weights = widths.slice(1).map((width, layer) => {
      const values = noise(widths[layer] * width, layer + 1).map((value) => value * Math.sqrt(6 / widths[layer]));
      return api.tensor(values, [widths[layer], width]);
    });
    const client = { api, values: undefined, places: '', run };
    async function run(): Promise<void> {
      const y = api.scope(() => weights.reduce((x, w) => x.matmul(w).relu(), api.tensor(batch, [rows, widths[0]])));
      client.values = await y.data();
      client.places = await placesOf(y);
      y.dispose();
    }
    return client;
  });
  const rivals = { one: clients[0].run, team: clients[1].run };
  const first = await race(rivals, 1);
  await race(rivals, 4);
  const { one, team } = await race(rivals, 7);
  checkAgreement(clients[0].values, clients[1].values);
  console.log(
    `first batch, with the weights' upload: one worker ${rounded(first.one)} ms, ${cores.length} workers ${rounded(first.team)} ms`,
  );
  console.log(
    `batch: one worker ${rounded(one)} ms, ${cores.length} workers ${rounded(team)} ms, ${rounded(one / team)}× (${clients[1].places})`,
  );
  for (const { api } of clients) await api.close();
}

/** The same square operands at each call. Reading the whole result back loads the link, and its maximum does not. */
async function gpu(url: string): Promise<void> {
  console.log((await startWorkerProcess(url, 'gpu', ['--device', options.gpu])).match[0]);
  const runtimes = [['cpu'], ['cpu', 'remote']].map((devices) => createRuntime({ devices, remote: { servers: url } }));
  for (const size of [64, 256, 1024, 4096]) {
    const values = [1, 2].map((seed) => noise(size * size, seed));
    const operands = runtimes.map((api) => values.map((numbers) => api.tensor(numbers, [size, size])));
    for (const read of ['its row maxima', 'all of it']) {
      const [answers, places] = [[], []];
      const [alone, choosing] = operands.map(([a, b], side) => async () => {
        const y = runtimes[side].scope(() => (read === 'all of it' ? a.matmul(b) : a.matmul(b).max(1)));
        answers[side] = await y.data({ into: answers[side] });
        places[side] = await placesOf(y);
        y.dispose();
      });
      const calls = Math.max(1, Math.min(20, 2 ** 34 / size ** 3));
      await race({ alone, choosing }, 2, calls);
      await race({ choosing }, 3, calls);
      const ms = await race({ alone, choosing }, 3, calls);
      checkAgreement(answers[0], answers[1]);
      console.log(
        `product of ${size}, reading ${read}: ${places[1]} in ${rounded(ms.choosing)} ms; cpu alone ${rounded(ms.alone)} ms`,
      );
    }
    for (const tensor of operands.flat()) tensor.dispose();
  }
  console.log(JSON.stringify((await runtimes[1].environment()).network));
  for (const api of runtimes) await api.close();
}

const PARTS = { link, scaling, gpu };
try {
  for (const part of parts.length > 0 ? parts : ['link']) {
    if (!(part in PARTS)) throw new Error(`${part} is none of ${Object.keys(PARTS).join(', ')}`);
    await PARTS[part]((await startServer()).url);
    await killAll();
  }
} finally {
  await killAll();
  rmSync(cacheDir, { recursive: true, force: true });
}

/**
 * How placement answers the state of a machine with an NVIDIA card: a power budget, the `energy` strategy, and another
 * process on the card (PyTorch). Joules are the card's counter plus the host's estimate for the processor time used.
 *
 *   npm run build && node bench/conditions.ts [budget] [energy] [sharing]
 */
import { mkdtempSync, rmSync } from 'node:fs';
import { availableParallelism, tmpdir } from 'node:os';
import { join } from 'node:path';
import { createRuntime, type Tensor } from '../dist/node.js';
import { openEnergyCounter } from './card.ts';
import { noise, rounded } from './figures.ts';
import { startSide } from './sides.ts';

const CARD = 'cuda:0';
/** The library's own estimate, for a processor with no counter. */
const CORE_WATTS = { idle: 2, busy: 8 };
const BUDGET_WATTS = 300;
const STRATEGIES = ['latency', 'energy'] as const;

const isChosen = (name: string): boolean => process.argv.length === 2 || process.argv.includes(name);
const neighbour = isChosen('sharing')
  ? startSide<boolean, boolean>(new URL('conditions_load.py', import.meta.url), [])
  : undefined;
const cacheDir = mkdtempSync(join(tmpdir(), 'ridgepoint-conditions-'));
const api = createRuntime({ devices: ['cpu', CARD], cacheDir });
const counter = openEnergyCounter();
const matrix = (rows: number, columns: number): Tensor => api.tensor(noise(rows * columns, rows), [rows, columns]);

type Call = () => Promise<void>;

function productOf(a: Tensor, b: Tensor, into?: Float32Array): Call {
  return async () => {
    const product = a.matmul(b);
    await (into ? product.data({ into }) : product.ready());
    product.dispose();
  };
}

/** Gives the number of calls. */
async function repeat(call: Call, ms: number): Promise<number> {
  let calls = 0;
  for (const end = performance.now() + ms; calls < 1 || performance.now() < end; calls++) await call();
  return calls;
}

/** Gives the share of the steps that ran on the card meanwhile. */
async function shareOnCard(work: () => Promise<unknown>): Promise<number> {
  const before = api.stats();
  await work();
  const { devices, operations } = api.stats();
  return (devices[CARD].operations - before.devices[CARD].operations) / (operations - before.operations);
}

/** From one step of the card's counter to another. */
async function meter(call: Call, ms: number) {
  let calls = 0;
  const nextStep = async () => {
    const last = counter();
    let cardJoules = last;
    for (; cardJoules === last; cardJoules = counter()) calls += await repeat(call, 8);
    const { user, system } = process.cpuUsage();
    return { calls, cardJoules, seconds: performance.now() / 1000, coreSeconds: (user + system) / 1e6 };
  };
  const from = await nextStep();
  calls += await repeat(call, ms);
  const to = await nextStep();
  const rise = (name: keyof typeof to): number => to[name] - from[name];
  const hostJoules =
    CORE_WATTS.idle * availableParallelism() * rise('seconds') +
    (CORE_WATTS.busy - CORE_WATTS.idle) * rise('coreSeconds');
  return { calls: rise('calls'), seconds: rise('seconds'), cardJoules: rise('cardJoules'), hostJoules };
}

/** First, so that the card's draw is not known when the budget begins. */
async function budget(): Promise<void> {
  api.configure({ powerBudgetWatts: BUDGET_WATTS });
  const call = productOf(matrix(4096, 4096), matrix(4096, 4096));
  await call();
  for (const label of ['first', 'next', 'last']) {
    const { calls, seconds, cardJoules, hostJoules } = await meter(call, 1800);
    const [card, host, rate] = [cardJoules, hostJoules, calls].map((amount) => rounded(amount / seconds));
    console.log(
      `budget of ${BUDGET_WATTS} W, ${label} 2 s: card ${card} W + host ${host} W, ${rate} products a second`,
    );
  }
  api.configure({ powerBudgetWatts: undefined });
}

/** Each grows with `size` on the processor, and hardly on the card. */
const FAMILIES: Record<string, (size: number) => [Tensor, Tensor, Float32Array?]> = {
  'N×256×256 products, left on the device': (size) => [matrix(size, 256), matrix(256, 256)],
  '1024×N×1024 products, read back': (size) => [matrix(1024, size), matrix(size, 1024), new Float32Array(2 ** 20)],
};
const SIZES = Array.from({ length: 15 }, (_, step) => 8 * Math.round(2 * 2 ** (step / 3)));

/** Finds the sizes that the two strategies place differently, and meters the middle one. */
async function energy(): Promise<void> {
  for (const [family, operandsOf] of Object.entries(FAMILIES)) {
    const differing: [number, Call][] = [];
    for (const size of new Set(SIZES)) {
      const [a, b, into] = operandsOf(size);
      const cells = [];
      for (const device of ['cpu', CARD]) {
        const pinned = productOf(a.to(device), b.to(device), into);
        for (let call = 0; call < 5; call++) await pinned();
        cells.push(`${device} ${rounded(20_000 / (await repeat(pinned, 20)))} µs`);
      }
      const call = productOf(a, b, into);
      const shares: number[] = [];
      for (const strategy of STRATEGIES) {
        api.configure({ strategy });
        await repeat(call, 15);
        shares.push(await shareOnCard(() => repeat(call, 10)));
        cells.push(`${strategy} ${Math.round(100 * shares[shares.length - 1])}% on the card`);
      }
      console.log(`${family}, N = ${size}: ${cells.join(', ')}`);
      if (Math.abs(shares[0] - shares[1]) > 0.5) differing.push([size, call]);
    }
    if (differing.length === 0) continue;
    const [size, call] = differing[(differing.length - 1) >> 1];
    for (const strategy of [...STRATEGIES, ...STRATEGIES]) {
      api.configure({ strategy });
      const share = await shareOnCard(async () => {
        const { calls, seconds, cardJoules, hostJoules } = await meter(call, 700);
        const [ms, card, host] = [seconds, cardJoules, hostJoules].map((amount) => (1000 * amount) / calls);
        const figures = `${rounded(ms)} ms, ${rounded(card + host)} mJ (card ${rounded(card)}, host ${rounded(host)})`;
        process.stdout.write(`N = ${size} for ${strategy}: ${figures} a call`);
      });
      console.log(`, ${Math.round(100 * share)}% on the card`);
    }
  }
  api.configure({ strategy: undefined });
}

async function sharing(): Promise<void> {
  const call = productOf(matrix(512, 512), matrix(512, 512));
  await neighbour?.ask(false);
  await repeat(call, 400);
  console.log(`alone: ${Math.round(100 * (await shareOnCard(() => repeat(call, 100))))}% on the card`);
  for (const isLoaded of [true, false]) {
    await neighbour?.ask(isLoaded);
    const start = performance.now();
    let settledMs = 0;
    const shares: number[] = [];
    while (performance.now() - start < 3000) {
      const share = await shareOnCard(() => repeat(call, 100));
      if (isLoaded ? share > 0.1 : share < 0.9) settledMs = performance.now() - start;
      shares.push(Math.round(100 * share));
    }
    const move = isLoaded ? 'loaded: work has left the card' : 'free again: work is back';
    console.log(`${move} by ${Math.round(settledMs) || 100} ms (% on the card, each 100 ms: ${shares.join(' ')})`);
  }
}

try {
  for (const check of [budget, energy, sharing]) if (isChosen(check.name)) await check();
} finally {
  await Promise.all([api.close(), neighbour?.stop()]);
  rmSync(cacheDir, { recursive: true });
}

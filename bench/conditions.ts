/**
 * How placement answers the state of a machine with an NVIDIA card: a power budget, the `energy` strategy, and another
 * process on the card (PyTorch). Joules are the card's counter plus the host's estimate for the processor time used.
 *
 *   npm run build && node bench/conditions.ts [budget] [sharing] [energy]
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
  '512×N×512 products, read back': (size) => [matrix(512, size), matrix(size, 512), new Float32Array(512 * 512)],
  'N×256×256 products, left on the device': (size) => [matrix(size, 256), matrix(256, 256)],
};
const SIZES = [16, 24, 32, 40, 48, 64, 80, 96, 112, 128, 144, 168, 192, 224, 256, 320];

/** Runs the product on each device and for each strategy, and says whether the strategies place it differently. */
async function differs(label: string, [a, b, into]: [Tensor, Tensor, Float32Array?]): Promise<boolean> {
  const cells = [];
  for (const device of ['cpu', CARD]) {
    const pinned = productOf(a.to(device), b.to(device), into);
    for (let call = 0; call < 5; call++) await pinned();
    cells.push(`${device} ${rounded(20_000 / (await repeat(pinned, 20)))} µs`);
  }
  const shares: number[] = [];
  for (const strategy of STRATEGIES) {
    api.configure({ strategy });
    await repeat(productOf(a, b, into), 15);
    shares.push(await shareOnCard(() => repeat(productOf(a, b, into), 10)));
    cells.push(`${strategy} ${Math.round(100 * shares[shares.length - 1])}% on the card`);
  }
  const product = a.matmul(b);
  await (into ? product.data({ into }) : product.ready());
  const [{ reason, predictedJoules, alternatives }] = (await product.explain()).steps;
  const predicted = [predictedJoules, alternatives[0].predictedJoules ?? 0].map((joules) => rounded(1000 * joules));
  console.log(`${label}: ${cells.join(', ')} (${reason}; kernels ${predicted.join(' against ')} mJ)`);
  return Math.abs(shares[0] - shares[1]) > 0.5;
}

async function compareStrategies(label: string, call: Call): Promise<void> {
  for (const strategy of [...STRATEGIES, ...STRATEGIES]) {
    api.configure({ strategy });
    let figures = '';
    const share = await shareOnCard(async () => {
      const { calls, seconds, cardJoules, hostJoules } = await meter(call, 450);
      const [ms, card, host] = [seconds, cardJoules, hostJoules].map((amount) => (1000 * amount) / calls);
      figures = `${rounded(ms)} ms, ${rounded(card + host)} mJ (card ${rounded(card)}, host ${rounded(host)})`;
    });
    console.log(`${label}, for ${strategy}: ${figures} a call, ${Math.round(100 * share)}% on the card`);
  }
}

/** Meters the least, the middle and the greatest size that the two strategies place differently. */
async function energy(): Promise<void> {
  for (const [family, operandsOf] of Object.entries(FAMILIES)) {
    const differing: [string, Call][] = [];
    for (const size of SIZES) {
      const [label, operands] = [`${family}, N = ${size}`, operandsOf(size)];
      if (await differs(label, operands)) differing.push([label, productOf(...operands)]);
    }
    const metered = [0, differing.length >> 1, differing.length - 1];
    for (const [index, [label, call]] of differing.entries())
      if (metered.includes(index)) await compareStrategies(label, call);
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
  for (const check of [budget, sharing, energy]) if (isChosen(check.name)) await check();
} finally {
  await Promise.all([api.close(), neighbour?.stop()]);
  rmSync(cacheDir, { recursive: true });
}

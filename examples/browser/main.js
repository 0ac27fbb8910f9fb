// Run with: npm run build && npx vite examples/browser
import { configure, DeviceUnavailableError, devices, plan, tensor } from 'ridgepoint';
import { createChart, formatMs } from './chart.js';

const SIZES = [8, 16, 32, 64, 128, 256, 512, 1024, 2048];
/** A device is not given a larger size once one product takes this long. */
const SLOWEST_MS = 50;
const ROUNDS = 4;
/** A page's clock is coarse, so short calls are repeated for this long. */
const ROUND_MS = 10;

const status = document.querySelector('#status');

function append(parent, tag, text = '') {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

async function findDevices() {
  const found = [];
  for (const id of ['wasm', 'webgpu:0']) {
    try {
      await tensor([1]).to(id).add(1).data();
      found.push(id);
    } catch (error) {
      if (!(error instanceof DeviceUnavailableError)) throw error;
      append(document.querySelector('#devices'), 'li', error.message);
    }
  }
  configure({ devices: found });
  for (const { id, name } of await devices()) append(document.querySelector('#devices'), 'li', `${id}: ${name}`);
  return found;
}

/** The time from arrays to an array, in the best of a few rounds after a first call that compiles. */
async function measure(device, values, size) {
  const multiply = () => {
    const [a, b] = [0, 1].map(() => tensor(values, [size, size]).to(device));
    return a.matmul(b).data();
  };
  await multiply();
  let bestMs = Infinity;
  for (let round = 0; round < ROUNDS; round++) {
    const start = performance.now();
    let calls = 0;
    for (; performance.now() - start < ROUND_MS; calls++) await multiply();
    bestMs = Math.min(bestMs, (performance.now() - start) / calls);
  }
  return bestMs;
}

async function main() {
  // Tuning in the background would compete with the measurements.
  configure({ tuning: 'off' });
  const ids = await findDevices();
  const draw = createChart(document.querySelector('#chart'), ids);
  const rows = [];
  for (const size of SIZES) {
    const isWorthTiming = (_, at) => rows.length === 0 || (rows.at(-1).times[at] ?? Infinity) < SLOWEST_MS;
    if (!ids.some(isWorthTiming)) break;
    status.textContent = `Measuring ${size} × ${size}…`;
    const values = Float32Array.from({ length: size * size }, Math.random);
    const times = [];
    for (const [at, device] of ids.entries())
      times.push(isWorthTiming(device, at) ? await measure(device, values, size) : null);
    const { steps } = await plan(tensor(values, [size, size]).matmul(tensor(values, [size, size])));
    const [choice] = steps;
    rows.push({ size, times, choice });
    const row = append(document.querySelector('#steps tbody'), 'tr');
    for (const text of [size, choice.device, formatMs(choice.predictedMs), choice.reason]) append(row, 'td', text);
    draw(rows, flipsIn(rows));
  }
  const flips = flipsIn(rows).map(
    ({ below, above }) => `to ${above.choice.device} between ${below.size} and ${above.size}`,
  );
  status.textContent =
    flips.length > 0
      ? `Done. The choice flips ${flips.join(', and ')}.`
      : `Done. Every size goes to ${rows[0].choice.device}.`;
}

function flipsIn(rows) {
  const pairs = rows.slice(1).map((above, at) => ({ below: rows[at], above }));
  return pairs.filter(({ below, above }) => below.choice.device !== above.choice.device);
}

main().catch((error) => {
  status.textContent = `Failed: ${error.message}`;
});

/**
 * Checks the monitor against an NVIDIA card's own tools, and measures what it costs. On `cpu` there is only the cost.
 *
 *   npm run build && node bench/monitoring.ts [--device cuda:0] [energy] [cost] [commands]
 */
import { execFile } from 'node:child_process';
import { mkdtempSync, rmSync, statSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseArgs, promisify } from 'node:util';
import { createRuntime, type Environment } from '../dist/node.js';
import { askSmi, openEnergyCounter } from './card.ts';
import { median, rounded } from './figures.ts';

const { values: options, positionals: chosen } = parseArgs({
  allowPositionals: true,
  options: { device: { type: 'string', default: 'cuda:0' } },
});
const { device } = options;
const isCard = device !== 'cpu';
const LOAD_MS = 5000;
const SAMPLING_INTERVAL_MS = 500;
const TURN_MS = 100;
const TURNS = 9;
const MIB = 2 ** 20;

const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-monitoring-'));
const api = createRuntime({ devices: [device], cacheDir: folder, tuning: 'off' });

/** Gives a function that multiplies until it is told to stop, and says how long a call took. */
async function products(size: number) {
  const [a, b] = [1, 2].map((seed) => api.randn([size, size], { seed }));
  const runUntil = async (isDone: (ms: number) => boolean) => {
    const start = performance.now();
    let calls = 0;
    do {
      const product = a.matmul(b);
      await product.ready();
      product.dispose();
      calls++;
    } while (calls < 5 || !isDone(performance.now() - start));
    return { calls, ms: performance.now() - start };
  };
  await runUntil((ms) => ms > TURN_MS);
  return runUntil;
}

const FIELDS: Record<string, (gpu: Environment['gpus'][number]) => unknown> = {
  name: (gpu) => gpu.name,
  'utilization.gpu': (gpu) => gpu.utilization && 100 * gpu.utilization,
  'memory.total': (gpu) => gpu.memory && gpu.memory.totalBytes / MIB,
  'memory.used': (gpu) => gpu.memory && gpu.memory.usedBytes / MIB,
  'temperature.gpu': (gpu) => gpu.temperatureC,
  'power.draw': (gpu) => gpu.watts,
  'enforced.power.limit': (gpu) => gpu.limitWatts,
  'clocks.sm': (gpu) => gpu.clockMHz,
  'clocks.mem': (gpu) => gpu.memoryClockMHz,
  pstate: (gpu) => gpu.powerState,
  'clocks_throttle_reasons.sw_power_cap': (gpu) => gpu.powerThrottled,
  'clocks_throttle_reasons.sw_thermal_slowdown': (gpu) => gpu.thermalThrottled,
};

async function compareReadings(when: string): Promise<void> {
  const theirs = await askSmi(Object.keys(FIELDS));
  const [gpu] = (await api.environment()).gpus;
  const rows = Object.entries(FIELDS).map(([name, read], index) => [
    `${name} ${when}`,
    { ridgepoint: read(gpu), 'nvidia-smi': theirs[index] },
  ]);
  console.table(Object.fromEntries(rows));
}

/** With no profile, so `stats()` knows only what it learns during the load. */
async function energy(): Promise<void> {
  if (!isCard) return;
  const counter = openEnergyCounter();
  await compareReadings('at rest');
  const runUntil = await products(4096);
  const mark = async () => ({
    'environment()': (await api.environment()).gpus[0].energyJoules as number,
    'stats()': api.stats().devices[device].joules,
    counter: counter(),
  });
  const before = await mark();
  const comparison = sleep(0.6 * LOAD_MS).then(() => compareReadings('under load'));
  await runUntil((ms) => ms > LOAD_MS);
  const after = await mark();
  await comparison;
  for (const name of Object.keys(after) as (keyof typeof after)[]) {
    const joules = after[name] - before[name];
    const ratio = joules / (after.counter - before.counter);
    console.log(`energy of a 5 s load by ${name}: ${rounded(joules)} J, ${rounded(ratio)} of the counter's`);
  }
  for (const { type, reason } of api.eventHistory()) console.log(`event ${type}: ${reason}`);
}

/** Turns with a reading alternate with turns without, which shows the time that one reading takes from the work. */
async function cost(): Promise<void> {
  for (const size of isCard ? [4096, 256] : [512, 64]) {
    const runUntil = await products(size);
    await api.environment();
    const lostMs: number[] = [];
    while (lostMs.length < TURNS) {
      const plain = await runUntil((ms) => ms > TURN_MS);
      let isRead = false;
      void api.environment().then(() => {
        isRead = true;
      });
      const watched = await runUntil((ms) => isRead && ms > TURN_MS / 2);
      lostMs.push(watched.ms - (watched.calls * plain.ms) / plain.calls);
    }
    const share = (100 * median(lostMs)) / SAMPLING_INTERVAL_MS;
    const turns = lostMs.map(rounded).join(' ');
    console.log(`monitoring costs ${rounded(share)}% of a loop of ${size} products (ms lost per reading: ${turns})`);
  }
}

async function commands(): Promise<void> {
  await api.close();
  const env = { ...process.env, RIDGEPOINT_CACHE_DIR: folder, RIDGEPOINT_DEVICES: isCard ? `cpu,${device}` : device };
  const page = join(process.env.OUT ?? folder, 'report.html');
  for (const line of [
    'top --json',
    'devices',
    `bench matmul 2048 --device ${device}`,
    `report --duration 10 -o ${page}`,
  ]) {
    const start = performance.now();
    const { stdout } = await promisify(execFile)(process.execPath, ['dist/cli.js', ...line.split(' ')], { env });
    const text = line.includes('--json') ? JSON.stringify(JSON.parse(stdout)) : stdout.trim();
    console.log(`ridgepoint ${line}: ${rounded((performance.now() - start) / 1000)} s\n${text}`);
  }
  console.log(`the report has ${statSync(page).size} bytes`);
}

try {
  for (const check of [energy, cost, commands]) if (chosen.length === 0 || chosen.includes(check.name)) await check();
} finally {
  await api.close();
  rmSync(folder, { recursive: true });
}

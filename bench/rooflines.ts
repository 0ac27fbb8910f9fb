/**
 * Every kind of operation, by dtype and layout, as a share of the device's measured roofline, worst first. The time is
 * from the call until the result is ready on the device. `docs/rooflines.md` gives the method.
 *
 *   node bench/rooflines.ts [--device ID] [--side N]... [--rounds N] [--worst N] [--files] [PATTERN OF NAMES...]
 */
import { parseArgs } from 'node:util';
import { BYTES, DTYPES, type DType } from '../src/core/dtype.ts';
import { nodePlatform } from '../src/node-platform.ts';
import { runtimeFunctions } from '../src/runtime/api.ts';
import { Runtime } from '../src/runtime/runtime.ts';
import type { Tensor } from '../src/runtime/tensor.ts';
import { bandwidthAt, type Profile, peakFlops } from '../src/tune/profile.ts';
import { median, rounded } from './figures.ts';
import { conversionFlops, functionFlops } from './rooflines/arithmetic.ts';
import { CASES, type Case, type Operands } from './rooflines/cases.ts';
import { type Timing, timeFiles } from './rooflines/files.ts';

const { values: options, positionals: patterns } = parseArgs({
  allowPositionals: true,
  options: {
    device: { type: 'string', default: 'cpu' },
    side: { type: 'string', multiple: true, default: ['7', '251', '2039'] },
    rounds: { type: 'string', default: '2' },
    worst: { type: 'string', default: '30' },
    files: { type: 'boolean', default: false },
  },
});
/** Each round repeats a case at least this often, and for this long. */
const REPEATS = 5;
const MIN_MS = 2;
/** Drivers compile this many kernels side by side. */
const COMPILED_TOGETHER = 12;

const runtime = new Runtime(nodePlatform, {}, { devices: [options.device], tuning: 'off' });
const api = runtimeFunctions(runtime);
const [seat] = await runtime.engine.openAll();
const { kind } = seat.device.info;
const nativeHalf = kind !== 'wasm' && kind !== 'webgpu';
const dialect = { indexBits: 32, fusedMultiplyAdd: true, nativeHalf, nativeBfloat: kind === 'cuda' } as const;
const profiles: Profile[] = [];

interface Measured {
  readonly ms: number;
  readonly bytes: number;
  readonly flops: number;
  /** The dtype whose peak applies. */
  readonly unit: DType;
}

function workOf({ maths, reads = 1, isProduct }: Case, x: Tensor, result: Tensor): Omit<Measured, 'ms'> {
  const bytes = reads * x.size * BYTES[x.dtype] + result.size * BYTES[result.dtype];
  if (isProduct) return { bytes, flops: 2 * result.size * x.shape[1], unit: x.dtype };
  const unit = x.dtype === 'f64' ? 'f64' : 'f32';
  if (maths.length === 0) return { bytes, flops: 0, unit };
  const loading = reads * conversionFlops(dialect, x.dtype).load;
  const each = maths.reduce((sum, op) => sum + functionFlops(dialect, op, x.dtype), loading);
  // The lanes of a register hold four times as many bytes as floats.
  const packing = BYTES[x.dtype] === 1 ? 1 / 4 : 1;
  return { bytes, flops: x.size * each * packing + result.size * conversionFlops(dialect, result.dtype).store, unit };
}

/** The least time that any of the device's profiles allows. */
function floorMs({ bytes, flops, unit }: Measured): number {
  const best = (read: (profile: Profile) => number): number => Math.max(...profiles.map(read));
  const seconds = Math.max(
    bytes / best((each) => bandwidthAt(each, bytes)),
    flops / best((each) => peakFlops(each, unit)),
  );
  return 1000 * seconds + Math.min(...profiles.map(({ launchMs, finishMs }) => launchMs + finishMs));
}

async function measure(side: number, dtype: DType, found: Map<string, Measured>): Promise<void> {
  const chosen = CASES.filter(({ dtypes }) => dtypes.includes(dtype))
    .flatMap((each) => ['', '.T'].map((view) => ({ ...each, view, label: `${each.name} ${dtype}${view}` })))
    .filter(({ label }) => patterns.length === 0 || patterns.some((pattern) => new RegExp(pattern).test(label)));
  if (chosen.length === 0) return;
  const draw = (rows: number, seed: number): Promise<Tensor> => {
    const unit = api.rand([rows, side], { seed });
    const values = dtype === 'bool' ? unit.lt(0.5) : unit.mul(dtype === 'u8' || dtype === 'i32' ? 255 : 4).add(0.5);
    return values.cast(dtype).ready();
  };
  const [x, other, row] = [await draw(side, 1), await draw(side, 2), await draw(1, 3)];
  const order = await api.rand([side], { seed: 4 }).mul(side).cast('i32').ready();
  const run = ({ call, view }: (typeof chosen)[number]): Promise<Tensor> =>
    api
      .scope(() =>
        call({ x: view ? x.T : x, other, row, order, concat: api.concat, where: api.where } satisfies Operands),
      )
      .ready();
  const together = seat.device.info.chip === 'host' ? 1 : COMPILED_TOGETHER;
  for (let first = 0; first < chosen.length; first += together) {
    const batch = chosen.slice(first, first + together);
    for (const result of await Promise.all(batch.map(run))) result.dispose();
    for (const each of batch) {
      let best = found.get(each.label);
      for (let repeat = 0, end = performance.now() + MIN_MS; repeat < REPEATS || performance.now() < end; repeat++) {
        const start = performance.now();
        const result = await run(each);
        const ms = performance.now() - start;
        if (!best || ms < best.ms) best = { ...(best ?? workOf(each, x, result)), ms };
        result.dispose();
      }
      found.set(each.label, best as Measured);
    }
  }
  for (const tensor of [x, other, row, order]) tensor.dispose();
}

function report(title: string, timings: ReadonlyMap<string, Timing>): void {
  const rows = [...timings]
    .map(([name, { ms, floorMs, bytes }]) => ({
      case: name,
      ms: rounded(ms),
      'GB/s': rounded(bytes / ms / 1e6),
      share: rounded(floorMs / ms),
    }))
    .sort((a, b) => a.share - b.share);
  console.table(rows.slice(0, Number(options.worst)));
  const shares = rows.map(({ share }) => share);
  const under = shares.filter((share) => share < 0.5).length;
  const typicalMs = median(rows.map(({ ms }) => ms));
  console.log(
    `${title}: ${under} of ${rows.length} cases are under half of the roofline; the median share is ${median(shares)} and time ${typicalMs} ms`,
  );
}

if (options.files) report(`${seat.id}, files`, await timeFiles(options.device));
for (const side of options.files ? [] : options.side.map(Number)) {
  const found = new Map<string, Measured>();
  for (let round = 0; round < Number(options.rounds); round++) {
    if (profiles.length <= round) {
      await runtime.engine.tuner.profile(seat, 'full');
      profiles.push(seat.profile);
    }
    for (const dtype of DTYPES)
      if (dtype !== 'f64' || seat.profile.flopsPerSecond.f64) await measure(side, dtype, found);
  }
  report(
    `${seat.id}, side ${side}`,
    new Map([...found].map(([name, each]) => [name, { ...each, floorMs: floorMs(each) }])),
  );
}
await api.close();

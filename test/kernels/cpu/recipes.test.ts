import { afterAll, describe, expect, test } from 'vitest';
import { openCpu } from '../../../src/devices/cpu/open.ts';
import type { Device } from '../../../src/devices/device.ts';
import { openWasm } from '../../../src/devices/wasm/open.ts';
import type { Formula, Step } from '../../../src/graph/step.ts';
import { cpuRecipes } from '../../../src/kernels/cpu/recipes.ts';
import { candidateName } from '../../../src/kernels/program.ts';
import type { CpuTarget } from '../../../src/kernels/target.ts';
import { guarded } from '../../devices/cpu/guard-pages.ts';
import { CASES } from './cases.ts';
import { base, mapStep, mismatch, run, seeded } from './steps.ts';

const SEEDS = 16;
const hasNativeCode = process.arch === 'x64' && process.platform !== 'win32';
/** With tiny caches, small cases take the paths of large ones: staged tiles, streaming stores, staged rows. */
const withTinyCaches = (cpu: Device & { target: CpuTarget }): Device => ({
  ...guarded(cpu),
  candidates: (step) => cpuRecipes(step, { ...cpu.target, cacheBytes: [512, 2048, 16_384] }),
});
const devices = [...(await openWasm({})), ...(hasNativeCode ? (await openCpu({})).map(withTinyCaches) : [])];
afterAll(() => Promise.all(devices.map((device) => device.close())));

const load = (strides: number[]) => ({ kind: 'load', dtype: 'f32', input: 0, strides, offset: 0 }) as const;

function sumStep(rows: number, length: number, strides = [length, 1]): Step {
  const formula: Formula = [load(strides), { kind: 'reduce', op: 'sum', args: [0], dtype: 'f32' }];
  const common = base([{ dtype: 'f32', length: rows * length }], { dtype: 'f32', length: rows });
  return { kind: 'reduce', ...common, outer: [rows], inner: [length], formula, perElement: false };
}

const copyStep = (shape: number[], strides: number[]) =>
  mapStep(shape, [load(strides)], [{ dtype: 'f32', length: shape.reduce((a, b) => a * b) }]);

describe.each(devices.map((device) => [device.info.id, device] as const))('on %s', (_, device) => {
  test.each(Object.entries(CASES))(
    '%s matches plain loops under any schedule',
    { timeout: 60_000 },
    async (_, make) => {
      for (let seed = 0; seed < SEEDS; seed++) {
        const random = seeded(seed);
        const made = make(random);
        const candidates = [...device.candidates(made.step)];
        for (const candidate of new Set([candidates[0], random.of(candidates)])) {
          expect(
            mismatch(await run(device, made, candidate), made),
            `seed ${seed}, ${candidateName(candidate)}`,
          ).toBeUndefined();
        }
      }
    },
  );

  test('transposes a matrix whose last tiles are narrower than a vector', async () => {
    const [rows, columns] = [513, 770];
    const data = Array.from({ length: rows * columns }, (_, at) => at);
    const expected = data.map((at) => (at % columns) * rows + Math.floor(at / columns));
    const made = { step: copyStep([rows, columns], [1, rows]), inputs: [data], expected };
    for (const candidate of [...device.candidates(made.step)].slice(0, 3)) {
      expect(mismatch(await run(device, made, candidate), made), candidateName(candidate)).toBeUndefined();
    }
  });

  test.each([
    [1, 3_000_001, [0, 1]],
    [5, 600_001, [1, 5]],
  ])('sums %i rows of %i equal terms without drifting', async (rows, length, strides) => {
    const made = {
      step: sumStep(rows, length, strides),
      inputs: [Array(rows * length).fill(0.1)],
      expected: Array(rows).fill(Math.fround(0.1) * length),
      tolerance: 2e-6,
    };
    const [candidate] = device.candidates(made.step);
    expect(mismatch(await run(device, made, candidate), made)).toBeUndefined();
  });
});

describe('default programs', () => {
  const target: CpuTarget = {
    indexBits: 64,
    fusedMultiplyAdd: true,
    nativeHalf: true,
    vectorBytes: 64,
    vectorRegisters: 32,
    cacheBytes: [2 ** 15, 2 ** 20, 2 ** 25],
    threads: 16,
  };
  const programOf = (step: Step, threads = target.threads) => {
    const [recipe] = cpuRecipes(step, { ...target, threads });
    return recipe.program();
  };

  test('run a tiny step as one task, with no scratch', () => {
    for (const step of [copyStep([4], [1]), copyStep([9, 7], [1, 9]), sumStep(1, 1000), sumStep(20, 50, [1, 20])]) {
      expect(programOf(step)).toMatchObject({ launches: [{ groups: [1], threads: 1 }], scratch: [] });
    }
  });

  test('cut a sum in the same places for any number of threads', () => {
    const cuts = (threads: number) =>
      programOf(sumStep(3, 5_000_001), threads).launches.map((launch) => [launch.key, launch.arguments, launch.groups]);
    expect(cuts(1).length).toBeGreaterThan(1);
    expect(cuts(1)).toEqual(cuts(16));
  });

  test('share kernels among shapes', () => {
    const keyOf = (step: Step) => programOf(step).launches[0].key;
    expect(keyOf(copyStep([1_000_003], [1]))).toBe(keyOf(copyStep([200_000], [1])));
    expect(keyOf(sumStep(700, 1001))).toBe(keyOf(sumStep(1300, 768)));
  });
});

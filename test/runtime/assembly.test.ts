/** Work that runs in parts gives the same answers. Small memories force the cuts. */
import fc from 'fast-check';
import { afterEach, describe, expect, it, vi } from 'vitest';
import { checkStep } from '../../src/graph/check/step.ts';
import { cutPlan } from '../../src/graph/cut-plan.ts';
import { sample } from '../conformance/inputs.ts';
import { caseOf, programs } from '../conformance/programs.ts';
import { EFFORT, SEED } from '../conformance/settings.ts';
import { oracle } from '../oracle/reference.ts';
import { altered, start } from './harness.ts';

/** Cuts that the planner is made to apply to every step that allows them, and the kind of each part that it made. */
const forced = vi.hoisted(() => ({ cuts: [], kinds: [] }));
vi.mock('../../src/graph/plan.ts', async (original) => {
  const { makePlan } = await original();
  return {
    *makePlan(...args) {
      let plan = yield* makePlan(...args);
      for (const cut of forced.cuts) plan = cutPlan(plan, { ...cut, seeds: [...plan.steps.keys()] }) ?? plan;
      forced.kinds.push(...plan.steps.filter(({ share }) => share).map(({ step }) => step.kind));
      for (const { step } of plan.steps) checkStep(step);
      return plan;
    },
  };
});
afterEach(() => void Object.assign(forced, { cuts: [], kinds: [] }));

async function check(runtime, inputs, compute, uses = 1) {
  const expected = [compute(...inputs, oracle)].flat();
  const stored = inputs.map(({ values, shape, dtype }) => runtime.tensor(values, shape, dtype));
  for (let use = 0; use < uses; use++) {
    for (const [at, result] of [compute(...stored, runtime)].flat().entries())
      expect(expected[at].mismatch(await result.data())).toBeUndefined();
  }
}

const inputsOf = (...shapes: number[][]) => shapes.map((shape, seed) => sample(shape, 'f32', 'normal', seed));
const [ROWS, COLUMNS] = ['rows', 'columns'].map((direction) => ({ direction, ways: 3 }));

describe('steps that are cut', () => {
  it('match the oracle on random graphs', async () => {
    const cut = fc.record({
      direction: fc.constantFrom('rows', 'rows', 'columns'),
      ways: fc.integer({ min: 2, max: 3 }),
    });
    const property = fc.asyncProperty(
      fc.record(programs),
      fc.array(cut, { minLength: 1, maxLength: 2 }),
      (program, cuts) => {
        forced.cuts = cuts;
        return check(start({ threads: 1 }), ...caseOf(program));
      },
    );
    await fc.assert(property, { seed: SEED, numRuns: 25 * EFFORT, includeErrorInReport: true });
    expect(forced.kinds.length).toBeGreaterThan(50);
  });

  it.each([[[ROWS]], [[COLUMNS]], [[COLUMNS, ROWS]]])('match it on layers with kept slices, under %j', async (cuts) => {
    forced.cuts = cuts;
    const layers = (image, filter, bias, w) => {
      const features = image.conv2d(filter, { bias, padding: 1 }).relu().maxPool2d(2).reshape([4, -1]);
      return [
        features
          .matmul(w)
          .add(w.slice([1, 0], [2, 7]))
          .softmax(),
        w.T.matmul(w),
        w.topK(2).values,
      ];
    };
    await check(start({ threads: 1 }), inputsOf([4, 2, 6, 6], [5, 2, 3, 3], [5], [45, 7]), layers, 4);
    expect(forced.kinds).toEqual(expect.arrayContaining(['conv', 'matmul']));
  });
});

it.each([3, 1])('cuts attention with merged heads over a batch of %i', async (batch) => {
  forced.cuts = [ROWS];
  const attend = (x) => {
    const headsAt = (first: number) => x.slice([0, 0, first], [batch, 36, first + 24]).reshape([batch, 36, 3, 8]);
    const [q, k, v] = [0, 24, 48].map((first) => headsAt(first).transpose([0, 2, 1, 3]));
    return q.matmul(k.T).softmax().matmul(v).transpose([0, 2, 1, 3]).reshape([batch, 36, 24]);
  };
  await check(start({ threads: 1 }), inputsOf([batch, 36, 72]), attend);
  expect(forced.kinds).toContain('attention');
});

describe('a device with too little memory', () => {
  const LIMIT = 2 ** 17;
  const small = () => start({ devices: ['wasm'], threads: 1, memoryLimit: { wasm: LIMIT } });

  it.each([
    ['a tall product', inputsOf([700, 64], [64, 20]), (x, w) => x.matmul(w).tanh()],
    ['a wide product', inputsOf([3, 64], [64, 700]), (x, w) => x.matmul(w)],
    ['a product of two operands that are too large', inputsOf([140, 256], [256, 130]), (x, w) => x.matmul(w)],
    ['a batch of images', inputsOf([40, 3, 20, 20], [4, 3, 3, 3]), (x, w) => x.conv2d(w).mean([2, 3])],
    ['rows', inputsOf([300, 200]), (x) => x.softmax()],
  ])('runs %s in tiles', async (_, inputs, compute) => {
    const runtime = small();
    await check(runtime, inputs, compute);
    const { space } = runtime.engine.fleet.find('wasm');
    expect(space.peakBytes).toBeLessThanOrEqual(LIMIT);
    expect(runtime.engine.history.count).toBeGreaterThan(1);
  });

  it('names work that cannot be cut, and works afterwards', async () => {
    const { tensor } = small();
    await expect(tensor(new Float32Array(LIMIT)).sum().item()).rejects.toMatchObject({ code: 'OUT_OF_MEMORY' });
    expect(await tensor([1, 2]).sum().item()).toBe(3);
  });

  it('leaves nothing behind, after a success or a failure in the third tile', async () => {
    let launches = 0;
    const failing = ({ launch }) => ({
      launch(...args) {
        if (++launches === 3) throw new RangeError('the third tile');
        return launch(...args);
      },
    });
    const runtime = start(
      { devices: ['wasm'], threads: 1, memoryLimit: { wasm: LIMIT } },
      { wasm: altered('wasm', failing) },
    );
    const x = runtime.tensor(new Float32Array(LIMIT).fill(-1));
    const y = x.abs();
    await expect(y.data()).rejects.toThrow('the third tile');
    expect(new Set(await y.data())).toEqual(new Set([1]));
    for (const tensor of [x, y]) tensor.dispose();
    const { memory, fleet } = runtime.engine;
    expect([memory.host.usedBytes, fleet.find('wasm').space.usedBytes]).toEqual([0, 0]);
  });
});

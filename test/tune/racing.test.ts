import { describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError } from '../../src/core/errors.ts';
import { altered, start } from '../runtime/harness.ts';

/**
 * The wasm device with planted candidates. Each runs the real default kernel, or `behaviour` in its place, and
 * reports the time that it was given, so that no result depends on this machine's speed.
 */
function planted(plants: Record<string, { ms: number; compile?: () => void; launch?: (real, ...args) => unknown }>) {
  const families = new WeakMap();
  const served: string[] = [];
  const wasm = altered('wasm', (real) => ({
    candidates: (step) =>
      step.kind === 'matmul' ? Object.keys(plants).map((family) => ({ family, schedule: {} })) : real.candidates(step),
    async compile(step, candidate) {
      plants[candidate.family]?.compile?.();
      const [first] = real.candidates(step);
      const routine = await real.compile(step, first);
      families.set(routine, candidate.family);
      return routine;
    },
    async launch(routine, buffers, scalars, onTimed) {
      const plant = plants[families.get(routine)];
      if (!plant) return real.launch(routine, buffers, scalars, onTimed);
      served.push(families.get(routine));
      await (plant.launch ? plant.launch(real, routine, buffers, scalars) : real.launch(routine, buffers, scalars));
      onTimed?.(plant.ms);
    },
  }));
  return { backends: { wasm }, served };
}

function withPlants(plants, options = {}) {
  const { backends, served } = planted(plants);
  const runtime = start({ devices: ['wasm'], threads: 1, ...options }, backends);
  const product = (size = 40) => {
    const x = runtime.tensor(new Float32Array(size * size).fill(2), [size, size]);
    return x.matmul(x);
  };
  const isRight = async (size = 40) => (await product(size).data()).every((value) => value === 4 * size);
  return { ...runtime, product, isRight, served };
}

const fail = (error) => () => {
  throw error;
};

describe('a race', () => {
  it('serves the fastest candidate, to neighbouring shapes too', async () => {
    const { tune, product, isRight, served } = withPlants({
      usual: { ms: 4 },
      slow: { ms: 9 },
      fast: { ms: 1 },
      fair: { ms: 2 },
    });
    expect(await tune(product())).toMatchObject([{ kernel: 'fast', speedUp: 4, candidatesTried: 4, tuning: 'tuned' }]);
    expect([await isRight(37), served.at(-1)]).toEqual([true, 'fast']);
    expect([await isRight(200), served.at(-1)]).toEqual([true, 'usual']);
  });

  const WRONG = {
    'writes nothing': { launch() {} },
    'gets one element wrong': {
      async launch(real, routine, buffers, scalars) {
        await real.launch(routine, buffers, scalars);
        await real.write(buffers[0], new Float32Array([1234]));
      },
    },
    'does not compile': { compile: fail(new DeviceError('planted')) },
    'breaks its generator': { compile: fail(new TypeError('planted')) },
    'fails to launch': { launch: fail(new DeviceError('planted')) },
  };
  it.each(Object.entries(WRONG))('never serves a fast candidate that %s', async (_, behaviour) => {
    const { tune, product, isRight, exportTuning } = withPlants({
      usual: { ms: 4 },
      planted: { ms: 0.1, ...behaviour },
      fair: { ms: 2 },
    });
    expect(await tune(product())).toMatchObject([{ kernel: 'fair' }]);
    expect(await isRight()).toBe(true);
    expect(await exportTuning()).toContain('"barred":["planted"]');
  });

  it('bars a candidate that takes the device down, and the next call works', async () => {
    const { tune, product, isRight, exportTuning } = withPlants({
      usual: { ms: 4 },
      planted: { ms: 1, launch: fail(new DeviceLostError('planted')) },
    });
    await expect(tune(product())).rejects.toMatchObject({ code: 'DEVICE_LOST' });
    expect(await exportTuning()).toContain('"barred":["planted"]');
    expect(await isRight()).toBe(true);
  });

  it('goes back to the default when a winner fails in service', async () => {
    const plants = { usual: { ms: 4 }, fast: { ms: 1 } };
    const { tune, product, isRight, served } = withPlants(plants);
    await tune(product());
    Object.assign(plants.fast, { launch: fail(new DeviceError('planted')) });
    expect([await isRight(), served.at(-1)]).toEqual([true, 'usual']);
  });

  it('is ignored by deterministic runs', async () => {
    const { tune, product, isRight, served, configure } = withPlants({ usual: { ms: 4 }, fast: { ms: 1 } });
    await tune(product());
    configure({ deterministic: true });
    expect([await isRight(), served.at(-1)]).toEqual([true, 'usual']);
  });
});

describe('in the background', () => {
  // Each call reports 50 ms of busy time, which earns the tuner 2 ms.
  const PLANTS = { usual: { ms: 50 }, fast: { ms: 25 } };

  it('starts on the default, and tunes a hot step within its share', async () => {
    const { isRight, served, engine, tuningResults } = withPlants(PLANTS, { tuning: 'auto' });
    await isRight();
    expect(served).toEqual(['usual']);
    while (tuningResults()[0].kernel !== 'fast') await isRight().then(() => new Promise(setImmediate));
    expect(engine.tuner.backgroundMs).toBeLessThan(0.05 * engine.fleet.seats[0].busyMs);
  });

  it('does nothing when it is off', async () => {
    const { isRight, served } = withPlants(PLANTS, { tuning: 'off' });
    for (let call = 0; call < 1500; call++) await isRight();
    expect(new Set(served)).toEqual(new Set(['usual']));
  });
});

it('gives the same bits when deterministic, whatever the threads and the history', async () => {
  const results = [];
  for (const threads of [1, 2, 3]) {
    const { randn } = start({ deterministic: true, threads });
    const [x, w] = [await randn([70, 3000], { seed: 1 }).ready(), await randn([3000, 90], { seed: 2 }).ready()];
    for (let use = 0; use < 4; use++) results.push([await x.matmul(w).sum(0).toArray(), await w.sum().item()].join());
  }
  expect(new Set(results).size).toBe(1);
});

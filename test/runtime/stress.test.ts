/** `STRESS_SEEDS=200 npx vitest run test/runtime/stress` searches for longer, from `STRESS_FIRST_SEED` on. */
import { describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError, OutOfMemoryError } from '../../src/core/errors.ts';
import { nodePlatform } from '../../src/node-platform.ts';
import { randomStream } from '../conformance/inputs.ts';
import { altered, start } from './harness.ts';
import { collect, LARGEST_BYTES, stress } from './stress.ts';

const { STRESS_SEEDS, STRESS_FIRST_SEED = 1 } = process.env;
const SEEDS = Array.from({ length: Number(STRESS_SEEDS ?? 1) }, (_, index) => Number(STRESS_FIRST_SEED) + index);
const actions = STRESS_SEEDS ? 1000 : 400;
/** The device beside `cpu`, if not `wasm`. */
const OTHER = process.env.STRESS_DEVICE ?? 'wasm';
const [KIND] = OTHER.split(':');

async function expectNothingHeld(
  { engine },
  spaces = [engine.memory.host, ...engine.fleet.seats.map(({ space }) => space)],
) {
  const held = () => {
    collect();
    return [engine.activity.inFlight, ...spaces.map(({ usedBytes }) => usedBytes)].filter((count) => count !== 0);
  };
  await expect.poll(held, { timeout: 15_000 }).toEqual([]);
}

function restsOnLostData(root): boolean {
  const nodes = new Set([root]);
  for (const node of nodes) for (const input of node.inputs) nodes.add(input);
  return [...nodes].some(({ stored }) => stored && !stored.own && !stored.residence.copies.some(({ form }) => !form));
}

describe.each(SEEDS)('clients that share tensors, seed %i', (seed) => {
  it('get right answers while options change, and leave nothing held', async () => {
    const runtime = start({ tuning: 'auto', devices: ['cpu'] });
    const options = [
      { threads: 1 },
      { threads: 2 },
      { deterministic: true },
      { deterministic: false },
      { strategy: 'energy' },
      { strategy: 'auto' },
      { devices: [OTHER] },
      { devices: ['cpu'] },
    ];
    expect(await stress(runtime, { seed, actions, pins: ['cpu', OTHER], options })).toBeGreaterThan(actions / 5);
    await expectNothingHeld(runtime);
  });

  it('get right answers from a device with room for little more than one step', async () => {
    const runtime = start({ devices: [OTHER], memoryLimit: { [OTHER]: 24 * LARGEST_BYTES } });
    expect(await stress(runtime, { seed, actions })).toBeGreaterThan(actions / 5);
    await expectNothingHeld(runtime);
  });

  it('get right answers or a named error from a host with little room', async () => {
    const runtime = start({ devices: ['cpu'], memoryLimit: 12 * LARGEST_BYTES });
    const excuses = (error) => error.code === 'OUT_OF_MEMORY';
    expect(await stress(runtime, { seed, actions: actions / 4, pins: [OTHER], excuses })).toBeGreaterThan(0);
    await expectNothingHeld(runtime);
  });

  it('lose only what was on a device alone, when its calls fail at random', async () => {
    const random = randomStream(seed);
    const faulty = altered(KIND, (real) => {
      const guarded = (name) => [
        name,
        (...args) => {
          if (random() > 0.02) return real[name](...args);
          const Fault = [DeviceError, DeviceLostError, OutOfMemoryError][Math.floor(random() * 3)];
          if (random() < 0.5) return Promise.reject(new Fault(`injected into ${name}`));
          throw new Fault(`injected into ${name}`);
        },
      ];
      return Object.fromEntries(['allocate', 'compile', 'write', 'launch', 'read', 'finish'].map(guarded));
    });
    const runtime = start({ devices: ['cpu'], threads: 1 }, { cpu: nodePlatform.backends.cpu, [KIND]: faulty });
    const excuses = (error, node) => error.code === 'DATA_LOST' && restsOnLostData(node);
    expect(await stress(runtime, { seed, actions, pins: [OTHER], excuses })).toBeGreaterThan(actions / 20);
    await expectNothingHeld(runtime);
  });
});

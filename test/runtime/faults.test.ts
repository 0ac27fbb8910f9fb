import { describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError, OutOfMemoryError, RidgepointError } from '../../src/core/errors.ts';
import { nodePlatform } from '../../src/node-platform.ts';
import { altered, start } from './harness.ts';

/** The wasm device, whose `failAt`th call of any kind fails. */
function failing(Fault, failAt: number, isLate: boolean) {
  const state = { calls: 0 };
  const wasm = altered('wasm', (real) => {
    const guarded = (name) => [
      name,
      (...args) => {
        if (++state.calls !== failAt) return real[name](...args);
        if (isLate) return Promise.reject(new Fault(`injected into ${name}`));
        throw new Fault(`injected into ${name}`);
      },
    ];
    return Object.fromEntries(['allocate', 'compile', 'write', 'launch', 'read', 'finish'].map(guarded));
  });
  return { state, backends: { cpu: nodePlatform.backends.cpu, wasm } };
}

async function job({ tensor }, pin?: string) {
  const made = tensor(new Float32Array(64 * 64).fill(0.5), [64, 64]);
  const x = pin ? made.to(pin) : made;
  const values = await x.matmul(x).relu().matmul(x).data();
  return values.every((value) => value === 512);
}

describe.each([DeviceError, DeviceLostError, OutOfMemoryError].map((Fault) => [Fault.name, Fault]))(
  'a %s at each device call in turn',
  (_, Fault) => {
    it('costs only time while another device can serve', async () => {
      for (let failAt = 1, isReached = true; isReached; failAt++) {
        const { state, backends } = failing(Fault, failAt, failAt % 2 === 0);
        const runtime = start({ devices: ['cpu'], threads: 1 }, backends);
        expect(await job(runtime, 'wasm'), `call ${failAt}`).toBe(true);
        isReached = state.calls >= failAt;
      }
    });

    it('gives the answer or a named error on the only device, and the next call works', async () => {
      for (let failAt = 1, isReached = true; isReached; failAt++) {
        const { state, backends } = failing(Fault, failAt, failAt % 2 === 1);
        const runtime = start({ devices: ['wasm'], threads: 1 }, backends);
        expect(
          await job(runtime).catch(
            (error) => error instanceof RidgepointError && /injected/.test(`${error} ${error.cause}`),
          ),
          `call ${failAt}`,
        ).toBe(true);
        isReached = state.calls >= failAt;
        state.calls = Infinity;
        expect(await job(runtime), `after call ${failAt}`).toBe(true);
      }
    });
  },
);

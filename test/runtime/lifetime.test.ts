import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, vi } from 'vitest';
import { Memory } from '../../src/memory/memory.ts';
import { Space } from '../../src/memory/space.ts';
import { Residence } from '../../src/memory/storage.ts';
import { createRuntime } from '../../src/node.ts';
import { nodePlatform } from '../../src/node-platform.ts';
import { MAX_PENDING_DEPTH } from '../../src/runtime/engine.ts';
import { altered, start } from './harness.ts';
import { collect } from './stress.ts';

const MIB = 2 ** 20;
const spaceOf = ({ engine }, id) => engine.fleet.find(id).space;

describe('handles', () => {
  it('keeps inputs alive for pending results and views', async () => {
    const x = start().tensor([
      [1, 2],
      [3, 4],
    ]);
    const [sum, view] = [x.sum(), x.T];
    x.dispose();
    x.dispose();
    expect([await sum.item(), await view.toArray()]).toEqual([
      10,
      [
        [1, 3],
        [2, 4],
      ],
    ]);
    expect(() => x.add(1)).toThrow('add: the f32 tensor of shape [2, 2] has been disposed');
    await expect(x.data()).rejects.toMatchObject({ code: 'DISPOSED' });
  });

  it('finishes a read whose tensor is disposed meanwhile', async () => {
    const { ones } = start();
    const product = ones([400, 400]).matmul(ones([400, 400]));
    const read = product.data();
    product.dispose();
    expect((await read).every((value) => value === 400)).toBe(true);
  });

  it('plans a tensor that is disposed meanwhile', async () => {
    const { tensor, plan } = start();
    const x = tensor([1, 2]).neg();
    const planned = plan(x);
    x.dispose();
    expect((await planned).steps).toMatchObject([{ ops: ['neg'] }]);
  });

  it('keeps both results of a topK that is deep enough to start computing by itself', async () => {
    const { tensor } = start();
    for (let round = 0; round < 3; round++) {
      let x = tensor([1, 3, 2]);
      for (let level = 0; level < MAX_PENDING_DEPTH - 1; level++) x = x.add(1);
      // With the clock stopped, the work is all done before topK returns.
      const clock = vi.spyOn(performance, 'now').mockReturnValue(0);
      const { indices } = x.topK(2);
      clock.mockRestore();
      expect(await indices.toArray()).toEqual([1, 2]);
    }
  });

  it('frees at once what a scope does not return', async () => {
    const { scope, tensor, engine } = start();
    let inner;
    const { kept } = scope(() => {
      inner = tensor(new Float32Array(MIB).fill(2));
      return { kept: [scope(() => inner.mul(inner)).sum()] };
    });
    expect(await kept[0].item()).toBe(4 * MIB);
    expect(() => inner.neg()).toThrow(/disposed/);
    expect(engine.memory.host.usedBytes).toBe(0);
    expect(() => scope(async () => 1)).toThrow(/synchronous/);
  });

  it('keeps tensors through close(), and opens again', async () => {
    const runtime = start({ devices: ['wasm'] });
    const x = await runtime.arange(50_000).mul(2).ready();
    await runtime.close();
    expect(runtime.engine.fleet.seats).toEqual([]);
    expect(await x.max().item()).toBe(99_998);
  });

  it('takes options that change while the devices are opening', async () => {
    const cpu = (options) => {
      queueMicrotask(() => runtime.configure({ threads: 1 }));
      return nodePlatform.backends.cpu(options);
    };
    const runtime = start({ threads: 2, devices: ['cpu'] }, { cpu });
    await runtime.ones([2]).data();
    expect(runtime.engine.fleet.seats[0].device.info.hardware.computeUnits).toBe(1);
  });

  it('refuses tensors of another runtime, and changes to a shape', () => {
    const x = start().ones([2]);
    expect(() => x.add(start().ones([2]))).toThrow(/different runtimes/);
    expect(() => (x.shape as number[]).push(3)).toThrow(TypeError);
  });

  it('pins work with to()', async () => {
    const { tensor } = start();
    const y = tensor([1, 2]).to('wasm').add(1).sum();
    expect((await y.explain()).steps).toMatchObject([{ device: 'wasm', reason: 'pinned by to()' }]);
    await expect(tensor(1).to('remote:nowhere').neg().item()).rejects.toThrow(/remote:nowhere is not available/);
  });
});

describe.each(['cpu', 'wasm'])('memory on %s', (id) => {
  it('levels off over many sizes with no dispose()', async () => {
    const runtime = start({ devices: [id] });
    const x = await runtime.ones([MIB / 2]).ready();
    let most = 0;
    for (let size = 0; size < 2000; size++) {
      await x
        .slice([0], [MIB / 4 + 16 * size])
        .neg()
        .ready();
      const { usedBytes, pooledBytes } = spaceOf(runtime, id);
      most = Math.max(most, usedBytes + pooledBytes);
    }
    expect(most).toBeLessThan(450 * MIB);
  });

  it('levels off over 10,000 products, and counts its pool in stats()', async () => {
    const { ones, stats, close } = createRuntime({ devices: [id], tuning: 'off' });
    const x = await ones([64, 64]).ready();
    for (let round = 0; round < 10_000; round++) await x.matmul(x).ready();
    const memory = () => collect() ?? stats().memory[id];
    await expect
      .poll(memory, { timeout: 15_000 })
      .toMatchObject({ usedBytes: expect.toSatisfy((bytes) => bytes < MIB) });
    expect(memory().pooledBytes).toBeGreaterThan(0);
    await close();
  });

  it('stays under a limit by collecting what was dropped', async () => {
    const runtime = start({ devices: [id], memoryLimit: 24 * MIB });
    for (let round = 0; round < 30; round++) await runtime.full([MIB], round).ready();
    expect(spaceOf(runtime, id).peakBytes).toBeLessThanOrEqual(24 * MIB);
  });

  it('names running out, and works afterwards', async () => {
    const { ones } = start({ devices: [id], memoryLimit: 8 * MIB });
    await expect(ones([4 * MIB]).ready()).rejects.toMatchObject({ code: 'OUT_OF_MEMORY' });
    expect(await ones([1]).add(1).item()).toBe(2);
  });
});

it("names a tensor that is larger than the machine's memory, which the system would grant and then kill for", async () => {
  const cpu = async (options) => {
    const [device] = await altered('cpu', () => ({}))(options);
    return [{ ...device, info: { ...device.info, memoryBytes: 8 * MIB } }];
  };
  await expect(
    start({}, { cpu })
      .ones([4 * MIB])
      .ready(),
  ).rejects.toThrow(/cpu has no room for 16777216 more bytes/);
});

it('gives back the buffers between steps, and keeps the results of earlier runs', async () => {
  const api = start({ devices: ['cpu'] });
  const weights = api.tensor(new Float32Array(96 * 96).fill(1 / 32), [96, 96]);
  const results = [];
  const used = [];
  for (let round = 0; round < 12; round++) {
    const x = api.tensor(new Float32Array(96).fill(round), [1, 96]).broadcastTo([96, 96]);
    results.push(x.matmul(weights).matmul(weights).max(1, { keepDims: true }).T.matmul(weights));
    await results[round].ready();
    used.push(api.engine.memory.host.usedBytes);
  }
  expect(used[11]).toBe(used[5]);
  for (const [round, result] of results.entries()) expect((await result.data())[95]).toBe(27 * round);
});

it('keeps one packed form of a tensor, until two take turns', () => {
  const space = new Space(nodePlatform.allocateHost, Infinity);
  const residence = new Residence(256, true, new Set());
  const pack = (key) => {
    residence.makeRoomForForm(space, [{ key }]);
    residence.copies.push({ block: space.grow(256), form: key });
    return residence.copies.map(({ form }) => form).join('');
  };
  expect([...'abacd'].map(pack)).toEqual(['a', 'b', 'ba', 'bac', 'acd']);
  expect(space.usedBytes).toBe(3 * 256);
});

it('spills to the host when a device is full, and loses nothing', async () => {
  const runtime = start({ devices: ['wasm'], memoryLimit: { wasm: 10 * MIB } });
  const held = [];
  for (let value = 0; value < 6; value++) held.push(await runtime.full([MIB], value).ready());
  expect(await Promise.all(held.map((tensor) => tensor.max().item()))).toEqual([0, 1, 2, 3, 4, 5]);
  expect(spaceOf(runtime, 'wasm').peakBytes).toBeLessThanOrEqual(10 * MIB);
});

it("leaves the process's finalizers working when a runtime's memory is dropped just after its tensors", async () => {
  const held = [];
  const steps = [
    () => held.push(new Memory(nodePlatform.allocateHost)),
    () => held[0].adopt(new Uint8Array(MIB)),
    () => held.pop(),
  ];
  // Other finalizers that are due at the same time would hide it.
  collect();
  await sleep(20);
  for (const step of steps) {
    (() => void step())();
    collect();
  }
  await sleep(20);
  const finalize = vi.fn();
  const registry = new FinalizationRegistry(finalize);
  (() => registry.register({}, 0))();
  await expect.poll(() => collect() ?? (registry && finalize.mock.calls.length), { timeout: 15_000 }).toBe(1);
});

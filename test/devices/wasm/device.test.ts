import { afterEach, expect, it } from 'vitest';
import { OutOfMemoryError } from '../../../src/core/errors.ts';
import { openWasm } from '../../../src/devices/wasm/open.ts';
import { nodePlatform } from '../../../src/node-platform.ts';
import { createRuntimeOn } from '../../runtime/on-platform.ts';

const GIB = 2 ** 30;
const closers = [];
afterEach(() => Promise.all(closers.splice(0).map((close) => close())));

/** Tests take heap from under the runtime without touching it, so that it costs no memory. */
async function open() {
  const [device] = await openWasm({ threads: 2 });
  const runtime = createRuntimeOn(
    { ...nodePlatform, backends: { wasm: () => [device] } },
    { devices: ['wasm'], tuning: 'off' },
  );
  closers.push(runtime.close);
  return { device, runtime };
}

it('computes at addresses past 2 GiB, inline and in the background', async () => {
  const { device, runtime } = await open();
  for (const bytes of [GIB, 1.25 * GIB]) device.allocate(bytes);
  expect(device.allocate(4).address).toBeGreaterThan(2 * GIB);
  expect(await runtime.tensor([1, 2, 3]).add(1).toArray()).toEqual([2, 3, 4]);
  const a = runtime.tensor(new Float32Array(512 * 512).fill(0.5), [512, 512]);
  for (let round = 0; round < 8; round++) expect(new Set(await a.matmul(a).data())).toEqual(new Set([128]));
});

it('names a full heap, and works once there is room', async () => {
  const { device, runtime } = await open();
  const held = [GIB, GIB, GIB, GIB - 2 ** 22].map((bytes) => device.allocate(bytes));
  await expect(
    runtime
      .tensor(new Float32Array(2 ** 21))
      .add(1)
      .data(),
  ).rejects.toThrow(OutOfMemoryError);
  device.free(held[0]);
  expect(
    await runtime
      .tensor([1])
      .add(runtime.tensor([1]))
      .toArray(),
  ).toEqual([2]);
});

it('copies tiny buffers at once, and gives the event loop turns during large ones', async () => {
  const { device } = await open();
  const buffer = device.allocate(2 ** 26 + 3);
  expect(device.write(buffer, new Uint8Array(16))).toBeUndefined();
  const [source, target] = [new Uint8Array(buffer.byteLength).fill(7), new Uint8Array(buffer.byteLength)];
  const writing = device.write(buffer, source);
  expect(writing).toBeInstanceOf(Promise);
  await writing;
  await device.read(buffer, target);
  expect(Buffer.compare(source, target)).toBe(0);
});

import { randomFillSync } from 'node:crypto';
import { afterEach, beforeEach, describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError, OutOfMemoryError } from '../../../src/core/errors.ts';
import type { Link } from '../../../src/devices/webgpu/link.ts';
import { Queue } from '../../../src/devices/webgpu/queue.ts';
import { openLink, unavailable } from './dawn.ts';

const ADD_ONE = `
  @group(0) @binding(1) var<storage, read_write> output: array<f32>;
  @group(0) @binding(2) var<storage, read> input: array<f32>;
  @compute @workgroup_size(1) fn main() { output[0] = input[0] + 1; }`;

describe.skipIf(unavailable)('a WebGPU queue', { timeout: 30_000 }, () => {
  let link: Link;
  let queue: Queue;
  beforeEach(async () => {
    link = await openLink();
    queue = new Queue(link);
  });
  afterEach(() => queue.close());

  async function chain(length) {
    const pipeline = await queue.createPipeline(ADD_ONE, [true, false]);
    const buffers = Array.from({ length }, () => queue.allocate(4));
    await queue.write(buffers[0], Float32Array.of(10));
    const addOne = (to, from, { size = 16, onTimed = undefined } = {}) => {
      const bindings = [to, from].map((at) => [buffers[at].id, 0, size]);
      const dispatches = [{ pipeline, bindings, words: [], groups: [1] }];
      queue.launch({ dispatches, output: buffers[to], inputs: [buffers[from]], onTimed });
    };
    const read = async (at) => {
      const value = new Float32Array(1);
      await queue.read(buffers[at], value);
      return value[0];
    };
    return { addOne, read };
  }

  it('returns what was written, at any length and alignment', async () => {
    for (const length of [1, 7, 131_073, 19_000_003]) {
      const [source, target] = [randomFillSync(new Uint8Array(length + 1)).subarray(1), new Uint8Array(length)];
      const buffer = await queue.allocate(length);
      await queue.write(buffer, source);
      await queue.read(buffer, target);
      expect(Buffer.compare(source, target), `${length} bytes`).toBe(0);
    }
  });

  it('submits launches in batches, and times those that ask', async () => {
    const { addOne, read } = await chain(2);
    const submit = link.submit.bind(link);
    const [sizes, times] = [[], []];
    link.submit = (runs) => sizes.push(runs.length) && submit(runs);
    for (let at = 0; at < 100; at++)
      addOne(1 - (at % 2), at % 2, { onTimed: at % 10 ? undefined : (ms) => times.push(ms) });
    await queue.finish();
    expect([await read(0), sizes, times.filter((ms) => ms > 0).length]).toEqual([110, [64, 36], 10]);
  });

  it('fails the reads that depend on a rejected launch, and no others', async () => {
    const { addOne, read } = await chain(4);
    addOne(1, 0, { size: 1 << 20 });
    await expect(queue.finish()).rejects.toThrow(DeviceError);
    addOne(2, 1);
    addOne(3, 0);
    await expect(read(2)).rejects.toThrow(/a launch failed/);
    expect(await read(3)).toBe(11);
    addOne(2, 3);
    expect(await read(2)).toBe(12);
  });

  it('names a bad shader and a buffer that cannot be had, and works afterwards', async () => {
    await expect(queue.createPipeline('fn main() { nonsense }', [])).rejects.toThrow(/did not compile.*pars/is);
    await expect(queue.allocate(2 ** 50)).rejects.toThrow(OutOfMemoryError);
    expect(await (await chain(1)).read(0)).toBe(10);
  });

  it('rejects a read that is under way when the device is lost', async () => {
    const reading = queue.read(await queue.allocate(1 << 25), new Uint8Array(1 << 25));
    link.close();
    await expect(reading).rejects.toThrow(DeviceLostError);
    expect(() => queue.allocate(4)).toThrow(DeviceLostError);
  });
});

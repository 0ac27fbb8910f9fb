/** The device's own contract. Its answers are the conformance suite's business. */
import { afterAll, describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError, messageOf, OutOfMemoryError } from '../../../src/core/errors.ts';
import { openOpencl } from '../../../src/devices/opencl/open.ts';
import { Builder } from '../../../src/ir/builder.ts';

const opened = await openOpencl().catch(messageOf);
const device = typeof opened === 'string' ? undefined : opened[0];

const LENGTH = 1027;
const layout = { strides: [1], offset: 0 };
const vector = { dtype: 'f32', length: LENGTH, reused: false };
const formula = [
  { kind: 'load', dtype: 'f32', input: 0, ...layout },
  { kind: 'scalar', dtype: 'f32', slot: 0 },
  { kind: 'apply', dtype: 'f32', op: 'add', args: [0, 1] },
];
const pieces = [{ shape: [LENGTH], formula, target: layout }];
const addScalar = { kind: 'map', inputs: [vector], output: vector, scalarCount: 1, pieces };
const ramp = (from: number) => Float32Array.from({ length: LENGTH }, (_, at) => from + at);

async function prepare() {
  const [candidate] = device.candidates(addScalar);
  const [input, output] = await Promise.all([0, 1].map(() => device.allocate(4 * LENGTH)));
  await device.write(input, ramp(0));
  return { routine: await device.compile(addScalar, candidate), input, output };
}

describe.skipIf(!device)(device ? 'an OpenCL device' : String(opened), () => {
  afterAll(() => device.close());

  it('is software exactly when it runs on the host', () => {
    expect(device.info.software).toBe(device.info.chip === 'host');
    expect(device.info).toMatchObject({ id: 'opencl:0', kind: 'opencl', sharesHostMemory: false });
  });

  it('keeps calls in order when none is awaited', async () => {
    const { routine, input, output } = await prepare();
    const results = [1, 2, 3].map(() => new Float32Array(LENGTH));
    const calls = results.flatMap((result, at) => [
      device.launch(routine, [output, input], [at]),
      device.read(output, result),
    ]);
    device.free(input);
    await Promise.all(calls);
    expect(results).toEqual([ramp(0), ramp(1), ramp(2)]);
  });

  it('copies from and to the middle of host memory', async () => {
    const buffer = await device.allocate(64);
    const target = new Uint8Array(8);
    await device.write(buffer, Uint8Array.of(1, 2, 3, 4, 5).subarray(2));
    await device.read(buffer, target.subarray(3, 6));
    expect([...target]).toEqual([0, 0, 0, 3, 4, 5, 0, 0]);
  });

  it('has timed each launch once it has finished', async () => {
    const { routine, input, output } = await prepare();
    const times: number[] = [];
    for (const scalar of [1, 2]) await device.launch(routine, [output, input], [scalar], (ms) => times.push(ms));
    await device.finish();
    expect(times.map((ms) => ms > 0)).toEqual([true, true]);
  });

  it('names a buffer that is too large, and works afterwards', async () => {
    await expect(async () => device.allocate(4 * device.info.memoryBytes)).rejects.toThrow(OutOfMemoryError);
    expect((await device.allocate(16)).byteLength).toBe(16);
  });

  it('reports a kernel that does not compile, with the log', async () => {
    const build = () => new Builder({ indexBits: 32, fusedMultiplyAdd: false, nativeHalf: false }).finish('not a name');
    const launches = [{ key: 'broken', build, buffers: [], arguments: [], groups: [1] }];
    const compiled = device.compile(addScalar, { program: () => ({ launches, forms: [], scratch: [] }) });
    await expect(compiled).rejects.toThrow(DeviceError);
    await expect(compiled).rejects.toThrow(/did not compile[\s\S]*error/);
  });

  it('finishes a read that closing overtakes, and then refuses work', async () => {
    const [other] = await openOpencl();
    const buffer = await other.allocate(4 * LENGTH);
    const result = new Float32Array(LENGTH);
    await Promise.all([other.write(buffer, ramp(5)), other.read(buffer, result), other.close()]);
    expect(result).toEqual(ramp(5));
    expect(() => other.allocate(16)).toThrow(DeviceLostError);
  });
});

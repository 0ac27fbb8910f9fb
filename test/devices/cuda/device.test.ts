import { execFileSync, spawnSync } from 'node:child_process';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import koffi from 'koffi';
import { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it } from 'vitest';
import { DeviceError, DeviceLostError, DeviceUnavailableError, OutOfMemoryError } from '../../../src/core/errors.ts';
import { openCudaFrom } from '../../../src/devices/cuda/open.ts';
import type { Device } from '../../../src/devices/device.ts';
import { Builder } from '../../../src/ir/builder.ts';

const canCompile = process.platform === 'linux' && spawnSync('gcc', ['--version']).status === 0;

it('says that the driver is missing', async () => {
  const opening = openCudaFrom('libno-such-cuda.so.1');
  await expect(opening).rejects.toThrow(DeviceUnavailableError);
  await expect(opening).rejects.toThrow(/no NVIDIA driver.*libno-such-cuda/);
});

describe.skipIf(!canCompile)('cuda on a mock driver (needs gcc)', () => {
  let folder: string;
  let library: string;
  let cards: Device[];
  let card: Device;
  const mock = (name: string, ...args: number[]) =>
    koffi.load(library).func(`int mock${name}(${args.map(() => 'int')})`)(...args);

  function compileAdder(name = 'add') {
    const builder = new Builder({ indexBits: 32, fusedMultiplyAdd: true, nativeHalf: true });
    builder.store(builder.buffer('f32', true), 0, builder.load(builder.buffer('f32'), 0).add(builder.argument('f32')));
    const launch = {
      key: name,
      build: () => builder.finish(name),
      buffers: [0, 1],
      arguments: [{ scalar: 0 }],
      groups: [2],
    };
    return card.compile(undefined, { program: () => ({ launches: [launch], forms: [], scratch: [] }) });
  }

  async function upload(values: number[]) {
    const buffer = await card.allocate(4 * values.length);
    await card.write(buffer, Float32Array.from(values));
    return buffer;
  }

  async function download(buffer) {
    const values = new Float32Array(buffer.byteLength / 4);
    await card.read(buffer, values);
    return [...values];
  }

  beforeAll(() => {
    folder = mkdtempSync(join(tmpdir(), 'ridgepoint-cuda-'));
    library = join(folder, 'libcuda.so');
    execFileSync('gcc', ['-shared', '-fPIC', '-o', library, join(import.meta.dirname, 'mock-driver.c')]);
  });
  beforeEach(async () => {
    cards = await openCudaFrom(library);
    card = cards[0];
  });
  afterEach(async () => {
    mock('Fault', 0);
    mock('RefuseLaunch', 0);
    for (const each of cards) await each.close();
    expect([mock('Contexts'), mock('Objects')]).toEqual([0, 0]);
  });
  afterAll(() => rmSync(folder, { recursive: true }));

  it('describes each card, and makes a context only for one that is given work', async () => {
    expect(card.info).toMatchObject({
      id: 'cuda:0',

      pciBusId: '0000:3b:00.0',
      driver: 'CUDA 12.4, sm_90',
    });
    expect(cards.map(({ info }) => info.hardware.features.includes('wgmma'))).toEqual([true, false]);
    expect(mock('Contexts')).toBe(0);
    await cards[1].allocate(16);
    expect(mock('Contexts')).toBe(1);
  });

  it.each([1, 65_537, 524_289, 27_000_001])('copies %i bytes there and back, two at a time', async (bytes) => {
    const roundTrip = async (seed: number) => {
      const source = Buffer.alloc(bytes + 3, `a pattern of odd length, ${seed}!`).subarray(3);
      const target = Buffer.alloc(bytes + 2);
      const buffer = await card.allocate(bytes);
      await card.write(buffer, source);
      await card.read(buffer, target.subarray(1, -1));
      expect([source.equals(target.subarray(1, -1)), target[0], target.at(-1)]).toEqual([true, 0, 0]);
    };
    await Promise.all([roundTrip(1), roundTrip(2)]);
  });

  it('replays a repeated sequence as a graph, following changes of buffers and scalars', async () => {
    const adder = await compileAdder();
    const buffers = [await upload([0, 0]), await upload([0, 0]), await upload([0, 0])];
    const before = [mock('Launches'), mock('GraphLaunches')];
    for (let round = 0; round < 10; round++) {
      const [x, y] = [buffers[0], buffers[1 + (round % 2)]];
      await card.write(x, Float32Array.of(round, -round));
      for (let step = 0; step < 6; step++) card.launch(adder, step % 2 ? [x, y] : [y, x], [step === 3 ? round : 1]);
      expect(await download(x)).toEqual([2 * round + 5, 5]);
    }
    expect([mock('Launches') - before[0], mock('GraphLaunches') - before[1]]).toEqual([18, 7]);
  });

  it('reports the time of a launch by the next finish', async () => {
    const buffer = await upload([1, 2]);
    const times: number[] = [];
    card.launch(await compileAdder(), [buffer, buffer], [1], (ms) => times.push(ms));
    await card.finish();
    expect(times).toEqual([1.5]);
  });

  it('lets timers run while it compiles and while it waits', async () => {
    const buffer = await upload([1, 2]);
    const timerComesFirst = (work) => Promise.race([work, new Promise((resolve) => setTimeout(resolve, 1, true))]);
    const compiling = compileAdder('slow');
    expect(await timerComesFirst(compiling)).toBe(true);
    await compiling;
    mock('Busy', 100);
    const reading = download(buffer);
    expect(await timerComesFirst(reading)).toBe(true);
    expect(await reading).toEqual([1, 2]);
  });

  it('names running out of memory, and can use freed memory at once', async () => {
    const buffer = await card.allocate(40 << 20);
    await expect(card.allocate(40 << 20)).rejects.toThrow(OutOfMemoryError);
    mock('Busy', 30);
    card.free(buffer);
    expect((await card.allocate(40 << 20)).byteLength).toBe(40 << 20);
  });

  it('survives a kernel that does not compile or launch', async () => {
    await expect(compileAdder('broken')).rejects.toThrow(/broken.*syntax error/);
    const [adder, buffer] = [await compileAdder(), await upload([1, 2])];
    mock('RefuseLaunch', 701);
    expect(() => card.launch(adder, [buffer, buffer], [1])).toThrow(DeviceError);
    expect(await download(buffer)).toEqual([1, 2]);
  });

  it('never returns the output of a held-back launch that was refused', async () => {
    const [adder, buffer] = [await compileAdder(), await upload([1, 2])];
    card.launch(adder, [buffer, buffer], [1]);
    card.launch(adder, [buffer, buffer], [1]);
    mock('RefuseLaunch', 701);
    await Promise.resolve();
    await expect(download(buffer)).rejects.toThrow(DeviceLostError);
  });

  it('stays lost after a fault during a read', async () => {
    const buffer = await card.allocate(4 << 20);
    mock('Busy', 50);
    const reading = download(buffer);
    mock('Fault', 700);
    await expect(reading).rejects.toThrow(/cuda:0 was lost.*CUDA_ERROR_ILLEGAL_ADDRESS/);
    mock('Fault', 0);
    await expect(upload([1])).rejects.toThrow(DeviceLostError);
  });

  it('lets the process exit without being closed', () => {
    const script = `
      const { openCudaFrom } = await import(${JSON.stringify(new URL('../../../src/devices/cuda/open.ts', import.meta.url))});
      const [card] = await openCudaFrom(${JSON.stringify(library)});
      const buffer = await card.allocate(1 << 24);
      await card.write(buffer, new Uint8Array(1 << 24));
      card.free(buffer);
      console.log('done');`;
    const options = { encoding: 'utf8', timeout: 60_000 } as const;
    expect(execFileSync(process.execPath, ['--import=tsx', '--input-type=module', '-e', script], options)).toBe(
      'done\n',
    );
  });
});

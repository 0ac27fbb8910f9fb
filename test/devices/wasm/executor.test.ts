import { afterEach, describe, expect, it, vi } from 'vitest';
import { DeviceError } from '../../../src/core/errors.ts';
import { layOutJob } from '../../../src/devices/host/job.ts';
import { Runner } from '../../../src/devices/host/runner.ts';
import { ProgramCache } from '../../../src/devices/programs.ts';
import { dialectOf } from '../../../src/devices/wasm/engine.ts';
import { WasmExecutor } from '../../../src/devices/wasm/executor.ts';
import { Heap } from '../../../src/devices/wasm/heap.ts';
import { spawnThread } from '../../../src/devices/wasm/spawn-thread.ts';
import { Builder } from '../../../src/ir/builder.ts';

const TASKS = 64;
const opened = [];
afterEach(() => Promise.all(opened.splice(0).map((executor) => executor.close())));

/** Each task adds `rounds` to its neighbour's count, one at a time, and notes which thread it ran on. */
function countUp() {
  const builder = new Builder(dialectOf(false));
  const [target, source] = [builder.buffer('i32', true), builder.buffer('i32')];
  const task = builder.builtin('groupX');
  builder.store(target, task, builder.load(source, task.add(1).rem(TASKS)));
  builder.loop(0, builder.argument('index'), 1, () => builder.store(target, task, builder.load(target, task).add(1)));
  builder.store(target, task, builder.builtin('thread').convert('i32'), { offset: TASKS });
  return builder.finish('countUp');
}

async function open(spawn, threads) {
  const sharedMemory = spawn !== undefined;
  const heap = new Heap(sharedMemory);
  const executor = new WasmExecutor(heap, { relaxedSimd: false, sharedMemory }, threads, spawn);
  opened.push(executor);
  const runner = new Runner(executor);
  const launch = (buffers, most) => ({
    key: 'count',
    build: countUp,
    buffers,
    arguments: [{ scalar: 0 }],
    groups: [TASKS],
    threads: most,
  });
  const launches = [launch([0, 1], 1), launch([1, 0], threads), launch([0, 1], 2), launch([1, 0], threads)];
  const routine = layOutJob(await new ProgramCache(executor).compile({ launches, forms: [], scratch: [] }), threads);
  /** Returns the threads that ran the last launch. The buffers are new and large, so that the heap keeps growing. */
  const count = async (rounds, stray) => {
    const buffers = [0, 1].map(() => ({ address: stray ?? heap.allocate(1 << 20), byteLength: 1 << 20 }));
    await runner.launch(routine, buffers, [rounds]);
    const [capped, last] = buffers.map(({ address }) => [...new Int32Array(heap.bytes.buffer, address, 2 * TASKS)]);
    expect(last.slice(0, TASKS)).toEqual(new Array(TASKS).fill(4 * rounds));
    expect(Math.max(...capped.slice(TASKS))).toBeLessThan(2);
    return new Set(last.slice(TASKS));
  };
  const warmUp = () =>
    vi.waitFor(async () => expect((await count(100_000)).size).toBeGreaterThan(1), { timeout: 20_000, interval: 1 });
  return { count, warmUp };
}

describe('with workers', { timeout: 30_000 }, () => {
  it('runs launches in order and within their thread limits, whether jobs are long or short', async () => {
    const { count, warmUp } = await open(spawnThread, 3);
    await warmUp();
    for (let round = 0; round < 200; round++) await count(round % 20 === 0 ? 100_000 : round * 10);
  });

  it('reports a trap, and works afterwards', async () => {
    const { count, warmUp } = await open(spawnThread, 2);
    await warmUp();
    await expect(count(1, 2 ** 32 - 4096)).rejects.toThrow(DeviceError);
    await count(1000);
  });

  it('fails the job of a worker that dies, and goes on without workers', async () => {
    const workers = [];
    const { count, warmUp } = await open((...given) => workers[workers.push(spawnThread(...given)) - 1], 2);
    await warmUp();
    const running = count(50_000_000);
    workers[1].terminate();
    await expect(running).rejects.toThrow(/a worker stopped/);
    expect(await count(1000)).toEqual(new Set([0]));
  });
});

const refuse = () => {
  throw new Error('no workers here');
};

it.each([
  ['memory cannot be shared', undefined],
  ['workers are refused', refuse],
])('lets timers run during a long job when %s', async (_, spawn) => {
  let ticks = 0;
  const timer = setInterval(() => ticks++, 1);
  await (await open(spawn, 2)).count(500_000);
  clearInterval(timer);
  expect(ticks).toBeGreaterThan(2);
});

import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { freemem } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { Worker } from 'node:worker_threads';
import { build as bundle } from 'esbuild';
import { describe, expect, it } from 'vitest';
import { DeviceLostError, OutOfMemoryError } from '../../../src/core/errors.ts';
import { bytesOf } from '../../../src/core/host-buffer.ts';
import { CpuDevice } from '../../../src/devices/cpu/device.ts';
import { addressOf, allocateHost, allocateResult } from '../../../src/devices/cpu/host-memory.ts';
import { describeProcessor, readProcessor, vectorBytesOf } from '../../../src/devices/cpu/processor.ts';
import { X86_DIALECT } from '../../../src/emit/x86/emit.ts';
import { Builder } from '../../../src/ir/builder.ts';
import { canRun, system } from '../../emit/x86/native.ts';

/** More threads than cores, which makes late and pre-empted workers common. */
const THREADS = 7;
const open = (overrides = {}) => new CpuDevice({ ...system, ...overrides }, readProcessor(system), 32, THREADS);

/** After spinning, task t sets to[t] = from[(t + 1) mod tasks] + 1, and notes its thread. */
function rotate(tasks: number, buffers: number[], spins = 0, threads = THREADS) {
  const build = () => {
    const builder = new Builder(X86_DIALECT);
    const [to, from, ranOn] = [builder.buffer('i32', true), builder.buffer('i32'), builder.buffer('i32', true)];
    const [task, count] = [builder.builtin('groupX'), builder.argument('index')];
    builder.loop(0, builder.argument('index'), 1, () => {});
    builder.store(to, task, builder.load(from, task.add(1).rem(count)).add(1));
    builder.store(ranOn, task, builder.builtin('thread').convert('i32'));
    return builder.finish('rotate');
  };
  return { key: 'rotate', build, buffers, arguments: [tasks, spins], groups: [tasks], threads };
}

const compile = (device, ...launches) => device.compileProgram({ launches, forms: [], scratch: [] });
const arrays = (length: number) => [0, 1, 2].map(() => new Int32Array(length));

describe.runIf(canRun(32))('the cpu device', () => {
  it.each([
    ['its threads', {}],
    ['a system that refuses threads', { startThread: () => undefined }],
  ])('finishes each launch before the next, with %s', async (_, overrides) => {
    const device = open(overrides);
    for (const tasks of [1, 2, 6, 7, 8, 101]) {
      const routine = await compile(device, rotate(tasks, [0, 1, 2], 3000), rotate(tasks, [1, 0, 2], 0, 3));
      const buffers = arrays(tasks);
      for (let round = 1; round <= 100; round++) {
        await device.launch(routine, buffers, []);
        expect(Math.max(...buffers[2])).toBeLessThan(3);
        if (round % 25 === 0) await sleep(1);
      }
      expect([...buffers[1]]).toEqual(Array(tasks).fill(200));
    }
    await device.close();
  });

  it('lets timers and tiny work run during a long launch, and waits for it to close', async () => {
    const device = open();
    const [long, tiny] = [arrays(64), arrays(1)];
    const brief = await compile(device, rotate(1, [0, 1, 2]));
    let done = false;
    const running = device.launch(await compile(device, rotate(64, [0, 1, 2], 5e6)), long, []).then(() => {
      done = true;
    });
    await sleep(0);
    expect(device.launch(brief, tiny, [])).toBeUndefined();
    expect([done, tiny[0][0]]).toEqual([false, 1]);
    await device.close();
    expect([...long[0]]).toEqual(Array(64).fill(1));
    expect(new Set(long[2]).size).toBeGreaterThan(1);
    expect(() => device.launch(brief, tiny, [])).toThrow(DeviceLostError);
    await running;
  }, 30_000);

  it('hands a launch to the background when it outlasts its forecast', async () => {
    const device = open();
    const [routine, buffers] = [await compile(device, rotate(2000, [0, 1, 2], 5e4)), arrays(2000)];
    routine.expectedMs = 0.1;
    const running = device.launch(routine, buffers, []);
    expect(running).toBeInstanceOf(Promise);
    await running;
    expect(buffers[0].every((value) => value === 1)).toBe(true);
    await device.close();
  });

  it.runIf(process.platform === 'linux')(
    'has no writable code, and threads that sleep when idle and end on closing',
    async () => {
      const device = open();
      const routine = await compile(device, rotate(THREADS, [0, 1, 2]));
      await device.launch(await compile(device, rotate(1, [0, 1, 2])), arrays(1e4), []);
      const before = readdirSync('/proc/self/task');
      await device.launch(routine, arrays(THREADS), []);
      const started = () => readdirSync('/proc/self/task').filter((id) => !before.includes(id));
      const states = () => started().map((id) => readFileSync(`/proc/self/task/${id}/stat`, 'utf8').split(') ')[1][0]);
      await expect.poll(states).toEqual(Array(THREADS - 1).fill('S'));
      const { entry } = routine.launches[0].kernel.code;
      const mappings = readFileSync('/proc/self/maps', 'utf8')
        .split('\n')
        .map((line) =>
          line
            .split(/[- ]/, 2)
            .map((hex) => Number.parseInt(hex, 16))
            .concat(line.split(' ')[1]),
        );
      expect(mappings.find(([start, end]) => start <= entry && entry < end)[2]).toBe('r-xp');
      await device.close();
      await expect.poll(started).toEqual([]);
    },
  );

  it.runIf(process.platform === 'linux')(
    'leaves no thread behind when a worker is terminated in a launch',
    async () => {
      const moduleUrl = new URL('../../../src/devices/cpu/open.ts', import.meta.url).href;
      const contents = `
      import { parentPort } from 'node:worker_threads';
      import { openCpuDevice } from ${JSON.stringify(fileURLToPath(moduleUrl))};
      const device = await openCpuDevice({});
      const [from, to] = [0, 1].map(() => device.allocate(2 ** 26));
      for (;;) {
        const copying = device.read(from, to);
        parentPort.postMessage('copying');
        await copying;
      }`;
      const bundled = await bundle({
        stdin: { contents, resolveDir: '.' },
        bundle: true,
        format: 'esm',
        platform: 'node',
        write: false,
        define: { 'import.meta.url': JSON.stringify(moduleUrl) },
      });
      const before = readdirSync('/proc/self/task');
      const worker = new Worker(new URL(`data:text/javascript,${encodeURIComponent(bundled.outputFiles[0].text)}`));
      await once(worker, 'message');
      await worker.terminate();
      await expect.poll(() => readdirSync('/proc/self/task').filter((id) => !before.includes(id))).toEqual([]);
    },
    30_000,
  );

  it.each([1, 1000, 2 ** 20, 5_000_003])('copies exactly %i bytes, at any alignment', async (length) => {
    const device = open();
    const source = new Uint8Array(length + 1).map((_, at) => at % 251).subarray(1);
    const [buffer, target] = [device.allocate(length + 100), new Uint8Array(length + 4)];
    const staged = device.allocate(length);
    device.copyHost(staged, source);
    await device.write(buffer, staged);
    await device.read(buffer, target.subarray(3, 3 + length));
    expect(Buffer.compare(target, Buffer.concat([new Uint8Array(3), source, new Uint8Array(1)]))).toBe(0);
    await device.close();
  });

  it.runIf(freemem() > 6 * 2 ** 30)('reaches elements past 4 GiB', async () => {
    const device = open();
    const far = 2 ** 32 + 5;
    const build = () => {
      const builder = new Builder(X86_DIALECT);
      const bytes = builder.buffer('u8', true);
      builder.store(bytes, builder.argument('index'), builder.load(bytes, 0, { offset: far }).add(1));
      return builder.finish('far');
    };
    const buffer = device.allocate(far + 2);
    bytesOf(buffer, far).set([41, 0]);
    await device.launch(
      await compile(device, { key: 'far', build, buffers: [0], arguments: [far + 1], groups: [1] }),
      [buffer],
      [],
    );
    expect([...bytesOf(buffer, far)]).toEqual([41, 42]);
    await device.close();
  });

  it('gets host memory that is aligned, separate and where it says', () => {
    const spans = [0, 1, 63, 64, 65, 2048, 2049, 5 << 20, ...Array(600).fill(16)].map(allocateHost);
    for (const [position, span] of spans.entries()) bytesOf(span).fill(position);
    for (const [position, span] of spans.entries()) {
      expect(span.address % 64).toBe(0);
      if (span.byteLength > 0) expect(addressOf(bytesOf(span))).toBe(span.address);
      expect(bytesOf(span).every((byte) => byte === position % 256)).toBe(true);
    }
    for (const length of [0, 16, 5000, 5 << 20]) expect(allocateResult(length).byteLength).toBe(length);
    expect(() => allocateHost(2 ** 50)).toThrow(OutOfMemoryError);
  });
});

it.each([
  [0xe7, 64],
  [0x07, 32],
  [0x03, 0],
])('uses only the registers that the system saves (XCR0 %i)', (saved, vectorBytes) => {
  const query = (instruction, leaf) =>
    instruction === 'xgetbv' ? [saved] : leaf === 0 ? [7] : leaf === 1 || leaf === 7 ? [0, -1, -1, -1] : [0, 0, 0, 0];
  expect(vectorBytesOf(describeProcessor(query))).toBe(vectorBytes);
});

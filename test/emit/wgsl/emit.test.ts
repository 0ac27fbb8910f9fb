import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import { DIALECT } from '../../../src/devices/webgpu/probe.ts';
import { Queue } from '../../../src/devices/webgpu/queue.ts';
import { Routines } from '../../../src/devices/webgpu/routines.ts';
import { Builder } from '../../../src/ir/builder.ts';
import { openLink, unavailable } from '../../devices/webgpu/dawn.ts';

const BINDING_BYTES = 1024;

describe.skipIf(unavailable).each([false, true])(
  'WGSL, component stores %s',
  { timeout: 30_000 },
  (componentStores) => {
    let queue: Queue;
    let routines: Routines;
    let serial = 0;
    beforeAll(async () => {
      const link = await openLink({ maxStorageBufferBindingSize: BINDING_BYTES });
      queue = new Queue(link);
      routines = new Routines(queue, link.facts, componentStores && process.platform === 'linux');
    });
    afterAll(() => queue.close());

    /** Runs one workgroup over [output, input], and returns the output. */
    async function run(threads, output, input, generate) {
      const build = () => {
        const builder = new Builder(DIALECT);
        generate(builder, builder.builtin('thread'));
        return builder.finish('test', threads);
      };
      const launch = { key: String(serial++), build, buffers: [0, 1], arguments: [], groups: [1] };
      const sizes = [output.byteLength, input.byteLength];
      const routine = await routines.compile({ launches: [launch], forms: [], scratch: [] }, sizes);
      const buffers = sizes.map((size) => queue.allocate(size));
      await Promise.all([queue.write(buffers[0], output), queue.write(buffers[1], input)]);
      routines.launch(routine, buffers, []);
      await queue.read(buffers[0], output);
      return [...output];
    }

    it.each([
      ['f32', Float32Array],
      ['u16', Uint16Array],
      ['u8', Uint8Array],
    ])('mixes widths of %s access, across bindings and through shared memory', async (element, Elements) => {
      const widest = 16 / Elements.BYTES_PER_ELEMENT;
      const length = 128 * widest;
      const input = Elements.from({ length }, (_, at) => (at * 7) % 251);
      for (const narrow of [1, 2, 4]) {
        const output = await run(64, new Elements(length + 1).fill(9), input, (builder, thread) => {
          const [target, source] = [builder.buffer(element, true), builder.buffer(element)];
          const staged = builder.shared(element, length);
          const copy = (to, from, wideHalf) => {
            for (const half of [0, 1]) {
              const [lanes, offset] = [half === wideHalf ? widest : narrow, (half * length) / 2];
              builder.loop(thread.mul(lanes), length / 2, 64 * lanes, (at) => {
                builder.store(to, at, builder.load(from, at, { lanes, offset }), { offset });
              });
            }
          };
          copy(staged, source, 0);
          builder.barrier();
          copy(target, staged, 1);
        });
        expect(output, `${narrow} lanes`).toEqual([...input, 9]);
      }
    });

    it('takes constants that WGSL cannot spell, and expressions of constants that it would reject', async () => {
      const constants = [Number.NaN, Infinity, -Infinity, -0, 3.4028234663852886e38, -1.5, 1e-30, 2 ** 70, 2 ** 31];
      const output = await run(1, new Float32Array(constants.length + 2), Float32Array.of(0), (builder) => {
        const [target] = [builder.buffer('f32', true), builder.buffer('f32')];
        for (const [at, value] of constants.entries()) builder.store(target, at, builder.constant('f32', value));
        builder.store(target, constants.length, builder.constant('f32', 3e38).mul(10));
        builder.store(
          target,
          constants.length + 1,
          builder
            .constant('i32', -(2 ** 31))
            .sub(-5)
            .convert('f32'),
        );
      });
      expect(output).toEqual([...constants, Infinity, 5 - 2 ** 31].map(Math.fround));
    });

    it('reads a variable as it was when its lanes were taken', async () => {
      const output = await run(1, new Int32Array(2), Int32Array.of(3, 4), (builder) => {
        const [target, source] = [builder.buffer('i32', true), builder.buffer('i32')];
        const pair = builder.variable(builder.load(source, 0, { lanes: 2 }));
        pair.set(pair.shuffle(pair, [1, 0]));
        builder.store(target, 0, pair);
      });
      expect(output).toEqual([4, 3]);
    });
  },
);

import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { describe, expect, it } from 'vitest';
import { bytesOf } from '../../../src/core/host-buffer.ts';
import { loadKoffi } from '../../../src/devices/cpu/system.ts';
import { SYSTEM_V, WINDOWS } from '../../../src/emit/x86/convention.ts';
import { emitX86, X86_DIALECT } from '../../../src/emit/x86/emit.ts';
import { Builder } from '../../../src/ir/builder.ts';
import { EFFORT, SEED } from '../../conformance/settings.ts';
import { guardedCopy, SIDES } from '../../devices/cpu/guard-pages.ts';
import { interpret } from './interpret.ts';
import { canRun, disassemble, inScratchFolder, isInstalled, run } from './native.ts';
import { ARRAYS, randomKernel, SCALARS } from './random-kernel.ts';

const TASK = 3;
const lanesUpTo = (most: number) => [1, 2, 4, 8, 16].filter((lanes) => lanes <= most);

function build(generate: (builder: Builder) => void) {
  const builder = new Builder(X86_DIALECT);
  generate(builder);
  return builder.finish('test');
}

function expectAsInterpreted({ kernel, buffers }, label: string, execute) {
  const expected = buffers.map((buffer) => buffer.slice());
  interpret(kernel, expected, SCALARS, TASK);
  execute(kernel, buffers);
  for (const [slot, buffer] of buffers.entries()) {
    const at = buffer.findIndex((value, position) => !Object.is(value, expected[slot][position]));
    expect(buffer[at], `${label}: ${buffer.constructor.name}[${at}]`).toBe(expected[slot][at]);
  }
}

/** A product's inner loop over `rows` × `vectors` accumulators. */
function microkernel(rows: number, vectors: number, lanes: number) {
  return build((builder) => {
    const [c, a, b] = [builder.buffer('f32', true), builder.buffer('f32'), builder.buffer('f32')];
    const sums = Array.from({ length: rows * vectors }, () => builder.variable(builder.constant('f32', 0, lanes)));
    builder.loop(0, builder.argument('index'), 1, (k) => {
      const columns = Array.from({ length: vectors }, (_, at) =>
        builder.load(b, k.mul(vectors * lanes).add(at * lanes), { lanes }),
      );
      for (let row = 0; row < rows; row++) {
        const factor = builder.load(a, k.mul(rows).add(row), { lanes, splat: true });
        for (const [at, column] of columns.entries())
          sums[row * vectors + at].set(factor.fma(column, sums[row * vectors + at]));
      }
    });
    for (const [at, sum] of sums.entries()) builder.store(c, at * lanes, sum);
  });
}

describe.each([32, 64])('with %i-byte vectors', (vectorBytes) => {
  describe.runIf(canRun(vectorBytes))('on a processor that has them', () => {
    it.each(lanesUpTo(vectorBytes / 4))(
      'runs random kernels of %i lanes as the IR defines them',
      (lanes) => {
        for (let round = 0; round < 15 * EFFORT; round++) {
          const seed = SEED * 1e6 + round;
          expectAsInterpreted(
            randomKernel(seed, lanes, vectorBytes, [30, 60, 90][round % 3]),
            `seed ${seed}`,
            (kernel, buffers) => run(kernel, vectorBytes, buffers, SCALARS, TASK),
          );
        }
      },
      600_000,
    );

    it.runIf(process.platform !== 'win32').each(Object.keys(ARRAYS))(
      'touches no %s outside the lanes accessed',
      (element) => {
        for (const lanes of lanesUpTo(vectorBytes / (element === 'f64' ? 8 : 4))) {
          for (let count = 1; count <= lanes; count++) {
            const values = ARRAYS[element].from({ length: count }, (_, lane) => 200 + lane);
            for (const [side, known] of SIDES.flatMap((each) => [true, false].map((flag) => [each, flag]))) {
              const kernel = build((builder) => {
                const [output, input] = [builder.buffer(element, true), builder.buffer(element)];
                const options = { lanes, count: known ? count : builder.argument('index') };
                builder.store(output, 0, builder.load(input, 0, options).add(1), options);
                builder.store(output, -1, builder.load(input, count, { lanes, count: 0 }), { count: 0 });
              });
              const buffers = [true, false].map((writable) => guardedCopy(bytesOf(values), side, writable));
              run(kernel, vectorBytes, buffers, [count]);
              expect(buffers[0].contents()).toEqual(bytesOf(values.map((value) => value + 1)));
              for (const buffer of buffers) buffer.unmap();
            }
          }
        }
      },
    );

    it.runIf(process.platform === 'linux' && isInstalled('gcc'))('keeps the Windows calling convention', () => {
      const caller = inScratchFolder((folder) => {
        const source = fileURLToPath(new URL('windows-caller.c', import.meta.url));
        execFileSync('gcc', ['-shared', '-fPIC', '-O1', '-mno-red-zone', '-o', join(folder, 'caller.so'), source]);
        return loadKoffi().load(join(folder, 'caller.so')).func('int registers_changed(intptr_t, intptr_t, intptr_t)');
      });
      const call = ({ entry }, block, task) => caller(entry, block, task);
      // The largest kernels have frames of several pages.
      for (const statements of [10, 40, 80, 250]) {
        expectAsInterpreted(
          randomKernel(statements, vectorBytes / 4, vectorBytes, statements),
          'Windows',
          (kernel, buffers) => expect(run(kernel, vectorBytes, buffers, SCALARS, TASK, WINDOWS, call).result).toBe(0),
        );
      }
    });
  });

  describe.runIf(isInstalled('objdump'))('as objdump reads it', () => {
    const listing = (kernel) => disassemble(emitX86(kernel, { vectorBytes, convention: SYSTEM_V }));

    it.each(
      vectorBytes === 32
        ? [
            [6, 2],
            [4, 3],
          ]
        : [
            [14, 2],
            [6, 4],
          ],
    )('keeps a %i × %i microkernel in registers', (rows, vectors) => {
      const code = listing(microkernel(rows, vectors, vectorBytes / 4));
      const last = code.findIndex(({ text }) => text.startsWith('jl '));
      const top = Number(code[last].text.split(' ')[1]);
      const loop = code.slice(0, last).flatMap(({ offset, text }) => (offset >= top ? [text.split(' ')[0]] : []));
      expect(top % 32).toBe(0);
      const expected = { vfmadd231ps: rows * vectors, vbroadcastss: rows, vmovups: vectors };
      const vectorWork = Object.entries(expected).flatMap(([name, count]) => Array(count).fill(name));
      expect(loop.filter((name) => name.startsWith('v')).sort()).toEqual(vectorWork.sort());
      expect(loop.length).toBeLessThanOrEqual(vectorWork.length + 4);
    });

    it('emits only valid instructions for random kernels', () => {
      for (const lanes of lanesUpTo(vectorBytes / 4)) {
        const code = listing(randomKernel(SEED, lanes, vectorBytes, 150).kernel).map(({ text }) => text);
        expect(code.slice(0, code.indexOf('ret')).filter((text) => /[({]bad/.test(text))).toEqual([]);
        expect(code).toContain('vzeroupper');
      }
    });
  });
});

/** One small kernel, run on opening, that finds where an adapter departs from what generated code relies on. */
import { Builder, type Dialect } from '../../ir/builder.ts';
import type { Kernel } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import type { Queue } from './queue.ts';
import type { Routines } from './routines.ts';

export const DIALECT: Dialect = { indexBits: 32, fusedMultiplyAdd: false, nativeHalf: false };

const THREADS = 128;
const INPUTS = { nan: Number.NaN, infinity: Number.POSITIVE_INFINITY, zero: 0, one: 1, huge: 3e38 };

type Inputs = Record<keyof typeof INPUTS, Value>;

const CHECKS: readonly (readonly [name: string, compute: (given: Inputs) => Value, expected: number])[] = [
  ['NaN + 1', ({ nan, one }) => nan.add(one), Number.NaN],
  ['NaN × 0', ({ nan }) => nan.mul(0), Number.NaN],
  ['∞ − ∞', ({ infinity }) => infinity.sub(infinity), Number.NaN],
  ['∞ × 0', ({ infinity, zero }) => infinity.fma(zero, 1), Number.NaN],
  ['3e38 + 3e38', ({ huge }) => huge.add(huge), Number.POSITIVE_INFINITY],
  ['1 / 0', ({ one, zero }) => one.div(zero), Number.POSITIVE_INFINITY],
  ['0 / 0', ({ zero }) => zero.div(zero), Number.NaN],
  ['1 / ∞', ({ one, infinity }) => one.div(infinity), 0],
  ['sqrt(−1)', ({ one }) => one.neg().sqrt(), Number.NaN],
  ['max(NaN, 0)', ({ nan }) => nan.maxNaN(0), Number.NaN],
  ['NaN ≠ NaN', ({ nan, one }) => nan.ne(nan).select(one, 0), 1],
  ['3e38 < ∞', ({ huge, one }) => huge.lt(Number.POSITIVE_INFINITY).select(one, 0), 1],
];

export interface Findings {
  readonly deviations: readonly string[];
  /** The given size if consecutive threads do share a subgroup, which WGSL does not promise, and otherwise 1. */
  readonly subgroupSize: number;
}

function probeKernel(subgroupSize: number): Kernel {
  const builder = new Builder(DIALECT);
  const [output, input] = [builder.buffer('f32', true), builder.buffer('f32')];
  const thread = builder.builtin('thread');
  const id = thread.convert('f32');
  builder.store(output, thread, subgroupSize > 1 ? id.subgroupXor(subgroupSize - 1) : id, { offset: CHECKS.length });
  builder.branch(thread.eq(0), () => {
    const given = Object.fromEntries(Object.keys(INPUTS).map((name, at) => [name, builder.load(input, at)])) as Inputs;
    for (const [at, [, compute]] of CHECKS.entries()) builder.store(output, at, compute(given));
  });
  return builder.finish('probe', THREADS);
}

export async function probe(queue: Queue, routines: Routines, subgroupSize: number): Promise<Findings> {
  const [results, inputs] = [new Float32Array(CHECKS.length + THREADS), Float32Array.from(Object.values(INPUTS))];
  const sizes = [results.byteLength, inputs.byteLength];
  const launch = { key: 'probe', build: () => probeKernel(subgroupSize), buffers: [0, 1], arguments: [], groups: [1] };
  const routine = await routines.compile({ launches: [launch], forms: [], scratch: [] }, sizes);
  const buffers = await Promise.all(sizes.map((size) => queue.allocate(size)));
  await queue.write(buffers[1], inputs);
  routines.launch(routine, buffers, []);
  await queue.read(buffers[0], results);
  for (const { id } of buffers) queue.release(id);
  const exchanges = results
    .subarray(CHECKS.length)
    .every((partner, thread) => partner === (thread ^ (subgroupSize - 1)));
  return {
    deviations: CHECKS.flatMap(([name, , expected], at) =>
      Object.is(results[at], expected) ? [] : [`${name} gives ${results[at]}, not ${expected}`],
    ),
    subgroupSize: exchanges ? subgroupSize : 1,
  };
}

import { describe, expect, it } from 'vitest';
import { productRecipes } from '../../../../src/kernels/cpu/products/recipes.ts';
import { candidateName } from '../../../../src/kernels/program.ts';
import type { CpuTarget } from '../../../../src/kernels/target.ts';
import { type Case, convCase, matmulCase, outputBytes } from './cases.ts';
import { simulate } from './simulator.ts';

const avx2: CpuTarget = {
  indexBits: 64,
  fusedMultiplyAdd: true,
  nativeHalf: false,
  vectorBytes: 32,
  vectorRegisters: 16,
  // Small caches make small operands span several blocks.
  cacheBytes: [2048, 32_768, 2 ** 20],
  threads: 3,
};
const TARGETS: Record<string, CpuTarget> = {
  avx2,
  avx512: { ...avx2, vectorBytes: 64, vectorRegisters: 32, threads: 16 },
  wasm: { ...avx2, indexBits: 32, fusedMultiplyAdd: false, vectorBytes: 16, vectorRegisters: 14 },
};

function run(subject: Case, family: string, target: CpuTarget, schedule = {}): ArrayBuffer {
  const recipe = [...productRecipes(subject.step, target)].find(
    (candidate) =>
      candidate.family === family &&
      Object.entries(schedule).every(([name, value]) => candidate.schedule[name] === value),
  );
  if (!recipe) throw new Error(`no ${family} candidate`);
  const output = simulate(recipe.program(), outputBytes(subject), subject.inputs);
  subject.check(output, candidateName(recipe));
  return output;
}

function thinOut(values: number[]) {
  for (const at of values.keys()) if (at % 41 !== 0) values[at] = 0;
}

const padding = [1, 1, 1, 1];

const CASES: [string, string, () => Case, object?][] = [
  ['a batch of ragged products', 'matmul.small', () => matmulCase(7, 19, 9, { batch: [2, 3], biasAxis: 3 })],
  ['integers with a reversed operand', 'matmul.small', () => matmulCase(3, 2, 5, { dtype: 'i32', b: 'reversed' })],
  [
    'several chunks of transposed operands',
    'matmul.packed',
    () => matmulCase(50, 27, 401, { a: 'columns', b: 'columns' }),
  ],
  ['one column past a tile', 'matmul.packed', () => matmulCase(35, 49, 413, { biasAxis: 0 })],
  ['a few columns past a tile', 'matmul.packed', () => matmulCase(33, 51, 131, { dtype: 'bf16', b: 'columns' })],
  ['strided halves', 'matmul.packed', () => matmulCase(21, 37, 19, { dtype: 'bf16', a: 'strided', b: 'strided' })],
  [
    'a wide product, swapped',
    'matmul.packed',
    () => matmulCase(31, 150, 40, { b: 'columns', biasAxis: 1 }),
    { swapped: true },
  ],
  ['shared weights', 'matmul.prepacked', () => matmulCase(13, 70, 420, { batch: [2], b: 'shared', reused: true })],
  ['a vector times rows', 'matmul.streamed', () => matmulCase(1, 131, 45, { dtype: 'f64', biasAxis: 1 })],
  ['rows times a few columns', 'matmul.dots', () => matmulCase(37, 3, 131, { batch: [2], biasAxis: 1 })],
  ['a dot product deep enough to split', 'matmul.dots', () => matmulCase(1, 1, 70_001, { biasAxis: 0 })],
  [
    'a sparse matrix times a vector',
    'matmul.sparse',
    () => matmulCase(70, 1, 300, { reused: true, sparse: 0, edit: thinOut }),
  ],
  [
    'rows times sparse weights',
    'matmul.sparse',
    () => matmulCase(21, 70, 200, { reused: true, sparse: 1, edit: (_, b) => thinOut(b) }),
  ],
  [
    'groups, strides, dilation and uneven padding',
    'conv.direct',
    () =>
      convCase([2, 6, 13, 21], 14, [3, 4], {
        groups: 2,
        stride: [2, 3],
        dilation: [3, 2],
        padding: [0, 5, 3, 1],
        biasAxis: 1,
      }),
  ],
  [
    'taps far apart, over several chunks',
    'conv.direct',
    () => convCase([1, 50, 9, 9], 7, [3, 3], { dilation: [7, 7], padding: [7, 7, 7, 7] }),
  ],
  [
    'a strided window',
    'conv.unfolded',
    () => convCase([2, 4, 9, 13], 34, [3, 2], { groups: 2, stride: [2, 2], padding, biasAxis: 0 }),
  ],
  ['one filter a channel', 'conv.depthwise', () => convCase([2, 5, 9, 30], 5, [3, 3], { groups: 5, padding })],
  ['pointwise groups', 'matmul.small', () => convCase([2, 6, 5, 7], 8, [1, 1], { groups: 2, biasAxis: 1 })],
  [
    'ragged patches of 4',
    'conv.winograd',
    () => convCase([2, 33, 6, 13], 21, [3, 3], { padding, biasAxis: 1 }),
    { patch: 4 },
  ],
  ['ragged patches of 2', 'conv.winograd', () => convCase([1, 19, 8, 9], 35, [3, 3], { reused: true }), { patch: 2 }],
];

describe.each(Object.entries(TARGETS))('products for %s', (_, target) => {
  it.each(CASES)('computes %s by %s, inside its buffers', (_name, family, make, schedule) => {
    run(make(), family, target, schedule);
  });
});

describe('numbers that are not finite', () => {
  it.each([
    ['NaN in the image', (image: number[]) => image.fill(Number.NaN, 200, 201)],
    ['an infinite tap', (_: number[], filter: number[]) => filter.fill(Infinity, 0, 1)],
    [
      'pixels that overflow only in the transforms',
      (image: number[], filter: number[]) => {
        image.fill(3e38);
        filter.fill(1e-6);
      },
    ],
  ])('reach the same outputs under Winograd: %s', (_, edit) => {
    run(convCase([1, 32, 6, 7], 8, [3, 3], { padding, edit }), 'conv.winograd', avx2, { patch: 4 });
  });

  it.each([1, 9])('spread through the zeros of a sparse operand, to %d columns', (n) => {
    const edit = (a: number[], b: number[]) => {
      thinOut(a);
      b[b.length - 1] = Infinity;
    };
    run(matmulCase(70, n, 300, { reused: true, sparse: 0, edit }), 'matmul.sparse', avx2);
  });
});

describe('the default recipe', () => {
  const first = (step: Case['step'], target: CpuTarget) => productRecipes(step, target).next().value;
  const square = (side: number): Case['step'] => {
    const { step } = matmulCase(2, 2, 2);
    const view = (input: number) => ({ input, strides: [side, 1], offset: 0 });
    return { ...step, m: side, n: side, k: side, a: view(0), b: view(1) };
  };

  it.each([
    ['a deep product', () => matmulCase(1, 2, 140_000)],
    ['a blocked product', () => matmulCase(30, 50, 400)],
    ['a convolution', () => convCase([1, 32, 12, 12], 24, [3, 3], { padding })],
  ])('gives the same bits for %s on any number of threads', (_, make) => {
    const subject = make();
    const [alone, shared] = [1, 16].map((threads) =>
      Buffer.from(simulate(first(subject.step, { ...avx2, threads }).program(), outputBytes(subject), subject.inputs)),
    );
    expect(alone.equals(shared)).toBe(true);
  });

  it('keeps scratch under 48 MB and tasks short for a huge product', () => {
    for (const target of Object.values(TARGETS)) {
      const { scratch, launches } = first(square(8192), {
        ...target,
        cacheBytes: [2 ** 15, 2 ** 21, 2 ** 25],
        threads: 64,
      }).program();
      const tasks = launches.reduce((sum, { groups }) => sum + groups[0], 0);
      expect(scratch.reduce((sum, bytes) => sum + bytes)).toBeLessThan(48 * 2 ** 20);
      expect(8192 ** 3 / tasks / (target.vectorBytes / 4)).toBeLessThan(1e7);
    }
  });

  it('needs a few kernels for hundreds of shapes', () => {
    const keys = Array.from({ length: 300 }, (_, at) => first(square(200 + at), avx2).program().launches[0].key);
    expect(new Set(keys).size).toBeLessThan(40);
  });
});

import { describe, expect, it } from 'vitest';
import { cudaRecipes } from '../../../../src/kernels/gpu/tensor-cores/recipes.ts';
import { candidateName } from '../../../../src/kernels/program.ts';
import { assemble, hasPtxas } from '../../../emit/ptxas.ts';
import { convStep, HOPPER, matmulStep } from './steps.ts';

const AMPERE = { ...HOPPER, hasWgmma: false, halfProductsPerClock: 1024, floatProductsPerClock: 64 };
const DESKTOP = { ...AMPERE, halfProductsPerClock: 256, floatProductsPerClock: 128, sharedBytesPerWorkgroup: 101_376 };

const find = (step, pattern = /./, target = HOPPER) =>
  [...cudaRecipes(step, target)].find((recipe) => pattern.test(candidateName(recipe)));
const kernelsOf = (program) => program.launches.map(({ key }) => key.split(' ')[0]);

describe('the default', () => {
  it.each([
    ['matmul.tiled', 'a small product', matmulStep(256, 256, 256), HOPPER],
    ['matmul.wgmma.split', 'a large one', matmulStep(4093, 4099, 4001), HOPPER],
    ['matmul.wgmma.rounded', 'one that may be fast', matmulStep(4096, 4096, 4096, { precision: 'fast' }), HOPPER],
    ['conv.wgmma.split', 'a convolution', convStep([32, 64, 56, 56], 64), HOPPER],
    ['conv.tiled', 'a convolution of three channels', convStep([32, 3, 224, 224], 64, { size: [7, 7] }), HOPPER],
    ['matmul.mma.split', 'a large product on Ampere', matmulStep(4096, 4096, 4096), AMPERE],
    ['matmul.tiled', 'f32 on a desktop card', matmulStep(4096, 4096, 4096), DESKTOP],
    ['matmul.mma.halves', 'halves on a desktop card', matmulStep(4096, 4096, 4096, { dtype: 'f16' }), DESKTOP],
  ])('is %s for %s', (family, _, step, target) => expect(find(step, /./, target).family).toBe(family));
});

it('splits no sum so short that truncation could pass its error bound', () => {
  expect(find(matmulStep(4096, 63, 4096), /mma/)).toBeUndefined();
});

it('leaves windows that the copy engine cannot describe to mma.sync', () => {
  const step = convStep([8, 64, 256, 256], 64, { stride: [9, 9] });
  expect([find(step, /wgmma/), find(step, /\.mma/).family]).toEqual([undefined, 'conv.mma.split']);
});

it('reads aligned halves in place, and packs the others', () => {
  const program = (k: number) => find(matmulStep(512, k, 512, { dtype: 'bf16' }), /wgmma/).program();
  expect(kernelsOf(program(512))).toEqual(['product_wgmma']);
  expect(kernelsOf(program(513))).toEqual(['pack_halves', 'product_wgmma']);
});

it('splits reused weights once, into a form that every schedule shares', () => {
  const step = matmulStep(512, 512, 512, { reused: true });
  const [wgmma, mma] = [/wgmma/, /\.mma/].map((pattern) => find(step, pattern).program());
  expect(wgmma.forms.map(({ input, key }) => [input, key])).toEqual([[1, mma.forms[0].key]]);
  expect(wgmma.launches[0].buffers).not.toContain(2);
});

it.skipIf(!hasPtxas).each([
  ['sm_90a', /wgmma.*cluster=2 staged=true/, convStep([4, 64, 28, 28], 256)],
  ['sm_90a', /wgmma.*staged=false/, matmulStep(512, 512, 512, { dtype: 'f16' })],
  ['sm_80', /\.mma.*rows=32/, matmulStep(99, 99, 99, { dtype: 'bf16' })],
])('assembles for %s with no spill and no serialised product: %s (needs ptxas)', (architecture, pattern, step) => {
  for (const launch of find(step, pattern).program().launches) {
    if (launch.key.startsWith('guarded')) continue;
    const report = assemble(launch.build(), architecture);
    expect(report).toMatch(/ 0 bytes spill stores/);
    expect(report).not.toMatch(/serialized|ignored/);
  }
});

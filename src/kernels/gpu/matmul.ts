/** A matrix product runs as tiles, or, when one side is short and memory is the limit, as a reduction. */
import { sizeOf } from '../../core/shape.ts';
import type { MatmulStep, Term } from '../../graph/step.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import type { Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { range } from './grid.ts';
import { type Product, productLaunches, productSchedules } from './product.ts';
import { reductionRecipes } from './reduction.ts';
import { pickAxes, withAnchor } from './rewrite.ts';
import { alternate } from './search.ts';
import { Domain } from './site.ts';
import { favoursSparse, sparseRecipes } from './sparse.ts';

/** Up to this short a side, a reduction reads the other operand once and wastes no tile. */
const MAX_SKINNY_SIDE = 8;
/** Past this side, a reduction's rereads of the short operand outrun the cache, which shows once the other is large. */
const MAX_CACHED_SIDE = 4;
const MIN_STREAMED_ELEMENTS = 2 ** 21;

function skinnyRecipes(step: MatmulStep, target: GpuTarget): Iterable<Recipe> {
  const { batch, m, n, k } = step;
  const { dtype } = step.inputs[step.a.input];
  const wide = REGISTER_TYPE[dtype];
  const rank = batch.length;
  const terms: Term[] = [
    { kind: 'load', dtype, ...pickAxes(step.a, [...range(rank), rank, -1, rank + 1]) },
    { kind: 'load', dtype, ...pickAxes(step.b, [...range(rank), -1, rank + 1, rank]) },
    // Halves are held as f32 in registers, so their product needs no cast to be wide.
    { kind: 'apply', op: 'mul', args: [0, 1], dtype: wide },
    { kind: 'reduce', op: 'sum', args: [2], dtype: wide },
  ];
  const formula = withAnchor(step.epilogue, range(rank + 3), terms);
  const reduction = { outer: [...batch, m, n], inner: [k], formula, perElement: false, fused: wide !== 'i32' };
  return reductionRecipes('matvec', reduction, step.inputs.length, target);
}

function* tiledRecipes(step: MatmulStep, target: GpuTarget): Generator<Recipe> {
  const { batch, m, n, k, epilogue } = step;
  const { dtype } = step.inputs[step.a.input];
  const rank = batch.length;
  const product: Product = {
    dtype,
    a: { domain: new Domain([batch, [m], [k]]), view: step.a, bounds: [] },
    b: { domain: new Domain([batch, [n], [k]]), view: pickAxes(step.b, [...range(rank), rank + 1, rank]), bounds: [] },
    shape: [...batch, m, n],
    epilogue,
    axes: [range(rank), [rank], [rank + 1]],
  };
  for (const { schedule, occupancy } of productSchedules({ dtype, batch: sizeOf(batch), m, n, k, epilogue }, target)) {
    yield {
      family: 'matmul.tiled',
      schedule,
      occupancy,
      program: () => ({ ...productLaunches(product, schedule, 1 + step.inputs.length, target), forms: [] }),
    };
  }
}

function denseRecipes(step: MatmulStep, target: GpuTarget): Iterable<Recipe> {
  const side = Math.min(step.m, step.n);
  if (side === 1) return skinnyRecipes(step, target);
  const [skinny, tiled] = [skinnyRecipes(step, target), tiledRecipes(step, target)];
  if (side > MAX_SKINNY_SIDE) return tiled;
  const length = Math.max(step.m, step.n);
  const fillsTiles = length >= 128 && step.k >= 32 && sizeOf(step.batch) * length * step.k >= MIN_STREAMED_ELEMENTS;
  return side > MAX_CACHED_SIDE && fillsTiles ? alternate(tiled, skinny) : alternate(skinny, tiled);
}

export function matmulRecipes(step: MatmulStep, target: GpuTarget): Iterable<Recipe> {
  const [dense, sparse] = [denseRecipes(step, target), sparseRecipes(step, target)];
  return favoursSparse(step) ? alternate(sparse, dense) : alternate(dense, sparse);
}

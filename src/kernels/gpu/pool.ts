/** Pooling runs a thread per window. Large windows that stay inside the image are rows of a view, and run as a reduction. */
import { isHalf } from '../../core/dtype.ts';
import { contiguous } from '../../core/layout.ts';
import { sizeOf } from '../../core/shape.ts';
import type { PoolStep } from '../../graph/step.ts';
import type { Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { range } from './grid.ts';
import { reductionRecipes } from './reduction.ts';
import { withAnchor } from './rewrite.ts';
import { alternate } from './search.ts';
import { overhangs, windowRecipes } from './window.ts';

/** From this many taps, a window is enough work for several threads. */
const MIN_SHARED_TAPS = 32;

export function poolRecipes(step: PoolStep, target: GpuTarget): Iterable<Recipe> {
  const { size, stride, dilation } = step.window;
  if (sizeOf(size) < MIN_SHARED_TAPS || overhangs(step, 0) || overhangs(step, 1)) return windowRecipes(step, target);
  const { dtype } = step.inputs[step.image];
  const [image, plane, row] = contiguous(step.imageShape).strides;
  const strides = [image, plane, stride[0] * row, stride[1], dilation[0] * row, dilation[1]];
  const formula = withAnchor(step.epilogue, range(6), [
    { kind: 'load', input: step.image, dtype, strides, offset: 0 },
    { kind: 'reduce', op: step.op, args: [0], dtype: step.op === 'sum' && isHalf(dtype) ? 'f32' : dtype },
  ]);
  const reduction = { outer: step.outputShape, inner: size, formula, perElement: false };
  return alternate(reductionRecipes('pool', reduction, step.inputs.length, target), windowRecipes(step, target));
}

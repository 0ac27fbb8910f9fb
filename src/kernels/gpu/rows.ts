/**
 * Rows that run across memory, and are written element by element. A team that holds long ones reads a part of each
 * sector, and writes as badly, so it is sooner to turn the view into scratch and take the rows from there.
 */
import { contiguous } from '../../core/layout.ts';
import { sizeOf } from '../../core/shape.ts';
import type { ReduceStep } from '../../graph/step.ts';
import { ELEMENT_TYPE } from '../../ops/storage.ts';
import { buffer } from '../launch.ts';
import type { Program, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { residentThreads } from './grid.ts';
import { copyLaunch } from './map.ts';
import { reductionRecipes } from './reduction.ts';
import { closestAxis, type LoadTerm } from './rewrite.ts';
import { alternate } from './search.ts';

/** A workgroup holds enough shorter rows than this to use whole sectors. */
const MIN_TURNED_LENGTH = 512;

function* turnedRecipes(step: ReduceStep, position: number, target: GpuTarget): Generator<Recipe> {
  const shape = [...step.outer, ...step.inner];
  const view = step.formula[position] as LoadTerm;
  const input = step.inputs.length;
  const formula = step.formula.with(position, { ...view, ...contiguous(shape), input });
  for (const recipe of reductionRecipes('rows.turned', { ...step, formula }, input + 1, target)) {
    const program = (): Program => {
      const { launch, bytes } = copyLaunch(view, shape, buffer(1 + input, ELEMENT_TYPE[view.dtype], true), target);
      const { launches, scratch } = recipe.program();
      return { launches: [launch, ...launches], forms: [], scratch: [bytes, ...scratch] };
    };
    yield { ...recipe, program };
  }
}

export function rowsRecipes(step: ReduceStep, target: GpuTarget): Iterable<Recipe> {
  const { outer, inner, formula, inputs, perElement } = step;
  const shape = [...outer, ...inner];
  const direct = reductionRecipes('rows', step, inputs.length, target);
  const across = formula.findIndex(
    (term) => term.kind === 'load' && !term.strides.includes(0) && closestAxis(term, shape) < outer.length,
  );
  const isLarge = sizeOf(inner) >= MIN_TURNED_LENGTH && sizeOf(shape) > residentThreads(target);
  const mayTurn = perElement && across >= 0 && isLarge && inputs.length + 2 <= target.maxBuffersPerKernel;
  return mayTurn ? alternate(turnedRecipes(step, across, target), direct) : direct;
}

import type { Step } from '../../../graph/step.ts';
import type { Recipe } from '../../program.ts';
import { gpuRecipes } from '../recipes.ts';
import type { CudaTarget } from './target.ts';

export function cudaRecipes(step: Step, target: CudaTarget): Iterable<Recipe> {
  return gpuRecipes(step, target);
}

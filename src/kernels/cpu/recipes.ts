/** The kernel family of x86 and WebAssembly. */
import type { Step } from '../../graph/step.ts';
import type { Recipe } from '../program.ts';
import type { CpuTarget } from '../target.ts';
import { attentionRecipes } from './attention/plan.ts';
import { mapRecipes } from './map/plan.ts';
import { poolRecipes } from './pool/plan.ts';
import { productRecipes } from './products/recipes.ts';
import { reduceRecipes } from './reduce/recipes.ts';
import { takeRecipes } from './take.ts';
import { topKRecipes } from './top-k/plan.ts';

export function cpuRecipes(step: Step, target: CpuTarget): Iterable<Recipe> {
  switch (step.kind) {
    case 'map':
      return mapRecipes(step, target);
    case 'reduce':
    case 'rows':
      return reduceRecipes(step, target);
    case 'attention':
      return attentionRecipes(step, target);
    case 'pool':
      return poolRecipes(step, target);
    case 'take':
      return takeRecipes(step, target);
    case 'topK':
      return topKRecipes(step, target);
    default:
      return productRecipes(step, target);
  }
}

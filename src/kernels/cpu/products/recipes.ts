/** Matrix products and convolutions on CPUs: the same recipes for x86 and WebAssembly, sized by the target. */
import type { ConvStep, MatmulStep } from '../../../graph/step.ts';
import { candidateName, type Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { convMethods } from './conv.ts';
import { matmulMethods } from './matmul.ts';
import { productOf } from './product.ts';
import { type Method, Workspace } from './workspace.ts';

function methodsOf(step: MatmulStep | ConvStep, target: CpuTarget): Iterable<Method> {
  return step.kind === 'conv' ? convMethods(step, target) : matmulMethods(productOf(step), target);
}

export function* productRecipes(step: MatmulStep | ConvStep, target: CpuTarget): Generator<Recipe> {
  const names = new Set<string>();
  for (const method of methodsOf(step, target)) {
    const name = candidateName(method);
    if (names.has(name)) continue;
    names.add(name);
    const program: Recipe['program'] = () => {
      const workspace = new Workspace(step.inputs.length);
      return workspace.program(method.launches(workspace));
    };
    yield { family: method.family, schedule: method.schedule, program };
  }
}

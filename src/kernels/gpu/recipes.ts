/** The kernel family of CUDA, WebGPU and OpenCL devices. */
import { sizeOf } from '../../core/shape.ts';
import type { Formula, Step } from '../../graph/step.ts';
import type { Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { attentionRecipes } from './attention.ts';
import { convRecipes } from './conv.ts';
import { mapRecipes } from './map.ts';
import { matmulRecipes } from './matmul.ts';
import { poolRecipes } from './pool.ts';
import { reductionRecipes } from './reduction.ts';
import { inputsOf } from './rewrite.ts';
import { takeRecipes } from './take.ts';
import { topKRecipes } from './top-k.ts';

/** Leaves room below 2³¹ for positions that overhang the end before they are clamped. */
const MAX_NARROW_INDEX = 2 ** 31 - 2 ** 24;

function formulasOf(step: Step): readonly Formula[] {
  if (step.kind === 'map') return step.pieces.map(({ formula }) => formula);
  if ('epilogue' in step) return [step.epilogue];
  return 'formula' in step ? [step.formula] : [];
}

/** The target with the narrowest indices that reach all of a step; `undefined` when it has none wide enough. */
function indexedFor<Target extends GpuTarget>(step: Step, target: Target): Target | undefined {
  let reach = step.inputs.reduce((most, { length }) => Math.max(most, length), step.output.length);
  if (step.kind === 'reduce' || step.kind === 'rows') reach = Math.max(reach, sizeOf(step.inner));
  else if (step.kind === 'matmul') reach = Math.max(reach, step.k);
  // Lists of positions are padded to whole chunks and pairs.
  else if (step.kind === 'topK') reach *= 4;
  if (reach <= MAX_NARROW_INDEX) return { ...target, indexBits: 32 };
  return target.indexBits === 64 ? target : undefined;
}

function isSupported(step: Step, target: GpuTarget): boolean {
  const formulas = formulasOf(step);
  const bound = step.kind === 'map' ? formulas.map(inputsOf) : [step.inputs.length];
  if (bound.some((inputs) => inputs + 1 > target.maxBuffersPerKernel)) return false;
  return target.f64 || [...step.inputs, ...formulas.flat()].every(({ dtype }) => dtype !== 'f64');
}

export function gpuRecipes(step: Step, device: GpuTarget): Iterable<Recipe> {
  const target = indexedFor(step, device);
  if (!target || !isSupported(step, target)) return [];
  switch (step.kind) {
    case 'map':
      return mapRecipes(step, target);
    case 'reduce':
    case 'rows':
      return reductionRecipes(step.kind, step, step.inputs.length, target);
    case 'matmul':
      return matmulRecipes(step, target);
    case 'attention':
      return attentionRecipes(step, target);
    case 'conv':
      return convRecipes(step, target);
    case 'pool':
      return poolRecipes(step, target);
    case 'take':
      return takeRecipes(step, target);
    case 'topK':
      return topKRecipes(step, target);
  }
}

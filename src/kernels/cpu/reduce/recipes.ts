import { BYTES } from '../../../core/dtype.ts';
import { contiguous } from '../../../core/layout.ts';
import { sizeOf } from '../../../core/shape.ts';
import type { ReduceStep, Term } from '../../../graph/step.ts';
import type { Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { MAX_SHUFFLED_STRIDE } from '../access.ts';
import { DEFAULT_MAP_SCHEDULE, writeMap } from '../map/plan.ts';
import { type Family, type ProgramWriter, recipesOf, sharingChoices } from '../program-writer.ts';
import { TILE_GRANULE } from '../tasks.ts';
import { defaultSchedule, orientations, type ReduceSchedule, type Reduction, writeReduction } from './plan.ts';

/** A direction that is estimated to cost this many times the best is not worth timing. */
const MAX_COST_RATIO = 3;

export function reductionFamily(name: string, reduction: Reduction, target: CpuTarget): Family<ReduceSchedule> {
  const points = sizeOf(reduction.outer) * sizeOf(reduction.inner);
  const initial = defaultSchedule(reduction, target);
  const all = orientations(reduction, target);
  const own = {
    lanes: all.filter(({ cost }) => cost <= MAX_COST_RATIO * all[0].cost).map(({ direction }) => direction),
    depth: initial.lanes === 'across' && reduction.kind === 'reduce' ? [256, 16] : [],
    unroll: initial.lanes === 'short' ? [] : [2, 8],
  };
  return {
    name,
    initial,
    choices: { ...(points > TILE_GRANULE && own), ...sharingChoices(points, target) },
    write: (writer, schedule) => writeReduction(writer, reduction, schedule),
  };
}

/**
 * Rows are written along themselves. Where they are read the other way, a tiled copy first turns the operand, which
 * costs less than a cache line for each element.
 */
function turnedFamily(reduction: Reduction, target: CpuTarget): Family<ReduceSchedule> | undefined {
  const shape = [...reduction.outer, ...reduction.inner];
  const isTurned = (term: Term): boolean =>
    term.kind === 'load' && Math.abs(term.strides[shape.length - 1]) > MAX_SHUFFLED_STRIDE && !term.strides.includes(0);
  const isLarge = sizeOf(reduction.inner) > 16 && sizeOf(shape) * 4 > target.cacheBytes[0];
  if (!reduction.perElement || !isLarge || !reduction.formula.some(isTurned)) return undefined;
  const layout = contiguous(shape);
  const straightened = (place: (term: Term) => number): Reduction => ({
    ...reduction,
    formula: reduction.formula.map((term) => (isTurned(term) ? { ...term, ...layout, input: place(term) - 1 } : term)),
  });
  const write = (writer: ProgramWriter, schedule: ReduceSchedule): void => {
    const copy = (term: Term): number => {
      const scratch = writer.allocate(sizeOf(shape) * BYTES[term.dtype]);
      writeMap(writer, { shape, formula: [term], target: layout }, scratch, DEFAULT_MAP_SCHEDULE);
      return scratch;
    };
    writeReduction(writer, straightened(copy), schedule);
  };
  const outline = straightened(() => 0);
  return { ...reductionFamily('rows.turned', outline, target), write };
}

export function reduceRecipes(step: ReduceStep, target: CpuTarget): Iterable<Recipe> {
  const reduction = { ...step, output: 0 };
  const direct = reductionFamily(step.kind, reduction, target);
  const turned = turnedFamily(reduction, target);
  return recipesOf(step, target, turned ? [turned, direct] : [direct]);
}

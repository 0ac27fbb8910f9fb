import { BYTES } from '../../../core/dtype.ts';
import { contiguous } from '../../../core/layout.ts';
import { sizeOf } from '../../../core/shape.ts';
import type { ReduceStep, Term } from '../../../graph/step.ts';
import type { Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { MAX_SHUFFLED_STRIDE } from '../access.ts';
import { DEFAULT_MAP_SCHEDULE, writeMap } from '../map/plan.ts';
import { type Family, type ProgramWriter, recipesOf, sharingChoices } from '../program-writer.ts';
import { DEFAULT_SHARING, type Sharing, TILE_GRANULE } from '../tasks.ts';
import {
  defaultSchedule,
  MAX_SHORT_ROW,
  orientations,
  type ReduceSchedule,
  type Reduction,
  writeReduction,
} from './plan.ts';
import { pruned, withStrides } from './terms.ts';

/** A direction that is estimated to cost this many times the best is not worth timing. */
const MAX_COST_RATIO = 3;

export function reductionFamily(name: string, reduction: Reduction, target: CpuTarget): Family<ReduceSchedule> {
  const points = sizeOf(reduction.outer) * sizeOf(reduction.inner);
  const initial = defaultSchedule(reduction, target);
  const all = orientations(reduction, target);
  const own = {
    lanes: all.filter(({ cost }) => cost <= MAX_COST_RATIO * all[0].cost).map(({ direction }) => direction),
    depth: initial.lanes === 'across' && reduction.kind === 'reduce' ? [8, 64] : [],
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
 * For rows that run against the grain of memory, where no task could hold whole rows and read whole pages. Each reduce
 * term becomes a reduction of its own, which may cut the rows, and a map combines the results.
 */
function writeStages(writer: ProgramWriter, step: ReduceStep, sharing: Sharing): void {
  const { outer, inner, perElement } = step;
  const perRow = { strides: [...contiguous(outer).strides, ...inner.map(() => 0)], offset: 0 };
  const formula = [...step.formula];
  for (const [position, { kind, dtype }] of formula.entries()) {
    if (kind !== 'reduce') continue;
    const output = writer.allocate(sizeOf(outer) * BYTES[dtype]);
    const stage: Reduction = { kind, outer, inner, formula: pruned(formula, position), perElement: false, output };
    writeReduction(writer, stage, { ...defaultSchedule(stage, writer.target), ...sharing });
    formula[position] = { kind: 'load', dtype, input: output - 1, ...perRow };
  }
  const shape = perElement ? [...outer, ...inner] : outer;
  const result = withStrides(pruned(formula, formula.length - 1), (strides) => strides.slice(0, shape.length));
  writeMap(writer, { shape, formula: result, target: contiguous(shape) }, 0, { ...DEFAULT_MAP_SCHEDULE, ...sharing });
}

function isAgainstGrain({ kind, outer, inner, formula }: ReduceStep, { cacheBytes }: CpuTarget): boolean {
  const isFar = (term: Term): boolean =>
    term.kind === 'load' && Math.abs(term.strides[term.strides.length - 1]) > MAX_SHUFFLED_STRIDE;
  const length = sizeOf(inner);
  return kind === 'rows' && length > MAX_SHORT_ROW && length * sizeOf(outer) > cacheBytes[0] && formula.some(isFar);
}

export function reduceRecipes(step: ReduceStep, target: CpuTarget): Iterable<Recipe> {
  const direct = reductionFamily(step.kind, { ...step, output: 0 }, target) as Family<Sharing>;
  if (!isAgainstGrain(step, target)) return recipesOf(step, target, [direct]);
  const staged: Family<Sharing> = {
    name: 'rows.staged',
    initial: DEFAULT_SHARING,
    choices: sharingChoices(sizeOf(step.outer) * sizeOf(step.inner), target),
    write: (writer, sharing) => writeStages(writer, step, sharing),
  };
  return recipesOf(step, target, [staged, direct]);
}

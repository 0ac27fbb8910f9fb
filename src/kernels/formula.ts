/** Turns a step's formula into IR. Schedules decide where its leaves come from; the maths is the same everywhere. */
import type { Formula, Term } from '../graph/step.ts';
import type { Value } from '../ir/value.ts';
import { applyElementwise } from '../ops/elementwise.ts';

export type LeafTerm = Exclude<Term, { kind: 'apply' }>;

/**
 * Generates the term at position `root`, and whatever it needs that `known` does not hold yet.
 * Terms computed on the way are added to `known`, so pass a copy when generating inside a nested block.
 */
export function evaluateTerm(
  formula: Formula,
  root: number,
  leaf: (term: LeafTerm, position: number) => Value,
  known: Map<number, Value> = new Map(),
  apply: typeof applyElementwise = applyElementwise,
): Value {
  let value = known.get(root);
  if (value) return value;
  const term = formula[root];
  if (term.kind === 'apply') {
    const args = term.args.map((arg) => evaluateTerm(formula, arg, leaf, known, apply));
    value = apply(term.op, args, formula[term.args[term.args.length - 1]].dtype, term.dtype);
  } else {
    value = leaf(term, root);
  }
  known.set(root, value);
  return value;
}

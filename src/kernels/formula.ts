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

/** The formula without its strides and offsets, as part of a kernel's key. */
function formulaKey(formula: Formula): string {
  const describe = (term: Term): string => {
    if ('op' in term) return `${term.op}(${term.args.join()})`;
    if (term.kind === 'load') return `in${term.input}`;
    return term.kind === 'scalar' ? `scalar${term.slot}` : term.kind;
  };
  return formula.map((term) => `${describe(term)}:${term.dtype}`).join(' ');
}

/** Rewrites and analyses of the formulas of reductions. */
import { type Formula, type Term, variesFrom } from '../../../graph/step.ts';
import { termCost } from '../cost.ts';

/** A term that takes this many instructions costs more to compute again than to store and load. */
const MIN_KEPT_COST = 8;

/** Positions of the terms that `root` needs, itself included, not looking behind those where `stops` holds. */
function needed(formula: Formula, root: number, stops: (position: number) => boolean): number[] {
  const found = new Set([root]);
  for (const position of found) {
    const term = formula[position];
    if ('args' in term && !stops(position)) for (const arg of term.args) found.add(arg);
  }
  return [...found].sort((a, b) => a - b);
}

/** Replaces each term that `isReplaced` picks by the formula `inserted`, and drops what is then unused. */
export function splice(formula: Formula, isReplaced: (term: Term) => boolean, inserted: Formula): Formula {
  const terms = [...inserted];
  const moved = new Map<number, number>();
  for (const position of needed(formula, formula.length - 1, (at) => isReplaced(formula[at]))) {
    const term = formula[position];
    const renamed = 'args' in term ? ({ ...term, args: term.args.map((arg) => moved.get(arg)) } as Term) : term;
    moved.set(position, isReplaced(term) ? inserted.length - 1 : terms.push(renamed) - 1);
  }
  return terms;
}

/** The formula of the term at `root` alone. */
export function pruned(formula: Formula, root: number): Formula {
  return splice(formula.slice(0, root + 1), () => false, []);
}

export function withStrides(formula: Formula, change: (strides: readonly number[]) => number[]): Formula {
  return formula.map((term) => ('strides' in term ? { ...term, strides: change(term.strides) } : term));
}

/** The costly terms that a later pass would compute again, each with the reduce term whose pass computes it first. */
export function keptTerms(formula: Formula, firstInner: number, axis: number, lanes: number): Map<number, number> {
  const varies = variesFrom(formula, firstInner);
  const computedBy = new Map<number, number>();
  const kept = new Map<number, number>();
  const passes = formula.flatMap((term, position) => (term.kind === 'reduce' ? [[position, term.args[0]]] : []));
  for (const [pass, root] of [...passes, [formula.length, formula.length - 1]]) {
    const used = needed(formula, root, (position) => !varies[position] || computedBy.has(position));
    for (const position of used.filter((at) => varies[at])) {
      const by = computedBy.get(position);
      const behind = needed(formula, position, (at) => !varies[at] || kept.has(at)).filter((at) => varies[at]);
      const cost = behind.reduce((sum, at) => sum + (kept.has(at) ? 1 : termCost(formula[at], axis, lanes)), 0);
      if (by === undefined) computedBy.set(position, pass);
      else if (cost >= MIN_KEPT_COST) kept.set(position, by);
    }
  }
  return kept;
}

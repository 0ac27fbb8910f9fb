/** Rewrites formulas, so that one kernel can stand in for several kinds of step. */
import { BYTES, type DType } from '../../core/dtype.ts';
import type { Layout } from '../../core/layout.ts';
import type { Shape } from '../../core/shape.ts';
import type { Formula, Term } from '../../graph/step.ts';

export type LoadTerm = Extract<Term, { kind: 'load' }>;

/** The layout over the chosen axes, in their order. An axis that it lacks gets a stride of zero. */
export function pickAxes<Strided extends Layout>(layout: Strided, axes: readonly number[]): Strided {
  return { ...layout, strides: axes.map((axis) => layout.strides[axis] ?? 0) };
}

export function overAxes(formula: Formula, axes: readonly number[]): Formula {
  return formula.map((term) => ('strides' in term ? pickAxes(term, axes) : term));
}

/** Puts `replacement`'s result in the place of the term at `position`, and drops the terms that nothing then needs. */
export function substitute(formula: Formula, position: number, replacement: Formula): Formula {
  const terms = [...replacement];
  const places = new Map([[position, terms.length - 1]]);
  const place = (old: number): number => {
    const known = places.get(old);
    if (known !== undefined) return known;
    const term = formula[old];
    const copy = 'args' in term ? ({ ...term, args: term.args.map(place) } as Term) : term;
    places.set(old, terms.push(copy) - 1);
    return terms.length - 1;
  };
  place(formula.length - 1);
  return terms;
}

/** `formula`, with its result converted to `dtype`. */
export function castTo(formula: Formula, dtype: DType): Formula {
  const last = formula.length - 1;
  return formula[last].dtype === dtype ? formula : [...formula, { kind: 'apply', op: 'cast', args: [last], dtype }];
}

/** An epilogue over a domain with more axes at its end, whose anchor is what `reduction` gives over those. */
export function withAnchor(epilogue: Formula, axes: readonly number[], reduction: Formula): Formula {
  const position = epilogue.findIndex(({ kind }) => kind === 'anchor');
  return substitute(overAxes(epilogue, axes), position, castTo(reduction, epilogue[position].dtype));
}

export function loadsOf(formula: Formula): LoadTerm[] {
  return formula.filter((term) => term.kind === 'load');
}

export function inputsOf(formula: Formula): number {
  return new Set(loadsOf(formula).map(({ input }) => input)).size;
}

/** The distinct bytes that a load reads over a domain. */
export function bytesRead({ strides, dtype }: LoadTerm, shape: Shape): number {
  return shape.reduce((bytes, length, axis) => (strides[axis] === 0 ? bytes : bytes * length), BYTES[dtype]);
}

/** The axis along which a view's elements lie closest together; -1 when it has only one element. */
export function closestAxis({ strides }: Layout, shape: Shape): number {
  let closest = -1;
  strides.forEach((step, axis) => {
    if (step === 0 || shape[axis] === 1) return;
    if (closest < 0 || Math.abs(step) <= Math.abs(strides[closest])) closest = axis;
  });
  return closest;
}

/** A formula on a GPU: where its leaves are, and where its result goes. Every kernel ends by storing one. */
import { BYTES } from '../../core/dtype.ts';
import { contiguous, type Layout } from '../../core/layout.ts';
import type { Formula, Term } from '../../graph/step.ts';
import type { Value } from '../../ir/value.ts';
import { decode, encode, narrow, REGISTER_TYPE } from '../../ops/storage.ts';
import { evaluateTerm } from '../formula.ts';
import { type Bound, type BufferSlot, inputBuffer, outputBuffer, ValueSlot } from '../launch.ts';
import { VECTOR_BYTES } from './grid.ts';
import {
  accessesAt,
  type Domain,
  loadAt,
  type Point,
  type Site,
  type SiteSpec,
  storeAt,
  type Vectors,
} from './site.ts';

export interface EpilogueSpec {
  /** Without sizes: each has one stride per dimension, which says only whether it varies there. */
  readonly terms: Formula;
  /** By term: loads and positions have a site, and scalars a value. */
  readonly leaves: readonly { readonly site?: SiteSpec; readonly value?: ValueSlot }[];
  readonly output: SiteSpec;
}

type Epilogue = Bound<EpilogueSpec>;

/** The lanes at which the widest elements that a formula reads or writes fill an access. */
export function widestLanes(formula: Formula): number {
  const moved = formula.filter((term, at) => term.kind === 'load' || at === formula.length - 1);
  return VECTOR_BYTES / Math.max(...moved.map(({ dtype }) => BYTES[dtype]));
}

/** `target` is where the result goes in `memory`: by default, all of the step's output in order. */
export function epilogueSpec(
  formula: Formula,
  domain: Domain,
  vectors: Vectors,
  target: Layout = contiguous(domain.dimensions.flat()),
  memory: BufferSlot = outputBuffer(formula[formula.length - 1].dtype),
): EpilogueSpec {
  const withoutSizes = (term: Term): Term => {
    if (term.kind === 'scalar') return { ...term, slot: 0 };
    if (!('strides' in term)) return term;
    const strides = domain.split(term.strides).map((axes) => Number(axes.some((step) => step !== 0)));
    return term.kind === 'load' ? { ...term, strides, offset: 0, input: 0 } : { ...term, strides, offset: 0 };
  };
  const leafOf = (term: Term): EpilogueSpec['leaves'][number] => {
    if (term.kind === 'scalar')
      return { value: new ValueSlot(REGISTER_TYPE[term.dtype], { scalar: term.slot }, false) };
    if (!('strides' in term)) return {};
    return { site: domain.site(term, term.kind === 'load' ? inputBuffer(term.input, term.dtype) : undefined, vectors) };
  };
  const output = domain.site(target, memory, vectors);
  return { terms: formula.map(withoutSizes), leaves: formula.map(leafOf), output };
}

/** The `i32` indices of a site's lanes. */
export function positionsAt(site: Site, point: Point, lanes: number): Value {
  return point[0].builder.pack(accessesAt(site, point, lanes).map((index) => index.convert('i32')));
}

/** Generates the term `root` at a point. `known` must hold any anchor and reduce terms, and gains what is computed. */
export function termAt(
  { terms, leaves }: Epilogue,
  root: number,
  point: Point,
  lanes: number,
  known: Map<number, Value> = new Map(),
): Value {
  return evaluateTerm(
    terms,
    root,
    (term, position) => {
      const { site, value } = leaves[position];
      if (!site) return (value as Value).splat(lanes);
      return term.kind === 'load' ? decode(loadAt(site, point, lanes), term.dtype) : positionsAt(site, point, lanes);
    },
    known,
  );
}

/** The formula's result at a point, ready for `storeAt`. */
export function resultFrom(epilogue: Epilogue, point: Point, lanes: number, known: Map<number, Value>): Value {
  const last = epilogue.terms.length - 1;
  return encode(termAt(epilogue, last, point, lanes, known), epilogue.terms[last].dtype);
}

/** As `resultFrom`. `anchor` may be wider than its term, as accumulators are. */
export function resultAt(epilogue: Epilogue, point: Point, lanes: number, anchor?: Value): Value {
  const { terms } = epilogue;
  const known = new Map<number, Value>();
  const position = terms.findIndex(({ kind }) => kind === 'anchor');
  if (anchor && terms.length === 1) return encode(anchor, terms[0].dtype);
  if (anchor && position >= 0) known.set(position, narrow(anchor, terms[position].dtype));
  return resultFrom(epilogue, point, lanes, known);
}

/** Applies the formula to an accumulator's lanes, and stores them. The point must be in range. */
export function storeResult(epilogue: Epilogue, point: Point, anchor: Value): void {
  storeAt(epilogue.output, point, resultAt(epilogue, point, anchor.lanes, anchor));
}

/** What the two kernels of reductions share. */
import type { Term } from '../../../graph/step.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { encode, REGISTER_TYPE } from '../../../ops/storage.ts';
import type { Bound, BufferSlot, FormulaSpec, LayoutSpec } from '../../launch.ts';
import { identityOf, tracksPosition } from '../../reducer.ts';
import { registerLanes } from '../access.ts';
import type { Cursor, Vector } from '../cursor.ts';
import type { AxisSpec } from '../tasks.ts';
import type { Reducer } from './fold.ts';

export type ReduceTerm = Extract<Term, { kind: 'reduce' }>;

export interface TrackSpec {
  readonly memory: BufferSlot;
  readonly layout: LayoutSpec;
}

export interface ReduceSpec {
  readonly formula: FormulaSpec;
  readonly axes: readonly AxisSpec[];
  /** Axes in the order of their loops, outermost first. */
  readonly outer: readonly number[];
  readonly inner: readonly number[];
  readonly vector: Vector & { readonly count?: undefined };
  /** What `argmax` and `argmin` report for each point. */
  readonly positions?: { readonly memory?: BufferSlot; readonly layout: LayoutSpec };
  /** Whether the loops meet the positions in increasing order. */
  readonly ordered: boolean;
  /** The output; or, where tasks share a row, one buffer for each part of a partial result. */
  readonly outputs: readonly TrackSpec[];
  readonly perElement: boolean;
}

/** A point, with the terms generated so far that hold there. */
export interface Point {
  readonly cursor: Cursor;
  readonly known: Map<number, Value>;
}

export function reduceTerms({ formula }: Bound<ReduceSpec>): [number, ReduceTerm][] {
  return formula.terms.flatMap((term, position) => (term.kind === 'reduce' ? [[position, term]] : []));
}

/** `first` is the first position, for a fold that meets its positions in order. */
export function reducerOf(builder: Builder, spec: Bound<ReduceSpec>, { op, args }: ReduceTerm, first?: Value): Reducer {
  const { dtype } = spec.formula.terms[args[0]];
  const [worst, nowhere] = identityOf(op, dtype);
  const onBytes = spec.vector.packing !== undefined;
  const value = builder.constant(
    REGISTER_TYPE[dtype],
    onBytes && op === 'min' ? -1 : worst,
    registerLanes(spec.vector),
  );
  // Without a test for ties, a row that holds only the worst value never replaces the identity's position.
  const identity = tracksPosition(op) ? [value, first ?? builder.constant('i32', nowhere, value.lanes)] : [value];
  return { op, identity, ordered: first !== undefined, onBytes };
}

export function resultAt({ formula: { terms }, vector }: Bound<ReduceSpec>, { cursor, known }: Point): Value {
  return encode(cursor.term(terms.length - 1, vector, known), terms[terms.length - 1].dtype);
}

export function movedAll(points: readonly Point[], axis: number, by: Value | number): Point[] {
  return points.map(({ cursor, known }) => ({ cursor: cursor.moved(axis, by), known: new Map(known) }));
}

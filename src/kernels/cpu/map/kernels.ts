/** Three ways to fill a box of the output, always with vectors that are consecutive there. */
import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import { decode, encode } from '../../../ops/storage.ts';
import type { Bound, BufferSlot, FormulaSpec, LayoutSpec } from '../../launch.ts';
import { Cursor, type Known } from '../cursor.ts';
import { interleaveColumns, range, transpose } from '../shuffles.ts';
import { type AxisSpec, boxOfTask, type Interval, type Side, sweep, walk } from '../tasks.ts';

export interface MapSpec {
  readonly formula: FormulaSpec;
  readonly output: { readonly memory: BufferSlot; readonly layout: LayoutSpec };
  readonly dtype: DType;
  readonly axes: readonly AxisSpec[];
  readonly lanes: number;
}

/** Visits the task's box along every axis but `inner`. */
function walkOuter(
  builder: Builder,
  { formula, output, axes }: Bound<MapSpec>,
  inner: readonly number[],
  body: (cursor: Cursor, box: readonly Side[]) => void,
): void {
  const box = boxOfTask(builder, axes);
  const outer = range(axes.length).filter((axis) => !inner.includes(axis));
  walk(box, outer, Cursor.at(formula, [], [output]), (cursor) => body(cursor, box));
}

export interface RowsSpec extends MapSpec {
  readonly unroll: number;
  readonly streaming: boolean;
}

/** Along the last axis, one row after another. */
export function mapRows(builder: Builder, spec: Bound<RowsSpec>): void {
  const { output, dtype, lanes, unroll, streaming } = spec;
  const axis = spec.axes.length - 1;
  const vector = { axis, lanes };
  walkOuter(builder, spec, [axis], (row, box) => {
    const known = row.hoisted([axis], vector);
    sweep(box[axis], lanes, unroll, (column, vectors) => {
      const first = row.moved(axis, column);
      const cursors = range(vectors).map((copy) => first.moved(axis, copy * lanes));
      const results = range(vectors).map((copy) => encode(cursors[copy].result(vector, undefined, known), dtype));
      for (const [copy, cursor] of cursors.entries())
        cursor.write(output, vector, results[copy], streaming && vectors > 1);
    });
  });
}

export interface SquaresSpec extends MapSpec {
  /** The axis along which the `turned` terms are contiguous. */
  readonly partner: number;
  readonly turned: readonly number[];
  /** Side of the patch that is finished before the next, so that its cache lines are used whole on both sides. */
  readonly patch: number;
}

function forEachPatch({ start, end }: Interval, patch: number, body: (part: Interval) => void): void {
  start.builder.loop(start, end, patch, (at) => body({ start: at, end: at.add(patch).min(end) }));
}

/** By squares of lanes × lanes. Transposed operands are loaded their own way, and turned in registers. */
export function mapSquares(builder: Builder, spec: Bound<SquaresSpec>): void {
  const { output, dtype, lanes, partner, turned, patch } = spec;
  const axis = spec.axes.length - 1;
  const [across, down] = [axis, partner].map((along) => ({ axis: along, lanes }));
  const steps = (from: Cursor, along: number): Cursor[] => {
    const cursors = [from];
    while (cursors.length < lanes) cursors.push(cursors[cursors.length - 1].moved(along, 1));
    return cursors;
  };
  const fillSquare = (corner: Cursor, known: Known): void => {
    const columns = steps(corner, axis);
    const squares = turned.map((term) => transpose(columns.map((column) => column.term(term, down, new Map()))));
    steps(corner, partner).forEach((cursor, row) => {
      const loaded = new Map([...known, ...turned.map((term, at): [number, Value] => [term, squares[at][row]])]);
      cursor.write(output, across, encode(cursor.result(across, undefined, loaded), dtype));
    });
  };
  walkOuter(builder, spec, [partner, axis], (plane, box) => {
    const known = plane.hoisted([partner, axis], across);
    const fillPatch = (rows: Interval, columns: Interval): void =>
      sweep(rows, lanes, 1, (row) => {
        const left = plane.moved(partner, row);
        sweep(columns, lanes, 1, (column) => fillSquare(left.moved(axis, column), known));
      });
    forEachPatch(box[partner], patch, (rows) => forEachPatch(box[axis], patch, (columns) => fillPatch(rows, columns)));
  });
}

export interface NarrowSpec extends MapSpec {
  /** The extent of the last axis. The output's rows follow each other with no gap. */
  readonly columns: number;
  /** Loads whose rows do too. */
  readonly flat: readonly number[];
}

/** For rows shorter than a register: `lanes` rows at a time, as full vectors that run on from one row into the next. */
export function mapNarrow(builder: Builder, spec: Bound<NarrowSpec>): void {
  const { formula, output, dtype, lanes, columns, flat } = spec;
  const axis = spec.axes.length - 1;
  const down = { axis: axis - 1, lanes };
  const leaves = formula.terms.flatMap((term, position) => ('strides' in term ? [{ term, position }] : []));
  const loadLeaf = (top: Cursor, position: number): Value[] => {
    const { memory, layout } = formula.leaves[position] as { memory: Memory; layout: Bound<LayoutSpec> };
    if (flat.includes(position)) {
      const { index, offset } = top.address(layout);
      const load = (vector: number): Value => builder.load(memory, index, { lanes, offset: offset + vector * lanes });
      return range(columns).map((vector) => decode(load(vector), formula.terms[position].dtype));
    }
    const loadColumn = (column: number): Value => top.moved(axis, column).term(position, down, new Map());
    const isRepeated = layout.strides[axis].constant === 0;
    return interleaveColumns(isRepeated ? Array(columns).fill(loadColumn(0)) : range(columns).map(loadColumn));
  };
  walkOuter(builder, spec, [down.axis, axis], (plane, box) => {
    const shared = plane.hoisted([down.axis, axis], down);
    const periodic = leaves.filter(({ term, position }) => term.strides[down.axis] === 0 && !shared.has(position));
    const patterns = new Map(periodic.map(({ position }) => [position, loadLeaf(plane, position)]));
    sweep(box[down.axis], lanes, 1, (row) => {
      const top = plane.moved(down.axis, row);
      const known = range(columns).map(() => new Map(shared));
      for (const { position } of leaves.filter(({ position }) => !shared.has(position))) {
        const vectors = patterns.get(position) ?? loadLeaf(top, position);
        for (const [vector, value] of vectors.entries()) known[vector].set(position, value);
      }
      const { index, offset } = top.address(output.layout);
      for (const vector of range(columns)) {
        const result = encode(top.result(down, undefined, known[vector]), dtype);
        builder.store(output.memory, index, result, { offset: offset + vector * lanes });
      }
    });
  });
}

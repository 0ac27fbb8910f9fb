import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { decode } from '../../../ops/storage.ts';
import type { Bound } from '../../launch.ts';
import { type Partial, tracksPosition } from '../../reducer.ts';
import { Cursor, type Track } from '../cursor.ts';
import { interleaveColumns, range, transpose } from '../shuffles.ts';
import { boxOfTask, sweep, walk } from '../tasks.ts';
import { mergeAll } from './fold.ts';
import { movedAll, type Point, type ReduceSpec, reducerOf, reduceTerms, resultAt } from './spec.ts';

/** Whether rows of `length` are runs of memory, long enough to be moved as squares that are turned in registers. */
function suitsSquares({ inner, vector }: Bound<ReduceSpec>, { layout }: Track, length: number): boolean {
  const apart = layout.strides[vector.axis].constant;
  const isRun = inner.length === 1 && layout.strides[inner[0]].constant === 1;
  return isRun && length >= vector.lanes && (apart === undefined || apart >= vector.lanes);
}

/** The first column of each square. The last square overlaps the one before. */
function squareStarts(length: number, lanes: number): number[] {
  return range(Math.ceil(length / lanes)).map((square) => Math.min(square * lanes, length - lanes));
}

function loadBySquares(spec: Bound<ReduceSpec>, cursor: Cursor, points: readonly Point[]): void {
  const { formula, inner, vector } = spec;
  const along = { axis: inner[0], lanes: vector.lanes };
  const rows = cursor.steps(vector.axis, vector.lanes);
  for (const [position, { kind, dtype }] of formula.terms.entries()) {
    const leaf = formula.leaves[position] as Track;
    if (kind !== 'load' || !suitsSquares(spec, leaf, points.length)) continue;
    for (const start of squareStarts(points.length, vector.lanes)) {
      const columns = transpose(rows.map((row) => row.moved(along.axis, start).read(leaf, along)));
      for (const [at, column] of columns.entries()) points[start + at].known.set(position, decode(column, dtype));
    }
  }
}

function storeRows(spec: Bound<ReduceSpec>, cursor: Cursor, points: readonly Point[]): void {
  const {
    inner,
    vector,
    outputs: [output],
  } = spec;
  const { lanes } = vector;
  const results = points.map((point) => resultAt(spec, point));
  if (suitsSquares(spec, output, points.length)) {
    const rows = cursor.steps(vector.axis, lanes);
    for (const start of squareStarts(points.length, lanes)) {
      const square = transpose(results.slice(start, start + lanes));
      for (const [at, row] of rows.entries())
        row.moved(inner[0], start).write(output, { axis: inner[0], lanes }, square[at]);
    }
  } else if (output.layout.strides[vector.axis].constant === points.length) {
    cursor.writeRun(output, interleaveColumns(results));
  } else {
    for (const [at, point] of points.entries()) point.cursor.write(output, vector, results[at]);
  }
}

function finishRows(builder: Builder, spec: Bound<ReduceSpec>, cursor: Cursor): void {
  const { inner, vector } = spec;
  let row = cursor.hoisted(inner, vector);
  let points: Point[] = [{ cursor, known: row }];
  for (const axis of inner) {
    const extent = spec.axes[axis].extent.constant as number;
    points = points.flatMap((point) => range(extent).flatMap((at) => movedAll([point], axis, at)));
  }
  loadBySquares(spec, cursor, points);
  for (const [position, term] of reduceTerms(spec)) {
    const partials = points.map(({ cursor: at, known }, place): Partial => {
      const value = at.term(term.args[0], vector, known);
      return tracksPosition(term.op) ? [value, builder.constant('i32', place, vector.lanes)] : [value];
    });
    row.set(position, mergeAll({ ...reducerOf(builder, spec, term), ordered: spec.ordered }, partials).at(-1) as Value);
    row = cursor.hoisted(inner, vector, row);
    for (const { known } of points) for (const [at, value] of row) known.set(at, value);
  }
  if (spec.perElement) storeRows(spec, cursor, points);
  else cursor.write(spec.outputs[0], vector, resultAt(spec, { cursor, known: row }));
}

export function reduceShort(builder: Builder, spec: Bound<ReduceSpec>): void {
  const { axis, lanes } = spec.vector;
  const box = boxOfTask(builder, spec.axes);
  const looped = spec.outer.filter((other) => other !== axis);
  walk(box, looped, Cursor.at(spec.formula, [], spec.outputs), (cursor) =>
    sweep(box[axis], lanes, 1, (at) => finishRows(builder, spec, cursor.moved(axis, at))),
  );
}

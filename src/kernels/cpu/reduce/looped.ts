import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import type { Bound, ValueSlot } from '../../launch.ts';
import { type Partial, tracksPosition } from '../../reducer.ts';
import { Cursor, type Track } from '../cursor.ts';
import { range } from '../shuffles.ts';
import { boxOfTask, type Side, sweep, walk } from '../tasks.ts';
import { fold, mergeAll, mergeLanes, type Reducer } from './fold.ts';
import {
  movedAll,
  type Point,
  type ReduceSpec,
  type ReduceTerm,
  reducerOf,
  reduceTerms,
  resultAt,
  type TrackSpec,
} from './spec.ts';

export interface LoopedSpec extends ReduceSpec {
  /** Vectors per trip of the innermost loop, and side by side across an outer axis. */
  readonly unroll: number;
  readonly width: number;
  /** For each axis, the loops that a float sum nests. */
  readonly levels: readonly number[];
  /** Where tasks share a row: for each axis, how far the next tile's partial results lie. */
  readonly partStrides?: readonly ValueSlot[];
  /** Costly terms that the pass of reduce term `by` leaves for later ones, in a row of scratch per thread. */
  readonly kept: readonly (TrackSpec & { readonly term: number; readonly by: number; readonly pitch: ValueSlot })[];
}

/** The passes over the rows of one task. */
class RowPasses {
  readonly #builder: Builder;
  readonly #spec: Bound<LoopedSpec>;
  readonly #box: readonly Side[];
  readonly #outputs: readonly Required<Track>[];
  readonly #kept: readonly (Required<Track> & { readonly term: number; readonly by: number })[];
  readonly #isAlong: boolean;

  constructor(builder: Builder, spec: Bound<LoopedSpec>) {
    this.#builder = builder;
    this.#spec = spec;
    const box = boxOfTask(builder, spec.axes);
    this.#box = box;
    this.#isAlong = spec.inner.includes(spec.vector.axis);
    const offset = spec.partStrides?.reduce((sum, by, axis) => sum.add(box[axis].part.mul(by)), builder.index(0));
    this.#outputs = spec.outputs.map((track) => (offset ? { ...track, layout: { ...track.layout, offset } } : track));
    const thread = builder.builtin('thread');
    this.#kept = spec.kept.map((row) => ({ ...row, layout: { ...row.layout, offset: thread.mul(row.pitch) } }));
  }

  generate(): void {
    const { formula, outer, positions, vector, width } = this.#spec;
    const origin = Cursor.at(formula, [], [...this.#outputs, ...this.#kept, ...(positions ? [positions] : [])]);
    const looped = outer.filter((axis) => axis !== vector.axis);
    walk(this.#box, looped, origin, (cursor) => {
      if (this.#isAlong) return this.#finishRows([cursor]);
      sweep(this.#box[vector.axis], vector.lanes, width, (at, vectors) => {
        const first = cursor.moved(vector.axis, at);
        this.#finishRows(range(vectors).map((column) => first.moved(vector.axis, column * vector.lanes)));
      });
    });
  }

  #finishRows(cursors: readonly Cursor[]): void {
    const spec = this.#spec;
    const hoist = ({ cursor, known }: Point): Point => ({
      cursor,
      known: cursor.hoisted(spec.inner, spec.vector, known),
    });
    let rows = cursors.map((cursor) => hoist({ cursor, known: new Map() }));
    for (const [position, term] of reduceTerms(spec)) {
      const folded = this.#fold(rows, position, spec.inner);
      const onBytes = spec.vector.packing !== undefined;
      const partials = this.#isAlong ? folded.map((partial) => mergeLanes(term.op, partial, onBytes)) : folded;
      if (spec.partStrides) {
        for (const [row, { cursor }] of rows.entries()) this.#writePerRow(cursor, partials[row]);
        return;
      }
      for (const [row, { known }] of rows.entries()) known.set(position, partials[row].at(-1) as Value);
      rows = rows.map(hoist);
    }
    for (const row of rows) {
      if (spec.perElement) this.#writePerElement(row);
      else this.#writePerRow(row.cursor, [resultAt(spec, row)]);
    }
  }

  /** Where loops over `axes` start, if they meet positions in order. Counted positions do along any one axis. */
  #firstPosition(row: Cursor, axes: readonly number[]): Value | undefined {
    const { positions, ordered, vector } = this.#spec;
    if (!positions || positions.memory || (!ordered && axes.length > 1)) return undefined;
    const first = axes.reduce((cursor, axis) => cursor.moved(axis, this.#box[axis].start), row);
    return first.read(positions, { ...vector, lanes: 1 }).splat(vector.lanes);
  }

  #fold(rows: readonly Point[], position: number, axes: readonly number[]): Partial[] {
    const spec = this.#spec;
    const [axis, ...deeper] = axes;
    const term = spec.formula.terms[position] as ReduceTerm;
    const reducer = reducerOf(this.#builder, spec, term, this.#firstPosition(rows[0].cursor, axes));
    const side = this.#box[axis];
    const isLast = deeper.length === 0;
    const step = axis === spec.vector.axis ? spec.vector.lanes : 1;
    const isRounded = reducer.op === 'sum' && reducer.identity[0].type !== 'i32';
    const plan = {
      step,
      unroll: isLast ? spec.unroll : 1,
      levels: isRounded ? spec.levels[axis] : 1,
      width: rows.length,
    };
    return fold(reducer, side, plan, (at, count) => {
      const first = movedAll(rows, axis, at);
      return isLast ? this.#trip(first, position, reducer, count) : this.#fold(first, position, deeper);
    });
  }

  /** Reduces `count` consecutive vectors of each row. */
  #trip(rows: readonly Point[], position: number, reducer: Reducer, count: number): Partial[] {
    const { inner, vector, positions } = this.#spec;
    const axis = inner[inner.length - 1];
    const step = this.#isAlong ? vector.lanes : 1;
    const copies = range(count).map((copy) => movedAll(rows, axis, copy * step));
    const values = this.#builder.interleave(count, (copy) => copies[copy].map((point) => this.#visit(point, position)));
    if (!positions || !tracksPosition(reducer.op)) {
      return rows.map((_, row) =>
        mergeAll(
          reducer,
          values.map((vectors) => [vectors[row]]),
        ),
      );
    }
    // Consecutive positions are constants within the trip, so that only the winner's needs computing.
    const first = reducer.ordered ? rows[0].cursor.read(positions, vector) : undefined;
    return rows.map((_, row) => {
      const placeOf = (copy: number): Value =>
        first?.like(copy * step) ?? copies[copy][row].cursor.read(positions, vector);
      const [best, place] = mergeAll(
        reducer,
        values.map((vectors, copy) => [vectors[row], placeOf(copy)]),
      );
      if (!first) return [best, place];
      const apart = positions.layout.strides[axis];
      return [best, count === 1 ? first : first.add(apart.constant === 1 ? place : place.mul(apart.convert('i32')))];
    });
  }

  #visit(point: Point, position: number): Value {
    const { formula, vector } = this.#spec;
    this.#recall(point, position);
    const value = point.cursor.term((formula.terms[position] as ReduceTerm).args[0], vector, point.known);
    for (const row of this.#kept.filter(({ by }) => by === position)) {
      point.cursor.write(row, vector, point.cursor.term(row.term, vector, point.known));
    }
    return value;
  }

  #recall({ cursor, known }: Point, pass: number): void {
    for (const row of this.#kept) if (row.by < pass) known.set(row.term, cursor.read(row, this.#spec.vector));
  }

  #writePerRow(cursor: Cursor, parts: readonly Value[]): void {
    const { vector } = this.#spec;
    for (const [part, track] of this.#outputs.entries()) {
      if (this.#isAlong) cursor.write(track, { axis: vector.axis, lanes: 1 }, parts[part].lane(0));
      else cursor.write(track, vector, parts[part]);
    }
  }

  #writePerElement({ cursor, known }: Point): void {
    const { inner, vector, unroll } = this.#spec;
    const axis = inner[inner.length - 1];
    const step = this.#isAlong ? vector.lanes : 1;
    walk(this.#box, inner.slice(0, -1), cursor, (line) =>
      sweep(this.#box[axis], step, unroll, (at, count) => {
        const first = [{ cursor: line.moved(axis, at), known }];
        const points = range(count).flatMap((copy) => movedAll(first, axis, copy * step));
        const results = this.#builder.interleave(count, (copy) => {
          this.#recall(points[copy], Infinity);
          return resultAt(this.#spec, points[copy]);
        });
        for (const [copy, point] of points.entries()) point.cursor.write(this.#outputs[0], vector, results[copy]);
      }),
    );
  }
}

export function reduceLooped(builder: Builder, spec: Bound<LoopedSpec>): void {
  new RowPasses(builder, spec).generate();
}

/** Ways to fill a box of the output, always with vectors that are consecutive there. */
import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import { ELEMENT_BYTES, type Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import { decode, encode } from '../../../ops/storage.ts';
import type { Bound, BufferSlot, FormulaSpec, LayoutSpec, ValueSlot } from '../../launch.ts';
import { type Span, spanOfBytes } from '../access.ts';
import { Cursor, type Known, LINE_BYTES, type Track } from '../cursor.ts';
import { BLOCK_BYTES, interleaveColumns, range, transpose, transposePacked } from '../shuffles.ts';
import { type AxisSpec, boxOfTask, forEachIn, type Interval, type Side, sweep, walk, widened } from '../tasks.ts';

export interface MapSpec {
  readonly formula: FormulaSpec;
  readonly output: { readonly memory: BufferSlot; readonly layout: LayoutSpec };
  readonly dtype: DType;
  readonly axes: readonly AxisSpec[];
  readonly lanes: number;
  /** As in `Span`. */
  readonly packing?: number;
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

function fillRow(spec: Bound<RowsSpec>, row: Cursor, columns: Interval, nextRow?: (at: Cursor) => Cursor): void {
  const { output, dtype, lanes, packing, unroll, streaming } = spec;
  const axis = spec.axes.length - 1;
  const vector = { axis, lanes, packing };
  const known = row.hoisted([axis], vector);
  sweep(columns, lanes, unroll, (column, vectors) => {
    const first = row.moved(axis, column);
    if (vectors > 1)
      nextRow?.(first).prefetch([...row.formula.leaves, ...(streaming ? [] : [output])], axis, vectors * lanes);
    const cursors = range(vectors).map((copy) => first.moved(axis, copy * lanes));
    const results = column.builder.interleave(vectors, (copy) =>
      encode(cursors[copy].result(vector, undefined, known), dtype),
    );
    for (const [copy, cursor] of cursors.entries())
      cursor.write(output, vector, results[copy], streaming && vectors > 1);
  });
}

/** Along the last axis, one row after another. */
export function mapRows(builder: Builder, spec: Bound<RowsSpec>): void {
  const axis = spec.axes.length - 1;
  walkOuter(builder, spec, [axis], (row, box) => fillRow(spec, row, box[axis]));
}

interface SquaresSpec extends MapSpec {
  /** The axis along which the `turned` loads are contiguous. */
  readonly partner: number;
  readonly turned: readonly number[];
}

/** The rows of a square of one operand, not yet decoded. It is loaded by columns, and turned in registers. */
function loadTurned({ formula, axes, partner }: Bound<SquaresSpec>, corner: Cursor, term: number, span: Span): Value[] {
  const columns = corner.steps(axes.length - 1, span.lanes);
  const loaded = columns.map((column) => column.read(formula.leaves[term] as Track, { ...span, axis: partner }));
  return span.packing ? transposePacked(loaded) : transpose(loaded);
}

/** For transposed operands that fit the cache: by squares of lanes × lanes. */
export function mapSquares(builder: Builder, spec: Bound<SquaresSpec>): void {
  const { formula, output, dtype, lanes, packing, partner, turned } = spec;
  const axis = spec.axes.length - 1;
  const vector = { axis, lanes, packing };
  const fillSquare = (corner: Cursor, shared: Known): void => {
    const squares = turned.map((term) => loadTurned(spec, corner, term, vector));
    for (const [row, cursor] of corner.steps(partner, lanes).entries()) {
      const known = new Map(shared);
      for (const [at, term] of turned.entries()) known.set(term, decode(squares[at][row], formula.terms[term].dtype));
      cursor.write(output, vector, encode(cursor.result(vector, undefined, known), dtype));
    }
  };
  walkOuter(builder, spec, [partner, axis], (plane, box) => {
    const shared = plane.hoisted([partner, axis], vector);
    sweep(box[partner], lanes, 1, (row) => {
      const left = plane.moved(partner, row);
      sweep(box[axis], lanes, 1, (column) => fillSquare(left.moved(axis, column), shared));
    });
  });
}

/** The hardware follows a long row by itself, but each short row of a tile would start with misses. */
const PREFETCHED_ROWS = 2;

interface StagedSpec extends SquaresSpec, RowsSpec {
  /** For each turned load, a tile per thread with rows `pitch` apart. */
  readonly stages: readonly BufferSlot[];
  readonly pitch: ValueSlot;
}

/**
 * For large transposed operands. Each is read in its own order into a tile of scratch, and the output is then written
 * in its own, so that both sides are long runs that the prefetcher follows, and no stride crowds one cache set.
 */
export function mapStaged(builder: Builder, spec: Bound<StagedSpec>): void {
  const { formula, axes, output, lanes, partner, turned, pitch } = spec;
  const axis = axes.length - 1;
  const box = boxOfTask(builder, axes);
  const spans = turned.map((term): Span => {
    const { memory, layout } = formula.leaves[term] as Required<Track>;
    const block = spanOfBytes(memory, BLOCK_BYTES);
    return block.packing && layout.strides[partner].constant === 1 ? block : { lanes };
  });
  const widest = Math.max(lanes, ...spans.map((span) => span.lanes));
  const [rows, columns] = [box[partner], box[axis]].map((side) => widened(side, widest));
  const strides = axes.map((_, at) => (at === partner ? pitch : builder.index(Number(at === axis))));
  const offset = builder.builtin('thread').mul(axes[partner].tile).sub(rows.start).mul(pitch).sub(columns.start);
  const stages = spec.stages.map((memory) => ({ memory, layout: { strides, offset } }));
  const staged = { ...formula, leaves: formula.leaves.map((leaf, term) => stages[turned.indexOf(term)] ?? leaf) };
  const outer = range(axis).filter((at) => at !== partner);
  walk(box, outer, Cursor.at(formula, [], [output, ...stages]), (plane) => {
    turned.forEach((term, at) => {
      const side = spans[at].lanes;
      const squaresPerLine = Math.ceil(LINE_BYTES / ELEMENT_BYTES[stages[at].memory.element] / side);
      sweep(columns, side, 1, (column) => {
        const top = plane.moved(axis, column);
        sweep(rows, side, squaresPerLine, (row, squares) => {
          const first = top.moved(partner, row);
          for (const next of first.moved(axis, side).steps(axis, side))
            next.prefetch([formula.leaves[term]], partner, 1);
          for (const corner of range(squares).map((square) => first.moved(partner, square * side))) {
            const square = loadTurned(spec, corner, term, spans[at]);
            for (const [line, cursor] of corner.steps(partner, side).entries())
              cursor.write(stages[at], { ...spans[at], axis }, square[line]);
          }
        });
      });
    });
    forEachIn(box[partner], (row) =>
      fillRow(spec, plane.reading(staged).moved(partner, row), columns, (at) => at.moved(partner, PREFETCHED_ROWS)),
    );
  });
}

interface NarrowSpec extends MapSpec {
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
      top.writeRun(
        output,
        known.map((terms) => encode(top.result(down, undefined, terms), dtype)),
      );
    });
  });
}

/**
 * Any window is separable: a task first reduces down the image, into rows of scratch whose margins hold the identity,
 * and then along those rows. That takes height + width steps per output, and no test for the left and right edges.
 */
import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { decode, encode, REGISTER_TYPE } from '../../../ops/storage.ts';
import type { Bound, BufferSlot, FormulaSpec, ValueSlot } from '../../launch.ts';
import { identityOf, type Partial } from '../../reducer.ts';
import { advance, loadAlong } from '../access.ts';
import { Cursor } from '../cursor.ts';
import { fold, mergeAll, type Reducer } from '../reduce/fold.ts';
import type { TrackSpec } from '../reduce/spec.ts';
import { range } from '../shuffles.ts';
import { type AxisSpec, boxOfTask, forEachIn, type Interval, sweep, widened } from '../tasks.ts';

/** The window along one axis of the image. */
export interface SlideSpec {
  readonly extent: ValueSlot;
  readonly taps: ValueSlot;
  readonly stride: ValueSlot;
  readonly dilation: ValueSlot;
  readonly padding: ValueSlot;
  readonly levels: number;
}

export interface PoolSpec {
  readonly op: 'max' | 'sum';
  readonly dtype: DType;
  readonly image: BufferSlot;
  readonly epilogue: FormulaSpec;
  readonly output: TrackSpec;
  readonly axes: readonly AxisSpec[];
  readonly down: SlideSpec;
  readonly along: SlideSpec;
  /** Per thread, one row of `pitch` elements for each output row of a tile. */
  readonly lines: BufferSlot;
  readonly pitch: ValueSlot;
  readonly imageLanes: number;
  readonly outputLanes: number;
}

function reducerOf(builder: Builder, { op, dtype }: Bound<PoolSpec>, lanes: number): Reducer {
  return { op, identity: [builder.constant(REGISTER_TYPE[dtype], identityOf(op, dtype)[0], lanes)], ordered: true };
}

/** `tap` gives a few neighbouring vectors, which are reduced side by side. */
function foldTaps(
  reducer: Reducer,
  taps: Interval,
  levels: number,
  width: number,
  tap: (at: Value, vector: number) => Value,
): Value[] {
  const run = (from: Value, count: number): Partial[] =>
    range(width).map((vector) =>
      mergeAll(
        reducer,
        range(count).map((at) => [tap(from.add(at), vector)]),
      ),
    );
  const count = taps.start.constant === 0 ? taps.end.constant : undefined;
  const partials =
    count === undefined ? fold(reducer, taps, { step: 1, unroll: 2, levels, width }, run) : run(taps.start, count);
  return partials.map(([value]) => value);
}

/** A loop over taps wants whole cache lines, and several results in flight. */
function widthOf({ taps }: Bound<SlideSpec>): number {
  return taps.constant === undefined ? 4 : 1;
}

/** Reduces the window's rows into one line of scratch. `line` is where the image's column 0 would go. */
function reduceDown(spec: Bound<PoolSpec>, plane: Value, row: Value, line: Value, columns: Interval): void {
  const { builder } = row;
  const { down, along, imageLanes: lanes } = spec;
  const top = row.mul(down.stride).sub(down.padding);
  const tapsBefore = (limit: Value): Value =>
    limit.sub(top).max(0).add(down.dilation.sub(1)).div(down.dilation).min(down.taps);
  const [first, end] = [tapsBefore(builder.index(0)), tapsBefore(down.extent)];
  const corner = plane.mul(down.extent).add(top).mul(along.extent);
  const tapPitch = down.dilation.mul(along.extent);
  const reduce = (taps: Interval): void =>
    sweep(columns, lanes, widthOf(down), (column, vectors) => {
      const index = corner.add(column);
      const tap = (at: Value, vector: number): Value =>
        decode(builder.load(spec.image, index.add(at.mul(tapPitch)), { lanes, offset: vector * lanes }), spec.dtype);
      const results = foldTaps(reducerOf(builder, spec, lanes), taps, down.levels, vectors, tap);
      for (const [vector, result] of results.entries())
        builder.store(spec.lines, line.add(column), result, { offset: vector * lanes });
    });
  const whole = (): void => reduce({ start: builder.index(0), end: down.taps });
  const isUnrolled = down.taps.constant === undefined ? builder.constant('bool', 0) : end.sub(first).eq(down.taps);
  builder.branch(isUnrolled, whole, () => reduce({ start: first, end }));
}

export function poolSeparable(builder: Builder, spec: Bound<PoolSpec>): void {
  const { along, lines, pitch, output, imageLanes, outputLanes: lanes } = spec;
  const [batch, channels, rows, tileColumns] = boxOfTask(builder, spec.axes);
  const columns = widened(tileColumns, lanes);
  const left = columns.start.mul(along.stride).sub(along.padding);
  const right = columns.end
    .sub(1)
    .mul(along.stride)
    .sub(along.padding)
    .add(along.taps.sub(1).mul(along.dilation))
    .add(1);
  const inside = { start: left.max(0), end: right.min(along.extent).max(imageLanes) };
  const area = spec.axes[2].tile.mul(pitch);
  const base = builder.builtin('thread').mul(area);
  // Lines start a vector late, since that is how far the overlapping vector can reach back.
  const lineOf = (row: Value): Value => base.add(row.sub(rows.start).mul(pitch)).add(imageLanes).sub(left);
  const [identity] = reducerOf(builder, spec, imageLanes).identity;
  builder.loop(base, base.add(area), pitch, (line) => {
    const place = (column: Value): Value => line.add(column.add(imageLanes).sub(left).max(0).min(pitch));
    const clear = (start: Value, end: Value): void =>
      builder.loop(start, end, imageLanes, (at) =>
        builder.store(lines, at.min(line.add(pitch).sub(imageLanes)), identity),
      );
    clear(line, place(inside.start));
    clear(place(inside.end), line.add(pitch));
  });

  const vector = { axis: 3, lanes };
  const { dtype } = spec.epilogue.terms[spec.epilogue.terms.length - 1];
  const reduceAlong = (cursor: Cursor, row: Value): void => {
    const line = lineOf(row).sub(along.padding);
    const known = cursor.hoisted([vector.axis], vector);
    const taps = { start: builder.index(0), end: along.taps };
    sweep(columns, lanes, widthOf(along), (column, vectors) => {
      const first = { index: line.add(column.mul(along.stride)), offset: 0 };
      const tap = (at: Value, copy: number): Value =>
        loadAlong(lines, advance(advance(first, along.dilation, at), along.stride, copy * lanes), along.stride, vector);
      foldTaps(reducerOf(builder, spec, lanes), taps, along.levels, vectors, tap).forEach((pooled, copy) => {
        const here = cursor.moved(vector.axis, column).moved(vector.axis, copy * lanes);
        here.write(output, vector, encode(here.result(vector, pooled, known), dtype));
      });
    });
  };
  forEachIn(batch, (image) =>
    forEachIn(channels, (channel) => {
      const plane = image.mul(spec.axes[1].extent).add(channel);
      const cursor = Cursor.at(spec.epilogue, [image, channel], [output]);
      builder.branch(right.gt(0), () => forEachIn(rows, (row) => reduceDown(spec, plane, row, lineOf(row), inside)));
      forEachIn(rows, (row) => reduceAlong(cursor.moved(2, row), row));
    }),
  );
}

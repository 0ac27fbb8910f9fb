/** Copies blocks of strided matrices into scratch, in the order and type that a microkernel reads. */
import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, ValueLike } from '../../../ir/value.ts';
import { decode } from '../../../ops/storage.ts';
import { type Address, advance, loadAlong, range } from '../access.ts';
import { transpose } from '../shuffles.ts';
import { sweep } from '../tasks.ts';

export interface Matrix {
  readonly memory: Memory;
  readonly dtype: DType;
  readonly start: Value;
  readonly rowStride: Value;
  readonly columnStride: Value;
}

/**
 * Columns in panels of `vectors` vectors: element (row, column) of the panel that starts at column c lies at
 * start + c × panelStride + row × rowStride + column. A `panelStride` of 1 makes it a plain matrix.
 */
export interface Panels {
  readonly memory: Memory;
  readonly start: Value;
  readonly rowStride: Value;
  readonly panelStride: Value;
  readonly vectors: number;
  readonly lanes: number;
}

export function plainPanels(memory: Memory, start: Value, rowStride: Value, lanes: number): Panels {
  return { memory, start, rowStride, panelStride: start.like(1), vectors: 1, lanes };
}

/** A matrix in scratch or a form, which holds elements as they are summed. */
export function scratchMatrix(memory: Memory, start: Value, rowStride: ValueLike, columnStride: ValueLike): Matrix {
  const { builder } = start;
  return {
    memory,
    dtype: memory.element as DType,
    start,
    rowStride: builder.index(rowStride),
    columnStride: builder.index(columnStride),
  };
}

export function matrixFrom(matrix: Matrix, row: ValueLike, column: ValueLike = 0): Matrix {
  const start = matrix.start.add(matrix.rowStride.mul(row)).add(matrix.columnStride.mul(column));
  return { ...matrix, start };
}

export function turn(matrix: Matrix): Matrix {
  return { ...matrix, rowStride: matrix.columnStride, columnStride: matrix.rowStride };
}

export function at(index: Value): Address {
  return { index, offset: 0 };
}

/** Runs `body` on each whole vector of `length` elements, then on what is left with its `count`. */
export function forEachVector(length: Value, lanes: number, body: (first: Value, count?: Value) => void): void {
  const { builder } = length;
  const rest = length.rem(lanes);
  const whole = length.sub(rest);
  builder.loop(0, whole, lanes, (first) => body(first));
  builder.branch(rest.gt(0), () => body(whole, rest));
}

/** For work that may be done twice. The last vector steps back to end on the last element, since masks are slow. */
export function coverByVectors(length: Value, lanes: number, body: (first: Value, count?: Value) => void): void {
  const { builder } = length;
  builder.branch(
    length.ge(lanes),
    () => sweep({ start: builder.index(0), end: length }, lanes, 1, (first) => body(first)),
    () => builder.branch(length.gt(0), () => body(builder.index(0), length)),
  );
}

/** Every other element, `count` of them. Narrow images under a stride of 2 are made of little else. */
function loadEvens(memory: Memory, { index, offset }: Address, lanes: number, count: Value): Value {
  const [low, high] = [0, lanes].map((skip) => {
    const live = count
      .mul(2)
      .sub(1 + skip)
      .max(0)
      .min(lanes);
    return index.builder.load(memory, index, { lanes, offset: offset + skip, count: live });
  });
  return low.shuffle(
    high,
    range(lanes).map((lane) => 2 * lane),
  );
}

function loadRow({ memory, dtype, columnStride }: Matrix, from: Address, lanes: number, count?: Value): Value {
  const loaded =
    count && columnStride.constant === 2
      ? loadEvens(memory, from, lanes, count)
      : loadAlong(memory, from, columnStride, { lanes, count });
  return decode(loaded, dtype);
}

function forEachRowOf(source: Matrix, target: Panels, rows: Value, body: (from: Address, to: Value) => void): void {
  rows.builder.loop(0, rows, 1, (row) =>
    body(at(matrixFrom(source, row).start), target.start.add(row.mul(target.rowStride))),
  );
}

/** Copies into a plain matrix, and writes nothing past the last column. Last vectors step back, as far as they can. */
export function copyExactly(source: Matrix, target: Panels, rows: Value, columns: Value): void {
  const { builder } = rows;
  const move = (from: Address, to: Value, column: Value, lanes: number, count?: Value): void => {
    const value = loadRow(source, advance(from, source.columnStride, column), lanes, count);
    builder.store(target.memory, to.add(column), value, { count });
  };
  const overlapping = (lanes: number) => (): void => {
    const last = columns.sub(lanes);
    forEachRowOf(source, target, rows, (from, to) => {
      builder.loop(0, last, lanes, (column) => move(from, to, column, lanes));
      move(from, to, last, lanes);
    });
  };
  const masked = (): void =>
    builder.branch(columns.gt(0), () =>
      forEachRowOf(source, target, rows, (from, to) => move(from, to, builder.index(0), target.lanes, columns)),
    );
  const half = target.lanes / 2;
  builder.branch(columns.ge(target.lanes), overlapping(target.lanes), () =>
    builder.branch(columns.ge(half), overlapping(half), masked),
  );
}

/** Reads along rows. */
function copyRows(source: Matrix, target: Panels, rows: Value, columns: Value): void {
  const { builder } = rows;
  const { lanes, vectors } = target;
  const { columnStride } = source;
  const width = vectors * lanes;
  const whole = columns.sub(columns.rem(width));
  const move = (from: Address, to: Value, offset: number, count?: Value): void =>
    builder.store(target.memory, to, loadRow(source, from, lanes, count), { offset });
  const forEachRow = (body: (from: Address, to: Value) => void): void => forEachRowOf(source, target, rows, body);
  builder.branch(whole.gt(0), () =>
    forEachRow((from, to) =>
      builder.loop(0, whole, width, (column) => {
        const first = advance(from, columnStride, column);
        const panel = to.add(column.mul(target.panelStride));
        for (const vector of range(vectors)) move(advance(first, columnStride, vector * lanes), panel, vector * lanes);
      }),
    ),
  );
  builder.loop(whole, columns, lanes, (column) => {
    const [count, place] = [columns.sub(column).min(lanes), whole.mul(target.panelStride).add(column.sub(whole))];
    forEachRow((from, to) => move(advance(from, columnStride, column), to.add(place), 0, count));
  });
}

/** Reads along columns, which are contiguous, and transposes squares. It writes no row past the last. */
function copyColumns(builder: Builder, source: Matrix, target: Panels, rows: Value, columns: Value): void {
  const { lanes } = target;
  const width = target.vectors * lanes;
  const copySquare = (column: Value, panel: Value, row: Value, count?: Value): void => {
    const first = matrixFrom(source, row, column).start;
    const live = columns.sub(column);
    const loaded = range(lanes).map(() => builder.variable(builder.constant(target.memory.element as 'f32', 0, lanes)));
    const load = (lane: number, { index, offset }: Address): void =>
      loaded[lane].set(decode(builder.load(source.memory, index, { lanes, offset, count }), source.dtype));
    builder.branch(
      live.ge(lanes),
      () => addressesAlong(first, source.columnStride, lanes).forEach((address, lane) => void load(lane, address)),
      () => {
        for (const lane of range(lanes - 1)) load(lane, advance(at(first), source.columnStride, live.sub(1).min(lane)));
      },
    );
    const to = addressesAlong(panel.add(row.mul(target.rowStride)), target.rowStride, lanes);
    transpose(loaded).forEach((value, lane) => {
      const store = (): void => builder.store(target.memory, to[lane].index, value, { offset: to[lane].offset });
      if (count) builder.branch(count.gt(lane), store);
      else store();
    });
  };
  builder.loop(0, columns, width, (first) => {
    builder.loop(first, first.add(width).min(columns), lanes, (column) => {
      const panel = target.start.add(first.mul(target.panelStride)).add(column.sub(first));
      forEachVector(rows, lanes, (row, count) => copySquare(column, panel, row, count));
    });
  });
}

/** `length` addresses, `stride` apart. */
export function addressesAlong(first: Value, stride: Value, length: number): Address[] {
  const addresses = [at(first)];
  while (addresses.length < length) addresses.push(advance(addresses[addresses.length - 1], stride, 1));
  return addresses;
}

/** Copies and widens a block. Each row of the target is filled up to a whole vector, with arbitrary numbers. */
export function copyBlock(source: Matrix, target: Panels, rows: Value, columns: Value): void {
  const isTransposed = source.rowStride.constant === 1 && source.columnStride.constant !== 1;
  if (isTransposed) copyColumns(rows.builder, source, target, rows, columns);
  else copyRows(source, target, rows, columns);
}

/** Vectors in scratch, a stride apart. */
interface Line {
  readonly start: Value;
  readonly stride: ValueLike;
}

export function loadLine(memory: Memory, { start, stride }: Line, length: number, lanes: number): Value[] {
  const addresses = addressesAlong(start, start.builder.index(stride), length);
  return addresses.map(({ index, offset }) => start.builder.load(memory, index, { lanes, offset }));
}

export function storeLine(memory: Memory, { start, stride }: Line, values: readonly Value[]): void {
  for (const [at, { index, offset }] of addressesAlong(start, start.builder.index(stride), values.length).entries()) {
    start.builder.store(memory, index, values[at], { offset });
  }
}

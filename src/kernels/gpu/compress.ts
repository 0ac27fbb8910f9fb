/**
 * Compresses a matrix by rows, on the device. One buffer holds where each row starts, then each entry's column, then
 * each entry's value. Within a row the entries are in no particular order, but always the same one.
 */
import { BYTES, type DType } from '../../core/dtype.ts';
import { ceilDivide, roundUp } from '../../core/shape.ts';
import type { Formula, View } from '../../graph/step.ts';
import type { Value } from '../../ir/value.ts';
import { applyElementwise } from '../../ops/elementwise.ts';
import { decode, ELEMENT_TYPE } from '../../ops/storage.ts';
import { type Bound, type BufferSlot, buffer, inputBuffer, size, type ValueSlot } from '../launch.ts';
import type { Form, Program } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { gpuLaunch, type Thread, usualWorkgroup, VECTOR_BYTES } from './grid.ts';
import { unsplitLaunch } from './reduction.ts';
import { castTo } from './rewrite.ts';
import { Domain, loadAt, type SiteSpec } from './site.ts';

const THREADS_PER_ROW = 32;
/** Positions in the maker's buffers. */
const [FORM, COUNTS, STARTS] = [0, 2, 3];

export interface SparseMatrix {
  /** Over [rows, depth]. */
  readonly view: View;
  readonly dtype: DType;
  readonly rows: number;
  readonly depth: number;
  /** At least as many as it has. */
  readonly nonZeros: number;
}

/** Where the columns and values begin, each counted in its own elements. */
export function partsOf({ dtype, rows, nonZeros }: SparseMatrix): { columns: number; values: number; bytes: number } {
  const indexBytes = roundUp((rows + 1 + nonZeros) * BYTES.i32, VECTOR_BYTES);
  const bytes = roundUp(indexBytes + (nonZeros + 1) * BYTES[dtype], VECTOR_BYTES);
  return { columns: rows + 1, values: indexBytes / BYTES[dtype], bytes };
}

/** The sum of `count` over the threads before this one, in its run of `span`. */
function countBefore({ builder, id, workgroupSize }: Thread, count: Value, span: number): Value {
  const counts = builder.shared('i32', workgroupSize);
  builder.store(counts, id, count);
  builder.barrier();
  const sum = builder.variable(count.like(0));
  builder.loop(id.sub(id.rem(span)), id, 1, (other) => sum.set(sum.add(builder.load(counts, other))));
  return sum;
}

interface ScanSpec {
  readonly counts: BufferSlot;
  readonly starts: readonly BufferSlot[];
  readonly rows: ValueSlot;
  readonly rowsPerThread: ValueSlot;
  readonly capacity: ValueSlot;
}

/** One workgroup turns the rows' counts into their starts, which never pass the capacity. */
function scanKernel(thread: Thread, { counts, starts, rows, rowsPerThread, capacity }: Bound<ScanSpec>): void {
  const { builder, id } = thread;
  const first = id.mul(rowsPerThread);
  const end = first.add(rowsPerThread).min(rows);
  const sum = builder.variable(builder.constant('i32', 0));
  const record = (row: Value): void => {
    for (const memory of starts) builder.store(memory, row, sum.min(capacity.convert('i32')));
  };
  builder.branch(id.eq(0), () => record(id));
  builder.loop(first, end, 1, (row) => sum.set(sum.add(builder.load(counts, row))));
  sum.set(countBefore(thread, sum, thread.workgroupSize));
  builder.loop(first, end, 1, (row) => {
    sum.set(sum.add(builder.load(counts, row)));
    record(row.add(1));
  });
}

interface FillSpec {
  readonly matrix: SiteSpec;
  readonly dtype: DType;
  readonly starts: BufferSlot;
  readonly rows: ValueSlot;
  readonly depth: ValueSlot;
  /** A writable buffer has one element type, so columns and values each take a launch. */
  readonly writes: 'columns' | 'values';
  readonly form: BufferSlot;
  readonly offset: ValueSlot;
}

function fillKernel(thread: Thread, spec: Bound<FillSpec>): void {
  const { builder, id, group, workgroupSize } = thread;
  const { dtype, starts, rows } = spec;
  const wanted = group.mul(workgroupSize / THREADS_PER_ROW).add(id.div(THREADS_PER_ROW));
  const row = wanted.min(rows.sub(1));
  const forEachEntry = (visit: (column: Value, stored: Value) => void): void =>
    builder.loop(id.rem(THREADS_PER_ROW), wanted.lt(rows).select(spec.depth, 0), THREADS_PER_ROW, (column) => {
      const stored = loadAt(spec.matrix, [row, column], 1);
      builder.branch(applyElementwise('cast', [decode(stored, dtype)], dtype, 'bool').ne(0), () =>
        visit(column, stored),
      );
    });
  const place = builder.variable(builder.constant('i32', 0));
  forEachEntry(() => place.set(place.add(1)));
  place.set(builder.load(starts, row).add(countBefore(thread, place, THREADS_PER_ROW)));
  const end = builder.load(starts, row, { offset: 1 });
  forEachEntry((column, stored) => {
    const entry = spec.writes === 'columns' ? column.convert('i32') : stored;
    builder.branch(place.lt(end), () => builder.store(spec.form, spec.offset.add(place.convert('index')), entry));
    place.set(place.add(1));
  });
}

export function compressedForm(matrix: SparseMatrix, target: GpuTarget): Form<Program> {
  const { dtype, rows, depth, nonZeros } = matrix;
  const view = { ...matrix.view, input: 0 };
  const parts = partsOf(matrix);
  const workgroupSize = usualWorkgroup(target);
  const isEntry = castTo(castTo([{ kind: 'load', dtype, ...view }], 'bool'), 'i32');
  const formula: Formula = [...isEntry, { kind: 'reduce', op: 'sum', args: [isEntry.length - 1], dtype: 'i32' }];
  const counting = { outer: [rows], inner: [depth], formula, perElement: false, into: buffer(COUNTS, 'i32', true) };
  const scan: ScanSpec = {
    counts: buffer(COUNTS, 'i32'),
    starts: [buffer(FORM, 'i32', true), buffer(STARTS, 'i32', true)],
    rows: size(rows),
    rowsPerThread: size(ceilDivide(rows, workgroupSize)),
    capacity: size(nonZeros),
  };
  const fills = (['columns', 'values'] as const).map((writes) => {
    const spec: FillSpec = {
      matrix: new Domain([[rows], [depth]]).site(view, inputBuffer(0, dtype), { along: 1, lanes: 1 }),
      dtype,
      starts: buffer(STARTS, 'i32'),
      rows: size(rows),
      depth: size(depth),
      writes,
      form: buffer(FORM, writes === 'columns' ? 'i32' : ELEMENT_TYPE[dtype], true),
      offset: size(parts[writes]),
    };
    const groups = ceilDivide(rows * THREADS_PER_ROW, workgroupSize);
    return gpuLaunch(fillKernel, spec, { name: 'fillRows', target, workgroupSize, groups });
  });
  const launches = [
    unsplitLaunch(counting, target),
    gpuLaunch(scanKernel, scan, { name: 'scanRows', target, workgroupSize, groups: 1 }),
    ...fills,
  ];
  return {
    input: matrix.view.input,
    key: `compressed ${[rows, depth, nonZeros, view.offset, ...view.strides].join()}`,
    bytes: parts.bytes,
    maker: { launches, forms: [], scratch: [rows * BYTES.i32, (rows + 1) * BYTES.i32] },
  };
}

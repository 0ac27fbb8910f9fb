/** Compresses a mostly zero matrix by rows: where each row's entries start, their columns, and their values. */
import { ceilDivide, roundUp } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { decode } from '../../../ops/storage.ts';
import { type Bound, type BufferSlot, buffer, launchOf, size, type ValueSlot } from '../../launch.ts';
import type { CpuTarget } from '../../target.ts';
import { arithmeticOf, matrixAt, type OperandSpec, operandSpec, type Product } from './product.ts';
import { forEachItem, type Items, shareItems, threadsFor } from './tasks.ts';
import type { Workspace } from './workspace.ts';

/** One buffer under two types. It begins with the position of each row's first entry, and of the end. */
export interface Compressed {
  readonly indices: BufferSlot;
  readonly values: BufferSlot;
  readonly firstColumn: ValueSlot;
  readonly firstValue: ValueSlot;
}

interface CompressSpec {
  readonly rows: Items;
  readonly k: ValueSlot;
  readonly capacity: ValueSlot;
  readonly dense: OperandSpec;
  readonly form: Compressed;
}

type Spec = Bound<CompressSpec>;

/** A strided element may miss the cache. */
const SCAN_CYCLES = 8;

function forEachEntry({ dense, k }: Spec, row: Value, body: (column: Value, value: Value) => void): void {
  const { builder } = row;
  const { memory, start, columnStride, dtype } = matrixAt(dense, [row]);
  builder.loop(0, k, 1, (column) => {
    const value = decode(builder.load(memory, start.add(column.mul(columnStride))), dtype);
    builder.branch(value.ne(0), () => body(column, value));
  });
}

function countEntries(builder: Builder, spec: Spec): void {
  forEachItem(builder, spec.rows, builder.builtin('groupX'), (row) => {
    const count = builder.variable(builder.constant('i32', 0));
    forEachEntry(spec, row, () => count.set(count.add(1)));
    builder.store(spec.form.indices, row, count, { offset: 1 });
  });
}

function addUpCounts(builder: Builder, { form, rows, capacity }: Spec): void {
  const total = builder.variable(builder.index(0));
  builder.store(form.indices, 0, builder.constant('i32', 0));
  builder.loop(0, rows.count, 1, (row) => {
    total.set(total.add(builder.load(form.indices, row, { offset: 1 }).convert('index')).min(capacity));
    builder.store(form.indices, row, total.convert('i32'), { offset: 1 });
  });
}

function fillEntries(builder: Builder, spec: Spec): void {
  const { form } = spec;
  forEachItem(builder, spec.rows, builder.builtin('groupX'), (row) => {
    const entry = builder.variable(builder.load(form.indices, row).convert('index'));
    forEachEntry(spec, row, (column, value) =>
      builder.branch(entry.lt(spec.capacity), () => {
        builder.store(form.indices, form.firstColumn.add(entry), column.convert('i32'));
        builder.store(form.values, form.firstValue.add(entry), value);
        entry.set(entry.add(1));
      }),
    );
  });
}

/** Of A, which is the same matrix throughout the batch and has at most `capacity` entries. */
export function compressedForm(
  product: Product,
  capacity: number,
  workspace: Workspace,
  target: CpuTarget,
): Compressed {
  const { dtype, m, k, a } = product;
  const { type, bytes } = arithmeticOf(dtype, target);
  const strides = a.strides.slice(-2);
  const firstValue = ceilDivide(roundUp(m + 1 + capacity, 2) * 4, bytes);
  const positions = { firstColumn: size(m + 1), firstValue: size(firstValue) };
  const threads = threadsFor(m * k * SCAN_CYCLES, target);
  const { items, tasks } = shareItems(m, k * SCAN_CYCLES, threads);
  const spec: CompressSpec = {
    rows: items,
    k: size(k),
    capacity: size(capacity),
    dense: operandSpec({ input: 0, strides, offset: a.offset }, dtype),
    form: { indices: buffer(0, 'i32', true), values: buffer(0, type, true), ...positions },
  };
  const launches = [
    launchOf(countEntries, spec, { name: 'count_entries', dialect: target, groups: [tasks], threads }),
    launchOf(addUpCounts, spec, { name: 'add_up_counts', dialect: target, groups: [1], threads: 1 }),
    launchOf(fillEntries, spec, { name: 'fill_entries', dialect: target, groups: [tasks], threads }),
  ];
  const indices = workspace.form('i32', {
    input: a.input,
    key: `compressed ${dtype} ${m}x${k} ${strides} ${a.offset} ${capacity}`,
    bytes: (firstValue + capacity) * bytes,
    maker: { launches, forms: [], scratch: [] },
  });
  return { indices, values: buffer(indices.position, type), ...positions };
}

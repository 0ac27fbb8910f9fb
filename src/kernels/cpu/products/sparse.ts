/**
 * A product whose A is mostly zeros. A task copies a few vectors' width of B, and each entry of a row of A then adds one
 * row of that copy to sums in registers.
 *
 * A skipped zero times NaN or infinity should have given NaN. So the copy is checked, and the dense product follows if
 * it was not finite.
 */
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, type BufferSlot, launchOf, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { range } from '../access.ts';
import { coordinatesOf } from '../cursor.ts';
import { type Private, pitchFor, privateScratch } from './block.ts';
import { copyBlock, forEachVector, plainPanels, scratchMatrix } from './copy.ts';
import { type EpilogueSpec, epilogueSpec, Outlet } from './epilogue.ts';
import { FiniteCheck } from './guard.ts';
import { multiplyAdd } from './microkernel.ts';
import {
  arithmeticOf,
  columnStride,
  isTurned,
  matrixAt,
  type OperandSpec,
  operandSpec,
  type Product,
  rowStride,
  type SumType,
} from './product.ts';
import { type Compressed, compressedForm } from './sparse-form.ts';
import { chooseBlock, MAX_TASK_CYCLES, threadsFor } from './tasks.ts';
import type { Workspace } from './workspace.ts';

/** Rows whose sums wait for the epilogue together. */
const GROUP_ROWS = 64;
/** Independent sums that hide the latency of an addition. */
const CHAINS = 4;
const MAX_VECTORS = 8;
/** Of one thread's copy of B. */
const MAX_COPY_BYTES = 2 ** 22;
/** Cycles to read an entry, to add one vector of B, to start and finish a row, and to copy and check a vector. */
const ENTRY_CYCLES = 1.2;
const VECTOR_CYCLES = 1;
const ROW_CYCLES = 30;
const COPY_CYCLES = 8;

interface SparseSpec {
  /** [...batch, blocks across, blocks down] */
  readonly grid: readonly ValueSlot[];
  readonly blockRows: ValueSlot;
  readonly m: ValueSlot;
  readonly n: ValueSlot;
  readonly k: ValueSlot;
  readonly vectors: number;
  /** 1 where B is a single column. */
  readonly lanes: number;
  readonly fullLanes: number;
  readonly a: Compressed;
  readonly b: OperandSpec;
  readonly copy: Private;
  readonly sums: Private;
  readonly turned?: Private & { readonly pitch: ValueSlot };
  readonly flag: BufferSlot;
  readonly epilogue: EpilogueSpec;
}

type Spec = Bound<SparseSpec>;

function copyDense(spec: Spec, corner: readonly Value[], start: Value, columns: Value): void {
  const { builder } = start;
  const { k, fullLanes: lanes } = spec;
  const { memory } = spec.copy;
  const width = spec.vectors * spec.lanes;
  const b = matrixAt(spec.b, corner);
  const target = plainPanels(memory, start, builder.index(width), lanes);
  if (width === 1)
    copyBlock({ ...b, rowStride: builder.index(0), columnStride: b.rowStride }, target, builder.index(1), k);
  else copyBlock(b, target, k, columns);
  if (memory.element === 'i32') return;
  const check = new FiniteCheck(builder, memory, lanes);
  const include = (first: Value, length: Value): void =>
    forEachVector(length, lanes, (at, count) => check.include(builder.load(memory, first.add(at), { lanes, count })));
  if (width === 1) include(start, k);
  else builder.loop(start, start.add(k.mul(width)), width, (row) => include(row, columns));
  check.report(spec.flag);
}

function multiplyRow({ a, copy, vectors, lanes }: Spec, row: Value, copyStart: Value): Value[] {
  const { builder } = row;
  const chains = ceilDivide(CHAINS, vectors);
  const zero = builder.constant(copy.memory.element as SumType, 0, lanes);
  const sums = range(vectors).map(() => range(chains).map(() => builder.variable(zero)));
  const accumulate = (entry: Value, chain: number): void => {
    const column = builder.load(a.indices, a.firstColumn.add(entry), { offset: chain }).convert('index');
    const value = builder.load(a.values, a.firstValue.add(entry), { lanes, offset: chain, splat: true });
    const index = copyStart.add(column.mul(vectors * lanes));
    for (const [vector, { [chain]: sum }] of sums.entries()) {
      sum.set(multiplyAdd(value, builder.load(copy.memory, index, { lanes, offset: vector * lanes }), sum));
    }
  };
  const [first, end] = [0, 1].map((offset) => builder.load(a.indices, row, { offset }).convert('index'));
  const whole = end.sub(end.sub(first).rem(chains));
  builder.loop(first, whole, chains, (entry) => {
    for (const chain of range(chains)) accumulate(entry, chain);
  });
  if (chains > 1) builder.loop(whole, end, 1, (entry) => accumulate(entry, 0));
  return sums.map((chain: Value[]) => chain.reduce((total, sum) => total.add(sum)));
}

function sparseProduct(builder: Builder, spec: Spec): void {
  const { sums, turned, lanes } = spec;
  const width = spec.vectors * lanes;
  const thread = builder.builtin('thread');
  const [rowAxis, columnAxis] = [spec.grid.length - 2, spec.grid.length - 1];
  const place = coordinatesOf(builder, builder.builtin('groupX'), spec.grid);
  const batch = place.slice(0, rowAxis);
  const [left, top] = [place[rowAxis].mul(width), place[columnAxis].mul(spec.blockRows)];
  const [columns, bottom] = [spec.n.sub(left).min(width), top.add(spec.blockRows).min(spec.m)];
  const [copyStart, start] = [thread.mul(spec.copy.length), thread.mul(sums.length)];
  copyDense(spec, [...batch, builder.index(0), left], copyStart, columns);
  builder.loop(top, bottom, GROUP_ROWS, (first) => {
    const rows = bottom.sub(first).min(GROUP_ROWS);
    builder.loop(0, rows, 1, (row) => {
      for (const [vector, sum] of multiplyRow(spec, first.add(row), copyStart).entries()) {
        builder.store(sums.memory, start.add(row.mul(width)), sum, { offset: vector * lanes });
      }
    });
    const outlet = Outlet.at(spec.epilogue, [...batch, first, left]);
    const block = scratchMatrix(sums.memory, start, width, 1);
    if (width === 1) outlet.writeRun(rowAxis, rows, sums.memory, start);
    else if (turned)
      outlet.writeTurned(
        rowAxis,
        block,
        rows,
        columns,
        plainPanels(turned.memory, thread.mul(turned.length), turned.pitch, lanes),
      );
    else outlet.writeRows(rowAxis, block, rows, columns);
  });
}

/** How many entries A has at most, if it can be compressed. A broadcast view could repeat its buffer's. */
export function entriesOf({ a, m, k }: Product): number | undefined {
  const isShared = a.strides.slice(0, -2).every((stride) => stride === 0);
  const fitsIndices = Math.max(a.nonZeros ?? Infinity, m, k) < 2 ** 31 - 1;
  if (!a.reused || a.nonZeros === undefined || !isShared || !fitsIndices) return undefined;
  return rowStride(a) === 0 || columnStride(a) === 0 ? undefined : Math.min(a.nonZeros, m * k);
}

/** The widths worth trying, in vectors, the usual best first. */
export function sparseWidths({ dtype, n, k }: Product, target: CpuTarget): number[] {
  const { bytes, lanes } = arithmeticOf(dtype, target);
  const perVector = k * bytes * (n === 1 ? 1 : lanes);
  const cached = Math.max(2, Math.floor(target.cacheBytes[1] / 2 / perVector));
  const widths = [cached, 2 * cached, 1].map((vectors) => Math.min(vectors, MAX_VECTORS, ceilDivide(n, lanes)));
  return [...new Set(widths)].filter((vectors) => vectors * perVector <= MAX_COPY_BYTES);
}

function blockCycles({ m, n, k }: Product, entries: number, vectors: number, rows: number): number {
  const perRow = ROW_CYCLES + vectors * 4 + (entries / m) * (ENTRY_CYCLES + vectors * VECTOR_CYCLES);
  return rows * perRow + k * (n === 1 ? 1 : vectors * COPY_CYCLES);
}

/** Of one matrix of the batch. */
export function sparseCycles(product: Product, entries: number, vectors: number, target: CpuTarget): number {
  const { lanes, bytes } = arithmeticOf(product.dtype, target);
  const isCached = product.n === 1 || product.k * vectors * lanes * bytes <= target.cacheBytes[1] / 2;
  return (
    (isCached ? 1 : 1.5) * ceilDivide(product.n, vectors * lanes) * blockCycles(product, entries, vectors, product.m)
  );
}

/** It raises `flag` if B is not finite. */
export function sparseLaunch(
  product: Product,
  vectors: number,
  flag: BufferSlot,
  workspace: Workspace,
  target: CpuTarget,
): Launch {
  const { dtype, batch, m, n, k } = product;
  const { type, bytes, lanes: fullLanes } = arithmeticOf(dtype, target);
  const entries = entriesOf(product) ?? m * k;
  const lanes = n === 1 ? 1 : fullLanes;
  const width = vectors * lanes;
  const threads = threadsFor(
    sizeOf(batch) * sparseCycles(product, entries, vectors, target),
    target,
    k * width * bytes,
  );
  const block = chooseBlock({
    copies: sizeOf(batch),
    rows: { length: m, unit: GROUP_ROWS, most: Infinity },
    columns: { length: n, unit: width, most: width },
    threads,
    mostCycles: MAX_TASK_CYCLES,
    cycles: (rows) => blockCycles(product, entries, vectors, rows),
  });
  const grid = [...batch, ceilDivide(n, width), ceilDivide(m, block.rows)];
  const pitch = pitchFor(GROUP_ROWS);
  const spec: SparseSpec = {
    grid: grid.map(size),
    blockRows: size(block.rows),
    m: size(m),
    n: size(n),
    k: size(k),
    vectors,
    lanes,
    fullLanes,
    a: compressedForm(product, entries, workspace, target),
    b: operandSpec(product.b, dtype),
    copy: privateScratch(workspace, type, k * width, threads),
    sums: privateScratch(workspace, type, GROUP_ROWS * width, threads),
    turned: isTurned(product)
      ? { ...privateScratch(workspace, type, width * pitch, threads), pitch: size(pitch) }
      : undefined,
    flag,
    epilogue: epilogueSpec(product.output, target),
  };
  return launchOf(sparseProduct, spec, { name: 'sparse_product', dialect: target, groups: [sizeOf(grid)], threads });
}

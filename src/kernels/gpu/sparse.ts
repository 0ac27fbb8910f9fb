/**
 * A product with a reused operand that is mostly zeros, through its compressed rows.
 *
 * A zero times NaN or infinity is NaN, so skipping zeros is right only against finite numbers. A first launch finds the
 * largest magnitude in each column of the dense operand, and a column that is not finite takes the whole dense sum.
 */
import { BYTES, type DType } from '../../core/dtype.ts';
import { contiguous } from '../../core/layout.ts';
import { ceilDivide, type Shape, sizeOf } from '../../core/shape.ts';
import type { Formula, MatmulStep, View } from '../../graph/step.ts';
import type { Value } from '../../ir/value.ts';
import { decode, ELEMENT_TYPE, REGISTER_TYPE } from '../../ops/storage.ts';
import { type Bound, type BufferSlot, buffer, inputBuffer, size, type ValueSlot } from '../launch.ts';
import type { Launch, Program, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { compressedForm, partsOf, type SparseMatrix } from './compress.ts';
import { type EpilogueSpec, epilogueSpec, storeResult } from './epilogue.ts';
import {
  alignmentOf,
  ceilPowerOfTwo,
  floorPowerOfTwo,
  gpuLaunch,
  occupancyOf,
  range,
  residentThreads,
  type Thread,
  usualWorkgroup,
  VECTOR_BYTES,
} from './grid.ts';
import { copyLaunch } from './map.ts';
import { multiplyAdd } from './product-kernel.ts';
import { unsplitLaunch } from './reduction.ts';
import { overAxes, pickAxes } from './rewrite.ts';
import { around } from './search.ts';
import { Domain, lanesOf, loadAt, type SiteSpec, unflatten } from './site.ts';
import { Team, type TeamShape, teamSharedBytes } from './team.ts';

/** Entries that a thread has in flight. */
const UNROLL = 4;
const REGISTERS = 64;
/** An entry costs this many dense elements: against one vector, where memory is the limit, and against many. */
const [VECTOR_COST, MATRIX_COST] = [6, 40];
/** A smaller dense product is over before a second launch could start. */
const MIN_DENSE_ELEMENTS = 2 ** 22;
/** Buffers beyond the step's inputs: the output, the form as two types, the magnitudes and the dense operand's copy. */
const EXTRA_BUFFERS = 5;

/** The product as [rows] of the sparse operand by [columns] of the dense one, which take in the batch. */
interface SparseProduct {
  readonly matrix: SparseMatrix;
  readonly columns: Shape;
  /** Over [...columns, depth]. */
  readonly dense: View;
  /** The result's axes, as [rows, ...columns]. */
  readonly order: readonly number[];
}

/** `span` neighbouring threads take neighbouring columns, and `team` such spans share a row's entries. */
type SparseSchedule = { workgroup: number; span: number; team: number; lanes: number };

interface SparseSpec {
  readonly dtype: DType;
  readonly indices: BufferSlot;
  readonly values: BufferSlot;
  readonly parts: { readonly columns: ValueSlot; readonly values: ValueSlot };
  readonly matrix: SiteSpec;
  readonly dense: SiteSpec;
  readonly magnitudes: BufferSlot | undefined;
  readonly rows: ValueSlot;
  readonly rowGroups: ValueSlot;
  readonly vectors: ValueSlot;
  readonly depth: ValueSlot;
  readonly team: TeamShape;
  readonly lanes: number;
  readonly epilogue: EpilogueSpec;
}

function sparseProductOf(step: MatmulStep): SparseProduct | undefined {
  const rank = step.batch.length;
  const batch = range(rank);
  const turned = pickAxes(step.b, [...batch, rank + 1, rank]);
  const products = [
    { view: step.a, rows: step.m, dense: turned, length: step.n, order: [rank, ...batch, rank + 1] },
    { view: turned, rows: step.n, dense: step.a, length: step.m, order: [rank + 1, ...batch, rank] },
  ].flatMap(({ view, rows, dense, length, order }): SparseProduct[] => {
    const { dtype, nonZeros } = step.inputs[view.input];
    // A view that repeats elements could have more entries than its buffer has.
    const isOneMatrix = view.strides.every((stride, axis) => (stride === 0) === axis < rank);
    if (nonZeros === undefined || nonZeros >= 2 ** 30 || !isOneMatrix) return [];
    const matrix = { view: pickAxes(view, [rank, rank + 1]), dtype, rows, depth: step.k, nonZeros };
    return [{ matrix, columns: [...step.batch, length], dense, order }];
  });
  return products.sort((a, b) => a.matrix.nonZeros / a.matrix.rows - b.matrix.nonZeros / b.matrix.rows)[0];
}

/** Whether skipping zeros is expected to beat the dense kernels. */
export function favoursSparse(step: MatmulStep): boolean {
  const product = sparseProductOf(step);
  if (!product) return false;
  const { rows, depth, nonZeros } = product.matrix;
  const cost = Math.min(MATRIX_COST, VECTOR_COST * Math.sqrt(sizeOf(product.columns)));
  return rows * depth >= MIN_DENSE_ELEMENTS && nonZeros * cost < rows * depth;
}

/** Tested on the bits, because a shader compiler may assume that every float is finite. */
function isUnbounded(value: Value): Value {
  const exponent = value.type === 'f64' ? 0x7ff00000 : 0x7f800000;
  return (value.type === 'f64' ? value.highWord() : value.bitcast()).and(exponent).eq(exponent);
}

function sparseKernel(thread: Thread, spec: Bound<SparseSpec>): void {
  const { builder, id, workgroupSize } = thread;
  const { dtype, indices, parts, magnitudes, lanes } = spec;
  const team = new Team(thread, spec.team);
  const perRow = spec.team.size * spec.team.spacing;
  // Rows vary fastest, so that the workgroups that run together read the same columns.
  const [columnGroup, rowGroup] = unflatten(thread.group, [spec.rowGroups]);
  const wantedRow = rowGroup.mul(workgroupSize / perRow).add(id.div(perRow));
  const wantedVector = columnGroup.mul(spec.team.spacing).add(id.rem(spec.team.spacing));
  const [row, column] = [wantedRow.min(spec.rows.sub(1)), wantedVector.min(spec.vectors.sub(1)).mul(lanes)];
  const sum = builder.variable(builder.constant(REGISTER_TYPE[dtype], 0, lanes));
  const denseAt = (depth: Value): Value => decode(loadAt(spec.dense, [column, depth], lanes), dtype);

  const addEveryElement = (): void =>
    builder.loop(team.member, spec.depth, team.size, (depth) => {
      sum.set(multiplyAdd(denseAt(depth), decode(loadAt(spec.matrix, [row, depth], 1), dtype), sum));
    });
  const addEntries = (): void => {
    const [start, end] = [0, 1].map((offset) => builder.load(indices, row, { offset }).convert('index'));
    builder.loop(start.add(team.member), end, team.size * UNROLL, (first) => {
      const entries = range(UNROLL).map((turn) => {
        const entry = first.add(turn * team.size);
        const inRange = entry.min(end.sub(1));
        const depth = builder.load(indices, parts.columns.add(inRange)).convert('index');
        return { live: entry.lt(end), depth, value: builder.load(spec.values, parts.values.add(inRange)) };
      });
      const factors = entries.map(({ depth }) => denseAt(depth));
      for (const [turn, { live, value }] of entries.entries()) {
        sum.set(live.select(multiplyAdd(factors[turn], decode(value, dtype), sum), sum));
      }
    });
  };
  const largest = magnitudes ? lanesOf(builder.load(magnitudes, column, { lanes })) : [];
  const unbounded = largest.map(isUnbounded).reduce((a, b) => a.or(b), builder.constant('bool', 0));
  builder.branch(unbounded, addEveryElement, addEntries);

  const [[total]] = team.combine('sum', [[sum]]);
  const stores = wantedRow.lt(spec.rows).and(wantedVector.lt(spec.vectors)).and(team.member.eq(0));
  builder.branch(stores, () => storeResult(spec.epilogue, [row, column], total));
}

function sparseProgram(step: MatmulStep, product: SparseProduct, schedule: SparseSchedule, target: GpuTarget): Program {
  const { matrix, columns, order } = product;
  const { dtype, rows, depth } = matrix;
  const { workgroup, span, team, lanes } = schedule;
  const wide = REGISTER_TYPE[dtype];
  const formAt = 1 + step.inputs.length;
  const axes = range(columns.length);
  const launches: Launch[] = [];
  const scratch: number[] = [];

  let { dense } = product;
  if (sizeOf(columns) > 1 && dense.strides[columns.length - 1] !== 1) {
    // Each entry reads one depth of many columns, so those have to lie together.
    const shape = [depth, ...columns];
    const copy = buffer(formAt + 1, ELEMENT_TYPE[dtype], true);
    const { launch, bytes } = copyLaunch({ ...pickAxes(dense, [columns.length, ...axes]), dtype }, shape, copy, target);
    launches.push(launch);
    scratch.push(bytes);
    dense = pickAxes({ input: formAt, ...contiguous(shape) }, [...axes.map((axis) => axis + 1), 0]);
  }
  const magnitudesAt = formAt + 1 + scratch.length;
  if (wide !== 'i32') {
    const formula: Formula = [
      { kind: 'load', dtype, ...dense },
      { kind: 'apply', op: 'abs', args: [0], dtype: wide },
      { kind: 'reduce', op: 'max', args: [1], dtype: wide },
    ];
    const into = buffer(magnitudesAt, wide, true);
    launches.push(unsplitLaunch({ outer: columns, inner: [depth], formula, perElement: false, into }, target));
    scratch.push(sizeOf(columns) * BYTES[wide]);
  }

  const parts = partsOf(matrix);
  const vectors = sizeOf(columns) / lanes;
  const rowGroups = ceilDivide(rows, workgroup / (span * team));
  const written = pickAxes(contiguous([...step.batch, step.m, step.n]), order);
  const spec: SparseSpec = {
    dtype,
    indices: buffer(formAt, 'i32'),
    values: buffer(formAt, ELEMENT_TYPE[dtype]),
    parts: { columns: size(parts.columns), values: size(parts.values) },
    matrix: new Domain([[rows], [depth]]).site(matrix.view, inputBuffer(matrix.view.input, dtype), {
      along: 1,
      lanes: 1,
    }),
    dense: new Domain([columns, [depth]]).site(dense, inputBuffer(dense.input, dtype), { along: 0, lanes }),
    magnitudes: wide === 'i32' ? undefined : buffer(magnitudesAt, wide),
    rows: size(rows),
    rowGroups: size(rowGroups),
    vectors: size(vectors),
    depth: size(depth),
    team: { size: team, spacing: span },
    lanes,
    epilogue: epilogueSpec(overAxes(step.epilogue, order), new Domain([[rows], columns]), { along: 1, lanes }, written),
  };
  const groups = rowGroups * ceilDivide(vectors, span);
  launches.push(gpuLaunch(sparseKernel, spec, { name: 'sparseProduct', target, workgroupSize: workgroup, groups }));
  return { launches, forms: [compressedForm(matrix, target)], scratch };
}

export function* sparseRecipes(step: MatmulStep, target: GpuTarget): Generator<Recipe> {
  const product = sparseProductOf(step);
  if (!product || step.inputs.length + EXTRA_BUFFERS > target.maxBuffersPerKernel) return;
  const { dtype, rows, nonZeros } = product.matrix;
  const bytes = BYTES[REGISTER_TYPE[dtype]];
  const lanes = alignmentOf(VECTOR_BYTES / bytes, product.columns.slice(-1));
  const vectors = sizeOf(product.columns) / lanes;
  const workgroup = usualWorkgroup(target);
  const span = Math.min(32, ceilPowerOfTwo(vectors));
  const wanted = Math.max(32 / span, ceilPowerOfTwo(residentThreads(target) / (rows * vectors)));
  const team = Math.min(wanted, workgroup / span, floorPowerOfTwo(nonZeros / rows / 2));
  const options = { team: [team * 2, team / 2, team * 4, team / 4], span: [span / 2, span / 4] };
  for (const schedule of around({ workgroup, span, team, lanes }, options)) {
    if (schedule.team < 1 || schedule.span < 1 || schedule.team * schedule.span > workgroup) continue;
    const sharedBytes = teamSharedBytes(
      target,
      workgroup,
      { size: schedule.team, spacing: schedule.span },
      lanes,
      bytes,
    );
    const occupancy = occupancyOf(target, { workgroupSize: workgroup, registers: REGISTERS, sharedBytes });
    if (occupancy === 0) continue;
    yield {
      family: 'matmul.sparse',
      schedule,
      occupancy,
      program: () => sparseProgram(step, product, schedule, target),
    };
  }
}

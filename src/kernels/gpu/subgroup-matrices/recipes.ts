/** Products of f16 on the matrix units that some WebGPU adapters offer. */
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { MatmulStep, Step } from '../../../graph/step.ts';
import { size } from '../../launch.ts';
import type { Program, Recipe } from '../../program.ts';
import type { GpuTarget } from '../../target.ts';
import { epilogueSpec } from '../epilogue.ts';
import { alignmentOf, gpuLaunch, range } from '../grid.ts';
import { pickAxes } from '../rewrite.ts';
import { Domain } from '../site.ts';
import type { Operand } from '../tile-loader.ts';
import type { FragmentShape } from './fragments.ts';
import { HALVES, halfTileBytes, halfTileSpec } from './half-tile.ts';
import { type MatrixProductSpec, matrixProductKernel, RESULT_LANES } from './kernel.ts';

type Schedule = Record<'down' | 'across' | 'rows' | 'columns' | 'steps', number>;

/** [subgroups down, subgroups across, a subgroup's rows and columns of fragments, fragments deep], fastest on large products first. */
const TILES: readonly (readonly number[])[] = [
  [2, 2, 4, 4, 2],
  [2, 2, 4, 4, 4],
  [2, 4, 4, 2, 4],
  [2, 4, 4, 4, 2],
  [4, 2, 4, 4, 2],
  [2, 2, 2, 2, 4],
  [2, 2, 4, 2, 2],
  [2, 2, 2, 4, 4],
  [2, 2, 1, 1, 4],
];
/** With a shorter side than this, memory is the limit and most of a fragment would be padding. */
const MIN_SIDE = 16;

function operandsOf({ batch, m, n, k, a, b }: MatmulStep): Operand[] {
  const rank = batch.length;
  return [
    { domain: new Domain([batch, [m], [k]]), view: a, bounds: [] },
    { domain: new Domain([batch, [n], [k]]), view: pickAxes(b, [...range(rank), rank + 1, rank]), bounds: [] },
  ];
}

function extentsOf({ down, across, rows, columns }: Schedule, shape: FragmentShape): number[] {
  return [down * rows * shape.m, across * columns * shape.n];
}

function groupsOf(step: MatmulStep, schedule: Schedule, shape: FragmentShape): number {
  const [tileRows, tileColumns] = extentsOf(schedule, shape);
  return sizeOf(step.batch) * ceilDivide(step.m, tileRows) * ceilDivide(step.n, tileColumns);
}

function fits(step: MatmulStep, schedule: Schedule, target: GpuTarget, shape: FragmentShape): boolean {
  const subgroups = schedule.down * schedule.across;
  const threads = subgroups * target.subgroupSize;
  const [extents, depth] = [extentsOf(schedule, shape), schedule.steps * shape.k];
  const [aBytes, bBytes] = operandsOf(step).map((operand, at) => halfTileBytes(operand, extents[at], depth));
  const sharedBytes = aBytes + bBytes + subgroups * shape.m * shape.n * Float32Array.BYTES_PER_ELEMENT;
  const even = extents.every((extent) => (extent * depth) % (HALVES * threads) === 0);
  return even && threads <= target.maxWorkgroupSize && sharedBytes <= target.sharedBytesPerWorkgroup;
}

function programOf(step: MatmulStep, schedule: Schedule, target: GpuTarget, shape: FragmentShape): Program {
  const { batch, m, n, k } = step;
  const [extents, depth] = [extentsOf(schedule, shape), schedule.steps * shape.k];
  const [a, b] = operandsOf(step).map((operand, at) => halfTileSpec(operand, extents[at], depth));
  const outputLanes = alignmentOf(RESULT_LANES, [n]);
  const spec: MatrixProductSpec = {
    a,
    b,
    epilogue: epilogueSpec(step.epilogue, new Domain([batch, [m], [n]]), { along: 2, lanes: outputLanes }),
    outputLanes,
    shape,
    rows: schedule.rows,
    columns: schedule.columns,
    depth: size(k),
    ragged: k % depth !== 0,
    tiles: [size(ceilDivide(m, extents[0])), size(ceilDivide(n, extents[1]))],
  };
  const workgroupSize = schedule.down * schedule.across * target.subgroupSize;
  const grid = { name: 'matrixProduct', target, workgroupSize, groups: groupsOf(step, schedule, shape) };
  return { launches: [gpuLaunch(matrixProductKernel, spec, grid)], forms: [], scratch: [] };
}

/** Every subgroup of the target must be exactly `subgroupSize` consecutive threads. */
export function subgroupMatrixRecipes(step: Step, target: GpuTarget, shape: FragmentShape): Recipe[] {
  if (step.kind !== 'matmul' || step.inputs[step.a.input].dtype !== 'f16') return [];
  // An input may be bound twice, as words and as halves.
  if (Math.min(step.m, step.n, step.k) < MIN_SIDE || step.inputs.length + 3 > target.maxBuffersPerKernel) return [];
  const tiles = TILES.map(([down, across, rows, columns, steps]) => ({ down, across, rows, columns, steps }));
  const schedules = tiles.filter((schedule) => fits(step, schedule, target, shape));
  // The fastest tile that still gives every compute unit some work goes first.
  const busyUnits = (schedule: Schedule): number => Math.min(groupsOf(step, schedule, shape), target.computeUnits);
  return schedules
    .toSorted((x, y) => busyUnits(y) - busyUnits(x))
    .map((schedule) => ({
      family: 'matmul.matrices',
      schedule,
      program: () => programOf(step, schedule, target, shape),
    }));
}

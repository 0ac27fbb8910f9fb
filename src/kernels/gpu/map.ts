/** Elementwise work and copies: whole accesses, several in flight, and tiles for views that run the other way. */
import { BYTES } from '../../core/dtype.ts';
import { contiguous } from '../../core/layout.ts';
import { ceilDivide, type Shape, sizeOf } from '../../core/shape.ts';
import type { MapStep, Piece, View } from '../../graph/step.ts';
import { type Bound, type BufferSlot, outputBuffer, size, type ValueSlot } from '../launch.ts';
import type { Launch, Program, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { type EpilogueSpec, epilogueSpec, resultAt, widestLanes } from './epilogue.ts';
import { gpuLaunch, itemsOf, occupancyOf, residentThreads, type Thread, usualWorkgroup, VECTOR_BYTES } from './grid.ts';
import { type LoadTerm, loadsOf } from './rewrite.ts';
import { alternate, around } from './search.ts';
import { Domain, storeAt } from './site.ts';
import { crossingOf, transposeLaunch, transposeSharedBytes } from './transpose.ts';

/** `tile` is the elements that a workgroup turns in shared memory, or 0 to read every view where it lies. */
type MapSchedule = { workgroup: number; lanes: number; unroll: number; tile: number };

interface MapSpec {
  readonly epilogue: EpilogueSpec;
  readonly lanes: number;
  readonly unroll: number;
  readonly vectors: ValueSlot;
  /** Elements after the last whole vector. */
  readonly rest: ValueSlot | undefined;
}

const BASE_REGISTERS = 16;
const MAX_UNROLL = 8;

function mapKernel(thread: Thread, { epilogue, lanes, unroll, vectors, rest }: Bound<MapSpec>): void {
  const { builder, id, group } = thread;
  const results = itemsOf(thread, unroll, vectors).map(({ item, live }) => {
    const point = [item.mul(lanes)];
    return { point, live, value: resultAt(epilogue, point, lanes) };
  });
  for (const { point, live, value } of results) builder.branch(live, () => storeAt(epilogue.output, point, value));
  if (!rest) return;
  builder.branch(group.eq(0).and(id.lt(rest)), () => {
    const point = [vectors.mul(lanes).add(id)];
    storeAt(epilogue.output, point, resultAt(epilogue, point, 1));
  });
}

function pieceLaunch(piece: Piece, schedule: MapSchedule, target: GpuTarget, output?: BufferSlot): Launch {
  const { workgroup, unroll, tile } = schedule;
  const crossing = tile > 0 ? crossingOf(piece) : undefined;
  if (crossing) return transposeLaunch(piece, crossing, { workgroup, tile }, target, output);
  const length = sizeOf(piece.shape);
  const lanes = length < schedule.lanes ? 1 : Math.min(schedule.lanes, widestLanes(piece.formula));
  const vectors = Math.floor(length / lanes);
  const epilogue = epilogueSpec(piece.formula, new Domain([piece.shape]), { along: 0, lanes }, piece.target, output);
  const rest = length % lanes === 0 ? undefined : size(length % lanes);
  const grid = { name: 'map', target, workgroupSize: workgroup, groups: ceilDivide(vectors, workgroup * unroll) };
  return gpuLaunch(mapKernel, { epilogue, lanes, unroll, vectors: size(vectors), rest }, grid);
}

function* schedulesOf(pieces: readonly Piece[], target: GpuTarget): Generator<MapSchedule & { occupancy: number }> {
  const largest = pieces.reduce((a, b) => (sizeOf(b.shape) > sizeOf(a.shape) ? b : a));
  const lanes = widestLanes(largest.formula);
  const waves = sizeOf(largest.shape) / lanes / residentThreads(target);
  const workgroup = usualWorkgroup(target);
  const readsWholeAccesses = loadsOf(largest.formula).some(({ dtype }) => BYTES[dtype] * lanes === VECTOR_BYTES);
  const output = outputBuffer(largest.formula[largest.formula.length - 1].dtype);
  // Lanes that are stored one by one would each fill a part of every sector, so then neighbouring threads share a vector.
  const stored = new Domain([largest.shape]).site(largest.target, output, { along: 0, lanes });
  const unroll = waves > 2 && !readsWholeAccesses ? 2 : 1;
  const spread = waves > 0.25 ? Math.min(MAX_UNROLL, (unroll * lanes) / stored.width) : 1;
  const direct = around(
    { workgroup, lanes: stored.width, unroll: spread, tile: 0 },
    {
      unroll: waves > 0.25 ? [1, 2, 4, MAX_UNROLL] : [],
      workgroup: [128, 512],
      lanes: [lanes, Math.max(1, lanes / 4)],
    },
  );
  const sharedBytes = (tile: number): number =>
    tile === 0 ? 0 : pieces.reduce((most, piece) => Math.max(most, transposeSharedBytes(piece, tile)), 0);
  // Odd sides move one element at a time, and then a large tile is too many loads for a thread.
  const tiled = (waves < 1 ? [1024, 2048] : sizeOf(largest.shape) % 16 === 0 ? [4096, 2048, 1024] : [2048, 1024])
    .filter((tile) => sharedBytes(tile) > 0 && sharedBytes(tile) <= target.sharedBytesPerWorkgroup)
    .map((tile) => ({ workgroup, lanes, unroll: 1, tile }));
  for (const schedule of alternate(tiled, direct)) {
    const registers = BASE_REGISTERS + 2 * schedule.lanes * schedule.unroll;
    const footprint = { workgroupSize: schedule.workgroup, registers, sharedBytes: sharedBytes(schedule.tile) };
    const occupancy = occupancyOf(target, footprint);
    if (occupancy > 0) yield { ...schedule, occupancy };
  }
}

export function* mapRecipes({ pieces }: MapStep, target: GpuTarget): Generator<Recipe> {
  for (const { occupancy, ...schedule } of schedulesOf(pieces, target)) {
    const program = (): Program => ({
      launches: pieces.map((piece) => pieceLaunch(piece, schedule, target)),
      forms: [],
      scratch: [],
    });
    yield { family: schedule.tile > 0 ? 'map.tiled' : 'map', schedule, occupancy, program };
  }
}

/** Copies a view of `shape`, in order, to the start of `output`, and says how many bytes that takes. */
export function copyLaunch(
  view: View & Pick<LoadTerm, 'dtype'>,
  shape: Shape,
  output: BufferSlot,
  target: GpuTarget,
): { launch: Launch; bytes: number } {
  const piece: Piece = { shape, formula: [{ ...view, kind: 'load' }], target: contiguous(shape) };
  const [schedule] = schedulesOf([piece], target);
  return { launch: pieceLaunch(piece, schedule, target, output), bytes: sizeOf(shape) * BYTES[view.dtype] };
}

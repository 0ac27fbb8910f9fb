/** Chooses a kernel and a tiling for each piece of a map step. */
import { BYTES, isHalf } from '../../../core/dtype.ts';
import { type Shape, sizeOf } from '../../../core/shape.ts';
import type { MapStep, Piece } from '../../../graph/step.ts';
import { ELEMENT_TYPE } from '../../../ops/storage.ts';
import { buffer, fixed, formulaSpec, launchOf, layoutSpec } from '../../launch.ts';
import type { Launch, Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { MAX_SHUFFLED_STRIDE, type Span, spanOfBytes, strideSlot } from '../access.ts';
import { cyclesPerPoint, formulaCost } from '../cost.ts';
import { lanesFor, staysInBytes } from '../cursor.ts';
import { type ProgramWriter, recipesOf, sharingChoices } from '../program-writer.ts';
import { BLOCK_BYTES, range } from '../shuffles.ts';
import {
  axisSpecs,
  DEFAULT_SHARING,
  growTile,
  lanesWithin,
  launchOptions,
  partsOf,
  pointsPerTask,
  type Sharing,
  TILE_GRANULE,
  unrollWithin,
} from '../tasks.ts';
import { type MapSpec, mapNarrow, mapRows, mapSquares, mapStaged, type RowsSpec } from './kernels.ts';
import { isStacked, stackedLaunch } from './stacked.ts';

type MapSchedule = Sharing & {
  readonly unroll: number;
  readonly streaming: boolean;
  /** Side of the tile of scratch through which a large transposed operand passes; 0 for none. */
  readonly stage: number;
};

/** Smaller squares would gain nothing over strided loads. */
const MIN_SQUARE = 4;
/** With fewer rows than this on one side, the prefetcher follows them all. */
const MIN_STAGED_SIDE = 32;
/** A stage's pitch is an odd multiple of this, which spreads its rows over the cache's sets. */
const STAGE_SKEW_BYTES = 64;
/** The widest register. */
const ALIGNED_BYTES = 64;
/** A larger last cache is spread over a whole server, and one process does not get all of it. */
const MAX_CACHE_SHARE = 2 ** 27;

export const DEFAULT_MAP_SCHEDULE: MapSchedule = { ...DEFAULT_SHARING, unroll: 4, streaming: false, stage: 128 };

/** Positions of the loads whose strides pass `test`. */
function loadsWhere({ formula }: Piece, test: (strides: readonly number[]) => boolean): number[] {
  return formula.flatMap((term, position) => (term.kind === 'load' && test(term.strides) ? [position] : []));
}

/** The axis along which a transposed operand lies closest together, if there is such an operand. */
function partnerAxis({ shape, formula }: Piece): number | undefined {
  const last = shape.length - 1;
  for (const term of formula) {
    if (term.kind !== 'load') continue;
    const distances = term.strides.map((stride) => Math.abs(stride) || Infinity);
    const closest = distances.indexOf(Math.min(...distances));
    if (term.strides[last] !== 0 && distances[closest] < distances[last]) return closest;
  }
  return undefined;
}

interface Method {
  readonly kernel: 'rows' | 'narrow' | 'squares' | 'staged';
  readonly lanes: number;
  /** The sides of the smallest tile. */
  readonly least: Shape;
}

function followsOn({ shape }: Piece, strides: readonly number[]): boolean {
  return strides.at(-1) === 1 && strides.at(-2) === shape.at(-1);
}

function methodOf(piece: Piece, partner: number | undefined, schedule: MapSchedule, target: CpuTarget): Method {
  const { shape, formula } = piece;
  const last = shape.length - 1;
  const widest = lanesFor(formula, target);
  const sides = (side: number, other?: number): Shape =>
    shape.map((_, axis) => (axis === last || axis === other ? side : 1));
  const isShort = shape[last] < (partner === undefined ? widest : Math.min(widest, MAX_SHUFFLED_STRIDE + 1));
  if (isShort && followsOn(piece, piece.target.strides) && shape[last - 1] >= TILE_GRANULE) {
    return { kernel: 'narrow', lanes: widest, least: sides(TILE_GRANULE, last - 1) };
  }
  const shorter = partner === undefined ? 0 : Math.min(shape[last], shape[partner]);
  if (shorter < MIN_SQUARE)
    return { kernel: 'rows', lanes: lanesWithin(shape[last], widest), least: sides(TILE_GRANULE, partner) };
  const isStaged = schedule.stage > 0 && shorter >= MIN_STAGED_SIDE && sizeOf(shape) * BYTES.f32 > target.cacheBytes[1];
  const lanes = lanesWithin(shorter, widest);
  if (!isStaged) return { kernel: 'squares', lanes, least: sides(2 * TILE_GRANULE, partner) };
  return { kernel: 'staged', lanes, least: sides(schedule.stage, partner) };
}

/** Positions of the loads that lie closer along `partner` than along the last axis. */
function turnedLoads(piece: Piece, partner: number): number[] {
  const last = piece.shape.length - 1;
  return loadsWhere(piece, (strides) => strides[partner] !== 0 && Math.abs(strides[partner]) < Math.abs(strides[last]));
}

/** Vectors of narrow elements as they lie in memory, for work on bytes alone and for plain copies. */
function packedSpan(
  piece: Piece,
  partner: number | undefined,
  { kernel }: Method,
  target: CpuTarget,
): Span | undefined {
  const { shape, formula } = piece;
  const last = shape.length - 1;
  const { dtype } = formula[formula.length - 1];
  if (kernel === 'narrow' || piece.target.strides[last] !== 1 || BYTES[dtype] > 2) return undefined;
  const across = kernel === 'rows' ? undefined : partner;
  const lies = (strides: readonly number[]): boolean =>
    strides[last] === 1 || (across !== undefined && strides[across] === 1 && Math.abs(strides[last]) > 1);
  const isCopy = formula.length === 1 && loadsWhere(piece, lies).length === 1;
  if (!isCopy && !formula.every((term) => staysInBytes(term, (strides) => strides[last] === 0 || lies(strides))))
    return undefined;
  const room = Math.min(shape[last], shape[across ?? last]) * BYTES[dtype];
  const bytes = lanesWithin(room, kernel === 'squares' ? BLOCK_BYTES : target.vectorBytes);
  return bytes < BLOCK_BYTES ? undefined : spanOfBytes({ element: ELEMENT_TYPE[dtype] }, bytes);
}

/** Fills a piece of the program's buffer at position `output`. */
export function writeMap(writer: ProgramWriter, piece: Piece, output: number, schedule: MapSchedule): void {
  const { target } = writer;
  const { shape, formula } = piece;
  const { dtype } = formula[formula.length - 1];
  const last = shape.length - 1;
  const partner = partnerAxis(piece);
  const method = methodOf(piece, partner, schedule, target);
  const { kernel, least } = method;
  const { lanes, packing }: Span = packedSpan(piece, partner, method, target) ?? method;
  const points = pointsPerTask(cyclesPerPoint(formula, last, lanes, BYTES[dtype]), schedule);
  const tile = growTile(shape, range(shape.length).reverse(), points, least);
  const options = launchOptions(`map_${kernel}`, sizeOf(partsOf(shape, tile)), schedule, target);
  const { terms, leaves } = formulaSpec(formula, strideSlot);
  // Packed halves are only copied, so their bits pass for integers.
  const asBits = packing !== undefined && isHalf(dtype);
  const spec: MapSpec = {
    formula: { terms: asBits ? [{ ...terms[0], dtype: 'i32' }] : terms, leaves },
    output: { memory: buffer(output, ELEMENT_TYPE[dtype], true), layout: layoutSpec(piece.target) },
    dtype: asBits ? 'i32' : dtype,
    axes: axisSpecs(shape, tile),
    lanes,
    packing,
  };
  const rows = (cost: number): RowsSpec => ({
    ...spec,
    unroll: unrollWithin(schedule.unroll, cost, shape[last] / lanes / 2),
    streaming: schedule.streaming,
  });
  const launch = (): Launch => {
    if (kernel === 'narrow') {
      const flat = loadsWhere(piece, (strides) => followsOn(piece, strides));
      return launchOf(mapNarrow, { ...spec, columns: shape[last], flat }, options);
    }
    if (kernel === 'rows' || partner === undefined)
      return launchOf(mapRows, rows(formulaCost(formula, last, lanes)), options);
    const turned = turnedLoads(piece, partner);
    if (kernel === 'squares') return launchOf(mapSquares, { ...spec, partner, turned }, options);
    const skew = STAGE_SKEW_BYTES / Math.min(BYTES.f32, ...turned.map((term) => BYTES[formula[term].dtype]));
    // As a constant it folds into the stores, and few values keep the kernels few.
    const pitch = Math.max(2 ** Math.ceil(Math.log2(tile[last])), 2 * skew) + skew;
    const stages = turned.map((term) => {
      const held = formula[term].dtype;
      return buffer(writer.allocate(options.threads * tile[partner] * pitch * BYTES[held]), ELEMENT_TYPE[held], true);
    });
    return launchOf(
      mapStaged,
      { ...rows(formulaCost(formula, partner, 1)), partner, turned, stages, pitch: fixed(pitch) },
      options,
    );
  };
  writer.launches.push(launch());
}

/** Only stores that start on a multiple of their size can bypass the cache, and mixing the two kinds is slow. */
function isAligned({ target: { strides, offset } }: Piece, elementBytes: number): boolean {
  const starts = [offset, ...strides.slice(0, -1)];
  return strides.at(-1) === 1 && starts.every((start) => (start * elementBytes) % ALIGNED_BYTES === 0);
}

export function mapRecipes(step: MapStep, target: CpuTarget): Iterable<Recipe> {
  const { output, inputs, pieces } = step;
  const [written, ...read] = [output, ...inputs].map(({ length, dtype }) => length * BYTES[dtype]);
  const [, nearCache, lastCache] = target.cacheBytes;
  const mayStream = written > nearCache && pieces.every((piece) => isAligned(piece, BYTES[output.dtype]));
  // An output that would push itself out of the last cache may as well skip it, and save reading each line first.
  const streaming =
    mayStream &&
    read.reduce((sum, bytes) => sum + Math.min(bytes, written), written) > 0.9 * Math.min(lastCache, MAX_CACHE_SHARE);
  const isTransposed = pieces.some((piece) => partnerAxis(piece) !== undefined);
  const choices = {
    streaming: mayStream ? [true, false] : [],
    stage: isTransposed && written > nearCache ? [256, 0] : [],
    unroll: !isTransposed && output.length > TILE_GRANULE ? [2, 8] : [],
    ...sharingChoices(output.length, target),
  };
  const write = (writer: ProgramWriter, schedule: MapSchedule): void => {
    if (isStacked(step)) writer.launches.push(stackedLaunch(step, schedule, target));
    else for (const piece of pieces) writeMap(writer, piece, 0, schedule);
  };
  const name = isTransposed ? 'map.transposed' : 'map';
  return recipesOf<MapSchedule>(step, target, [
    { name, initial: { ...DEFAULT_MAP_SCHEDULE, streaming }, choices, write },
  ]);
}

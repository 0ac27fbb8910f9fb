/** Chooses a kernel and a tiling for each piece of a map step. */
import { BYTES, type DType } from '../../../core/dtype.ts';
import { sizeOf } from '../../../core/shape.ts';
import type { MapStep, Piece } from '../../../graph/step.ts';
import { ELEMENT_TYPE } from '../../../ops/storage.ts';
import { buffer, formulaSpec, launchOf, layoutSpec } from '../../launch.ts';
import type { Launch, Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { MAX_SHUFFLED_STRIDE, strideSlot } from '../access.ts';
import { cyclesPerPoint, formulaCost } from '../cost.ts';
import { lanesFor } from '../cursor.ts';
import { type ProgramWriter, recipesOf, sharingChoices } from '../program-writer.ts';
import { range } from '../shuffles.ts';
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
} from '../tasks.ts';
import { type MapSpec, mapNarrow, mapRows, mapSquares } from './kernels.ts';

type MapSchedule = Sharing & {
  readonly unroll: number;
  readonly streaming: boolean;
  readonly patch: number;
};

/** Past this many instructions, more copies of a formula only add spills and compile time. */
const MAX_UNROLLED_COST = 200;

export const DEFAULT_MAP_SCHEDULE: MapSchedule = { ...DEFAULT_SHARING, unroll: 4, streaming: false, patch: 16 };

/** The most copies, up to `wanted`, that repay their code and that fit in `vectors`. */
export function unrollWithin(wanted: number, cost: number, vectors: number): number {
  return lanesWithin(Math.min(MAX_UNROLLED_COST / cost, vectors), wanted);
}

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

function pieceLaunch(piece: Piece, dtype: DType, output: number, schedule: MapSchedule, target: CpuTarget): Launch {
  const { shape, formula } = piece;
  const last = shape.length - 1;
  const columns = shape[last];
  const widest = lanesFor(formula, target);
  const partner = partnerAxis(piece);
  const isFlat = (strides: readonly number[]): boolean => strides[last] === 1 && strides[last - 1] === columns;
  const isNarrow =
    columns < (partner === undefined ? widest : Math.min(widest, MAX_SHUFFLED_STRIDE + 1)) &&
    isFlat(piece.target.strides) &&
    shape[last - 1] >= TILE_GRANULE;
  const isTurned = !isNarrow && partner !== undefined && shape[partner] >= 4 && columns >= 4;
  const lanes = isNarrow ? widest : lanesWithin(isTurned ? Math.min(columns, shape[partner]) : columns, widest);

  const least = shape.map((_, axis) => ([last, partner, isNarrow && last - 1].includes(axis) ? TILE_GRANULE : 1));
  const points = pointsPerTask(cyclesPerPoint(formula, last, lanes, BYTES[dtype]), schedule);
  if (isTurned) least[partner] = TILE_GRANULE * 2;
  const tile = growTile(shape, range(shape.length).reverse(), points, least);
  const tasks = sizeOf(partsOf(shape, tile));
  const options = (name: string): ReturnType<typeof launchOptions> => launchOptions(name, tasks, schedule, target);
  const spec: MapSpec = {
    formula: formulaSpec(formula, strideSlot),
    output: { memory: buffer(output, ELEMENT_TYPE[dtype], true), layout: layoutSpec(piece.target) },
    dtype,
    axes: axisSpecs(shape, tile),
    lanes,
  };
  if (isNarrow)
    return launchOf(mapNarrow, { ...spec, columns, flat: loadsWhere(piece, isFlat) }, options('map_narrow'));
  if (isTurned) {
    const isCloser = (strides: readonly number[]): boolean =>
      strides[partner] !== 0 && Math.abs(strides[partner]) < Math.abs(strides[last]);
    const turned = loadsWhere(piece, isCloser);
    return launchOf(mapSquares, { ...spec, partner, turned, patch: schedule.patch }, options('map_squares'));
  }
  const unroll = unrollWithin(schedule.unroll, formulaCost(formula, last, lanes), columns / lanes / 2);
  return launchOf(mapRows, { ...spec, unroll, streaming: schedule.streaming }, options('map_rows'));
}

/** Fills a piece of the program's buffer at position `output`. */
export function writeMap(writer: ProgramWriter, piece: Piece, output: number, schedule: MapSchedule): void {
  const { dtype } = piece.formula[piece.formula.length - 1];
  writer.launches.push(pieceLaunch(piece, dtype, output, schedule, writer.target));
}

export function mapRecipes(step: MapStep, target: CpuTarget): Iterable<Recipe> {
  const { length, dtype } = step.output;
  const isTransposed = step.pieces.some((piece) => partnerAxis(piece) !== undefined);
  const leavesCache = length * BYTES[dtype] > target.cacheBytes[1];
  const own = isTransposed ? { patch: [32, 64] } : { streaming: leavesCache ? [true] : [], unroll: [2, 8, 1] };
  return recipesOf<MapSchedule>(step, target, [
    {
      name: isTransposed ? 'map.transposed' : 'map',
      initial: DEFAULT_MAP_SCHEDULE,
      choices: { ...(length > TILE_GRANULE && own), ...sharingChoices(length, target) },
      write: (writer, schedule) => {
        for (const piece of step.pieces) writeMap(writer, piece, 0, schedule);
      },
    },
  ]);
}

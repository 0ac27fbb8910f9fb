/**
 * Stacking along the last axis. The pieces take turns in the output, so writing each by itself would scatter single
 * elements over every cache line. Here a vector of each is computed, and they are interleaved in registers.
 */
import { BYTES } from '../../../core/dtype.ts';
import { contiguous } from '../../../core/layout.ts';
import { sameShape, sizeOf } from '../../../core/shape.ts';
import type { MapStep } from '../../../graph/step.ts';
import type { Builder } from '../../../ir/builder.ts';
import { encode } from '../../../ops/storage.ts';
import { type Bound, type FormulaSpec, formulaSpec, launchOf, layoutSpec, outputBuffer } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { MAX_SHUFFLED_STRIDE, strideSlot } from '../access.ts';
import { cyclesPerPoint } from '../cost.ts';
import { Cursor, lanesFor } from '../cursor.ts';
import { interleaveColumns, range } from '../shuffles.ts';
import {
  axisSpecs,
  boxOfTask,
  growTile,
  launchOptions,
  partsOf,
  pointsPerTask,
  type Sharing,
  sweep,
  TILE_GRANULE,
  walk,
} from '../tasks.ts';
import type { MapSpec } from './kernels.ts';

interface StackedSpec extends Omit<MapSpec, 'formula'> {
  readonly formulas: readonly FormulaSpec[];
}

function mapStacked(builder: Builder, { formulas, output, dtype, axes, lanes }: Bound<StackedSpec>): void {
  const axis = axes.length - 1;
  const box = boxOfTask(builder, axes);
  const leaves = formulas.flatMap((formula) => formula.leaves);
  walk(box, range(axis), Cursor.at({ terms: [], leaves }, [], [output]), (row) =>
    sweep(box[axis], lanes, 1, (column) => {
      const cursor = row.moved(axis, column);
      const results = formulas.map((formula) => encode(cursor.reading(formula).result({ axis, lanes }), dtype));
      cursor.writeRun(output, interleaveColumns(results));
    }),
  );
}

export function isStacked({ pieces }: MapStep): boolean {
  const [{ shape }] = pieces;
  if (pieces.length < 2 || pieces.length > MAX_SHUFFLED_STRIDE || shape[shape.length - 1] < TILE_GRANULE) return false;
  const strides = contiguous([...shape, pieces.length]).strides.slice(0, -1);
  return pieces.every(
    (piece, at) =>
      sameShape(piece.shape, shape) && sameShape(piece.target.strides, strides) && piece.target.offset === at,
  );
}

export function stackedLaunch({ pieces, output: { dtype } }: MapStep, sharing: Sharing, target: CpuTarget): Launch {
  const [{ shape, target: layout }] = pieces;
  const last = shape.length - 1;
  const terms = pieces.flatMap(({ formula }) => formula);
  const lanes = lanesFor(terms, target);
  const points = pointsPerTask(cyclesPerPoint(terms, last, lanes, pieces.length * BYTES[dtype]), sharing);
  const least = shape.map((_, axis) => (axis === last ? TILE_GRANULE : 1));
  const tile = growTile(shape, range(shape.length).reverse(), points, least);
  const spec: StackedSpec = {
    formulas: pieces.map(({ formula }) => formulaSpec(formula, strideSlot)),
    output: { memory: outputBuffer(dtype), layout: layoutSpec(layout, strideSlot) },
    dtype,
    axes: axisSpecs(shape, tile),
    lanes,
  };
  return launchOf(mapStacked, spec, launchOptions('map_stacked', sizeOf(partsOf(shape, tile)), sharing, target));
}

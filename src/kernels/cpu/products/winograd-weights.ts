/** Transforms filters for Winograd convolution, into [panel, point, channel, filter]. */
import type { DType } from '../../../core/dtype.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import type { Builder } from '../../../ir/builder.ts';
import { type Bound, type BufferSlot, buffer, inputBuffer, launchOf, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { range } from '../access.ts';
import { coordinatesOf } from '../cursor.ts';
import { type Private, privateScratch } from './block.ts';
import { copyBlock, loadLine, type Matrix, plainPanels, storeLine } from './copy.ts';
import type { Tile } from './microkernel.ts';
import { arithmeticOf } from './product.ts';
import { threadsFor } from './tasks.ts';
import { widthOf } from './tiles.ts';
import { type PatchSize, pointsOf, TAPS, TRANSFORMS } from './winograd-transforms.ts';
import { Workspace } from './workspace.ts';

const BLOCK_CHANNELS = 32;
/** To transform one vector at one point. */
export const FILTER_CYCLES = 8;

/** What decides the layout. */
interface Packing {
  readonly patch: PatchSize;
  readonly tile: Tile;
}

interface WeightsSpec {
  readonly patch: PatchSize;
  readonly tile: Tile;
  /** [panels, blocks of channels] */
  readonly grid: readonly ValueSlot[];
  readonly filters: ValueSlot;
  readonly channels: ValueSlot;
  readonly blockChannels: number;
  readonly dtype: DType;
  readonly filter: BufferSlot;
  readonly weights: BufferSlot;
  /** [channel, tap, filter] */
  readonly turned: Private;
}

function transformFilters(builder: Builder, spec: Bound<WeightsSpec>): void {
  const { tile, channels, turned, dtype } = spec;
  const transform = TRANSFORMS[spec.patch].filter;
  const [width, span, taps] = [widthOf(tile), spec.patch + TAPS - 1, TAPS * TAPS];
  const own = builder.builtin('thread').mul(turned.length);
  const [panel, block] = coordinatesOf(builder, builder.builtin('groupX'), spec.grid);
  const [firstFilter, firstChannel] = [panel.mul(width), block.mul(spec.blockChannels)];
  const [filters, count] = [
    spec.filters.sub(firstFilter).min(width),
    channels.sub(firstChannel).min(spec.blockChannels),
  ];
  const start = firstFilter.mul(channels).add(firstChannel).mul(taps);
  const source: Matrix = {
    memory: spec.filter,
    dtype,
    start,
    rowStride: builder.index(1),
    columnStride: channels.mul(taps),
  };
  copyBlock(source, plainPanels(turned.memory, own, builder.index(width), tile.lanes), count.mul(taps), filters);
  const pointStride = channels.mul(width);
  builder.loop(0, count, 1, (channel) => {
    builder.loop(0, width, tile.lanes, (column) => {
      // Vectors past the last filter repeat the first, so that the product reads only ordinary numbers.
      const from = own.add(channel.mul(taps * width)).add(column.lt(filters).select(column, 0));
      const lines = range(TAPS).map((across) => ({ start: from.add(across * width), stride: TAPS * width }));
      const columns = lines.map((line) => transform(loadLine(turned.memory, line, TAPS, tile.lanes)));
      const first = panel
        .mul(span * span)
        .mul(channels)
        .add(firstChannel)
        .add(channel)
        .mul(width)
        .add(column);
      for (const row of range(span)) {
        const line = { start: first.add(pointStride.mul(row * span)), stride: pointStride };
        storeLine(spec.weights, line, transform(columns.map((values) => values[row])));
      }
    });
  });
}

export function weightsLength({ imageShape, outputShape }: ConvStep, { patch, tile }: Packing): number {
  return pointsOf(patch) * imageShape[1] * roundUp(outputShape[1], widthOf(tile));
}

function filterLaunch(
  step: ConvStep,
  { patch, tile }: Packing,
  [weights, filter]: readonly BufferSlot[],
  workspace: Workspace,
  target: CpuTarget,
): Launch {
  const { dtype } = step.inputs[step.filter];
  const [channels, filters] = [step.imageShape[1], step.outputShape[1]];
  const grid = [ceilDivide(filters, widthOf(tile)), ceilDivide(channels, BLOCK_CHANNELS)];
  const threads = threadsFor((pointsOf(patch) * channels * filters * FILTER_CYCLES) / tile.lanes, target);
  const spec: WeightsSpec = {
    patch,
    tile: { ...tile, rows: 1 },
    grid: grid.map(size),
    filters: size(filters),
    channels: size(channels),
    blockChannels: BLOCK_CHANNELS,
    dtype,
    filter,
    weights,
    turned: privateScratch(
      workspace,
      arithmeticOf(dtype, target).type,
      BLOCK_CHANNELS * TAPS ** 2 * widthOf(tile),
      threads,
    ),
  };
  return launchOf(transformFilters, spec, {
    name: 'winograd_filters',
    dialect: target,
    groups: [sizeOf(grid)],
    threads,
  });
}

/** The transformed filters: a form if they are reused, and otherwise scratch and the launch that fills it. */
export function weightsFor(
  step: ConvStep,
  schedule: Packing,
  workspace: Workspace,
  target: CpuTarget,
): [BufferSlot, Launch[]] {
  const { dtype, reused } = step.inputs[step.filter];
  const { type, bytes } = arithmeticOf(dtype, target);
  const length = weightsLength(step, schedule);
  if (!reused) {
    const weights = workspace.scratch(type, length);
    return [weights, [filterLaunch(step, schedule, [weights, inputBuffer(step.filter, dtype)], workspace, target)]];
  }
  const own = new Workspace(1);
  const maker = own.program([
    filterLaunch(step, schedule, [buffer(0, type, true), inputBuffer(0, dtype)], own, target),
  ]);
  const key = `winograd ${schedule.patch} ${widthOf(schedule.tile)} ${dtype} ${step.outputShape[1]}x${step.imageShape[1]}`;
  return [workspace.form(type, { input: step.filter, key, bytes: length * bytes, maker }), []];
}

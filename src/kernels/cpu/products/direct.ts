/**
 * Convolution as an implicit product: filters are A, and row (channel, tap) of B is the image shifted by that tap.
 *
 * A task copies its patch of the image into zero-padded planes, one per channel and phase of the stride. In a plane,
 * neighbouring outputs read neighbouring elements, and a tap is a constant distance. So B is never built: the microkernel
 * walks the planes as one long row, from a table of distances. The outputs that fall on the halo are thrown away.
 */

import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { ConvStep } from '../../../graph/step.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, type BufferSlot, inputBuffer, launchOf, size, stride, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { coordinatesOf } from '../cursor.ts';
import {
  multiplyBlock,
  type Private,
  pitchFor,
  privateScratch,
  rowsAheadFor,
  type Staging,
  stagingFor,
} from './block.ts';
import { copyExactly, type Matrix, plainPanels, scratchMatrix } from './copy.ts';
import { type DirectPlan, type DirectSchedule, planDirect } from './direct-plan.ts';
import { type EpilogueSpec, epilogueSpec, Outlet } from './epilogue.ts';
import { guarded } from './guard.ts';
import { arithmeticOf, destinationOf, isStoredAsSummed, type SumType } from './product.ts';
import { forEachItem, type Items, shareItems } from './tasks.ts';
import { MAX_STRIDED_ROWS, type Tiling, tilingOf } from './tiles.ts';
import { type Extent, inside, type WindowAxis, windowAxis } from './window-axis.ts';
import type { Workspace } from './workspace.ts';

type AxisSpec = WindowAxis & Readonly<Record<'block' | 'phases' | 'shift' | 'halo', ValueSlot>>;

interface DirectSpec {
  readonly guard?: BufferSlot;
  /** [runs of items, blocks down, blocks across, blocks of filters] */
  readonly grid: readonly ValueSlot[];
  /** An item is one group of one image. */
  readonly items: Items;
  readonly groups: ValueSlot;
  readonly channels: ValueSlot;
  readonly chunkChannels: ValueSlot;
  readonly filters: ValueSlot;
  readonly blockFilters: ValueSlot;
  readonly axes: readonly AxisSpec[];
  readonly tiling: Tiling;
  readonly dtype: Matrix['dtype'];
  readonly image: BufferSlot;
  readonly filter: BufferSlot;
  readonly staging?: Staging;
  readonly planes: Private & { readonly pitch: ValueSlot; readonly each: ValueSlot };
  readonly distances: Private;
  readonly sums: Private & { readonly pitch: ValueSlot; readonly stripPitch: ValueSlot };
  /** Every block multiplies this many columns, so that all have the same edge. */
  readonly columns: ValueSlot;
  readonly epilogue: EpilogueSpec;
  /** As in `BlockWork`. */
  readonly rowsAhead: number;
}

function writeDistances(builder: Builder, spec: Bound<DirectSpec>, start: Value): void {
  const { planes, distances } = spec;
  const [y, x] = spec.axes;
  const taps = y.taps.mul(x.taps);
  builder.loop(0, y.taps, 1, (down) => {
    builder.loop(0, x.taps, 1, (across) => {
      const plane = down.rem(y.phases).mul(x.phases).add(across.rem(x.phases));
      const within = down.div(y.phases).mul(y.shift).mul(planes.pitch).add(across.div(x.phases).mul(x.shift));
      const tap = start.add(down.mul(x.taps)).add(across);
      builder.loop(0, spec.chunkChannels, 1, (channel) => {
        const distance = channel.mul(y.phases).mul(x.phases).add(plane).mul(planes.each).add(within);
        builder.store(distances.memory, tap.add(channel.mul(taps)), distance.convert('i32'));
      });
    });
  });
}

/** Copies only what lies inside the image: the padding is the same for every channel, and is cleared once. */
function fillPlanes(
  spec: Bound<DirectSpec>,
  extents: readonly Extent[],
  start: Value,
  first: Value,
  channels: Value,
): void {
  const { builder } = start;
  const { planes, image: memory, dtype } = spec;
  const [y, x] = spec.axes;
  const withHalo = extents.map(({ first, length }, axis) => ({ first, length: length.add(spec.axes[axis].halo) }));
  builder.loop(0, y.phases, 1, (down) => {
    const rows = inside(y, withHalo[0], down);
    builder.loop(0, x.phases, 1, (across) => {
      const columns = inside(x, withHalo[1], across);
      const corner = start.add(rows.first.mul(planes.pitch)).add(columns.first);
      builder.loop(0, channels, 1, (channel) => {
        const from = first.add(channel).mul(y.input).add(rows.source).mul(x.input).add(columns.source);
        const source: Matrix = { memory, dtype, start: from, rowStride: y.stride.mul(x.input), columnStride: x.stride };
        const plane = channel.mul(y.phases).add(down).mul(x.phases).add(across);
        const target = plainPanels(planes.memory, corner.add(plane.mul(planes.each)), planes.pitch, spec.tiling.lanes);
        copyExactly(source, target, rows.length, columns.length);
      });
    });
  });
}

function directConvolution(builder: Builder, spec: Bound<DirectSpec>): void {
  const { planes, distances, tiling, channels, filters } = spec;
  const thread = builder.builtin('thread');
  const [run, down, across, filterBlock] = coordinatesOf(builder, builder.builtin('groupX'), spec.grid);
  const extents = [down, across].map((block, axis): Extent => {
    const first = block.mul(spec.axes[axis].block);
    return { first, length: spec.axes[axis].output.sub(first).min(spec.axes[axis].block) };
  });
  const firstFilter = filterBlock.mul(spec.blockFilters);
  const taps = spec.axes[0].taps.mul(spec.axes[1].taps);
  const dtype = planes.memory.element as SumType;
  const one = builder.index(1);
  const start = thread.mul(planes.length);
  const rowOffsets = { memory: distances.memory, start: thread.mul(distances.length) };
  const sums = { ...spec.sums, start: thread.mul(spec.sums.length) };

  writeDistances(builder, spec, rowOffsets.start);
  const zero = builder.constant(dtype, 0, tiling.lanes);
  builder.loop(start, start.add(planes.length), tiling.lanes, (index) => builder.store(planes.memory, index, zero));

  forEachItem(builder, spec.items, run, (item) => {
    const [image, group] = coordinatesOf(builder, item, [one, spec.groups]);
    const top = group.mul(filters).add(firstFilter);
    const outlet = Outlet.at(spec.epilogue, [image, top, extents[0].first, extents[1].first]);
    const writeFilter = (filter: Value, first: Value): void =>
      builder.loop(0, extents[0].length, 1, (row) => {
        outlet
          .moved(1, filter)
          .moved(2, row)
          .writeRun(3, extents[1].length, sums.memory, first.add(row.mul(planes.pitch)));
      });
    builder.loop(0, channels, spec.chunkChannels, (channel) => {
      const chunk = channels.sub(channel).min(spec.chunkChannels);
      fillPlanes(spec, extents, start, item.mul(channels).add(channel), chunk);
      const weights = top.mul(channels).add(channel).mul(taps);
      multiplyBlock({
        tiling,
        rows: filters.sub(firstFilter).min(spec.blockFilters),
        columns: spec.columns,
        depth: chunk.mul(taps),
        a: { memory: spec.filter, dtype: spec.dtype, start: weights, rowStride: channels.mul(taps), columnStride: one },
        staging: spec.staging,
        sums,
        continues: channel.gt(0),
        rowsAhead: spec.rowsAhead,
        panelAt: (column) => ({ ...scratchMatrix(planes.memory, start.add(column), 0, 1), rowOffsets }),
        afterStrip: (row, height, first) =>
          builder.branch(channel.add(chunk).eq(channels), () =>
            builder.loop(0, height, 1, (below) => writeFilter(row.add(below), first.add(below.mul(sums.pitch)))),
          ),
      });
    });
  });
}

function axisSpec(step: ConvStep, plan: DirectPlan, axis: number): AxisSpec {
  const { block, phases, shift, halo } = plan.axes[axis];
  return {
    ...windowAxis(step, axis),
    block: size(block),
    phases: stride(phases),
    shift: size(shift),
    halo: size(halo),
  };
}

/** With a `guard`, the launch does nothing unless that flag is raised. */
export function directLaunch(
  step: ConvStep,
  schedule: DirectSchedule,
  workspace: Workspace,
  target: CpuTarget,
  guard?: BufferSlot,
): Launch {
  const { dtype } = step.inputs[step.image];
  const { groups, outputShape } = step;
  const { tile } = schedule;
  const arithmetic = arithmeticOf(dtype, target);
  const plan = planDirect(step, schedule, target);
  const { threads, chunkChannels, blockFilters, columns } = plan;
  const [channels, filters] = [step.imageShape[1] / groups, outputShape[1] / groups];
  const depth = chunkChannels * sizeOf(step.window.size);
  const blocks = [
    ...plan.axes.map(({ block }, axis) => ceilDivide(outputShape[2 + axis], block)),
    ceilDivide(filters, blockFilters),
  ];
  const { items, tasks } = shareItems(outputShape[0] * groups, plan.blockCycles, threads);
  const stagesFilter = !isStoredAsSummed(dtype) || tile.rows > MAX_STRIDED_ROWS;
  const areFiltersCold = step.inputs[step.filter].length * arithmetic.bytes > target.cacheBytes[1] / 4;
  const keepsBlock = chunkChannels < channels;
  const pitch = pitchFor(columns + tile.lanes);
  const spec: DirectSpec = {
    guard,
    grid: [tasks, ...blocks].map(size),
    items,
    groups: groups === 1 ? stride(1) : size(groups),
    channels: size(channels),
    chunkChannels: size(chunkChannels),
    filters: size(filters),
    blockFilters: size(blockFilters),
    axes: [0, 1].map((axis) => axisSpec(step, plan, axis)),
    tiling: tilingOf(tile, filters, columns),
    dtype,
    image: inputBuffer(step.image, dtype),
    filter: inputBuffer(step.filter, dtype),
    staging: stagesFilter ? stagingFor(workspace, arithmetic, blockFilters, depth, threads) : undefined,
    planes: {
      ...privateScratch(workspace, arithmetic.type, plan.planesLength, threads),
      pitch: size(plan.pitch),
      each: size(plan.planeLength),
    },
    distances: privateScratch(workspace, 'i32', depth, threads),
    sums: {
      ...privateScratch(workspace, arithmetic.type, (keepsBlock ? blockFilters : tile.rows) * pitch, threads),
      pitch: size(pitch),
      stripPitch: size(keepsBlock ? pitch : 0),
    },
    columns: size(columns),
    rowsAhead: areFiltersCold && !stagesFilter ? rowsAheadFor(tile, columns) : 0,
    epilogue: epilogueSpec(destinationOf(step, outputShape, step.epilogue), target),
  };
  const options = { name: 'direct_convolution', dialect: target, groups: [tasks * sizeOf(blocks)], threads };
  return launchOf<DirectSpec>(guarded(directConvolution), spec, options);
}

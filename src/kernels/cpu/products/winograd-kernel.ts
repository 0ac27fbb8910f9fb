/** The kernels of Winograd convolution. `winograd.ts` explains the scheme and chooses the sizes. */

import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import { ELEMENT_BYTES } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import type { Bound, BufferSlot, ValueSlot } from '../../launch.ts';
import { range } from '../access.ts';
import { coordinatesOf } from '../cursor.ts';
import { multiplyBlock, type Private, UNROLL } from './block.ts';
import { copyBlock, loadLine, type Matrix, plainPanels, scratchMatrix, storeLine } from './copy.ts';
import { type EpilogueSpec, Outlet } from './epilogue.ts';
import { FiniteCheck } from './guard.ts';
import { LINE_BYTES } from './microkernel.ts';
import { type Tiling, widthOf } from './tiles.ts';
import { type PatchSize, pointsOf, TAPS, TRANSFORMS } from './winograd-transforms.ts';

export interface WinogradSpec {
  readonly patch: PatchSize;
  readonly tiling: Tiling;
  /** [blocks of patches, blocks of filters], or of channels where only the data is transformed. */
  readonly grid: readonly ValueSlot[];
  readonly firstBlock: ValueSlot;
  readonly patches: {
    readonly all: ValueSlot;
    readonly perBlock: ValueSlot;
    readonly down: ValueSlot;
    readonly across: ValueSlot;
  };
  readonly filters: { readonly all: ValueSlot; readonly perBlock: ValueSlot; readonly perGroup: number };
  readonly channels: ValueSlot;
  readonly blockChannels: ValueSlot;
  readonly dtype: DType;
  readonly image: BufferSlot;
  readonly input: readonly ValueSlot[];
  readonly padding: readonly ValueSlot[];
  readonly output: readonly ValueSlot[];
  /** [panel, point, channel, filter] */
  readonly weights: BufferSlot;
  /** Each thread's holds two bands and then the products. */
  readonly scratch: Private;
  /** A band is [row, column, lane]: one before and one between the two 1-D transforms. */
  readonly bandLength: ValueSlot;
  readonly bandPitch: ValueSlot;
  /** [point, patch, channel]. If `isShared`, an earlier launch wrote one per block; otherwise each thread has its own. */
  readonly data: Private & { readonly pitch: number; readonly pointStride: ValueSlot; readonly isShared: boolean };
  /** [patch, point, filter of a group] */
  readonly products: { readonly start: ValueSlot; readonly pitch: number };
  /** Lines of the weights that each turn of the microkernel prefetches. */
  readonly linesAhead: number;
  readonly flag: BufferSlot;
  readonly epilogue: EpilogueSpec;
}

type Spec = Bound<WinogradSpec>;

/** Neighbouring patches in one row of one image. */
interface Band {
  readonly image: Value;
  /** Its first output. */
  readonly top: Value;
  readonly left: Value;
  readonly patches: Value;
  /** Patches of the block that come before it. */
  readonly skipped: Value;
}

function forEachBand({ patches, patch }: Spec, first: Value, end: Value, body: (band: Band) => void): void {
  const { builder } = first;
  builder.loop(first.div(patches.across), end.sub(1).div(patches.across).add(1), 1, (row) => {
    const rowStart = row.mul(patches.across);
    const from = rowStart.max(first);
    const [image, down] = coordinatesOf(builder, row, [row, patches.down]);
    const count = rowStart.add(patches.across).min(end).sub(from);
    body({
      image,
      top: down.mul(patch),
      left: from.sub(rowStart).mul(patch),
      patches: count,
      skipped: from.sub(first),
    });
  });
}

/** Turns a band of the image so that lanes are channels, and transforms it down the columns and then along the rows. */
function transformData(
  spec: Spec,
  own: Value,
  band: Band,
  dataStart: Value,
  [firstChannel, endChannel]: readonly Value[],
): void {
  const { builder } = own;
  const { patch, channels, bandPitch, data } = spec;
  const { lanes } = spec.tiling;
  const { memory } = spec.scratch;
  const span = patch + TAPS - 1;
  const [height, width] = spec.input;
  const between = own.add(spec.bandLength);
  const columns = band.patches.mul(patch).add(TAPS - 1);
  const [top, left] = [band.top.sub(spec.padding[0]), band.left.sub(spec.padding[1])];
  const [firstRow, endRow] = [top.max(0), top.add(span).min(height)];
  const firstColumn = left.max(0);
  const liveColumns = left.add(columns).min(width).sub(firstColumn).max(0);
  const zero = builder.constant(memory.element as 'f32' | 'f64', 0, lanes);
  const forEachColumn = (body: (offset: Value) => void): void => builder.loop(0, columns.mul(lanes), lanes, body);

  forEachColumn((offset) =>
    storeLine(
      memory,
      { start: own.add(offset), stride: bandPitch },
      range(span).map(() => zero),
    ),
  );
  builder.loop(firstChannel, endChannel, lanes, (channel) => {
    builder.loop(firstRow, endRow, 1, (row) => {
      const start = band.image.mul(channels).add(channel).mul(height).add(row).mul(width).add(firstColumn);
      const [rowStride, columnStride] = [builder.index(1), height.mul(width)];
      const source: Matrix = { memory: spec.image, dtype: spec.dtype, start, rowStride, columnStride };
      const corner = own.add(row.sub(top).mul(bandPitch)).add(firstColumn.sub(left).mul(lanes));
      copyBlock(
        source,
        plainPanels(memory, corner, builder.index(lanes), lanes),
        liveColumns,
        channels.sub(channel).min(lanes),
      );
    });
    forEachColumn((offset) => {
      const inputs = loadLine(memory, { start: own.add(offset), stride: bandPitch }, span, lanes);
      storeLine(memory, { start: between.add(offset), stride: bandPitch }, TRANSFORMS[patch].data(inputs));
    });
    const first = dataStart.add(band.skipped.mul(data.pitch)).add(channel);
    builder.loop(0, span, 1, (row) => {
      const [from, to] = [between.add(row.mul(bandPitch)), first.add(row.mul(span).mul(data.pointStride))];
      builder.loop(0, band.patches, 1, (at) => {
        const inputs = loadLine(memory, { start: from.add(at.mul(patch * lanes)), stride: lanes }, span, lanes);
        storeLine(
          data.memory,
          { start: to.add(at.mul(data.pitch)), stride: data.pointStride },
          TRANSFORMS[patch].data(inputs),
        );
      });
    });
  });
}

/** At each point, multiplies [patches, channels] by [channels, filters]. */
function multiplyPoints(
  spec: Spec,
  own: Value,
  dataStart: Value,
  patches: Value,
  firstFilter: Value,
  filters: Value,
): void {
  const { builder } = own;
  const { tiling, channels, data, products, weights } = spec;
  const { memory } = spec.scratch;
  const points = pointsOf(spec.patch);
  const width = widthOf(tiling);
  const pitch = builder.index(points * products.pitch);
  const length = (spec.linesAhead * LINE_BYTES) / ELEMENT_BYTES[weights.element];
  builder.loop(0, points, 1, (point) => {
    const panelStart = (column: Value): Value =>
      firstFilter.add(column).mul(points).add(point.mul(width)).mul(channels);
    multiplyBlock({
      tiling,
      rows: patches,
      columns: filters
        .add(width - 1)
        .div(width)
        .mul(width),
      depth: channels,
      a: scratchMatrix(data.memory, dataStart.add(point.mul(data.pointStride)), data.pitch, 1),
      sums: { memory, start: own.add(products.start).add(point.mul(products.pitch)), pitch, stripPitch: pitch },
      continues: builder.constant('bool', 0),
      panelAt: (column) => scratchMatrix(weights, panelStart(column), width, 1),
      // The strips share out the fetching of the next point's panel.
      lookahead: (strip, column) => {
        const start = panelStart(column)
          .add(channels.mul(width))
          .add(strip.mul(channels.div(UNROLL)).mul(length));
        return { memory: weights, start, length, leap: builder.index(length) };
      },
    });
  });
}

/** Transforms one vector of filters back, turns it so that lanes are columns again, and writes the outputs. */
function writeBand(spec: Spec, own: Value, band: Band, inGroup: Value, filter: Value): void {
  const { builder } = own;
  const { patch, bandPitch, products } = spec;
  const { lanes } = spec.tiling;
  const { memory } = spec.scratch;
  const span = patch + TAPS - 1;
  const between = own.add(spec.bandLength);
  const columns = band.patches.mul(patch);

  const patchStride = span * span * products.pitch;
  const first = own.add(products.start).add(band.skipped.mul(patchStride)).add(inGroup);
  builder.loop(0, span, 1, (row) => {
    const [from, to] = [first.add(row.mul(span * products.pitch)), between.add(row.mul(bandPitch))];
    builder.loop(0, band.patches, 1, (at) => {
      const inputs = loadLine(memory, { start: from.add(at.mul(patchStride)), stride: products.pitch }, span, lanes);
      storeLine(memory, { start: to.add(at.mul(patch * lanes)), stride: lanes }, TRANSFORMS[patch].result(inputs));
    });
  });
  const check = new FiniteCheck(builder, memory, lanes);
  builder.loop(0, columns.mul(lanes), lanes, (offset) => {
    const results = TRANSFORMS[patch].result(
      loadLine(memory, { start: between.add(offset), stride: bandPitch }, span, lanes),
    );
    check.include(results.reduce((sum, result) => sum.add(result)));
    storeLine(memory, { start: own.add(offset), stride: columns.mul(lanes) }, results);
  });
  check.report(spec.flag);

  const linePitch = columns.mul(patch).add(lanes);
  copyBlock(
    scratchMatrix(memory, own, 1, lanes),
    plainPanels(memory, between, linePitch, lanes),
    builder.index(lanes),
    columns.mul(patch),
  );
  const outlet = Outlet.at(spec.epilogue, [band.image, filter, band.top, band.left]);
  const [rows, length] = [spec.output[0].sub(band.top).min(patch), spec.output[1].sub(band.left).min(columns)];
  builder.loop(0, spec.filters.all.sub(filter).min(lanes), 1, (lane) => {
    const line = outlet.moved(1, lane);
    builder.loop(0, rows, 1, (row) => {
      line.moved(2, row).writeRun(3, length, memory, between.add(lane.mul(linePitch)).add(row.mul(columns)));
    });
  });
}

/** The patches of this task, where their data goes, and which part of the filters or channels it takes. */
function taskOf(builder: Builder, spec: Spec): Record<'first' | 'end' | 'own' | 'dataStart' | 'part', Value> {
  const { patches, data } = spec;
  const thread = builder.builtin('thread');
  const [block, part] = coordinatesOf(builder, builder.builtin('groupX'), spec.grid);
  const first = block.add(spec.firstBlock).mul(patches.perBlock);
  const end = first.add(patches.perBlock).min(patches.all);
  return {
    first,
    end,
    part,
    own: thread.mul(spec.scratch.length),
    dataStart: (data.isShared ? block : thread).mul(data.length),
  };
}

export function transformBlock(builder: Builder, spec: Spec): void {
  const { first, end, own, dataStart, part } = taskOf(builder, spec);
  const firstChannel = part.mul(spec.blockChannels);
  const channels = [firstChannel, firstChannel.add(spec.blockChannels).min(spec.channels)];
  forEachBand(spec, first, end, (band) => transformData(spec, own, band, dataStart, channels));
}

export function winogradConvolution(builder: Builder, spec: Spec): void {
  const { filters } = spec;
  if (!spec.data.isShared) transformBlock(builder, spec);
  const { first, end, own, dataStart, part } = taskOf(builder, spec);
  const firstFilter = part.mul(filters.perBlock);
  const endFilter = firstFilter.add(filters.perBlock).min(filters.all);
  builder.loop(firstFilter, endFilter, filters.perGroup, (group) => {
    const count = endFilter.sub(group).min(filters.perGroup);
    multiplyPoints(spec, own, dataStart, end.sub(first), group, count);
    forEachBand(spec, first, end, (band) => {
      builder.loop(0, count, spec.tiling.lanes, (inGroup) => writeBand(spec, own, band, inGroup, group.add(inGroup)));
    });
  });
}

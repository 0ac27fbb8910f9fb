/** The kernels of Winograd convolution. `winograd.ts` explains the scheme and chooses the sizes. */

import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import { ELEMENT_BYTES } from '../../../ir/kernel.ts';
import type { Value, ValueLike } from '../../../ir/value.ts';
import type { Bound, BufferSlot, ValueSlot } from '../../launch.ts';
import { range } from '../access.ts';
import { coordinatesOf } from '../cursor.ts';
import { multiplyBlock, type Private, UNROLL } from './block.ts';
import { addressesAlong, copyBlock, type Matrix, plainPanels, scratchMatrix } from './copy.ts';
import { type EpilogueSpec, Outlet } from './epilogue.ts';
import { FiniteCheck } from './guard.ts';
import type { Tile } from './microkernel.ts';
import { LINE_BYTES } from './microkernel.ts';
import { type Tiling, widthOf } from './tiles.ts';
import { type PatchSize, TRANSFORMS } from './winograd-transforms.ts';

export const TAPS = 3;

export interface WinogradSpec {
  readonly patch: PatchSize;
  readonly tiling: Tiling;
  /** [blocks of patches, blocks of filters] */
  readonly grid: readonly ValueSlot[];
  readonly patches: {
    readonly all: ValueSlot;
    readonly perBlock: ValueSlot;
    readonly down: ValueSlot;
    readonly across: ValueSlot;
  };
  readonly filters: { readonly all: ValueSlot; readonly perBlock: ValueSlot; readonly perGroup: number };
  readonly channels: ValueSlot;
  readonly dtype: DType;
  readonly image: BufferSlot;
  readonly input: readonly ValueSlot[];
  readonly padding: readonly ValueSlot[];
  readonly output: readonly ValueSlot[];
  /** [panel, point, channel, filter] */
  readonly weights: BufferSlot;
  /** Each thread's scratch holds the four arrays below, at these distances from its start. */
  readonly scratch: Private;
  /** Two bands of [row, column, lane], each `bandLength` long: one before and one between the two 1-D transforms. */
  readonly bandLength: ValueSlot;
  readonly bandPitch: ValueSlot;
  /** [patch, point, channel] */
  readonly data: { readonly start: ValueSlot; readonly pitch: number };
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

/** Vectors in scratch, a stride apart. */
interface Line {
  readonly start: Value;
  readonly stride: ValueLike;
}

function loadLine(memory: Memory, { start, stride }: Line, length: number, lanes: number): Value[] {
  const addresses = addressesAlong(start, start.builder.index(stride), length);
  return addresses.map(({ index, offset }) => start.builder.load(memory, index, { lanes, offset }));
}

function storeLine(memory: Memory, { start, stride }: Line, values: readonly Value[]): void {
  for (const [at, { index, offset }] of addressesAlong(start, start.builder.index(stride), values.length).entries()) {
    start.builder.store(memory, index, values[at], { offset });
  }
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
function transformData(spec: Spec, own: Value, band: Band): void {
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
  builder.loop(0, channels, lanes, (channel) => {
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
    const patchStride = span * span * data.pitch;
    const first = own.add(data.start).add(band.skipped.mul(patchStride)).add(channel);
    builder.loop(0, span, 1, (row) => {
      const [from, to] = [between.add(row.mul(bandPitch)), first.add(row.mul(span * data.pitch))];
      builder.loop(0, band.patches, 1, (at) => {
        const inputs = loadLine(memory, { start: from.add(at.mul(patch * lanes)), stride: lanes }, span, lanes);
        storeLine(memory, { start: to.add(at.mul(patchStride)), stride: data.pitch }, TRANSFORMS[patch].data(inputs));
      });
    });
  });
}

/** At each point, multiplies [patches, channels] by [channels, filters]. */
function multiplyPoints(spec: Spec, own: Value, patches: Value, firstFilter: Value, filters: Value): void {
  const { builder } = own;
  const { tiling, channels, data, products, weights } = spec;
  const { memory } = spec.scratch;
  const points = (spec.patch + TAPS - 1) ** 2;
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
      a: scratchMatrix(memory, own.add(data.start).add(point.mul(data.pitch)), points * data.pitch, 1),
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

export function winogradConvolution(builder: Builder, spec: Spec): void {
  const { patches, filters } = spec;
  const own = builder.builtin('thread').mul(spec.scratch.length);
  const [patchBlock, filterBlock] = coordinatesOf(builder, builder.builtin('groupX'), spec.grid);
  const first = patchBlock.mul(patches.perBlock);
  const end = first.add(patches.perBlock).min(patches.all);
  const firstFilter = filterBlock.mul(filters.perBlock);
  const endFilter = firstFilter.add(filters.perBlock).min(filters.all);
  forEachBand(spec, first, end, (band) => transformData(spec, own, band));
  builder.loop(firstFilter, endFilter, filters.perGroup, (group) => {
    const count = endFilter.sub(group).min(filters.perGroup);
    multiplyPoints(spec, own, end.sub(first), group, count);
    forEachBand(spec, first, end, (band) => {
      builder.loop(0, count, spec.tiling.lanes, (inGroup) => writeBand(spec, own, band, inGroup, group.add(inGroup)));
    });
  });
}

export interface WeightsSpec {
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

export function transformFilters(builder: Builder, spec: Bound<WeightsSpec>): void {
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

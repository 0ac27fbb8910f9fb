/** The kernels of the cache-blocked product. `blocked.ts` explains the scheme and chooses the sizes. */

import type { Builder } from '../../../ir/builder.ts';
import { ELEMENT_BYTES } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import type { Bound, BufferSlot, ValueSlot } from '../../launch.ts';
import { coordinatesOf } from '../cursor.ts';
import type { Sums } from './block.ts';
import { type BlockWork, multiplyBlock, type Private, type Staging, UNROLL } from './block.ts';
import { copyBlock, matrixFrom, type Panels, plainPanels, scratchMatrix, turn } from './copy.ts';
import { narrowTile } from './dots.ts';
import { type EpilogueSpec, Outlet, prefetchTile } from './epilogue.ts';
import type { Tile } from './microkernel.ts';
import { LINE_BYTES } from './microkernel.ts';
import { addressOf, matrixAt, type OperandSpec } from './product.ts';
import { forEachItem, type Items } from './tasks.ts';
import { type Tiling, widthOf } from './tiles.ts';

/** Where the microkernel finds B. */
export type SourceSpec =
  | {
      readonly kind: 'inPlace';
      readonly operand: OperandSpec;

      readonly streamAhead?: ValueSlot;
    }
  | { readonly kind: 'packed'; readonly operand: OperandSpec; readonly panels: Private }
  | { readonly kind: 'prepacked'; readonly memory: BufferSlot };

/** Where sums wait between chunks. */
export type SumsSpec =
  | { readonly kind: 'output' }
  | (Private & {
      readonly kind: 'scratch';
      readonly pitch: ValueSlot;
      readonly stripPitch: ValueSlot;
      /** 1 if sums outlive the launch, and so belong to their block; 0 if they belong to the thread. */
      readonly carried: ValueSlot;
    });

export interface BlockedSpec {
  /** The blocks and the part of the depth that this launch covers. */
  readonly pass: {
    readonly firstBlock: ValueSlot;
    readonly from: ValueSlot;
    readonly to: ValueSlot;
    readonly items: Items;
  };
  readonly guard?: BufferSlot;
  readonly tiling: Tiling;
  /** Whether the last vector of a row is partial, and is read from B or written to the output as it is. */
  readonly hasPartialVector: boolean;
  /** Whether outputs are written from registers, which takes a single chunk. */
  readonly writesTiles: boolean;
  /** For a B that streams from memory: a chunk takes `streams` rows that lie `chunks` apart, the next the rows below. */
  readonly streaming?: { readonly streams: number; readonly chunks: ValueSlot };
  /** [...batch, blocks down, blocks across] */
  readonly grid: readonly ValueSlot[];
  readonly whole: { readonly m: ValueSlot; readonly n: ValueSlot; readonly k: ValueSlot };
  readonly block: { readonly m: ValueSlot; readonly n: ValueSlot; readonly k: ValueSlot };
  readonly a: OperandSpec;
  readonly staging?: Staging;
  readonly b: SourceSpec;
  /** Columns at the right edge that would leave most of a vector idle: they are turned, and taken as dot products. */
  readonly narrow?: Private & { readonly columns: number; readonly pitch: ValueSlot };
  readonly sums: SumsSpec;
  /** Where the output is contiguous down the columns: room for the sums transposed. */
  readonly turned?: Private & { readonly pitch: ValueSlot };
  readonly epilogue: EpilogueSpec;
  /** What is too large to be in the core's caches, and is prefetched. */
  readonly cold: {
    /** How many rows each tile prefetches. */
    readonly rowsOfA: number;
    /** How many lines each turn prefetches. */
    readonly linesOfB: number;
    readonly sums: boolean;
    readonly output: boolean;
  };
}

function panelsOf(memory: Panels['memory'], start: Value, depth: Value, tile: Tile): Panels {
  const { vectors, lanes } = tile;
  return { memory, start, rowStride: start.like(widthOf(tile)), panelStride: depth, vectors, lanes };
}

function panelReader({ memory, start, rowStride, panelStride }: Panels): BlockWork['panelAt'] {
  return (column) => scratchMatrix(memory, start.add(column.mul(panelStride)), rowStride, 1);
}

function lastCount({ hasPartialVector, tiling }: Bound<BlockedSpec>, live?: Value): Value | undefined {
  return hasPartialVector ? live?.rem(tiling.lanes) : undefined;
}

/** Makes the part of B at `corner` ready to read. */
function prepare(spec: Bound<BlockedSpec>, corner: Value[], depth: Value, columns: Value): BlockWork['panelAt'] {
  const { b, tiling } = spec;
  if (b.kind === 'prepacked') {
    const [from, column] = corner.slice(-2);
    const start = column.mul(spec.whole.k).add(from.mul(widthOf(tiling)));
    return panelReader(panelsOf(b.memory, start, spec.whole.k, tiling));
  }
  const source = matrixAt(b.operand, corner);
  if (b.kind === 'inPlace') {
    return (column, live) => ({
      ...matrixFrom(source, 0, column),
      rowStride: source.rowStride.mul(spec.streaming?.chunks ?? 1),
      streamAhead: b.streamAhead,
      lastCount: lastCount(spec, live),
    });
  }
  const panels = panelsOf(b.panels.memory, depth.builder.builtin('thread').mul(b.panels.length), depth, tiling);
  copyBlock(source, panels, depth, columns);
  return panelReader(panels);
}

function prepareNarrow(
  spec: Bound<BlockedSpec>,
  corner: Value[],
  depth: Value,
  columns: Value,
): BlockWork['narrowEdge'] {
  const { b, narrow, tiling } = spec;
  if (!narrow || b.kind === 'prepacked') return undefined;
  const { builder } = depth;
  const { memory, pitch } = narrow;
  const start = builder.builtin('thread').mul(narrow.length);
  builder.branch(columns.rem(tiling.lanes).gt(0), () => {
    const edge = turn(matrixFrom(matrixAt(b.operand, corner), 0, columns.sub(narrow.columns)));
    copyBlock(edge, plainPanels(memory, start, pitch, tiling.lanes), builder.index(narrow.columns), depth);
  });
  const turned = scratchMatrix(memory, start, pitch, 1);
  return (a, rows) => narrowTile({ rows, columns: narrow.columns, lanes: tiling.lanes }, a, turned, depth);
}

/**
 * Has the last strips over the chunk of B at `corner` prefetch the next one: further down, or else the top of the next
 * block, which the same thread is likely to take.
 */
function nextChunk(spec: Bound<BlockedSpec>, corner: Value[], rows: Value): BlockWork['lookahead'] {
  const { b, tiling, block, whole, pass } = spec;
  const [from, left] = corner.slice(-2);
  const isLast = from.add(block.k).ge(pass.to);
  const [top, first] = [isLast.select(pass.from, from.add(block.k)), isLast.select(left.add(block.n), left)];
  const width = widthOf(tiling);
  const source = b.kind === 'prepacked' ? b : b.operand;
  const length = (spec.cold.linesOfB * LINE_BYTES) / ELEMENT_BYTES[source.memory.element];
  // It takes this many strips to cover a panel.
  const strips = b.kind === 'prepacked' ? Math.ceil((UNROLL * width) / length) : UNROLL * Math.ceil(width / length);
  return (strip, column) => {
    const share = strip.sub(rows.div(tiling.rows).sub(strips).max(0)).max(0);
    if (b.kind === 'prepacked') {
      const start = first.add(column).mul(whole.k).add(top.mul(width)).add(share.mul(block.k).div(UNROLL).mul(length));
      return { memory: b.memory, start, length, leap: start.like(length) };
    }
    const panel = matrixAt(b.operand, [...corner.slice(0, -2), top, first.add(column)]);
    const { start } = matrixFrom(panel, share.rem(UNROLL).mul(block.k).div(UNROLL), share.div(UNROLL).mul(length));
    return { memory: panel.memory, start, length, leap: panel.rowStride };
  };
}

function sumsOf(spec: Bound<BlockedSpec>, item: Value, corner: readonly Value[]): Sums {
  const { sums, epilogue } = spec;
  if (sums.kind === 'output') {
    const pitch = epilogue.layout.strides[corner.length - 2];
    return {
      memory: epilogue.memory,
      start: addressOf(epilogue.layout, corner),
      pitch,
      stripPitch: pitch,
      lastCount: (live) => lastCount(spec, live),
    };
  }
  const thread = item.builder.builtin('thread');
  return { ...sums, start: thread.add(item.sub(thread).mul(sums.carried)).mul(sums.length) };
}

export function blockedProduct(builder: Builder, spec: Bound<BlockedSpec>): void {
  const { pass, tiling, whole, block, turned, cold, streaming } = spec;
  const areSumsFinal = spec.sums.kind === 'output' && spec.epilogue.formula.terms.at(-1)?.kind === 'anchor';
  const thread = builder.builtin('thread');
  const [rowAxis, columnAxis] = [spec.grid.length - 2, spec.grid.length - 1];
  forEachItem(builder, pass.items, builder.builtin('groupX'), (item) => {
    const place = coordinatesOf(builder, item.add(pass.firstBlock), spec.grid);
    const batch = place.slice(0, rowAxis);
    const [top, left] = [place[rowAxis].mul(block.m), place[columnAxis].mul(block.n)];
    const [rows, columns] = [whole.m.sub(top).min(block.m), whole.n.sub(left).min(block.n)];
    const sums = sumsOf(spec, item, [...batch, top, left]);
    const outlet = Outlet.at(spec.epilogue, [...batch, top, left]);

    builder.loop(pass.from, pass.to, block.k, (from) => {
      const first = streaming ? from.div(block.k) : from;
      const spacing = streaming?.chunks ?? builder.index(1);
      const depth = streaming ? whole.k.sub(first).sub(1).div(spacing).add(1) : pass.to.sub(from).min(block.k);
      const a = matrixAt(spec.a, [...batch, top, first]);
      const isLast = from.add(block.k).ge(whole.k);
      const prefetchOutput = (row: Value, column: Value): void =>
        builder.branch(isLast, () => prefetchTile(spec.epilogue, [...batch, top.add(row), left.add(column)], tiling));
      const writeTile = (row: Value, column: Value, tile: Value[][], live?: Value): void =>
        outlet.moved(rowAxis, row).moved(columnAxis, column).writeTile(rowAxis, tile, lastCount(spec, live));
      const writeStrip = (row: Value, height: Value, start: Value): void =>
        builder.branch(isLast, () =>
          outlet
            .moved(rowAxis, row)
            .writeRows(rowAxis, scratchMatrix(sums.memory, start, sums.pitch, 1), height, columns),
        );
      multiplyBlock({
        tiling,
        unroll: streaming?.streams,
        rows,
        columns,
        depth,
        a: { ...a, columnStride: a.columnStride.mul(spacing) },
        staging: spec.staging,
        sums,
        continues: from.gt(0),
        panelAt: prepare(spec, [...batch, first, left], depth, columns),
        narrowEdge: prepareNarrow(spec, [...batch, first, left], depth, columns),
        sumsAreCold: cold.sums,
        rowsAhead: cold.rowsOfA,
        chainsEdges: true,
        lookahead: cold.linesOfB > 0 ? nextChunk(spec, [...batch, from, left], rows) : undefined,
        beforeTile: cold.output ? prefetchOutput : undefined,
        takeTile: spec.writesTiles ? writeTile : undefined,
        afterStrip: turned || spec.writesTiles || areSumsFinal ? undefined : writeStrip,
      });
    });

    if (!turned) return;
    builder.branch(pass.to.eq(whole.k), () => {
      const room = plainPanels(turned.memory, thread.mul(turned.length), turned.pitch, tiling.lanes);
      outlet.writeTurned(rowAxis, scratchMatrix(sums.memory, sums.start, sums.pitch, 1), rows, columns, room);
    });
  });
}

export interface PrepackSpec {
  readonly tile: Tile;
  readonly form: BufferSlot;
  readonly b: OperandSpec;
  /** [blocks down, blocks across] */
  readonly grid: readonly ValueSlot[];
  readonly whole: { readonly n: ValueSlot; readonly k: ValueSlot };
  readonly block: { readonly n: ValueSlot; readonly k: ValueSlot };
}

/** Packs all of B, in panels of the whole depth. */
export function prepack(builder: Builder, { tile, form, b, grid, whole, block }: Bound<PrepackSpec>): void {
  const [down, across] = coordinatesOf(builder, builder.builtin('groupX'), grid);
  const [from, left] = [down.mul(block.k), across.mul(block.n)];
  const panels = panelsOf(form, left.mul(whole.k).add(from.mul(widthOf(tile))), whole.k, tile);
  copyBlock(matrixAt(b, [from, left]), panels, whole.k.sub(from).min(block.k), whole.n.sub(left).min(block.n));
}

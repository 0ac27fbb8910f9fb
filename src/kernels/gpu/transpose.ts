/**
 * Elementwise work on views whose elements lie closest along another axis than the output's. A workgroup reads a tile
 * of each along that axis, turns it in shared memory, and writes along the output's.
 */
import { ceilDivide, sizeOf } from '../../core/shape.ts';
import type { Piece } from '../../graph/step.ts';
import { ELEMENT_BYTES } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { decode, REGISTER_TYPE } from '../../ops/storage.ts';
import { type Bound, type BufferSlot, inputBuffer, size, type ValueSlot } from '../launch.ts';
import type { Launch } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { type EpilogueSpec, epilogueSpec, resultFrom, widestLanes } from './epilogue.ts';
import { alignmentOf, ceilPowerOfTwo, gpuLaunch, range, type Thread, tileVectors } from './grid.ts';
import { bytesRead, closestAxis, type LoadTerm, overAxes, pickAxes } from './rewrite.ts';
import { Domain, lanesOf, loadAt, type SiteSpec, storeAt, unflatten } from './site.ts';

/** Wider accesses would leave a tile's row to so few threads that their shared stores collide. */
const MAX_LANES = 4;
/** Views smaller than this stay in the first-level cache however they are read. */
const MIN_CROSSING_BYTES = 4096;

interface Crossing {
  readonly axis: number;
  /** Positions in the formula of the loads that lie along it. */
  readonly terms: readonly number[];
}

interface TransposeSpec {
  readonly epilogue: EpilogueSpec;
  readonly staged: readonly { readonly term: number; readonly site: SiteSpec }[];
  /** The crossing axis gives the rows, and the last axis the columns. */
  readonly rows: Side;
  readonly columns: Side;
}

interface Side {
  readonly length: ValueSlot;
  readonly tiles: ValueSlot;
  readonly tile: number;
  readonly lanes: number;
}

export function crossingOf({ shape, formula }: Piece): Crossing | undefined {
  const last = shape.length - 1;
  const axes = formula.map((term) => {
    const crosses = term.kind === 'load' && term.strides[last] !== 0 && bytesRead(term, shape) >= MIN_CROSSING_BYTES;
    return crosses ? closestAxis(term, shape) : last;
  });
  const axis = axes.find((closest) => closest !== last);
  return axis === undefined ? undefined : { axis, terms: range(axes.length).filter((term) => axes[term] === axis) };
}

/** As near square as the piece allows. */
function tileShape({ shape }: Piece, { axis }: Crossing, tile: number): [number, number] {
  const widest = Math.max(ceilPowerOfTwo(Math.sqrt(tile)), tile / ceilPowerOfTwo(shape[axis]));
  const columns = Math.min(widest, ceilPowerOfTwo(shape[shape.length - 1]));
  return [tile / columns, columns];
}

/** 0 when the piece has nothing to turn. */
export function transposeSharedBytes(piece: Piece, tile: number): number {
  const crossing = crossingOf(piece);
  if (!crossing) return 0;
  const [rows, columns] = tileShape(piece, crossing, tile);
  const widths = crossing.terms.map((term) => ELEMENT_BYTES[REGISTER_TYPE[piece.formula[term].dtype]]);
  return rows * (columns + 1) * widths.reduce((a, b) => a + b);
}

function transposeKernel(thread: Thread, { epilogue, staged, rows, columns }: Bound<TransposeSpec>): void {
  const { builder } = thread;
  const [outer, rowTile, columnTile] = unflatten(thread.group, [rows.tiles, columns.tiles]);
  const [top, left] = [rowTile.mul(rows.tile), columnTile.mul(columns.tile)];
  // An odd pitch spreads a column over every bank.
  const pitch = columns.tile + 1;

  const tiles = staged.map(({ term, site }) => {
    const { dtype } = epilogue.terms[term];
    const tile = builder.shared(REGISTER_TYPE[dtype], rows.tile * pitch);
    const fetched = tileVectors(thread, columns.tile, rows.tile, rows.lanes).map(({ major, minor }) => {
      const row = top.add(minor).min(rows.length.sub(rows.lanes));
      const column = left.add(major).min(columns.length.sub(1));
      return { index: minor.mul(pitch).add(major), value: loadAt(site, [outer, row, column], rows.lanes) };
    });
    for (const { index, value } of fetched) {
      for (const [lane, element] of lanesOf(decode(value, dtype)).entries()) {
        builder.store(tile, index, element, { offset: lane * pitch });
      }
    }
    return tile;
  });
  builder.barrier();

  for (const { major, minor } of tileVectors(thread, rows.tile, columns.tile, columns.lanes)) {
    const [row, column] = [top.add(major), left.add(minor)];
    const point = [outer, row.min(rows.length.sub(1)), column.min(columns.length.sub(columns.lanes))];
    const index = major.mul(pitch).add(minor);
    const known = new Map<number, Value>();
    for (const [at, { term }] of staged.entries()) {
      known.set(term, builder.pack(range(columns.lanes).map((offset) => builder.load(tiles[at], index, { offset }))));
    }
    const value = resultFrom(epilogue, point, columns.lanes, known);
    builder.branch(row.lt(rows.length).and(column.lt(columns.length)), () => storeAt(epilogue.output, point, value));
  }
}

export function transposeLaunch(
  piece: Piece,
  crossing: Crossing,
  { workgroup, tile }: { workgroup: number; tile: number },
  target: GpuTarget,
  output?: BufferSlot,
): Launch {
  const last = piece.shape.length - 1;
  const outerAxes = range(last).filter((axis) => axis !== crossing.axis);
  const order = [...outerAxes, crossing.axis, last];
  const outer = outerAxes.map((axis) => piece.shape[axis]);
  const [height, width] = [piece.shape[crossing.axis], piece.shape[last]];
  const domain = new Domain([outer, [height], [width]]);
  const formula = overAxes(piece.formula, order);
  const [tileHeight, tileWidth] = tileShape(piece, crossing, tile);
  const sideOf = (length: number, extent: number): Side => {
    const lanes = alignmentOf(Math.min(MAX_LANES, widestLanes(formula)), [length, extent]);
    return { length: size(length), tiles: size(ceilDivide(length, extent)), tile: extent, lanes };
  };
  const [rows, columns] = [sideOf(height, tileHeight), sideOf(width, tileWidth)];
  const staged = crossing.terms.map((term) => {
    const load = formula[term] as LoadTerm;
    return { term, site: domain.site(load, inputBuffer(load.input, load.dtype), { along: 1, lanes: rows.lanes }) };
  });
  const vectors = { along: 2, lanes: columns.lanes };
  const epilogue = epilogueSpec(formula, domain, vectors, pickAxes(piece.target, order), output);
  const groups = sizeOf(outer) * ceilDivide(height, tileHeight) * ceilDivide(width, tileWidth);
  const grid = { name: 'transpose', target, workgroupSize: workgroup, groups };
  return gpuLaunch(transposeKernel, { epilogue, staged, rows, columns }, grid);
}

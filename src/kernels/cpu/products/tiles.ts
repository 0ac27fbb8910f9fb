/** Which register tiles fit a target, and roughly what each costs. Estimates are in cycles of one core. */
import { ceilDivide } from '../../../core/shape.ts';
import type { CpuTarget } from '../../target.ts';
import type { Tile } from './microkernel.ts';
import type { Arithmetic } from './product.ts';

/** A sum cannot take a new term until the last one is in, so a step of a small tile lasts this long. */
const ADD_LATENCY = 4;
const LOADS_PER_CYCLE = 2;
/** Rows of A at an unknown distance each need a general register. */
export const MAX_STRIDED_ROWS = 6;
const MAX_ROWS = 12;
const MAX_VECTORS = 8;
/** A later tile of a list has to be estimated this much faster to go first. */
export const TILE_BIAS = 0.03;

/** A tile, and the smaller ones along the bottom and right edges of a matrix. An edge of 0 means that there is none. */
export interface Tiling extends Tile {
  readonly edgeRows: number;
  readonly edgeVectors: number;
}

export function tilingOf(tile: Tile, rows: number, columns: number): Tiling {
  return { ...tile, edgeRows: rows % tile.rows, edgeVectors: ceilDivide(columns, tile.lanes) % tile.vectors };
}

export function widthOf({ vectors, lanes }: Tile): number {
  return vectors * lanes;
}

export function tileName(tile: Tile): string {
  return `${tile.rows}x${widthOf(tile)}`;
}

function isFused({ type }: Arithmetic, target: CpuTarget): boolean {
  return target.fusedMultiplyAdd && type !== 'i32';
}

/** Of one multiply-add of whole vectors, when enough others overlap it. */
export function multiplyCycles(arithmetic: Arithmetic, target: CpuTarget): number {
  return isFused(arithmetic, target) ? 0.5 : 1;
}

/** Of one step along the depth of a whole block. */
export function stepCycles(tile: Tile, rows: number, columns: number, perMultiply: number): number {
  const { edgeRows, edgeVectors } = tilingOf(tile, rows, columns);
  const one = (height: number, vectors: number): number =>
    height * vectors && Math.max(height * vectors * perMultiply, (height + vectors) / LOADS_PER_CYCLE, ADD_LATENCY);
  const panels = Math.floor(ceilDivide(columns, tile.lanes) / tile.vectors);
  const strip = (height: number): number => panels * one(height, tile.vectors) + one(height, edgeVectors);
  return Math.floor(rows / tile.rows) * strip(tile.rows) + strip(edgeRows);
}

/** The largest tiles that fit the registers, the usual best first. A matrix of few rows gets them all in one tile. */
export function tilesFor(rows: number, arithmetic: Arithmetic, target: CpuTarget): Tile[] {
  const { lanes } = arithmetic;
  // One register holds the operand that passes through, and integers need another for their product. Engines with no
  // fused multiply-add load all of a step's operands before its arithmetic.
  const operands = (height: number, vectors: number): number =>
    target.fusedMultiplyAdd ? Math.min(height, vectors) + (arithmetic.type === 'i32' ? 2 : 1) : height + vectors;
  const fits = (height: number, vectors: number): boolean =>
    height * vectors + operands(height, vectors) <= target.vectorRegisters;
  const tiles: Tile[] = [];
  const add = (height: number, vectors: number): void => {
    if (!tiles.some((tile) => tile.rows === height && tile.vectors === vectors))
      tiles.push({ rows: height, vectors, lanes });
  };
  // Squarer tiles load less for each multiply-add.
  const widths = target.vectorRegisters >= 24 ? [4, 3, 2] : fits(4, 3) ? [3, 2] : [2, 3];
  for (let vectors of widths) {
    let height = MAX_ROWS;
    while (!fits(height, vectors) || (height > MAX_STRIDED_ROWS && height % 4 !== 0)) height--;
    if (rows < height) {
      height = rows;
      while (vectors < MAX_VECTORS && fits(height, vectors + 1)) vectors++;
    }
    add(height, vectors);
  }
  return tiles;
}

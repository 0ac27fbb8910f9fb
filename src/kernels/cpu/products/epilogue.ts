/** Turns finished sums into outputs, through the step's fused formula. */

import type { Formula } from '../../../graph/step.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import { ELEMENTWISE } from '../../../ops/elementwise.ts';
import { encode, narrow } from '../../../ops/storage.ts';
import {
  type Bound,
  type BufferSlot,
  type FormulaSpec,
  formulaSpec,
  type LayoutSpec,
  layoutSpec,
} from '../../launch.ts';
import type { CpuTarget } from '../../target.ts';
import type { Span } from '../access.ts';
import { type Address, advance, storeAlong } from '../access.ts';
import { Cursor, type Known, lanesFor, type Vector } from '../cursor.ts';
import {
  addressesAlong,
  at,
  copyBlock,
  coverByVectors,
  forEachVector,
  type Matrix,
  matrixFrom,
  type Panels,
  turn,
} from './copy.ts';
import { prefetchRun, type Tile } from './microkernel.ts';
import { addressOf, type Destination } from './product.ts';
import { widthOf } from './tiles.ts';

export interface EpilogueSpec {
  readonly formula: FormulaSpec;
  readonly memory: BufferSlot;
  readonly layout: LayoutSpec;
  readonly lanes: number;
}

export function epilogueSpec(output: Destination, target: CpuTarget): EpilogueSpec {
  const { epilogue, memory } = output;
  return { formula: formulaSpec(epilogue), memory, layout: layoutSpec(output), lanes: lanesFor(epilogue, target) };
}

/** Written from registers, an epilogue is generated once for each, so a longer one would be slow to compile. */
export const MAX_INLINE_COST = 12;

/** Roughly how many vector instructions it takes. */
export function epilogueCost(epilogue: Formula): number {
  return epilogue.reduce((cost, term) => cost + (term.kind === 'apply' ? ELEMENTWISE[term.op].cost : 1), 0);
}

/** Prefetches a tile of the output at `corner`, and of each operand of the epilogue that is laid out like it. */
export function prefetchTile(spec: Bound<EpilogueSpec>, corner: readonly Value[], tile: Tile): void {
  for (const { memory, layout } of [spec, ...spec.formula.leaves]) {
    const [down, across] = layout?.strides.slice(-2) ?? [];
    if (!memory || !layout || down.constant === 0 || across.constant !== 1) continue;
    for (const row of addressesAlong(addressOf(layout, corner), down, tile.rows))
      prefetchRun(memory, row, widthOf(tile));
  }
}

/** A point of the output. */
export class Outlet {
  readonly #spec: Bound<EpilogueSpec>;
  readonly #cursor: Cursor;
  readonly #address: Address;

  private constructor(spec: Bound<EpilogueSpec>, cursor: Cursor, address: Address) {
    this.#spec = spec;
    this.#cursor = cursor;
    this.#address = address;
  }

  /** `coordinates` may leave out the last axes, which are then 0. */
  static at(spec: Bound<EpilogueSpec>, coordinates: readonly Value[]): Outlet {
    return new Outlet(spec, Cursor.at(spec.formula, coordinates), at(addressOf(spec.layout, coordinates)));
  }

  moved(axis: number, by: Value | number): Outlet {
    const address = advance(this.#address, this.#spec.layout.strides[axis], by);
    return new Outlet(this.#spec, this.#cursor.moved(axis, by), address);
  }

  /** Writes one vector of outputs from sums in a register. */
  write(vector: Vector, sums: Value, known?: Known): void {
    const { formula, memory, layout } = this.#spec;
    const { terms } = formula;
    const anchor = terms.slice(0, -1).find(({ kind }) => kind === 'anchor');
    const result = this.#cursor.result(vector, anchor ? narrow(sums, anchor.dtype) : sums, known);
    storeAlong(
      memory,
      this.#address,
      layout.strides[vector.axis],
      encode(result, terms[terms.length - 1].dtype),
      vector,
    );
  }

  /** Writes a tile from registers. Its columns run along the axis after `rowAxis`, and end after `lastCount` lanes. */
  writeTile(rowAxis: number, sums: readonly (readonly Value[])[], lastCount?: Value): void {
    const axis = rowAxis + 1;
    let first: Outlet = this;
    for (const row of sums) {
      const { lanes } = row[0];
      const known = first.#cursor.hoisted([axis], { axis, lanes });
      for (const [vector, sum] of row.entries()) {
        const count = vector === row.length - 1 ? lastCount : undefined;
        first.moved(axis, vector * lanes).write({ axis, lanes, count }, sum, known);
      }
      first = first.moved(rowAxis, 1);
    }
  }

  /** Writes `length` outputs along `axis`. `sumsAt` gives the sums that many elements on, which may lie `inPlace`. */
  writeEach(axis: number, length: Value, sumsAt: (first: Value, span: Span) => Value, inPlace = false): void {
    const { lanes } = this.#spec;
    const known = this.#cursor.hoisted([axis], { axis, lanes });
    (inPlace ? forEachVector : coverByVectors)(length, lanes, (first, count) => {
      this.moved(axis, first).write({ axis, lanes, count }, sumsAt(first, { lanes, count }), known);
    });
  }

  /** As `writeEach`, from contiguous sums in memory. */
  writeRun(axis: number, length: Value, memory: Memory, start: Value): void {
    const sumsAt = (first: Value, span: Span): Value => length.builder.load(memory, start.add(first), span);
    this.writeEach(axis, length, sumsAt, memory === this.#spec.memory);
  }

  /** Writes a block of sums with contiguous rows. Its columns run along the axis after `rowAxis`. */
  writeRows(rowAxis: number, sums: Matrix, rows: Value, columns: Value): void {
    rows.builder.loop(0, rows, 1, (row) => {
      this.moved(rowAxis, row).writeRun(rowAxis + 1, columns, sums.memory, matrixFrom(sums, row).start);
    });
  }

  /** As `writeRows`, for an output that is contiguous down the columns. The sums are transposed into `room`. */
  writeTurned(rowAxis: number, sums: Matrix, rows: Value, columns: Value, room: Panels): void {
    copyBlock(turn(sums), room, columns, rows);
    rows.builder.loop(0, columns, 1, (column) => {
      this.moved(rowAxis + 1, column).writeRun(rowAxis, rows, room.memory, room.start.add(column.mul(room.rowStride)));
    });
  }
}

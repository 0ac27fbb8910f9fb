/**
 * Attention with one query in each lane. It computes the transposes, Sᵀ = K × Qᵀ and Oᵀ = Vᵀ × Pᵀ, so that the softmax
 * runs down the columns and never crosses lanes, and so that only queries and results are ever transposed.
 *
 * A panel is as many queries as a register tile is wide. One item of work is a few panels, which meet the keys a chunk
 * at a time: the scores of one panel and one chunk stay in the first-level cache from one product to the next.
 * The last panel overlaps the one before, so that none is partial. Both write the same bits.
 */
import type { Builder } from '../../../ir/builder.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import type { Bound, FormulaSpec, ValueSlot } from '../../launch.ts';
import { FIRST_PEAK, fadeOf, weightOf } from '../../online-softmax.ts';
import { range } from '../access.ts';
import { Cursor, coordinatesOf } from '../cursor.ts';
import { multiplyBlock, type Private } from '../products/block.ts';
import { copyBlock, type Matrix, matrixFrom, plainPanels, scratchMatrix, turn } from '../products/copy.ts';
import { type EpilogueSpec, Outlet } from '../products/epilogue.ts';
import type { Tile } from '../products/microkernel.ts';
import { matrixAt, type OperandSpec } from '../products/product.ts';
import { forEachItem, type Items } from '../products/tasks.ts';
import { widthOf } from '../products/tiles.ts';

/** A matrix in each thread's scratch. */
export interface Room extends Private {
  readonly pitch: number;
}

export interface AttentionSpec {
  readonly items: Items;
  /** The batch, and then the items of one matrix. */
  readonly grid: readonly ValueSlot[];
  readonly itemQueries: ValueSlot;
  readonly queries: ValueSlot;
  readonly keys: ValueSlot;
  readonly chunk: ValueSlot;
  readonly depth: ValueSlot;
  readonly width: ValueSlot;
  readonly tile: Tile;
  /** Rows left over when the keys, and the width, are cut into tiles. */
  readonly edges: { readonly keys: number; readonly width: number };
  readonly q: OperandSpec;
  readonly k: OperandSpec;
  readonly v: OperandSpec;
  readonly formula: FormulaSpec;
  /** Loads of the formula that run along the keys, such as a causal mask. They are transposed a chunk at a time. */
  readonly turned: readonly { readonly term: number; readonly room: Room }[];
  /** Over [...batch, width, queries]. */
  readonly output: EpilogueSpec;
  readonly peakWeight: ValueSlot;
  readonly rooms: Readonly<Record<'panels' | 'keys' | 'values' | 'scores' | 'results', Room>>;
}

type Spec = Bound<AttentionSpec>;

/** Rows that a panel holds besides its queries and sums: the peaks and the totals. */
export const STATE_ROWS = 2;

/** What is kept of one panel between chunks. Every row has one element per query. */
interface Panel {
  readonly firstQuery: Value;
  readonly peaks: Matrix;
  readonly totals: Matrix;
  readonly queries: Matrix;
  readonly sums: Matrix;
}

class ItemWriter {
  readonly #builder: Builder;
  readonly #spec: Spec;
  readonly #thread: Value;
  readonly #batch: readonly Value[];
  readonly #span: Value;

  constructor(builder: Builder, spec: Spec, batch: readonly Value[]) {
    this.#builder = builder;
    this.#spec = spec;
    this.#thread = builder.builtin('thread');
    this.#batch = batch;
    this.#span = builder.index(widthOf(spec.tile));
  }

  attend(top: Value): void {
    const { k, v, keys, chunk, depth, width, rooms, tile } = this.#spec;
    const builder = this.#builder;
    const [keyRoom, valueRoom] = [this.#matrixIn(rooms.keys), this.#matrixIn(rooms.values)];
    this.#forEachPanel(top, (panel) => this.#begin(panel));
    builder.loop(0, keys, chunk, (firstKey) => {
      const count = keys.sub(firstKey).min(chunk);
      const corner = [...this.#batch, firstKey];
      this.#copy(matrixAt(k, corner), keyRoom, count, depth);
      this.#copy(matrixAt(v, corner), valueRoom, count, width);
      this.#forEachPanel(top, (panel) => {
        const scores = this.#matrixIn(rooms.scores);
        this.#multiply(
          keyRoom,
          panel.queries,
          scores,
          [count, depth],
          this.#spec.edges.keys,
          builder.constant('bool', 0),
        );
        const peaks = this.#score(panel, scores, firstKey, count);
        const continues = firstKey.gt(0);
        const fades = this.#load(panel.peaks).map((old, at) => fadeOf(old, peaks[at]));
        this.#store(panel.peaks, peaks);
        builder.branch(continues, () => this.#scale(panel.sums, fades));
        const faded = this.#load(panel.totals).map((total, at) => total.mul(fades[at]));
        this.#store(panel.totals, faded);
        const added = this.#weigh(scores, peaks, count);
        this.#store(
          panel.totals,
          this.#load(panel.totals).map((total, at) => total.add(added[at])),
        );
        this.#multiply(turn(valueRoom), scores, panel.sums, [width, count], this.#spec.edges.width, continues);
      });
    });
    this.#forEachPanel(top, ({ firstQuery, totals, sums }) => {
      this.#scale(
        sums,
        this.#load(totals).map((total) => total.like(1).div(total)),
      );
      const { memory, start, rowStride } = this.#matrixIn(rooms.results);
      const outlet = Outlet.at(this.#spec.output, [...this.#batch, builder.index(0), firstQuery]);
      outlet.writeTurned(
        this.#batch.length,
        sums,
        width,
        this.#span,
        plainPanels(memory, start, rowStride, tile.lanes),
      );
    });
  }

  #matrixIn({ memory, length, pitch }: Bound<Room>): Matrix {
    return scratchMatrix(memory, this.#thread.mul(length), pitch, 1);
  }

  #forEachPanel(top: Value, body: (panel: Panel) => void): void {
    const { queries, itemQueries, depth, width, rooms } = this.#spec;
    const all = this.#matrixIn(rooms.panels);
    this.#builder.loop(0, queries.sub(top).min(itemQueries), this.#span, (first) => {
      const peaks = { ...all, start: all.start.add(first.mul(depth.add(width).add(STATE_ROWS))) };
      const [totals, packed, sums] = [1, STATE_ROWS, depth.add(STATE_ROWS)].map((row) => matrixFrom(peaks, row));
      body({ firstQuery: top.add(first).min(queries.sub(this.#span)), peaks, totals, queries: packed, sums });
    });
  }

  #filled(value: number): Value[] {
    const { vectors, lanes } = this.#spec.tile;
    return range(vectors).map(() => this.#builder.constant('f32', value, lanes));
  }

  /** The first row of a matrix that is one panel wide. */
  #load({ memory, start }: Matrix): Value[] {
    const { vectors, lanes } = this.#spec.tile;
    return range(vectors).map((at) => this.#builder.load(memory, start, { lanes, offset: at * lanes }));
  }

  #store({ memory, start }: Matrix, row: readonly Value[]): void {
    for (const [at, value] of row.entries()) this.#builder.store(memory, start, value, { offset: at * value.lanes });
  }

  #copy(source: Matrix, { memory, start, rowStride }: Matrix, rows: Value, columns: Value): void {
    copyBlock(source, plainPanels(memory, start, rowStride, this.#spec.tile.lanes), rows, columns);
  }

  #begin({ firstQuery, peaks, totals, queries }: Panel): void {
    const { q, depth } = this.#spec;
    this.#store(peaks, this.#filled(FIRST_PEAK));
    this.#store(totals, this.#filled(0));
    this.#copy(turn(matrixAt(q, [...this.#batch, firstQuery])), queries, depth, this.#span);
  }

  #multiply(a: Matrix, b: Matrix, into: Matrix, [rows, depth]: Value[], edgeRows: number, continues: Value): void {
    const { memory, start, rowStride: pitch } = into;
    multiplyBlock({
      tiling: { ...this.#spec.tile, edgeRows, edgeVectors: 0 },
      ...{ rows, depth, a, continues },
      columns: this.#span,
      sums: { memory, start, pitch, stripPitch: pitch },
      panelAt: () => b,
    });
  }

  #scale(sums: Matrix, factors: readonly Value[]): void {
    this.#builder.loop(0, this.#spec.width, 1, (at) => {
      const row = matrixFrom(sums, at);
      this.#store(
        row,
        this.#load(row).map((sum, vector) => sum.mul(factors[vector])),
      );
    });
  }

  /** Applies the formula to products in place, and returns the new peaks. */
  #score(panel: Panel, products: Matrix, firstKey: Value, count: Value): Variable[] {
    const { formula, turned, tile } = this.#spec;
    const corner = [...this.#batch, panel.firstQuery, firstKey];
    const [axis, keyAxis] = [this.#batch.length, this.#batch.length + 1];
    const vector = { axis, lanes: tile.lanes };
    for (const { term, room } of turned) {
      const source = { ...formula.leaves[term], dtype: formula.terms[term].dtype } as Bound<OperandSpec>;
      this.#copy(turn(matrixAt(source, corner)), this.#matrixIn(room), count, this.#span);
    }
    const origin = Cursor.at(formula, corner);
    const constant = origin.hoisted([axis, keyAxis], vector);
    const peaks = this.#load(panel.peaks).map((peak) => this.#builder.variable(peak));
    this.#builder.loop(0, count, 1, (key) => {
      const row = matrixFrom(products, key);
      const cursor = origin.moved(keyAxis, key);
      const ofKey = cursor.hoisted([axis], vector, constant);
      const loaded = turned.map(({ room }) => this.#load(matrixFrom(this.#matrixIn(room), key)));
      const scores = this.#load(row).map((product, at) => {
        const known = new Map(ofKey);
        for (const [index, { term }] of turned.entries()) known.set(term, loaded[index][at]);
        return cursor.moved(axis, at * tile.lanes).result(vector, product, known);
      });
      if (formula.terms.length > 1) this.#store(row, scores);
      for (const [at, peak] of peaks.entries()) peak.set(peak.max(scores[at]));
    });
    return peaks;
  }

  /** Turns scores into weights in place, and returns their totals. */
  #weigh(scores: Matrix, peaks: readonly Value[], count: Value): Variable[] {
    const builder = this.#builder;
    const totals = this.#filled(0).map((zero) => builder.variable(zero));
    const ofPeak = this.#spec.peakWeight.splat(peaks[0].lanes);
    builder.loop(0, count, 1, (key) => {
      const row = matrixFrom(scores, key);
      const loaded = this.#load(row);
      const weights = builder.interleave(loaded.length, (at) => weightOf(loaded[at], peaks[at], ofPeak));
      this.#store(row, weights);
      for (const [at, total] of totals.entries()) total.set(total.add(weights[at]));
    });
    return totals;
  }
}

export function attentionKernel(builder: Builder, spec: Spec): void {
  forEachItem(builder, spec.items, builder.builtin('groupX'), (item) => {
    const coordinates = coordinatesOf(builder, item, spec.grid);
    const top = (coordinates.pop() as Value).mul(spec.itemQueries);
    new ItemWriter(builder, spec, coordinates).attend(top);
  });
}

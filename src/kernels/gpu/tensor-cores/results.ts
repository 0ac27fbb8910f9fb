/**
 * From a tile's sums to the output: undoing the scales, checking the error bound, and applying the epilogue.
 *
 * The warps that multiply can do that straight from their fragments. Or they leave the sums in shared memory and go on
 * to the next tile, while other warps take whole rows from there. That hides the epilogue and the stores behind the
 * tensor cores' work, moves wider vectors, and needs only a short loop of code.
 */
import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { ELEMENTWISE } from '../../../ops/elementwise.ts';
import { resultAt } from '../epilogue.ts';
import { alignmentOf, range } from '../grid.ts';
import { indexAt, lanesOf, loadAt, type Point, storeAt } from '../site.ts';
import type { Accumulator, Sums, Tiles } from './tiles.ts';

/** Results computed before any is stored: more overlap their loads, fewer save registers and code. */
const BATCH = { fromFragments: 16, staged: 32, stagedCostly: 16 } as const;
/** An epilogue of more operations than this has enough of its own to overlap. */
const COSTLY_OPERATIONS = 12;
/** Spreads the rows of a fragment over the banks of shared memory. */
const ROW_PADDING = 8;
const CACHE_LINE_BYTES = 128;
/** A staged magnitude is the top byte of its float, which is a lower bound within a factor of four. */
const MAGNITUDE_SHIFT = 24;

/** One row, or one vector of columns. Only scaled operands have the last two. */
interface Line {
  readonly position: Value;
  readonly isInside: Value;
  readonly unscale: Value;
  readonly losses: Value;
}

/** One thread's results in one tile. */
class Results {
  readonly #builder: Builder;
  readonly #tiles: Tiles;
  readonly #batch: Value;
  readonly #isDoubtful: Variable;
  readonly #stores: (() => void)[] = [];

  constructor(tiles: Tiles, batch: Value) {
    this.#builder = batch.builder;
    this.#tiles = tiles;
    this.#batch = batch;
    this.#isDoubtful = this.#builder.variable(this.#builder.constant('bool', 0));
  }

  get pending(): number {
    return this.#stores.length * this.#tiles.lanes;
  }

  row(position: Value): Line {
    return this.#line(0, position, this.#tiles.counts.m.sub(1));
  }

  column(position: Value): Line {
    return this.#line(1, position, this.#tiles.counts.n.sub(this.#tiles.lanes));
  }

  compute(sums: Sums, row: Line, column: Line, isInside: Value = row.isInside.and(column.isInside)): void {
    const { epilogue, lanes, scaling } = this.#tiles;
    const point = [this.#batch, row.position, column.position];
    const product = scaling ? this.#unscale(sums, row, column, scaling.magnitudePerLoss, isInside) : sums.sum;
    const result = resultAt(epilogue, point, lanes, product);
    this.#stores.push(() => this.#builder.branch(isInside, () => storeAt(epilogue.output, point, result)));
  }

  store(): void {
    for (const store of this.#stores.splice(0)) store();
  }

  /** Asks for the fallback, unless every result is known to keep the error bound. */
  report(): void {
    const [builder, { scaling }] = [this.#builder, this.#tiles];
    if (scaling) builder.branch(this.#isDoubtful, () => builder.store(scaling.flag, 0, builder.constant('i32', 1)));
  }

  /** Lines outside compute a neighbour's epilogue and drop it, which leaves only the store to a branch. */
  #line(operand: number, wanted: Value, last: Value): Line {
    const { scaling, lanes } = this.#tiles;
    const position = wanted.min(last);
    const point = [this.#batch, last.like(0), last.like(0)].with(1 + operand, position);
    const tables = scaling?.tables[operand];
    const [unscale, losses] = tables ? [tables.unscales, tables.losses].map((site) => loadAt(site, point, lanes)) : [];
    return { position, isInside: wanted.le(last), unscale, losses };
  }

  #unscale({ sum, magnitude }: Sums, row: Line, column: Line, magnitudePerLoss: Value, isInside: Value): Value {
    const unscale = row.unscale.mul(column.unscale);
    // A convolution's bound goes by the largest sum in the image and channel, so a neighbour's will do.
    const bound = this.#tiles.window ? lanesOf(magnitude).reduce((most, lane) => most.max(lane)) : magnitude;
    const margin = row.losses.add(column.losses).fma(magnitudePerLoss.neg(), bound);
    // A line of zeros has an inverse scale of zero: its outputs are exact whatever the other line lost.
    // A sum that is not finite turns the margin into NaN.
    const isSure = sum.fma(0, margin).mul(unscale).ge(0);
    this.#isDoubtful.set(this.#isDoubtful.or(isInside.and(isSure.not().anyLane())));
    return sum.mul(unscale);
  }
}

/** The first row and column that a thread holds, given its warp's and its position in that warp. */
function firstOf(top: Value, left: Value, lane: Value): Value[] {
  return [top.add(lane.div(4)), left.add(lane.rem(4).mul(2))];
}

/** The point is the warp's first. */
export function storeFragments(tiles: Tiles, accumulator: Accumulator, [batch, top, left]: Point, lane: Value): void {
  const results = new Results(tiles, batch);
  const [firstRow, firstColumn] = firstOf(top, left, lane);
  const rows = range(accumulator.rows).map((row) => results.row(firstRow.add(8 * row)));
  for (let at = 0; at < accumulator.columns; at += tiles.lanes) {
    const column = results.column(firstColumn.add(8 * (at >> 1) + (at % 2)));
    for (const [down, row] of rows.entries()) results.compute(accumulator.sumsAt(down, at, tiles.lanes), row, column);
    if (results.pending >= BATCH.fromFragments) results.store();
  }
  results.store();
  results.report();
}

/** One workgroup's tile in shared memory. */
export class StagedTile {
  readonly #tiles: Tiles;
  readonly #rows: number;
  readonly #pitch: number;
  readonly #sums: Memory;
  readonly #magnitudes: Memory | undefined;

  static bytes(rows: number, columns: number, isScaled: boolean): number {
    return rows * (columns + ROW_PADDING) * (isScaled ? 5 : 4);
  }

  constructor(builder: Builder, tiles: Tiles, rows: number) {
    this.#tiles = tiles;
    this.#rows = rows;
    this.#pitch = tiles.columns + ROW_PADDING;
    this.#sums = builder.shared('f32', rows * this.#pitch);
    this.#magnitudes = tiles.scaling && builder.shared('u8', rows * this.#pitch);
  }

  /** `top` and `left` are where the warp's fragments lie in the tile. */
  fill(accumulator: Accumulator, top: Value, left: Value, lane: Value): void {
    const { builder } = lane;
    const [row, column] = firstOf(top, left, lane);
    const first = row.mul(this.#pitch).add(column);
    for (let at = 0; at < accumulator.columns; at += 2) {
      for (const down of range(accumulator.rows)) {
        const { sum, magnitude } = accumulator.sumsAt(down, at, 2);
        const place = { offset: 8 * down * this.#pitch + 4 * at };
        builder.store(this.#sums, first, sum, place);
        if (this.#magnitudes)
          builder.store(this.#magnitudes, first, magnitude.bitcast().shiftRightUnsigned(MAGNITUDE_SHIFT), place);
      }
    }
  }

  /**
   * Brings what the epilogue reads at every point, such as a residual, into cache. One warpgroup has too few loads in
   * flight to hide the latency of memory. It is called as `drain` is, a tile earlier.
   */
  prefetch([batch, top, left]: Point, id: Value, threads: number): void {
    const { builder } = id;
    const { columns, epilogue, counts } = this.#tiles;
    for (const [position, term] of epilogue.terms.entries()) {
      const { site } = epilogue.leaves[position];
      if (term.kind !== 'load' || !site?.memory || !term.strides[1] || !term.strides[2]) continue;
      const spacing = CACHE_LINE_BYTES / BYTES[term.dtype];
      // One more than would fit, since rows need not start on a line.
      const perRow = ceilDivide(columns, spacing) + 1;
      const { memory } = site;
      builder.loop(id, this.#rows * perRow, threads, (line) => {
        const row = top.add(line.div(perRow)).min(counts.m.sub(1));
        const column = left
          .add(
            line
              .rem(perRow)
              .mul(spacing)
              .min(columns - 1),
          )
          .min(counts.n.sub(1));
        builder.prefetch(memory, indexAt(site, [batch, row, column]));
      });
    }
  }

  /** Run by `threads` threads, of which this is number `id`. The point is the tile's first. */
  drain([batch, top, left]: Point, id: Value, threads: number): void {
    const { builder } = id;
    const { columns, lanes, epilogue, counts } = this.#tiles;
    const across = alignmentOf(threads, [columns / lanes]);
    const down = threads / across;
    const operations = epilogue.terms.reduce(
      (sum, term) => sum + (term.kind === 'apply' ? ELEMENTWISE[term.op].cost : 0),
      0,
    );
    const wanted = (operations > COSTLY_OPERATIONS ? BATCH.stagedCostly : BATCH.staged) / Math.max(lanes, 2);
    const unroll = Math.min(wanted, this.#rows / down);
    const results = new Results(this.#tiles, batch);
    builder.loop(id.rem(across).mul(lanes), counts.n.sub(left).min(columns), across * lanes, (x) => {
      const column = results.column(left.add(x));
      builder.loop(id.div(across), counts.m.sub(top).min(this.#rows), down * unroll, (y) => {
        for (const step of range(unroll)) {
          // Past the edge it stores the last row again, which needs no branch.
          const row = results.row(top.add(y).add(step * down));
          const index = row.position.sub(top).mul(this.#pitch).add(x);
          const sum = builder.load(this.#sums, index, { lanes });
          const magnitude = this.#magnitudes
            ? builder.load(this.#magnitudes, index, { lanes }).shiftLeft(MAGNITUDE_SHIFT).bitcast()
            : sum;
          results.compute({ sum, magnitude }, row, column, builder.constant('bool', 1));
        }
        results.store();
      });
    });
    results.report();
  }
}

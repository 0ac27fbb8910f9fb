/**
 * Products whose B fits the first-level cache. Nothing is packed and there is no scratch: tiles read the operands where
 * they lie and write outputs from registers. The last tile of a row steps back to end on the last column, so no access is
 * partial either.
 */
import { BYTES } from '../../../core/dtype.ts';
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, fixed, launchOf, layoutSpec, size, stride, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { coordinatesOf, lanesFor } from '../cursor.ts';
import { rowsAheadAt, rowsAheadFor, UNROLL } from './block.ts';
import { matrixFrom } from './copy.ts';
import { type EpilogueSpec, epilogueCost, epilogueSpec, Outlet } from './epilogue.ts';
import { multiplyTile, type Tile } from './microkernel.ts';
import {
  arithmeticOf,
  columnStride,
  matrixAt,
  type Operand,
  type OperandSpec,
  operandSpec,
  type Product,
} from './product.ts';
import { evenPart, forEachItem, type Items, MAX_TASK_CYCLES, shareItems, threadsFor } from './tasks.ts';
import { MAX_STRIDED_ROWS, multiplyCycles, stepCycles, type Tiling, tilesFor, tilingOf, widthOf } from './tiles.ts';

const TILE_CYCLES = 20;
/** Fewer sums than this would mostly wait for their own additions. */
const MIN_UNCHAINED_SUMS = 3;
/** Shorter rows lie close enough for the processor to prefetch them by itself. */
const MIN_PREFETCHED_DEPTH = 32;

interface SmallSpec {
  readonly items: Items;
  /** [...batch, blocks of rows] */
  readonly grid: readonly ValueSlot[];
  readonly blockRows: ValueSlot;
  readonly m: ValueSlot;
  readonly n: ValueSlot;
  readonly k: ValueSlot;
  readonly tiling: Tiling;
  readonly unroll: number;
  /** How many rows of the next strip of A each tile prefetches. */
  readonly rowsAhead: number;
  readonly a: OperandSpec;
  readonly b: OperandSpec;
  readonly epilogue: EpilogueSpec;
}

function smallProduct(builder: Builder, spec: Bound<SmallSpec>): void {
  const { tiling, m, n, k } = spec;
  const { lanes } = tiling;
  const [rowAxis, columnAxis] = [spec.grid.length - 1, spec.grid.length];
  const width = widthOf(tiling);
  const whole = n.sub(tiling.edgeVectors > 0 ? n.rem(width) : 0);
  forEachItem(builder, spec.items, builder.builtin('groupX'), (item) => {
    const place = coordinatesOf(builder, item, spec.grid);
    const batch = place.slice(0, rowAxis);
    const top = place[rowAxis].mul(spec.blockRows);
    const [a, b, outlet] = [matrixAt(spec.a, batch), matrixAt(spec.b, batch), Outlet.at(spec.epilogue, batch)];
    const multiply = (row: Value, rows: number, column: Value, vectors: number): void => {
      const unroll = rows === tiling.rows && vectors === tiling.vectors ? spec.unroll : 1;
      const rowsAhead = unroll > 1 ? rowsAheadAt(tiling, column, spec.rowsAhead) : [];
      const sums = multiplyTile({ rows, vectors, lanes }, matrixFrom(a, row), matrixFrom(b, 0, column), k, {
        unroll,
        rowsAhead,
        chains: rows * vectors < MIN_UNCHAINED_SUMS ? unroll : 1,
      });
      outlet.moved(rowAxis, row).moved(columnAxis, column).writeTile(rowAxis, sums);
    };
    const strip = (row: Value, rows: number): void => {
      builder.loop(0, whole, width, (column) => multiply(row, rows, column.min(n.sub(width)), tiling.vectors));
      if (tiling.edgeVectors > 0) multiply(row, rows, n.sub(tiling.edgeVectors * lanes), tiling.edgeVectors);
    };
    const bottom = top.add(spec.blockRows).min(m);
    builder.loop(top, bottom.sub(tiling.rows - 1), tiling.rows, (row) => strip(row, tiling.rows));
    if (tiling.edgeRows > 0) builder.branch(bottom.eq(m), () => strip(m.sub(tiling.edgeRows), tiling.edgeRows));
  });
}

/** The tiles that are no wider than the matrix. A strided B is read one element at a time. */
export function smallTiles({ dtype, m, n, b, output }: Product, target: CpuTarget): Tile[] {
  const arithmetic = arithmeticOf(dtype, target);
  const most = columnStride(b) === 1 ? Math.min(arithmetic.lanes, lanesFor(output.epilogue, target), n) : 1;
  const lanes = 2 ** Math.floor(Math.log2(most));
  const tiles = tilesFor(m, arithmetic, target).filter((tile, rank) => rank === 0 || tile.rows <= MAX_STRIDED_ROWS);
  return tiles.map(({ rows, vectors }) => ({ rows, vectors: Math.min(vectors, Math.floor(n / lanes)), lanes }));
}

/** Of one matrix of the batch. */
export function smallCycles({ dtype, m, n, k, output }: Product, tile: Tile, target: CpuTarget): number {
  const perTile = TILE_CYCLES + (tile.rows * tile.vectors * epilogueCost(output.epilogue)) / 2;
  const steps = k * stepCycles(tile, m, n, multiplyCycles(arithmeticOf(dtype, target), target));
  return steps + ceilDivide(m, tile.rows) * ceilDivide(n, widthOf(tile)) * perTile;
}

/** `specialised` makes the sizes constants of the kernel: a little faster, and compiled for this shape alone. */
export function smallLaunch(product: Product, tile: Tile, specialised: boolean, target: CpuTarget): Launch {
  const { dtype, batch, m, n, k } = product;
  const cycles = smallCycles(product, tile, target);
  const threads = threadsFor(sizeOf(batch) * cycles, target);
  const parts = Math.max(threads > 1 ? (4 * threads) / sizeOf(batch) : 1, cycles / MAX_TASK_CYCLES, 1);
  const blockRows = evenPart(m, m / parts + tile.rows - 1, tile.rows);
  const blocks = ceilDivide(m, blockRows);
  const { items, tasks } = shareItems(sizeOf(batch) * blocks, cycles / blocks, threads);
  const isCold =
    columnStride(product.a) === 1 &&
    k >= MIN_PREFETCHED_DEPTH &&
    sizeOf(batch) * m * k * BYTES[dtype] > target.cacheBytes[1] * threads;
  const extent = specialised ? fixed : size;
  const operand = (view: Operand): OperandSpec =>
    operandSpec(view, dtype, layoutSpec(view, specialised ? fixed : stride));
  const spec: SmallSpec = {
    items,
    grid: [...batch.map(size), blocks === 1 ? fixed(1) : size(blocks)],
    blockRows: extent(blockRows),
    m: extent(m),
    n: extent(n),
    k: extent(k),
    tiling: tilingOf(tile, m, n),
    unroll: specialised && k < 2 * UNROLL ? k : k < 2 * UNROLL ? 1 : UNROLL,
    rowsAhead: isCold ? rowsAheadFor(tile, n) : 0,
    a: operand(product.a),
    b: operand(product.b),
    epilogue: epilogueSpec(product.output, target),
  };
  return launchOf(smallProduct, spec, { name: 'small_product', dialect: target, groups: [tasks], threads });
}

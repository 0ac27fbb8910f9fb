/**
 * The f16 product on subgroup matrices. A workgroup walks the depth through tiles in shared memory, fetching the next
 * while it multiplies this one, and each subgroup keeps a block of fragments of the result.
 *
 * There is one tile of each operand. A second would save a barrier, but halves the workgroups that stay resident.
 *
 * No thread knows which elements of a fragment it holds, so results pass through shared memory to reach the epilogue.
 */
import type { Value } from '../../../ir/value.ts';
import type { Bound, ValueSlot } from '../../launch.ts';
import { type EpilogueSpec, storeResult } from '../epilogue.ts';
import { range, type Thread } from '../grid.ts';
import { unflatten } from '../site.ts';
import { type FragmentShape, Fragments } from './fragments.ts';
import { HalfTile, type HalfTileSpec } from './half-tile.ts';

/** Results that a thread reads back from shared memory at once. */
export const RESULT_LANES = 4;

export interface MatrixProductSpec {
  readonly a: HalfTileSpec;
  readonly b: HalfTileSpec;
  /** Over [batch], [rows] and [columns]. */
  readonly epilogue: EpilogueSpec;
  readonly outputLanes: number;
  readonly shape: FragmentShape;
  /** One subgroup's block of the result, in fragments. */
  readonly rows: number;
  readonly columns: number;
  readonly depth: ValueSlot;
  /** Whether the depth ends inside a tile. */
  readonly ragged: boolean;
  readonly tiles: readonly [down: ValueSlot, across: ValueSlot];
}

/** `corner` is [batch, row, column] of the subgroup's block. The epilogue is generated once, in a loop over fragments. */
function storeSums(
  thread: Thread,
  spec: Bound<MatrixProductSpec>,
  fragments: Fragments,
  sums: readonly number[],
  corner: readonly Value[],
): void {
  const { builder, id, workgroupSize } = thread;
  const { subgroupSize } = thread.target;
  const { shape, outputLanes } = spec;
  const elements = shape.m * shape.n;
  const memory = builder.shared('f32', (workgroupSize / subgroupSize) * elements);
  const place = { memory, index: id.div(subgroupSize).mul(elements), pitch: shape.n };
  builder.loop(0, sums.length, 1, (position) => {
    builder.barrier();
    for (const [at, sum] of sums.entries()) builder.branch(position.eq(at), () => fragments.store(sum, place));
    builder.barrier();
    const [down, across] = unflatten(position, [id.like(spec.columns)]);
    builder.loop(id.rem(subgroupSize).mul(RESULT_LANES), elements, subgroupSize * RESULT_LANES, (element) => {
      const results = builder.load(memory, place.index.add(element), { lanes: RESULT_LANES });
      const row = corner[1].add(down.mul(shape.m)).add(element.div(shape.n));
      for (let lane = 0; lane < RESULT_LANES; lane += outputLanes) {
        const column = corner[2].add(across.mul(shape.n)).add(element.rem(shape.n)).add(lane);
        const anchor = builder.pack(range(outputLanes).map((at) => results.lane(lane + at)));
        const inside = row.lt(spec.a.length).and(column.lt(spec.b.length));
        builder.branch(inside, () => storeResult(spec.epilogue, [corner[0], row, column], anchor));
      }
    });
  });
}

export function matrixProductKernel(thread: Thread, spec: Bound<MatrixProductSpec>): void {
  const { builder, id } = thread;
  const { a, b, shape, rows, columns } = spec;
  const [batch, tileRow, tileColumn] = unflatten(thread.group, spec.tiles);
  const [top, left] = [tileRow.mul(a.extent), tileColumn.mul(b.extent)];
  const [down, across] = unflatten(id.div(thread.target.subgroupSize), [id.like(b.extent / (columns * shape.n))]);
  const [firstRow, firstColumn] = [down.mul(rows * shape.m), across.mul(columns * shape.n)];
  const tiles = [new HalfTile(thread, a, batch, top), new HalfTile(thread, b, batch, left)];
  const fragments = new Fragments(builder, shape);
  const sums = range(rows * columns).map(() => fragments.zero());

  const fetch = (first: Value): void => {
    for (const tile of tiles) tile.fetch(first, spec.ragged ? spec.depth : undefined);
  };
  const accumulate = (depth: number): void => {
    const [aTile, bTile] = tiles;
    const rights = range(columns).map((j) =>
      fragments.load('right', bTile.placeOf(firstColumn.add(j * shape.n), depth), bTile.alongDepth ? 'col' : 'row'),
    );
    for (let i = 0; i < rows; i++) {
      const place = aTile.placeOf(firstRow.add(i * shape.m), depth);
      const row = fragments.load('left', place, aTile.alongDepth ? 'row' : 'col');
      for (const [j, right] of rights.entries()) fragments.accumulate(sums[i * columns + j], row, right);
    }
  };

  fetch(builder.index(0));
  builder.loop(0, spec.depth, a.depth, (first) => {
    builder.barrier();
    for (const tile of tiles) tile.commit();
    builder.barrier();
    const next = first.add(a.depth);
    builder.branch(next.lt(spec.depth), () => fetch(next));
    for (let depth = 0; depth < a.depth; depth += shape.k) accumulate(depth);
  });
  storeSums(thread, spec, fragments, sums, [batch, top.add(firstRow), left.add(firstColumn)]);
}

/**
 * A floor is a key that at least k elements reach, so that nothing below it need enter a heap. Cut the elements into a
 * few times k groups: the k-th best of the groups' best keys is a floor, and on typical data few others reach it.
 * Groups take turns along the row, so that each has its share of a run of good elements.
 */
import type { DType } from '../../../core/dtype.ts';
import type { Value } from '../../../ir/value.ts';
import { decode } from '../../../ops/storage.ts';
import type { Bound, BufferSlot, ValueSlot } from '../../launch.ts';
import { mergeLanes } from '../reduce/fold.ts';
import { range } from '../shuffles.ts';
import type { Interval } from '../tasks.ts';
import { entryOf } from './entries.ts';

/** Found by earlier launches: for each row, the best values of its groups, and the positions of the best k of those. */
export interface RowFloorSpec {
  readonly values: BufferSlot;
  readonly best: BufferSlot;
  readonly groups: ValueSlot;
  readonly k: ValueSlot;
}

export function floorOfRow(
  { values, best, groups, k }: Bound<RowFloorSpec>,
  row: Value,
  dtype: DType,
  largest: boolean,
): Value {
  const { builder } = row;
  const group = builder.load(best, row.add(1).mul(k).sub(1)).convert('index');
  return entryOf(decode(builder.load(values, row.mul(groups).add(group)), dtype), group, largest).key;
}

/** Vectors of groups that are handled together. */
export const GROUP_VECTORS = 4;
/** Reading this many elements costs about as much as one more entering the heap. */
export const SAMPLE_PER_WINNER = 1024;

/** Found by the task itself, in a row of scratch per thread. `groups` is a multiple of `GROUP_VECTORS` vectors. */
export interface ChunkFloorSpec {
  readonly keys: BufferSlot;
  readonly groups: ValueSlot;
  readonly pitch: ValueSlot;
}

/**
 * Ranks the groups by comparing all pairs, which has no branch to mispredict. A group that ends as NaN counts for
 * nothing.
 */
export function floorOfChunk(
  { keys, groups, pitch }: Bound<ChunkFloorSpec>,
  { start, end }: Interval,
  k: Value,
  lowest: Value,
  keysAt: (at: Value) => Value,
): Value {
  const { builder, lanes } = lowest;
  const base = builder.builtin('thread').mul(pitch);
  const offsets = range(GROUP_VECTORS).map((vector) => vector * lanes);
  const block = GROUP_VECTORS * lanes;
  // Any sample gives a floor. The end of the chunk is where rising data, which is the worst for a heap, has its best.
  const sampled = start.max(end.sub(k.mul(SAMPLE_PER_WINNER)));
  builder.loop(0, groups, block, (group) => {
    const bests = offsets.map(() => builder.variable(lowest));
    builder.loop(sampled.add(group), end.sub(block - 1), groups, (at) => {
      for (const [vector, best] of bests.entries()) best.set(best.max(keysAt(at.add(offsets[vector]))));
    });
    for (const [vector, best] of bests.entries())
      builder.store(keys, base.add(group), best, { offset: offsets[vector] });
  });
  const floor = builder.variable(lowest);
  const needed = k.convert('i32');
  builder.loop(base, base.add(groups), block, (at) => {
    const candidates = offsets.map((offset) => builder.load(keys, at, { lanes, offset }));
    const counts = offsets.map(() => builder.variable(builder.constant('i32', 0, lanes)));
    builder.loop(base, base.add(groups), 1, (other) => {
      const rival = builder.load(keys, other, { lanes, splat: true });
      for (const [vector, count] of counts.entries())
        count.set(count.add(rival.ge(candidates[vector]).select(count.like(1), 0)));
    });
    for (const [vector, count] of counts.entries())
      floor.set(floor.max(count.ge(needed).select(candidates[vector], lowest)));
  });
  return mergeLanes('max', [floor])[0].lane(0);
}

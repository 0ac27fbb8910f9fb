/**
 * The kernels that select a row's best elements. Each turns lists of positions into fewer or shorter ones, best first.
 *
 * An entry is a pair (key, tie) whose ascending order is the wanted one, with no NaN and no two entries equal. The tie
 * is the position, with its sign bit set to put it before others of the same key: that separates NaN from infinity.
 */
import type { DType } from '../../core/dtype.ts';
import type { ElementType } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { decode } from '../../ops/storage.ts';
import type { Bound, BufferSlot, ValueSlot } from '../launch.ts';
import type { Partial } from '../reducer.ts';
import { itemsOf, range, type Thread } from './grid.ts';
import { unflatten } from './site.ts';
import { Team } from './team.ts';

/** Fills a list that has too few elements, and follows every real entry. It also masks a tie's position. */
const NO_POSITION = 2 ** 31 - 1;
const FIRST = -(2 ** 31);

export interface SelectionSpec {
  readonly dtype: DType;
  readonly largest: boolean;
  readonly values: BufferSlot;
  readonly length: ValueSlot;
  /** `count` positions for each row. Absent at first, when every position is in the running. */
  readonly from: BufferSlot | undefined;
  readonly count: ValueSlot;
  /** `lists` lists of `kept` positions for each row, `total` lists in all. */
  readonly to: BufferSlot;
  readonly lists: ValueSlot;
  readonly kept: ValueSlot;
  readonly total: ValueSlot;
}

type Selection = Bound<SelectionSpec>;

/** The entry at place `at` of a row's positions, or a filler past their end. */
function entryAt({ dtype, largest, values, length, from, count }: Selection, row: Value, at: Value): Partial {
  const { builder } = row;
  const inRange = at.min(count.sub(1));
  const position = from ? builder.load(from, row.mul(count).add(inRange)) : inRange.convert('i32');
  const real = from ? at.lt(count).and(position.ne(NO_POSITION)) : at.lt(count);
  const column = from ? position.convert('index').min(length.sub(1)) : inRange;
  const value = decode(builder.load(values, row.mul(length).add(column)), dtype);
  if (value.type === 'i32')
    return [real.select(largest ? value.xor(-1) : value, NO_POSITION), real.select(position, NO_POSITION)];
  const nan = value.isNaN();
  const key = largest ? nan.select(-Infinity, value.neg()) : nan.select(Infinity, value);
  const tie = (largest ? nan : nan.not()).select(position.or(FIRST), position);
  return [real.select(key, Infinity), real.select(tie, NO_POSITION)];
}

function precedes([key, tie]: Partial, [otherKey, otherTie]: Partial): Value {
  return key.lt(otherKey).or(key.eq(otherKey).and(tie.lt(otherTie)));
}

function pick(mask: Value, a: Partial, b: Partial): Partial {
  return a.map((part, at) => mask.select(part, b[at]));
}

/** Orders a power of two of entries by Batcher's odd-even merges. */
function sortEntries(entries: Partial[]): void {
  for (let run = 1; run < entries.length; run *= 2) {
    for (let gap = run; gap >= 1; gap /= 2) {
      for (let low = 0; low + gap < entries.length; low++) {
        const inPhase = low >= gap % run && Math.floor((low - (gap % run)) / gap) % 2 === 0;
        if (!inPhase || Math.floor(low / (2 * run)) !== Math.floor((low + gap) / (2 * run))) continue;
        const [a, b] = [entries[low], entries[low + gap]];
        const swaps = precedes(b, a);
        [entries[low], entries[low + gap]] = [pick(swaps, b, a), pick(swaps, a, b)];
      }
    }
  }
}

/**
 * For a small k. Each thread of a team orders `held` entries in its registers, of which only the first `depth` can
 * matter. Then, k times, the team finds the best of its members' first entries, and that member drops it.
 */
export function tournamentKernel(
  thread: Thread,
  spec: Bound<SelectionSpec & { team: number; held: number; depth: number }>,
): void {
  const { builder, id, group, workgroupSize } = thread;
  const team = new Team(thread, { size: spec.team, spacing: 1 });
  const list = group.mul(workgroupSize / team.size).add(id.div(team.size));
  const [row, chunk] = unflatten(list.min(spec.total.sub(1)), [spec.lists]);
  const first = chunk.mul(team.size * spec.held).add(team.member);
  const entries = range(spec.held).map((turn) => entryAt(spec, row, first.add(turn * team.size)));
  sortEntries(entries);
  const queue = entries.slice(0, spec.depth).map((entry) => entry.map((part) => builder.variable(part)));
  const filler = [queue[0][0].like(queue[0][0].type === 'i32' ? NO_POSITION : Infinity), queue[0][1].like(NO_POSITION)];
  const stores = list.lt(spec.total).and(team.member.eq(0));
  builder.loop(0, spec.kept, 1, (rank) => {
    const [[, tie]] = team.combine('argmin', [queue[0]]);
    builder.branch(stores, () => builder.store(spec.to, list.mul(spec.kept).add(rank), tie.and(NO_POSITION)));
    const won = tie.eq(queue[0][1]);
    queue.forEach((entry, at) => {
      for (const [part, next] of pick(won, queue[at + 1] ?? filler, entry).entries()) entry[part].set(next);
    });
  });
}

/** For a large k. A workgroup holds `held` entries in shared memory, and sorts each run of `chunk` by a bitonic network. */
export function sortKernel(thread: Thread, spec: Bound<SelectionSpec & { chunk: number; held: number }>): void {
  const { builder, id, group, workgroupSize } = thread;
  const { chunk, held } = spec;
  const places = range(held / workgroupSize).map((turn) => {
    const place = id.add(turn * workgroupSize);
    return { place, list: group.mul(held / chunk).add(place.div(chunk)), rank: place.rem(chunk) };
  });
  const entries = places.map(({ list, rank }) => {
    const [row, part] = unflatten(list.min(spec.total.sub(1)), [spec.lists]);
    return entryAt(spec, row, part.mul(chunk).add(rank));
  });
  const memories = entries[0].map(({ type }) => builder.shared(type as ElementType, held));
  const read = (place: Value): Partial => memories.map((memory) => builder.load(memory, place));
  const write = (place: Value, entry: Partial): void => {
    for (const [part, memory] of memories.entries()) builder.store(memory, place, entry[part]);
  };
  for (const [turn, { place }] of places.entries()) write(place, entries[turn]);
  builder.barrier();

  const [run, gap] = range(2).map(() => builder.variable(builder.constant('i32', 1)));
  const levels = Math.log2(chunk);
  builder.loop(0, (levels * (levels + 1)) / 2, 1, () => {
    // The first pass over two runs compares mirror images, so every run is sorted in the same direction.
    const partner = gap.eq(run).select(gap.add(gap).sub(1), gap);
    for (const turn of range(held / workgroupSize / 2)) {
      const pair = id.add(turn * workgroupSize).convert('i32');
      const lower = pair.add(pair).sub(pair.and(gap.sub(1)));
      const [low, high] = [lower.convert('index'), lower.xor(partner).convert('index')];
      const [a, b] = [read(low), read(high)];
      builder.branch(precedes(b, a), () => {
        write(low, b);
        write(high, a);
      });
    }
    builder.barrier();
    const merged = gap.eq(1);
    run.set(merged.select(run.add(run), run));
    gap.set(merged.select(run, gap.shiftRight(1)));
  });

  for (const { place, list, rank } of places) {
    builder.branch(list.lt(spec.total).and(rank.lt(spec.kept)), () => {
      builder.store(spec.to, list.mul(spec.kept).add(rank), read(place)[1].and(NO_POSITION));
    });
  }
}

/** Merges sorted lists of `run` in pairs. A thread finds its entry's rank by a binary search of the other list. */
export function mergeKernel(thread: Thread, spec: Bound<SelectionSpec & { run: ValueSlot; probes: ValueSlot }>): void {
  const { builder } = thread;
  const { run } = spec;
  const [{ item, live }] = itemsOf(thread, 1, spec.total.mul(run).mul(2));
  const [list, side, place] = unflatten(item, [builder.index(2), run]);
  const [row, pair] = unflatten(list, [spec.lists]);
  const own = entryAt(spec, row, pair.mul(2).add(side).mul(run).add(place));
  const others = pair.mul(2).add(1).sub(side).mul(run);
  const [low, high] = [builder.variable(builder.index(0)), builder.variable(run)];
  builder.loop(0, spec.probes, 1, () => {
    const middle = low.add(high.sub(low).div(2));
    const other = entryAt(spec, row, others.add(middle));
    // Fillers are all equal: the first list's go first, so that no two share a rank.
    const earlier = precedes(other, own).or(side.eq(1).and(other[1].eq(own[1])));
    const rises = earlier.and(low.lt(high));
    low.set(rises.select(middle.add(1), low));
    high.set(rises.select(high, middle));
  });
  const rank = place.add(low);
  builder.branch(live.and(rank.lt(spec.kept)), () => {
    builder.store(spec.to, list.mul(spec.kept).add(rank), own[1].and(NO_POSITION));
  });
}

/** Selecting the best entries of each chunk of a row, and merging the sorted lists that result. */
import type { DType } from '../../../core/dtype.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { decode, REGISTER_TYPE } from '../../../ops/storage.ts';
import type { Bound, BufferSlot, ValueSlot } from '../../launch.ts';
import { range } from '../shuffles.ts';
import { type AxisSpec, boxOfTask, forEachIn, type Interval } from '../tasks.ts';
import {
  beats,
  type EntriesSpec,
  type Entry,
  entryOf,
  Heap,
  loadEntry,
  MAX_HALVINGS,
  oriented,
  pick,
  positionOf,
  storeEntry,
} from './entries.ts';
import { type ChunkFloorSpec, floorOfChunk, floorOfRow, type RowFloorSpec } from './floors.ts';
import { listCandidates, rankCandidates, type ShortlistSpec } from './shortlist.ts';

/** Vectors that share one test against the threshold. */
const SCAN_UNROLL = 4;

/** Sorted lists, `perRow` for each row. The last one of a row is the output, which holds positions alone. */
export interface ListsSpec {
  readonly perRow: ValueSlot;
  readonly capacity: ValueSlot;
  readonly positions?: BufferSlot;
  readonly stored?: EntriesSpec & { readonly counts: BufferSlot };
}

function emit({ capacity, positions, stored }: Bound<ListsSpec>, list: Value, place: Value, entry: Entry): void {
  const at = list.mul(capacity).add(place);
  if (stored) storeEntry(stored, at, entry);
  if (positions) at.builder.store(positions, at, positionOf(entry));
}

export interface SelectSpec {
  readonly source: BufferSlot;
  readonly dtype: DType;
  readonly largest: boolean;
  /** [rows, length] */
  readonly axes: readonly AxisSpec[];
  readonly lanes: number;
  /** A heap per thread, `pitch` entries apart. */
  readonly heaps: EntriesSpec & { readonly pitch: ValueSlot };
  readonly lists: ListsSpec;
  readonly rowFloor?: RowFloorSpec;
  readonly chunkFloor?: ChunkFloorSpec;
  /** For rows of one chunk. The heap then takes only those where ties let too many past the floor. */
  readonly shortlist?: ShortlistSpec;
}

type Load = (at: Value, lanes: number, offset?: number) => Value;

/**
 * Leaves the best of a chunk in the heap, and returns how many that is. Nearly every element is under the floor `least`
 * or loses to the worst entry of the heap, and vectors find that out several at a time.
 */
function fillHeap(spec: Bound<SelectSpec>, heap: Heap, chunk: Interval, least: Value, load: Load): Value {
  const { builder } = least;
  const { largest, lanes, lists, rowFloor, chunkFloor } = spec;
  const isInteger = least.type === 'i32';
  const count = builder.variable(builder.index(0));
  const next = builder.variable(chunk.start);

  /** Offers the elements from `next` on whose keys `fails` lets through, until `offer` breaks. NaN never fails. */
  const scan = (
    fails: (keys: Value) => Value,
    offer: (entry: Entry, at: Value) => void,
    isOver?: () => Value,
  ): void => {
    const passes = (at: Value, width: number, vectors: number): Value =>
      range(vectors)
        .map((vector) => fails(oriented(load(at, width, vector * width), largest)))
        .reduce((all, mask) => all.and(mask))
        .not()
        .anyLane();
    const offerEach = (from: Value, to: Value): void =>
      builder.loop(from, to, 1, (at) =>
        builder.branch(passes(at, 1, 1), () => offer(entryOf(load(at, 1), at, largest), at)),
      );
    const block = lanes * SCAN_UNROLL;
    const start = next.add(0);
    const rest = chunk.end.sub(chunk.end.sub(start).rem(block));
    builder.loop(start, rest, block, (first) =>
      builder.branch(passes(first, lanes, SCAN_UNROLL), () => {
        builder.loop(first, first.add(block), lanes, (at) =>
          builder.branch(passes(at, lanes, 1), () => offerEach(at, at.add(lanes))),
        );
        if (isOver) builder.branch(isOver(), () => builder.break());
      }),
    );
    offerEach(rest, chunk.end);
  };

  const append = (entry: Entry, at: Value): void =>
    builder.branch(count.lt(lists.capacity).and(entry.key.ge(least)), () => {
      heap.push(count, entry);
      count.set(count.add(1));
      next.set(at.add(1));
    });
  if (rowFloor || chunkFloor)
    scan(
      (keys) => keys.lt(least),
      append,
      () => count.eq(lists.capacity),
    );
  else
    builder.loop(chunk.start, chunk.start.add(lists.capacity).min(chunk.end), 1, (at) =>
      append(entryOf(load(at, 1), at, largest), at),
    );

  builder.branch(count.eq(lists.capacity), () => {
    // A NaN at the root loses even to an equal key, when the smallest are wanted: then nothing may fail.
    const thresholdOf = ({ key, rank }: Entry): Value =>
      isInteger || largest ? key : rank.lt(0).select(key, Number.NaN);
    const threshold = builder.variable(thresholdOf(heap.at(0)));
    const thresholds = builder.variable(threshold.splat(lanes));
    const replace = (entry: Entry): void =>
      builder.branch(beats(entry, heap.at(0)), () => {
        heap.replaceRoot(count, entry);
        threshold.set(thresholdOf(heap.at(0)));
        thresholds.set(threshold);
      });
    scan((keys) => keys.le(keys.lanes === 1 ? threshold : thresholds), replace);
  });

  return count;
}

export function selectBest(builder: Builder, spec: Bound<SelectSpec>): void {
  const { source, dtype, largest, lanes, lists, rowFloor, chunkFloor, shortlist } = spec;
  const [rows, chunk] = boxOfTask(builder, spec.axes);
  const heap = new Heap(spec.heaps, builder.builtin('thread').mul(spec.heaps.pitch));
  const lowest = builder.constant(REGISTER_TYPE[dtype], REGISTER_TYPE[dtype] === 'i32' ? -(2 ** 31) : -Infinity);
  forEachIn(rows, (row) => {
    const base = row.mul(spec.axes[1].extent);
    const load: Load = (at, width, offset) =>
      decode(builder.load(source, base.add(at), { lanes: width, offset }), dtype);
    const keysAt = (at: Value): Value => oriented(load(at, lanes), largest);
    let least = lowest;
    if (rowFloor) least = floorOfRow(rowFloor, row, dtype, largest);
    if (chunkFloor) least = floorOfChunk(chunkFloor, chunk, lists.capacity, lowest.splat(lanes), keysAt);

    const list = row.mul(lists.perRow).add(chunk.part);
    const place = (at: Value, entry: Entry): void => emit(lists, list, at, entry);
    const byHeap = (): void => {
      const count = fillHeap(spec, heap, chunk, least, load);
      if (lists.stored) builder.store(lists.stored.counts, list, count.convert('i32'));
      heap.drain(count, place);
    };
    if (!shortlist) return byHeap();
    const count = listCandidates(shortlist, chunk, least, load);
    builder.branch(count.lt(shortlist.most), () => rankCandidates(shortlist, count, lists.capacity, place), byHeap);
  });
}

interface MergeSpec {
  readonly from: ListsSpec;
  readonly to: ListsSpec;
  /** [rows, merged lists, places in a list] */
  readonly axes: readonly AxisSpec[];
}

/** Merges lists in pairs. A task finds by bisection how many entries of each come before its stretch of the result. */
export function mergeLists(builder: Builder, { from, to, axes }: Bound<MergeSpec>): void {
  const [rows, pairs, places] = boxOfTask(builder, axes);
  const stored = from.stored as NonNullable<typeof from.stored>;
  const mergePair = (row: Value, pair: Value): void => {
    const first = row.mul(from.perRow).add(pair.mul(2));
    const isPaired = pair.mul(2).add(1).lt(from.perRow);
    const second = isPaired.select(first.add(1), first);
    const countOf = (list: Value): Value => builder.load(stored.counts, list).convert('index');
    const [leftCount, rightCount] = [countOf(first), isPaired.select(countOf(second), 0)];
    const [left, right] = [first, second].map((list) => {
      const [base, last] = [list.mul(from.capacity), from.capacity.sub(1)];
      return (at: Value): Entry => loadEntry(stored, base.add(at.min(last)));
    });
    const list = row.mul(to.perRow).add(pair);
    const total = leftCount.add(rightCount).min(to.capacity);
    if (to.stored) builder.store(to.stored.counts, list, total.convert('i32'));

    const taken = builder.variable(places.start.sub(rightCount).max(0));
    const most = builder.variable(places.start.min(leftCount));
    builder.loop(0, MAX_HALVINGS, 1, () => {
      builder.branch(taken.ge(most), () => builder.break());
      const middle = taken.add(most.sub(taken).div(2));
      const comesBefore = beats(left(middle), right(places.start.sub(middle).sub(1)));
      taken.set(comesBefore.select(middle.add(1), taken));
      most.set(comesBefore.select(most, middle));
    });
    builder.loop(places.start, places.end.min(total), 1, (place) => {
      const other = place.sub(taken);
      const [a, b] = [left(taken), right(other)];
      const takesLeft = taken.lt(leftCount).and(other.ge(rightCount).or(beats(a, b)));
      emit(to, list, place, pick(takesLeft, a, b));
      taken.set(takesLeft.select(taken.add(1), taken));
    });
  };
  forEachIn(rows, (row) => forEachIn(pairs, (pair) => mergePair(row, pair)));
}

/**
 * Few elements of a short row reach its floor, and a heap would spend most of its time on mispredicted branches. So they
 * are listed with no branch, by always writing and only sometimes moving on, and are ranked by comparing all pairs.
 */
import type { Value } from '../../../ir/value.ts';
import type { Bound, BufferSlot, ValueSlot } from '../../launch.ts';
import { range } from '../shuffles.ts';
import type { Interval } from '../tasks.ts';
import { beats, type EntriesSpec, type Entry, entryOf, loadEntry, oriented, storeEntry } from './entries.ts';

/** Vectors that one round of the scan tests. */
const UNROLL = 4;

/** Scratch for each thread, `pitch` apart: room for a number per vector of the chunk, and for `most` and a vector. */
export interface ShortlistSpec extends EntriesSpec {
  readonly numbers: BufferSlot;
  readonly most: ValueSlot;
  readonly pitch: ValueSlot;
  readonly lanes: number;
  readonly largest: boolean;
}

/** Lists the elements that reach `floor`, and NaNs. Returns their count, or `most` if there may be more. */
export function listCandidates(
  spec: Bound<ShortlistSpec>,
  { start, end }: Interval,
  floor: Value,
  load: (at: Value, lanes: number) => Value,
): Value {
  const { builder } = floor;
  const { numbers, most, lanes, largest } = spec;
  const base = builder.builtin('thread').mul(spec.pitch);
  const past = (next: Value, values: Value): Value =>
    oriented(values, largest).lt(floor).not().anyLane().select(next.add(1), next);

  const hits = builder.variable(base);
  const note = (from: Value, to: Value, vectors: number): void =>
    builder.loop(from, to, vectors * lanes, (first) => {
      for (const at of range(vectors).map((vector) => first.add(vector * lanes))) {
        builder.store(numbers, hits, at.convert('i32'));
        hits.set(past(hits, load(at, lanes)));
      }
    });
  const [blocks, rest] = [UNROLL * lanes, lanes].map((run) => end.sub(end.sub(start).rem(run)));
  note(start, blocks, UNROLL);
  note(blocks, rest, 1);

  const [next, full] = [builder.variable(base), base.add(most)];
  // Positions go where the ranks will be.
  const offer = (at: Value): void => {
    builder.store(spec.ranks, next, at.convert('i32'));
    next.set(past(next, load(at, 1)));
  };
  builder.loop(rest, end, 1, offer);
  builder.loop(base, hits, 1, (hit) => {
    builder.branch(next.ge(full), () => builder.break());
    const first = builder.load(numbers, hit).convert('index');
    for (const lane of range(lanes)) offer(first.add(lane));
  });
  builder.loop(base, next, 1, (slot) => {
    const at = builder.load(spec.ranks, slot).convert('index');
    storeEntry(spec, slot, entryOf(load(at, 1), at, largest));
  });
  return next.sub(base).min(most);
}

/** Gives each of the best `k` of `count` listed entries its place. */
export function rankCandidates(
  spec: Bound<ShortlistSpec>,
  count: Value,
  k: Value,
  emit: (place: Value, entry: Entry) => void,
): void {
  const { builder } = count;
  const { numbers, lanes } = spec;
  const base = builder.builtin('thread').mul(spec.pitch);
  const end = base.add(count);
  builder.loop(base, end, lanes, (first) => {
    const entries = loadEntry(spec, first, { lanes });
    const places = builder.variable(builder.constant('i32', 0, lanes));
    builder.loop(base, end, 1, (rival) => {
      const isBeaten = beats(loadEntry(spec, rival, { lanes, splat: true }), entries);
      places.set(places.add(isBeaten.select(places.like(1), 0)));
    });
    builder.store(numbers, first, places);
  });
  builder.loop(base, end, 1, (slot) => {
    const place = builder.load(numbers, slot).convert('index');
    builder.branch(place.lt(k), () => emit(place, loadEntry(spec, slot)));
  });
}

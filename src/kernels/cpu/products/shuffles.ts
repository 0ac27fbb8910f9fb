/** Moves between lanes, in the patterns that processors do in one instruction. */
import type { Value } from '../../../ir/value.ts';
import { range } from '../access.ts';

/** Shuffles within 16 bytes are cheaper than those across. */
function lanesPerSegment({ type, lanes }: Value): number {
  return Math.min(lanes, type === 'f64' ? 2 : 4);
}

/**
 * Within each segment, interleaves runs of `run` lanes of the two vectors: first their low halves, then their high.
 */
function interleave(x: Value, y: Value, run: number, segment: number): Value[] {
  const { lanes } = x;
  const sourceOf = (lane: number, half: number): number => {
    const within = lane % segment;
    const turn = Math.floor(within / run);
    return (turn % 2) * lanes + (lane - within) + (half * segment) / 2 + (turn >> 1) * run + (within % run);
  };
  return [0, 1].map((half) =>
    x.shuffle(
      y,
      range(lanes).map((lane) => sourceOf(lane, half)),
    ),
  );
}

/** The even segments of x then y, and their odd segments. */
function deinterleave(x: Value, y: Value, segment: number): Value[] {
  return [0, 1].map((parity) =>
    x.shuffle(
      y,
      range(x.lanes).map((lane) => (2 * Math.floor(lane / segment) + parity) * segment + (lane % segment)),
    ),
  );
}

/** Transposes each square of `segment` lanes in `segment` vectors. */
function transposeSegments(rows: readonly Value[], segment: number): Value[] {
  if (segment === 1) return [...rows];
  const upper = interleave(rows[0], rows[1], 1, segment);
  if (segment === 2) return upper;
  const lower = interleave(rows[2], rows[3], 1, segment);
  return [0, 1].flatMap((half) => interleave(upper[half], lower[half], 2, segment));
}

/** Transposes a square: as many vectors as each has lanes. */
export function transpose(rows: readonly Value[]): Value[] {
  const segment = lanesPerSegment(rows[0]);
  const segments = rows.length / segment;
  const squares = range(segments).map((at) => transposeSegments(rows.slice(at * segment, (at + 1) * segment), segment));
  const columns: Value[] = [];
  for (const lane of range(segment)) {
    let vectors = squares.map((square) => square[lane]);
    for (let sorted = 1; sorted < segments; sorted *= 2) {
      const pairs = range(segments / 2).map((pair) => deinterleave(vectors[2 * pair], vectors[2 * pair + 1], segment));
      vectors = [0, 1].flatMap((parity) => pairs.map((pair) => pair[parity]));
    }
    for (const [at, vector] of vectors.entries()) columns[at * segment + lane] = vector;
  }
  return columns;
}

/** Sums the lanes of each vector. Lane i of the results, laid end to end, is the sum of vector i. */
export function sumLanes(vectors: readonly Value[]): Value[] {
  const segment = lanesPerSegment(vectors[0]);
  const { lanes } = vectors[0];
  const halve = (values: readonly Value[], parts: (x: Value, y: Value) => Value[]): Value[] =>
    range(Math.ceil(values.length / 2)).map((pair) => {
      const [first, second] = parts(values[2 * pair], values[2 * pair + 1] ?? values[2 * pair]);
      return first.add(second);
    });
  let sums = [...vectors];
  for (let run = 1; run < segment; run *= 2) sums = halve(sums, (x, y) => interleave(x, y, run, segment));
  for (let done = segment; done < lanes; done *= 2) sums = halve(sums, (x, y) => deinterleave(x, y, segment));
  return sums;
}

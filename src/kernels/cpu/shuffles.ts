/** Rearrangements of lanes among registers. */
import type { Value } from '../../ir/value.ts';

/** x86 shuffles are cheapest when they stay within 16-byte blocks, or move whole ones. */
export const BLOCK_BYTES = 16;
/** AVX2 cannot shuffle two registers freely, so lanes that do not collide are blended first and moved once. */
const BLENDING_LANES = 8;

export function range(length: number): number[] {
  return Array.from({ length }, (_, position) => position);
}

/**
 * Lane i of the result is lane `picks[i]` of `sources` laid end to end. Takes one shuffle per source after the first.
 */
export function permute(sources: readonly Value[], picks: readonly number[]): Value {
  const { lanes } = sources[0];
  const sourceOf = (pick: number): number => Math.floor(pick / lanes);
  const [first, ...others] = new Set(picks.map(sourceOf));
  const taken = new Map(picks.map((pick) => [pick % lanes, pick]));
  if (
    others.length > 1 &&
    lanes === BLENDING_LANES &&
    taken.size === lanes &&
    picks.some((pick, lane) => pick % lanes !== lane)
  ) {
    const blended = permute(
      sources,
      range(lanes).map((lane) => taken.get(lane) as number),
    );
    return blended.shuffle(
      blended,
      picks.map((pick) => pick % lanes),
    );
  }
  let result = sources[first];
  let held = picks.map((pick, lane) => (sourceOf(pick) === first ? pick % lanes : lane));
  for (const source of others) {
    const positions = picks.map((pick, lane) => (sourceOf(pick) === source ? lanes + (pick % lanes) : held[lane]));
    result = result.shuffle(sources[source], positions);
    held = range(lanes);
  }
  return held.every((from, lane) => from === lane) ? result : result.shuffle(result, held);
}

/** Within each run of `span` lanes, alternates pieces of `piece` lanes from the low (or high) halves of a and b. */
function zip(a: Value, b: Value, piece: number, span: number, half: number): Value {
  const positions = range(a.lanes).map((lane) => {
    const turn = Math.floor((lane % span) / piece);
    return (turn % 2) * a.lanes + lane - (lane % span) + (half * span) / 2 + (turn >> 1) * piece + (lane % piece);
  });
  return a.shuffle(b, positions);
}

/** Transposes a square by log₂ rounds of perfect shuffles. */
function transposeBy(rows: readonly Value[], zipped: (a: Value, b: Value, half: number) => Value): Value[] {
  const side = rows.length;
  let current = [...rows];
  for (let done = 1; done < side; done *= 2) {
    const from = current;
    current = range(side).map((row) => zipped(from[row >> 1], from[(row >> 1) + side / 2], row % 2));
  }
  return current;
}

function transposePieces(rows: readonly Value[], piece: number): Value[] {
  return transposeBy(rows, (a, b, half) => zip(a, b, piece, piece * rows.length, half));
}

/** Transposes one block of packed bytes or 16-bit words from each row. */
export function transposePacked(rows: readonly Value[]): Value[] {
  return transposeBy(rows, (a, b, half) => a.zipParts(b, BLOCK_BYTES / rows.length, half));
}

/** Transposes as many vectors as each has lanes: first within 16-byte blocks, then the blocks themselves. */
export function transpose(rows: readonly Value[]): Value[] {
  const { lanes, type } = rows[0];
  const side = Math.min(lanes, BLOCK_BYTES / (type === 'f64' ? 8 : 4));
  const blocks = range(lanes / side).map((block) => transposePieces(rows.slice(block * side, (block + 1) * side), 1));
  const across = (row: number): Value[] => blocks.map((block) => block[row]);
  const moved = range(side).map((row) => transposePieces(across(row), side));
  return range(lanes).map((row) => moved[row % side][Math.floor(row / side)]);
}

/** From one vector per column of a narrow matrix to the same elements in row-major order. */
export function interleaveColumns(columns: readonly Value[]): Value[] {
  const { lanes } = columns[0];
  const distinct = [...new Set(columns)];
  const pick = (flat: number): number =>
    distinct.indexOf(columns[flat % columns.length]) * lanes + Math.floor(flat / columns.length);
  const picks = (vector: number): number[] => range(lanes).map((lane) => pick(vector * lanes + lane));
  return columns.map((_, vector) => permute(distinct, picks(vector)));
}

/** Swaps each lane with the one whose number differs by xor with `distance`. */
export function exchange(value: Value, distance: number): Value {
  const partners = range(value.lanes).map((lane) => lane ^ distance);
  return value.shuffle(value, partners);
}

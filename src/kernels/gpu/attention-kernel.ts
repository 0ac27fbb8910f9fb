/**
 * Attention on ordinary multiply-adds. A workgroup keeps a tile of queries in shared memory, and walks the keys and
 * values through it. A team of threads shares some queries: each member scores its own keys against them, the weights
 * change hands in shared memory, and each member then sums its own columns of the values.
 *
 * The values are fetched while the scores are computed, and the next keys while the values are summed.
 */
import { ceilDivide, roundUp } from '../../core/shape.ts';
import { variesFrom } from '../../graph/step.ts';
import type { Memory } from '../../ir/kernel.ts';
import type { Value, Variable } from '../../ir/value.ts';
import type { Bound, ValueSlot } from '../launch.ts';
import { FIRST_PEAK, fadeOf, weightOf } from '../online-softmax.ts';
import { type EpilogueSpec, termAt } from './epilogue.ts';
import { alignmentOf, range, type Thread } from './grid.ts';
import { overAxes } from './rewrite.ts';
import { lanesOf, loadAt, type Site, type SiteSpec, storeAt, unflatten } from './site.ts';
import { combineAll, Team } from './team.ts';

/** Floats in the widest access. */
export const LANES = 4;
/** Neighbouring threads that take the same keys: shared memory serves such pairs in half the cycles. */
export const PAIR = 2;

export type AttentionTile = {
  /** The workgroup is `teams` teams of `members` threads. */
  readonly teams: number;
  readonly members: number;
  /** Queries of one team. */
  readonly rows: number;
  /** Keys of one thread in each turn: a multiple of `LANES`. */
  readonly columns: number;
};

export interface AttentionSpec {
  readonly tile: AttentionTile;
  /** Over [batch], [queries or keys] and [depth or width]. */
  readonly q: SiteSpec;
  readonly k: SiteSpec;
  readonly v: SiteSpec;
  readonly output: SiteSpec;
  /** Over [batch], [queries] and [keys]. */
  readonly scores: Omit<EpilogueSpec, 'output'>;
  readonly scoreLanes: number;
  readonly queries: ValueSlot;
  readonly keys: ValueSlot;
  readonly depth: number;
  readonly width: number;
  /** Whether the keys end inside a tile. */
  readonly ragged: boolean;
  readonly peakWeight: ValueSlot;
}

/** How a team shares the columns of the values: each member takes `vectors` vectors of `lanes`. */
export function shareOf(width: number, members: number): { lanes: number; vectors: number } {
  const lanes = alignmentOf(LANES, [ceilDivide(width, members)]);
  return { lanes, vectors: ceilDivide(width, members * lanes) };
}

/** An odd number of vectors, so that neighbouring lines start in different banks. */
export function pitchOf(length: number): number {
  return LANES * (ceilDivide(length, LANES) | 1);
}

/** Some lines of an operand in shared memory. What lies outside the operand is zeros. */
class Lines {
  readonly memory: Memory;
  readonly pitch: number;
  readonly #site: Site;
  readonly #batch: Value;
  readonly #length: number;
  readonly #shares: readonly { line: Value; start: Value; busy: Value; inside: Value; held: Variable }[];

  /** Lines of `length` elements are filled up to `padded`. */
  constructor(thread: Thread, site: Site, batch: Value, lines: number, length: number, padded: number) {
    const { builder, id, workgroupSize } = thread;
    const lanes = alignmentOf(LANES, [length, padded]);
    const perLine = padded / lanes;
    const always = builder.constant('bool', 1);
    this.pitch = pitchOf(padded);
    this.memory = builder.shared('f32', lines * this.pitch);
    [this.#site, this.#batch, this.#length] = [site, batch, length];
    const first = unflatten(id, [id.like(perLine)]);
    this.#shares = range(ceilDivide(lines * perLine, workgroupSize)).map((turn) => {
      const skipped = turn * workgroupSize;
      const [line, vector] =
        skipped % perLine === 0
          ? [first[0].add(skipped / perLine), first[1]]
          : unflatten(id.add(skipped), [id.like(perLine)]);
      const start = vector.mul(lanes);
      const busy = skipped + workgroupSize > lines * perLine ? line.lt(lines) : always;
      const inside = padded > length ? start.lt(length) : always;
      return { line, start, busy, inside, held: builder.variable(builder.constant('f32', 0, lanes)) };
    });
  }

  /** Starts loading the lines from `first`, and does not wait for them. */
  fetch(first: Value, end: Value): void {
    for (const { line, start, held } of this.#shares) {
      const column = start.min(this.#length - held.lanes);
      held.set(loadAt(this.#site, [this.#batch, first.add(line).min(end.sub(1)), column], held.lanes));
    }
  }

  /** Writes what was fetched. Lines from `live` on are zeros; without it, those past the end repeat the last. */
  commit(live?: Value, placeOf = (line: Value): Value => line): void {
    for (const { line, start, busy, inside, held } of this.#shares) {
      const { builder } = line;
      const value = inside.select(live ? line.lt(live).select(held, 0) : held, 0);
      builder.branch(busy, () => builder.store(this.memory, placeOf(line).mul(this.pitch).add(start), value));
    }
  }
}

function read(memory: Memory, index: Value, offset: number, lanes = LANES): Value[] {
  return lanesOf(index.builder.load(memory, index, { lanes, offset }));
}

/** One step of a product: `sums[i][j]` gains the dot product of `left(i)` with `right[j]`. */
function accumulate(sums: readonly Variable[][], left: (row: number) => Value[], right: readonly Value[][]): void {
  sums.forEach((row, i) => {
    for (const [step, factor] of left(i).entries()) {
      for (const [j, sum] of row.entries()) sum.set(factor.fma(right[j][step], sum));
    }
  });
}

/** The formula at each of a thread's products. `keyAt` gives the key of a column. */
function scoresOf(
  { scores, output, scoreLanes: lanes, keys, ragged }: Bound<AttentionSpec>,
  products: readonly Value[][],
  points: readonly Value[][],
  keyAt: (column: number) => Value,
): Value[][] {
  const { builder } = keys;
  const { terms } = scores;
  const anchor = terms.findIndex(({ kind }) => kind === 'anchor');
  const variesDown = variesFrom(overAxes(terms, [1]), 0);
  const result = products.map((): Value[] => []);
  for (let column = 0; column < products[0].length; column += lanes) {
    const key = keyAt(column);
    const inRange = ragged ? key.min(keys.sub(lanes)) : key;
    const known = new Map<number, Value>();
    products.forEach((row, i) => {
      for (const position of known.keys()) if (variesDown[position]) known.delete(position);
      known.set(anchor, builder.pack(row.slice(column, column + lanes)));
      const score = termAt({ ...scores, output }, terms.length - 1, [...points[i], inRange], lanes, known);
      result[i].push(...lanesOf(ragged ? key.lt(keys).select(score, -Infinity) : score));
    });
  }
  return result;
}

export function attentionKernel(thread: Thread, spec: Bound<AttentionSpec>): void {
  const { builder, id } = thread;
  const { queries, keys, depth, width } = spec;
  const { teams, members, rows, columns } = spec.tile;
  const [tileQueries, tileKeys] = [teams * rows, members * columns];
  const [batch, block] = unflatten(thread.group, [queries.add(tileQueries - 1).div(tileQueries)]);
  const top = block.mul(tileQueries);
  const team = new Team(thread, { size: members, spacing: PAIR });
  const { member } = team;
  const row = id
    .div(PAIR * members)
    .mul(PAIR)
    .add(id.rem(PAIR));
  const queryAt = (i: number): Value => top.add(row).add(i * teams);
  const points = range(rows).map((i) => [batch, queryAt(i).min(queries.sub(1))]);

  const share = shareOf(width, members);
  const paddedDepth = roundUp(depth, LANES);
  const q = new Lines(thread, spec.q, batch, tileQueries, depth, paddedDepth);
  const k = new Lines(thread, spec.k, batch, tileKeys, depth, paddedDepth);
  const v = new Lines(thread, spec.v, batch, tileKeys, width, members * share.lanes * share.vectors);
  const weightPitch = pitchOf(tileKeys);
  const weights = builder.shared('f32', tileQueries * weightPitch);
  const weightRow = row.mul(weightPitch);
  // A thread scores runs of four keys, yet neighbours should read neighbouring lines: so keys are dealt into four piles.
  const pile = tileKeys / LANES;
  const commitKeys = (): void => k.commit(undefined, (line) => line.rem(LANES).mul(pile).add(line.div(LANES)));
  const lineOfKey = (j: number): number => (j % LANES) * pile + Math.floor(j / LANES) * members;
  const keyOffset = (j: number): number => (j - (j % LANES)) * members + (j % LANES);

  const variables = (count: number, initial = 0): Variable[] =>
    range(count).map(() => builder.variable(builder.constant('f32', initial)));
  const sums = range(rows).map(() => variables(share.lanes * share.vectors));
  const [peaks, totals] = [variables(rows, FIRST_PEAK), variables(rows)];

  const multiplyKeys = (): Value[][] => {
    const products = range(rows).map(() => variables(columns));
    const [ownQuery, ownKey] = [row.mul(q.pitch), member.mul(k.pitch)];
    builder.loop(0, paddedDepth, LANES, (step) => {
      const [query, key] = [ownQuery.add(step), ownKey.add(step)];
      const held = range(columns).map((j) => read(k.memory, key, lineOfKey(j) * k.pitch));
      accumulate(products, (i) => read(q.memory, query, i * teams * q.pitch), held);
    });
    return products;
  };
  const weigh = (scores: readonly Value[][]): void => {
    const own = scores.map((list, i) => [list.reduce((a, b) => a.max(b), peaks[i])]);
    const place = weightRow.add(member.mul(LANES));
    team.combine('max', own).forEach(([peak], i) => {
      const fade = fadeOf(peaks[i], peak);
      const raised = scores[i].map((score) => weightOf(score, peak, spec.peakWeight));
      for (let j = 0; j < columns; j += LANES) {
        const offset = i * teams * weightPitch + keyOffset(j);
        builder.store(weights, place, builder.pack(raised.slice(j, j + LANES)), { offset });
      }
      const [added] = combineAll(
        'sum',
        raised.map((weight) => [weight]),
      );
      totals[i].set(totals[i].fma(fade, added));
      for (const sum of sums[i]) sum.set(sum.mul(fade));
      peaks[i].set(peak);
    });
  };
  const multiplyValues = (): void =>
    builder.loop(0, tileKeys, LANES, (key) => {
      const [weight, value] = [weightRow.add(key), key.mul(v.pitch).add(member.mul(share.lanes))];
      const lines = range(LANES).map((line) =>
        range(share.vectors).flatMap((at) =>
          read(v.memory, value, line * v.pitch + at * members * share.lanes, share.lanes),
        ),
      );
      const held = lines[0].map((_, j) => lines.map((line) => line[j]));
      accumulate(sums, (i) => read(weights, weight, i * teams * weightPitch), held);
    });

  q.fetch(top, queries);
  k.fetch(builder.index(0), keys);
  q.commit();
  builder.loop(0, keys, tileKeys, (first) => {
    commitKeys();
    v.fetch(first, keys);
    builder.barrier();
    const ownKey = first.add(member.mul(LANES));
    weigh(scoresOf(spec, multiplyKeys(), points, (j) => ownKey.add(keyOffset(j))));
    v.commit(spec.ragged ? keys.sub(first) : undefined);
    const next = first.add(tileKeys);
    builder.branch(next.lt(keys), () => k.fetch(next, keys));
    builder.barrier();
    multiplyValues();
  });

  const lanes = alignmentOf(share.lanes, [width]);
  team
    .combine(
      'sum',
      totals.map((total) => [total]),
    )
    .forEach(([total], i) => {
      const scale = total.like(1).div(total);
      for (let j = 0; j < sums[i].length; j += lanes) {
        const column = member.mul(share.lanes).add((j - (j % share.lanes)) * members + (j % share.lanes));
        const value = builder.pack(sums[i].slice(j, j + lanes)).mul(scale);
        builder.branch(queryAt(i).lt(queries).and(column.lt(width)), () =>
          storeAt(spec.output, [...points[i], column], value),
        );
      }
    });
}

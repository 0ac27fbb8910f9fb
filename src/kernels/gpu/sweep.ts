/** How a team of threads walks one row of a reduction: held in registers, or streamed in vectors. */
import type { ReduceOp } from '../../graph/step.ts';
import type { Value } from '../../ir/value.ts';
import type { Bound, ValueSlot } from '../launch.ts';
import { combine, type Partial } from '../reducer.ts';
import { range } from './grid.ts';
import type { Team } from './team.ts';

/** Terms that a float sum adds one after another before it starts afresh: its error grows with this. */
export const SUM_BLOCK = 32;

/** A resident row takes the fewest of these vectors per thread that hold it, so that nearby lengths share a kernel. */
export const RESIDENT_VECTORS = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32];

export interface SweepSpec {
  readonly length: ValueSlot;
  /** Positions of the row in one vector. */
  readonly lanes: number;
  /** Vectors that each member has in flight. */
  readonly unroll: number;
  /** Whether those are the whole row, so that what one pass computes is still there for the next. */
  readonly resident: boolean;
  /** Loops within loops, each with its own running result. */
  readonly levels: number;
  /** When several workgroups share a row, the vectors of each. */
  readonly chunk: ValueSlot | undefined;
}

export interface Slot {
  readonly position: Value;
  readonly lanes: number;
  /** False past the end of the row, where `position` is the last vector again. */
  readonly live: Value;
}

/** Adds some slots to the running results. */
type Absorb = (results: readonly Partial[], slots: readonly Slot[]) => Partial[];

export class Sweep {
  readonly #team: Team;
  readonly #spec: Bound<SweepSpec>;
  readonly #part: Value;
  readonly #head: Value | undefined;
  readonly #vectors: Value;
  readonly #resident: Slot[] | undefined;

  /** `head` is the positions before the first aligned one, for a row that is not all whole vectors. */
  constructor(team: Team, spec: Bound<SweepSpec>, part: Value, head: Value | undefined) {
    this.#team = team;
    this.#spec = spec;
    this.#part = part;
    this.#head = head;
    this.#vectors = spec.length.sub(head ?? 0).div(spec.lanes);
    this.#resident = spec.resident ? this.#slotsFrom(part.like(0)) : undefined;
  }

  visit(visit: (slots: readonly Slot[]) => void): void {
    this.fold('sum', [], (_, slots) => {
      visit(slots);
      return [];
    });
  }

  /** This member's results over its share of the row. */
  fold(op: ReduceOp, identities: readonly Partial[], absorb: Absorb): readonly Partial[] {
    if (this.#resident) return absorb(identities, this.#resident);
    const { builder } = this.#part;
    const { unroll, chunk, levels } = this.#spec;
    const running = (initial: readonly Partial[], from: Value, to: Value, by: number, next: Next): Partial[] => {
      const results = initial.map((partial) => partial.map((part) => builder.variable(part)));
      builder.loop(from, to, by, (counter) => {
        const updated = next(results, counter).flat();
        for (const [at, variable] of results.flat().entries()) variable.set(updated[at]);
      });
      return results;
    };
    const nest = (level: number, from: Value, to: Value): Partial[] => {
      const by = this.#team.size * (level === 0 ? unroll : SUM_BLOCK ** level);
      return running(identities, from, to, by, (results, first) => {
        if (level === 0) return absorb(results, this.#slotsFrom(first));
        return nest(level - 1, first, first.add(by).min(to)).map((block, at) => combine(op, results[at], block));
      });
    };
    const start = this.#part.mul(chunk ?? 0);
    const end = chunk ? start.add(chunk).min(this.#vectors) : this.#vectors;
    const body = nest(op === 'sum' && identities.length > 0 ? levels - 1 : 0, start, end);
    const head = this.#head;
    if (!head) return body;
    const covered = this.#vectors.mul(this.#spec.lanes);
    const edges = this.#part.eq(0).select(this.#spec.length.sub(covered), 0);
    return running(body, this.#team.member, edges, this.#team.size, (results, edge) => {
      const position = edge.lt(head).select(edge, edge.add(covered));
      return absorb(results, [{ position, lanes: 1, live: builder.constant('bool', 1) }]);
    });
  }

  #slotsFrom(first: Value): Slot[] {
    const { lanes, unroll, resident } = this.#spec;
    const alwaysLive = resident ? (RESIDENT_VECTORS.findLast((count) => count < unroll) ?? 0) : 0;
    const own = first.add(this.#team.member);
    return range(unroll).map((turn) => {
      const vector = own.add(turn * this.#team.size);
      if (turn < alwaysLive) return { position: vector.mul(lanes), lanes, live: first.builder.constant('bool', 1) };
      const position = vector.min(this.#vectors.sub(1)).mul(lanes);
      return { position: position.add(this.#head ?? 0), lanes, live: vector.lt(this.#vectors) };
    });
  }
}

type Next = (results: readonly Partial[], counter: Value) => Partial[];

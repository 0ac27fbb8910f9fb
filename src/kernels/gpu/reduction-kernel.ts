/**
 * The kernel behind reductions, row normalisations and matrix-vector products.
 *
 * Its dimensions are [outer], [block] and [inner]. A team of threads reduces over the inner one. When memory runs
 * `along` that, a team's members are neighbours and lanes are positions in a row. When it runs `across`, neighbours
 * and lanes are different rows. Each team serves a few positions of the block, which share the loads that they can.
 */
import { type ReduceOp, type Term, variesFrom } from '../../graph/step.ts';
import type { Value } from '../../ir/value.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import type { Bound, ValueSlot } from '../launch.ts';
import { combine, identityOf, type Partial } from '../reducer.ts';
import { type EpilogueSpec, positionsAt, resultFrom, termAt } from './epilogue.ts';
import { range, type Thread } from './grid.ts';
import { indexAt, lanesOf, loadAt, type Point, type SiteSpec, storeAt, unflatten } from './site.ts';
import { type Slot, Sweep, type SweepSpec } from './sweep.ts';
import { combineAll, scalarsOf, Team, type TeamShape } from './team.ts';

export const [OUTER, BLOCK, INNER] = [0, 1, 2];

export interface ReductionSpec {
  readonly epilogue: EpilogueSpec;
  readonly perElement: boolean;
  /** Whether the summed term is a product that may be fused with its addition. */
  readonly fused: boolean;
  readonly team: TeamShape;
  readonly sweep: SweepSpec;
  readonly outer: { readonly vectors: ValueSlot; readonly lanes: number };
  readonly block: { readonly length: ValueSlot; readonly count: number };
  /** Outer vectors times blocks. */
  readonly items: ValueSlot;
  /** The view whose alignment decides where a row's vectors start, when that can be anywhere. */
  readonly peeled: SiteSpec | undefined;
  /** For `argmax` and `argmin`: each element's position, as an index or in memory. */
  readonly positions: SiteSpec | undefined;
  /** Whether each thread meets its elements in the order of their positions. */
  readonly inOrder: boolean;
  /** When workgroups share rows: how many hold different rows, and where each part of a partial result goes. */
  readonly split: { readonly groups: ValueSlot; readonly partials: readonly SiteSpec[] } | undefined;
}

type ReduceTerm = Extract<Term, { kind: 'reduce' }>;
type Known = Map<number, Value>;

/** One position of the block: its place, and the terms that hold for the whole row. */
interface Row {
  readonly point: Point;
  readonly live: Value;
  readonly known: Known;
}

/** As `combine`, for an element that comes after the result's and so loses ties. It takes half the comparisons. */
function keepFirstBest(op: ReduceOp, result: Partial, element: Partial): Partial {
  const [x, y] = [result[0], element[0]];
  const better = op === 'argmax' ? y.gt(x) : y.lt(x);
  const wins = x.type === 'i32' ? better : better.or(y.isNaN()).and(x.isNaN().not());
  return element.map((part, at) => wins.select(part, result[at]));
}

/** When no element beat the identity they all equal it, and the first is the best. */
function answerOf({ op, dtype }: ReduceTerm, [value, position]: Partial): Value {
  return position ? position.eq(identityOf(op, dtype)[1]).select(0, position) : value;
}

class Reducer {
  readonly #spec: Bound<ReductionSpec>;
  readonly #team: Team;
  readonly #part: Value;
  readonly #rows: readonly Row[];
  readonly #sweep: Sweep;
  readonly #computed = new Map<Slot, Known[]>();

  constructor(thread: Thread, spec: Bound<ReductionSpec>) {
    const { outer, block, items, team, split, peeled, sweep } = spec;
    const zero = thread.builder.index(0);
    const [part, group] = split ? unflatten(thread.group, [split.groups]) : [zero, thread.group];
    const teams = thread.workgroupSize / team.size;
    const item = group.mul(teams).add(team.spacing === 1 ? thread.id.div(team.size) : thread.id.rem(teams));
    const inRange = item.min(items.sub(1));
    const [blockAt, vector] = block.length.constant === 1 ? [zero, inRange] : unflatten(inRange, [outer.vectors]);
    this.#rows = range(block.count).map((offset) => {
      const position = blockAt.mul(block.count).add(offset);
      const point = [vector.mul(outer.lanes), position.min(block.length.sub(1)), zero];
      return {
        point,
        live: offset === 0 ? item.lt(items) : item.lt(items).and(position.lt(block.length)),
        known: new Map(),
      };
    });
    const past = peeled && indexAt(peeled, this.#rows[0].point).rem(sweep.lanes);
    this.#spec = spec;
    this.#part = part;
    this.#team = new Team(thread, team);
    this.#sweep = new Sweep(this.#team, sweep, part, past?.like(sweep.lanes).sub(past).rem(sweep.lanes));
  }

  run(): void {
    const { epilogue, outer, split, perElement } = this.#spec;
    const varies = variesFrom(epilogue.terms, INNER);
    for (const [position, term] of epilogue.terms.entries()) {
      if (term.kind === 'reduce') {
        const results = this.#reduce(term);
        if (split) {
          this.#storePartials(split.partials, results);
          return;
        }
        for (const [at, { known }] of this.#rows.entries()) known.set(position, answerOf(term, results[at]));
      } else if (!varies[position]) {
        for (const { point, known } of this.#rows) termAt(epilogue, position, point, outer.lanes, known);
      }
    }
    if (perElement) {
      this.#sweep.visit((slots) => this.#storeElements(slots));
      return;
    }
    for (const row of this.#rows) {
      const value = resultFrom(epilogue, row.point, outer.lanes, row.known);
      this.#ifLeading(row, () => storeAt(epilogue.output, row.point, value));
    }
  }

  #reduce({ op, args: [reduced] }: ReduceTerm): Partial[] {
    const { epilogue, outer, fused, positions, inOrder } = this.#spec;
    const { builder } = this.#part;
    const term = epilogue.terms[reduced];
    const identity = identityOf(op, term.dtype).map((value, part) =>
      builder.constant(part === 0 ? REGISTER_TYPE[term.dtype] : 'i32', value, outer.lanes),
    );
    const add = (result: Partial, slot: Slot, row: number): Partial => {
      const { point, lanes, known } = this.#enter(slot, row);
      const compute = (position: number): Value => termAt(epilogue, position, point, lanes, known);
      if (fused && term.kind === 'apply') {
        const [a, b] = term.args.map(compute);
        if (slot.lanes === 1) return [a.fma(b, result[0])];
        const [x, y] = [lanesOf(a), lanesOf(b)];
        return [result[0].add(x.slice(1).reduce((sum, factor, at) => factor.fma(y[at + 1], sum), x[0].mul(y[0])))];
      }
      const element = [compute(reduced)];
      if (positions) element.push((positions.memory ? loadAt : positionsAt)(positions, point, lanes));
      if (inOrder) return keepFirstBest(op, result, element);
      return combine(op, result, slot.lanes === 1 ? element : combineAll(op, scalarsOf(element)));
    };
    const own = this.#sweep.fold(
      op,
      this.#rows.map(() => identity),
      (results, slots) =>
        slots.reduce(
          (before, slot) =>
            before.map((result, row) => add(result, slot, row).map((part, at) => slot.live.select(part, result[at]))),
          [...results],
        ),
    );
    return this.#team.combine(op, own);
  }

  /** A slot's point in one row, and every term already computed for it. */
  #enter(slot: Slot, row: number): { point: Point; lanes: number; known: Known } {
    const lanes = slot.lanes * this.#spec.outer.lanes;
    const byRow = this.#computed.get(slot) ?? this.#rows.map((): Known => new Map());
    this.#computed.set(slot, byRow);
    const known = byRow[row];
    for (const [position, value] of this.#rows[row].known)
      if (!known.has(position)) known.set(position, value.splat(lanes));
    for (const [position, value] of byRow[0]) {
      const term = this.#spec.epilogue.terms[position];
      if (term.kind === 'load' && term.strides[BLOCK] === 0) known.set(position, value);
    }
    return { point: this.#rows[row].point.with(INNER, slot.position), lanes, known };
  }

  #storeElements(slots: readonly Slot[]): void {
    const { epilogue } = this.#spec;
    const results = slots.flatMap((slot) =>
      this.#rows.map(({ live }, row) => {
        const { point, lanes, known } = this.#enter(slot, row);
        return {
          point,
          live: slot.live.constant ? live : live.and(slot.live),
          value: resultFrom(epilogue, point, lanes, known),
        };
      }),
    );
    for (const { point, live, value } of results)
      live.builder.branch(live, () => storeAt(epilogue.output, point, value));
  }

  #storePartials(sites: Bound<readonly SiteSpec[]>, results: readonly Partial[]): void {
    for (const [at, row] of this.#rows.entries()) {
      this.#ifLeading(row, () => {
        for (const [part, site] of sites.entries()) storeAt(site, row.point.with(INNER, this.#part), results[at][part]);
      });
    }
  }

  #ifLeading({ live }: Row, store: () => void): void {
    live.builder.branch(this.#team.size === 1 ? live : live.and(this.#team.member.eq(0)), store);
  }
}

export function reductionKernel(thread: Thread, spec: Bound<ReductionSpec>): void {
  new Reducer(thread, spec).run();
}

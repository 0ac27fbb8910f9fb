/** Picks the best placement for this call among the ways to run a plan, and notes a better one for the long run. */
import { sourceOf } from '../graph/cut-plan.ts';
import { CUT_PENALTY } from './cuts.ts';
import { Decision, type Grounds } from './decision.ts';
import { problemOf, type Situation } from './offers.ts';
import { outcomeOf, type Problem, place, type Score, scoreFor } from './placement.ts';
import type { Objective } from './strategy.ts';

/** A smaller gain is within the noise of the predictions. */
const LEAST_GAIN = 0.03;

type Horizon = 'now' | 'later';
type Way = Situation & Record<Horizon, Problem>;

interface Placed {
  readonly way: Way;
  readonly assignment: readonly number[];
}

function costOf({ way, assignment }: Placed, horizon: Horizon, score: Score): number {
  return score(outcomeOf(way[horizon], assignment)) * (way.plan.parts ? CUT_PENALTY : 1);
}

function* bestOf(ways: readonly Way[], horizon: Horizon, score: Score): Generator<void, Placed> {
  let best: Placed | undefined;
  for (const way of ways) {
    const placed = { way, assignment: yield* place(way[horizon], score) };
    if (!best || costOf(placed, horizon, score) < costOf(best, horizon, score)) best = placed;
  }
  return best as Placed;
}

function moverOf({ way: { plan, offers, leaves }, assignment }: Placed): number | undefined {
  const moves = (leaf: number, index: number): boolean =>
    plan.steps.some(({ inputs }, step) => {
      const { seat } = offers[assignment[step]];
      return inputs.some((input) => sourceOf(plan, input) === leaf) && !(seat && leaves[index].bufferOn(seat.space));
    });
  const moved = plan.leaves.filter((leaf, index) => leaves[index].uses > 0 && moves(leaf, index));
  return moved.sort((a, b) => plan.bytes[b] - plan.bytes[a])[0];
}

/** In each situation, every step has a taker. */
export function* choose(situations: readonly Situation[], objective: Objective): Generator<void, Decision> {
  const ways = situations.map((given) => ({ ...given, now: problemOf(given, false), later: problemOf(given, true) }));
  const groundsOf = ({ plan, jobs, offers, now }: Way): Grounds => ({ plan, jobs, offers, problem: now, objective });
  const score = scoreFor(ways[0].later, objective);
  const chosen = yield* bestOf(ways, 'now', score);
  const decision = new Decision(groundsOf(chosen.way), chosen.assignment);

  const ideal = yield* bestOf(ways, 'later', score);
  const steadyMs = costOf(chosen, 'later', score);
  const regretMs = steadyMs - costOf(ideal, 'later', score);
  if (regretMs > LEAST_GAIN * steadyMs) {
    const { way, assignment } = ideal;
    const priceMs = costOf(ideal, 'now', score) - costOf(chosen, 'now', score);
    const backend = assignment.map((offer) => way.offers[offer].backend).find((closed) => closed);
    decision.prospect = { grounds: groundsOf(way), assignment, regretMs, priceMs, backend, mover: moverOf(ideal) };
  }
  return decision;
}

import type { Plan } from '../graph/plan.ts';
import type { Binding, Job } from '../tune/binding.ts';
import type { Backend } from './fleet.ts';
import type { Offer } from './offers.ts';
import { type Outcome, outcomeOf, type Problem } from './placement.ts';
import type { Seat } from './seat.ts';
import type { Objective } from './strategy.ts';

/** A placement that would be better in the long run, and what stands in its way. */
export interface Prospect {
  /** Those of its own plan, which may be cut in another way. */
  readonly grounds: Grounds;
  readonly assignment: readonly number[];
  /** What each evaluation loses by not taking it, and what taking it would cost once. */
  readonly regretMs: number;
  readonly priceMs: number;
  /** A backend that it needs opened. */
  readonly backend: Backend | undefined;
  /** The largest lasting tensor that it would move, which saves up rent across plans. A position in the graph. */
  readonly mover: number | undefined;
}

export type Grounds = Pick<Decision, 'plan' | 'jobs' | 'offers' | 'problem' | 'objective'>;

/** Where each step of a plan runs, and the grounds. It holds no tensor, so results can keep it for `explain()`. */
export class Decision {
  readonly plan: Plan;
  readonly jobs: readonly Job[];
  readonly offers: readonly Offer[];
  readonly problem: Problem;
  readonly objective: Objective;
  /** By step: its offer, and its binding, which a step on a closed device lacks. */
  readonly assignment: readonly number[];
  readonly bindings: readonly Binding[];
  readonly outcome: Outcome;
  /** The seats that it uses, and the predicted time of its steps on each. */
  readonly seats: readonly Seat[];
  readonly seatMs: readonly number[];
  prospect: Prospect | undefined = undefined;
  /** It pays a one-off price that earlier evaluations have saved up for. */
  isBought = false;
  rentMs = 0;
  /** It holds until the fleet's epoch moves, or this much predicted work or this many runs are spent. */
  epoch = 0;
  remainingMs = 0;
  remainingRuns = 0;
  /** How many decisions came before it for the same plan and residency. */
  generation = 0;
  runs = 0;

  constructor({ plan, jobs, offers, problem, objective }: Grounds, assignment: readonly number[]) {
    this.plan = plan;
    this.jobs = jobs;
    this.offers = offers;
    this.problem = problem;
    this.objective = objective;
    this.assignment = assignment;
    this.outcome = outcomeOf(problem, assignment);
    this.bindings = assignment.map((offer, step) => offers[offer].quotes[step].binding as Binding);
    const used = [...new Set(assignment)].map((offer) => offers[offer]).filter(({ seat }) => seat);
    this.seats = used.map(({ seat }) => seat as Seat);
    this.seatMs = used.map((offer) =>
      assignment.reduce((sum, at, step) => sum + (offers[at] === offer ? offer.quotes[step].ms : 0), 0),
    );
  }

  /** Counts one more use, if it still holds. */
  serves(epoch: number): boolean {
    if (epoch !== this.epoch || this.remainingMs <= 0 || this.remainingRuns <= 0) return false;
    this.remainingMs -= this.outcome.busyMs;
    this.remainingRuns--;
    this.runs++;
    return true;
  }
}

/** A plan, with what the dispatcher remembers of it. */
export interface Agenda {
  readonly plan: Plan;
  /** By step. `lean` jobs make no packed copies, for when memory counts most. */
  jobs: readonly Job[] | undefined;
  leanJobs: readonly Job[] | undefined;
  /** By a hash of where the inputs are and how the result is wanted. */
  readonly decisions: Map<number, Decision>;
  /** The same work in parts, by how it is cut; `undefined` where it cannot be cut that way. */
  cuts: Map<string, Agenda | undefined> | undefined;
}

export function agendaOf(plan: Plan): Agenda {
  return { plan, jobs: undefined, leanJobs: undefined, decisions: new Map(), cuts: undefined };
}

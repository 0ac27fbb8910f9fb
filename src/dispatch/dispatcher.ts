/**
 * Decides where each step of a plan runs, and remembers the decision for as long as it holds.
 *
 * Choosing the cheapest placement for each call would never open a GPU or upload a weight, since no single call repays
 * that. So each call also pays rent: what it lost against the best placement in the long run. Once the rent reaches the
 * price of moving, the move is made, which never costs more than twice what foresight would have.
 */
import { DeviceUnavailableError, OutOfMemoryError } from '../core/errors.ts';
import { hashOfText } from '../core/hash.ts';
import { andThen, paced, runToEnd } from '../core/pacing.ts';
import { RecentMap } from '../core/recent-map.ts';
import type { Node } from '../graph/node.ts';
import { codeOfWord } from '../graph/operation.ts';
import type { Plan } from '../graph/plan.ts';
import { type Step, withReuse } from '../graph/step.ts';
import type { Storage } from '../memory/storage.ts';
import { type Binding, Job } from '../tune/binding.ts';
import type { Knowledge } from '../tune/knowledge.ts';
import { rooflineMs } from '../tune/profile.ts';
import { choose } from './choice.ts';
import { type Conditions, UNKNOWN_CONDITIONS } from './conditions.ts';
import { cutsOf } from './cuts.ts';
import { type Agenda, Decision, type Prospect } from './decision.ts';
import type { Backend, Fleet } from './fleet.ts';
import { backendOffer, isLasting, NO_ROOM, type Offer, type Situation, seatOffer } from './offers.ts';
import type { Seat } from './seat.ts';
import { DEEP_QUEUE, type Objective, objectiveOf, type Strategy } from './strategy.ts';

export interface DispatchOptions {
  readonly devices?: readonly string[];
  /** What to place work for. The default is `auto`. */
  readonly strategy?: Strategy;
  /** Fixes the device and the order of summation, so that one machine always gives the same bits. */
  readonly deterministic?: boolean;
  /** The average draw to stay under, of the host and the open devices together. */
  readonly powerBudgetWatts?: number;
}

export interface Demand {
  readonly readsBack: boolean;
  readonly strategy: Strategy | undefined;
  /** Devices that have already failed this evaluation. */
  readonly excluded: readonly Seat[] | undefined;
}

/** A decision serves this many times its own cost in predicted work, so deciding takes well under 1% of the time. */
const WORK_PER_DECISION = 300;
const MAX_DECISIONS_PER_PLAN = 32;
const MAX_JOBS = 4096;

export class Dispatcher {
  options: DispatchOptions = {};
  /** Evaluations in flight. */
  queueDepth = 0;
  #conditions: Conditions = UNKNOWN_CONDITIONS;
  readonly #fleet: Fleet;
  readonly #knowledge: Knowledge;
  readonly #doubt: (binding: Binding, stakeMs: number) => void;
  readonly #jobs = new RecentMap<string, Job>(MAX_JOBS);

  constructor(fleet: Fleet, knowledge: Knowledge, doubt: (binding: Binding, stakeMs: number) => void) {
    this.#doubt = doubt;
    this.#fleet = fleet;
    this.#knowledge = knowledge;
  }

  get conditions(): Conditions {
    return this.#conditions;
  }

  set conditions(conditions: Conditions) {
    this.#conditions = conditions;
    this.#fleet.epoch++;
  }

  jobs(): Job[] {
    return this.#jobs.entries().map(([, job]) => job);
  }

  jobOf(step: Step, ops: readonly string[]): Job {
    const key = JSON.stringify(step);
    const job = this.#jobs.get(key) ?? new Job(step, ops);
    this.#jobs.set(key, job);
    return job;
  }

  /** A promise means that something had to be waited for, and that the caller should ask again. */
  decide(agenda: Agenda, nodes: readonly Node[], demand: Demand): Decision | Promise<unknown> {
    const signature = this.#signatureOf(agenda.plan, nodes, demand);
    const known = agenda.decisions.get(signature);
    if (!demand.excluded && known?.serves(this.#fleet.epoch)) {
      return known.prospect ? this.#payRent(known, known.prospect, nodes) : known;
    }
    if (known) this.#doubtLosers(known);
    const [start, { epoch }] = [performance.now(), this.#fleet];
    const remember = (decision: Decision): Decision | Promise<unknown> => {
      const closed = decision.assignment.map((offer) => decision.offers[offer].backend).find((backend) => backend);
      if (closed) return this.#fleet.open(closed);
      decision.epoch = epoch;
      decision.rentMs = known?.rentMs ?? 0;
      decision.generation = (known?.generation ?? -1) + 1;
      decision.remainingMs = WORK_PER_DECISION * (performance.now() - start + 0.01);
      // Early decisions rest on guesses, which the first few runs replace.
      decision.remainingRuns = 2 ** Math.min(decision.generation, 24);
      if (agenda.decisions.size >= MAX_DECISIONS_PER_PLAN) agenda.decisions.clear();
      if (!demand.excluded) agenda.decisions.set(signature, decision);
      return decision;
    };
    const opening = this.#openPins(agenda.plan, demand);
    if (opening) return opening;
    // An evaluation that has failed once is not remembered, so it has to be decided in one piece.
    const work = this.#deliberate(agenda, nodes, demand);
    const decision = andThen(demand.excluded ? runToEnd(work) : paced(work), remember);
    // A refusal that rests on devices or options that have changed since is no refusal.
    if (decision instanceof Promise)
      return decision.catch((error) => epoch !== this.#fleet.epoch || Promise.reject(error));
    return demand.excluded ? (decision as Decision) : this.decide(agenda, nodes, demand);
  }

  /** What would be decided, with every device's offer in it. Nothing is run, opened for speed or remembered. */
  async preview(agenda: Agenda, nodes: readonly Node[], demand: Demand): Promise<Decision> {
    const work = this.#deliberate(agenda, nodes, demand);
    await this.#openPins(agenda.plan, demand);
    return paced(work);
  }

  /** Losers learn nothing from real runs, so those that might have won are put up for timing. */
  #doubtLosers(decision: Decision): void {
    const { offers, assignment, bindings, runs } = decision;
    decision.runs = 0;
    for (const [index, { seat, quotes, avoidance }] of offers.entries()) {
      if (!seat || avoidance || seat.contentionMs > 0) continue;
      quotes.forEach(({ binding, refusal }, step) => {
        if (!binding || refusal || assignment[step] === index || !bindings[step]) return;
        const { expectedMs } = bindings[step];
        if (rooflineMs(seat.profile, binding.job.workload) + seat.profile.finishMs < expectedMs)
          this.#doubt(binding, runs * expectedMs);
      });
    }
  }

  #openPins({ sketches }: Plan, { excluded }: Demand): Promise<unknown> | undefined {
    // After a failure the work moves elsewhere, pinned or not.
    const pin = excluded ? undefined : sketches.find(({ pin }) => pin !== undefined && this.#fleet.isDue(pin))?.pin;
    if (pin === undefined) return undefined;
    return this.#fleet.require(pin).catch((error) => !this.#fleet.isDue(pin) || Promise.reject(error));
  }

  #signatureOf({ leaves }: Plan, nodes: readonly Node[], { readsBack, strategy }: Demand): number {
    let hash = +readsBack + (this.queueDepth >= DEEP_QUEUE ? 2 : 0);
    if (strategy !== undefined)
      hash += 4 * (typeof strategy === 'string' ? codeOfWord(strategy) : hashOfText(JSON.stringify(strategy)));
    for (let index = 0; index < leaves.length; index++) {
      const storage = nodes[leaves[index]].stored as Storage;
      let place = (isLasting(storage) ? 1 : 0) + (storage.own ? 2 : 0) + (storage.slices ? 1 << 28 : 0);
      if (storage.residence)
        for (const { block, form } of storage.residence.copies) if (form === undefined) place += block.space.code;
      hash = Math.imul(hash ^ (hash >>> 15) ^ place, 0x2c1b3c6d) + 1;
    }
    return hash >>> 2;
  }

  #payRent(decision: Decision, prospect: Prospect, nodes: readonly Node[]): Decision {
    const { backend, regretMs, priceMs, grounds, assignment } = prospect;
    if (backend) {
      backend.rentMs += regretMs;
      const { openMs } = (grounds.offers.find((offer) => offer.backend === backend) as Offer).profile;
      if (backend.rentMs >= openMs) void this.#fleet.open(backend);
    }
    const mover = prospect.mover === undefined ? undefined : (nodes[prospect.mover].stored as Storage);
    decision.rentMs += regretMs;
    if (mover) mover.rentMs += regretMs;
    if (backend || Math.max(decision.rentMs, mover?.rentMs ?? 0) < priceMs) return decision;

    decision.rentMs = decision.remainingRuns = 0;
    if (mover) mover.rentMs = 0;
    const bought = new Decision(grounds, assignment);
    bought.isBought = true;
    return bought;
  }

  #deliberate(agenda: Agenda, nodes: readonly Node[], demand: Demand): Generator<void, Decision> {
    // Taken now: the graph may move on while a long deliberation yields.
    const leaves = agenda.plan.leaves.map((leaf) => nodes[leaf].stored as Storage);
    return this.#weigh(agenda, leaves, demand);
  }

  *#weigh(agenda: Agenda, leaves: readonly Storage[], demand: Demand): Generator<void, Decision> {
    const { strategy = 'auto', deterministic } = this.options;
    const objective = objectiveOf(demand.strategy ?? strategy, this.#conditions, this.queueDepth >= DEEP_QUEUE);
    const whole = yield* this.#survey(agenda, leaves, demand, objective);
    const surveys = [whole];
    // How work is cut follows predictions, and may change the order of summation.
    for (const cut of deterministic ? [] : cutsOf(agenda, whole))
      surveys.push(yield* this.#survey(cut, leaves, demand, objective));
    const feasible = surveys.filter(({ takers }) => takers.every((able) => able.length > 0));
    if (feasible.length === 0) throw unplaceable(whole);
    return yield* choose(feasible, objective);
  }

  *#survey(
    agenda: Agenda,
    leaves: readonly Storage[],
    demand: Demand,
    { memory }: Objective,
  ): Generator<void, Situation> {
    const { plan } = agenda;
    const { deterministic = false, powerBudgetWatts: budgetWatts = Infinity } = this.options;
    const list = memory >= 0.5 ? 'leanJobs' : 'jobs';
    agenda[list] ??= plan.steps.map(({ step, ops }) => this.jobOf(list === 'jobs' ? step : withReuse(step, []), ops));
    const jobs = agenda[list];

    const offers: Offer[] = [];
    for (const seat of this.#seatsFor(plan, demand)) {
      const distinct = new Map<Job, Binding>();
      for (const job of new Set(jobs)) {
        distinct.set(job, job.on(seat, !deterministic));
        yield;
      }
      const bindings = jobs.map((job) => distinct.get(job) as Binding);
      offers.push(seatOffer(seat, plan, bindings, deterministic ? UNKNOWN_CONDITIONS : this.#conditions));
    }
    const isStuck = plan.steps.some((_, step) => this.#takersOf(plan, offers, step).length === 0);
    for (const backend of plan.parts ? [] : this.#prospectiveBackends(offers, isStuck))
      offers.push(backendOffer(backend, jobs, this.#knowledge, this.#conditions, this.#fleet));
    const takers = plan.steps.map((_, step) => this.#takersOf(plan, offers, step));
    return { plan, jobs, offers, takers, leaves, readsBack: demand.readsBack, budgetWatts };
  }

  #seatsFor({ sketches }: Plan, { excluded }: Demand): Seat[] {
    const fleet = this.#fleet;
    const pinned = new Set(sketches.map(({ pin }) => pin && fleet.find(pin)));
    return fleet.seats.filter((seat) => (fleet.isAllowed(seat) || pinned.has(seat)) && !excluded?.includes(seat));
  }

  /** Another way to reach a chip that is already open is worth opening only when the first way is no use. */
  #prospectiveBackends(offers: readonly Offer[], isStuck: boolean): Backend[] {
    if (this.options.deterministic) return [];
    const closed = this.#fleet.closedBackends(isStuck ? Number.MAX_VALUE : performance.now());
    if (isStuck) return closed.filter(({ retryAt, losses }) => losses < 2 || retryAt <= performance.now());
    const isLocalGpu = (kind: string): boolean => ['cuda', 'webgpu', 'opencl'].includes(kind);
    const hasGpu = offers.some(({ seat }) => isLocalGpu((seat as Seat).device.info.kind));
    const hasHost = offers.some(({ seat }) => (seat as Seat).device.info.chip === 'host');
    return closed.filter(
      ({ kind, losses }) =>
        losses > 0 || (isLocalGpu(kind) ? !hasGpu : kind === 'cpu' || kind === 'wasm' ? !hasHost : true),
    );
  }

  #takersOf(plan: Plan, offers: readonly Offer[], step: number): number[] {
    const able = [...offers.keys()].filter((offer) => !offers[offer].quotes[step].refusal);
    const { pin } = plan.steps[step];
    const pinned = able.find(
      (offer) => pin !== undefined && offers[offer].seat === this.#fleet.find(pin) && offers[offer].seat,
    );
    if (pinned !== undefined) return [pinned];
    const allowed = able.filter((offer) => !offers[offer].seat || this.#fleet.isAllowed(offers[offer].seat));
    if (this.options.deterministic) {
      const order = (this.options.devices ?? ['cpu', 'wasm']).map((name) => this.#fleet.find(name));
      return order.flatMap((seat) => allowed.filter((offer) => offers[offer].seat === seat)).slice(0, 1);
    }
    const willing = allowed.filter((offer) => !offers[offer].avoidance);
    return willing.some((offer) => offers[offer].seat) ? willing : allowed;
  }
}

function unplaceable({ jobs, offers, takers }: Situation): Error {
  const step = takers.findIndex((able) => able.length === 0);
  const { ops, workload } = jobs[step];
  const causes = offers.map(({ id, quotes }) => `${id}: ${quotes[step].refusal ?? 'not allowed'}`).join('; ');
  if (offers.some(({ quotes }) => quotes[step].refusal === NO_ROOM)) {
    return new OutOfMemoryError(
      `no device has room for the ${workload.memoryBytes} bytes of ${ops.join(', ')} (${causes})`,
    );
  }
  return new DeviceUnavailableError(
    `no device can run ${ops.join(', ')} on ${workload.dtype}${causes && ` (${causes})`}`,
  );
}

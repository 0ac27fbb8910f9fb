/**
 * Assigns the steps of a plan to sites, as a pure function of their costs.
 *
 * A schedule is simulated step by step: each chip works through its own queue, and a buffer crosses a link the first
 * time that it is needed on the other side. The search keeps, for each site, the best schedule so far that ends there.
 */
import type { Link } from '../devices/device.ts';
import { wholesOf } from '../graph/cut-plan.ts';
import type { Plan, PlannedStep } from '../graph/plan.ts';
import { transferMs } from '../tune/profile.ts';
import type { Objective } from './strategy.ts';

export interface Site {
  /** Sites on one chip share its time. */
  readonly chip: number;
  /** The bit of its memory in residency masks. */
  readonly memory: number;
  /** Before it can start: the work queued on it, and opening it. */
  readonly waitMs: number;
  /** After its last launch, until the caller learns of it. */
  readonly finishMs: number;
  readonly upload: Link;
  readonly download: Link;
  /** The most cores of the host that a transfer keeps busy. */
  readonly stagingCores: number;
}

export const HOST_MEMORY = 1;

export interface Problem {
  readonly sites: readonly Site[];
  readonly steps: readonly Pick<PlannedStep, 'inputs' | 'output' | 'share'>[];
  /** By step and site; infinite where the site cannot run the step. */
  readonly runMs: readonly (readonly number[])[];
  /** Likewise: what the site draws meanwhile, over its idle draw. */
  readonly runWatts: readonly (readonly number[])[];
  /** By buffer: its size, and the memories that hold it at the start. */
  readonly bytes: readonly number[];
  readonly resident: readonly number[];
  /** Slices are taken on the host, and pieces are joined there. */
  readonly parts?: Plan['parts'];
  readonly isTiled?: boolean;
  /** Buffers that have to reach the host. */
  readonly readBack: readonly number[];
  /** What one busy core of the host draws, over its idle draw. */
  readonly coreWatts: number;
  readonly idleWatts: number;
  readonly budgetWatts: number;
}

export interface Outcome {
  /** From the call until the results are there. */
  readonly ms: number;
  /** Running and transferring, added over the sites. */
  readonly busyMs: number;
  readonly transferMs: number;
  /** Idle draw included. */
  readonly joules: number;
  /** Outputs and further copies. */
  readonly bytes: number;
  /** How long the work has to be spread over to keep within the power budget. */
  readonly pacedMs: number;
}

/** A budget below the idle draw cannot be held; the work still gets this share of the time. */
export const LEAST_DUTY = 0.05;
/** Parallel work is not free: it competes for the host's thread and memory. */
const BUSY_SHARE = 0.1;
const STAGED_BYTES_PER_CORE = 2 ** 20;
/** An estimate of one thread gathering or scattering the rows of a part. */
const STRIDED_BYTES_PER_MS = 4e6;

class Schedule {
  readonly #problem: Problem;
  readonly #chipFreeAt: number[];
  readonly #resident: number[];
  readonly #readyAt: number[];
  readonly assignment: number[];
  /** `upload` and `download` are when the host is next free for one, which all sites share. */
  #tally = { endMs: 0, busyMs: 0, transferMs: 0, workJoules: 0, bytes: 0, upload: 0, download: 0 };

  constructor(problem: Problem, from?: Schedule) {
    this.#problem = problem;
    this.#chipFreeAt = from ? from.#chipFreeAt.slice() : problem.sites.map(() => 0);
    this.#resident = (from ? from.#resident : problem.resident).slice();
    this.#readyAt = from ? from.#readyAt.slice() : problem.bytes.map(() => 0);
    this.assignment = from ? from.assignment.slice() : [];
    if (from) this.#tally = { ...from.#tally };
  }

  run(site: number): this {
    const { sites, steps, runMs, runWatts, bytes, parts, isTiled } = this.#problem;
    const step = this.assignment.push(site) - 1;
    const { inputs, output } = steps[step];
    let start = 0;
    for (const input of inputs) start = Math.max(start, this.#bring(input, sites[site]));
    this.#readyAt[output] = this.#occupy(sites[site], start, runMs[step][site]);
    this.#resident[output] = sites[site].memory;
    this.#tally.workJoules += (runWatts[step][site] * runMs[step][site]) / 1000;
    this.#tally.bytes += bytes[output];
    if (!parts) return this;
    for (const input of isTiled ? inputs : []) if (parts.get(input)?.isSlice) this.#resident[input] = HOST_MEMORY;
    const wholes = wholesOf(this.#problem, output);
    const joinedAt = wholes.length > 0 ? this.#copyPart(output, this.#bring(output, undefined)) : 0;
    for (const whole of wholes) {
      this.#readyAt[whole] = Math.max(this.#readyAt[whole], joinedAt);
      this.#resident[whole] = HOST_MEMORY;
    }
    return this;
  }

  finish(): this {
    for (const buffer of this.#problem.readBack) this.#bring(buffer, undefined);
    return this;
  }

  get outcome(): Outcome {
    const { endMs, busyMs, transferMs: moving, workJoules, bytes } = this.#tally;
    const { idleWatts, budgetWatts } = this.#problem;
    const spareWatts = budgetWatts - idleWatts;
    const pacedMs = Math.min(spareWatts > 0 ? (1000 * workJoules) / spareWatts : Infinity, busyMs / LEAST_DUTY);
    const joules = workJoules + (idleWatts * Math.max(endMs, pacedMs)) / 1000;
    return { ms: endMs, busyMs, transferMs: moving, joules, bytes, pacedMs };
  }

  #occupy({ chip, waitMs, finishMs }: Site, earliest: number, ms: number): number {
    const end = Math.max(earliest, waitMs, this.#chipFreeAt[chip]) + ms;
    this.#chipFreeAt[chip] = end;
    this.#tally.busyMs += ms;
    this.#tally.endMs = Math.max(this.#tally.endMs, end + finishMs);
    return end;
  }

  /** When the host has taken a slice or placed a piece. A contiguous one needs no copy of its own. */
  #copyPart(buffer: number, earliest: number): number {
    const { parts, bytes } = this.#problem;
    const part = parts?.get(buffer);
    if (!part || part.region.pitch === bytes[part.whole]) return earliest;
    const ms = bytes[buffer] / STRIDED_BYTES_PER_MS;
    this.#tally.busyMs += ms;
    this.#tally.endMs = Math.max(this.#tally.endMs, earliest + ms);
    return earliest + ms;
  }

  /** When the buffer is on the site, or on the host if there is none. */
  #bring(buffer: number, site: Site | undefined): number {
    const memory = site?.memory ?? HOST_MEMORY;
    const part = this.#resident[buffer] === 0 ? this.#problem.parts?.get(buffer) : undefined;
    if (part) {
      this.#readyAt[buffer] = this.#copyPart(buffer, this.#bring(part.whole, undefined));
      this.#resident[buffer] = HOST_MEMORY;
    }
    const holders = this.#resident[buffer];
    if (holders & memory) return this.#readyAt[buffer];
    const source = holders & HOST_MEMORY ? undefined : this.#problem.sites.find((other) => holders & other.memory);
    if (source) this.#move(buffer, source, 'download', HOST_MEMORY);
    if (site && memory !== HOST_MEMORY) this.#move(buffer, site, 'upload', memory);
    return this.#readyAt[buffer];
  }

  #move(buffer: number, site: Site, way: 'upload' | 'download', memory: number): void {
    const bytes = this.#problem.bytes[buffer];
    const ms = transferMs(site[way], bytes);
    this.#tally[way] = this.#occupy(site, Math.max(this.#readyAt[buffer], this.#tally[way]), ms);
    this.#readyAt[buffer] = this.#tally[way];
    this.#resident[buffer] |= memory;
    this.#tally.transferMs += ms;
    const cores = Math.min(site.stagingCores, Math.max(1, bytes / STAGED_BYTES_PER_CORE));
    this.#tally.workJoules += (cores * this.#problem.coreWatts * ms) / 1000;
    this.#tally.bytes += bytes;
  }
}

export function outcomeOf(problem: Problem, assignment: readonly number[]): Outcome {
  return assignment.reduce((schedule, site) => schedule.run(site), new Schedule(problem)).finish().outcome;
}

/** Everything that `site` can run goes there, and the rest to wherever it runs fastest. */
export function allOn({ runMs }: Problem, site: number): number[] {
  return runMs.map((times) => (Number.isFinite(times[site]) ? site : times.indexOf(Math.min(...times))));
}

/** Lower is better. The unit is milliseconds of the fastest placement, so that costs can be saved up as rent. */
export type Score = (outcome: Outcome) => number;

export function scoreFor(problem: Problem, { time, energy, memory, forThroughput }: Objective): Score {
  const timeOf = ({ ms, busyMs, pacedMs }: Outcome): number => {
    const share = forThroughput ? 1 - BUSY_SHARE : BUSY_SHARE;
    return Math.max(pacedMs, share * busyMs + (1 - share) * ms);
  };
  if (time === 1) return timeOf;
  const singles = problem.sites.map((_, site) => outcomeOf(problem, allOn(problem, site)));
  const least = (measure: Score): number => Math.min(...singles.map(measure)) || 1;
  const [ms, joules, bytes] = [least(timeOf), least((outcome) => outcome.joules), least((outcome) => outcome.bytes)];
  return (outcome) =>
    time * timeOf(outcome) + ms * ((energy * outcome.joules) / joules + (memory * outcome.bytes) / bytes);
}

function best(schedules: readonly Schedule[], score: Score): Schedule {
  const scores = schedules.map(({ outcome }) => score(outcome));
  return schedules[Math.max(0, scores.indexOf(Math.min(...scores)))];
}

/** Each part of a cut plan stays on one site through its steps: the one that leaves the best schedule so far. */
function* placeParts(problem: Problem, score: Score): Generator<void, number[]> {
  const { sites, steps } = problem;
  const choices = sites.map((_, site) => allOn(problem, site));
  let schedule = new Schedule(problem);
  for (let first = 0, end = 1; first < steps.length; first = end++) {
    while (steps[first].share && steps[end]?.share === steps[first].share) end++;
    const extend = (choice: number[]): Schedule =>
      choice.slice(first, end).reduce((longer, site) => longer.run(site), new Schedule(problem, schedule));
    schedule = best(choices.map(extend), score);
    yield;
  }
  return schedule.assignment;
}

/** Every step must have a site that can run it. Yields between steps. */
export function* place(problem: Problem, score: Score): Generator<void, number[]> {
  const { sites, runMs } = problem;
  if (sites.length === 1) return runMs.map(() => 0);
  if (problem.parts) return yield* placeParts(problem, score);
  let beam = [new Schedule(problem)];
  for (const times of runMs) {
    const able = [...sites.keys()].filter((site) => Number.isFinite(times[site]));
    beam = able.map((site) =>
      best(
        beam.map((schedule) => new Schedule(problem, schedule).run(site)),
        score,
      ),
    );
    yield;
  }
  // The beam judges prefixes, so it can drop a single site whose early transfers pay off only later.
  const singles = sites.map((_, site) =>
    allOn(problem, site).reduce((schedule, at) => schedule.run(at), new Schedule(problem)),
  );
  return best(
    [...singles, ...beam].map((schedule) => schedule.finish()),
    score,
  ).assignment;
}

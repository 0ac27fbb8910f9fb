/** A distinct step, and how each device runs it: the chosen candidate, its code and its timings. */
import { DeviceError } from '../core/errors.ts';
import { type Awaitable, andThen, attempt } from '../core/pacing.ts';
import type { Routine } from '../devices/device.ts';
import type { Step } from '../graph/step.ts';
import { type Candidate, candidateName } from '../kernels/program.ts';
import type { Standings } from './knowledge.ts';
import type { Observation, Prediction } from './model.ts';
import { effortOf } from './profile.ts';
import { Samples, typicalTime } from './samples.ts';
import type { Station } from './station.ts';
import { bucketOf, type Workload, workloadOf } from './workload.ts';

/** Timing a launch costs a few microseconds, so one is timed per this much work. */
const MS_PER_TIMING = 0.5;
/** The first launches are all timed, because the very first is cold. */
const FIRST_TIMINGS = 4;
const TIMINGS_KEPT = 7;
/** This many timings in a row, each off by a factor of two, are a change and not noise. */
const SURPRISES_OF_DRIFT = 3;
const LEAST_SURPRISE_MS = 0.05;
/** What a launch costs the runtime at the least, however short its kernel. */
export const OVERHEAD_MS = 0.001;

export class Job {
  readonly step: Step;
  readonly workload: Workload;

  /** The users' names for what it computes. */
  readonly ops: readonly string[];
  /** Deterministic runs have bindings of their own, which never follow a winner. */
  readonly #bindings = { tuned: new WeakMap<Station, Binding>(), fixed: new WeakMap<Station, Binding>() };

  constructor(step: Step, ops: readonly string[]) {
    this.step = step;
    this.ops = ops;
    this.workload = workloadOf(step);
  }

  /** Without making one. */
  existingOn(station: Station): Binding | undefined {
    return this.#bindings.tuned.get(station) ?? this.#bindings.fixed.get(station);
  }

  on(station: Station, usesWinners: boolean): Binding {
    const bindings = this.#bindings[usesWinners ? 'tuned' : 'fixed'];
    const binding = bindings.get(station) ?? new Binding(this, station, usesWinners);
    bindings.set(station, binding);
    binding.refresh();
    return binding;
  }
}

export class Binding {
  readonly job: Job;
  readonly station: Station;
  readonly standings: Standings;
  /** Absent when the device cannot run the step. */
  candidate: Candidate | undefined = undefined;
  routine: Routine | undefined = undefined;
  readonly timings = new Samples(TIMINGS_KEPT);
  /** The present best guess at one launch. */
  expectedMs = 0;
  /** See `effortOf`. */
  effort = 1;
  runs = 0;
  /** Time spent in it since the tuner last looked at it. */
  untunedMs = 0;
  /** The scalars of a recent launch, for the tuner to race with. */
  scalars: readonly number[] = [];
  readonly #usesWinners: boolean;
  readonly #default: Candidate | undefined;
  #chosenFor: string | undefined | null = null;
  #compiling: Promise<void> | undefined = undefined;
  #timed = 0;
  /** Launches begun before any timing came back. */
  #cold = 0;
  #surprises = 0;
  #untimedMs = 0;
  #observation: Observation | undefined = undefined;
  #forecastMs: number | undefined = undefined;

  constructor(job: Job, station: Station, usesWinners: boolean) {
    this.job = job;
    this.station = station;
    [this.#default] = station.device.candidates(job.step);
    this.standings = station.knowledge.standings(
      bucketOf(job.workload, this.#default ? candidateName(this.#default) : ''),
    );
    this.#usesWinners = usesWinners;
  }

  /** The first few launches meet cold caches and sleeping threads, so while they count, a low quantile stands in. */
  get typicalMs(): number | undefined {
    return typicalTime(this.timings.values, this.#timed > this.#cold + TIMINGS_KEPT ? 0.5 : 0.25);
  }

  /** Bad news from cold launches alone counts half. In full, it could keep a device from ever getting a warm one. */
  get #learnedMs(): number | undefined {
    const ms = this.typicalMs;
    if (ms === undefined || this.#timed > this.#cold || !this.#forecastMs) return ms;
    return Math.min(ms, Math.sqrt(ms * this.#forecastMs));
  }

  /** Follows the bucket's winner, and brings the expected time up to date. */
  refresh(): void {
    const winner = this.#usesWinners ? this.standings.winner : undefined;
    if (winner !== this.#chosenFor) this.#choose(winner);
    if (this.candidate === undefined) return;
    const { knowledge, profile } = this.station;
    this.expectedMs = this.#learnedMs ?? knowledge.model.predictMs(profile, this.job.workload, this.candidate.family);
    if (this.#observation) this.#observation.ms = this.expectedMs;
    const [threads, cores] = [this.routine?.threads, this.station.device.info.hardware.computeUnits];
    this.effort = threads && cores ? threads / cores : effortOf(profile, this.job.workload, this.expectedMs);
  }

  predict(): Prediction {
    const { knowledge, profile } = this.station;
    const unmeasured = profile.source === 'estimate' ? 'estimate' : 'roofline';
    const basis =
      this.#timed > 0 ? 'history' : knowledge.model.hasEvidence(this.job.workload) ? 'regression' : unmeasured;
    return knowledge.model.qualify(this.expectedMs, basis);
  }

  /** Serves a candidate that the tuner has compiled and verified on this very step. */
  adopt(candidate: Candidate, routine: Routine, ms: number): void {
    this.#switchTo(candidate);
    this.#chosenFor = this.standings.winner;
    this.routine = routine;
    this.record(ms);
  }

  compile(): Awaitable<Routine> {
    if (this.routine) return this.routine;
    if (this.#compiling) return this.#compiling.then(() => this.compile());
    const { candidate, station } = this;
    if (!candidate) throw new DeviceError(`${station.id} has no working kernel for ${this.job.ops.join(', ')}`);

    const compiled = (routine: Routine): Routine => {
      if (candidate === this.candidate) this.routine = routine;
      return routine;
    };
    const start = (): Awaitable<Routine> => {
      const routine = andThen(station.compile(this.job.step, candidate), compiled);
      const settle = (): void => {
        this.#compiling = undefined;
      };
      if (routine instanceof Promise) this.#compiling = routine.then(settle, settle);
      return routine;
    };
    return attempt(start, (error) => {
      if (!this.demote()) throw error;
      return this.compile();
    });
  }

  /** After a failure: bars a tuned winner for good and returns to the default. False if the default was serving. */
  demote(): boolean {
    const { standings, candidate } = this;
    if (!candidate || candidateName(candidate) !== standings.winner) return false;
    standings.barred.add(standings.winner);
    standings.winner = undefined;
    standings.updatedAt = Date.now();
    this.refresh();
    return true;
  }

  /** Counts a launch, and says whether to time it. */
  count(): boolean {
    const ms = this.expectedMs;
    this.runs++;
    if (this.#timed === 0) this.#cold++;
    this.untunedMs += ms;
    this.station.launches++;
    this.charge(ms);
    this.#untimedMs += ms + OVERHEAD_MS;
    if (this.#untimedMs < MS_PER_TIMING && this.#timed >= FIRST_TIMINGS) return false;
    this.#untimedMs = 0;
    return true;
  }

  charge(ms: number): void {
    this.station.busyMs += ms;
    this.station.effortMs += ms * this.effort;
  }

  /** Has the next launch timed, whatever the sampling says. */
  timeNext(): void {
    this.#untimedMs = Infinity;
  }

  /** Says whether the step's speed has changed so much that decisions about it are out of date. */
  record(ms: number): boolean {
    const { model } = this.station.knowledge;
    if (this.#timed === 0) this.#forecastMs ??= this.expectedMs;
    if (this.#timed >= FIRST_TIMINGS && ms > 0) model.errors.seen.add(Math.log(ms / this.expectedMs));
    const isSurprise =
      Math.abs(ms - this.expectedMs) > LEAST_SURPRISE_MS && Math.abs(Math.log(ms / this.expectedMs)) > Math.LN2;
    this.#surprises = isSurprise ? this.#surprises + 1 : 0;
    if (isSurprise) this.timeNext();
    const hasDrifted = this.#surprises >= SURPRISES_OF_DRIFT;
    this.timings.add(ms);
    if (hasDrifted) this.timings.keepLatest(SURPRISES_OF_DRIFT);
    if (++this.#timed > this.#cold + TIMINGS_KEPT && !hasDrifted) return false;
    this.#surprises = 0;
    const learnedMs = this.#learnedMs;
    if (learnedMs === undefined) return hasDrifted;
    this.expectedMs = learnedMs;
    if (this.#observation && !hasDrifted) this.#observation.ms = learnedMs;
    else this.#observe(learnedMs);
    if (this.#timed === FIRST_TIMINGS && this.#forecastMs)
      model.errors.unseen.add(Math.log(this.expectedMs / this.#forecastMs));
    return hasDrifted;
  }

  #observe(ms: number): void {
    const { traits, dtype, sizes, flops, bytes } = this.job.workload;
    this.#observation = { traits, family: this.candidate?.family ?? '', dtype, sizes, flops, bytes, ms };
    this.station.knowledge.model.observe(this.#observation);
  }

  /** A winner that is not among this step's legal candidates is passed over. */
  #choose(winner: string | undefined): void {
    this.#chosenFor = winner;
    let chosen = this.#default;
    for (const candidate of winner === undefined ? [] : this.station.device.candidates(this.job.step)) {
      if (candidateName(candidate) !== winner) continue;
      // A library is loaded only once this process has done enough work to repay that, so look again until then.
      if ((candidate.loadMs ?? 0) <= this.station.busyMs) chosen = candidate;
      else this.#chosenFor = null;
      break;
    }
    if (!chosen || !this.candidate || candidateName(chosen) !== candidateName(this.candidate)) this.#switchTo(chosen);
  }

  #switchTo(candidate: Candidate | undefined): void {
    if (this.#timed > 0) this.#forecastMs = 0;
    this.candidate = candidate;
    this.routine = this.#observation = undefined;
    this.timings.keepLatest(0);
    this.#timed = this.#cold = 0;
  }
}

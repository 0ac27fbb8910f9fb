/** Decides when to measure: races for the hottest steps and devices' profiles, paid for out of a share of busy time. */
import { DeviceLostError } from '../core/errors.ts';
import { nextTurn } from '../core/pacing.ts';
import type { Platform } from '../devices/platform.ts';
import type { Candidate } from '../kernels/program.ts';
import type { Binding } from './binding.ts';
import { Cache } from './cache.ts';
import type { Knowledge } from './knowledge.ts';
import type { Depth } from './probe.ts';
import type { RaceRules } from './race.ts';
import type { Station } from './station.ts';
import type { Workbench, Workshop } from './workbench.ts';

export interface TuningOptions {
  /** `off` stops background tuning. Results already in the cache still serve. */
  readonly tuning?: 'auto' | 'off';
  /** Where measurements are kept between runs. */
  readonly cacheDir?: string;
  readonly deterministic?: boolean;
}

interface TunerHooks {
  /** A kernel or a profile changed, so earlier decisions may be out of date. */
  changed(): void;
  lost(station: Station, error: DeviceLostError): void;
}

/** Under the promised 5%, since a trial that has begun cannot be stopped. */
const BUSY_SHARE = 0.04;
const MOST_CREDIT_MS = 2000;
const LOOK_INTERVAL_MS = 25;
const SAVE_INTERVAL_MS = 5000;
/** Setting up costs the same for one trial as for many, so a race waits until it can afford several. */
const LEAST_RACE_MS = 20;
const RUNS_PER_RACE = 12;
const SETUP_BYTES_PER_MS = 0.5e6;
/** Of the time that a step has taken elsewhere, the share that may go on checking a device that lost it. */
const RETIMING_SHARE = 0.015;
const QUICK_PROFILE_MS = 80;
/** Clocks, cooling and neighbours change, so a profile or a finished race is redone after a week. */
export const STALE_MS = 7 * 24 * 3600 * 1000;
/** Shorter kernels are lost in the cost of calling them. */
const LEAST_TUNED_MS = 0.002;
const MAX_HOT_STEPS = 256;
const BACKGROUND_HOST_BYTES = 64 * 2 ** 20;
const BACKGROUND_DEVICE_SHARE = 1 / 32;

function backgroundCapOf({ device }: Station): number {
  return device.info.chip === 'host'
    ? BACKGROUND_HOST_BYTES
    : Math.min(device.info.memoryBytes * BACKGROUND_DEVICE_SHARE, 2 ** 30);
}

function raceCostMs({ job, expectedMs, station }: Binding): number {
  return (
    LEAST_RACE_MS +
    RUNS_PER_RACE * expectedMs +
    3 * (station.compileTimes.median() ?? 0) +
    job.workload.memoryBytes / SETUP_BYTES_PER_MS
  );
}

function retimingCostMs({ job, expectedMs }: Binding): number {
  return LEAST_RACE_MS / 4 + 2 * expectedMs + job.workload.memoryBytes / SETUP_BYTES_PER_MS;
}

export class Tuner {
  cache: Cache | undefined = undefined;
  /** Time spent measuring in the background. */
  backgroundMs = 0;
  readonly #platform: Platform;
  readonly #workshop: Workshop;
  readonly #knowledge: Knowledge;
  readonly #hooks: TunerHooks;
  readonly #hot = new Set<Binding>();
  /** With the time that went elsewhere since each was last timed. */
  readonly #doubts = new Map<Binding, number>();
  readonly #tasks = new Set<Promise<unknown>>();
  readonly #creditedMs = new WeakMap<Station, number>();
  readonly #profiling = new WeakMap<Station, Promise<unknown>>();
  #options: TuningOptions = {};
  #loaded: Promise<void> | undefined;
  #creditMs = 0;
  #nextLookAt = 0;
  #nextSaveAt = Infinity;
  #isStopping = false;

  constructor(platform: Platform, workshop: Workshop, knowledge: Knowledge, hooks: TunerHooks) {
    this.#platform = platform;
    this.#workshop = workshop;
    this.#knowledge = knowledge;
    this.#hooks = hooks;
  }

  configure(options: TuningOptions): void {
    if (options.cacheDir !== this.#options.cacheDir) this.#loaded = undefined;
    this.#options = options;
  }

  load(): Promise<void> | undefined {
    if (this.#loaded) return this.#loaded;
    const store = this.#platform.openCache?.(this.#options.cacheDir);
    this.cache = store && new Cache(store, this.#knowledge);
    this.#loaded = this.cache?.load();
    return this.#loaded;
  }

  save(): Promise<void> | undefined {
    this.#nextSaveAt = Infinity;
    return this.cache?.save();
  }

  /** A step that has just been timed for a user. */
  notice(binding: Binding): void {
    if (this.#hot.size < MAX_HOT_STEPS && binding.expectedMs > LEAST_TUNED_MS) this.#hot.add(binding);
  }

  /** A device that lost a step. Its prediction may be stale or a guess, so it is timed on scratch when that is affordable. */
  doubt(binding: Binding, stakeMs: number): void {
    if (this.#doubts.size < MAX_HOT_STEPS || this.#doubts.has(binding))
      this.#doubts.set(binding, (this.#doubts.get(binding) ?? 0) + stakeMs);
  }

  /** Called as work goes by, and never by a timer, so an idle process does nothing. */
  tick(stations: readonly Station[]): void {
    const now = this.#workshop.activity.lastClockMs;
    if (now < this.#nextLookAt) return;
    this.#nextLookAt = now + LOOK_INTERVAL_MS;
    for (const station of stations) {
      const earnedMs = BUSY_SHARE * (station.busyMs - (this.#creditedMs.get(station) ?? 0));
      this.#creditMs = Math.min(this.#creditMs + earnedMs, MOST_CREDIT_MS);
      this.#creditedMs.set(station, station.busyMs);
    }
    if (now > this.#nextSaveAt) void this.save();
    this.#nextSaveAt = Math.min(this.#nextSaveAt, now + SAVE_INTERVAL_MS);
    if (this.#tasks.size > 0 || this.#creditMs < LEAST_RACE_MS || !this.#isOn) return;

    const unprofiled = stations.find((station) => station.launches > 0 && this.#needsProfile(station));
    if (unprofiled && this.#creditMs >= QUICK_PROFILE_MS) {
      this.#profiling.set(
        unprofiled,
        this.#inBackground(unprofiled, (bench) => this.#profile(bench, 'quick')),
      );
      return;
    }
    const doubted = this.#mostDoubted(stations);
    if (doubted) {
      void this.#inBackground(doubted.station, (bench) => this.#retime(bench, doubted));
      return;
    }
    const hottest = this.#hottest(stations);
    if (!hottest || unprofiled || raceCostMs(hottest) > this.#creditMs) return;
    hottest.untunedMs = 0;
    void this.#inBackground(hottest.station, (bench) =>
      this.#race(bench, hottest, { budgetMs: this.#creditMs, isCancelled: () => !this.#isOn }),
    );
  }

  /** Measures those that have no profile, once. A failure leaves the estimate standing. */
  async acquaint(stations: readonly Station[]): Promise<void> {
    for (const station of stations.filter(({ knowledge }) => !knowledge.profile)) {
      await (this.#profiling.get(station) ?? this.profile(station, 'quick')).catch(() => {});
    }
  }

  profile(station: Station, depth: Depth): Promise<void> {
    // The host is measured in one piece: waiting for a pause before each timing could take as many long evaluations.
    const isHost = station.device.info.chip === 'host';
    const done = this.#onBench(station, Infinity, (bench) =>
      isHost ? bench.undisturbed(() => this.#profile(bench, depth)) : this.#profile(bench, depth),
    );
    this.#profiling.set(station, done);
    return done;
  }

  /** Races now, whatever the options say, and returns the winner's time. */
  race(binding: Binding, rules: RaceRules): Promise<number> {
    return this.#onBench(binding.station, Infinity, (bench) =>
      this.#race(bench, binding, { ...rules, isUrgent: true }),
    );
  }

  /** The round trip of a tiny launch, or 0 if it cannot be had. */
  delayOf(station: Station): Promise<number> {
    return this.#onBench(station, Infinity, async (bench) => (await import('./probe.ts')).measureDelay(bench)).catch(
      () => 0,
    );
  }

  async stop(): Promise<void> {
    this.#isStopping = true;
    await Promise.allSettled(this.#tasks);
    this.#hot.clear();
    this.#doubts.clear();
    if (this.#nextSaveAt < Infinity) await this.save();
    this.#isStopping = false;
  }

  get #isOn(): boolean {
    return this.#options.tuning !== 'off' && !this.#options.deterministic && !this.#isStopping;
  }

  #needsProfile(station: Station): boolean {
    return !this.#profiling.has(station) && Date.now() - (station.knowledge.profile?.measuredAt ?? 0) > STALE_MS;
  }

  #hottest(stations: readonly Station[]): Binding | undefined {
    let hottest: Binding | undefined;
    for (const binding of this.#hot) {
      const { standings, station, job, untunedMs, runs } = binding;
      if (standings.isComplete && Date.now() - standings.updatedAt > STALE_MS)
        Object.assign(standings, { isComplete: false, tried: 0 });
      const isOpen =
        !standings.isComplete && stations.includes(station) && job.workload.memoryBytes < backgroundCapOf(station);
      if (!isOpen || raceCostMs(binding) > MOST_CREDIT_MS) this.#hot.delete(binding);
      else if (runs > 1 && untunedMs > (hottest?.untunedMs ?? 0)) hottest = binding;
    }
    // Steps that are still running come back by themselves, so those of a past phase cannot crowd out new ones.
    if (this.#hot.size >= MAX_HOT_STEPS) this.#hot.clear();
    return hottest;
  }

  #mostDoubted(stations: readonly Station[]): Binding | undefined {
    for (const [binding, stakeMs] of this.#doubts) {
      const costMs = retimingCostMs(binding);
      const isPossible =
        stations.includes(binding.station) && binding.job.workload.memoryBytes < backgroundCapOf(binding.station);
      const isDue = isPossible && costMs <= this.#creditMs && costMs <= RETIMING_SHARE * stakeMs;
      if (isDue || !isPossible || this.#doubts.size >= MAX_HOT_STEPS) this.#doubts.delete(binding);
      if (isDue) return binding;
    }
    return undefined;
  }

  async #retime(bench: Workbench, binding: Binding): Promise<void> {
    const setup = await bench.setUp(binding.job.step, binding.scalars);
    const trial = await bench.prepare(setup, binding.candidate as Candidate);
    const ms = await bench.time(trial, Infinity);
    if (trial.candidate === binding.candidate) binding.adopt(trial.candidate, trial.routine, ms);
    this.#hooks.changed();
  }

  async #profile(bench: Workbench, depth: Depth): Promise<void> {
    const { station } = bench;

    const { measureProfile } = await import('./probe.ts');
    station.knowledge.profile = await measureProfile(bench, this.#workshop.memory, depth);
    this.#hooks.changed();
    void this.save();
  }

  async #race(bench: Workbench, binding: Binding, rules: RaceRules): Promise<number> {
    const { Race } = await import('./race.ts');
    try {
      return await new Race(binding, bench, rules).run();
    } finally {
      this.#hooks.changed();
      void this.save();
    }
  }

  #inBackground(station: Station, work: (bench: Workbench) => Promise<unknown>): Promise<unknown> {
    const charged = (bench: Workbench): Promise<unknown> =>
      work(bench).finally(() => {
        this.#creditMs -= bench.spentMs + LEAST_RACE_MS / 4;
        this.backgroundMs += bench.spentMs;
      });
    // A measurement that fails must never fail a user's call.
    return this.#onBench(station, backgroundCapOf(station), charged).catch(() => {});
  }

  #onBench<T>(station: Station, capBytes: number, work: (bench: Workbench) => Promise<T>): Promise<T> {
    const run = async (): Promise<T> => {
      const [{ Workbench }] = await Promise.all([import('./workbench.ts'), nextTurn()]);
      const bench = new Workbench(this.#workshop, station, capBytes);
      try {
        return await work(bench);
      } catch (error) {
        if (error instanceof DeviceLostError) this.#hooks.lost(station, error);
        throw error;
      } finally {
        bench.release();
        this.#tasks.delete(task);
      }
    };
    const task = run();
    this.#tasks.add(task);
    return task;
  }
}

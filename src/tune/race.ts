/** Races a step's candidates on one device, from where the last race for its bucket stopped. */
import { DeviceLostError, OutOfMemoryError } from '../core/errors.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { attempt, pace, paced } from '../core/pacing.ts';
import { agree } from '../devices/specimens.ts';
import { type Candidate, candidateName } from '../kernels/program.ts';
import type { Binding } from './binding.ts';
import { quantile } from './samples.ts';
import type { Setup, Trial, Workbench } from './workbench.ts';

/** One cold run this many times the leader's drops a candidate. */
const HOPELESS_RATIO = 2.5;
/** What any first run may lose to faulting its code in and waking threads. */
const COLD_MS = 0.5;
/** A candidate within this of the leader's time is timed again, in turns with it. */
const CONTENDER_RATIO = 1.04;
/** It has to win by this much, so that noise does not swap kernels back and forth. */
const WINNING_RATIO = 0.98;
const DUEL_ROUNDS = 3;
/** Among many duels some are won by luck, so a race ends with the default, the leader and the next few in turns. */
const RUNNERS_UP = 3;
const FINALIST_RATIO = 1.5;
const FINAL_ROUNDS = { least: 3, most: 15 };
/** Compiling is most of a race on a GPU, and drivers do it on threads of their own. */
const COMPILED_AHEAD = 3;

export interface RaceProgress {
  readonly tried: number;
  readonly bestMs: number;
  readonly kernel: string;
}

export interface RaceRules {
  readonly budgetMs: number;
  /** Somebody waits for it, so it may take several of the host's cores. */
  readonly isUrgent?: boolean;
  isCancelled(): boolean;
  onProgress?(progress: RaceProgress): void;
}

export class Race {
  readonly #binding: Binding;
  readonly #bench: Workbench;
  readonly #rules: RaceRules;
  readonly #started = new Set<Candidate>();
  /** Of those timed in this race, against the leader of the moment. */
  readonly #timesMs = new Map<Candidate, number>();
  #leaderMs = 0;
  #reference: HostBuffer | undefined;

  constructor(binding: Binding, bench: Workbench, rules: RaceRules) {
    this.#binding = binding;
    this.#bench = bench;
    this.#rules = rules;
  }

  /** Returns the leader's time. */
  async run(): Promise<number> {
    const { job, station, standings, scalars } = this.#binding;
    const bench = this.#bench;
    const setup = await bench.setUp(job.step, scalars);
    let leader = await bench.prepare(setup, this.#binding.candidate as Candidate);
    this.#leaderMs = await bench.time(leader, Infinity);
    let trialMs = 2 * this.#leaderMs;
    const candidates = [...station.device.candidates(job.step)];
    for (const [index, candidate] of candidates.entries()) {
      if (index < standings.tried) continue;
      const name = candidateName(candidate);
      const before = bench.spentMs;
      if (this.#rules.isCancelled() || before + trialMs + (candidate.loadMs ?? 0) > this.#rules.budgetMs)
        return this.#leaderMs;
      standings.tried = index + 1;
      await this.#compileAhead(candidates.slice(index, index + 1 + COMPILED_AHEAD));
      standings.updatedAt = Date.now();
      if (name !== candidateName(leader.candidate) && !standings.barred.has(name))
        leader = await this.#challenge(setup, leader, candidate);
      trialMs = (trialMs + bench.spentMs - before) / 2;
      this.#rules.onProgress?.({ tried: index + 1, bestMs: this.#leaderMs, kernel: candidateName(leader.candidate) });
    }
    standings.isComplete = await this.#holdFinal(setup, leader, candidates[0]);
    return this.#leaderMs;
  }

  /** Says whether there was time for it. */
  async #holdFinal(setup: Setup, leader: Trial, usual: Candidate): Promise<boolean> {
    const { standings } = this.#binding;
    const bench = this.#bench;
    const close = [...this.#timesMs].filter(([, ms]) => ms < FINALIST_RATIO * this.#leaderMs);
    const runnersUp = close.sort((a, b) => a[1] - b[1]).map(([candidate]) => candidate);
    const trials = new Map([[candidateName(leader.candidate), leader]]);
    for (const candidate of [usual, ...runnersUp]) {
      const name = candidateName(candidate);
      if (trials.size < 2 + RUNNERS_UP && !trials.has(name) && !standings.barred.has(name))
        await this.#guarded(candidate, async () => trials.set(name, await bench.prepare(setup, candidate)));
    }
    const isUsual = ({ candidate }: Trial): boolean => candidateName(candidate) === candidateName(usual);
    const field = [...trials.values()].map((trial) => ({ trial, times: [] as number[] }));
    for (let round = 0; round < FINAL_ROUNDS.most && field.length > 1; round++) {
      if (this.#rules.isCancelled() || bench.spentMs + field.length * this.#leaderMs > this.#rules.budgetMs) {
        if (round < FINAL_ROUNDS.least) return false;
        break;
      }
      for (const { trial, times } of field) {
        const time = async (): Promise<number> => times.push(await bench.time(trial));
        // A runner-up that faults the device has to be barred, like any challenger.
        await (trial === leader || isUsual(trial) ? time() : this.#guarded(trial.candidate, time));
      }
    }
    const sound = field.filter(
      ({ trial }) => trial === leader || !standings.barred.has(candidateName(trial.candidate)),
    );
    const results = sound.map(({ trial, times }) => ({ trial, ms: quantile(times, 0.5) ?? this.#leaderMs }));
    const usualMs = results.find(({ trial }) => isUsual(trial))?.ms;
    const scoreOf = ({ trial, ms }: (typeof results)[number]): number => (isUsual(trial) ? ms * WINNING_RATIO : ms);
    const [{ trial: best, ms }] = results.sort((a, b) => scoreOf(a) - scoreOf(b));
    if (best !== leader && !isUsual(best) && !(await this.#verify(leader, best))) return true;
    this.#crown(best, ms, usualMs ? usualMs / ms : standings.speedUp, isUsual(best));
    return true;
  }

  #crown({ candidate, routine }: Trial, ms: number, speedUp: number, isUsual: boolean): void {
    const winner = isUsual ? undefined : candidateName(candidate);
    Object.assign(this.#binding.standings, { winner, speedUp, updatedAt: Date.now() });
    this.#leaderMs = ms;
    this.#binding.adopt(candidate, routine, ms);
  }

  /** Devices keep what they compile. A failure recurs in the candidate's own turn. */
  async #compileAhead(candidates: readonly Candidate[]): Promise<void> {
    const { job, station, standings } = this.#binding;
    if (!this.#rules.isUrgent || station.device.info.chip === 'host') return;
    for (const candidate of candidates) {
      if (candidate.loadMs || this.#started.has(candidate) || standings.barred.has(candidateName(candidate))) continue;
      this.#started.add(candidate);
      await this.#bench.spend(pace);
      void attempt<unknown>(
        () => station.device.compile(job.step, candidate),
        () => undefined,
      );
    }
  }

  /** Returns whichever leads afterwards. */
  async #challenge(setup: Setup, leader: Trial, candidate: Candidate): Promise<Trial> {
    const { standings } = this.#binding;
    const trials = [leader];
    await this.#guarded(candidate, async () => {
      const challenger = await this.#bench.prepare(setup, candidate);
      trials.push(challenger);
      const ratio = await this.#timeAgainst(leader, challenger);
      this.#timesMs.set(candidate, ratio * this.#leaderMs);
      if (ratio >= WINNING_RATIO || !(await this.#verify(leader, challenger))) return;
      const lead = standings.winner === candidateName(leader.candidate) ? standings.speedUp : 1;
      this.#crown(challenger, this.#leaderMs * ratio, lead / ratio, false);
      trials.reverse();
    });
    const [winner, loser] = trials;
    this.#bench.release(loser?.blocks ?? []);
    return winner;
  }

  /** A candidate that fails for any reason but room is barred. */
  async #guarded(candidate: Candidate, work: () => Promise<unknown>): Promise<void> {
    try {
      await work();
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) this.#binding.standings.barred.add(candidateName(candidate));
      if (error instanceof DeviceLostError) throw error;
    }
  }

  /** The challenger's time over the leader's. */
  async #timeAgainst(leader: Trial, challenger: Trial): Promise<number> {
    const bench = this.#bench;
    const ratios = [(await bench.time(challenger, HOPELESS_RATIO * this.#leaderMs + COLD_MS)) / this.#leaderMs];
    if (ratios[0] > CONTENDER_RATIO) return ratios[0];
    // Clocks and neighbours drift, so only times taken side by side are compared.
    ratios.length = 0;
    while (ratios.length < DUEL_ROUNDS && (ratios.length < 1 || bench.spentMs < this.#rules.budgetMs)) {
      this.#leaderMs = await bench.time(leader);
      ratios.push((await bench.time(challenger)) / this.#leaderMs);
      if (Math.min(...ratios) > 1) break;
    }
    return quantile(ratios, 0.6) as number;
  }

  /** The first leader is the default or an earlier verified winner, so its output is the reference. Bars a wrong one. */
  async #verify(leader: Trial, challenger: Trial): Promise<boolean> {
    const bench = this.#bench;
    this.#reference ??= await bench.result(leader);
    const [expected, actual] = [this.#reference, await bench.result(challenger)];
    const isRight = await bench.spend(() => paced(agree(leader.setup.step, expected, actual)));
    if (!isRight) this.#binding.standings.barred.add(candidateName(challenger.candidate));
    return isRight;
  }
}

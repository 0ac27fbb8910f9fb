/** Races a step's candidates on one device, from where the last race for its bucket stopped. */
import { DeviceLostError, OutOfMemoryError } from '../core/errors.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { attempt, pace, paced } from '../core/pacing.ts';
import { type Candidate, candidateName } from '../kernels/program.ts';
import type { Binding } from './binding.ts';
import { quantile } from './samples.ts';
import { agree } from './specimens.ts';
import type { Setup, Trial, Workbench } from './workbench.ts';

/** One cold run this many times the leader's drops a candidate. */
const HOPELESS_RATIO = 2.5;
/** A candidate within this of the leader's time is timed again, in turns with it. */
const CONTENDER_RATIO = 1.04;
/** It has to win by this much, so that noise does not swap kernels back and forth. */
const WINNING_RATIO = 0.98;
const DUEL_ROUNDS = 3;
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
    standings.isComplete = true;
    return this.#leaderMs;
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
    const name = candidateName(candidate);
    let challenger: Trial | undefined;
    try {
      challenger = await this.#bench.prepare(setup, candidate);
      const ratio = await this.#timeAgainst(leader, challenger);
      if (ratio < WINNING_RATIO && (await this.#verify(leader, challenger))) {
        this.#leaderMs *= ratio;
        standings.speedUp = (standings.winner === candidateName(leader.candidate) ? standings.speedUp : 1) / ratio;
        standings.winner = name;
        this.#binding.adopt(candidate, challenger.routine, this.#leaderMs);
        this.#bench.release(leader.blocks);
        return challenger;
      }
      if (ratio < WINNING_RATIO) standings.barred.add(name);
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) standings.barred.add(name);
      if (error instanceof DeviceLostError) throw error;
    }
    this.#bench.release(challenger?.blocks ?? []);
    return leader;
  }

  /** The challenger's time over the leader's. */
  async #timeAgainst(leader: Trial, challenger: Trial): Promise<number> {
    const bench = this.#bench;
    const ratios = [(await bench.time(challenger, HOPELESS_RATIO * this.#leaderMs)) / this.#leaderMs];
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

  /** The first leader is the default or an earlier verified winner, so its output is the reference. */
  async #verify(leader: Trial, challenger: Trial): Promise<boolean> {
    const bench = this.#bench;
    this.#reference ??= await bench.result(leader);
    const [expected, actual] = [this.#reference, await bench.result(challenger)];
    return bench.spend(() => paced(agree(leader.setup.step, expected, actual)));
  }
}

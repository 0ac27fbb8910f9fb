/** Tuning on request, and moving its results between machines. */
import { checkOptionTypes } from '../core/arguments.ts';
import { ArgumentError, FileError, messageOf } from '../core/errors.ts';
import type { Decision } from '../dispatch/decision.ts';
import { withReuse } from '../graph/step.ts';
import { type Candidate, candidateName } from '../kernels/program.ts';
import type { Binding, Job } from '../tune/binding.ts';
import { GENERATOR } from '../tune/knowledge.ts';
import { performanceOf, type StepPerformance } from '../tune/performance.ts';
import type { Engine } from './engine.ts';
import { Handle } from './handle.ts';
import { Request } from './request.ts';
import type { Tensor } from './tensor.ts';

export interface TunedStep extends StepPerformance {
  readonly ops: readonly string[];
  /** The sizes that set its speed: for a product, m, n, k and the batch. */
  readonly sizes: readonly number[];
  readonly device: string;
  readonly kernel: string;
}

export interface TuneProgress {
  /** Races finished, and races in all. */
  readonly done: number;
  readonly total: number;
  readonly ops: readonly string[];
  readonly device: string;
  readonly candidatesTried: number;
  readonly bestMs: number;
}

export interface TuneOptions {
  /** For each step on each device. The default is 2,000. */
  readonly budgetMs?: number;
  /** Aborting keeps what has been found so far. */
  readonly signal?: AbortSignal;
  readonly onProgress?: (progress: TuneProgress) => void;
}

export interface ImportedTuning {
  readonly device: string;
  readonly steps: number;
  /** Whether this release generates the kernels that were timed. If not, the results are kept and do not serve. */
  readonly isCurrent: boolean;
}

export interface TuningFunctions {
  /** Races the kernels for the work behind the tensors, on every device. With none, for all work run so far. */
  tune(tensors?: Tensor | readonly Tensor[], options?: TuneOptions): Promise<TunedStep[]>;
  /** Each step that this runtime has run, on each device that ran it. */
  tuningResults(): TunedStep[];
  /** Everything in the cache, as the text of a tuning file. */
  exportTuning(): Promise<string>;
  /** Merges a tuning file's text into the cache. */
  importTuning(text: string): Promise<ImportedTuning[]>;
  clearTuning(): Promise<void>;
}

const DEFAULT_BUDGET_MS = 2000;

function describe(binding: Binding): TunedStep {
  const { job, station, candidate } = binding;
  const identity = {
    ops: job.ops,
    sizes: job.workload.sizes,
    device: station.id,
    kernel: candidateName(candidate as Candidate),
  };
  return { ...identity, ...(performanceOf(binding) as StepPerformance) };
}

function bindingsRun({ dispatcher, fleet }: Engine): Binding[] {
  const all = dispatcher.jobs().flatMap((job) => fleet.seats.flatMap((seat) => job.existingOn(seat) ?? []));
  return all.filter(({ runs, timings }) => runs > 0 || timings.values.length > 0);
}

/** Later calls will find the weights reused, or both operands, and may then have other candidates. */
function variantsOf({ dispatcher }: Engine, { plan, jobs }: Decision): Job[] {
  return plan.steps.flatMap(({ step, ops, inputs, operands }, index) => {
    const lasting = operands.filter((operand) => plan.leaves.includes(inputs[operand]));
    const reuses = lasting.map((_, first) => lasting.slice(first));
    return [...reuses.map((reused) => dispatcher.jobOf(withReuse(step, reused), ops)), jobs[index]];
  });
}

async function jobsBehind(engine: Engine, tensors: readonly Tensor[]): Promise<Job[]> {
  const nodes = tensors.map((tensor) => Handle.nodeOf('tune', tensor, engine));
  const decisions = [
    await engine.preview(new Request(nodes, false)),
    ...nodes.map(({ record }) => record as Decision | undefined),
  ];
  return decisions.flatMap((decision) => (decision ? variantsOf(engine, decision) : []));
}

async function tune(
  engine: Engine,
  tensors: readonly Tensor[] | undefined,
  options: TuneOptions,
): Promise<TunedStep[]> {
  const {
    budgetMs = DEFAULT_BUDGET_MS,
    signal,
    onProgress,
  } = checkOptionTypes('tune', options, { budgetMs: 'number', signal: 'object', onProgress: 'function' });
  if (!(budgetMs > 0)) throw new ArgumentError(`tune: budgetMs must be above 0, not ${String(budgetMs)}`);

  const jobs = tensors ? await jobsBehind(engine, tensors) : bindingsRun(engine).map(({ job }) => job);
  const seats = await engine.openAll();
  const all = seats.flatMap((seat) => jobs.map((job) => job.on(seat, true))).filter(({ candidate }) => candidate);
  const races = all.filter(
    (binding, index) => all.findIndex(({ standings }) => standings === binding.standings) === index,
  );
  for (const [done, binding] of races.entries()) {
    if (signal?.aborted) break;
    const { job, station } = binding;

    const bestMs = await engine.tuner.race(binding, {
      budgetMs,
      isCancelled: () => signal?.aborted ?? false,
      onProgress: ({ tried, bestMs: ms }) =>
        onProgress?.({
          done,
          total: races.length,
          ops: job.ops,
          device: station.id,
          candidatesTried: tried,
          bestMs: ms,
        }),
    });
    if (binding.timings.values.length === 0) binding.record(bestMs);
  }
  await engine.tuner.save();
  return races.map(describe);
}

/** Changing the cache on request has to work, or say that it did not. */
async function onCache(engine: Engine, op: string, change: () => Promise<void> | undefined): Promise<void> {
  engine.fleet.epoch++;
  try {
    await change();
  } catch (error) {
    throw new FileError(`${op}: cannot write the tuning cache: ${messageOf(error)}`, { cause: error });
  }
}

export function tuningFunctions(engine: Engine): TuningFunctions {
  const { tuner, knowledge } = engine;
  return {
    tune: (tensors, options = {}) => tune(engine, tensors === undefined ? undefined : [tensors].flat(), options),
    tuningResults: () => bindingsRun(engine).map(describe),
    async exportTuning() {
      await tuner.load();
      await tuner.cache?.load();
      return (await import('../tune/snapshot.ts')).writeSnapshot(knowledge);
    },
    async importTuning(text) {
      if (typeof text !== 'string') throw new ArgumentError('importTuning: expected the text of a tuning file');
      const { mergeRecords, readSnapshot } = await import('../tune/snapshot.ts');
      const records = readSnapshot(text);
      await tuner.load();
      // Importing counts as using, so that the cache does not drop these devices first.
      mergeRecords(
        knowledge,
        records.map((record) => ({ ...record, usedAt: Date.now() })),
      );
      await onCache(engine, 'importTuning', () => tuner.cache?.write());
      return records.map(({ identity, buckets }) => ({
        device: `${identity.kind} ${identity.name}`,
        steps: buckets.length,
        isCurrent: identity.generator === GENERATOR,
      }));
    },
    async clearTuning() {
      await tuner.load();
      await tuner.stop();
      knowledge.forget();
      await onCache(engine, 'clearTuning', () => tuner.cache?.clear());
    },
  };
}

/** Says, in figures and words, why each step went where it did. */
import type { Plan } from '../graph/plan.ts';
import { candidateName } from '../kernels/program.ts';
import type { Prediction } from '../tune/model.ts';
import { performanceOf, type StepPerformance } from '../tune/performance.ts';
import type { Workload } from '../tune/workload.ts';
import { wattsAt } from './conditions.ts';
import type { Decision } from './decision.ts';
import { type Offer, predictionOf } from './offers.ts';
import { allOn, outcomeOf } from './placement.ts';

export interface Alternative {
  readonly device: string;
  /** The step alone; `null` where the device cannot run it. */
  readonly predictedMs: number | null;
  /** The whole evaluation on that device, with what it would take to open it, compile for it and move the data. */
  readonly totalMs: number | null;
  readonly predictedJoules: number | null;
  readonly basis: Prediction['basis'];
  readonly note: string;
}

export interface ExplainedStep {
  readonly ops: readonly string[];
  readonly device: string;
  readonly kernel: string;
  readonly predictedMs: number;
  /** Holds nine in ten outcomes; `null` until the device has a record of errors. */
  readonly intervalMs: readonly [number, number] | null;
  /** The latest timing of this step on its device; `null` if it has none. */
  readonly measuredMs: number | null;
  /** The share of like predictions that came within a quarter of the outcome. */
  readonly confidence: number;
  readonly basis: Prediction['basis'];
  /** The device's draw while busy, times the predicted time. */
  readonly predictedJoules: number;
  readonly energyBasis: 'counter' | 'estimate';
  /** Inputs, output, packed forms and scratch. */
  readonly predictedBytes: number;
  readonly reason: string;
  readonly alternatives: readonly Alternative[];
  readonly workload: Workload & { readonly cacheFit: string };
  /** `null` on a device that has not been opened. */
  readonly performance: StepPerformance | null;
}

export function formatMs(ms: number): string {
  if (ms >= 1000) return `${Number((ms / 1000).toPrecision(3))} s`;
  return ms >= 0.1 ? `${Number(ms.toPrecision(3))} ms` : `${Number((ms * 1000).toPrecision(2))} µs`;
}

function cacheFitOf({ seat }: Offer, bytes: number): string {
  const sizes = seat?.device.info.hardware.cacheBytes;
  return sizes ? ((['l1', 'l2', 'l3'] as const).find((level) => bytes <= (sizes[level] ?? 0)) ?? 'memory') : 'unknown';
}

function joulesOf({ power, quotes }: Offer, step: number): number {
  return (wattsAt(power, quotes[step].effort) * quotes[step].ms) / 1000;
}

function alternativeOf({ offers, problem }: Decision, index: number, step: number, totalMs: number): Alternative {
  const offer = offers[index];
  const { refusal, ms } = offer.quotes[step];
  const opening = offer.backend ? [`opening takes about ${formatMs(offer.profile.openMs)}`, offer.profile.basis] : [];
  return {
    device: offer.id,
    predictedMs: refusal ? null : ms,
    totalMs: Number.isFinite(problem.runMs[step][index]) ? totalMs : null,
    predictedJoules: refusal ? null : joulesOf(offer, step),
    basis: predictionOf(offer, step).basis,
    note: refusal ?? offer.avoidance ?? [...offer.notes, ...opening].join('; '),
  };
}

function reasonOf(
  decision: Decision,
  step: number,
  alternatives: readonly Alternative[],
  isDeterministic: boolean,
): string {
  const { plan, offers, assignment, objective, outcome, prospect } = decision;
  const { id, seat } = offers[assignment[step]];
  const { pin } = plan.steps[step];
  if (pin !== undefined && (pin === id || pin === seat?.device.info.kind)) return 'pinned by to()';
  if (isDeterministic) return 'fixed by deterministic mode';
  if (decision.isBought) return 'moved here: the time lost by staying has reached the cost of moving';
  const [rival] = alternatives
    .filter(({ totalMs }) => totalMs !== null)
    .sort((a, b) => Number(a.totalMs) - Number(b.totalMs));
  if (!rival)
    return ['the only device that can take it', ...alternatives.map(({ device, note }) => `${device}: ${note}`)].join(
      '; ',
    );
  const goal = objective.time === 1 ? 'soonest' : 'best';
  const note = offers.find((offer) => offer.id === rival.device)?.notes.join(', ');
  const comparison = `${goal} for ${objective.description}: ${formatMs(outcome.ms)} in all, against ${formatMs(Number(rival.totalMs))} on ${rival.device}${note ? ` (${note})` : ''}`;
  if (!prospect) return comparison;
  const isSamePlan = prospect.grounds.plan === plan;
  if (isSamePlan && prospect.assignment[step] === assignment[step]) return comparison;
  const sites = new Set(isSamePlan ? [prospect.assignment[step]] : prospect.assignment);
  const better = [...sites].map((site) => prospect.grounds.offers[site].id).join(' with ');
  return `${comparison}; ${better} would save ${formatMs(prospect.regretMs)} a call, and takes over once that repays ${formatMs(prospect.priceMs)}`;
}

function partOf({ steps, isTiled }: Plan, step: number): string {
  const { share } = steps[step];
  return share ? `${isTiled ? 'a tile, to fit in memory' : `part ${share.index + 1} of ${share.ways}`}; ` : '';
}

function explainStep(
  decision: Decision,
  step: number,
  totalsMs: readonly number[],
  workload: Workload,
  isDeterministic: boolean,
): ExplainedStep {
  const chosen = decision.assignment[step];
  const offer = decision.offers[chosen];
  const { binding } = offer.quotes[step];
  const others = [...decision.offers.keys()].filter((index) => index !== chosen);
  const alternatives = others.map((index) => alternativeOf(decision, index, step, totalsMs[index]));
  const { ms, intervalMs, confidence, basis } = predictionOf(offer, step);
  const extras = [...(binding?.routine?.scratch ?? []), ...(binding?.routine?.forms.map(({ bytes }) => bytes) ?? [])];
  return {
    ops: decision.plan.steps[step].ops,
    device: offer.id,
    kernel: binding?.candidate ? candidateName(binding.candidate) : 'chosen once the device is open',
    predictedMs: ms,
    intervalMs,
    measuredMs: binding?.timings.values.at(-1) || null,
    confidence,
    basis,
    predictedJoules: joulesOf(offer, step),
    energyBasis: offer.power.isMeasured ? 'counter' : 'estimate',
    predictedBytes: extras.reduce((sum, bytes) => sum + bytes, workload.memoryBytes),
    reason: partOf(decision.plan, step) + reasonOf(decision, step, alternatives, isDeterministic),
    alternatives,
    workload: { ...workload, cacheFit: cacheFitOf(offer, workload.bytes) },
    performance: binding ? performanceOf(binding) : null,
  };
}

export class Explanation {
  readonly steps: readonly ExplainedStep[];
  /** The whole evaluation, as predicted when it was placed. */
  readonly predictedMs: number;
  readonly transferMs: number;

  /** With no decision, there was nothing to compute. */
  constructor(decision: Decision | undefined, isDeterministic: boolean) {
    const totalsMs =
      decision?.offers.map((_, site) => outcomeOf(decision.problem, allOn(decision.problem, site)).ms) ?? [];
    this.steps =
      decision?.jobs.map(({ workload }, step) => explainStep(decision, step, totalsMs, workload, isDeterministic)) ??
      [];
    this.predictedMs = decision?.outcome.ms ?? 0;
    this.transferMs = decision?.outcome.transferMs ?? 0;
  }

  toString(): string {
    if (this.steps.length === 0) return 'Nothing to compute: the values were given.';
    const rows = this.steps.map(({ ops, device, kernel, predictedMs, basis, measuredMs, confidence, reason }) => [
      ops.join(', '),
      device,
      `${formatMs(predictedMs)}${basis === 'estimate' ? ' (estimate)' : ''}`,
      measuredMs === null ? '-' : formatMs(measuredMs),
      `${Math.round(100 * confidence)}%`,
      kernel,
      reason,
    ]);
    const table = [['ops', 'device', 'predicted', 'measured', 'confidence', 'kernel', 'reason'], ...rows];
    const widths = table[0].map((_, column) => Math.max(...table.map((row) => row[column].length)));
    return table
      .map((row) =>
        row
          .map((cell, column) => cell.padEnd(widths[column]))
          .join('  ')
          .trimEnd(),
      )
      .join('\n');
  }

  [Symbol.for('nodejs.util.inspect.custom')](): string {
    return this.toString();
  }
}

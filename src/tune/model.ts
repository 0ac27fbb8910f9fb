/**
 * Predicts the time of a step that has not run on a device: the roofline, times a correction that is regressed on the
 * nearest steps that have. It keeps its own errors, and states intervals from them.
 */
import type { DType } from '../core/dtype.ts';
import { type Profile, rooflineMs } from './profile.ts';
import { quantile, Samples } from './samples.ts';
import type { Workload } from './workload.ts';

export interface Observation {
  readonly traits: string;
  readonly family: string;
  readonly dtype: DType;
  readonly sizes: readonly number[];
  readonly flops: number;
  readonly bytes: number;
  ms: number;
}

export interface Prediction {
  readonly ms: number;
  /** Nine in ten earlier outcomes fell within this of their predictions; `null` before there were any to count. */
  readonly intervalMs: readonly [number, number] | null;
  /** The share of earlier predictions of this sort that came within a quarter of the outcome. */
  readonly confidence: number;
  readonly basis: 'history' | 'regression' | 'roofline' | 'estimate';
}

export const MAX_OBSERVATIONS_PER_KIND = 192;
export const ERRORS_KEPT = 100;
/** Distances are squared doublings of the sizes. A different kernel or layout counts as this far away. */
const OTHER_FAMILY_DISTANCE = 6;
const OTHER_TRAITS_DISTANCE = 3;
/** The bare roofline has the say of a neighbour at this distance, so far-off evidence fades into it. */
const ROOFLINE_DISTANCE = 100;
const CLOSE_ENOUGH = Math.log(1.25);

const weightAt = (distance: number): number => 1 / (distance + 0.02) ** 2;
const kindOf = (traits: string): string => traits.slice(0, traits.indexOf(' '));

interface Point {
  readonly observation: Observation;
  readonly logSizes: readonly number[];
}

export class CostModel {
  /** Natural logarithms of outcome over prediction: for new steps, and for steps with a history. */
  readonly errors = { unseen: new Samples(ERRORS_KEPT), seen: new Samples(ERRORS_KEPT) };
  readonly #points = new Map<string, Map<string, Point>>();

  /** The latest of each kind of step, `most` in all. */
  observations(most: number): Observation[] {
    const share = Math.floor(most / this.#points.size);
    return [...this.#points.values()].flatMap((points) =>
      [...points.values()].slice(-share).map(({ observation }) => observation),
    );
  }

  /** Keeps the object, so that its owner can update `ms` in place. */
  observe(observation: Observation, replaces = true): void {
    const kind = kindOf(observation.traits);
    const points = this.#points.get(kind) ?? new Map<string, Point>();
    this.#points.set(kind, points);
    const key = `${observation.traits} ${observation.sizes} ${observation.flops}`;
    if (!replaces && points.has(key)) return;
    points.delete(key);
    points.set(key, { observation, logSizes: observation.sizes.map(Math.log2) });
    if (points.size > MAX_OBSERVATIONS_PER_KIND) points.delete(points.keys().next().value as string);
  }

  hasEvidence(workload: Workload): boolean {
    return this.#points.has(kindOf(workload.traits));
  }

  predictMs(profile: Profile, workload: Workload, family: string | undefined): number {
    const logSizes = workload.sizes.map(Math.log2);
    let [weights, corrections] = [weightAt(ROOFLINE_DISTANCE), 0];
    for (const point of this.#points.get(kindOf(workload.traits))?.values() ?? []) {
      const { observation } = point;
      let distance = observation.traits === workload.traits ? 0 : OTHER_TRAITS_DISTANCE;
      if (family !== undefined && observation.family !== family) distance += OTHER_FAMILY_DISTANCE;
      for (let axis = 0; axis < logSizes.length; axis++)
        distance += (logSizes[axis] - (point.logSizes[axis] ?? 0)) ** 2;
      const weight = weightAt(distance);
      // Too light to matter, and the roofline is the costly part.
      if (weight < weights / 1000) continue;
      weights += weight;
      corrections += weight * Math.log(observation.ms / rooflineMs(profile, observation));
    }
    return rooflineMs(profile, workload) * Math.exp(corrections / weights);
  }

  /** Adds the uncertainty that past errors justify. */
  qualify(ms: number, basis: Prediction['basis']): Prediction {
    const errors = this.errors[basis === 'history' ? 'seen' : 'unseen'].values.map(Math.abs);
    const spread = quantile(errors, Math.min(1, 0.9 * (1 + 1 / errors.length)));
    return {
      ms,
      intervalMs: spread === undefined ? null : [ms * Math.exp(-spread), ms * Math.exp(spread)],
      confidence: errors.filter((error) => error <= CLOSE_ENOUGH).length / (errors.length + 1),
      basis,
    };
  }
}

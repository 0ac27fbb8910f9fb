/**
 * Predicts the time of a step that has not run on a device: the roofline, times a correction that is regressed on the
 * nearest steps that have. It keeps its own errors, and states intervals from them.
 */
import type { DType } from '../core/dtype.ts';
import { hashOfText } from '../core/hash.ts';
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

const MAX_OBSERVATIONS_PER_KIND = 192;
export const ERRORS_KEPT = 100;
/** Distances are squared doublings of the sizes. A different kernel or layout counts as this far away. */
const OTHER_FAMILY_DISTANCE = 6;
const OTHER_TRAITS_DISTANCE = 3;
/** The bare roofline has the say of a neighbour at this distance, so far-off evidence fades into it. */
const ROOFLINE_DISTANCE = 100;
/** Neighbours nearer than this count about alike, which averages out their noise. */
const NEAR_DISTANCE = 0.3;
/** Holds the fitted slopes towards zero, as a share of all the weight. Less follows trends further, and noise too. */
const RIDGE = 0.15;
const CLOSE_ENOUGH = Math.log(1.25);

const weightAt = (distance: number): number => 1 / ((distance + NEAR_DISTANCE) * (distance + NEAR_DISTANCE));
const logarithmsOf = (sizes: readonly number[]): Float64Array => new Float64Array(sizes).map(Math.log2);
const kindOf = (traits: string): string => traits.slice(0, traits.indexOf(' '));

/** An observation with what every prediction would otherwise work out again. Hashes compare faster than texts. */
interface Point {
  readonly observation: Observation;
  readonly key: string;
  readonly traits: number;
  readonly family: number;
  readonly logSizes: Float64Array;
  /** What `correction` was worked out for. */
  profile: Profile | undefined;
  ms: number;
  correction: number;
}

/**
 * The first unknown of a small symmetric positive definite system. Its rows follow each other, each ends with its
 * right-hand side, and only the upper triangle is filled.
 */
function solveFirst(system: Float64Array, unknowns: number): number {
  const width = unknowns + 1;
  for (let pivot = unknowns - 1; pivot > 0; pivot--) {
    for (let row = 0; row < pivot; row++) {
      const factor = system[row * width + pivot] / system[pivot * width + pivot];
      for (let column = row; column < pivot; column++)
        system[row * width + column] -= factor * system[column * width + pivot];
      system[row * width + unknowns] -= factor * system[pivot * width + unknowns];
    }
  }
  return system[unknowns] / system[0];
}

/** The natural logarithm of a point's time over its roofline. */
function correctionOf(point: Point, profile: Profile): number {
  const { observation } = point;
  if (point.profile !== profile || point.ms !== observation.ms) {
    [point.profile, point.ms] = [profile, observation.ms];
    point.correction = Math.log(observation.ms / rooflineMs(profile, observation));
  }
  return point.correction;
}

export class CostModel {
  /** Natural logarithms of outcome over prediction: for new steps, and for steps with a history. */
  readonly errors = { unseen: new Samples(ERRORS_KEPT), seen: new Samples(ERRORS_KEPT) };
  /** By kind of step, oldest first. */
  readonly #points = new Map<string, Point[]>();

  /** The latest of each kind of step, `most` in all. */
  observations(most: number): Observation[] {
    const share = Math.floor(most / this.#points.size);
    return [...this.#points.values()].flatMap((points) => points.slice(-share).map(({ observation }) => observation));
  }

  /** Keeps the object, so that its owner can update `ms` in place. */
  observe(observation: Observation, replaces = true): void {
    const { traits, family, sizes, flops } = observation;
    const points = this.#points.get(kindOf(traits)) ?? [];
    this.#points.set(kindOf(traits), points);
    const key = `${flops} ${sizes} ${traits}`;
    const earlier = points.findIndex((point) => point.observation.flops === flops && point.key === key);
    if (earlier >= 0 && !replaces) return;
    if (earlier >= 0 || points.length >= MAX_OBSERVATIONS_PER_KIND) points.splice(Math.max(earlier, 0), 1);
    points.push({
      observation,
      key,
      traits: hashOfText(traits),
      family: hashOfText(family),
      logSizes: logarithmsOf(sizes),
      profile: undefined,
      ms: Number.NaN,
      correction: Number.NaN,
    });
  }

  hasEvidence(workload: Workload): boolean {
    return this.#points.has(kindOf(workload.traits));
  }

  /** Fits a plane to the neighbours' log corrections, by weighted least squares, and reads it off at the step's sizes. */
  predictMs(profile: Profile, workload: Workload, family: string | undefined): number {
    const logSizes = logarithmsOf(workload.sizes);
    const traits = hashOfText(workload.traits);
    const familyHash = family === undefined ? undefined : hashOfText(family);
    const unknowns = logSizes.length + 1;
    const width = unknowns + 1;
    const normal = new Float64Array(unknowns * width);
    normal[0] = weightAt(ROOFLINE_DISTANCE);
    const terms = new Float64Array(width).fill(1);
    for (const point of this.#points.get(kindOf(workload.traits)) ?? []) {
      let distance = point.traits === traits ? 0 : OTHER_TRAITS_DISTANCE;
      if (familyHash !== undefined && point.family !== familyHash) distance += OTHER_FAMILY_DISTANCE;
      for (let axis = 0; axis < logSizes.length; axis++) {
        terms[axis + 1] = (point.logSizes[axis] ?? 0) - logSizes[axis];
        distance += terms[axis + 1] * terms[axis + 1];
      }
      const weight = weightAt(distance);
      if (weight < normal[0] / 1000) continue;
      terms[unknowns] = correctionOf(point, profile);
      for (let row = 0; row < unknowns; row++) {
        const weighted = weight * terms[row];
        for (let column = row; column < width; column++) normal[row * width + column] += weighted * terms[column];
      }
    }
    for (let row = 1; row < unknowns; row++) normal[row * width + row] += RIDGE * normal[0];
    return rooflineMs(profile, workload) * Math.exp(solveFirst(normal, unknowns));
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

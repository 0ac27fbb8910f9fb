/** Combines the partial results of several threads: by subgroup exchange where they share one, else in shared memory. */
import type { ReduceOp } from '../../graph/step.ts';
import type { ElementType, Memory } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { combine, type Partial } from '../reducer.ts';
import type { GpuTarget } from '../target.ts';
import { range, type Thread } from './grid.ts';
import { lanesOf } from './site.ts';

/** Results exchanged between two barriers: more takes fewer barriers and more shared memory. */
const RESULTS_PER_ROUND = 4;
/** Partial results that one thread reads in a round: more takes fewer rounds and more reads. */
const RADIX = 16;

/** Pairwise, which keeps both the chain of dependencies and the rounding error short. */
export function combineAll(op: ReduceOp, partials: readonly Partial[]): Partial {
  if (partials.length === 1) return partials[0];
  const half = partials.length >> 1;
  return combine(op, combineAll(op, partials.slice(0, half)), combineAll(op, partials.slice(half)));
}

/** One scalar partial result per lane. */
export function scalarsOf(partial: Partial): Partial[] {
  const parts = partial.map(lanesOf);
  return range(partial[0].lanes).map((lane) => parts.map((part) => part[lane]));
}

export interface TeamShape {
  /** A power of two, as is `spacing`. */
  readonly size: number;
  /** How far apart its members are in the workgroup. */
  readonly spacing: number;
}

/** `bytesPerResult` covers each type that the kernel's results have. */
export function teamSharedBytes(
  target: GpuTarget,
  workgroupSize: number,
  { size, spacing }: TeamShape,
  results: number,
  bytesPerResult: number,
): number {
  if (size === 1 || size * spacing <= target.subgroupSize) return 0;
  return workgroupSize * Math.min(results, RESULTS_PER_ROUND) * bytesPerResult;
}

export class Team {
  /** This thread's place in its team. */
  readonly member: Value;
  readonly size: number;
  readonly #thread: Thread;
  readonly #spacing: number;
  readonly #exchanges = new Map<string, Memory>();

  constructor(thread: Thread, { size, spacing }: TeamShape) {
    this.#thread = thread;
    this.size = size;
    this.#spacing = spacing;
    this.member = thread.id.div(spacing).rem(size);
  }

  /** Gives every member the team's result for each of its own. Every thread of the workgroup must call it. */
  combine(op: ReduceOp, partials: readonly Partial[]): Partial[] {
    if (this.size === 1) return [...partials];
    const { builder, target } = this.#thread;
    const end = this.#spacing * this.size;
    let results = partials.flatMap(scalarsOf);
    let distance = this.#spacing;
    for (; distance < Math.min(end, target.subgroupSize); distance *= 2) {
      const other = (partial: Partial): Partial => partial.map((part) => part.subgroupXor(distance));
      results = results.map((partial) => combine(op, partial, other(partial)));
    }
    for (; distance < end; distance *= RADIX)
      results = this.#exchange(op, results, distance, Math.min(RADIX, end / distance));
    const { lanes } = partials[0][0];
    return partials.map((partial, at) =>
      partial.map((_, part) => builder.pack(results.slice(at * lanes, (at + 1) * lanes).map((result) => result[part]))),
    );
  }

  /** Combines the results of `count` threads that are `distance` apart, in the same order on each. */
  #exchange(op: ReduceOp, partials: readonly Partial[], distance: number, count: number): Partial[] {
    const { builder, id, workgroupSize } = this.#thread;
    const first = id.sub(id.div(distance).rem(count).mul(distance));
    const perRound = Math.min(partials.length, RESULTS_PER_ROUND);
    const memories = partials[0].map(({ type }, part) => {
      const key = `${type} ${part}`;
      const memory = this.#exchanges.get(key) ?? builder.shared(type as ElementType, workgroupSize * perRound);
      this.#exchanges.set(key, memory);
      return memory;
    });
    const results: Partial[] = [];
    for (let start = 0; start < partials.length; start += perRound) {
      const round = partials.slice(start, start + perRound);
      round.forEach((partial, slot) => {
        for (const [part, memory] of memories.entries())
          builder.store(memory, id, partial[part], { offset: slot * workgroupSize });
      });
      builder.barrier();
      for (const slot of round.keys()) {
        const read = (other: number): Partial =>
          memories.map((memory) => builder.load(memory, first, { offset: slot * workgroupSize + other * distance }));
        results.push(combineAll(op, range(count).map(read)));
      }
      builder.barrier();
    }
    return results;
  }
}

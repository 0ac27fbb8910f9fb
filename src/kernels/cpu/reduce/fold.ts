/**
 * Loops that reduce. Each trip combines a few vectors as a tree, so one running result is enough to hide latency.
 *
 * A float sum that adds n values in a row can be off by n units of roundoff. So long loops nest, each level adding at
 * most `CHAIN` results of the level below: the error then grows with the logarithm of the length.
 */
import type { ReduceOp } from '../../../graph/step.ts';
import type { Value } from '../../../ir/value.ts';
import { combine, identityOf, type Partial, tracksPosition } from '../../reducer.ts';
import { laneNumbers } from '../access.ts';
import { exchange } from '../shuffles.ts';
import type { Interval } from '../tasks.ts';

const CHAIN = 32;

/** How many loops to nest for a float sum of this many trips. The outermost may run to twice the chain. */
export function levelsFor(trips: number): number {
  let levels = 1;
  while (2 * CHAIN ** levels < trips) levels++;
  return levels;
}

export interface Reducer {
  readonly op: ReduceOp;
  readonly identity: Partial;
  /** Whether each lane meets its positions in increasing order, so that ties need no test. */
  readonly ordered: boolean;
  /** For `max` and `min`: whether each lane holds four bytes. */
  readonly onBytes?: boolean;
}

type Rule = Omit<Reducer, 'identity'>;

function merge({ op, ordered, onBytes }: Rule, earlier: Partial, later: Partial): Partial {
  if (onBytes) return [earlier[0].bytewise(op === 'max' ? 'maxBytes' : 'minBytes', later[0])];
  if (!ordered || !tracksPosition(op)) return combine(op, earlier, later);
  const [x, y] = [earlier[0], later[0]];
  if (x.type === 'i32') {
    // Integers have one comparison, and their extreme is cheaper than a choice.
    const [best, wins] = op === 'argmax' ? [x.max(y), y.gt(x)] : [x.min(y), y.lt(x)];
    return [best, wins.select(later[1], earlier[1])];
  }
  const keeps = (op === 'argmax' ? y.le(x) : y.ge(x)).or(x.isNaN());
  return [keeps.select(x, y), keeps.select(earlier[1], later[1])];
}

export function mergeAll(reducer: Reducer, partials: readonly Partial[]): Partial {
  if (partials.length === 1) return partials[0];
  const half = Math.ceil(partials.length / 2);
  return merge(reducer, mergeAll(reducer, partials.slice(0, half)), mergeAll(reducer, partials.slice(half)));
}

/** Leaves the reduction of all lanes in every lane. */
export function mergeLanes(op: ReduceOp, partial: Partial, onBytes = false): Partial {
  const [values, positions] = partial;
  if (tracksPosition(op)) {
    // Finding the best value first, and then its lowest position, takes fewer steps than comparing pairs.
    const [best] = mergeLanes(op === 'argmax' ? 'max' : 'min', [values]);
    const isBest = values.type === 'i32' ? values.eq(best) : values.eq(best).or(values.isNaN());
    return [best, ...mergeLanes('min', [isBest.select(positions, identityOf(op, 'i32')[1])])];
  }
  const rule = { op, ordered: false, onBytes };
  let result = values;
  for (let distance = values.lanes / 2; distance >= 1; distance /= 2)
    [result] = merge(rule, [result], [exchange(result, distance)]);
  for (const bits of onBytes ? [16, 8] : [])
    [result] = merge(rule, [result], [result.shiftLeft(bits).or(result.shiftRightUnsigned(32 - bits))]);
  return [result];
}

interface FoldPlan {
  /** Elements per vector along the folded axis: 1 where lanes run along another. */
  readonly step: number;
  readonly unroll: number;
  readonly levels: number;
  /** Independent results that are computed side by side. */
  readonly width: number;
}

/** Gives the `width` results over `count` consecutive vectors from `at`. */
type Producer = (at: Value, count: number) => readonly Partial[];

export function fold(reducer: Reducer, { start, end }: Interval, plan: FoldPlan, produce: Producer): Partial[] {
  const { builder } = start;
  const { step, unroll, levels, width } = plan;
  const accumulate = (loops: (add: (partials: readonly Partial[]) => void) => void): Partial[] => {
    const totals = Array.from({ length: width }, () => reducer.identity.map((part) => builder.variable(part)));
    loops((partials) =>
      totals.forEach((total, column) => {
        for (const [part, value] of merge(reducer, total, partials[column]).entries()) total[part].set(value);
      }),
    );
    return totals;
  };
  const nest = (from: Value, to: Value, level: number, add: (partials: readonly Partial[]) => void): void => {
    const stride = step * unroll * CHAIN ** level;
    builder.loop(from, to, stride, (at) =>
      add(
        level === 0 ? produce(at, unroll) : accumulate((inner) => nest(at, at.add(stride).min(to), level - 1, inner)),
      ),
    );
  };
  return accumulate((add) => {
    const rest = end.sub(end.sub(start).rem(step * unroll));
    nest(start, rest, levels - 1, add);
    if (step * unroll === 1) return;
    builder.loop(rest, end, step, (next) => {
      const at = step > 1 ? next.min(end.sub(step)) : next;
      const partials = produce(at, 1);
      if (step === 1 || reducer.op !== 'sum') return add(partials);
      // The last vector overlaps the one before, which only a sum would notice.
      const isRepeat = laneNumbers(builder, step).lt(next.sub(at).convert('i32'));
      add(partials.map(([value]) => [isRepeat.select(0, value)]));
    });
  });
}

/** What each reduction does with two partial results. Schedules decide the order. */
import type { DType } from '../core/dtype.ts';
import type { ReduceOp } from '../graph/step.ts';
import type { Value } from '../ir/value.ts';
import { ELEMENTWISE } from '../ops/elementwise.ts';
import { REGISTER_TYPE } from '../ops/storage.ts';

/** A partial result: [value], or [value, i32 position] for `argmax` and `argmin`. Its last part is the answer. */
export type Partial = readonly Value[];

const NO_POSITION = 2 ** 31 - 1;

export function tracksPosition(op: ReduceOp): boolean {
  return op === 'argmax' || op === 'argmin';
}

/** The parts of the partial result that changes nothing, when reducing elements of `dtype`. */
export function identityOf(op: ReduceOp, dtype: DType): number[] {
  if (op === 'sum') return [0];
  const isInteger = REGISTER_TYPE[dtype] === 'i32';
  const lowest = isInteger ? (dtype === 'i32' ? -(2 ** 31) : 0) : -Infinity;
  const worst = op === 'max' || op === 'argmax' ? lowest : isInteger ? 2 ** 31 - 1 : Infinity;
  return tracksPosition(op) ? [worst, NO_POSITION] : [worst];
}

/** Commutative, ties included, so partial results may meet in any order. */
export function combine(op: ReduceOp, a: Partial, b: Partial): Partial {
  const [x, y] = [a[0], b[0]];
  if (op === 'sum') return [x.add(y)];
  if (!tracksPosition(op)) return [ELEMENTWISE[op === 'max' ? 'maximum' : 'minimum'].formula(x, y)];
  const earlier = b[1].lt(a[1]);
  let wins = (op === 'argmax' ? y.gt(x) : y.lt(x)).or(y.eq(x).and(earlier));
  if (x.type !== 'i32') {
    const xIsNumber = x.isNaN().not();
    wins = wins.and(xIsNumber).or(y.isNaN().and(xIsNumber.or(earlier)));
  }
  return [wins.select(y, x), wins.select(b[1], a[1])];
}

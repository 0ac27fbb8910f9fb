/** Every elementwise operation, once: its dtype rule, its cost and its formula in IR. */
import { type DType, isFloat } from '../core/dtype.ts';
import { elu, erf, gelu, geluTanh, leakyRelu, sigmoid, silu, softplus, tanh } from '../ir/maths/activations.ts';
import { exp } from '../ir/maths/exponential.ts';
import { log } from '../ir/maths/logarithm.ts';
import { pow } from '../ir/maths/power.ts';
import { normal, uniform } from '../ir/maths/random.ts';
import { cos, sin } from '../ir/maths/trigonometry.ts';
import type { Value } from '../ir/value.ts';
import { alreadyNarrow, narrow, REGISTER_TYPE } from './storage.ts';

export interface Elementwise {
  /**
   * - `same`: operands are promoted to one dtype, which the result has. `number` is the same, but refuses bools.
   * - `float`: as `same`, but integers become f32 first.
   * - `compare`: operands are promoted to one dtype, and the result is bool.
   * - `logic`: operands become bool.
   * - `own`: the caller sets the dtypes.
   */
  readonly rule: 'same' | 'number' | 'float' | 'compare' | 'logic' | 'own';
  /** Roughly how many vector instructions it takes, for the cost model and for deciding what to recompute. */
  readonly cost: number;
  /** Whether the dtype of its operands holds its result, so that there is nothing to round. */
  readonly exact?: boolean;
  /** Takes one parameter per operand. It may return a mask, or a value wider than the result's dtype. */
  readonly formula: (...operands: Value[]) => Value;
}

const isInteger = (x: Value): boolean => x.type === 'i32';
const maximum = (x: Value, y: Value): Value => (isInteger(x) ? x.max(y) : x.maxNaN(y));
const minimum = (x: Value, y: Value): Value => (isInteger(x) ? x.min(y) : x.minNaN(y));

export const ELEMENTWISE = {
  add: { rule: 'same', cost: 1, formula: (x, y) => x.add(y) },
  sub: { rule: 'number', cost: 1, formula: (x, y) => x.sub(y) },
  mul: { rule: 'same', cost: 1, formula: (x, y) => x.mul(y) },
  div: { rule: 'float', cost: 4, formula: (x, y) => x.div(y) },
  maximum: { rule: 'same', cost: 2, exact: true, formula: maximum },
  minimum: { rule: 'same', cost: 2, exact: true, formula: minimum },
  eq: { rule: 'compare', cost: 1, formula: (x, y) => x.eq(y) },
  ne: { rule: 'compare', cost: 1, formula: (x, y) => x.ne(y) },
  lt: { rule: 'compare', cost: 1, formula: (x, y) => x.lt(y) },
  le: { rule: 'compare', cost: 1, formula: (x, y) => x.le(y) },
  gt: { rule: 'compare', cost: 1, formula: (x, y) => x.gt(y) },
  ge: { rule: 'compare', cost: 1, formula: (x, y) => x.ge(y) },
  and: { rule: 'logic', cost: 1, formula: (x, y) => x.and(y) },
  or: { rule: 'logic', cost: 1, formula: (x, y) => x.or(y) },
  not: { rule: 'logic', cost: 1, formula: (x) => x.xor(1) },
  where: { rule: 'own', cost: 2, exact: true, formula: (mask, x, y) => mask.ne(0).select(x, y) },
  cast: { rule: 'own', cost: 2, formula: (x) => x },
  neg: { rule: 'number', cost: 1, formula: (x) => x.neg() },
  abs: { rule: 'same', cost: 1, exact: true, formula: (x) => x.abs() },
  floor: { rule: 'same', cost: 1, exact: true, formula: (x) => (isInteger(x) ? x : x.floor()) },
  round: { rule: 'same', cost: 1, exact: true, formula: (x) => (isInteger(x) ? x : x.round()) },
  reciprocal: { rule: 'float', cost: 4, formula: (x) => x.like(1).div(x) },
  sqrt: { rule: 'float', cost: 4, formula: (x) => x.sqrt() },
  relu: { rule: 'same', cost: 2, exact: true, formula: (x) => maximum(x, x.like(0)) },
  exp: { rule: 'float', cost: 14, formula: exp },
  log: { rule: 'float', cost: 20, formula: log },
  sin: { rule: 'float', cost: 26, formula: sin },
  cos: { rule: 'float', cost: 24, formula: cos },
  erf: { rule: 'float', cost: 28, formula: erf },
  tanh: { rule: 'float', cost: 23, formula: tanh },
  sigmoid: { rule: 'float', cost: 19, formula: sigmoid },
  silu: { rule: 'float', cost: 19, formula: silu },
  softplus: { rule: 'float', cost: 30, formula: softplus },
  gelu: { rule: 'float', cost: 19, formula: gelu },
  geluTanh: { rule: 'float', cost: 22, formula: geluTanh },
  elu: { rule: 'float', cost: 18, formula: elu },
  leakyRelu: { rule: 'float', cost: 3, formula: leakyRelu },
  pow: { rule: 'number', cost: 64, formula: pow },
  uniform: { rule: 'own', cost: 110, formula: uniform },
  normal: { rule: 'own', cost: 150, formula: normal },
} as const satisfies Record<string, Elementwise>;

export type ElementwiseOp = keyof typeof ELEMENTWISE;

/** Truncates and saturates; NaN gives 0. */
function toInteger(x: Value, low: number, high: number): Value {
  if (isInteger(x)) return x.max(low).min(high);
  const inRange = x.max(low).convert('i32');
  return x.isNaN().select(0, x.ge(high).select(high, inRange));
}

function cast(x: Value, from: DType, to: DType): Value {
  if (to === 'bool') return isInteger(x) ? x.ne(0) : x.ne(0).or(x.isNaN());
  if (to === 'u8') return toInteger(x, 0, 255);
  if (to === 'i32' && isFloat(from)) return toInteger(x, -(2 ** 31), 2 ** 31 - 1);
  return x.convert(REGISTER_TYPE[to]);
}

/** Generates `op`. `from` is the dtype of its last operand and `to` that of its result. */
export function applyElementwise(op: ElementwiseOp, operands: readonly Value[], from: DType, to: DType): Value {
  const { formula, exact }: Elementwise = ELEMENTWISE[op];
  const result = op === 'cast' ? cast(operands[0], from, to) : formula(...operands);
  if (result.type === 'bool') return result.select(result.builder.constant('i32', 1), 0);
  if (exact) return alreadyNarrow(result, to);
  return op === 'add' && to === 'bool' ? result.min(1) : narrow(result, to);
}

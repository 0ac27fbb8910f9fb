/** Elementwise operations, each with the bound that the documentation promises for it. */
import {
  asFloat,
  blank,
  convert,
  type Dense,
  gap,
  ifFinite,
  isFloat,
  likeBound,
  promote,
  put,
  roundToEven,
  ulp,
} from './dense.ts';
import { broadcastShape, broadcastTo } from './views.ts';

/** For x ≥ 1, by its continued fraction. */
function erfc(x: number) {
  let fraction = x;
  for (let term = Math.ceil(12 + 250 / (x * x)); term > 0; term--) fraction = x + term / 2 / fraction;
  return Math.exp(-x * x) / Math.sqrt(Math.PI) / fraction;
}

export function erf(x: number) {
  if (Math.abs(x) >= 1) return Math.sign(x) * (1 - erfc(Math.abs(x)));
  let series = 0;
  for (let term = 20; term > 0; term--) series = ((-x * x) / term) * (1 / (2 * term + 1) + series);
  return (x + x * series) * 1.1283791670955126;
}

const sigmoid = (x: number) => (x < 0 ? Math.exp(x) / (1 + Math.exp(x)) : 1 / (1 + Math.exp(-x)));

function integerPower(x: number, y: number) {
  if (y < 0) return Math.abs(x) === 1 ? x ** y : 0;
  if (y === 0) return 1;
  const root = integerPower(x, y >> 1);
  return Math.imul(Math.imul(root, root), y & 1 ? x : 1);
}

/** In f64 the oracle has rounding errors of its own, of up to two ulp. */
const fourUlp = (y: number, dtype: string) => (dtype === 'f64' ? 6 : 4) * ulp(y, dtype);
const millionth = (y: number, dtype: string) => likeBound(1e-6, dtype) * Math.max(Math.abs(y), 1);

interface Rule {
  value: (x: number, y: number) => number;
  onIntegers?: (x: number, y: number) => number;
  /** Without one, the result is exact. */
  bound?: (y: number, dtype: string) => number;
  kind?: 'float' | 'compare' | 'logic';
  /** The steepest slope of a function that is not monotonic. */
  slope?: number;
}

const precise = (value: Rule['value']): Rule => ({ value, bound: fourUlp, kind: 'float' });
const ordinary = (value: Rule['value'], slope?: number): Rule => ({ value, bound: millionth, kind: 'float', slope });
const test = (holds, kind: Rule['kind'] = 'compare'): Rule => ({ value: (x, y) => Number(holds(x, y)), kind });

export const RULES: Record<string, Rule> = {
  add: { value: (x, y) => x + y, bound: ulp },
  sub: { value: (x, y) => x - y, bound: ulp },
  mul: { value: (x, y) => x * y, onIntegers: Math.imul, bound: ulp },
  div: precise((x, y) => x / y),
  pow: {
    value: (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y),
    onIntegers: integerPower,
    bound: millionth,
  },
  maximum: { value: Math.max },
  minimum: { value: Math.min },
  eq: test((x, y) => x === y),
  ne: test((x, y) => x !== y),
  lt: test((x, y) => x < y),
  le: test((x, y) => x <= y),
  gt: test((x, y) => x > y),
  ge: test((x, y) => x >= y),
  and: test((x, y) => x !== 0 && y !== 0, 'logic'),
  or: test((x, y) => x !== 0 || y !== 0, 'logic'),
  not: test((x) => x === 0, 'logic'),
  neg: { value: (x) => -x },
  abs: { value: Math.abs },
  floor: { value: Math.floor },
  round: { value: roundToEven },
  relu: { value: (x) => Math.max(x, 0) },
  sqrt: precise(Math.sqrt),
  exp: precise(Math.exp),
  log: precise(Math.log),
  tanh: precise(Math.tanh),
  sigmoid: precise(sigmoid),
  erf: precise(erf),
  sin: ordinary(Math.sin, 1),
  cos: ordinary(Math.cos, 1),
  silu: ordinary((x) => x * sigmoid(x), 1.1),
  softplus: ordinary((x) => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)))),
  elu: ordinary((x) => (x > 0 ? x : Math.expm1(x))),
  gelu: ordinary((x) => x * (0.5 + 0.5 * erf(x / Math.SQRT2)), 1.13),
  geluTanh: ordinary((x) => x * sigmoid(2 * Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3)), 1.13),
  leakyRelu: ordinary((x, slope) => (x > 0 ? x : x * slope)),
};

/** How far `value` moves as its operands move within their errors. Being monotonic, it moves most at a corner. */
function spread(value: Rule['value'], x: number, dx: number, y: number, dy: number) {
  if (dx === 0 && dy === 0) return 0;
  if (!Number.isFinite(dx + dy)) return Infinity;
  const moved = (i: number, j: number) => gap(value(x + i * dx, y + j * dy), value(x, y));
  return Math.max(moved(1, 1), moved(1, -1), moved(-1, 1), moved(-1, -1));
}

export function cast(x: Dense, dtype: string): Dense {
  if (x.dtype === dtype) return x;
  const result = blank(x.shape, dtype);
  const converted = (value: number) => convert(value, dtype);
  x.values.forEach((value, at) => {
    result.values[at] = converted(value);
    result.errors[at] = spread(converted, value, x.errors[at], 0, 0);
  });
  return result;
}

/** A number takes the dtype of the tensor beside it, unless that is an integer type that cannot hold it. */
export function operandFor(operand: Dense | number, beside: string): Dense {
  if (typeof operand !== 'number') return operand;
  const own = beside === 'bool' ? 'i32' : beside;
  const result = blank([], isFloat(own) || convert(operand, own) === operand ? own : 'f32');
  // Beside a half it keeps the precision of f32, as in PyTorch.
  result.values[0] = convert(operand, result.dtype.endsWith('16') ? 'f32' : result.dtype);
  return result;
}

export function elementwise(name: string, first: Dense, operand: Dense | number = first): Dense {
  const { kind, bound, slope, ...rule } = RULES[name];
  const second = operandFor(operand, kind === 'float' ? asFloat(first.dtype) : first.dtype);
  const promoted = promote(first.dtype, second.dtype);
  const dtype = kind === 'logic' ? 'bool' : kind === 'float' ? asFloat(promoted) : promoted;
  const shape = broadcastShape(first.shape, second.shape);
  const [x, y] = [first, second].map((each) => broadcastTo(cast(each, dtype), shape));
  const result = blank(shape, kind === 'compare' ? 'bool' : dtype);
  const float = isFloat(dtype);
  const value = (!float && rule.onIntegers) || rule.value;
  for (let at = 0; at < result.values.length; at++) {
    const exact = value(x.values[at], y.values[at]);
    const carried = slope
      ? slope * x.errors[at]
      : spread(value, x.values[at], x.errors[at], y.values[at], y.errors[at]);
    put(result, at, exact, carried + (bound && float ? ifFinite(exact, bound(Math.abs(exact) + carried, dtype)) : 0));
  }
  return result;
}

export function where(condition: Dense, ifTrue: Dense, ifFalse: Dense): Dense {
  const dtype = promote(ifTrue.dtype, ifFalse.dtype);
  const shape = broadcastShape(condition.shape, ifTrue.shape, ifFalse.shape);
  const [mask, x, y] = [condition, cast(ifTrue, dtype), cast(ifFalse, dtype)].map((each) => broadcastTo(each, shape));
  const result = blank(shape, dtype);
  mask.values.forEach((holds, at) => {
    const chosen = holds !== 0 ? x : y;
    result.values[at] = chosen.values[at];
    result.errors[at] = mask.errors[at] === 0 ? chosen.errors[at] : Infinity;
  });
  return result;
}

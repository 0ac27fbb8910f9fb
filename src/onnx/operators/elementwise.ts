import { isFloat, isHalf } from '../../core/dtype.ts';
import { ModelError } from '../../core/errors.ts';
import { dtypeOf, STORED_BYTES, type StoredType } from '../../formats/elements.ts';
import { describeRefusedType, ELEMENT_TYPES } from '../../formats/onnx/proto.ts';
import type { Tensor } from '../../runtime/tensor.ts';
import { type Element, HostArray, widestType } from '../host-array.ts';
import type { Library } from '../library.ts';
import type { Call, Operator, Operators } from './operator.ts';

/** JavaScript's operators work alike on two numbers and on two bigints, which the types cannot say. */
type HostFormula = (...elements: number[]) => Element | boolean;
type Binary = (x: Tensor, y: Tensor | number, library: Library) => Tensor;

const I32_MAX = 2 ** 31 - 1;
const HARD_SWISH_SLOPE = 1 / 6;

/** Halves are left to tensors, which round them. Rounding a double to f32 gives what f32 arithmetic would. */
function folding(formula: HostFormula | undefined, type?: StoredType): Operator['fold'] {
  return (inputs) =>
    formula && inputs.every(({ dtype }) => !isHalf(dtype) && isFloat(dtype) === isFloat(inputs[0].dtype))
      ? HostArray.combine(inputs, type ?? widestType(inputs), formula as (...elements: Element[]) => Element)
      : undefined;
}

function unary(apply: (x: Tensor) => Tensor, formula?: HostFormula): Operator {
  return { inputs: [1, 1], fold: folding(formula), run: (call) => apply(call.tensor(0)) };
}

function activation(attributes: readonly string[], apply: (x: Tensor, call: Call) => Tensor): Operator {
  return { inputs: [1, 1], attributes, run: (call) => apply(call.tensor(0), call) };
}

function binary(apply: Binary, formula?: HostFormula, type?: StoredType): Operator {
  return {
    inputs: [2, 2],
    fold: folding(formula, type),
    run: (call) => apply(call.tensor(0), call.operand(1, call.value(0)), call.library),
  };
}

function chain(call: Call, apply: Binary): Tensor {
  let result = call.tensor(0);
  for (let input = 1; input < call.values.length; input++) {
    result = apply(result, call.operand(input, result), call.library);
  }
  return result;
}

function variadic(apply: Binary, formula: (x: number, y: number) => number): Operator {
  return {
    inputs: [1, Infinity],
    fold: folding((...elements) => elements.reduce((x, y) => formula(x, y))),
    run: (call) => chain(call, apply),
  };
}

/**
 * Integer division towards zero, exact on every device. An f32 quotient is off by at most 2^-22 of itself, so the
 * remainder that it leaves divides again to within one, which a last step mends.
 */
export function divideIntegers(x: Tensor, y: Tensor | number, library: Library): Tensor {
  const dividend = x.cast('i32');
  const divisor = typeof y === 'number' ? library.full([], y, 'i32') : y.cast('i32');
  // Shrunk so that the product below never passes the dividend, and so never overflows.
  const estimate = (part: Tensor): Tensor =>
    part
      .div(divisor)
      .mul(1 - 2 ** -20)
      .cast('i32');
  const rough = estimate(dividend);
  const close = rough.add(estimate(dividend.sub(rough.mul(divisor))));
  const rest = dividend.sub(close.mul(divisor));
  // Magnitudes are compared as negatives, since −2^31 has no positive twin.
  const isShort = rest.minimum(rest.neg()).le(divisor.minimum(divisor.neg()));
  const step = rest.clip(-1, 1).mul(divisor.clip(-1, 1));
  return close.add(step.mul(isShort.cast('i32'))).cast(x.dtype);
}

function divideOnHost(x: number, y: number): number {
  if (typeof y === 'bigint' && y === 0n) throw new ModelError('an integer is divided by zero');
  return x / y;
}

/** With the divisor's sign, as in Python. */
function remainder(x: Tensor, y: Tensor | number, library: Library): Tensor {
  if (isFloat(x.dtype)) throw new ModelError('only integers are supported');
  const divisor = typeof y === 'number' ? library.full([], y, x.dtype) : y;
  const rest = x.sub(divideIntegers(x, divisor, library).mul(divisor));
  return library.where(rest.ne(0).and(rest.lt(0).ne(divisor.lt(0))), rest.add(divisor), rest);
}

function remainderOnHost(x: number, y: number): number {
  const rest = x - divideOnHost(x, y) * y;
  return rest && rest < 0 !== y < 0 ? rest + y : rest;
}

/** The result has the base's type, whatever the exponent's. */
function power(base: Tensor, exponent: Tensor | number): Tensor {
  return base.pow(exponent).cast(base.dtype);
}

function clip(call: Call): Tensor {
  let x = call.tensor(0);
  for (const [name, input, method] of [
    ['min', 1, 'maximum'],
    ['max', 2, 'minimum'],
  ] as const) {
    const bound = call.values[input];
    if (call.has(name)) x = x[method](call.number(name));
    // Exporters write the ends of int64 for "no bound".
    else if (bound instanceof HostArray && x.dtype === 'i32' && bound.values.length === 1) {
      x = x[method](Math.min(Math.max(bound.numbers[0], -I32_MAX - 1), I32_MAX));
    } else if (bound) x = x[method](call.operand(input, x));
  }
  return x;
}

/** Between integers ONNX keeps the low bits, where `Tensor.cast` saturates. */
function castTo(x: Tensor, type: StoredType): Tensor {
  const dtype = dtypeOf(type);
  if (isFloat(dtype) || dtype === 'bool' || STORED_BYTES[type] > 2 || x.dtype === 'bool' || x.dtype === type) {
    return x.cast(dtype);
  }
  // Multiplying wraps the high bits away, and what is left divides exactly in f32.
  const modulus = 2 ** (8 * STORED_BYTES[type]);
  const shift = 2 ** 32 / modulus;
  const signed = x.cast('i32').mul(shift).div(shift).round().cast('i32');
  return type.startsWith('i') ? signed : signed.add(signed.lt(0).cast('i32').mul(modulus)).cast(dtype);
}

function castType(call: Call): StoredType {
  return ELEMENT_TYPES.get(call.number('to')) as StoredType;
}

function hardSigmoid(x: Tensor, slope: number, offset: number): Tensor {
  return x.mul(slope).add(offset).clip(0, 1);
}

const greater = (x: number, y: number): number => (x > y || Number.isNaN(x) ? x : y);
const lesser = (x: number, y: number): number => (x < y || Number.isNaN(x) ? x : y);
/** These only matter for 8-bit floats. */
const CAST_ATTRIBUTES = ['saturate', 'round_mode'];

// biome-ignore format: a table reads best with one operator on each line
export const ELEMENTWISE_OPERATORS: Operators = {
  Abs: unary((x) => x.abs(), (x) => (typeof x === 'number' ? Math.abs(x) : greater(x, -x))),
  Ceil: unary((x) => x.neg().floor().neg()),
  Cos: unary((x) => x.cos()),
  Erf: unary((x) => x.erf().cast(x.dtype)),
  Exp: unary((x) => x.exp()),
  Floor: unary((x) => x.floor(), (x) => Math.floor(Number(x))),
  HardSwish: unary((x) => x.mul(hardSigmoid(x, HARD_SWISH_SLOPE, 0.5))),
  IsNaN: unary((x) => x.ne(x)),
  Log: unary((x) => x.log()),
  Neg: unary((x) => x.neg(), (x) => -x),
  Not: unary((x) => x.not(), (x) => !x),
  Relu: unary((x) => x.relu()),
  Round: unary((x) => x.round()),
  Sigmoid: unary((x) => x.sigmoid()),
  Sin: unary((x) => x.sin()),
  Softplus: unary((x) => x.softplus()),
  Sqrt: unary((x) => x.sqrt(), (x) => Math.sqrt(Number(x))),
  Tanh: unary((x) => x.tanh()),
  Reciprocal: activation([], (x, call) => call.library.full([], 1, x.dtype).div(x)),
  Elu: activation(['alpha'], (x, call) => x.elu(call.number('alpha', 1))),
  Gelu: activation(['approximate'], (x, call) => x.gelu({ approximate: call.choice('approximate', ['none', 'tanh']) })),
  HardSigmoid: activation(['alpha', 'beta'], (x, call) => hardSigmoid(x, call.number('alpha', 0.2), call.number('beta', 0.5))),
  LeakyRelu: activation(['alpha'], (x, call) => x.leakyRelu(call.number('alpha', 0.01))),

  Add: binary((x, y) => x.add(y), (x, y) => x + y),
  Sub: binary((x, y) => x.sub(y), (x, y) => x - y),
  Mul: binary((x, y) => x.mul(y), (x, y) => x * y),
  Div: binary((x, y, library) => (isFloat(x.dtype) ? x.div(y) : divideIntegers(x, y, library)), divideOnHost),
  Pow: binary(power),
  PRelu: binary((x, slope, library) => library.where(x.lt(0), x.mul(slope), x)),
  And: binary((x, y) => x.and(y), (x, y) => x && y),
  Or: binary((x, y) => x.or(y), (x, y) => x || y),
  Xor: binary((x, y) => x.ne(y), (x, y) => x !== y),
  Equal: binary((x, y) => x.eq(y), (x, y) => x === y, 'bool'),
  Greater: binary((x, y) => x.gt(y), (x, y) => x > y, 'bool'),
  GreaterOrEqual: binary((x, y) => x.ge(y), (x, y) => x >= y, 'bool'),
  Less: binary((x, y) => x.lt(y), (x, y) => x < y, 'bool'),
  LessOrEqual: binary((x, y) => x.le(y), (x, y) => x <= y, 'bool'),

  Max: variadic((x, y) => x.maximum(y), greater),
  Min: variadic((x, y) => x.minimum(y), lesser),
  Sum: { inputs: [1, Infinity], run: (call) => chain(call, (x, y) => x.add(y)) },
  Mean: { inputs: [1, Infinity], run: (call) => chain(call, (x, y) => x.add(y)).div(call.values.length) },

  Mod: {
    ...binary(remainder),
    attributes: ['fmod'],
    refuse: (node) => (node.flag('fmod') ? 'with fmod' : undefined),
    fold: (inputs, call) => (isFloat(inputs[0].dtype) ? undefined : folding(remainderOnHost)?.(inputs, call)),
  },
  Clip: { inputs: [1, 3], attributes: ['min', 'max'], run: clip },
  Where: {
    inputs: [3, 3],
    fold: (inputs) => HostArray.combine(inputs, widestType(inputs.slice(1)), (mask, x, y) => (mask ? x : y)),
    run: (call) => call.library.where(call.tensor(0), call.tensor(1), call.tensor(2)),
  },
  Cast: {
    inputs: [1, 1],
    attributes: ['to', ...CAST_ATTRIBUTES],
    refuse: (node) => (ELEMENT_TYPES.has(node.number('to')) ? undefined : `to ${describeRefusedType(node.number('to'))}`),
    fold: ([x], call) => (isHalf(dtypeOf(castType(call))) ? undefined : HostArray.of(castType(call), x.shape, x.values)),
    run: (call) => castTo(call.tensor(0), castType(call)),
  },
  CastLike: { inputs: [2, 2], attributes: CAST_ATTRIBUTES, run: (call) => castTo(call.tensor(0), call.value(1).dtype) },
};

/** Elementwise nodes: promotion, broadcasting and JavaScript numbers as operands. */
import { DTYPES, type DType, isFloat, isHalf, promote } from '../../core/dtype.ts';
import { ArgumentError, DTypeError, ShapeError } from '../../core/errors.ts';
import { broadcastShapes, checkShape, formatShape, type Shape } from '../../core/shape.ts';
import { MOST_MULTIPLIED } from '../../ir/maths/power.ts';
import { ELEMENTWISE, type ElementwiseOp } from '../../ops/elementwise.ts';
import { labelled, Node } from '../node.ts';
import { ELEMENTWISE_OPERATIONS, SCALAR } from '../operation.ts';

export type Operand = Node | number;

const INTEGER_RANGE: Partial<Record<DType, readonly [number, number]>> = {
  u8: [0, 255],
  i32: [-(2 ** 31), 2 ** 31 - 1],
};

export function checkDType<D extends DType>(op: string, dtype: D): D {
  if (DTYPES.includes(dtype)) return dtype;
  throw new DTypeError(`${op}: unknown dtype ${String(dtype)}; the dtypes are ${DTYPES.join(', ')}`);
}

export function checkNumber(op: string, name: string, value: number): number {
  if (typeof value === 'number') return value;
  throw new ArgumentError(`${op}: ${name} must be a number, not ${typeof value}`);
}

/** What a cast from f64 gives, for every dtype but the halves. */
export function castNumber(value: number, dtype: DType): number {
  if (dtype === 'f64') return value;
  if (dtype === 'bool') return Number(value !== 0);
  const range = INTEGER_RANGE[dtype];
  return range ? Math.min(Math.max(value, range[0]), range[1]) | 0 : Math.fround(value);
}

export function scalar(value: number, dtype: DType, shape: Shape = []): Node {
  if (isHalf(dtype)) return cast(scalar(value, 'f32', shape), dtype);
  const node = new Node(SCALAR, [], shape, dtype);
  node.value = castNumber(value, dtype);
  return node;
}

export function cast(x: Node, dtype: DType): Node {
  return x.dtype === dtype ? x : new Node(ELEMENTWISE_OPERATIONS.cast, [x], x.shape, dtype);
}

export function floatOf(dtype: DType): DType {
  return isFloat(dtype) ? dtype : 'f32';
}

/** The dtype that sums and composites of `dtype` are computed in. */
export function wideFloatOf(dtype: DType): DType {
  return dtype === 'f64' ? dtype : 'f32';
}

function dtypeWithNumber(dtype: DType, value: number): DType {
  if (isFloat(dtype)) return dtype;
  const integer = dtype === 'bool' ? 'i32' : dtype;
  return castNumber(value, integer) === value ? integer : 'f32';
}

function commonDType(x: Operand, y: Operand): DType {
  if (typeof y === 'number') return typeof x === 'number' ? 'f32' : dtypeWithNumber(x.dtype, y);
  return typeof x === 'number' ? dtypeWithNumber(y.dtype, x) : promote(x.dtype, y.dtype);
}

function toNode(x: Operand, dtype: DType): Node {
  return typeof x === 'number' ? scalar(x, dtype) : cast(x, dtype);
}

function operandDType(op: ElementwiseOp, dtype: DType): DType {
  const { rule } = ELEMENTWISE[op];
  if (rule === 'number' && dtype === 'bool') throw new DTypeError(`${op}: not defined on bool; cast to a number first`);
  return rule === 'float' ? floatOf(dtype) : rule === 'logic' ? 'bool' : dtype;
}

/** A node over inputs that already have the right dtypes. */
export function apply(op: ElementwiseOp, inputs: readonly Node[], dtype: DType): Node {
  let { shape } = inputs[0];
  for (let index = 1; index < inputs.length; index++) {
    const other = inputs[index].shape;
    const joint = broadcastShapes(shape, other);
    if (!joint) {
      const shapes = inputs.map((input) => formatShape(input.shape)).join(' and ');
      throw new ShapeError(`${op}: shapes ${shapes} cannot be broadcast together`);
    }
    shape = joint === shape || joint === other ? joint : checkShape(op, joint);
  }
  return new Node(ELEMENTWISE_OPERATIONS[op], inputs, shape, dtype);
}

export function unary(op: ElementwiseOp, x: Node): Node {
  const dtype = operandDType(op, x.dtype);
  return apply(op, [cast(x, dtype)], dtype);
}

export function binary(op: ElementwiseOp, x: Node, y: Operand): Node {
  const dtype = operandDType(op, commonDType(x, y));
  if (ELEMENTWISE[op].rule === 'compare') return apply(op, [cast(x, dtype), toNode(y, dtype)], 'bool');
  // A number is not rounded to a half first: x / 70000 would divide by infinity.
  if (typeof y === 'number' && isHalf(dtype)) return labelled(op, cast(binary(op, cast(x, 'f32'), y), dtype), x);
  return apply(op, [cast(x, dtype), toNode(y, dtype)], dtype);
}

function multipliedOut(x: Node, exponent: number): Node {
  if (exponent === 1) return x;
  const squared = multipliedOut(binary('mul', x, x), exponent >> 1);
  return exponent % 2 === 1 ? binary('mul', x, squared) : squared;
}

export function pow(x: Node, exponent: Operand): Node {
  const isSmall = typeof exponent === 'number' && exponent >= 1 && exponent <= MOST_MULTIPLIED && exponent % 1 === 0;
  if (!isSmall || x.dtype === 'bool') return binary('pow', x, exponent);
  // A square is rounded once as it is.
  const base = isHalf(x.dtype) && exponent > 2 ? cast(x, 'f32') : x;
  return labelled('pow', cast(multipliedOut(base, exponent), x.dtype), x);
}

export function where(mask: Node, x: Operand, y: Operand): Node {
  const dtype = commonDType(x, y);
  return apply('where', [cast(mask, 'bool'), toNode(x, dtype), toNode(y, dtype)], dtype);
}

export function clip(x: Node, low: Operand | undefined, high: Operand | undefined): Node {
  const raised = low === undefined ? x : binary('maximum', x, low);
  const bounds = [low, high].filter((bound) => bound instanceof Node);
  return labelled('clip', high === undefined ? raised : binary('minimum', raised, high), x, ...bounds);
}

/** The operations that CPUs can do on `u8` and `bool` elements without widening them: four to each `i32` lane. */
import type { DType } from '../core/dtype.ts';
import type { Value } from '../ir/value.ts';
import type { ElementwiseOp } from './elementwise.ts';

const ONES = 0x01010101;

const same = (x: Value): Value => x;
const isSet = (x: Value): Value => x.bytewise('minBytes', ONES);
const exceeds = (x: Value, y: Value): Value => isSet(x.bytewise('subBytes', x.bytewise('minBytes', y)));
const negated = (x: Value): Value => x.like(0).bytewise('subBytes', x);

const ON_BYTES: Partial<Record<ElementwiseOp, (...operands: Value[]) => Value>> = {
  add: (x, y) => x.bytewise('addBytes', y),
  sub: (x, y) => x.bytewise('subBytes', y),
  maximum: (x, y) => x.bytewise('maxBytes', y),
  minimum: (x, y) => x.bytewise('minBytes', y),
  eq: (x, y) => isSet(x.xor(y)).xor(ONES),
  ne: (x, y) => isSet(x.xor(y)),
  lt: (x, y) => exceeds(y, x),
  le: (x, y) => exceeds(x, y).xor(ONES),
  gt: exceeds,
  ge: (x, y) => exceeds(y, x).xor(ONES),
  and: (x, y) => x.and(y),
  or: (x, y) => x.or(y),
  not: (x) => x.xor(ONES),
  where: (mask, x, y) => x.xor(y).and(negated(mask)).xor(y),
  neg: negated,
  cast: same,
  abs: same,
  floor: same,
  round: same,
  relu: same,
};

export function worksOnBytes(op: ElementwiseOp): boolean {
  return op in ON_BYTES;
}

/** As `applyElementwise`, for an `op` that `worksOnBytes`. */
export function applyToBytes(op: ElementwiseOp, operands: readonly Value[], _from: DType, to: DType): Value {
  const result = (ON_BYTES[op] as (...operands: Value[]) => Value)(...operands);
  return to === 'bool' && (op === 'add' || op === 'cast') ? isSet(result) : result;
}

/** One byte in all four places of each lane. */
export function repeatByte(byte: Value): Value {
  return byte.mul(ONES);
}

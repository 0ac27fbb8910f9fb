/**
 * Bools. One that comes from indices, or is a scalar variable, is bit 0 of a general register. With AVX-512 the others
 * are the low bits of a mask register. With AVX2 they are vectors whose lanes are all ones or all zeros, and as wide
 * as the values that were compared. Each is converted where a user needs another form.
 */
import type { Operand } from '../../../ir/kernel.ts';
import { CONDITION, type Encoding, FLOAT, onCondition, opposite, X86 } from '../encodings.ts';
import { type Fields, sourcesOf, type Virtual } from '../machine.ts';
import { type Compute, formFor, type Lowering, laneBytes, sequence, sizeOf, vectorSize } from './context.ts';
import { comparisonOf } from './indices.ts';
import { broadcast, highWords } from './lanes.ts';

type Relation = keyof typeof CONDITION;

/** Immediates of `vcmpps`: `ne` and `unordered` are true of NaN. */
export const FLOAT_PREDICATE = { eq: 0, lt: 1, le: 2, unordered: 3, ne: 4, ordered: 7, ge: 13, gt: 14 } as const;
const INTEGER_PREDICATE = { eq: 0, lt: 1, le: 2, ne: 4, ge: 5, gt: 6 } as const;
const LOGIC = {
  and: { general: X86.and, vector: X86.vandps, mask: X86.kandw },
  or: { general: X86.or, vector: X86.vorps, mask: X86.korw },
  xor: { general: X86.xor, vector: X86.vxorps, mask: X86.kxorw },
};
/** Mask instructions with two sources are encoded with the 32-byte vector length. */
const MASK_PAIR_SIZE = 32;

/** The bytes per lane that this bool has, or would most cheaply be given. */
export function widthOf(code: Lowering, operand: Operand): number {
  return code.maskWidths[operand.id] ?? 4;
}

/** The bool as a lane mask for values of `width` bytes. */
export function asMask(code: Lowering, operand: Operand, width: number): Virtual {
  const size = vectorSize(operand.lanes, width);
  if (operand.constant !== undefined) {
    return code.avx512 ? code.constant('mask', 8, [-operand.constant | 0]) : code.vector(size, [-operand.constant | 0]);
  }
  const value = code.value(operand);
  if (value.bank === 'general') return spreadBit(code, value, size);
  if (code.avx512 || widthOf(code, operand) === width) return value;
  return width === 8 ? code.unary(X86.vpmovsxdq, size, value) : highWords(code, value, operand.lanes);
}

export function spreadBit(code: Lowering, bit: Virtual, size: number): Virtual {
  const word = code.unary(X86.neg, 8, code.unary(X86.andImmediate, 8, bit, 1));
  return code.avx512 ? code.unary(X86.kmovwIn, 16, word) : broadcast(code, code.unary(X86.vmovd, 16, word), 4, size);
}

/** The first lane, as bit 0 of a general register. */
export function asBit(code: Lowering, operand: Operand): Virtual {
  if (operand.constant !== undefined) return code.integer(operand.constant);
  const value = code.value(operand);
  return value.bank === 'general' ? value : code.unary(code.avx512 ? X86.kmovwOut : X86.vmovmskps, 16, value);
}

/** Sets the flags from a scalar bool, and returns the condition under which it is true. */
export function testBool(code: Lowering, operand: Operand): number {
  const bit = asBit(code, operand);
  const comparison = code.comparisons.get(bit);
  if (comparison && bit.origin && code.unchangedSince(bit.origin.madeAt, sourcesOf(comparison.fields))) {
    code.effect(comparison.encoding, 8, comparison.fields);
    return comparison.condition;
  }
  code.effect(X86.testImmediate, 4, { rm: bit, immediate: 1 });
  return CONDITION.ne;
}

function flagToBit(code: Lowering, encoding: Encoding, fields: Fields, condition: number): Virtual {
  code.effect(encoding, 8, fields);
  const bit = code.compute(onCondition(X86.seto, condition), 1, {});
  code.comparisons.set(bit, { encoding, fields, condition });
  return bit;
}

export function compareFloats(code: Lowering, predicate: number, left: Operand, right: Operand): Virtual {
  const encoding = formFor(code.avx512 ? FLOAT.vcmpMask : FLOAT.vcmp, left);
  return code.binary(encoding, sizeOf(left), code.value(left), code.value(right), predicate);
}

export function compareIntegers(code: Lowering, relation: Relation, size: number, a: Virtual, b: Virtual): Virtual {
  if (code.avx512) return code.binary(X86.vpcmpd, size, a, b, INTEGER_PREDICATE[relation]);
  if (relation === 'eq') return code.binary(X86.vpcmpeqd, size, a, b);
  if (relation === 'gt') return code.binary(X86.vpcmpgtd, size, a, b);
  if (relation === 'lt') return code.binary(X86.vpcmpgtd, size, b, a);
  const negation = compareIntegers(code, ({ ne: 'eq', le: 'gt', ge: 'lt' } as const)[relation], size, a, b);
  return code.binary(X86.vpxor, size, negation, code.vector(size, [-1]));
}

export function lowerComparison(code: Lowering, relation: Relation | 'isNaN', { result, operands }: Compute): Virtual {
  const [left, right] = operands;
  code.maskWidths[result.id] = laneBytes(left);
  const isFloat = left.type === 'f32' || left.type === 'f64';
  if (relation === 'isNaN') {
    return isFloat
      ? compareFloats(code, FLOAT_PREDICATE.unordered, left, left)
      : asMask(code, { ...result, constant: 0 }, 4);
  }
  if (isFloat) return compareFloats(code, FLOAT_PREDICATE[relation], left, right);
  if (left.type === 'i32') return compareIntegers(code, relation, sizeOf(left), code.value(left), code.value(right));
  const [encoding, , fields] = comparisonOf(code.value(left), code.value(right));
  return flagToBit(code, encoding, fields, CONDITION[relation]);
}

function combine(code: Lowering, op: keyof typeof LOGIC, a: Virtual, b: Virtual): Virtual {
  const size = a.bank === 'general' ? 8 : a.bank === 'mask' ? MASK_PAIR_SIZE : Math.max(a.bytes, b.bytes);
  return code.binary(LOGIC[op][a.bank], size, a, b);
}

function invert(code: Lowering, bool: Virtual): Virtual {
  if (bool.bank === 'mask') return code.unary(X86.knotw, 16, bool);
  if (bool.bank === 'vector') return combine(code, 'xor', bool, code.vector(bool.bytes, [-1]));
  const comparison = code.comparisons.get(bool);
  return comparison && bool.origin && code.unchangedSince(bool.origin.madeAt, sourcesOf(comparison.fields))
    ? flagToBit(code, comparison.encoding, comparison.fields, opposite(comparison.condition))
    : code.unary(X86.not, 8, bool);
}

/** `and`, `or`, `xor`, `not` and `select`, where every operand is a bool. */
export function lowerLogic(code: Lowering, { op, result, operands }: Compute): Virtual {
  const computed = operands.filter((operand) => operand.constant === undefined);
  const inGeneral = computed.some((operand) => code.value(operand).bank === 'general');
  const width = computed.length > 0 ? widthOf(code, computed[0]) : 4;
  code.maskWidths[result.id] = width;
  const [a, b, c] = operands.map((operand) => (inGeneral ? asBit(code, operand) : asMask(code, operand, width)));
  if (op === 'not') return invert(code, a);
  if (op === 'select') return combine(code, 'xor', c, combine(code, 'and', a, combine(code, 'xor', b, c)));
  return combine(code, op as keyof typeof LOGIC, a, b);
}

export function lowerSelect(code: Lowering, { result, operands: [test, ifTrue, ifFalse] }: Compute): Virtual {
  const [a, b] = [code.value(ifTrue), code.value(ifFalse)];
  if (result.type === 'index') return code.binary(onCondition(X86.cmovo, testBool(code, test)), 8, b, a);
  return blend(code, asMask(code, test, laneBytes(result)), laneBytes(result), sizeOf(result), a, b);
}

export function blend(code: Lowering, mask: Virtual, width: number, size: number, a: Virtual, b: Virtual): Virtual {
  const isZero = ({ words }: Virtual): boolean => words?.every((word) => word === 0) === true;
  if (code.avx512) return code.compute(width === 8 ? X86.vblendmpd : X86.vblendmps, size, { vvvv: b, rm: a, mask });
  if (isZero(b)) return code.binary(X86.vandps, size, mask, a);
  if (isZero(a)) return code.binary(X86.vandnps, size, mask, b);
  return code.compute(X86.vblendvps, size, { vvvv: b, rm: a, mask });
}

export function lowerAnyLane(code: Lowering, operand: Operand): Virtual {
  const width = code.avx512 ? 4 : widthOf(code, operand);
  const mask = asMask(code, operand, width);
  const bits = code.avx512
    ? code.unary(X86.kmovwOut, 16, mask)
    : code.unary(X86.vmovmskps, vectorSize(operand.lanes, width), mask);
  const immediate = 2 ** ((operand.lanes * width) / 4) - 1;
  return flagToBit(code, X86.testImmediate, { rm: bits, immediate }, CONDITION.ne);
}

/** The mask of the first `count` lanes, each of `width` bytes. */
export function leadingLanes(code: Lowering, count: Virtual, width: number, size: number): Virtual {
  const { integer } = count;
  if (code.avx512) {
    if (integer !== undefined) return code.constant('mask', 8, [2 ** integer - 1]);
    return code.unary(X86.kmovwIn, 16, code.binary(X86.bzhi, 16, count, code.integer(-1)));
  }
  const laneOfWord = sequence(size / 4, (word) => Math.floor((word * 4) / width));
  if (integer !== undefined)
    return code.vector(
      size,
      laneOfWord.map((lane) => (lane < integer ? -1 : 0)),
    );
  const counts = broadcast(code, code.unary(X86.vmovd, 16, count), 4, size);
  return code.binary(X86.vpcmpgtd, size, counts, code.vector(size, laneOfWord));
}

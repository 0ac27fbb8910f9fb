/** Index arithmetic in general registers, and the addresses made from it. */
import { fitsInt32 } from '../assembler.ts';
import { CONDITION, FLOAT, onCondition, X86 } from '../encodings.ts';
import { type Address, addressAt, isAddress, type Virtual } from '../machine.ts';
import { type Compute, type Lowering, unsupported } from './context.ts';

const SHIFTS = { shiftLeft: X86.shl, shiftRight: X86.sar, shiftRightUnsigned: X86.shr };
/** How many additions deep an index is taken apart: deeper finds more to hoist, and costs emission time. */
const MAX_SUM_DEPTH = 4;

function immediateOf({ integer }: Virtual): number | undefined {
  return integer !== undefined && fitsInt32(integer) ? integer : undefined;
}

export function lowerIndex(code: Lowering, instruction: Compute): Virtual {
  const { op } = instruction;
  const [a, b, c] = instruction.operands.map((operand) => code.value(operand));
  switch (op) {
    case 'add':
      return add(code, a, b);
    case 'sub':
      return b.integer === undefined ? code.binary(X86.sub, 8, a, b) : add(code, a, code.integer(-b.integer));
    case 'mul':
      return multiply(code, a, b);
    case 'fma':
      return add(code, multiply(code, a, b), c);
    case 'div':
    case 'rem':
      return divide(code, op, a, b);
    case 'neg':
    case 'not':
      return code.unary(X86[op], 8, a);
    case 'abs':
      return choose(code, CONDITION.gt, a, code.unary(X86.neg, 8, a));
    case 'min':
    case 'minNaN':
      return choose(code, CONDITION.lt, a, b);
    case 'max':
    case 'maxNaN':
      return choose(code, CONDITION.gt, a, b);
    case 'and':
    case 'or':
    case 'xor':
      return code.binary(X86[op], 8, a, b);
    case 'shiftLeft':
    case 'shiftRight':
    case 'shiftRightUnsigned':
      return code.unary(SHIFTS[op], 8, a, b.integer);
    default:
      return unsupported(instruction);
  }
}

export function add(code: Lowering, a: Virtual, b: Virtual): Virtual {
  if (a.integer !== undefined && b.integer === undefined) return add(code, b, a);
  const immediate = immediateOf(b);
  return code.unary(X86.lea, 8, immediate === undefined ? addressAt(a, 0, b) : addressAt(a, immediate));
}

function multiply(code: Lowering, a: Virtual, b: Virtual): Virtual {
  if (a.integer !== undefined && b.integer === undefined) return multiply(code, b, a);
  const immediate = immediateOf(b);
  return immediate === undefined ? code.binary(X86.imul, 8, a, b) : code.unary(X86.imulImmediate, 8, a, immediate);
}

/** Below 2^53, a quotient of doubles never rounds up to the next integer. It beats `div`, and needs no fixed registers. */
export function divide(code: Lowering, op: 'div' | 'rem', a: Virtual, b: Virtual): Virtual {
  const divisor = immediateOf(b);
  if (divisor !== undefined && (divisor & (divisor - 1)) === 0) {
    if (op === 'rem') return code.unary(X86.andImmediate, 8, a, divisor - 1);
    return code.unary(X86.sar, 8, a, 31 - Math.clz32(divisor));
  }
  const ratio = code.binary(FLOAT.vdiv.sd, 16, toFloat(code, 'f64', a), toFloat(code, 'f64', b));
  const quotient = code.unary(X86.vcvttsd2si, 16, ratio);
  return op === 'div' ? quotient : code.binary(X86.sub, 8, a, multiply(code, quotient, b));
}

export function toFloat(code: Lowering, type: 'f32' | 'f64', index: Virtual): Virtual {
  if (index.integer !== undefined) return code.value({ id: -1, type, lanes: 1, constant: index.integer });
  return code.binary(type === 'f32' ? X86.vcvtsi2ss : X86.vcvtsi2sd, 16, code.vector(16, [0]), index);
}

/** `a` if it stands in this relation to `b`, and otherwise `b`. */
export function choose(code: Lowering, condition: number, a: Virtual, b: Virtual): Virtual {
  compare(code, a, b);
  return code.binary(onCondition(X86.cmovo, condition), 8, b, a);
}

export function comparisonOf(a: Virtual, b: Virtual): Parameters<Lowering['effect']> {
  const immediate = immediateOf(b);
  return immediate === undefined ? [X86.cmp, 8, { reg: a, rm: b }] : [X86.cmpImmediate, 8, { rm: a, immediate }];
}

export function compare(code: Lowering, a: Virtual, b: Virtual): void {
  code.effect(...comparisonOf(a, b));
}

/**
 * The address of an element. The index is taken apart into a sum: constants go to the displacement, and terms that the
 * innermost loop does not change go to the base, where the recorder hoists them.
 */
export function elementAddress(
  code: Lowering,
  buffer: Virtual,
  index: Virtual,
  offset: number,
  scale: number,
): Address {
  const terms: Virtual[] = [];
  let constant = offset + splitSum(code, index, 1, terms, MAX_SUM_DEPTH);
  // Leaves room for the offsets of single lanes.
  if (!fitsInt32(2 * constant * scale)) {
    terms.push(code.integer(constant));
    constant = 0;
  }
  const changing = terms.filter((term) => code.levelOf(term) === code.level);
  // Splitting would only trade the sum that is there already for several new ones.
  if (changing.length > 1 && constant === offset) return addressAt(buffer, constant * scale, index, scale);
  terms.sort((a, b) => code.levelOf(a) - code.levelOf(b) || a.id - b.id);
  let base = buffer;
  let varying: Virtual | undefined;
  for (const term of terms) {
    if (code.levelOf(term) < code.level) base = code.unary(X86.lea, 8, addressAt(base, 0, term, scale));
    else varying = varying ? add(code, varying, term) : term;
  }
  return addressAt(base, constant * scale, varying, scale);
}

/** Adds to `terms` the registers whose sum, with the constant returned, is `index` × `factor`. */
function splitSum(code: Lowering, index: Virtual, factor: number, terms: Virtual[], depth: number): number {
  if (index.integer !== undefined) return index.integer * factor;
  const origin = depth > 0 ? code.originOf(index) : undefined;
  if (origin?.encoding === X86.imulImmediate && fitsInt32(factor * origin.immediate)) {
    return splitSum(code, origin.rm as Virtual, factor * origin.immediate, terms, depth - 1);
  }
  if (origin?.encoding === X86.lea && isAddress(origin.rm)) {
    const { base, index: addend, displacement } = origin.rm;
    // A sum of two registers is worth splitting only if the loop changes one of them and not the other.
    const mixed = addend && code.levelOf(index) === code.level && code.level > 0;
    if (!addend) return displacement * factor + splitSum(code, base, factor, terms, depth);
    if (mixed || [base, addend].some((part) => part.origin?.encoding === X86.lea)) {
      return splitSum(code, base, factor, terms, depth - 1) + splitSum(code, addend, factor, terms, depth - 1);
    }
  }
  terms.push(factor === 1 ? index : code.unary(X86.imulImmediate, 8, index, factor));
  return 0;
}

/** Arithmetic on `f32`, `f64` and `i32` lanes. */
import type { Opcode, Operand } from '../../../ir/kernel.ts';
import { type Encoding, FLOAT, type FloatForms, X86 } from '../encodings.ts';
import type { Virtual } from '../machine.ts';
import { type Compute, formFor, type Lowering, sizeOf, unsupported } from './context.ts';
import { toIndex } from './conversions.ts';
import { divide } from './indices.ts';
import { compareFloats, FLOAT_PREDICATE } from './masks.ts';

const FLOAT_BINARY: Partial<Record<Opcode, FloatForms>> = {
  add: FLOAT.vadd,
  sub: FLOAT.vsub,
  mul: FLOAT.vmul,
  div: FLOAT.vdiv,
  min: FLOAT.vmin,
  max: FLOAT.vmax,
};

const INTEGER_BINARY: Partial<Record<Opcode, Encoding>> = {
  add: X86.vpaddd,
  sub: X86.vpsubd,
  mul: X86.vpmulld,
  min: X86.vpminsd,
  max: X86.vpmaxsd,
  minNaN: X86.vpminsd,
  maxNaN: X86.vpmaxsd,
  and: X86.vpand,
  or: X86.vpor,
  xor: X86.vpxor,
  addBytes: X86.vpaddb,
  subBytes: X86.vpsubb,
  minBytes: X86.vpminub,
  maxBytes: X86.vpmaxub,
};

/** By the bytes of a part less one, and then by the half. */
const ZIPS = [
  [X86.vpunpcklbw, X86.vpunpckhbw],
  [X86.vpunpcklwd, X86.vpunpckhwd],
];

const SHIFTS = { shiftLeft: X86.vpslld, shiftRight: X86.vpsrad, shiftRightUnsigned: X86.vpsrld };
/** Immediates of `vroundps`, with the bit that suppresses the inexact flag. */
const ROUNDING = { round: 8, floor: 9 };
const SIGN_BIT = 1 << 31;

export function lowerFloat(code: Lowering, instruction: Compute): Virtual {
  const { op, result, operands } = instruction;
  const [a, b, c] = operands.map((operand) => code.value(operand));
  const size = sizeOf(result);
  const wide = result.type === 'f64';
  const binary = FLOAT_BINARY[op];
  if (binary) return code.binary(formFor(binary, result), size, a, b);
  switch (op) {
    case 'fma':
      return code.compute(formFor(FLOAT.vfmadd231, result), size, { reg: c, vvvv: a, rm: b });
    case 'neg':
      return code.binary(X86.vxorps, size, a, code.vector(size, wide ? [0, SIGN_BIT] : [SIGN_BIT]));
    case 'abs':
      return code.binary(X86.vandps, size, a, code.vector(size, wide ? [-1, ~SIGN_BIT] : [~SIGN_BIT]));
    case 'sqrt':
      return code.compute(formFor(FLOAT.vsqrt, result), size, { vvvv: result.lanes === 1 ? a : undefined, rm: a });
    case 'floor':
    case 'round':
      return code.unary(wide ? X86.vroundpd : X86.vroundps, size, a, ROUNDING[op]);
    case 'minNaN':
    case 'maxNaN':
      return extremeOrNaN(code, formFor(op === 'minNaN' ? FLOAT.vmin : FLOAT.vmax, result), operands[0], operands[1]);
    default:
      return unsupported(instruction);
  }
}

/**
 * The instruction passes on a NaN in its last source, so only the other needs a test. That test is of `right`, which
 * keeps it off the critical path of `best = max(best, next)`.
 */
function extremeOrNaN(code: Lowering, encoding: Encoding, left: Operand, right: Operand): Virtual {
  const [a, b, size] = [code.value(left), code.value(right), sizeOf(left)];
  const isNumber = ({ constant }: Operand): boolean => constant !== undefined && !Number.isNaN(constant);
  if (isNumber(right)) return code.binary(encoding, size, b, a);
  if (isNumber(left)) return code.binary(encoding, size, a, b);
  if (code.avx512) {
    const mask = compareFloats(code, FLOAT_PREDICATE.ordered, right, right);
    return code.compute(encoding, size, { reg: b, vvvv: b, rm: a, mask });
  }
  const missed = compareFloats(code, FLOAT_PREDICATE.unordered, right, right);
  return code.binary(X86.vorps, size, code.binary(encoding, size, b, a), missed);
}

export function lowerInteger(code: Lowering, instruction: Compute): Virtual {
  const { op, result, operands } = instruction;
  const [a, b, c] = operands.map((operand) => code.value(operand));
  const size = sizeOf(result);
  const binary = INTEGER_BINARY[op];
  if (binary) return code.binary(binary, size, a, b);
  switch (op) {
    case 'fma':
      return code.binary(X86.vpaddd, size, code.binary(X86.vpmulld, size, a, b), c);
    case 'neg':
      return code.binary(X86.vpsubd, size, code.vector(size, [0]), a);
    case 'abs':
      return code.unary(X86.vpabsd, size, a);
    case 'not':
      return code.binary(X86.vpxor, size, a, code.vector(size, [-1]));
    case 'shiftLeft':
    case 'shiftRight':
    case 'shiftRightUnsigned':
      return code.unary(SHIFTS[op], size, a, operands[1].constant);
    case 'zipParts':
      return code.binary(ZIPS[instruction.immediates[0] - 1][instruction.immediates[1]], size, a, b);
    case 'div':
    case 'rem': {
      const [dividend, divisor] = operands.map((operand) =>
        operand.constant === undefined ? toIndex(code, code.value(operand)) : code.integer(operand.constant),
      );
      return code.unary(X86.vmovd, 16, divide(code, op, dividend, divisor));
    }
    default:
      return unsupported(instruction);
  }
}

/** Changes of type, and of the width that integers have in memory. */
import type { Operand } from '../../../ir/kernel.ts';
import { type Encoding, X86 } from '../encodings.ts';
import type { Virtual } from '../machine.ts';
import { type Lowering, sequence, sizeOf } from './context.ts';
import { toFloat } from './indices.ts';
import { permute } from './lanes.ts';

const ROUND_TO_NEAREST = 0;
const BETWEEN_VECTORS: Readonly<Record<string, Encoding>> = {
  'i32 f32': X86.vcvtdq2ps,
  'i32 f64': X86.vcvtdq2pd,
  'f32 i32': X86.vcvttps2dq,
  'f32 f64': X86.vcvtps2pd,
  'f64 i32': X86.vcvttpd2dq,
  'f64 f32': X86.vcvtpd2ps,
};

export function convert(code: Lowering, from: Operand, to: Operand): Virtual {
  const value = code.value(from);
  if (from.type === 'index') {
    return to.type === 'f32' || to.type === 'f64' ? toFloat(code, to.type, value) : code.unary(X86.vmovd, 16, value);
  }
  if (to.type !== 'index') {
    return code.unary(BETWEEN_VECTORS[`${from.type} ${to.type}`], Math.max(sizeOf(from), sizeOf(to)), value);
  }
  if (from.type === 'i32') return toIndex(code, value);
  return code.unary(from.type === 'f32' ? X86.vcvttss2si : X86.vcvttsd2si, 16, value);
}

/** The first lane of an `i32`, sign-extended. One that has just left memory or a general register is taken from there. */
export function toIndex(code: Lowering, integer: Virtual): Virtual {
  const origin = code.originOf(integer);
  const source = origin?.encoding === X86.vmovss || origin?.encoding === X86.vmovd ? origin.rm : undefined;
  return code.unary(X86.movsxd, 8, source ?? code.compute(X86.vmovdOut, 16, { reg: integer }));
}

function wideningOf(elementBytes: number): Encoding {
  return elementBytes === 1 ? X86.vpmovzxbd : X86.vpmovzxwd;
}

/** From consecutive bytes or 16-bit words to `i32` lanes. */
export function widen(code: Lowering, packed: Virtual, elementBytes: number, size: number): Virtual {
  return code.unary(wideningOf(elementBytes), size, packed);
}

/** The low bytes or 16-bit words of `i32` lanes, made consecutive. */
export function narrow(code: Lowering, operand: Operand, elementBytes: number): Virtual {
  const value = code.value(operand);
  const size = sizeOf(operand);
  const origin = code.originOf(value);
  if (origin?.encoding === wideningOf(elementBytes) && !origin.mask) return origin.rm as Virtual;
  if (operand.lanes === 1) return value;
  if (code.avx512) return code.compute(elementBytes === 1 ? X86.vpmovdb : X86.vpmovdw, size, { reg: value });
  const bytePositions = elementBytes === 1 ? [0x0c080400] : [0x05040100, 0x0d0c0908];
  const inBlocks = code.binary(X86.vpshufb, size, value, code.vector(size, bytePositions));
  if (size === 16) return inBlocks;
  return permute(
    code,
    inBlocks,
    sequence(8, (word) => (word % elementBytes) + (word & elementBytes ? 4 : 0)),
  );
}

export function toHalf(code: Lowering, operand: Operand): Virtual {
  const size = sizeOf(operand);
  const packed = code.compute(X86.vcvtps2ph, size, { reg: code.value(operand), immediate: ROUND_TO_NEAREST });
  return widen(code, packed, 2, size);
}

export function fromHalf(code: Lowering, operand: Operand): Virtual {
  return code.unary(X86.vcvtph2ps, sizeOf(operand), narrow(code, operand, 2));
}

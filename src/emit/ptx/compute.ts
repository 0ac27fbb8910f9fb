/** Arithmetic, lane by lane. Floats name their rounding mode, which is what stops the assembler fusing them. */
import type { Instruction, Opcode, ScalarType } from '../../ir/kernel.ts';
import { vector, type Writer } from './writer.ts';

type Compute = Extract<Instruction, { kind: 'compute' }>;

const WHOLE_WARP = '0xffffffff';
const LAST_LANE = 31;

export function writeCompute(writer: Writer, instruction: Compute): void {
  const { op, result, operands, immediates } = instruction;
  const targets = writer.lanes(result);
  const sources = operands.map((operand) => writer.lanes(operand));
  const gather = (pick: (lane: number) => string): void => {
    for (const [lane, target] of targets.entries())
      writer.line(`mov.${writer.typeOf(result.type)}`, target, pick(lane));
  };
  if (op === 'splat') gather(() => sources[0][0]);
  else if (op === 'pack') gather((lane) => sources[lane][0]);
  else if (op === 'extract') gather(() => sources[0][immediates[0]]);
  else if (op === 'shuffle') gather((lane) => sources.flat()[immediates[lane]]);
  else if (op === 'anyLane') {
    gather(() => '%false');
    for (const source of sources[0]) writer.line('or.pred', targets[0], targets[0], source);
  } else {
    for (const [lane, target] of targets.entries()) {
      const inputs = sources.map((source) => source[lane]);
      const mnemonic = mnemonicOf(writer, op, operands[0].type, result.type);
      const divisor = op === 'div' || op === 'rem' ? operands[1].constant : undefined;
      if (divisor !== undefined && divisor > 0 && !result.type.startsWith('f'))
        writeConstantDivision(writer, instruction, divisor);
      else if (op === 'div' && result.type === 'f32')
        writeFloatDivision(writer, target, inputs, operands[0].constant === 1);
      else if (mnemonic) writer.line(mnemonic, target, ...inputs);
      else writeSequence(writer, instruction, target, inputs);
    }
  }
}

/**
 * The assembler would divide in full. A dividend of w bits has its top bit clear, so with s = ⌈log₂ divisor⌉, its
 * product with ⌈2^(w − 1 + s) / divisor⌉ is close enough for the quotient to be exact (Granlund and Montgomery).
 */
function writeConstantDivision(writer: Writer, { op, result, operands }: Compute, divisor: number): void {
  const bits = writer.bitsOf(result.type);
  const width = bits === 'b64' ? 64 : 32;
  const [target, dividend] = [writer.scalar(result), writer.scalar(operands[0])];
  const shift = divisor === 1 ? 0 : (divisor - 1).toString(2).length;
  if (divisor === 2 ** shift) {
    if (op === 'div') writer.line(`shr.u${width}`, target, dividend, shift);
    else writer.line(`and.${bits}`, target, dividend, divisor - 1);
    return;
  }
  const reciprocal = (1n << BigInt(width - 1 + shift)) / BigInt(divisor) + 1n;
  writer.line(`mul.hi.u${width}`, target, dividend, `0x${reciprocal.toString(16)}`);
  writer.line(`shr.u${width}`, target, target, shift - 1);
  if (op === 'rem') writer.line(`mad.lo.s${width}`, target, target, -divisor, dividend);
}

/**
 * `div.rn` branches to a subroutine for extreme operands, which stops the assembler interleaving one element's
 * instructions with the next one's. An estimate and one Newton step need no branch, and come within a millionth of an
 * ulp of correct rounding. Where the step is not a small number (zeros, infinities, NaN), the estimate is the answer.
 */
function writeFloatDivision(writer: Writer, target: string, [a, b]: readonly string[], isReciprocal: boolean): void {
  const float = (mnemonic: string, ...inputs: string[]): string => writer.derive('b32', `${mnemonic}.f32`, ...inputs);
  const reciprocal = float('rcp.approx.ftz', b);
  const estimate = isReciprocal ? reciprocal : float('div.full', a, b);
  const residual = float('fma.rn', float('neg', b), estimate, a);
  const refined = float('fma.rn', residual, reciprocal, estimate);
  const [error, limit] = isReciprocal ? [residual, a] : [float('mul.rn', residual, reciprocal), estimate];
  const isSmall = writer.derive('pred', 'setp.lt.f32', float('abs', error), float('abs', limit));
  writer.line('selp.f32', target, refined, estimate, isSmall);
}

/** The single instruction that does `op`, where there is one. */
function mnemonicOf(writer: Writer, op: Opcode, from: ScalarType, to: ScalarType): string | undefined {
  const [type, bits] = [writer.typeOf(from), writer.bitsOf(from)];
  const unsigned = bits.replace('b', 'u');
  const isFloat = type.startsWith('f');
  switch (op) {
    case 'neg':
    case 'abs':
    case 'min':
    case 'max':
      return `${op}.${type}`;
    case 'add':
    case 'sub':
    case 'sqrt':
      return isFloat ? `${op}.rn.${type}` : `${op}.${type}`;
    case 'mul':
      return isFloat ? `mul.rn.${type}` : `mul.lo.${type}`;
    case 'fma':
      return isFloat ? `fma.rn.${type}` : `mad.lo.${type}`;
    case 'div':
    case 'rem':
      return isFloat ? `${op}.rn.${type}` : `${op}.${unsigned}`;
    case 'floor':
      return isFloat ? `cvt.rmi.${type}.${type}` : `mov.${type}`;
    case 'round':
      return isFloat ? `cvt.rni.${type}.${type}` : `mov.${type}`;
    case 'minNaN':
    case 'maxNaN':
      if (!isFloat) return `${op.slice(0, 3)}.${type}`;
      return type === 'f32' && writer.architecture !== 'sm_50' ? `${op.slice(0, 3)}.NaN.f32` : undefined;
    case 'not':
    case 'and':
    case 'or':
    case 'xor':
      return `${op}.${bits}`;
    case 'shiftLeft':
      return `shl.${bits}`;
    case 'shiftRight':
      return `shr.${type}`;
    case 'shiftRightUnsigned':
      return `shr.${unsigned}`;
    case 'ne':
      return isFloat ? `setp.neu.${type}` : `setp.ne.${type}`;
    case 'eq':
    case 'lt':
    case 'le':
    case 'gt':
    case 'ge':
      return `setp.${op}.${type}`;
    case 'bitcast':
      return `mov.${type}`;
    case 'convert':
      return conversion(type, writer.typeOf(to));
    default:
      return undefined;
  }
}

function conversion(from: string, to: string): string {
  if (from === to) return `mov.${to}`;
  if (to.startsWith('s')) return `cvt${from.startsWith('f') ? '.rzi' : ''}.${to}.${from}`;
  return `cvt${from === 'f32' ? '' : '.rn'}.${to}.${from}`;
}

function writeSequence(writer: Writer, instruction: Compute, target: string, [a, b, c]: readonly string[]): void {
  const { op, operands, result, immediates } = instruction;
  const [from, to] = [writer.typeOf(operands[0].type), writer.typeOf(result.type)];
  const into = writer.derive.bind(writer);
  const wordsOf = (wide: string): string[] => {
    const words = [writer.temporary('b32'), writer.temporary('b32')];
    writer.line('mov.b64', vector(words), into('b64', `mov.${from}`, wide));
    return words;
  };
  const exchange = (word: string): string =>
    into('b32', 'shfl.sync.bfly.b32', word, immediates[0], LAST_LANE, WHOLE_WARP);

  if (op === 'select' && to !== 'pred') writer.line(`selp.${to}`, target, b, c, a);
  else if (op === 'select') {
    writer.line(
      'or.pred',
      target,
      into('pred', 'and.pred', a, b),
      into('pred', 'and.pred', into('pred', 'not.pred', a), c),
    );
  } else if (op === 'isNaN') {
    if (from.startsWith('f')) writer.line(`setp.nan.${from}`, target, a, a);
    else writer.line('mov.pred', target, '%false');
  } else if (op === 'minNaN' || op === 'maxNaN') {
    writer.line(`${op.slice(0, 3)}.${to}`, target, a, b);
    writer.line(`@${into('pred', `setp.nan.${to}`, a, b)} add.rn.${to}`, target, a, b);
  } else if (op === 'highWord') writer.line('mov.b32', target, wordsOf(a)[1]);
  else if (op === 'fromHighWord')
    writer.line('mov.b64', target, vector([into('b32', 'mov.b32', 0), into('b32', 'mov.b32', a)]));
  else if (op === 'toHalf') writer.line('cvt.u32.u16', target, into('b16', 'cvt.rn.f16.f32', a));
  else if (op === 'toBfloat') writer.line('cvt.rn.bf16x2.f32', target, '0f00000000', a);
  else if (op === 'fromHalf') writer.line('cvt.f32.f16', target, into('b16', 'cvt.u16.u32', a));
  else if (op !== 'subgroupXor') throw new TypeError(`PTX has no ${op} of ${from}`);
  else if (to === 'pred') writer.line('setp.ne.s32', target, exchange(into('b32', 'selp.s32', 1, 0, a)), 0);
  else if (to.endsWith('64')) writer.line('mov.b64', target, vector(wordsOf(a).map(exchange)));
  else writer.line('mov.b32', target, exchange(into('b32', `mov.${to}`, a)));
}

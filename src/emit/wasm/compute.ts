/** Each IR operation as stack code that leaves its result on top. */
import type { Instruction, Opcode, Operand } from '../../ir/kernel.ts';
import { type Assembler, laneBytesOf, shapeOf, VECTOR_BYTES } from './assembler.ts';

type Compute = Extract<Instruction, { kind: 'compute' }>;

interface Site extends Compute {
  readonly code: Assembler;
  /** The instruction prefix of the first operand. */
  readonly shape: string;
  readonly vector: boolean;
  readonly float: boolean;
  readonly relaxed: boolean;
}

type Rule = (site: Site) => unknown;

/** Keyed by the shapes of source and result. */
const CONVERSIONS: Readonly<Record<string, string>> = {
  'i32 f32': 'f32.convert_i32_s',
  'i32 f64': 'f64.convert_i32_s',
  'f32 i32': 'i32.trunc_sat_f32_s',
  'f64 i32': 'i32.trunc_sat_f64_s',
  'f32 f64': 'f64.promote_f32',
  'f64 f32': 'f32.demote_f64',
  'i32x4 f32x4': 'f32x4.convert_i32x4_s',
  'i32x4 f64x2': 'f64x2.convert_low_i32x4_s',
  'f32x4 i32x4': 'i32x4.trunc_sat_f32x4_s',
  'f64x2 i32x4': 'i32x4.trunc_sat_f64x2_s_zero',
  'f32x4 f64x2': 'f64x2.promote_low_f32x4',
  'f64x2 f32x4': 'f32x4.demote_f64x2_zero',
};

function direct(name: string): Rule {
  return ({ code, shape, operands }) => code.get(...operands).op(`${shape}.${name}`);
}

function bitwise({ code, op, operands, vector }: Site): void {
  code.get(...operands).op(`${vector ? 'v128' : 'i32'}.${op}`);
}

function shift(name: string): Rule {
  return ({ code, shape, operands: [value, count] }) => code.get(value, { ...count, lanes: 1 }).op(`${shape}.${name}`);
}

function isHalfRegister(operand: Operand): boolean {
  return operand.lanes === 2 && laneBytesOf(operand) === 4;
}

function compare({ code, op, shape, float, operands: [a, b = a] }: Site): void {
  const name = op === 'isNaN' ? 'ne' : op;
  code.get(a, b).op(`${shape}.${name}${float || name === 'eq' || name === 'ne' ? '' : '_s'}`);
  if (isHalfRegister(a)) code.op('i64x2.extend_low_i32x4_s');
}

/** Gives the first operand when either is NaN, which is one instruction on x86 where `f32x4.min` is eight. */
function extreme(name: 'min' | 'max'): Rule {
  return ({ code, shape, vector, float, operands: [a, b] }) => {
    if (vector) return code.get(a, b).op(float ? `${shape}.p${name}` : `${shape}.${name}_s`);
    const isBetter = `${shape}.${name === 'min' ? 'lt' : 'gt'}${float ? '' : '_s'}`;
    return code.get(b, a, b, a).op(isBetter).op('select');
  };
}

function extremeOrNaN(name: 'min' | 'max'): Rule {
  return (site) => {
    const { code, shape, vector, float, operands } = site;
    if (float && !vector) return direct(name)(site);
    const [a, b] = operands[0].constant === undefined ? operands : operands.toReversed();
    extreme(name)({ ...site, operands: [a, b] });
    // A true lane is all ones, which is a NaN.
    if (float && (b.constant === undefined || Number.isNaN(b.constant))) code.get(b, b).op(`${shape}.ne`).op('v128.or');
  };
}

function multiplyAdd({ code, shape, vector, float, relaxed, operands, result }: Site): Assembler {
  const [a, b, c] = operands;
  if (!float || !relaxed) return code.get(a, b).op(`${shape}.mul`).get(c).op(`${shape}.add`);
  if (vector) return code.get(a, b, c).op(`${shape}.relaxed_madd`);
  // Only vectors have a fused form, and scalars have to round as they do.
  const wide = shapeOf({ type: result.type, lanes: 2 });
  for (const operand of operands) code.get(operand).op(`${wide}.splat`);
  return code.op(`${wide}.relaxed_madd`).op(`${wide}.extract_lane`, 0);
}

function select({ code, vector, relaxed, result, operands: [mask, a, b] }: Site): Assembler {
  code.get(a, b, mask);
  if (isHalfRegister(result)) code.get(mask).shuffle(4, [0, 2]);
  return code.op(!vector ? 'select' : relaxed ? 'i32x4.relaxed_laneselect' : 'v128.bitselect');
}

function convert({ code, shape, vector, relaxed, result, operands }: Site): void {
  code.get(...operands);
  if (shape === shapeOf(result)) return;
  const name = CONVERSIONS[`${shape} ${shapeOf(result)}`];
  code.op(vector && relaxed ? name.replace('trunc_sat', 'relaxed_trunc') : name);
}

/** Pushes a scalar as a lane holds it: a true mask lane is all ones. */
function getAsLane(code: Assembler, scalar: Operand): Assembler {
  return scalar.type === 'bool' ? code.integer(0).get(scalar).op('i32.sub') : code.get(scalar);
}

function pack({ code, result, operands }: Site): void {
  const constants = operands.flatMap(({ constant }) => constant ?? []);
  if (constants.length === operands.length && result.type !== 'bool') {
    code.constant(result, constants);
    return;
  }
  const shape = shapeOf(result);
  getAsLane(code, operands[0]).op(`${shape}.splat`);
  for (let lane = 1; lane < operands.length; lane++) getAsLane(code, operands[lane]).op(`${shape}.replace_lane`, lane);
  if (result.type === 'bool' && operands.length === 2) code.op('i64x2.extend_low_i32x4_s');
}

function extract({ code, shape, operands: [source], immediates: [lane] }: Site): Assembler {
  code.get(source);
  if (source.type !== 'bool') return code.op(`${shape}.extract_lane`, lane);
  return code
    .op('i32x4.extract_lane', (lane * laneBytesOf(source)) / 4)
    .integer(1)
    .op('i32.and');
}

function shuffle({ code, vector, result, operands, immediates }: Site): Assembler {
  if (!vector) return code.get(operands[immediates[0]]);
  const laneBytes = laneBytesOf(result);
  const unusedLanes = VECTOR_BYTES / laneBytes - result.lanes;
  const positions = immediates.map((position) => (position < result.lanes ? position : position + unusedLanes));
  return code.get(...operands).shuffle(laneBytes, positions);
}

function bytewise(name: string): Rule {
  return ({ code, operands }) => code.get(...operands).op(`i8x16.${name}`);
}

function zipParts({ code, operands, immediates: [partBytes, half] }: Site): Assembler {
  const parts = VECTOR_BYTES / partBytes;
  const positions = Array.from({ length: parts }, (_, at) => (at % 2) * parts + (half * parts) / 2 + (at >> 1));
  return code.get(...operands).shuffle(partBytes, positions);
}

const RULES: Readonly<Partial<Record<Opcode, Rule>>> = {
  neg: (site) =>
    site.vector || site.float ? direct('neg')(site) : site.code.integer(0).get(site.operands[0]).op('i32.sub'),
  abs: (site) => {
    const [value] = site.operands;
    if (site.vector || site.float) return direct('abs')(site);
    return site.code.integer(0).get(value).op('i32.sub').get(value, value).integer(0).op('i32.lt_s').op('select');
  },
  sqrt: direct('sqrt'),
  floor: direct('floor'),
  round: direct('nearest'),
  not: ({ code, vector, operands: [value] }) => {
    if (vector) return code.get(value).op('v128.not');
    return value.type === 'bool' ? code.get(value).op('i32.eqz') : code.get(value).integer(-1).op('i32.xor');
  },
  add: direct('add'),
  sub: direct('sub'),
  mul: direct('mul'),
  div: (site) => direct(site.float ? 'div' : 'div_u')(site),
  rem: direct('rem_u'),
  min: extreme('min'),
  max: extreme('max'),
  minNaN: extremeOrNaN('min'),
  maxNaN: extremeOrNaN('max'),
  fma: multiplyAdd,
  select,
  and: bitwise,
  or: bitwise,
  xor: bitwise,
  shiftLeft: shift('shl'),
  shiftRight: shift('shr_s'),
  shiftRightUnsigned: shift('shr_u'),
  isNaN: compare,
  eq: compare,
  ne: compare,
  lt: compare,
  le: compare,
  gt: compare,
  ge: compare,
  convert,
  bitcast: ({ code, shape, vector, result, operands }) =>
    vector ? code.get(...operands) : code.get(...operands).op(`${shapeOf(result)}.reinterpret_${shape}`),
  highWord: ({ code, vector, operands: [value] }) =>
    vector
      ? code.get(value, value).shuffle(4, [1, 3])
      : code.get(value).op('i64.reinterpret_f64').op('i64.const', 32).op('i64.shr_u').op('i32.wrap_i64'),
  fromHighWord: ({ code, vector, operands: [word] }) =>
    vector
      ? code.get({ ...word, constant: 0 }, word).shuffle(4, [0, 4, 1, 5])
      : code.get(word).op('i64.extend_i32_u').op('i64.const', 32).op('i64.shl').op('f64.reinterpret_i64'),
  splat: pack,
  pack,
  extract,
  shuffle,
  addBytes: bytewise('add'),
  subBytes: bytewise('sub'),
  minBytes: bytewise('min_u'),
  maxBytes: bytewise('max_u'),
  zipParts,
  anyLane: ({ code, operands }) => code.get(...operands).op('v128.any_true'),
};

export function emitCompute(code: Assembler, instruction: Compute, relaxed: boolean): void {
  const { op, result, operands, immediates } = instruction;
  const rule = RULES[op];
  if (!rule) throw new TypeError(`WebAssembly emitter: no rule for ${op}`);
  const [first] = operands;
  const float = first.type === 'f32' || first.type === 'f64';
  const vector = first.lanes > 1;
  rule({ kind: 'compute', op, result, operands, immediates, code, shape: shapeOf(first), vector, float, relaxed });
}

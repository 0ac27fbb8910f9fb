/**
 * Every x86-64 instruction that we emit, in the notation of Intel's manual: mandatory prefix, opcode map, `W1` (or
 * `EW1` where only the EVEX form sets W), `/digit` for an opcode extension, and `ib` or `id` for an immediate.
 * A name is the mnemonic, followed by a capitalised word where it has several forms.
 */

export type Bank = 'general' | 'vector' | 'mask';

export interface Encoding {
  /** `either` is VEX unless the operands need EVEX. */
  readonly scheme: 'legacy' | 'vex' | 'evex' | 'either';
  /** As VEX numbers them: none, 66, F3, F2. */
  readonly prefix: number;
  /** As VEX numbers them: none, 0F, 0F38, 0F3A. */
  readonly map: number;
  readonly opcode: number;
  readonly w: number;
  readonly evexW: number;
  /** What stands in the `reg` field in place of a register; -1 if nothing does. */
  readonly digit: number;
  readonly immediateBytes: number;
  /** The field that names the result, and the result's bank. */
  readonly writes: 'reg' | 'rm' | 'vvvv';
  readonly bank: Bank;
  /** A memory operand spans this many bytes, or if that is 0, the operation's size over `narrowing`. */
  readonly fixedBytes: number;
  readonly narrowing: number;
  /** The element that EVEX can broadcast from memory; 0 if it cannot. */
  readonly broadcastBytes: number;
  readonly registerOnly: boolean;
  /** `rm` may swap with the other source. */
  readonly commutes: boolean;
  /** `flags` only sets them, `conditional` reads them, `load` and `splat` copy memory, `blend` has a fourth register. */
  readonly role?: 'flags' | 'conditional' | 'load' | 'splat' | 'blend';
  /** On the 231 form of a multiply-add: the forms that overwrite a factor, and take `rm` as factor or as addend. */
  readonly forms?: { readonly factorLast: Encoding; readonly addendLast: Encoding };
}

type Traits = Partial<Encoding>;
type Define = (notation: string, opcode: number, traits?: Traits) => Encoding;

function definer(scheme: Encoding['scheme']): Define {
  return (notation, opcode, traits = {}) => {
    const tokens = notation.split(' ');
    const position = (...choices: string[]): number => choices.findIndex((choice) => tokens.includes(choice)) + 1;
    const slash = notation.indexOf('/');
    return {
      scheme,
      prefix: position('66', 'F3', 'F2'),
      map: position('0F', '0F38', '0F3A'),
      opcode,
      w: position('W1'),
      evexW: position('W1') | position('EW1'),
      digit: slash < 0 ? -1 : Number(notation[slash + 1]),
      immediateBytes: [0, 1, 4][position('ib', 'id')],
      writes: traits.writes ?? 'reg',
      bank: traits.bank ?? (scheme === 'legacy' ? 'general' : 'vector'),
      fixedBytes: traits.fixedBytes ?? 0,
      narrowing: traits.narrowing ?? 1,
      broadcastBytes: traits.broadcastBytes ?? 0,
      registerOnly: traits.registerOnly ?? false,
      commutes: traits.commutes ?? false,
      role: traits.role,
      forms: traits.forms,
    };
  };
}

const [legacy, vex, evex, either] = (['legacy', 'vex', 'evex', 'either'] as const).map(definer);

const COMMUTES: Traits = { commutes: true };
const TO_RM: Traits = { writes: 'rm' };
const DWORDS: Traits = { broadcastBytes: 4 };
const QWORDS: Traits = { broadcastBytes: 8 };
const COMMUTING_DWORDS: Traits = { broadcastBytes: 4, commutes: true };
const MASK_LOGIC: Traits = { bank: 'mask', registerOnly: true };

/** One operation on packed and scalar singles and doubles. */
export type FloatForms = Readonly<Record<'ps' | 'pd' | 'ss' | 'sd', Encoding>>;

function floatForms(opcode: number, traits: Traits = {}, immediate = '', define: Define = either): FloatForms {
  return {
    ps: define(`0F ${immediate}`, opcode, { ...traits, ...DWORDS }),
    pd: define(`66 0F EW1 ${immediate}`, opcode, { ...traits, ...QWORDS }),
    ss: define(`F3 0F ${immediate}`, opcode, { ...traits, fixedBytes: 4 }),
    sd: define(`F2 0F EW1 ${immediate}`, opcode, { ...traits, fixedBytes: 8 }),
  };
}

function multiplyAdd(width: string, scalar: number, traits: Traits): Encoding {
  const form = (opcode: number, more?: Traits): Encoding =>
    either(`66 0F38 ${width}`, opcode + scalar, { ...traits, ...more });
  return form(0xb8, { commutes: true, forms: { factorLast: form(0x98), addendLast: form(0xa8) } });
}

export const FLOAT = {
  vadd: floatForms(0x58, COMMUTES),
  vmul: floatForms(0x59, COMMUTES),
  vsub: floatForms(0x5c),
  vdiv: floatForms(0x5e),
  /** These two give `rm` when either source is NaN, so they do not commute. */
  vmin: floatForms(0x5d),
  vmax: floatForms(0x5f),
  vsqrt: floatForms(0x51),
  vcmp: floatForms(0xc2, {}, 'ib', vex),
  vcmpMask: floatForms(0xc2, { bank: 'mask' }, 'ib', evex),
  vfmadd231: {
    ps: multiplyAdd('', 0, DWORDS),
    pd: multiplyAdd('W1', 0, QWORDS),
    ss: multiplyAdd('', 1, { fixedBytes: 4 }),
    sd: multiplyAdd('W1', 1, { fixedBytes: 8 }),
  },
} as const;

export const X86 = {
  mov: legacy('', 0x8b),
  movStore: legacy('', 0x89),
  movImmediate: legacy('/0 id', 0xc7, TO_RM),
  movzxByte: legacy('0F', 0xb6, { fixedBytes: 1 }),
  movzxWord: legacy('0F', 0xb7, { fixedBytes: 2 }),
  movsxd: legacy('', 0x63, { fixedBytes: 4 }),
  lea: legacy('', 0x8d),
  sub: legacy('', 0x2b),
  subImmediate: legacy('/5 id', 0x81, TO_RM),
  imul: legacy('0F', 0xaf, COMMUTES),
  imulImmediate: legacy('id', 0x69),
  neg: legacy('/3', 0xf7, TO_RM),
  not: legacy('/2', 0xf7, TO_RM),
  and: legacy('', 0x23, COMMUTES),
  or: legacy('', 0x0b, COMMUTES),
  xor: legacy('', 0x33, COMMUTES),
  andImmediate: legacy('/4 id', 0x81, TO_RM),
  shl: legacy('/4 ib', 0xc1, TO_RM),
  shr: legacy('/5 ib', 0xc1, TO_RM),
  sar: legacy('/7 ib', 0xc1, TO_RM),
  cmp: legacy('', 0x3b, { role: 'flags' }),
  cmpImmediate: legacy('/7 id', 0x81, { role: 'flags' }),
  testImmediate: legacy('/0 id', 0xf7, { role: 'flags' }),
  seto: legacy('0F /0', 0x90, { writes: 'rm', role: 'conditional' }),
  cmovo: legacy('0F', 0x40, { role: 'conditional' }),
  push: legacy('/6', 0xff),
  pop: legacy('/0', 0x8f),
  call: legacy('/2', 0xff),
  xchg: legacy('', 0x87),
  xadd: legacy('0F', 0xc1),
  cmpxchg: legacy('0F', 0xb1),
  prefetcht0: legacy('0F /1', 0x18),
  bzhi: vex('0F38', 0xf5, { bank: 'general', fixedBytes: 4 }),

  vmovups: either('0F', 0x10, { role: 'load' }),
  vmovupd: either('66 0F EW1', 0x10, { role: 'load' }),
  vmovss: either('F3 0F', 0x10, { role: 'load', fixedBytes: 4 }),
  vmovsd: either('F2 0F EW1', 0x10, { role: 'load', fixedBytes: 8 }),
  vmovupsStore: either('0F', 0x11),
  vmovupdStore: either('66 0F EW1', 0x11),
  vmovssStore: either('F3 0F', 0x11, { fixedBytes: 4 }),
  vmovsdStore: either('F2 0F EW1', 0x11, { fixedBytes: 8 }),
  vmovntps: either('0F', 0x2b),
  vmaskmovps: vex('66 0F38', 0x2c),
  vmaskmovpsStore: vex('66 0F38', 0x2e),
  vmovd: either('66 0F', 0x6e, { fixedBytes: 4 }),
  vmovdOut: either('66 0F', 0x7e, { writes: 'rm', bank: 'general', fixedBytes: 4 }),
  vpinsrb: either('66 0F3A ib', 0x20, { fixedBytes: 1 }),
  vpinsrw: either('66 0F ib', 0xc4, { fixedBytes: 2 }),
  vpextrb: either('66 0F3A ib', 0x14, { fixedBytes: 1 }),
  vpextrw: either('66 0F3A ib', 0x15, { fixedBytes: 2 }),

  vandps: either('0F', 0x54, COMMUTING_DWORDS),
  vandnps: either('0F', 0x55, DWORDS),
  vorps: either('0F', 0x56, COMMUTING_DWORDS),
  vxorps: either('0F', 0x57, COMMUTING_DWORDS),
  vroundps: either('66 0F3A ib', 0x08, DWORDS),
  vroundpd: either('66 0F3A EW1 ib', 0x09, QWORDS),
  vpaddd: either('66 0F', 0xfe, COMMUTING_DWORDS),
  vpsubd: either('66 0F', 0xfa, DWORDS),
  vpmulld: either('66 0F38', 0x40, COMMUTING_DWORDS),
  vpminsd: either('66 0F38', 0x39, COMMUTING_DWORDS),
  vpmaxsd: either('66 0F38', 0x3d, COMMUTING_DWORDS),
  vpabsd: either('66 0F38', 0x1e, DWORDS),
  vpand: either('66 0F', 0xdb, COMMUTING_DWORDS),
  vpor: either('66 0F', 0xeb, COMMUTING_DWORDS),
  vpxor: either('66 0F', 0xef, COMMUTING_DWORDS),
  vpaddb: either('66 0F', 0xfc, COMMUTES),
  vpsubb: either('66 0F', 0xf8),
  vpminub: either('66 0F', 0xda, COMMUTES),
  vpmaxub: either('66 0F', 0xde, COMMUTES),
  vpslld: either('66 0F /6 ib', 0x72, { writes: 'vvvv', registerOnly: true }),
  vpsrld: either('66 0F /2 ib', 0x72, { writes: 'vvvv', registerOnly: true }),
  vpsrad: either('66 0F /4 ib', 0x72, { writes: 'vvvv', registerOnly: true }),
  vpsllq: either('66 0F EW1 /6 ib', 0x73, { writes: 'vvvv', registerOnly: true }),

  vpcmpeqd: vex('66 0F', 0x76, COMMUTES),
  vpcmpgtd: vex('66 0F', 0x66),
  vpcmpd: evex('66 0F3A ib', 0x1f, { bank: 'mask', ...DWORDS }),
  vblendvps: vex('66 0F3A ib', 0x4a, { role: 'blend' }),
  vblendps: vex('66 0F3A ib', 0x0c),
  vblendmps: evex('66 0F38', 0x65, DWORDS),
  vblendmpd: evex('66 0F38 W1', 0x65, QWORDS),
  vmovmskps: vex('0F', 0x50, { bank: 'general', registerOnly: true }),
  kmovw: vex('0F', 0x90, { bank: 'mask', fixedBytes: 2 }),
  kmovwStore: vex('0F', 0x91, { fixedBytes: 2 }),
  kmovwIn: vex('0F', 0x92, MASK_LOGIC),
  kmovwOut: vex('0F', 0x93, { bank: 'general', registerOnly: true }),
  kandw: vex('0F', 0x41, MASK_LOGIC),
  korw: vex('0F', 0x45, MASK_LOGIC),
  kxorw: vex('0F', 0x47, MASK_LOGIC),
  knotw: vex('0F', 0x44, MASK_LOGIC),

  vcvtdq2ps: either('0F', 0x5b, DWORDS),
  vcvttps2dq: either('F3 0F', 0x5b, DWORDS),
  vcvtdq2pd: either('F3 0F', 0xe6, { narrowing: 2 }),
  vcvttpd2dq: either('66 0F EW1', 0xe6, QWORDS),
  vcvtps2pd: either('0F', 0x5a, { narrowing: 2 }),
  vcvtpd2ps: either('66 0F EW1', 0x5a, QWORDS),
  vcvtsi2ss: either('F3 0F W1', 0x2a, { fixedBytes: 8 }),
  vcvtsi2sd: either('F2 0F W1', 0x2a, { fixedBytes: 8 }),
  vcvttss2si: either('F3 0F W1', 0x2c, { bank: 'general', fixedBytes: 4 }),
  vcvttsd2si: either('F2 0F W1', 0x2c, { bank: 'general', fixedBytes: 8 }),
  vcvtph2ps: either('66 0F38', 0x13, { narrowing: 2 }),
  vcvtps2ph: either('66 0F3A ib', 0x1d, { writes: 'rm', narrowing: 2 }),
  vpmovzxbd: either('66 0F38', 0x31, { narrowing: 4 }),
  vpmovzxwd: either('66 0F38', 0x33, { narrowing: 2 }),
  vpmovzxdq: either('66 0F38', 0x35, { narrowing: 2 }),
  vpmovsxdq: either('66 0F38', 0x25, { narrowing: 2 }),
  vpmovdb: evex('F3 0F38', 0x31, { writes: 'rm', narrowing: 4 }),
  vpmovdw: evex('F3 0F38', 0x33, { writes: 'rm', narrowing: 2 }),

  vbroadcastss: either('66 0F38', 0x18, { role: 'splat', fixedBytes: 4 }),
  vbroadcastsd: either('66 0F38 EW1', 0x19, { role: 'splat', fixedBytes: 8 }),
  /** Used at 16 bytes only, where `vbroadcastsd` does not exist. */
  vmovddup: either('F2 0F EW1', 0x12, { role: 'splat', fixedBytes: 8 }),
  vinsertps: either('66 0F3A ib', 0x21, { fixedBytes: 4 }),
  vinsertf128: either('66 0F3A ib', 0x18, { fixedBytes: 16 }),
  vinsertf32x8: evex('66 0F3A ib', 0x1a, { fixedBytes: 32 }),
  vextractf128: either('66 0F3A ib', 0x19, { writes: 'rm', fixedBytes: 16 }),
  vunpcklps: either('0F', 0x14),
  vunpckhps: either('0F', 0x15),
  vpunpcklbw: either('66 0F', 0x60),
  vpunpckhbw: either('66 0F', 0x68),
  vpunpcklwd: either('66 0F', 0x61),
  vpunpckhwd: either('66 0F', 0x69),
  vshufps: either('0F ib', 0xc6),
  vpshufd: either('66 0F ib', 0x70),
  vpshufb: either('66 0F38', 0x00),
  vpermps: either('66 0F38', 0x16),
  vpermq: either('66 0F3A W1 ib', 0x00),
  vperm2f128: vex('66 0F3A ib', 0x06),
  vshuff32x4: evex('66 0F3A ib', 0x23),
  vpermt2ps: evex('66 0F38', 0x7f),
} as const;

/** Instructions and prefixes with no operands, and the opcodes of jumps. */
export const BARE = {
  ret: [0xc3],
  int3: [0xcc],
  lock: [0xf0],
  pause: [0xf3, 0x90],
  rdtsc: [0x0f, 0x31],
  cpuid: [0x0f, 0xa2],
  xgetbv: [0x0f, 0x01, 0xd0],
  sfence: [0x0f, 0xae, 0xf8],
  vzeroupper: [0xc5, 0xf8, 0x77],
} as const;

export const JUMP = { always: [0xe9], conditional: [0x0f, 0x80], shortConditional: [0x70] } as const;

/** The recommended no-operation of each length from 1. */
export const NOPS: readonly (readonly number[])[] = [
  [0x90],
  [0x66, 0x90],
  [0x0f, 0x1f, 0x00],
  [0x0f, 0x1f, 0x40, 0x00],
  [0x0f, 0x1f, 0x44, 0x00, 0x00],
  [0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
  [0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
  [0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
];

/** Signed conditions, as added to the opcodes of `jo`, `seto` and `cmovo`. */
export const CONDITION = { eq: 4, ne: 5, lt: 12, ge: 13, le: 14, gt: 15 } as const;

export function opposite(condition: number): number {
  return condition ^ 1;
}

export function onCondition(encoding: Encoding, condition: number): Encoding {
  return { ...encoding, opcode: encoding.opcode + condition };
}

export function memoryBytes(encoding: Encoding, size: number): number {
  return encoding.fixedBytes || size / encoding.narrowing;
}

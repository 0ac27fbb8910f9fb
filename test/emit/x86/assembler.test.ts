import { describe, expect, it } from 'vitest';
import { Assembler, at, NONE, R12, R13, RBP, RSI, RSP } from '../../../src/emit/x86/assembler.ts';
import { FLOAT, memoryBytes, X86 } from '../../../src/emit/x86/encodings.ts';
import { disassemble, isInstalled } from './native.ts';

const ROWS = [
  ...Object.entries(X86),
  ...Object.entries(FLOAT).flatMap(([name, forms]) =>
    Object.entries(forms).map(([suffix, encoding]) => [name.replace('Mask', '') + suffix, encoding]),
  ),
];
const WIDTHS = { 1: 'BYTE', 2: 'WORD', 4: 'DWORD', 8: 'QWORD', 16: 'XMMWORD', 32: 'YMMWORD', 64: 'ZMMWORD' };
/** What objdump calls the EVEX form, where that differs. */
const EVEX_NAMES = {
  vroundps: 'vrndscaleps',
  vroundpd: 'vrndscalepd',
  vpand: 'vpandd',
  vpor: 'vpord',
  vpxor: 'vpxord',
  vinsertf128: 'vinsertf32x4',
  vextractf128: 'vextractf32x4',
};
const ONLY_16 =
  /^(vmovd|vmovs[sd]|vpinsr|vpextr|vinsertps|vcvtsi|vcvtts|bzhi|kmov|knot)|^v(?!broadcast|pm|pabs).*s[sd]$/;
const NOT_16 = /^(vbroadcastsd|vinsertf|vextractf|vperm(ps|2f|q)|vshuff|k(and|or|xor))/;

function sizesOf(name: string, { scheme }) {
  if (scheme === 'legacy') return [/^(push|pop|call|prefetch)/.test(name) ? 4 : name === 'seto' ? 1 : 8];
  if (ONLY_16.test(name)) return [16];
  if (name === 'vinsertf32x8') return [64];
  return [16, 32, 64].filter((size) => (size > 16 || !NOT_16.test(name)) && (size < 64 || scheme !== 'vex'));
}

function read(write: (assembler: Assembler) => void) {
  const assembler = new Assembler();
  write(assembler);
  return disassemble(assembler.finish()).map(({ text }) => text.replace('{evex} ', ''));
}

describe.runIf(isInstalled('objdump'))('objdump', () => {
  it('reads each row of the table as its name says, with the right operand size and displacement', () => {
    const cases = ROWS.flatMap(([name, encoding]) =>
      sizesOf(name, encoding).flatMap((size) => {
        const forced = encoding.scheme === 'either' ? [{ ...encoding, scheme: 'evex' }] : [];
        const variants = [encoding, ...forced].map((each) => ({ name, encoding: each, size, broadcast: false }));
        const broadcasts = encoding.broadcastBytes > 0 && encoding.scheme !== 'vex';
        return broadcasts ? [...variants, { name, encoding, size, broadcast: true }] : variants;
      }),
    );
    const lines = read((assembler) => {
      for (const { encoding, size, broadcast } of cases) {
        assembler.emit(encoding, size, 1, NONE, encoding.registerOnly ? 2 : { ...at(R13, 64, R12, 4), broadcast }, 64);
      }
    });
    expect(lines).toHaveLength(cases.length);
    for (const [position, { name, encoding, size, broadcast }] of cases.entries()) {
      const mnemonic = name.replace(/[A-Z].*/, '');
      expect([mnemonic, EVEX_NAMES[mnemonic]], lines[position]).toContain(lines[position].split(' ')[0]);
      if (encoding.registerOnly) continue;
      expect(lines[position]).toContain('[r13+r12*4+0x40]');
      if (encoding.scheme === 'legacy') continue;
      const width = broadcast
        ? `${WIDTHS[encoding.broadcastBytes]} BCST`
        : `${WIDTHS[memoryBytes(encoding, size)]} PTR`;
      expect(lines[position]).toMatch(new RegExp(`\\b${width}`));
    }
  });

  it('reads high registers, masks and the awkward addresses', () => {
    const lines = read((assembler) => {
      assembler.emit(FLOAT.vfmadd231.ps, 64, 31, 16, 24, 0, 7, true);
      assembler.emit(FLOAT.vfmadd231.pd.forms.factorLast, 32, 9, 15, 8);
      assembler.emit(FLOAT.vfmadd231.ss.forms.addendLast, 16, 17, 1, at(RSP, 6));
      assembler.emit(X86.vpslld, 32, NONE, 20, 9, 5);
      assembler.emit(X86.mov, 8, R12, NONE, at(RBP));
      assembler.emit(X86.mov, 8, RBP, NONE, at(R12, -129));
      assembler.emit(X86.seto, 1, NONE, NONE, RSI);
    });
    expect(lines).toEqual([
      'vfmadd231ps zmm31{k7}{z},zmm16,zmm24',
      'vfmadd132pd ymm9,ymm15,ymm8',
      'vfmadd213ss xmm17,xmm1,DWORD PTR [rsp+0x6]',
      'vpslld ymm20,ymm9,0x5',
      'mov r12,QWORD PTR [rbp+0x0]',
      'mov rbp,QWORD PTR [r12-0x81]',
      'seto sil',
    ]);
  });
});

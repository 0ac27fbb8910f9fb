/** What the processor says of itself through CPUID, and which of its registers the operating system saves. */
import { at, NONE, R10, RAX, RBX, RCX, RDX } from '../../emit/x86/assembler.ts';
import { BARE, X86 } from '../../emit/x86/encodings.ts';
import { Handwritten } from '../../emit/x86/handwritten.ts';
import { callable, freeCode, HOST_CONVENTION, placeCode } from './code-memory.ts';
import { addressOf } from './host-memory.ts';
import type { System } from './system.ts';

export interface Processor {
  readonly brand: string;
  /** Those of `AVX2_FEATURES` and `AVX512_FEATURES` that can be used. */
  readonly features: readonly string[];
  /** Data cache sizes by level, where it reports them. */
  readonly cacheBytes: Readonly<Partial<Record<'l1' | 'l2' | 'l3', number>>>;
}

/** Runs CPUID or XGETBV with these values in eax and ecx, and gives eax, ebx, ecx and edx. */
type Query = (instruction: 'cpuid' | 'xgetbv', eax: number, ecx: number) => readonly number[];

export const AVX2_FEATURES = ['avx', 'avx2', 'fma', 'f16c', 'bmi2'] as const;
const AVX512_FEATURES = ['avx512f', 'avx512dq', 'avx512bw', 'avx512vl'] as const;

const [EAX, EBX, ECX] = [0, 1, 2];
/** Leaf, register and bit. */
const FEATURE_BITS = {
  osxsave: [1, ECX, 27],
  avx: [1, ECX, 28],
  fma: [1, ECX, 12],
  f16c: [1, ECX, 29],
  avx2: [7, EBX, 5],
  bmi2: [7, EBX, 8],
  avx512f: [7, EBX, 16],
  avx512dq: [7, EBX, 17],
  avx512bw: [7, EBX, 30],
  avx512vl: [7, EBX, 31],
} as const;
/** The bits of XCR0 for the registers that each set uses. */
const SAVED_STATE = { avx2: 0x06, avx512: 0xe6 };
const EXTENDED_LEAVES = 0x8000_0000;
const BRAND_LEAVES = [0x8000_0002, 0x8000_0003, 0x8000_0004];
/** Intel's and AMD's, which have the same layout. */
const CACHE_LEAVES = [4, 0x8000_001d];
const MAX_CACHES = 8;
const INSTRUCTION_CACHE = 2;

/** The width of the vectors that kernels use on it, or 0 if it cannot run them. */
export function vectorBytesOf({ features }: Processor): 0 | 32 | 64 {
  const hasAll = (wanted: readonly string[]): boolean => wanted.every((feature) => features.includes(feature));
  return hasAll(AVX2_FEATURES) ? (hasAll(AVX512_FEATURES) ? 64 : 32) : 0;
}

export function readProcessor(system: System): Processor {
  const registers = new Uint32Array(new ArrayBuffer(16));
  const codes = [BARE.cpuid, BARE.xgetbv].map((instruction) => placeCode(system, emitQuery(instruction)));
  const [cpuid, xgetbv] = codes.map((code) => callable(code, 1));
  const processor = describeProcessor((instruction, eax, ecx) => {
    registers.set([eax, 0, ecx, 0]);
    (instruction === 'cpuid' ? cpuid : xgetbv)(addressOf(registers));
    return [...registers];
  });
  for (const code of codes) freeCode(system, code);
  return processor;
}

export function describeProcessor(query: Query): Processor {
  const [basicLimit, extendedLimit] = [0, EXTENDED_LEAVES].map((leaf) => query('cpuid', leaf, 0)[EAX]);
  const read = (leaf: number, subleaf = 0): readonly number[] =>
    leaf <= (leaf < EXTENDED_LEAVES ? basicLimit : extendedLimit) ? query('cpuid', leaf, subleaf) : [0, 0, 0, 0];
  const leaves = { 1: read(1), 7: read(7) };
  const has = (feature: keyof typeof FEATURE_BITS): boolean => {
    const [leaf, register, bit] = FEATURE_BITS[feature];
    return ((leaves[leaf][register] >>> bit) & 1) === 1;
  };
  const saved = has('osxsave') ? query('xgetbv', 0, 0)[EAX] : 0;
  const features = [
    ...((saved & SAVED_STATE.avx2) === SAVED_STATE.avx2 ? AVX2_FEATURES : []),
    ...((saved & SAVED_STATE.avx512) === SAVED_STATE.avx512 ? AVX512_FEATURES : []),
  ].filter(has);
  const brandBytes = new Uint8Array(new Uint32Array(BRAND_LEAVES.flatMap((leaf) => read(leaf))).buffer);
  const brand = String.fromCharCode(...brandBytes)
    .split('\0')[0]
    .trim();
  return { brand: brand || 'x86-64 processor', features, cacheBytes: readCaches(read) };
}

function readCaches(read: (leaf: number, subleaf: number) => readonly number[]): Processor['cacheBytes'] {
  const sizes: Record<string, number> = {};
  for (const leaf of CACHE_LEAVES) {
    for (let subleaf = 0; subleaf < MAX_CACHES; subleaf++) {
      const [kind, geometry, lastSet] = read(leaf, subleaf);
      const [type, level] = [kind & 31, (kind >> 5) & 7];
      if (type === 0) break;
      const [ways, partitions, lineBytes] = [geometry >>> 22, (geometry >> 12) & 1023, geometry & 4095];
      const bytes = (ways + 1) * (partitions + 1) * (lineBytes + 1) * (lastSet + 1);
      if (type !== INSTRUCTION_CACHE && level <= 3) sizes[`l${level}`] = bytes;
    }
  }
  return sizes;
}

/** A function that loads four registers from its argument, runs the instruction, and stores them back. */
export function emitQuery(instruction: readonly number[]): Uint8Array {
  const code = new Handwritten(HOST_CONVENTION);
  const registers = [...[RAX, RBX, RCX, RDX].entries()];
  code.load(R10, code.arguments[0]);
  for (const [position, register] of registers) code.emit(X86.mov, 4, register, NONE, at(R10, 4 * position));
  code.bare(instruction);
  for (const [position, register] of registers) code.emit(X86.movStore, 4, register, NONE, at(R10, 4 * position));
  code.return(0);
  return code.finish();
}

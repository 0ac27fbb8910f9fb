/** The WebAssembly instructions that kernels use, by their names in the specification. */
import { unsigned } from './binary.ts';

const SIMD_PREFIX = 0xfd;
const SATURATING_PREFIX = 0xfc;

/** Each entry gives the first code of a run of consecutive instructions. `_` skips a code. */
type Runs = readonly (readonly [first: number, prefix: string, names: string])[];

const PLAIN: Runs = [
  [0x02, '', 'block loop if else'],
  [0x0b, '', 'end br br_if'],
  [0x1b, '', 'select'],
  [0x20, 'local.', 'get set tee'],
  [0x28, '', 'i32.load _ f32.load f64.load _ i32.load8_u _ i32.load16_u'],
  [0x36, '', 'i32.store _ f32.store f64.store i32.store8 i32.store16'],
  [0x41, '', 'i32.const i64.const f32.const f64.const'],
  [0x45, 'i32.', 'eqz eq ne lt_s _ gt_s _ le_s _ ge_s'],
  [0x5b, 'f32.', 'eq ne lt gt le ge'],
  [0x61, 'f64.', 'eq ne lt gt le ge'],
  [0x6a, 'i32.', 'add sub mul _ div_u _ rem_u and or xor shl shr_s shr_u'],
  [0x86, 'i64.', 'shl _ shr_u'],
  [0x8b, 'f32.', 'abs neg _ floor _ nearest sqrt add sub mul div min max'],
  [0x99, 'f64.', 'abs neg _ floor _ nearest sqrt add sub mul div min max'],
  [0xa7, '', 'i32.wrap_i64'],
  [0xad, '', 'i64.extend_i32_u'],
  [0xb2, 'f32.', 'convert_i32_s _ _ _ demote_f64'],
  [0xb7, 'f64.', 'convert_i32_s _ _ _ promote_f32'],
  [0xbc, '', 'i32.reinterpret_f32 i64.reinterpret_f64 f32.reinterpret_i32 f64.reinterpret_i64'],
];

const SATURATING: Runs = [[0x00, 'i32.', 'trunc_sat_f32_s _ trunc_sat_f64_s']];

const SIMD: Runs = [
  [0x00, 'v128.', 'load _ _ _ _ _ _ _ load16_splat load32_splat load64_splat store const'],
  [0x0d, '', 'i8x16.shuffle _ _ _ i32x4.splat _ f32x4.splat f64x2.splat'],
  [0x1b, 'i32x4.', 'extract_lane replace_lane'],
  [0x1f, 'f32x4.', 'extract_lane replace_lane'],
  [0x21, 'f64x2.', 'extract_lane replace_lane'],
  [0x37, 'i32x4.', 'eq ne lt_s _ gt_s _ le_s _ ge_s'],
  [0x41, 'f32x4.', 'eq ne lt gt le ge'],
  [0x47, 'f64x2.', 'eq ne lt gt le ge'],
  [0x4d, 'v128.', 'not and _ or xor bitselect any_true'],
  [0x54, 'v128.', 'load8_lane load16_lane load32_lane load64_lane store8_lane store16_lane store32_lane store64_lane'],
  [0x5c, '', 'v128.load32_zero v128.load64_zero f32x4.demote_f64x2_zero f64x2.promote_low_f32x4'],
  [0x68, 'f32x4.', 'floor _ nearest'],
  [0x6e, 'i8x16.', 'add _ _ sub _ _ _ _ _ min_u _ max_u'],
  [0x75, 'f64x2.', 'floor'],
  [0x89, 'i16x8.', 'extend_low_i8x16_u'],
  [0x94, 'f64x2.', 'nearest'],
  [0xa0, 'i32x4.', 'abs neg _ _ _ _ _ _ _ extend_low_i16x8_u _ shl shr_s shr_u add _ _ sub'],
  [0xb5, 'i32x4.', 'mul min_s _ max_s'],
  [0xc7, 'i64x2.', 'extend_low_i32x4_s'],
  [0xe0, 'f32x4.', 'abs neg _ sqrt add sub mul div _ _ pmin pmax'],
  [0xec, 'f64x2.', 'abs neg _ sqrt add sub mul div _ _ pmin pmax'],
  [0xf8, '', 'i32x4.trunc_sat_f32x4_s _ f32x4.convert_i32x4_s _ i32x4.trunc_sat_f64x2_s_zero'],
  [0xfe, 'f64x2.', 'convert_low_i32x4_s'],
  [0x101, 'i32x4.', 'relaxed_trunc_f32x4_s _ relaxed_trunc_f64x2_s_zero'],
  [0x105, '', 'f32x4.relaxed_madd _ f64x2.relaxed_madd _ _ _ i32x4.relaxed_laneselect'],
];

function expand(runs: Runs, encode: (code: number) => number[]): [string, number[]][] {
  return runs.flatMap(([first, prefix, names]) =>
    names
      .split(' ')
      .flatMap((name, at): [string, number[]][] => (name === '_' ? [] : [[prefix + name, encode(first + at)]])),
  );
}

const ENCODINGS: ReadonlyMap<string, readonly number[]> = new Map([
  ...expand(PLAIN, (code) => [code]),
  ...expand(SATURATING, (code) => [SATURATING_PREFIX, code]),
  ...expand(SIMD, (code) => [SIMD_PREFIX, ...unsigned(code)]),
]);

export function encodingOf(name: string): readonly number[] {
  const bytes = ENCODINGS.get(name);
  if (!bytes) throw new TypeError(`WebAssembly emitter: no instruction ${name}`);
  return bytes;
}

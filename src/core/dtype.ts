export const DTYPES = ['bool', 'u8', 'i32', 'f16', 'bf16', 'f32', 'f64'] as const;
export type DType = (typeof DTYPES)[number];

/** What `data()` returns for each dtype. Halves are widened. */
export interface ArrayOf<Memory extends ArrayBufferLike = ArrayBufferLike> {
  bool: Uint8Array<Memory>;
  u8: Uint8Array<Memory>;
  i32: Int32Array<Memory>;
  f16: Float32Array<Memory>;
  bf16: Float32Array<Memory>;
  f32: Float32Array<Memory>;
  f64: Float64Array<Memory>;
}

export const BYTES: Readonly<Record<DType, number>> = { bool: 1, u8: 1, i32: 4, f16: 2, bf16: 2, f32: 4, f64: 8 };

export function isHalf(dtype: DType): dtype is 'f16' | 'bf16' {
  return dtype === 'f16' || dtype === 'bf16';
}

export function isFloat(dtype: DType): boolean {
  return dtype === 'f32' || dtype === 'f64' || isHalf(dtype);
}

/** The dtype of a binary operation's result, as in PyTorch. */
export function promote(a: DType, b: DType): DType {
  if (a === b) return a;
  if (isHalf(a) && isHalf(b)) return 'f32';
  return DTYPES.indexOf(a) > DTYPES.indexOf(b) ? a : b;
}

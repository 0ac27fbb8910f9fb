/** The dtype rules again, for the type checker, so that `data()` is typed without a cast. */
import type { DType } from '../core/dtype.ts';

type Half = 'f16' | 'bf16';
type Float = Half | 'f32' | 'f64';

interface Below {
  bool: never;
  u8: 'bool';
  i32: 'bool' | 'u8';
  f16: 'bool' | 'u8' | 'i32';
  bf16: 'bool' | 'u8' | 'i32';
  f32: 'bool' | 'u8' | 'i32' | Half;
  f64: Exclude<DType, 'f64'>;
}

export type Promoted<A extends DType, B extends DType> = A extends DType
  ? B extends A | Below[A]
    ? A
    : A extends Below[B]
      ? B
      : 'f32'
  : never;

export type Floated<D extends DType> = D extends Float ? D : 'f32';
export type Summed<D extends DType> = D extends Float ? D : 'i32';
/** Whether an integer dtype can hold a number is known only when the program runs. */
type WithNumber<D extends DType> = D extends Float ? D : (D extends 'bool' ? 'i32' : D) | 'f32';
/** With a tensor of dtype `E`, or with a number where `E` is `never`. */
export type Combined<D extends DType, E extends DType> = [E] extends [never] ? WithNumber<D> : Promoted<D, E>;

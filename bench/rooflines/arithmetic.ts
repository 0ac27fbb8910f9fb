/** Counts a function's arithmetic from its IR, on the path that ordinary numbers take. */
import { type DType, isHalf } from '../../src/core/dtype.ts';
import { Builder, type Dialect } from '../../src/ir/builder.ts';
import type { Opcode } from '../../src/ir/kernel.ts';
import type { Value } from '../../src/ir/value.ts';
import { ELEMENTWISE, type Elementwise, type ElementwiseOp } from '../../src/ops/elementwise.ts';
import { decode, encode, REGISTER_TYPE } from '../../src/ops/storage.ts';

/** The peak counts a multiply-add as two. A division or a root is the four multiply-adds that refine an estimate. */
const WEIGHTS: Partial<Record<Opcode, number>> = { fma: 2, div: 8, sqrt: 8, bitcast: 0 };

/** Branches and loops hold the special cases, and count for nothing. */
function flopsOf(dialect: Dialect, type: 'f32' | 'f64' | 'i32', compute: (x: Value, y: Value) => Value): number {
  const builder = new Builder(dialect);
  const memory = builder.buffer(type);
  const result = builder.variable(compute(builder.load(memory, 0), builder.load(memory, 1)));
  // An assignment keeps it from being dropped as unused.
  result.set(result);
  const { body } = builder.finish('counted');
  return body.reduce((sum, step) => sum + (step.kind === 'compute' ? (WEIGHTS[step.op] ?? 1) : 0), 0);
}

export function functionFlops(dialect: Dialect, op: ElementwiseOp, dtype: DType): number {
  const { formula }: Elementwise = ELEMENTWISE[op];
  return flopsOf(dialect, REGISTER_TYPE[dtype], formula);
}

/** To widen one element as it is loaded, and to round one as it is stored. */
export function conversionFlops(dialect: Dialect, dtype: DType): { load: number; store: number } {
  if (!isHalf(dtype)) return { load: 0, store: 0 };
  return {
    load: flopsOf(dialect, 'i32', (bits) => decode(bits, dtype)),
    store: flopsOf(dialect, 'f32', (value) => encode(value, dtype)),
  };
}

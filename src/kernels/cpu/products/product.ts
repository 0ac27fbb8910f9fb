/** A batched matrix product over a program's buffers: what matmul steps, pointwise convolutions and splits all become. */
import { BYTES, type DType } from '../../../core/dtype.ts';
import { contiguous, type Layout } from '../../../core/layout.ts';
import type { Shape } from '../../../core/shape.ts';
import type { Formula, MatmulStep, Step, StepInput, View } from '../../../graph/step.ts';
import type { Value } from '../../../ir/value.ts';
import { ELEMENT_TYPE, REGISTER_TYPE } from '../../../ops/storage.ts';
import { type Bound, type BufferSlot, inputBuffer, type LayoutSpec, layoutSpec, outputBuffer } from '../../launch.ts';
import type { CpuTarget } from '../../target.ts';
import type { Matrix } from './copy.ts';

export interface Operand extends View, Pick<StepInput, 'reused' | 'nonZeros'> {}

/** Where sums go, and what is done to them on the way. */
export interface Destination extends Layout {
  readonly memory: BufferSlot;
  readonly epilogue: Formula;
}

export interface Product {
  readonly dtype: DType;
  readonly batch: Shape;
  readonly m: number;
  readonly n: number;
  readonly k: number;
  /** Over [...batch, m, k]. */
  readonly a: Operand;
  /** Over [...batch, k, n]. */
  readonly b: Operand;
  /** Over [...batch, m, n]. */
  readonly output: Destination;
}

export type SumType = 'f32' | 'f64' | 'i32';

/** How products of one dtype are summed on one target. */
export interface Arithmetic {
  readonly type: SumType;
  readonly bytes: number;
  readonly lanes: number;
}

export function arithmeticOf(dtype: DType, { vectorBytes }: CpuTarget): Arithmetic {
  const type = REGISTER_TYPE[dtype];
  return { type, bytes: BYTES[type], lanes: vectorBytes / BYTES[type] };
}

export function destinationOf(step: Step, shape: Shape, epilogue: Formula): Destination {
  return { ...contiguous(shape), memory: outputBuffer(step.output.dtype), epilogue };
}

export function operandOf(step: Step, view: View): Operand {
  const { reused, nonZeros } = step.inputs[view.input];
  return { ...view, reused, nonZeros };
}

export function productOf(step: MatmulStep): Product {
  const { batch, m, n, k } = step;
  // Any stride walks an axis of one element, and 1 suits the most kernels.
  const operand = (view: View, shape: Shape): Operand => {
    const strides = view.strides.map((stride, axis) => (shape[axis - batch.length] === 1 ? 1 : stride));
    return operandOf(step, { ...view, strides });
  };
  const output = destinationOf(step, [...batch, m, n], step.epilogue);
  const { dtype } = step.inputs[step.a.input];
  return { dtype, batch, m, n, k, a: operand(step.a, [m, k]), b: operand(step.b, [k, n]), output };
}

export function rowStride({ strides }: Layout): number {
  return strides[strides.length - 2];
}

export function columnStride({ strides }: Layout): number {
  return strides[strides.length - 1];
}

/** Whether the output is contiguous down the columns, so that sums have to be transposed on their way to it. */
export function isTurned({ output, n }: Product): boolean {
  return columnStride(output) !== 1 && n > 1;
}

/** The same destination over other axes. */
export function restride(output: Destination, change: (strides: readonly number[]) => number[]): Destination {
  const epilogue = output.epilogue.map((term) =>
    'strides' in term ? { ...term, strides: change(term.strides) } : term,
  );
  return { ...output, strides: change(output.strides), epilogue };
}

/** Cᵀ = Bᵀ Aᵀ: the same outputs, with the operands' roles exchanged. */
export function transposed(product: Product): Product {
  const swap = (strides: readonly number[]): number[] => [...strides.slice(0, -2), ...strides.slice(-2).reverse()];
  const turn = (operand: Operand): Operand => ({ ...operand, strides: swap(operand.strides) });
  const { m, n, a, b, output } = product;
  return { ...product, m: n, n: m, a: turn(b), b: turn(a), output: restride(output, swap) };
}

export interface OperandSpec {
  readonly memory: BufferSlot;
  readonly dtype: DType;
  readonly layout: LayoutSpec;
}

export function operandSpec(operand: View, dtype: DType, layout: LayoutSpec = layoutSpec(operand)): OperandSpec {
  return { memory: inputBuffer(operand.input, dtype), dtype, layout };
}

export function addressOf({ strides, offset }: Bound<LayoutSpec>, coordinates: readonly Value[]): Value {
  return coordinates.reduce((address, coordinate, axis) => address.add(coordinate.mul(strides[axis])), offset);
}

/** The part of an operand that starts at `coordinates`, which are [...batch, row, column]. */
export function matrixAt({ memory, dtype, layout }: Bound<OperandSpec>, coordinates: readonly Value[]): Matrix {
  const [rowStride, columnStride] = layout.strides.slice(-2);
  return { memory, dtype, start: addressOf(layout, coordinates), rowStride, columnStride };
}

/** Whether sums read this dtype as it is stored. */
export function isStoredAsSummed(dtype: DType): boolean {
  return ELEMENT_TYPE[dtype] === REGISTER_TYPE[dtype];
}

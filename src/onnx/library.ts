/** The tensor functions that operators are written in, and the passage of values between tensors and the host. */
import { type DType, isFloat } from '../core/dtype.ts';
import { ModelError } from '../core/errors.ts';
import { formatShape, type Shape, sizeOf } from '../core/shape.ts';
import type { Engine } from '../runtime/engine.ts';
import { type TensorFunctions, tensorFunctions } from '../runtime/functions.ts';
import type { Runtime } from '../runtime/runtime.ts';
import type { Tensor } from '../runtime/tensor.ts';
import { fitsHost, HostArray } from './host-array.ts';

export type Value = Tensor | HostArray;

/** Whether a constant is likelier to be a shape, an index or a scalar than a weight. */
export function isKeptOnHost({ dtype, shape }: { readonly dtype: DType; readonly shape: Shape }): boolean {
  return isFloat(dtype) ? sizeOf(shape) === 1 : fitsHost(shape);
}

/** The position of the first value that a tensor could not hold, or −1. */
export function firstMisfit({ dtype, numbers }: HostArray): number {
  return dtype === 'i32' ? numbers.findIndex((number) => (number | 0) !== number) : -1;
}

/** A second handle on the same values. */
export function share(tensor: Tensor): Tensor {
  return tensor.cast(tensor.dtype);
}

export async function hostArrayOf(tensor: Tensor): Promise<HostArray> {
  if (!fitsHost(tensor.shape))
    throw new ModelError(`${formatShape(tensor.shape)} is too large for a list of sizes or axes`);
  return HostArray.of(tensor.dtype, tensor.shape, await tensor.data());
}

export interface Library extends TensorFunctions {
  readonly engine: Engine;
  /** 0, 1, ..., `count` − 1, as `i32`. */
  positions(count: number): Tensor;
  tensorOf(value: Value): Tensor;
}

export function libraryOf(runtime: Runtime): Library {
  const functions = tensorFunctions(runtime.engine);
  return {
    ...functions,
    engine: runtime.engine,
    positions: (count) => functions.arange(0, count, 1, 'i32'),
    tensorOf(value: Value): Tensor {
      if (!(value instanceof HostArray)) return value;
      const { dtype, shape, numbers } = value;
      const misfit = firstMisfit(value);
      if (misfit >= 0) throw new ModelError(`a value does not fit i32: ${value.values[misfit]}`);
      return numbers.length === 1 ? functions.full(shape, numbers[0], dtype) : functions.tensor(numbers, shape, dtype);
    },
  };
}

/** Nodes that hold values from outside. */
import type { DType } from '../core/dtype.ts';
import { DTypeError, OutOfMemoryError } from '../core/errors.ts';
import type { HostBuffer, HostTensor } from '../core/host-buffer.ts';
import type { Shape } from '../core/shape.ts';
import { cast } from '../graph/build/elementwise.ts';
import { Node } from '../graph/node.ts';
import { arrayOver, copyValues, type TensorValues } from './arrays.ts';
import type { Engine } from './engine.ts';

/** A synchronous call cannot wait to learn what is garbage, so only what could never fit is refused here. */
export function allocateHost({ memory }: Engine, bytes: number): HostBuffer {
  const { limitBytes } = memory.host;
  if (bytes > limitBytes)
    throw new OutOfMemoryError(`a tensor of ${bytes} bytes is over the memory limit of ${limitBytes}`);
  try {
    return memory.allocateOwn(bytes);
  } catch (error) {
    throw error instanceof RangeError
      ? new OutOfMemoryError(`cpu could not allocate ${bytes} bytes`, { cause: error })
      : error;
  }
}

export function hostNode({ memory }: Engine, { data, shape, dtype }: HostTensor): Node {
  return Node.of(memory.adopt(data), shape, dtype);
}

export function valuesNode(
  engine: Engine,
  values: TensorValues,
  shape: Shape | undefined,
  dtype: DType | undefined,
): Node {
  const copier = engine.fleet.seats.find(({ device }) => device.copyHost)?.device;
  const copied = copyValues(values, shape, dtype, (bytes) => allocateHost(engine, bytes), copier);
  const node = cast(hostNode(engine, copied), copied.finalDType);
  // A half is rounded once and kept, which frees the wider copy.
  node.wanted = true;
  return node;
}

export function indexNode(engine: Engine, values: TensorValues): Node {
  const copied = copyValues(values, undefined, 'f64', (bytes) => allocateHost(engine, bytes));
  const indices = arrayOver(copied.data, 'f64', copied.data.byteLength / 8);
  const stray = indices.find((index) => !Number.isInteger(index));
  if (stray !== undefined) throw new DTypeError(`take: index ${stray} is not a whole number`);
  return valuesNode(engine, indices, copied.shape, 'i32');
}

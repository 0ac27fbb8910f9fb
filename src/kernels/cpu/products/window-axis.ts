/** One axis of a convolution's window, as kernels see it. */
import type { ConvStep } from '../../../graph/step.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, size, stride, type ValueSlot } from '../../launch.ts';

export type WindowAxis = Readonly<Record<'input' | 'output' | 'taps' | 'stride' | 'dilation' | 'padding', ValueSlot>>;

export function windowAxis({ window, imageShape, outputShape }: ConvStep, axis: number): WindowAxis {
  return {
    input: size(imageShape[2 + axis]),
    output: size(outputShape[2 + axis]),
    taps: size(window.size[axis]),
    stride: stride(window.stride[axis]),
    dilation: size(window.dilation[axis]),
    padding: size(window.padding[axis]),
  };
}

/** A run of positions. */
export interface Extent {
  readonly first: Value;
  readonly length: Value;
}

/** Which of `outputs`, counted from their first, see the image through `tap`, and where in it the first of them looks. */
export function inside(axis: Bound<WindowAxis>, outputs: Extent, tap: Value): Extent & { readonly source: Value } {
  const origin = outputs.first.mul(axis.stride).add(tap.mul(axis.dilation)).sub(axis.padding);
  const stepsTo = (position: Value): Value => position.sub(origin).max(0).add(axis.stride).sub(1).div(axis.stride);
  const first = stepsTo(origin.like(0));
  const end = stepsTo(axis.input).min(outputs.length);
  return { first, length: end.sub(first).max(0), source: origin.add(first.mul(axis.stride)) };
}

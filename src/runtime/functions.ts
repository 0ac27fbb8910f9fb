/** The functions that make tensors, or combine several. */
import { checkOptionTypes } from '../core/arguments.ts';
import type { DType } from '../core/dtype.ts';
import { ArgumentError } from '../core/errors.ts';
import { checkShape, type Shape } from '../core/shape.ts';
import type { Explanation } from '../dispatch/explanation.ts';
import { checkStrategy } from '../dispatch/strategy.ts';
import { arange, eye, random } from '../graph/build/creation.ts';
import { checkDType, checkNumber, type Operand, scalar, where } from '../graph/build/elementwise.ts';
import { concat, stack } from '../graph/build/joining.ts';
import type { Node } from '../graph/node.ts';
import type { Nested, TensorValues, TypedArray } from './arrays.ts';
import type { Engine } from './engine.ts';
import { explanationOf, Handle, makeReady, type WaitOptions } from './handle.ts';
import { valuesNode } from './leaves.ts';
import { Request } from './request.ts';
import { Tensor } from './tensor.ts';
import type { Combined, Promoted } from './types.ts';

type InferredDType<Values> =
  Values extends Nested<number | Float32Array>
    ? 'f32'
    : Values extends Nested<Float64Array>
      ? 'f64'
      : Values extends Nested<Uint8Array | Uint8ClampedArray>
        ? 'u8'
        : Values extends Nested<boolean>
          ? 'bool'
          : Values extends Nested<TypedArray>
            ? 'i32'
            : DType;

export interface RandomOptions<D extends DType> {
  /** The same seed gives the same values. Without one, each call differs. */
  readonly seed?: number;
  readonly dtype?: D;
}

export interface PlanOptions extends Pick<WaitOptions, 'strategy'> {
  /** Opens and measures every allowed device first, so that none is judged by an estimate. */
  readonly everyDevice?: boolean;
}

export interface TensorFunctions {
  /** Copies a number, nested arrays or a typed array, which keeps its dtype unless one is given. */
  tensor<Values extends TensorValues>(values: Values, shape?: Shape): Tensor<InferredDType<Values>>;
  tensor<D extends DType>(values: TensorValues, shape: Shape | undefined, dtype: D): Tensor<D>;
  zeros<D extends DType = 'f32'>(shape: Shape, dtype?: D): Tensor<D>;
  ones<D extends DType = 'f32'>(shape: Shape, dtype?: D): Tensor<D>;
  full<D extends DType = 'f32'>(shape: Shape, value: number | boolean, dtype?: D): Tensor<D>;
  /** From `start` up to and not including `stop`; with one bound, from 0. */
  arange<D extends DType = 'f32'>(start: number, stop?: number, step?: number, dtype?: D): Tensor<D>;
  eye<D extends DType = 'f32'>(rows: number, columns?: number, dtype?: D): Tensor<D>;
  /** Uniform on [0, 1). */
  rand<D extends DType = 'f32'>(shape: Shape, options?: RandomOptions<D>): Tensor<D>;
  /** Standard normal. */
  randn<D extends DType = 'f32'>(shape: Shape, options?: RandomOptions<D>): Tensor<D>;
  where(mask: Tensor, ifTrue: number, ifFalse: number): Tensor<'f32'>;
  where<D extends DType, E extends DType = never>(
    mask: Tensor,
    ifTrue: Tensor<D>,
    ifFalse: Tensor<E> | number,
  ): Tensor<Combined<D, E>>;
  where<E extends DType>(mask: Tensor, ifTrue: number, ifFalse: Tensor<E>): Tensor<Combined<E, never>>;
  concat<D extends DType>(tensors: readonly Tensor<D>[], axis?: number): Tensor<Promoted<D, D>>;
  stack<D extends DType>(tensors: readonly Tensor<D>[], axis?: number): Tensor<Promoted<D, D>>;
  /** Computes several tensors as one graph, and leaves them on their devices. */
  ready(...tensors: readonly Tensor[]): Promise<void>;
  /** What `explain()` would say after a read, without running anything. */
  plan(tensors: Tensor | readonly Tensor[], options?: PlanOptions): Promise<Explanation>;
}

export function tensorFunctions(engine: Engine): TensorFunctions {
  const wrap = <D extends DType>(node: Node): Tensor<D> => new Tensor(engine, node);
  const operand = (op: string, value: unknown): Operand =>
    typeof value === 'number' ? value : Handle.nodeOf(op, value, engine);
  const filled = <D extends DType>(op: string, shape: Shape, value: number, dtype: DType = 'f32'): Tensor<D> =>
    wrap(scalar(checkNumber(op, 'the value', value), checkDType(op, dtype), checkShape(op, shape)));
  const drawn = <D extends DType>(op: 'rand' | 'randn', shape: Shape, options: RandomOptions<D> = {}): Tensor<D> => {
    const checked = checkShape(op, shape);
    const { seed, dtype } = checkOptionTypes(op, options, { seed: 'number', dtype: 'checked later' });
    return wrap(random(op, checked, seed ?? Math.floor(Math.random() * 2 ** 53), checkDType(op, dtype ?? 'f32')));
  };
  const nodesOf = (op: string, tensors: readonly Tensor[]): Node[] => {
    if (!Array.isArray(tensors) || tensors.length === 0)
      throw new ArgumentError(`${op}: expected an array of at least one tensor`);
    return Array.from(tensors, (tensor) => Handle.nodeOf(op, tensor, engine));
  };
  return {
    tensor: (values: TensorValues, shape?: Shape, dtype?: DType) =>
      wrap(valuesNode(engine, values, shape, dtype && checkDType('tensor', dtype))),
    zeros: (shape, dtype) => filled('zeros', shape, 0, dtype),
    ones: (shape, dtype) => filled('ones', shape, 1, dtype),
    full: (shape, value, dtype) => filled('full', shape, typeof value === 'boolean' ? +value : value, dtype),
    arange: (start, stop, step = 1, dtype) =>
      wrap(arange(stop === undefined ? 0 : start, stop ?? start, step, checkDType('arange', dtype ?? 'f32'))),
    eye: (rows, columns = rows, dtype) => wrap(eye(rows, columns, checkDType('eye', dtype ?? 'f32'))),
    rand: (shape, options) => drawn('rand', shape, options),
    randn: (shape, options) => drawn('randn', shape, options),
    where: (mask: Tensor, ifTrue: unknown, ifFalse: unknown) =>
      wrap<never>(where(Handle.nodeOf('where', mask, engine), operand('where', ifTrue), operand('where', ifFalse))),
    concat: (tensors, axis = 0) => wrap(concat(nodesOf('concat', tensors), axis)),
    stack: (tensors, axis = 0) => wrap(stack(nodesOf('stack', tensors), axis)),
    ready: async (...tensors) => (tensors.length > 0 ? makeReady(engine, nodesOf('ready', tensors)) : undefined),
    async plan(tensors, options = {}) {
      const { strategy, everyDevice } = checkOptionTypes('plan', options, {
        strategy: 'checked later',
        everyDevice: 'boolean',
      });
      const request = new Request(nodesOf('plan', [tensors].flat()), true);
      if (strategy !== undefined) checkStrategy('plan', strategy);
      request.strategy = strategy;
      return explanationOf(engine, await engine.preview(request, everyDevice));
    },
  };
}

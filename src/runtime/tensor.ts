/** The tensor's operations. Each checks its operands and adds a node to the graph; nothing runs until a read. */
import { checkOptionTypes, type OptionTypes } from '../core/arguments.ts';
import type { DType } from '../core/dtype.ts';
import { ArgumentError } from '../core/errors.ts';
import { binary, cast, checkDType, checkNumber, clip, type Operand, pow, unary } from '../graph/build/elementwise.ts';
import { type PadOptions, type PadWidths, pad } from '../graph/build/joining.ts';
import { matmul } from '../graph/build/matmul.ts';
import { layerNorm, type ReduceOptions, reduce, softmax, type VarianceOptions } from '../graph/build/reductions.ts';
import { take, topK } from '../graph/build/selection.ts';
import * as views from '../graph/build/views.ts';
import * as windows from '../graph/build/windows.ts';
import { keepingAlive, type Node } from '../graph/node.ts';
import type { ElementwiseOp } from '../ops/elementwise.ts';
import type { TensorValues } from './arrays.ts';
import type { Engine } from './engine.ts';
import { Handle } from './handle.ts';
import { indexNode } from './leaves.ts';
import { checkDeviceName } from './options.ts';
import type { Combined, Floated, Promoted, Summed } from './types.ts';

export interface ConvOptions extends windows.WindowOptions {
  /** One value per output channel. */
  readonly bias?: Tensor;
  readonly groups?: number;
}

export interface LayerNormOptions {
  readonly weight?: Tensor;
  readonly bias?: Tensor;
  readonly eps?: number;
}

export interface TopKOptions {
  readonly axis?: number;
  /** `false` selects the smallest. */
  readonly largest?: boolean;
}

const CONV_OPTIONS: OptionTypes = { bias: 'object', groups: 'number', ...windows.WINDOW_OPTIONS };
const LAYER_NORM_OPTIONS: OptionTypes = { weight: 'object', bias: 'object', eps: 'number' };
const TOP_K_OPTIONS: OptionTypes = { axis: 'number', largest: 'boolean' };

/** An immutable array of numbers, computed when it is read. Names and broadcasting follow NumPy. */
export class Tensor<D extends DType = DType> extends Handle<D> {
  /** Pins the tensor, and the work on it, to a device. */
  to(deviceId: string): Tensor<D> {
    return this.#wrap(views.pinned(this.node('to'), checkDeviceName('to', deviceId)));
  }

  matmul<E extends DType>(other: Tensor<E>): Tensor<Summed<Promoted<D, E>>> {
    return this.#wrap(matmul(this.node('matmul'), this.#other('matmul', other)));
  }

  /** This is NCHW, and the filter is OIHW. */
  conv2d<E extends DType>(filter: Tensor<E>, options: ConvOptions = {}): Tensor<Floated<Promoted<D, E>>> {
    const { bias, groups = 1 } = checkOptionTypes('conv2d', options, CONV_OPTIONS);
    const shift = bias ? this.#other('conv2d', bias) : undefined;
    return this.#wrap(windows.conv2d(this.node('conv2d'), this.#other('conv2d', filter), shift, groups, options));
  }

  /** The stride defaults to the size. */
  maxPool2d(size: windows.Size2d, options: windows.PoolOptions = {}): Tensor<D> {
    return this.#wrap(windows.maxPool2d(this.node('maxPool2d'), size, options));
  }

  avgPool2d(size: windows.Size2d, options: windows.AveragePoolOptions = {}): Tensor<Floated<D>> {
    return this.#wrap(windows.avgPool2d(this.node('avgPool2d'), size, options));
  }

  add<E extends DType = never>(other: Tensor<E> | number): Tensor<Combined<D, E>> {
    return this.#binary('add', other);
  }

  sub<E extends DType = never>(other: Tensor<E> | number): Tensor<Combined<D, E>> {
    return this.#binary('sub', other);
  }

  mul<E extends DType = never>(other: Tensor<E> | number): Tensor<Combined<D, E>> {
    return this.#binary('mul', other);
  }

  div<E extends DType = never>(other: Tensor<E> | number): Tensor<Floated<Combined<D, E>>> {
    return this.#binary('div', other);
  }

  maximum<E extends DType = never>(other: Tensor<E> | number): Tensor<Combined<D, E>> {
    return this.#binary('maximum', other);
  }

  minimum<E extends DType = never>(other: Tensor<E> | number): Tensor<Combined<D, E>> {
    return this.#binary('minimum', other);
  }

  pow<E extends DType = never>(exponent: Tensor<E> | number): Tensor<Combined<D, E>> {
    return this.#wrap(pow(this.node('pow'), this.#operand('pow', exponent)));
  }

  eq(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('eq', other);
  }

  ne(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('ne', other);
  }

  lt(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('lt', other);
  }

  le(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('le', other);
  }

  gt(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('gt', other);
  }

  ge(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('ge', other);
  }

  and(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('and', other);
  }

  or(other: Tensor | number): Tensor<'bool'> {
    return this.#binary('or', other);
  }

  not(): Tensor<'bool'> {
    return this.#unary('not');
  }

  neg(): Tensor<D> {
    return this.#unary('neg');
  }

  abs(): Tensor<D> {
    return this.#unary('abs');
  }

  floor(): Tensor<D> {
    return this.#unary('floor');
  }

  /** Halves go to the even neighbour. */
  round(): Tensor<D> {
    return this.#unary('round');
  }

  relu(): Tensor<D> {
    return this.#unary('relu');
  }

  sqrt(): Tensor<Floated<D>> {
    return this.#unary('sqrt');
  }

  exp(): Tensor<Floated<D>> {
    return this.#unary('exp');
  }

  log(): Tensor<Floated<D>> {
    return this.#unary('log');
  }

  sin(): Tensor<Floated<D>> {
    return this.#unary('sin');
  }

  cos(): Tensor<Floated<D>> {
    return this.#unary('cos');
  }

  erf(): Tensor<Floated<D>> {
    return this.#unary('erf');
  }

  sigmoid(): Tensor<Floated<D>> {
    return this.#unary('sigmoid');
  }

  tanh(): Tensor<Floated<D>> {
    return this.#unary('tanh');
  }

  silu(): Tensor<Floated<D>> {
    return this.#unary('silu');
  }

  softplus(): Tensor<Floated<D>> {
    return this.#unary('softplus');
  }

  leakyRelu(slope = 0.01): Tensor<Floated<D>> {
    return this.#binary('leakyRelu', checkNumber('leakyRelu', 'the slope', slope));
  }

  elu(alpha = 1): Tensor<Floated<D>> {
    return this.#binary('elu', checkNumber('elu', 'alpha', alpha));
  }

  gelu(options?: { readonly approximate?: 'none' | 'tanh' }): Tensor<Floated<D>> {
    const form = checkOptionTypes('gelu', options, { approximate: 'checked later' })?.approximate ?? 'none';
    if (form !== 'none' && form !== 'tanh')
      throw new ArgumentError(`gelu: approximate must be 'none' or 'tanh', not ${String(form)}`);
    return this.#unary(form === 'tanh' ? 'geluTanh' : 'gelu');
  }

  /** Either bound may be left out. */
  clip<E extends DType = never>(
    low?: Tensor<E> | number | null,
    high?: Tensor<E> | number | null,
  ): Tensor<Combined<D, E>> {
    const [least, most] = [low, high].map((bound) => (bound == null ? undefined : this.#operand('clip', bound)));
    return this.#wrap(clip(this.node('clip'), least, most));
  }

  /** Casts to integers truncate and saturate, and NaN becomes 0. */
  cast<E extends DType>(dtype: E): Tensor<E> {
    return this.#wrap(cast(this.node('cast'), checkDType('cast', dtype)));
  }

  softmax(axis = -1): Tensor<Floated<D>> {
    return this.#wrap(softmax('softmax', this.node('softmax'), axis));
  }

  logSoftmax(axis = -1): Tensor<Floated<D>> {
    return this.#wrap(softmax('logSoftmax', this.node('logSoftmax'), axis));
  }

  /** Over the last axis, or over as many trailing axes as the weight has. */
  layerNorm(options: LayerNormOptions = {}): Tensor<Floated<D>> {
    const { weight, bias, eps = 1e-5 } = checkOptionTypes('layerNorm', options, LAYER_NORM_OPTIONS);
    const [scale, shift] = [weight, bias].map((parameter) =>
      parameter ? this.#other('layerNorm', parameter) : undefined,
    );
    return this.#wrap(layerNorm(this.node('layerNorm'), scale, shift, eps));
  }

  sum(axis?: views.Axes, options?: ReduceOptions): Tensor<Summed<D>> {
    return this.#wrap(reduce('sum', this.node('sum'), axis, options));
  }

  mean(axis?: views.Axes, options?: ReduceOptions): Tensor<Floated<D>> {
    return this.#wrap(reduce('mean', this.node('mean'), axis, options));
  }

  max(axis?: views.Axes, options?: ReduceOptions): Tensor<D> {
    return this.#wrap(reduce('max', this.node('max'), axis, options));
  }

  min(axis?: views.Axes, options?: ReduceOptions): Tensor<D> {
    return this.#wrap(reduce('min', this.node('min'), axis, options));
  }

  /** The Euclidean norm. */
  norm(axis?: views.Axes, options?: ReduceOptions): Tensor<Floated<D>> {
    return this.#wrap(reduce('norm', this.node('norm'), axis, options));
  }

  var(axis?: views.Axes, options?: VarianceOptions): Tensor<Floated<D>> {
    return this.#wrap(reduce('var', this.node('var'), axis, options));
  }

  std(axis?: views.Axes, options?: VarianceOptions): Tensor<Floated<D>> {
    return this.#wrap(reduce('std', this.node('std'), axis, options));
  }

  /** With no axis, the position in the flattened tensor. Ties take the first. */
  argmax(axis?: number, options?: ReduceOptions): Tensor<'i32'> {
    return this.#wrap(reduce('argmax', this.node('argmax'), axis, options));
  }

  argmin(axis?: number, options?: ReduceOptions): Tensor<'i32'> {
    return this.#wrap(reduce('argmin', this.node('argmin'), axis, options));
  }

  /** The best first. NaN counts as the largest value. */
  topK(k: number, options: TopKOptions = {}): { values: Tensor<D>; indices: Tensor<'i32'> } {
    const { axis = -1, largest = true } = checkOptionTypes('topK', options, TOP_K_OPTIONS);
    const nodes = topK(this.node('topK'), k, axis, largest);
    const [values, indices] = tensorsOf(this.engine, [nodes.values, nodes.indices]);
    return { values: values as Tensor<D>, indices: indices as Tensor<'i32'> };
  }

  /** One size may be -1. */
  reshape(shape: readonly number[]): Tensor<D> {
    return this.#wrap(views.reshape(this.node('reshape'), shape));
  }

  /** With no axes, reverses them all. */
  transpose(axes?: readonly number[]): Tensor<D> {
    return this.#wrap(views.transpose(this.node('transpose'), axes));
  }

  /** Swaps the last two axes. */
  get T(): Tensor<D> {
    const node = this.node('T');
    const rank = node.shape.length;
    return this.#wrap(rank < 2 ? node : views.swapAxes(node, rank - 2, rank - 1));
  }

  /** As Python's `start:end:step` on each leading axis. An absent bound reaches the end. */
  slice(starts: views.Bounds, ends?: views.Bounds, steps?: views.Bounds): Tensor<D> {
    return this.#wrap(views.slice(this.node('slice'), starts, ends, steps));
  }

  broadcastTo(shape: readonly number[]): Tensor<D> {
    return this.#wrap(views.broadcastTo(this.node('broadcastTo'), shape));
  }

  /** With no axis, from the flattened tensor. A negative index counts from the end. */
  take(indices: Tensor | TensorValues, axis?: number): Tensor<D> {
    const node = this.node('take');
    const positions = indices instanceof Tensor ? this.#other('take', indices) : indexNode(this.engine, indices);
    return this.#wrap(take(axis === undefined ? views.flatten(node, 0, -1) : node, positions, axis ?? 0));
  }

  pad(widths: PadWidths, options: PadOptions = {}): Tensor<D> {
    return this.#wrap(pad(this.node('pad'), widths, options));
  }

  squeeze(axis?: views.Axes): Tensor<D> {
    return this.#wrap(views.squeeze(this.node('squeeze'), axis));
  }

  unsqueeze(axis: views.Axes): Tensor<D> {
    return this.#wrap(views.unsqueeze(this.node('unsqueeze'), axis));
  }

  flatten(startAxis = 0, endAxis = -1): Tensor<D> {
    return this.#wrap(views.flatten(this.node('flatten'), startAxis, endAxis));
  }

  /** Into a number of equal parts, or into parts of the given sizes. */
  split(parts: number | readonly number[], axis = 0): Tensor<D>[] {
    return views.split(this.node('split'), parts, axis).map((part) => this.#wrap(part));
  }

  #wrap<E extends DType>(node: Node): Tensor<E> {
    return new Tensor(this.engine, node);
  }

  #other(op: string, tensor: unknown): Node {
    return Handle.nodeOf(op, tensor, this.engine);
  }

  #operand(op: string, value: unknown): Operand {
    return typeof value === 'number' ? value : this.#other(op, value);
  }

  #unary<E extends DType>(op: ElementwiseOp): Tensor<E> {
    return this.#wrap(unary(op, this.node(op)));
  }

  #binary<E extends DType>(op: ElementwiseOp, other: unknown): Tensor<E> {
    return this.#wrap(binary(op, this.node(op), this.#operand(op, other)));
  }
}

/** Wrapping a deep node computes it, which would free any of the others that it reads. */
export function tensorsOf(engine: Engine, nodes: readonly Node[]): Tensor[] {
  return keepingAlive(nodes, () => nodes.map((node) => new Tensor(engine, node))) as Tensor[];
}

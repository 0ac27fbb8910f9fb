/** Reductions, and the normalisations made of them. Fusion turns each composite back into one step. */
import { checkOptionTypes, type OptionTypes } from '../../core/arguments.ts';
import { isFloat } from '../../core/dtype.ts';
import { ShapeError } from '../../core/errors.ts';
import { broadcastShapes, checkAxis, formatShape, sameShape, sizeOf } from '../../core/shape.ts';
import { labelled, Node } from '../node.ts';
import { operation } from '../operation.ts';
import type { ReduceOp } from '../step.ts';
import { checkIndexable } from './creation.ts';
import { binary, cast, floatOf, scalar, unary, wideFloatOf } from './elementwise.ts';
import { type Axes, checkAxes, withShape } from './views.ts';

function countOf(x: Node, axes: readonly number[]): number {
  return sizeOf(axes.map((axis) => x.shape[axis]));
}

function reduceNode(op: ReduceOp, x: Node, axes: readonly number[]): Node {
  const shape = x.shape.map((size, axis) => (axes.includes(axis) ? 1 : size));
  const count = countOf(x, axes);
  const isPosition = op === 'argmax' || op === 'argmin';
  if (count === 0 && op !== 'sum')
    throw new ShapeError(`${op}: axes [${axes}] of ${formatShape(x.shape)} hold no elements`);
  if (isPosition) checkIndexable(op, count, x.shape);
  const dtype = isPosition ? 'i32' : x.dtype;
  if (count === 0 || (count === 1 && isPosition)) return scalar(0, dtype, shape);
  return count === 1 ? x : new Node(operation({ kind: 'reduce', op, axes }), [x], shape, dtype);
}

function meanOf(x: Node, axes: readonly number[], correction = 0): Node {
  return binary('div', reduceNode('sum', x, axes), Math.max(0, countOf(x, axes) - correction));
}

function centre(x: Node, axes: readonly number[]): Node {
  return binary('sub', x, meanOf(x, axes));
}

function varianceOf(centred: Node, axes: readonly number[], correction = 0): Node {
  return meanOf(binary('mul', centred, centred), axes, correction);
}

/** Computes in f32 or f64, and rounds once at the end. */
function inWideFloat(x: Node, compute: (wide: Node) => Node): Node {
  return cast(compute(cast(x, wideFloatOf(x.dtype))), floatOf(x.dtype));
}

export interface ReduceOptions {
  readonly keepDims?: boolean;
}

export interface VarianceOptions extends ReduceOptions {
  /** Subtracted from the count: 0 by default, as in NumPy, and 1 for the sample variance. */
  readonly ddof?: number;
}

type Reduction = ReduceOp | 'mean' | 'norm' | 'var' | 'std';

function reduceKeepingAxes(op: Reduction, x: Node, axes: readonly number[], ddof: number): Node {
  switch (op) {
    case 'sum':
      return isFloat(x.dtype)
        ? inWideFloat(x, (wide) => reduceNode(op, wide, axes))
        : reduceNode(op, cast(x, 'i32'), axes);
    case 'mean':
      return inWideFloat(x, (wide) => meanOf(wide, axes));
    case 'norm':
      return inWideFloat(x, (wide) => unary('sqrt', reduceNode('sum', binary('mul', wide, wide), axes)));
    case 'var':
      return inWideFloat(x, (wide) => varianceOf(centre(wide, axes), axes, ddof));
    case 'std':
      return inWideFloat(x, (wide) => unary('sqrt', varianceOf(centre(wide, axes), axes, ddof)));
    default:
      return reduceNode(op, x, axes);
  }
}

const REDUCE_OPTIONS: OptionTypes = { keepDims: 'boolean' };
const VARIANCE_OPTIONS: OptionTypes = { ...REDUCE_OPTIONS, ddof: 'number' };

/** NumPy and PyTorch let a lone number pass for a row of one. */
function isAxisOfScalar({ shape }: Node, axis: Axes | undefined): boolean {
  return shape.length === 0 && (axis === 0 || axis === -1);
}

export function reduce(op: Reduction, x: Node, requested: Axes | undefined, options: VarianceOptions = {}): Node {
  checkOptionTypes(op, options, op === 'var' || op === 'std' ? VARIANCE_OPTIONS : REDUCE_OPTIONS);
  const axes = isAxisOfScalar(x, requested) ? [] : checkAxes(op, requested ?? undefined, x.shape);
  const kept = labelled(op, reduceKeepingAxes(op, x, axes, options.ddof ?? 0), x);
  return options.keepDims
    ? kept
    : withShape(
        kept,
        x.shape.filter((_, axis) => !axes.includes(axis)),
      );
}

export function softmax(op: 'softmax' | 'logSoftmax', x: Node, axis: number): Node {
  const axes = isAxisOfScalar(x, axis) ? [] : [checkAxis(op, axis, x.shape)];
  if (x.byteLength === 0) return cast(x, floatOf(x.dtype));
  const result = inWideFloat(x, (wide) => {
    const shifted = binary('sub', wide, reduceNode('max', wide, axes));
    const raised = unary('exp', shifted);
    const total = reduceNode('sum', raised, axes);
    if (op === 'logSoftmax') return binary('sub', shifted, unary('log', total));
    return binary('mul', raised, unary('reciprocal', total));
  });
  return labelled(op, result, x);
}

/** Normalises over as many trailing axes as `weight` or `bias` has, or else over the last. */
export function layerNorm(x: Node, weight: Node | undefined, bias: Node | undefined, eps: number): Node {
  for (const { shape } of [weight, bias].filter((parameter) => parameter !== undefined)) {
    if (!sameShape(broadcastShapes(x.shape, shape) ?? [-1], x.shape)) {
      throw new ShapeError(
        `layerNorm: a weight or bias of shape ${formatShape(shape)} does not fit ${formatShape(x.shape)}`,
      );
    }
  }
  // Leading axes of size 1 only broadcast: a [1, width] weight must not pool the statistics of a batch.
  const span = (weight ?? bias)?.shape ?? [];
  const rank = Math.max(
    1,
    span.length -
      Math.max(
        0,
        span.findIndex((size, axis) => size !== 1 || axis === span.length - 1),
      ),
  );
  const axes = Array.from({ length: rank }, (_, back) => checkAxis('layerNorm', back - rank, x.shape));
  const result = inWideFloat(x, (wide) => {
    const centred = centre(wide, axes);
    const deviation = unary('sqrt', binary('add', varianceOf(centred, axes), eps));
    const normal = binary('mul', centred, unary('reciprocal', deviation));
    const scaled = weight ? binary('mul', normal, weight) : normal;
    return bias ? binary('add', scaled, bias) : scaled;
  });
  return labelled('layerNorm', result, x, weight, bias);
}

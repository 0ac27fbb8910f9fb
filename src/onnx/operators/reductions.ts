import { isFloat, isHalf } from '../../core/dtype.ts';
import { ModelError } from '../../core/errors.ts';
import { sizeOf } from '../../core/shape.ts';
import { identityOf } from '../../kernels/reducer.ts';
import type { Tensor } from '../../runtime/tensor.ts';
import type { Library } from '../library.ts';
import { divideIntegers } from './elementwise.ts';
import { type Call, type Operator, type Operators, range } from './operator.ts';
import { along, asMatrix } from './shapes.ts';

/** Keeps the reduced axes. */
type Reduce = (x: Tensor, axes: number[], library: Library) => Tensor;

export const KEEP = { keepDims: true } as const;

export function widened(x: Tensor): Tensor {
  return isHalf(x.dtype) ? x.cast('f32') : x;
}

function countOver(x: Tensor, axes: readonly number[]): number {
  return sizeOf(axes.map((axis) => x.shape[axis]));
}

function extreme(method: 'max' | 'min'): Reduce {
  return (x, axes, library) => {
    if (countOver(x, axes) > 0) return x[method](axes, KEEP);
    const shape = x.shape.map((size, axis) => (axes.includes(axis) ? 1 : size));
    return library.full(shape, identityOf(method, x.dtype)[0], x.dtype);
  };
}

const sum: Reduce = (x, axes) => x.sum(axes, KEEP);
const sumOfSquares: Reduce = (x, axes) => widened(x).mul(widened(x)).sum(axes, KEEP);
const length: Reduce = (x, axes) => (isFloat(x.dtype) ? x : x.cast('f32')).norm(axes, KEEP);
const mean: Reduce = (x, axes, library) =>
  isFloat(x.dtype) ? x.mean(axes, KEEP) : divideIntegers(x.sum(axes, KEEP), countOver(x, axes), library);

function reduction(reduce: Reduce): Operator {
  const run = (call: Call): Tensor => {
    const x = call.tensor(0);
    const given = call.setting('axes', 1) ?? [];
    const all = given.length === 0 && !call.flag('noop_with_empty_axes');
    const axes = all ? range(0, x.shape.length) : call.axes(given);
    // Over no axes the steps around the reduction, such as squaring, still apply.
    const reduced =
      axes.length > 0 ? reduce(x, axes, call.library) : reduce(x.unsqueeze(0), [0], call.library).squeeze(0);
    const result = reduced.cast(x.dtype);
    return call.flag('keepdims', true) ? result : result.reshape(x.shape.filter((_, axis) => !axes.includes(axis)));
  };
  return { inputs: [1, 2], attributes: ['axes', 'keepdims', 'noop_with_empty_axes'], hostInputs: [1], run };
}

function globalPool(reduce: Reduce): Operator {
  return {
    inputs: [1, 1],
    run: (call) => reduce(call.tensor(0), range(2, call.value(0).shape.length), call.library),
  };
}

function position(method: 'argmax' | 'argmin'): Operator {
  const run = (call: Call): Tensor => {
    const x = call.tensor(0);
    const axis = call.axis(0);
    const last = x.shape[axis] - 1;
    const found = call.flag('select_last_index')
      ? along(x, axis, last, last + 1, -1)
          [method](axis)
          .neg()
          .add(last)
      : x[method](axis);
    return call.flag('keepdims', true) ? found.unsqueeze(axis) : found;
  };
  return { inputs: [1, 1], attributes: ['axis', 'keepdims', 'select_last_index'], run };
}

function normalisedExponential(method: 'softmax' | 'logSoftmax'): Operator {
  const run = (call: Call): Tensor => {
    const x = call.tensor(0);
    if (call.opset >= 13) return x[method](call.axis(-1));
    // Until then it ran over the axis and all that follow, as one.
    const axis = call.axis(1);
    if (axis === x.shape.length - 1) return x[method](axis);
    return x.reshape(asMatrix(x.shape, axis))[method](1).reshape(x.shape);
  };
  return { inputs: [1, 1], attributes: ['axis'], run };
}

/** Always sorted, which `sorted: 0` allows. */
function topK(call: Call): Tensor[] {
  const k = call.requiredSetting('k', 1);
  if (k.length !== 1) throw new ModelError('k must be one number');
  const { values, indices } = call.tensor(0).topK(k[0], { axis: call.axis(-1), largest: call.flag('largest', true) });
  return [values, indices];
}

export const REDUCTION_OPERATORS: Operators = {
  ArgMax: position('argmax'),
  ArgMin: position('argmin'),
  GlobalAveragePool: globalPool(mean),
  GlobalMaxPool: globalPool(extreme('max')),
  LogSoftmax: normalisedExponential('logSoftmax'),
  ReduceL1: reduction((x, axes) => x.abs().sum(axes, KEEP)),
  ReduceL2: reduction(length),
  ReduceMax: reduction(extreme('max')),
  ReduceMean: reduction(mean),
  ReduceMin: reduction(extreme('min')),
  ReduceSum: reduction(sum),
  ReduceSumSquare: reduction(sumOfSquares),
  Softmax: normalisedExponential('softmax'),
  TopK: { inputs: [1, 2], outputs: 2, attributes: ['axis', 'k', 'largest', 'sorted'], hostInputs: [1], run: topK },
};

/** Products and normalisations. */
import { isFloat } from '../../core/dtype.ts';
import { ShapeError } from '../../core/errors.ts';
import { formatShape, sameShape, sizeOf } from '../../core/shape.ts';
import type { Tensor } from '../../runtime/tensor.ts';
import { type Call, type Operators, range } from './operator.ts';
import { KEEP, widened } from './reductions.ts';

const DEFAULT_EPSILON = 1e-5;

function gemm(call: Call): Tensor {
  const [a, b] = ['transA', 'transB'].map((name, input) => {
    const matrix = call.tensor(input);
    if (matrix.shape.length !== 2) throw new ShapeError(`${formatShape(matrix.shape)} is not a matrix`);
    return call.flag(name) ? matrix.T : matrix;
  });
  const scaled = (x: Tensor, factor: number): Tensor => (factor === 1 ? x : x.mul(factor));
  const product = scaled(a.matmul(b), call.number('alpha', 1));
  const beta = call.number('beta', 1);
  const result = call.values[2] && beta !== 0 ? product.add(scaled(call.tensor(2), beta)) : product;
  return isFloat(a.dtype) ? result : result.cast(a.dtype);
}

function layerNormalization(call: Call): Tensor[] {
  const x = call.tensor(0);
  const axis = call.axis(-1);
  const eps = call.number('epsilon', DEFAULT_EPSILON);
  const [weight, bias] = [call.tensor(1), call.optionalTensor(2)];
  let y: Tensor;
  if (
    sameShape(weight.shape, x.shape.slice(axis)) &&
    weight.shape.length === 1 &&
    (bias ?? weight).shape.length === 1
  ) {
    y = x.layerNorm({ weight, bias, eps });
  } else {
    const rows = x.reshape([...x.shape.slice(0, axis), sizeOf(x.shape.slice(axis))]);
    const scaled = rows.layerNorm({ eps }).reshape(x.shape).mul(weight);
    y = bias ? scaled.add(bias) : scaled;
  }
  if (!call.wants(1) && !call.wants(2)) return [y];
  const axes = range(axis, x.shape.length);
  const mean = widened(x).mean(axes, KEEP);
  const centred = widened(x).sub(mean);
  const deviation = centred.mul(centred).mean(axes, KEEP).add(eps).sqrt();
  return [y, mean.cast('f32'), call.library.full([], 1, 'f32').div(deviation).cast('f32')];
}

/** Lines `values` up with the axes of `x` from `axis` on. */
function alignedAt(axis: number, x: Tensor, values: Tensor): Tensor {
  return values.reshape([...values.shape, ...range(axis + values.shape.length, x.shape.length).map(() => 1)]);
}

/** The inputs after `x` are a factor, a bias and a mean, for each position along `axis`. */
function normalise(call: Call, x: Tensor, axis: number): Tensor {
  const [factor, bias, mean] = [1, 2, 3].map((input) => alignedAt(axis, x, widened(call.tensor(input))));
  return widened(x).sub(mean).mul(factor).add(bias);
}

/** Batch normalisation is rewritten into these, so that what depends only on weights is computed once. */
export const BATCH_NORM_PARTS: Operators = {
  /** (scale, variance) */
  BatchNormFactor: {
    inputs: [2, 2],
    run: (call) =>
      widened(call.tensor(0)).div(widened(call.tensor(1)).add(call.number('epsilon', DEFAULT_EPSILON)).sqrt()),
  },
  /** (x, factor, bias, mean) */
  BatchNormApply: { inputs: [4, 4], run: (call) => normalise(call, call.tensor(0), 1).cast(call.value(0).dtype) },
  /** (the convolution's bias or none, factor, bias, mean, filters) gives the new filters and bias. */
  BatchNormFold: {
    inputs: [5, 5],
    run: (call) => {
      const filters = call.tensor(4);
      const factor = alignedAt(0, filters, call.tensor(1));
      const bias = normalise(call, call.optionalTensor(0) ?? call.library.full([1], 0, filters.dtype), 0);
      return [widened(filters).mul(factor).cast(filters.dtype), bias.cast(filters.dtype)];
    },
  },
};

export const LAYER_OPERATORS: Operators = {
  Gemm: { inputs: [2, 3], attributes: ['alpha', 'beta', 'transA', 'transB'], isProduct: true, run: gemm },
  LayerNormalization: {
    inputs: [2, 3],
    outputs: 3,
    attributes: ['axis', 'epsilon', 'stash_type'],
    run: layerNormalization,
  },
  MatMul: { inputs: [2, 2], isProduct: true, run: (call) => call.tensor(0).matmul(call.tensor(1)) },
};

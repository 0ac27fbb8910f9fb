/** Describes a tensor's values, using the runtime's own operations so that large tensors stay on their device. */
import type { DType } from '../core/dtype.ts';
import { ShapeError } from '../core/errors.ts';
import { formatShape } from '../core/shape.ts';
import type { TensorFunctions } from './functions.ts';
import type { Tensor } from './tensor.ts';

export interface AnalyzeOptions {
  /** Also estimates a matrix's condition number, which takes some tens of products in f64. */
  readonly conditionNumber?: boolean;
}

export interface Analysis {
  readonly shape: readonly number[];
  readonly dtype: DType;
  /** The share of elements that are zero. */
  readonly sparsity: number;
  readonly nanCount: number;
  readonly infinityCount: number;
  /** Whether it equals its `T` exactly; `null` unless its last two axes are equally long. */
  readonly symmetric: boolean | null;
  /** These and the histogram cover the finite elements, and are `null` where there are none. */
  readonly min: number | null;
  readonly max: number | null;
  readonly mean: number | null;
  readonly std: number | null;
  /** Equal bins from `min` to `max`, each with its lower edge. */
  readonly histogram: readonly { readonly from: number; readonly count: number }[] | null;
  /** The largest singular value over the smallest; infinite past about 1e13, and `null` unless asked for. */
  readonly conditionNumber: number | null;
}

const BINS = 16;
const POWER_ROUNDS = 40;
/** Each round doubles the smallest eigenvalue of XA, which starts near 1 / condition². */
const MOST_INVERSE_ROUNDS = 100;

async function largestSingularValue(api: TensorFunctions, matrix: Tensor): Promise<number> {
  let vector: Tensor = api.randn([matrix.shape[1]], { seed: 1, dtype: 'f64' });
  for (let round = 0; round < POWER_ROUNDS; round++) {
    const next = matrix.T.matmul(matrix.matmul(vector));
    vector = next.div(next.norm());
  }
  return Number(await matrix.matmul(vector).norm().item());
}

/** The Newton–Schulz iteration X ← (2I − XA)X reaches the pseudo-inverse with products alone. Its norm is 1 / σ_min. */
async function conditionOf(api: TensorFunctions, values: Tensor<'f64'>, magnitude: number): Promise<number> {
  if (magnitude === 0) return Infinity;
  const scaled = (values.shape[0] >= values.shape[1] ? values : values.T).div(magnitude);
  const matrix = await scaled.div(await largestSingularValue(api, scaled)).ready();
  const identity = api.eye(matrix.shape[1], undefined, 'f64');
  let inverse = matrix.T.mul(0.9);
  for (let round = 0; round < MOST_INVERSE_ROUNDS; round++) {
    const residual = identity.sub(inverse.matmul(matrix));
    inverse = inverse.add(residual.matmul(inverse));
    const error = await residual.norm().item();
    if (error < 0.05) return Math.max(1, await largestSingularValue(api, inverse));
    if (!(error < 1e6)) break;
  }
  return Infinity;
}

export async function analyze(api: TensorFunctions, tensor: Tensor, options: AnalyzeOptions): Promise<Analysis> {
  const { shape, dtype, size } = tensor;
  if (options.conditionNumber && (shape.length !== 2 || size === 0)) {
    throw new ShapeError(`analyze: a condition number needs a matrix with elements, not ${formatShape(shape)}`);
  }
  await tensor.ready();
  // Built anew for each use, so that the wide copy is fused and never stored.
  const wide = (): Tensor<'f64'> => tensor.cast('f64');
  const finiteOr = (values: Tensor<'f64'>, otherwise: number): Tensor<'f64'> =>
    api.where(wide().abs().lt(Infinity), values, otherwise);
  const count = (mask: Tensor<'bool'>): Promise<number> => mask.cast('f64').sum().item();

  const nanCount = await count(wide().ne(wide()));
  const infinityCount = await count(wide().abs().eq(Infinity));
  const isSquare = shape.length >= 2 && shape.at(-1) === shape.at(-2);
  const symmetric = isSquare ? (await count(tensor.ne(tensor.T))) === 0 : null;
  const basics = {
    shape,
    dtype,
    sparsity: size && (await count(tensor.eq(0))) / size,
    nanCount,
    infinityCount,
    symmetric,
  };
  const finiteCount = size - nanCount - infinityCount;
  const undefinedCondition = options.conditionNumber ? Number.NaN : null;
  if (finiteCount === 0)
    return {
      ...basics,
      min: null,
      max: null,
      mean: null,
      std: null,
      histogram: null,
      conditionNumber: undefinedCondition,
    };

  const [min, max] = [await finiteOr(wide(), Infinity).min().item(), await finiteOr(wide(), -Infinity).max().item()];
  const magnitude = Math.max(-min, max);
  const unit = magnitude || 1;
  const centre = (await finiteOr(wide().div(unit), 0).sum().item()) / finiteCount;
  const std = (unit / Math.sqrt(finiteCount)) * (await finiteOr(wide().div(unit).sub(centre), 0).norm().item());
  const bins = min === max ? 1 : BINS;
  const edges = Array.from({ length: bins }, (_, bin) => min + (max / bins - min / bins) * bin);
  const atLeast: number[] = [];
  for (const edge of edges) atLeast.push(await count(finiteOr(wide(), -Infinity).ge(edge)));
  const histogram = edges.map((from, bin) => ({ from, count: atLeast[bin] - (atLeast[bin + 1] ?? 0) }));
  const conditionNumber =
    options.conditionNumber && finiteCount === size ? await conditionOf(api, wide(), magnitude) : undefinedCondition;
  return { ...basics, min, max, mean: centre * unit, std, histogram, conditionNumber };
}

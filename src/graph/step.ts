/**
 * A step is one fused piece of work, as plain data: what devices run, the tuner times and the dispatcher places.
 *
 * Every step reads contiguous input buffers through layouts, and fills one contiguous output buffer that overlaps
 * none of them. No step has an empty output, an empty reduction or an empty input: the graph resolves those itself.
 */
import type { DType } from '../core/dtype.ts';
import type { Layout } from '../core/layout.ts';
import type { Shape } from '../core/shape.ts';
import type { ElementwiseOp } from '../ops/elementwise.ts';
import type { Window } from '../ops/window.ts';

/** `max` and `min` propagate NaN. `argmax` and `argmin` give the first best position, and count NaN as best. */
export type ReduceOp = 'sum' | 'max' | 'min' | 'argmax' | 'argmin';

/** A strided view of `step.inputs[input]`. */
export interface View extends Layout {
  readonly input: number;
}

/** One value per point of a domain. `args` name earlier terms, and layouts have one stride per axis of the domain. */
export type Term = { readonly dtype: DType } & (
  | ({ readonly kind: 'load' } & View)
  /** The flat index that the layout gives, wrapped to `i32`. */
  | ({ readonly kind: 'position' } & Layout)
  /** A number given at launch, already representable in `dtype`, so that a new value needs no new kernel. */
  | { readonly kind: 'scalar'; readonly slot: number }
  | { readonly kind: 'apply'; readonly op: ElementwiseOp; readonly args: readonly number[] }
  /** The product or pooled value at this point. */
  | { readonly kind: 'anchor' }
  /** `args[0]` reduced over the inner axes. Sums are of `f32`, `f64` or `i32`. */
  | { readonly kind: 'reduce'; readonly op: ReduceOp; readonly args: readonly [number] }
);

/** Terms in order of use. The last is the result, and has the output's dtype. */
export type Formula = readonly Term[];

export interface StepInput {
  readonly dtype: DType;
  /** Elements in the buffer. */
  readonly length: number;
  /** An operand of a product that keeps coming back, so a packed form of it will repay its making. */
  readonly reused: boolean;
  /** For a reused operand that is known to be mostly zeros: at most this many of its elements are not zero. */
  readonly nonZeros?: number;
}

interface StepBase {
  readonly inputs: readonly StepInput[];
  readonly output: { readonly dtype: DType; readonly length: number };
  readonly scalarCount: number;
}

/** Writes `formula` over the domain `shape` to the part of the output that `target` picks. */
export interface Piece {
  readonly shape: Shape;
  readonly formula: Formula;
  readonly target: Layout;
}

/** Elementwise work and copies. Concatenation and padding have several pieces, which tile the output. Axes are collapsed. */
export interface MapStep extends StepBase {
  readonly kind: 'map';
  readonly pieces: readonly Piece[];
}

/**
 * Work over the domain [...outer, ...inner], where reduce terms run over `inner`. Both lists are collapsed and have at
 * least one axis.
 *
 * A `reduce` has one reduce term and one output per outer point; any axis may be the contiguous one, and either side
 * may be huge. `rows` (softmax, layer norm, variance) has any number of reduce terms, whose results feed later terms,
 * and rows of at most `MAX_ROW_LENGTH`.
 */
export interface ReduceStep extends StepBase {
  readonly kind: 'reduce' | 'rows';
  readonly outer: Shape;
  readonly inner: Shape;
  readonly formula: Formula;
  /** Whether the output has one element per point of the whole domain, and not one per outer point. */
  readonly perElement: boolean;
}

export const MAX_ROW_LENGTH = 65_536;

/** `full` keeps the accuracy of a plain f32 dot product. `fast` allows TF32 and half-precision products. */
export type Precision = 'full' | 'fast';

/** Both operands have one dtype: a float, or `i32`. Halves accumulate in f32. */
export interface MatmulStep extends StepBase {
  readonly kind: 'matmul';
  /** Collapsed, and empty for a single product. A batch that shares `b` is folded into `m` where strides allow. */
  readonly batch: Shape;
  readonly m: number;
  readonly n: number;
  readonly k: number;
  /** Over [...batch, m, k]. */
  readonly a: View;
  /** Over [...batch, k, n]. It may be the same input as `a`. */
  readonly b: View;
  /** Over [...batch, m, n]. */
  readonly epilogue: Formula;
  readonly precision: Precision;
}

interface WindowStep extends StepBase {
  /** The input that holds the image: contiguous NCHW. */
  readonly image: number;
  readonly imageShape: Shape;
  readonly outputShape: Shape;
  readonly window: Window;
  /** Over `outputShape`. */
  readonly epilogue: Formula;
}

/** Image and filter have one float dtype. Padding is zeros, which do multiply the filter. */
export interface ConvStep extends WindowStep {
  readonly kind: 'conv';
  /** The input that holds the filter: contiguous [output channels, channels / groups, height, width]. */
  readonly filter: number;
  readonly groups: number;
  readonly precision: Precision;
}

/**
 * Reduces the taps of each window that fall inside the image. `max` takes any dtype, propagates NaN, and gives the
 * dtype's lowest value for no taps. `sum` takes floats, and its anchor term is f32 for halves.
 */
export interface PoolStep extends WindowStep {
  readonly kind: 'pool';
  readonly op: 'max' | 'sum';
}

/**
 * output[o, j, i] = inputs[source][o, inputs[indices][j], i]. A negative index counts from the end, and kernels clamp
 * what is still out of range: the runtime reports it.
 */
export interface TakeStep extends StepBase {
  readonly kind: 'take';
  readonly source: number;
  readonly indices: number;
  readonly outer: number;
  readonly length: number;
  readonly inner: number;
}

/**
 * The `i32` positions of the `k` largest (or smallest) elements in each contiguous row of `inputs[0]`, best first.
 * NaN is larger than every number, and ties take the lower position.
 */
export interface TopKStep extends StepBase {
  readonly kind: 'topK';
  readonly rows: number;
  readonly length: number;
  readonly k: number;
  readonly largest: boolean;
}

/**
 * softmax(formula(q × kᵀ)) × v, with the softmax along the keys, and with no matrix of scores ever stored whole.
 * The operands and the output are `f32`, and no term is `f64`. `depth` and `width` are at most `MAX_HEAD_WIDTH`,
 * and there are at least `MIN_QUERIES` queries and two keys.
 */
export interface AttentionStep extends StepBase {
  readonly kind: 'attention';
  /** Collapsed, with at least one axis. */
  readonly batch: Shape;
  readonly queries: number;
  readonly keys: number;
  readonly depth: number;
  readonly width: number;
  /** Over [...batch, queries, depth]. */
  readonly q: View;
  /** Over [...batch, keys, depth]. */
  readonly k: View;
  /** Over [...batch, keys, width]. */
  readonly v: View;
  /** The scores, over [...batch, queries, keys]. Its anchor is the dot product of a query and a key. */
  readonly formula: Formula;
  /** Over [...batch, queries, width]: the output's elements, each once, with the axes in any order. */
  readonly target: Layout;
}

export const MAX_HEAD_WIDTH = 128;
/** Kernels share each key among many queries. With fewer, as in decoding, plain products share out the keys instead. */
export const MIN_QUERIES = 16;

export type Step = MapStep | ReduceStep | MatmulStep | AttentionStep | ConvStep | PoolStep | TakeStep | TopKStep;

/** The same step with just these inputs marked as reused. */
export function withReuse(step: Step, reused: readonly number[]): Step {
  const mark = (input: StepInput, index: number): StepInput =>
    reused.includes(index) ? { ...input, reused: true } : { dtype: input.dtype, length: input.length, reused: false };
  return { ...step, inputs: step.inputs.map(mark) };
}

/** The inputs that a packed form could be made of. */
export function operandsOf(step: Step): number[] {
  if (step.kind === 'matmul') return [...new Set([step.a.input, step.b.input])];
  return step.kind === 'conv' ? [step.filter] : [];
}

/** For each term, whether it can differ along any of the axes from `firstAxis` on. Others can leave those loops. */
export function variesFrom(formula: Formula, firstAxis: number): boolean[] {
  const varies: boolean[] = [];
  for (const term of formula) {
    if (term.kind === 'apply') varies.push(term.args.some((arg) => varies[arg]));
    else if ('strides' in term) varies.push(term.strides.slice(firstAxis).some((stride) => stride !== 0));
    else varies.push(term.kind === 'anchor');
  }
  return varies;
}

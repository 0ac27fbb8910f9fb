/** Writes a step as an ONNX model that computes in f16, from operators that Core ML has. */
import { BYTES } from '../../core/dtype.ts';
import { type Shape, sizeOf } from '../../core/shape.ts';
import { type Attributes, i64, ModelWriter, TYPE, weightPrefix } from '../../formats/onnx/writer.ts';
import { type ConvStep, type Formula, type MatmulStep, operandsOf, type Step, type View } from '../../graph/step.ts';
import type { ElementwiseOp } from '../../ops/elementwise.ts';
import { allowsHalves } from './halves.ts';

/** The first with Gelu. */
const OPSET = 20;
const MAX_RANK = 5;
/** A protobuf message may not reach 2 GiB. */
const MAX_WEIGHT_BYTES = 2 ** 30;

type Float = 'f16' | 'f32';
type Emit = (operator: string, inputs: string[], attributes?: Attributes) => string;

const plain =
  (operator: string, attributes?: Attributes) =>
  (emit: Emit, ...inputs: string[]): string =>
    emit(operator, inputs, attributes);

const OPERATORS: Partial<Record<ElementwiseOp, (emit: Emit, ...inputs: string[]) => string>> = {
  cast: (_, x) => x,
  add: plain('Add'),
  sub: plain('Sub'),
  mul: plain('Mul'),
  div: plain('Div'),
  relu: plain('Relu'),
  sigmoid: plain('Sigmoid'),
  tanh: plain('Tanh'),
  erf: plain('Erf'),
  gelu: plain('Gelu'),
  geluTanh: plain('Gelu', { approximate: 'tanh' }),
  softplus: plain('Softplus'),
  silu: (emit, x) => emit('Mul', [x, emit('Sigmoid', [x])]),
  leakyRelu(emit, x, slope) {
    const positive = emit('Relu', [x]);
    return emit('Add', [positive, emit('Mul', [emit('Sub', [x, positive]), slope])]);
  },
};

export interface Model {
  /** With a fixed input, its elements have to follow these. */
  readonly bytes: Uint8Array;
  readonly fixed: number | undefined;
}

/** The names of a model's flat inputs, and of its scalars, which are `f32`. Its output is `y`. */
export const inputName = (input: number): string => `x${input}`;
export const scalarName = (slot: number): string => `s${slot}`;

class Unsupported extends Error {}

function need(holds: unknown): asserts holds {
  if (!holds) throw new Unsupported();
}

class Translation {
  readonly #writer = new ModelWriter(OPSET);
  readonly #emit: Emit = (operator, inputs, attributes) => this.#writer.op(operator, inputs, attributes);
  readonly #step: Step;

  constructor(step: Step) {
    this.#step = step;
  }

  model(): Model {
    const [step, writer] = [this.#step, this.#writer];
    const { inputs, output, scalarCount } = step;
    const fixed = operandsOf(step).findLast((input) => inputs[input].reused);
    for (const [input, { dtype, length }] of inputs.entries())
      if (input !== fixed) writer.input(inputName(input), dtype as Float, [length]);
    for (let slot = 0; slot < scalarCount; slot++) writer.input(scalarName(slot), 'f32', [1]);
    const result = this.#result();
    writer.output(
      'y',
      output.dtype === 'f16' ? result : this.#emit('Cast', [result], { to: TYPE.f32 }),
      output.dtype as Float,
    );
    if (fixed === undefined) return { bytes: writer.bytes(), fixed };
    const { dtype, length } = inputs[fixed];
    need(length * BYTES[dtype] <= MAX_WEIGHT_BYTES);
    const prefix = weightPrefix(inputName(fixed), { type: dtype as Float, shape: [length] }, length * BYTES[dtype]);
    return { bytes: Uint8Array.from([...writer.bytes(), ...prefix]), fixed };
  }

  #result(): string {
    const step = this.#step;
    if (step.kind === 'matmul')
      return this.#formula(step.epilogue, [...step.batch, step.m, step.n], this.#product(step));
    if (step.kind === 'conv') return this.#formula(step.epilogue, step.outputShape, this.#convolution(step));
    need(step.kind === 'map' && step.pieces.length === 1);
    const [{ shape, formula }] = step.pieces;
    const loads = formula.filter((term) => term.kind === 'load');
    need(formula.some(({ kind }) => kind === 'apply') && walksAll(shape, loads));
    return this.#formula(formula, shape, undefined);
  }

  #product({ batch, m, n, k, a, b }: MatmulStep): string {
    const axis = batch.length;
    const isFull = (view: View, sizes: Shape): boolean => walksAll(sizes, [{ strides: view.strides.slice(axis) }]);
    need(walksAll(batch, [a, b]) && isFull(a, [m, k]) && isFull(b, [k, n]));
    return this.#emit('MatMul', [this.#view(a, [...batch, m, k]), this.#view(b, [...batch, k, n])]);
  }

  #convolution({ image, imageShape, outputShape, filter, groups, window }: ConvStep): string {
    const { size, stride, dilation, padding } = window;
    const after = [0, 1].map((axis) => {
      const reach = (outputShape[2 + axis] - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1;
      const spare = imageShape[2 + axis] + padding[axis] - reach;
      need(spare < stride[axis]);
      return Math.max(0, -spare);
    });
    const operands = [
      this.#input(image, imageShape),
      this.#input(filter, [outputShape[1], imageShape[1] / groups, ...size]),
    ];
    const attributes = { kernel_shape: size, strides: stride, dilations: dilation, pads: [...padding, ...after] };
    return this.#emit('Conv', operands, { ...attributes, group: groups });
  }

  #formula(formula: Formula, domain: Shape, anchor: string | undefined): string {
    const step = this.#step;
    const isFast = 'precision' in step && step.precision === 'fast';
    const values: string[] = [];
    for (const term of formula) {
      need(term.dtype === 'f16' || term.dtype === 'f32');
      if (term.kind === 'load') values.push(this.#view(term, domain));
      else if (term.kind === 'scalar') values.push(this.#halved(scalarName(term.slot)));
      else if (term.kind === 'anchor') values.push(anchor as string);
      else {
        need(term.kind === 'apply');
        const operator = OPERATORS[term.op];
        need(operator && (isFast || term.op === 'cast' || endsAsHalf(formula, values.length)));
        values.push(operator(this.#emit, ...term.args.map((arg) => values[arg])));
      }
    }
    return values[values.length - 1];
  }

  #halved(value: string): string {
    return this.#emit('Cast', [value], { to: TYPE.f16 });
  }

  #reshaped(value: string, shape: Shape): string {
    return this.#writer.op('Reshape', [value, i64(shape)]);
  }

  #input(input: number, shape: Shape): string {
    const name = inputName(input);
    return this.#reshaped(this.#step.inputs[input].dtype === 'f16' ? name : this.#halved(name), shape);
  }

  /** Only a whole input with its axes in any order, which broadcasts along the rest. */
  #view({ input, strides, offset }: View, domain: Shape): string {
    const axes = [...domain.keys()].filter((axis) => strides[axis] !== 0);
    const stored = axes.toSorted((a, b) => strides[b] - strides[a]);
    const sizes = stored.map((axis) => domain[axis]);
    need(domain.length <= MAX_RANK && offset === 0 && sizeOf(sizes) === this.#step.inputs[input].length);
    need(stored.every((axis, at) => strides[axis] === sizeOf(sizes.slice(at + 1))));
    const shape = domain.map((size, axis) => (strides[axis] === 0 ? 1 : size));
    if (stored.every((axis, at) => axis === axes[at])) return this.#input(input, shape);
    const perm = axes.map((axis) => stored.indexOf(axis));
    return this.#reshaped(this.#emit('Transpose', [this.#input(input, sizes)], { perm }), shape);
  }
}

/** Halves meet scalars and biases in f32, and are rounded at once. Any other f32 term was asked for. */
function endsAsHalf(formula: Formula, position: number): boolean {
  const readers = formula.filter((term) => 'args' in term && term.args.includes(position));
  return formula[position].dtype === 'f16' || readers.every(({ dtype }) => dtype === 'f16');
}

/** Whether broadcasting the views against each other gives the whole shape. */
function walksAll(shape: Shape, views: readonly Pick<View, 'strides'>[]): boolean {
  return shape.every((size, axis) => size === 1 || views.some(({ strides }) => strides[axis] !== 0));
}

/** Nothing for a step that may not or cannot run there. */
export function modelOf(step: Step): Model | undefined {
  try {
    return allowsHalves(step) ? new Translation(step).model() : undefined;
  } catch (error) {
    if (error instanceof Unsupported) return undefined;
    throw error;
  }
}

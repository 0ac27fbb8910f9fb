/** What an operator is, and what it sees of its node while it runs. */
import { ModelError } from '../../core/errors.ts';
import { checkAxis, sizeOf } from '../../core/shape.ts';
import type { TensorProto } from '../../formats/onnx/proto.ts';
import type { Tensor } from '../../runtime/tensor.ts';
import { HostArray } from '../host-array.ts';
import { firstMisfit, type Library, type Value } from '../library.ts';

export type AttributeValue = number | string | readonly number[] | TensorProto;

/** A node of the graph, whose values are known by name. An empty name is an input or output that is left out. */
export interface GraphNode {
  readonly name: string;
  readonly operator: string;
  readonly inputs: readonly string[];
  readonly outputs: readonly string[];
  readonly attributes: ReadonlyMap<string, AttributeValue>;
}

export interface Operator {
  /** The fewest and the most inputs. */
  readonly inputs: readonly [number, number];
  /** The most outputs, where that is not one. */
  readonly outputs?: number;
  /** Every attribute that it understands. Any other refuses the model, since ignoring it could change the answer. */
  readonly attributes?: readonly string[];
  /** The inputs whose values JavaScript needs, such as axes. */
  readonly hostInputs?: readonly number[];
  /** Whether its first two inputs are the operands of a product, which pays to lay weights out for. */
  readonly isProduct?: boolean;
  /** Says at load what cannot be run, such as `in three dimensions`. */
  readonly refuse?: (node: Attributes) => string | undefined;
  /** Folds a node whose inputs are all on the host, or returns `undefined` to leave it to `run`. */
  readonly fold?: (inputs: readonly HostArray[], call: Call) => HostArray | undefined;
  readonly run: (call: Call) => Value | (Value | undefined)[];
}

export type Operators = Readonly<Record<string, Operator>>;

export class Attributes {
  readonly node: GraphNode;
  readonly opset: number;

  constructor(node: GraphNode, opset: number) {
    this.node = node;
    this.opset = opset;
  }

  #attribute<T extends AttributeValue>(name: string, isValid: boolean, expected: string): T {
    if (isValid) return this.node.attributes.get(name) as T;
    throw new ModelError(`the attribute ${name} ${this.has(name) ? `must be ${expected}` : 'is missing'}`);
  }

  has(name: string): boolean {
    return this.node.attributes.has(name);
  }

  number(name: string, fallback?: number): number {
    const value = this.node.attributes.get(name);
    if (value === undefined && fallback !== undefined) return fallback;
    return this.#attribute(name, typeof value === 'number', 'a number');
  }

  flag(name: string, fallback = false): boolean {
    return this.number(name, Number(fallback)) !== 0;
  }

  list(name: string, fallback?: readonly number[]): readonly number[] {
    const value = this.node.attributes.get(name);
    if (value === undefined && fallback) return fallback;
    return this.#attribute(name, Array.isArray(value), 'a list of numbers');
  }

  /** The first choice is the default. */
  choice<const T extends string>(name: string, choices: readonly T[]): T {
    const value = this.node.attributes.get(name);
    if (value === undefined || value === '') return choices[0];
    return this.#attribute(name, choices.includes(value as T), `one of ${choices.join(', ')}`);
  }

  wants(output: number): boolean {
    return Boolean(this.node.outputs[output]);
  }
}

export class Call extends Attributes {
  readonly library: Library;
  readonly values: readonly (Value | undefined)[];

  constructor(node: GraphNode, opset: number, library: Library, values: readonly (Value | undefined)[]) {
    super(node, opset);
    this.library = library;
    this.values = values;
  }

  value(input: number): Value {
    const value = this.values[input];
    if (!value) throw new ModelError(`input ${input} is missing`);
    return value;
  }

  tensor(input: number): Tensor {
    return this.library.tensorOf(this.value(input));
  }

  optionalTensor(input: number): Tensor | undefined {
    return this.values[input] && this.tensor(input);
  }

  tensors(): Tensor[] {
    return this.values.map((_, input) => this.tensor(input));
  }

  /** One of `hostInputs`. */
  host(input: number): HostArray {
    return this.value(input) as HostArray;
  }

  /** A plain number where the input is one known value that adds no axes to `beside`: kernels take those as arguments. */
  operand(input: number, beside: Value): Tensor | number {
    const value = this.value(input);
    const isScalar =
      value instanceof HostArray && sizeOf(value.shape) === 1 && value.shape.length <= beside.shape.length;
    return isScalar && firstMisfit(value) < 0 ? value.numbers[0] : this.tensor(input);
  }

  /** Numbers that early opsets give as the attribute `name`, and later ones as one of `hostInputs`. */
  setting(name: string, input: number): readonly number[] | undefined {
    if (this.values[input]) return this.host(input).numbers;
    if (!this.has(name)) return undefined;
    return typeof this.node.attributes.get(name) === 'number' ? [this.number(name)] : this.list(name);
  }

  requiredSetting(name: string, input: number): readonly number[] {
    const numbers = this.setting(name, input);
    if (!numbers) throw new ModelError(`${name} is missing`);
    return numbers;
  }

  /** The attribute `axis`, resolved against the first input. */
  axis(fallback?: number): number {
    return checkAxis(this.node.operator, this.number('axis', fallback), this.value(0).shape);
  }

  /** Resolves negative axes against the first input, or against a `rank` that it is about to have. */
  axes(axes: readonly number[], rank?: number): number[] {
    const resolved = axes.map((axis) => checkAxis(this.node.operator, axis, this.value(0).shape, rank));
    if (new Set(resolved).size < axes.length) throw new ModelError(`the axes ${axes.join(', ')} repeat`);
    return resolved;
  }
}

/** [start, start + 1, ..., end − 1] */
export function range(start: number, end: number): number[] {
  const numbers: number[] = [];
  for (let number = start; number < end; number++) numbers.push(number);
  return numbers;
}

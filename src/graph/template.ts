/** A pending graph recorded once, and then rebuilt on new inputs of the same shapes and dtypes with no checking. */
import type { DType } from '../core/dtype.ts';
import type { Shape } from '../core/shape.ts';
import { Node } from './node.ts';
import { type Operation, RESHAPE } from './operation.ts';

/** Recording and rebuilding each hold the event loop, for a few milliseconds at this size. */
const MAX_NODES = 10_000;

/** A node to make, whose `inputs` are earlier positions, or one that every copy shares. */
type Entry =
  | Node
  | {
      readonly operation: Operation;
      readonly inputs: readonly number[];
      readonly shape: Shape;
      readonly dtype: DType;
      readonly value: number;
      readonly label: string | undefined;
    };

/** Stands for `input` while a graph is recorded, and tells it apart from other uses of the same node. */
export function parameterFor(input: Node): Node {
  return new Node(RESHAPE, [input], input.shape, input.dtype);
}

export class Template {
  /** They follow the parameters, which take the first positions. */
  readonly #entries: readonly Entry[];
  readonly #results: readonly number[];

  private constructor(entries: readonly Entry[], results: readonly number[]) {
    this.#entries = entries;
    this.#results = results;
    for (const entry of entries) if (entry instanceof Node) entry.handles++;
  }

  /**
   * Gives `undefined` for a graph that is too large, or that has begun to compute: a computed node that is not among
   * `constants` may have come from the parameters.
   */
  static record(
    parameters: readonly Node[],
    constants: ReadonlySet<Node>,
    results: readonly Node[],
  ): Template | undefined {
    const positions = new Map(parameters.map((node, position) => [node, position]));
    const positionOf = (node: Node): number => positions.get(node) as number;
    const entries: Entry[] = [];
    for (const stack = [...results]; stack.length > 0; ) {
      const node = stack[stack.length - 1];
      const { operation, inputs, shape, dtype, value, label } = node;
      const isConstant = constants.has(node);
      const missing = positions.has(node) || isConstant ? [] : inputs.filter((input) => !positions.has(input));
      for (const input of missing) stack.push(input);
      if (missing.length > 0 || positions.has(stack.pop() as Node)) continue;
      if (entries.length === MAX_NODES || (node.record && !isConstant)) return undefined;
      positions.set(node, parameters.length + entries.length);
      entries.push(
        isConstant || node.stored ? node : { operation, inputs: inputs.map(positionOf), shape, dtype, value, label },
      );
    }
    return new Template(entries, results.map(positionOf));
  }

  /** The results for `inputs`. */
  build(inputs: readonly Node[]): Node[] {
    const nodes = inputs.slice();
    for (const entry of this.#entries) {
      if (entry instanceof Node) {
        nodes.push(entry);
        continue;
      }
      const operands = new Array<Node>(entry.inputs.length);
      for (let index = 0; index < operands.length; index++) operands[index] = nodes[entry.inputs[index]];
      const node = new Node(entry.operation, operands, entry.shape, entry.dtype);
      node.value = entry.value;
      node.label = entry.label;
      nodes.push(node);
    }
    return this.#results.map((position) => nodes[position]);
  }

  release(): void {
    for (const entry of this.#entries) if (entry instanceof Node) entry.releaseHandle();
  }
}

/**
 * Rewrites that need to know which values are weights, or that one function is spelled out in several operators.
 * Fusing neighbours is left to the runtime, which does it for hand-written models too.
 */
import type { DType } from '../core/dtype.ts';
import { forEachPaced } from '../core/pacing.ts';
import { derivedName, type Graph } from './graph.ts';
import { HostArray } from './host-array.ts';
import type { GraphNode } from './operators/operator.ts';
import { countUses, neededNodes, producersOf } from './order.ts';
import { ProjectionJoiner } from './projections.ts';

const GELU_CUBIC = 0.044715;
/** How far a constant may be from the one in gelu's formula: a little over its dtype's rounding. */
const CONSTANT_TOLERANCE: Partial<Record<DType, number>> = {
  bf16: 2 ** -8,
  f16: 2 ** -11,
  f32: 2 ** -22,
  f64: 2 ** -50,
};
/** Products nest no deeper than this in gelu's formulas. */
const PRODUCT_DEPTH = 3;

/** A number times some named values. */
interface Product {
  readonly coefficient: number;
  readonly tolerance: number;
  readonly factors: readonly string[];
}

class GeluFinder {
  readonly #graph: Graph;
  readonly #producers: ReadonlyMap<string, GraphNode>;

  constructor(graph: Graph, producers: ReadonlyMap<string, GraphNode>) {
    this.#graph = graph;
    this.#producers = producers;
  }

  #inputsOf(name: string, operator: string): readonly string[] {
    const node = this.#producers.get(name);
    return node?.operator === operator ? node.inputs : [];
  }

  /** Multiplies out `name`, in whatever order it was written, but never looks inside `x`. */
  #product(name: string, x: string, depth: number = PRODUCT_DEPTH): Product {
    const constant = this.#graph.constants.get(name);
    if (constant instanceof HostArray && constant.shape.length === 0) {
      return { coefficient: constant.numbers[0], tolerance: CONSTANT_TOLERANCE[constant.dtype] ?? 0, factors: [] };
    }
    const whole = { coefficient: 1, tolerance: 0, factors: [name] };
    const node = name === x || depth === 0 ? undefined : this.#producers.get(name);
    if (!node || !['Mul', 'Div', 'Pow'].includes(node.operator)) return whole;
    const [left, right] = node.inputs.map((input) => this.#product(input, x, depth - 1));
    if (node.operator === 'Pow') {
      return node.inputs[0] === x && isMultiple(right, 3, []) ? { ...whole, factors: [x, x, x] } : whole;
    }
    if (node.operator === 'Div' && right.factors.length > 0) return whole;
    return {
      coefficient: left.coefficient * (node.operator === 'Div' ? 1 / right.coefficient : right.coefficient),
      tolerance: left.tolerance + right.tolerance,
      factors: [...left.factors, ...right.factors],
    };
  }

  /** The other term of the sum `name`, if one of its two terms is `coefficient` times `factors`. */
  #addedTo(name: string, x: string, coefficient: number, factors: readonly string[]): string {
    const terms = this.#inputsOf(name, 'Add');
    const known = terms.findIndex((term) => isMultiple(this.#product(term, x), coefficient, factors));
    return known < 0 ? '' : terms[1 - known];
  }

  /** Which gelu of `x` the value `name` is: x/2 × (1 + erf(x/√2)), or x/2 × (1 + tanh(√(2/π) (x + 0.044715 x³))). */
  #approximation(name: string, x: string): 'none' | 'tanh' | undefined {
    const outer = this.#product(name, x);
    const gate = outer.factors.find((factor) => factor !== x) ?? '';
    if (!isMultiple(outer, 0.5, [x, gate])) return undefined;
    const curve = this.#addedTo(gate, x, 1, []);
    const [erfArgument] = this.#inputsOf(curve, 'Erf');
    if (erfArgument) return isMultiple(this.#product(erfArgument, x), Math.SQRT1_2, [x]) ? 'none' : undefined;
    const [tanhArgument = ''] = this.#inputsOf(curve, 'Tanh');
    const inner = this.#product(tanhArgument, x);
    const [cubic = ''] = inner.factors;
    const isTanh =
      isMultiple(inner, Math.sqrt(2 / Math.PI), [cubic]) && this.#addedTo(cubic, x, GELU_CUBIC, [x, x, x]) === x;
    return isTanh ? 'tanh' : undefined;
  }

  /** The `Gelu` that `node` completes, if it does. */
  replacement(node: GraphNode): GraphNode | undefined {
    if (node.operator !== 'Mul' && node.operator !== 'Div') return undefined;
    const candidates = node.inputs.flatMap((input) => [
      input,
      ...this.#inputsOf(input, 'Mul'),
      ...this.#inputsOf(input, 'Div'),
    ]);
    for (const x of candidates) {
      const approximate = this.#approximation(node.outputs[0], x);
      if (approximate)
        return { ...node, operator: 'Gelu', inputs: [x], attributes: new Map([['approximate', approximate]]) };
    }
    return undefined;
  }
}

function isMultiple(product: Product, coefficient: number, factors: readonly string[]): boolean {
  const sorted = factors.toSorted();
  return (
    Math.abs(product.coefficient / coefficient - 1) <= product.tolerance &&
    product.factors.length === sorted.length &&
    product.factors.toSorted().every((factor, index) => factor === sorted[index])
  );
}

/** Batch normalisation, folded into `convolution` where there is one. */
function splitBatchNorm(node: GraphNode, convolution: GraphNode | undefined): GraphNode[] {
  const [x, scale, bias, mean, variance] = node.inputs;
  const factor = derivedName(node, 'factor');
  const first = { ...node, operator: 'BatchNormFactor', inputs: [scale, variance], outputs: [factor] };
  if (!convolution) return [first, { ...node, operator: 'BatchNormApply', inputs: [x, factor, bias, mean] }];
  const [image, filters, oldBias = ''] = convolution.inputs;
  const folded = [derivedName(node, 'filters'), derivedName(node, 'bias')];
  return [
    first,
    { ...node, operator: 'BatchNormFold', inputs: [oldBias, factor, bias, mean, filters], outputs: folded },
    { ...convolution, inputs: [image, ...folded], outputs: node.outputs },
  ];
}

/** The graph's scalar constants must be on the host by now. */
export async function rewrite(graph: Graph): Promise<Graph> {
  const outputs = graph.outputs.map(({ name }) => name);
  const producers = await producersOf(graph.nodes);
  const uses = await countUses(graph.nodes, outputs);
  const gelus = new GeluFinder(graph, producers);
  const joined = new ProjectionJoiner(graph, producers, uses).replacements();
  const fixed = new Set(['', ...graph.constants.keys()]);
  const foldsInto = ({ inputs: [x, ...weights] }: GraphNode, before?: GraphNode): boolean =>
    before?.operator === 'Conv' &&
    uses.get(x) === 1 &&
    [...weights, ...before.inputs.slice(1)].every((name) => fixed.has(name));

  const nodes: GraphNode[] = [];
  await forEachPaced(graph.nodes, (node) => {
    if (node.inputs.every((name) => fixed.has(name))) for (const name of node.outputs) fixed.add(name);
    if (node.operator === 'BatchNormalization') {
      const before = producers.get(node.inputs[0]);
      const isPerChannel = node.attributes.get('spatial') !== 0;
      nodes.push(...splitBatchNorm(node, isPerChannel && foldsInto(node, before) ? before : undefined));
    } else nodes.push(...(joined.get(node) ?? [gelus.replacement(node) ?? node]));
  });
  return { ...graph, nodes: await neededNodes(nodes, outputs) };
}

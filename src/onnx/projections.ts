/** Attention's query, key and value are products of one input. As one wider product, they read and pack it once. */
import type { TensorProto } from '../formats/onnx/proto.ts';
import { derivedName, type Graph } from './graph.ts';
import { HostArray } from './host-array.ts';
import type { AttributeValue, GraphNode } from './operators/operator.ts';

/** x × weight + bias, where `last` is the node that completes it. */
interface Projection {
  readonly last: GraphNode;
  readonly x: string;
  readonly weight: string;
  readonly bias: string | undefined;
  readonly width: number;
  /** Equal for projections that can be joined. */
  readonly family: string;
}

export class ProjectionJoiner {
  readonly #graph: Graph;
  readonly #producers: ReadonlyMap<string, GraphNode>;
  readonly #uses: ReadonlyMap<string, number>;

  constructor(graph: Graph, producers: ReadonlyMap<string, GraphNode>, uses: ReadonlyMap<string, number>) {
    this.#graph = graph;
    this.#producers = producers;
    this.#uses = uses;
  }

  /** A weight of this rank, where `name` is one. */
  #weight(name: string, rank: number): TensorProto | undefined {
    const constant = this.#graph.constants.get(name);
    return constant?.shape.length === rank && !(constant instanceof HostArray) ? constant : undefined;
  }

  #projectionAt(name: string): Projection | undefined {
    const last = this.#producers.get(name);
    if (!last || this.#uses.get(name) !== 1) return undefined;
    const bias = last.operator === 'Add' ? last.inputs.find((input) => this.#weight(input, 1)) : undefined;
    const product = bias ? this.#producers.get(last.inputs[1 - last.inputs.indexOf(bias)]) : last;
    if (product?.operator !== 'MatMul' || this.#uses.get(product.outputs[0]) !== 1) return undefined;
    const [x, weight] = product.inputs;
    const matrix = this.#weight(weight, 2);
    // A weight that is also read elsewhere would have to be held twice.
    if (!matrix || this.#uses.get(weight) !== 1) return undefined;
    const [depth, width] = matrix.shape;
    if (bias && this.#weight(bias, 1)?.shape[0] !== width) return undefined;
    return { last, x, weight, bias, width, family: [depth, matrix.elementType, Boolean(bias), x].join() };
  }

  /**
   * What to put in place of each projection's last node. Only those that are next reshaped into heads are joined:
   * any other may have an activation that would fuse into it.
   */
  replacements(): Map<GraphNode, GraphNode[]> {
    const families = new Map<string, Projection[]>();
    for (const { operator, inputs } of this.#graph.nodes) {
      const projection = operator === 'Reshape' ? this.#projectionAt(inputs[0]) : undefined;
      if (!projection) continue;
      const family = families.get(projection.family) ?? [];
      family.push(projection);
      families.set(projection.family, family);
    }
    const joined = [...families.values()].filter((family) => family.length > 1);
    return new Map(
      joined.flatMap((family) => family.map(({ last }, index) => [last, index === 0 ? join(family) : []])),
    );
  }
}

function join(family: readonly Projection[]): GraphNode[] {
  const [{ last, x, bias }] = family;
  const nodes: GraphNode[] = [];
  const add = (
    operator: string,
    inputs: string[],
    attributes: Record<string, AttributeValue> = {},
    outputs = [derivedName(last, `joined ${nodes.length}`)],
  ): string => {
    nodes.push({
      name: last.name || last.outputs[0],
      operator,
      inputs,
      outputs,
      attributes: new Map(Object.entries(attributes)),
    });
    return outputs[0];
  };
  const sideBySide = (part: 'weight' | 'bias'): string =>
    add(
      'Concat',
      family.map((projection) => projection[part] as string),
      { axis: -1 },
    );
  const product = add('MatMul', [x, sideBySide('weight')]);
  const whole = bias ? add('Add', [product, sideBySide('bias')]) : product;
  const parts = family.map((projection) => projection.last.outputs[0]);
  add('Split', [whole], { axis: -1, split: family.map(({ width }) => width) }, parts);
  return nodes;
}

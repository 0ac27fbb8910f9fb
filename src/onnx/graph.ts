/** From a decoded model to a graph that is known to be runnable, before any weight is read. */
import type { DType } from '../core/dtype.ts';
import { ModelError, messageOf } from '../core/errors.ts';
import { forEachPaced, pace } from '../core/pacing.ts';
import { quote } from '../formats/bytes.ts';
import { dtypeOf } from '../formats/elements.ts';
import {
  type Attribute,
  describeRefusedType,
  ELEMENT_TYPES,
  type ModelProto,
  type NodeProto,
  type TensorProto,
  type ValueInfoProto,
} from '../formats/onnx/proto.ts';
import { HostArray } from './host-array.ts';
import { Attributes, type AttributeValue, type GraphNode } from './operators/operator.ts';
import { SIGNATURES } from './operators/table.ts';
import { neededNodes } from './order.ts';

/** An input or output of a model. */
export interface ModelPort {
  readonly name: string;
  /** Integer types that tensors lack, such as int64, are `i32`. */
  readonly dtype: DType;
  /** A dynamic axis is its name, or `?`. Absent where the model does not give the rank. */
  readonly shape?: readonly (number | string)[];
}

export type Constant = TensorProto | HostArray;

export interface Graph {
  readonly opset: number;
  /** In order of use. */
  readonly nodes: readonly GraphNode[];
  readonly constants: ReadonlyMap<string, Constant>;
  readonly inputs: readonly ModelPort[];
  readonly outputs: readonly ModelPort[];
}

/** Keeps the message readable for a damaged file. No real model comes near it. */
const MAX_PROBLEMS_LISTED = 200;

/** A name for a value that loading adds beside `node`, unlike any that an exporter writes. */
export function derivedName(node: GraphNode, role: string): string {
  return `${node.outputs[0]}\0${role}`;
}

function plainName(text: string): string {
  return /^[\w.]{1,80}$/.test(text) ? text : quote(text);
}

function plainAttribute(attribute: Attribute): AttributeValue | undefined {
  if (attribute.kind === 'other') return undefined;
  if (attribute.kind === 'int') return Number(attribute.value);
  return attribute.kind === 'ints' ? attribute.value.map(Number) : attribute.value;
}

function plainNode(proto: NodeProto): GraphNode {
  const attributes = new Map<string, AttributeValue>();
  for (const [name, attribute] of proto.attributes) {
    const value = plainAttribute(attribute);
    if (value !== undefined) attributes.set(name, value);
  }
  const withoutTrailingGaps = (names: readonly string[]): string[] => names.slice(0, names.findLastIndex(Boolean) + 1);
  // Split counts its outputs, used or not.
  const outputs = proto.operator === 'Split' ? proto.outputs : withoutTrailingGaps(proto.outputs);
  return { ...proto, inputs: withoutTrailingGaps(proto.inputs), outputs, attributes };
}

/** What stands between this node and running, worded to follow its operator's name. */
function obstacleTo(proto: NodeProto, node: GraphNode, opset: number): string | undefined {
  const signature = SIGNATURES.get(node.operator);
  if (!signature) return '';
  const { inputs, outputs = 1, attributes = [], refuse } = signature;
  const unknown = [...proto.attributes.keys()].find((name) => !attributes.includes(name) || !node.attributes.has(name));
  if (unknown !== undefined) return `with the attribute ${plainName(unknown)}`;
  const count = node.inputs.length;
  if (count < inputs[0] || count > inputs[1]) return `with ${count} inputs`;
  if (node.inputs.slice(0, inputs[0]).includes('')) return 'with a required input left out';
  if (node.outputs.length > outputs) return `with ${node.outputs.length} outputs`;
  try {
    return refuse?.(new Attributes(node, opset));
  } catch (error) {
    return `(${messageOf(error)})`;
  }
}

function constantOf([attribute]: Iterable<Attribute>): Constant {
  if (attribute.kind === 'tensor') return attribute.value;
  if (attribute.kind === 'other' || attribute.kind === 'string') throw new ModelError('a constant holds no numbers');
  const type = attribute.kind.startsWith('int') ? 'i64' : 'f32';
  const { value } = attribute;
  return typeof value === 'object' ? new HostArray(type, [value.length], value) : new HostArray(type, [], [value]);
}

async function checkDefinitions({ nodes, constants, inputs, outputs }: Graph): Promise<void> {
  const defined = new Set(constants.keys());
  const define = (name: string): void => {
    if (name && defined.has(name)) throw new ModelError(`${quote(name)} is defined twice`);
    defined.add(name);
  };
  const use = (name: string): void => {
    if (!name || !defined.has(name)) throw new ModelError(`${quote(name)} is used but never defined`);
  };
  for (const { name } of inputs) define(name);
  await forEachPaced(nodes, (node) => {
    node.inputs.filter(Boolean).forEach(use);
    node.outputs.forEach(define);
  });
  if (outputs.length === 0) throw new ModelError('the model has no outputs');
  for (const { name } of outputs) use(name);
}

export async function graphOf(model: ModelProto): Promise<Graph> {
  const { opset } = model;
  if (opset === undefined) throw new ModelError('the model names no version of the standard operators');
  const problems = new Set<string>();
  const constants = new Map<string, Constant>(model.initializers.map((tensor) => [tensor.name, tensor]));
  const nodes: GraphNode[] = [];
  const outputNames = model.outputs.map(({ name }) => name);
  for (const proto of await neededNodes(model.nodes, outputNames)) {
    const node = plainNode(proto);
    const obstacle = obstacleTo(proto, node, opset);
    if (obstacle !== undefined) problems.add(`${plainName(node.operator)} ${obstacle}`.trim());
    else if (node.operator === 'Constant') constants.set(node.outputs[0], constantOf(proto.attributes.values()));
    else if (node.operator === 'ConstantOfShape' && node.attributes.size > 0) {
      // As an input, the value is read like any other constant.
      constants.set(derivedName(node, 'value'), constantOf(proto.attributes.values()));
      nodes.push({ ...node, inputs: [...node.inputs, derivedName(node, 'value')] });
    } else nodes.push(node);
    await pace();
  }
  const portOf = ({ name, elementType, shape }: ValueInfoProto): ModelPort => {
    const type = ELEMENT_TYPES.get(elementType);
    if (!type) problems.add(`${describeRefusedType(elementType)} in ${quote(name)}`);
    return Object.freeze({ name, dtype: dtypeOf(type ?? 'f32'), shape: Object.freeze(shape) });
  };
  // Older models list every weight among their inputs.
  const inputs = model.inputs.filter(({ name }) => !constants.has(name)).map(portOf);
  const graph = { opset, nodes, constants, inputs, outputs: model.outputs.map(portOf) };
  if (problems.size > 0) {
    const listed = [...problems].slice(0, MAX_PROBLEMS_LISTED).sort().join(', ');
    throw new ModelError(`not supported: ${listed}${problems.size > MAX_PROBLEMS_LISTED ? ', and more' : ''}`);
  }
  await checkDefinitions(graph);
  return graph;
}

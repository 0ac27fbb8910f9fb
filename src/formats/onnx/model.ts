/** Decodes an ONNX model's structure. Field numbers are those of onnx.proto. */
import type { PbfReader } from 'pbf';
import { FileError } from '../../core/errors.ts';
import { MAX_RANK } from '../../core/shape.ts';
import { type ByteSource, readBytes, readerOf } from '../bytes.ts';
import { checkStoredShape } from '../elements.ts';
import { wrongKind } from '../tensor-file.ts';
import { decoding, FieldReader, readInt64 } from './fields.ts';
import type { Attribute, ModelProto, NodeProto, Span, TensorProto, ValueInfoProto } from './proto.ts';

const MODEL = { irVersion: 1, graph: 7, opsetImport: 8 };
const OPSET = { domain: 1, version: 2 };
const GRAPH = { node: 1, initializer: 5, input: 11, output: 12, sparseInitializer: 15 };
const NODE = { input: 1, output: 2, name: 3, operator: 4, attribute: 5, domain: 7 };
const ATTRIBUTE = { name: 1, float: 2, int: 3, string: 4, tensor: 5, floats: 7, ints: 8, type: 20 };
const TENSOR = { dims: 1, elementType: 2, name: 8, externalData: 13, dataLocation: 14 };
/** float_data, raw_data and double_data; then int32_data, int64_data and uint64_data. */
const PLAIN_DATA = [4, 9, 10];
const VARINT_DATA = [5, 7, 11];
const ENTRY = { key: 1, value: 2 };
const VALUE_INFO = { name: 1, type: 2, tensorType: 1, elementType: 1, shape: 2, dim: 1, dimValue: 1, dimName: 2 };
/** By their numbers in AttributeProto.AttributeType. */
const ATTRIBUTE_KINDS = [undefined, 'float', 'int', 'string', 'tensor', 'other', 'floats', 'ints'] as const;
const STANDARD_DOMAINS = ['', 'ai.onnx'];

/** Nodes, weights, inputs, outputs, attributes and links together. The largest exported models have a tenth as many. */
const MAX_PARTS = 4_000_000;
/** For a name, a shape or an attribute's numbers, which are decoded in one go. Tensors have no limit. */
const MAX_FIELD_BYTES = 2 ** 20;

const text = new TextDecoder();

class ModelReader extends FieldReader {
  #parts = 0;

  count(parts = 1): void {
    this.#parts += parts;
    if (this.#parts > MAX_PARTS) throw new FileError(`the graph has over the limit of ${MAX_PARTS} parts`);
  }

  async decode<T>(span: Span, decode: (pbf: PbfReader) => T): Promise<T> {
    if (span.end - span.start > MAX_FIELD_BYTES) {
      throw new FileError(`a name, shape or attribute is over the limit of ${MAX_FIELD_BYTES} bytes`);
    }
    return decoding(await this.bytes(span), decode);
  }

  string(span: Span): Promise<string> {
    return this.decode(span, (pbf) => text.decode(pbf.buf));
  }

  integer(span: Span): Promise<number> {
    return this.decode(span, (pbf) => pbf.readVarint(true));
  }

  /** Appends a repeated field's numbers. A packed field differs from a plain one only in holding several. */
  append<T>(span: Span, list: T[], read: (pbf: PbfReader) => T): Promise<void> {
    return this.decode(span, (pbf) => {
      for (; pbf.pos < pbf.length; this.count()) list.push(read(pbf));
    });
  }
}

/** Calls `visit` on each field of the inner message at the reader's position. */
function eachField(pbf: PbfReader, visit: (field: number) => void): void {
  pbf.readMessage(visit, undefined);
}

function decodeShape(pbf: PbfReader): (number | string)[] {
  const shape: (number | string)[] = [];
  eachField(pbf, (field) => {
    if (field !== VALUE_INFO.dim) return;
    const axis = shape.push('?') - 1;
    if (axis === MAX_RANK) throw new FileError(`an input or output has over the limit of ${MAX_RANK} axes`);
    eachField(pbf, (part) => {
      if (part === VALUE_INFO.dimName) shape[axis] = pbf.readString() || '?';
      if (part !== VALUE_INFO.dimValue) return;
      const size = pbf.readVarint(true);
      if (size >= 0) shape[axis] = size;
    });
  });
  return shape;
}

function decodeValueInfo(pbf: PbfReader): ValueInfoProto {
  let name = '';
  let elementType = 0;
  let shape: ValueInfoProto['shape'];
  const visitTensorType = (field: number): void => {
    if (field === VALUE_INFO.elementType) elementType = pbf.readVarint();
    if (field === VALUE_INFO.shape) shape = decodeShape(pbf);
  };
  pbf.readFields((field) => {
    if (field === VALUE_INFO.name) name = pbf.readString();
    if (field !== VALUE_INFO.type) return;
    eachField(pbf, (kind) => kind === VALUE_INFO.tensorType && eachField(pbf, visitTensorType));
  }, undefined);
  return { name, elementType, shape };
}

async function readTensor(reader: ModelReader, message: Span): Promise<TensorProto> {
  const shape: number[] = [];
  const spans: Span[] = [];
  const entries = new Map<string, string>();
  const tensor = { name: '', elementType: 0, varints: false };
  let isExternal = false;
  for await (const field of reader.fields(message)) {
    reader.count();
    if (field.number === TENSOR.dims) await reader.append(field, shape, (pbf) => pbf.readVarint(true));
    else if (field.number === TENSOR.elementType) tensor.elementType = await reader.integer(field);
    else if (field.number === TENSOR.name) tensor.name = await reader.string(field);
    else if (field.number === TENSOR.dataLocation) isExternal = (await reader.integer(field)) === 1;
    else if (field.number === TENSOR.externalData) {
      const entry = { [ENTRY.key]: '', [ENTRY.value]: '' };
      for await (const part of reader.fields(field))
        if (part.number in entry) entry[part.number] = await reader.string(part);
      entries.set(entry[ENTRY.key], entry[ENTRY.value]);
    } else if (field.end > field.start && [...PLAIN_DATA, ...VARINT_DATA].includes(field.number)) {
      tensor.varints = VARINT_DATA.includes(field.number);
      spans.push(field);
    }
  }
  const external = isExternal ? entries : undefined;
  return { ...tensor, shape: checkStoredShape(shape), source: reader.source, spans, external };
}

async function readAttribute(reader: ModelReader, message: Span): Promise<[string, Attribute]> {
  // Writers may leave out a value that is zero or empty, so the declared type decides, and these are the defaults.
  const values = { float: 0, int: 0n, string: '', floats: [] as number[], ints: [] as bigint[] };
  let name = '';
  let kind: Attribute['kind'] = 'other';
  let tensor: TensorProto | undefined;
  for await (const field of reader.fields(message)) {
    if (field.number === ATTRIBUTE.name) name = await reader.string(field);
    else if (field.number === ATTRIBUTE.type) kind = ATTRIBUTE_KINDS[await reader.integer(field)] ?? 'other';
    else if (field.number === ATTRIBUTE.float) values.float = await reader.decode(field, (pbf) => pbf.readFloat());
    else if (field.number === ATTRIBUTE.int) values.int = await reader.decode(field, readInt64);
    else if (field.number === ATTRIBUTE.string) values.string = await reader.string(field);
    else if (field.number === ATTRIBUTE.floats) await reader.append(field, values.floats, (pbf) => pbf.readFloat());
    else if (field.number === ATTRIBUTE.ints) await reader.append(field, values.ints, readInt64);
    else if (field.number === ATTRIBUTE.tensor) tensor = await readTensor(reader, field);
  }
  if (tensor) return [name, { kind: 'tensor', value: tensor }];
  return [
    name,
    kind === 'other' || kind === 'tensor' ? { kind: 'other' } : ({ kind, value: values[kind] } as Attribute),
  ];
}

async function readNode(reader: ModelReader, message: Span): Promise<NodeProto> {
  const node = { name: '', operator: '', inputs: [] as string[], outputs: [] as string[] };
  const attributes = new Map<string, Attribute>();
  let domain = '';
  for await (const field of reader.fields(message)) {
    reader.count();
    if (field.number === NODE.input) node.inputs.push(await reader.string(field));
    else if (field.number === NODE.output) node.outputs.push(await reader.string(field));
    else if (field.number === NODE.name) node.name = await reader.string(field);
    else if (field.number === NODE.operator) node.operator = await reader.string(field);
    else if (field.number === NODE.domain) domain = await reader.string(field);
    else if (field.number === NODE.attribute) attributes.set(...(await readAttribute(reader, field)));
  }
  const operator = STANDARD_DOMAINS.includes(domain) ? node.operator : `${domain}.${node.operator}`;
  return { ...node, operator, attributes };
}

async function readGraph(reader: ModelReader, message: Span): Promise<ModelProto> {
  const nodes: NodeProto[] = [];
  const initializers: TensorProto[] = [];
  const inputs: ValueInfoProto[] = [];
  const outputs: ValueInfoProto[] = [];
  for await (const field of reader.fields(message)) {
    // An empty message takes two bytes in the file and hundreds in memory, so each counts for several parts.
    reader.count(10);
    if (field.number === GRAPH.node) nodes.push(await readNode(reader, field));
    else if (field.number === GRAPH.initializer) initializers.push(await readTensor(reader, field));
    else if (field.number === GRAPH.input) inputs.push(await reader.decode(field, decodeValueInfo));
    else if (field.number === GRAPH.output) outputs.push(await reader.decode(field, decodeValueInfo));
    else if (field.number === GRAPH.sparseInitializer) throw new FileError('sparse weights are not supported');
  }
  return { nodes, initializers, inputs, outputs };
}

async function readStandardOpset(reader: ModelReader, message: Span): Promise<number | undefined> {
  let domain = '';
  let version = 0;
  for await (const field of reader.fields(message)) {
    if (field.number === OPSET.domain) domain = await reader.string(field);
    if (field.number === OPSET.version) version = await reader.integer(field);
  }
  return STANDARD_DOMAINS.includes(domain) ? version : undefined;
}

export async function readModel(source: ByteSource): Promise<ModelProto> {
  // Protobuf has no signature, but writers go in the order of the fields, and every model gives its IR version.
  const [firstTag] = await readBytes(readerOf(source), Math.min(1, source.size));
  if (firstTag !== MODEL.irVersion << 3) throw await wrongKind(source, 'an ONNX model');
  const reader = new ModelReader(source);
  let graph: ModelProto | undefined;
  let opset: number | undefined;
  for await (const field of reader.fields({ start: 0, end: source.size })) {
    reader.count();
    if (field.number === MODEL.graph) graph = await readGraph(reader, field);
    if (field.number === MODEL.opsetImport) opset = (await readStandardOpset(reader, field)) ?? opset;
  }
  if (!graph) throw new FileError('the ONNX model has no graph');
  return { ...graph, opset };
}

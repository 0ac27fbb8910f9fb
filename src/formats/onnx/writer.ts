/** Writes ONNX models. */
import { PbfWriter } from 'pbf';

export const TYPE = { f32: 1, u8: 2, i8: 3, i32: 6, i64: 7, string: 8, bool: 9, f16: 10, f64: 11 } as const;
type ElementType = keyof typeof TYPE;

export interface Weight {
  readonly type: ElementType;
  readonly shape: readonly number[];
  /** Written as raw_data. */
  readonly data?: ArrayBufferView;
  /** Writes the elements some other way. */
  readonly write?: (pbf: PbfWriter) => void;
}

/** A number is an integer attribute unless it has a fraction or is wrapped in `{ float }`. */
type Attribute = number | string | readonly number[] | { readonly float: number } | Weight;
export type Attributes = Readonly<Record<string, Attribute>>;
/** The name of a value, or a weight to add. */
type Input = string | Weight;

const LENGTH_DELIMITED = 2;

export function i64(
  values: number | bigint | readonly (number | bigint)[],
  shape: readonly number[] = Array.isArray(values) ? [values.length] : [],
): Weight {
  return { type: 'i64', shape, data: BigInt64Array.from([values].flat(), BigInt) };
}

const message = (pbf: PbfWriter, field: number, write: () => void): void => pbf.writeMessage(field, write, undefined);

function writeTensor(pbf: PbfWriter, name: string, { type, shape, data, write }: Weight): void {
  for (const size of shape) pbf.writeVarintField(1, size);
  pbf.writeVarintField(2, TYPE[type]);
  pbf.writeStringField(8, name);
  if (data) pbf.writeBytesField(9, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  write?.(pbf);
}

function writeAttribute(pbf: PbfWriter, name: string, given: Attribute): void {
  const typed = (type: number): void => pbf.writeVarintField(20, type);
  const value = typeof given === 'number' && !Number.isInteger(given) ? { float: given } : given;
  pbf.writeStringField(1, name);
  if (typeof value === 'number') {
    pbf.writeVarintField(3, value);
    typed(2);
  } else if (typeof value === 'string') {
    pbf.writeStringField(4, value);
    typed(3);
  } else if ('float' in value) {
    pbf.writeFloatField(2, value.float);
    typed(1);
  } else if ('shape' in value) {
    message(pbf, 5, () => writeTensor(pbf, '', value));
    typed(4);
  } else {
    for (const item of value) pbf.writeVarintField(8, item);
    typed(7);
  }
}

/** The start of a field whose last `lacking` bytes are still to come. */
function openField(field: number, start: readonly number[], lacking: number): number[] {
  const pbf = new PbfWriter();
  pbf.writeTag(field, LENGTH_DELIMITED);
  pbf.writeVarint(start.length + lacking);
  return [...pbf.finish(), ...start];
}

/**
 * A model's bytes, then these, and then a weight's raw elements make the same model with that weight in it, since
 * protobuf merges a field that comes twice. So large weights need not pass through the writer.
 */
export function weightPrefix(name: string, weight: Weight, byteLength: number): Uint8Array {
  const pbf = new PbfWriter();
  writeTensor(pbf, name, weight);
  const tensor = [...pbf.finish(), ...openField(9, [], byteLength)];
  return Uint8Array.from(openField(7, openField(5, tensor, byteLength), byteLength));
}

export class ModelWriter {
  readonly weights = new Map<string, Weight>();
  readonly #graph = new PbfWriter();
  readonly #opset: number;
  #serial = 0;

  constructor(opset = 17) {
    this.#opset = opset;
  }

  input(name: string, type: ElementType, shape?: readonly (number | string)[]): string {
    return this.#port(11, name, type, shape);
  }

  output(name: string, value: string, type: ElementType = 'f32'): string {
    if (name !== value) this.node('Identity', [value], [name]);
    return this.#port(12, name, type);
  }

  weight(name: string, weight: Weight): string {
    this.weights.set(name, weight);
    message(this.#graph, 5, () => writeTensor(this.#graph, name, weight));
    return name;
  }

  /** `operator` may start with a domain, as in com.example.Op. */
  node(
    operator: string,
    inputs: readonly Input[],
    outputs: readonly string[],
    attributes: Attributes = {},
  ): readonly string[] {
    const pbf = this.#graph;
    const names = inputs.map((input) => (typeof input === 'string' ? input : this.weight(`c${this.#serial++}`, input)));
    const dot = operator.lastIndexOf('.');
    message(pbf, 1, () => {
      for (const name of names) pbf.writeStringField(1, name);
      for (const name of outputs) pbf.writeStringField(2, name);
      pbf.writeStringField(4, operator.slice(dot + 1));
      for (const [name, value] of Object.entries(attributes)) message(pbf, 5, () => writeAttribute(pbf, name, value));
      if (dot > 0) pbf.writeStringField(7, operator.slice(0, dot));
    });
    return outputs;
  }

  /** Adds a node with one output, and returns that output's name. */
  op(operator: string, inputs: readonly Input[], attributes: Attributes = {}): string {
    return this.node(operator, inputs, [`v${this.#serial++}`], attributes)[0];
  }

  bytes(): Uint8Array {
    const pbf = new PbfWriter();
    pbf.writeVarintField(1, 8);
    this.#graph.writeStringField(2, 'graph');
    pbf.writeBytesField(7, this.#graph.finish());
    message(pbf, 8, () => pbf.writeVarintField(2, this.#opset));
    return pbf.finish();
  }

  #port(field: number, name: string, type: ElementType, shape?: readonly (number | string)[]): string {
    const pbf = this.#graph;
    const writeSize = (size: number | string): void =>
      typeof size === 'number' ? pbf.writeVarintField(1, size) : pbf.writeStringField(2, size);
    const writeTensorType = (): void => {
      pbf.writeVarintField(1, TYPE[type]);
      if (shape) message(pbf, 2, () => shape.map((size) => message(pbf, 1, () => writeSize(size))));
    };
    message(pbf, field, () => {
      pbf.writeStringField(1, name);
      message(pbf, 2, () => message(pbf, 1, writeTensorType));
    });
    return name;
  }
}

/** The parts of onnx.proto that inference needs, as plain data. */
import type { Shape } from '../../core/shape.ts';
import type { ByteSource } from '../bytes.ts';
import type { StoredType } from '../elements.ts';

export interface Span {
  readonly start: number;
  readonly end: number;
}

/** A tensor whose elements are not read yet. */
export interface TensorProto {
  readonly name: string;
  readonly elementType: number;
  readonly shape: Shape;
  readonly source: ByteSource;
  /** Where in `source` the elements lie, one span after another. */
  readonly spans: readonly Span[];
  /** Whether each element is a protobuf varint, and not its little-endian bytes. */
  readonly varints: boolean;
  /** For elements in another file: its `location`, and perhaps an `offset` and a `length`. */
  readonly external?: ReadonlyMap<string, string>;
}

export type Attribute =
  | { readonly kind: 'float'; readonly value: number }
  | { readonly kind: 'int'; readonly value: bigint }
  | { readonly kind: 'string'; readonly value: string }
  | { readonly kind: 'floats'; readonly value: readonly number[] }
  | { readonly kind: 'ints'; readonly value: readonly bigint[] }
  | { readonly kind: 'tensor'; readonly value: TensorProto }
  /** Subgraphs, sparse tensors and the like, which no supported operator takes. */
  | { readonly kind: 'other' };

export interface NodeProto {
  readonly name: string;
  /** With its domain in front, unless that is the standard one. */
  readonly operator: string;
  /** An empty name stands for an optional input or output that is left out. */
  readonly inputs: readonly string[];
  readonly outputs: readonly string[];
  readonly attributes: ReadonlyMap<string, Attribute>;
}

export interface ValueInfoProto {
  readonly name: string;
  /** 0 for a sequence, map or optional. */
  readonly elementType: number;
  /** A dynamic axis is its name, or `?`. Absent where the rank is unknown. */
  readonly shape?: readonly (number | string)[];
}

export interface ModelProto {
  /** Of the standard domain, where the model imports it. */
  readonly opset?: number;
  readonly nodes: readonly NodeProto[];
  readonly initializers: readonly TensorProto[];
  readonly inputs: readonly ValueInfoProto[];
  readonly outputs: readonly ValueInfoProto[];
}

/** By their numbers in TensorProto.DataType. */
export const ELEMENT_TYPES: ReadonlyMap<number, StoredType> = new Map([
  [1, 'f32'],
  [2, 'u8'],
  [3, 'i8'],
  [4, 'u16'],
  [5, 'i16'],
  [6, 'i32'],
  [7, 'i64'],
  [9, 'bool'],
  [10, 'f16'],
  [11, 'f64'],
  [12, 'u32'],
  [13, 'u64'],
  [16, 'bf16'],
]);

/** Names an element type that `ELEMENT_TYPES` lacks. */
export function describeRefusedType(elementType: number): string {
  if (elementType === 0) return 'values that are not tensors';
  if (elementType === 8) return 'strings';
  if (elementType === 14 || elementType === 15) return 'complex numbers';
  return elementType > 16 && elementType <= 26 ? 'numbers of 8 bits or fewer' : `elements of type ${elementType}`;
}

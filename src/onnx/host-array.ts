/**
 * Small arrays that stay in JavaScript: shapes, axes, indices and scalars. Integers are exact to 64 bits, which tensors
 * are not. The shape methods match `Tensor`'s, so that one operator serves both.
 */
import { type DType, isFloat } from '../core/dtype.ts';
import { IndexError, ShapeError } from '../core/errors.ts';
import { contiguous } from '../core/layout.ts';
import { broadcastShapes, checkShape, formatShape, type Shape, sameShape, sizeOf } from '../core/shape.ts';
import { dtypeOf, STORED_BYTES, type StoredType } from '../formats/elements.ts';

/** A `bigint` for integers and bools, and a `number` for floats. */
export type Element = bigint | number;

/** Enough for a table of positions. Larger arrays are quicker as tensors. */
const MAX_ELEMENTS = 4096;

export function fitsHost(shape: Shape): boolean {
  return sizeOf(shape) <= MAX_ELEMENTS;
}

/** ONNX's conversion: integers wrap, and floats truncate towards zero. A half must already be representable. */
function toElement(value: Element | boolean, type: StoredType): Element {
  if (type === 'bool') return Number(value) === 0 ? 0n : 1n;
  if (isFloat(dtypeOf(type))) return type === 'f32' ? Math.fround(Number(value)) : Number(value);
  const whole = typeof value === 'number' ? BigInt(Number.isFinite(value) ? Math.trunc(value) : 0) : BigInt(value);
  return (type.startsWith('u') ? BigInt.asUintN : BigInt.asIntN)(8 * STORED_BYTES[type], whole);
}

export class HostArray {
  readonly type: StoredType;
  readonly dtype: DType;
  readonly shape: Shape;
  readonly values: readonly Element[];
  #numbers?: readonly number[];

  constructor(type: StoredType, shape: Shape, values: readonly Element[]) {
    this.type = type;
    this.dtype = dtypeOf(type);
    this.shape = shape;
    this.values = values;
  }

  static of(type: StoredType, shape: Shape, values: ArrayLike<Element | boolean>): HostArray {
    return new HostArray(
      type,
      shape,
      Array.from(values, (value) => toElement(value, type)),
    );
  }

  /** Rounded past 2^53, where no size or index lies. */
  get numbers(): readonly number[] {
    this.#numbers ??= this.values.map(Number);
    return this.#numbers;
  }

  #view(shape: Shape, strides: readonly number[], offset = 0): HostArray {
    const values = Array.from({ length: sizeOf(shape) }, (_, position) => {
      let index = offset;
      for (let axis = shape.length - 1; axis >= 0; axis--) {
        index += (position % shape[axis]) * strides[axis];
        position = Math.floor(position / shape[axis]);
      }
      return this.values[index];
    });
    return new HostArray(this.type, shape, values);
  }

  reshape(shape: Shape): HostArray {
    if (sizeOf(checkShape('reshape', shape)) !== this.values.length) {
      throw new ShapeError(`reshape: ${formatShape(this.shape)} cannot become ${formatShape(shape)}`);
    }
    return new HostArray(this.type, shape, this.values);
  }

  /** `axes` is a permutation. */
  transpose(axes: readonly number[]): HostArray {
    const { strides } = contiguous(this.shape);
    return this.#view(
      axes.map((axis) => this.shape[axis]),
      axes.map((axis) => strides[axis]),
    );
  }

  broadcastTo(shape: Shape): HostArray {
    const { strides } = contiguous(this.shape);
    const added = shape.length - this.shape.length;
    return this.#view(
      shape,
      shape.map((size, axis) => (this.shape[axis - added] === size ? strides[axis - added] : 0)),
    );
  }

  /** Takes `counts` elements along each axis, all of which lie inside the array. */
  pick(starts: readonly number[], counts: Shape, steps: readonly number[]): HostArray {
    const { strides } = contiguous(this.shape);
    return this.#view(
      counts,
      strides.map((stride, axis) => stride * steps[axis]),
      starts.reduce((offset, start, axis) => offset + start * strides[axis], 0),
    );
  }

  /** `undefined` where the result would be too large, as for `concat` and `combine`. */
  take(indices: HostArray, axis: number): HostArray | undefined {
    const shape = this.shape.toSpliced(axis, 1, ...indices.shape);
    if (!fitsHost(shape)) return undefined;
    const length = this.shape[axis];
    const inner = sizeOf(this.shape.slice(axis + 1));
    const values = Array.from({ length: sizeOf(shape) }, (_, position) => {
      const row = Math.floor(position / inner);
      const index = indices.numbers[row % indices.values.length];
      if (!Number.isInteger(index) || index < -length || index >= length) {
        throw new IndexError(`take: index ${index} is out of range for an axis of ${length}`);
      }
      const outer = Math.floor(row / indices.values.length);
      return this.values[(outer * length + (index < 0 ? index + length : index)) * inner + (position % inner)];
    });
    return new HostArray(this.type, shape, values);
  }

  static concat(parts: readonly HostArray[], axis: number): HostArray | undefined {
    const [first] = parts;
    if (parts.some((part) => !sameShape(part.shape.toSpliced(axis, 1, 0), first.shape.with(axis, 0)))) {
      throw new ShapeError(`concat: ${parts.map((part) => formatShape(part.shape)).join(', ')} do not fit together`);
    }
    const length = parts.reduce((total, part) => total + part.shape[axis], 0);
    const shape = first.shape.with(axis, length);
    if (!fitsHost(shape.map((size) => size || 1))) return undefined;
    const rows = Array.from({ length: sizeOf(shape.slice(0, axis)) }, (_, row) =>
      parts.flatMap((part) => {
        const width = sizeOf(part.shape.slice(axis));
        return part.values.slice(row * width, (row + 1) * width);
      }),
    );
    return HostArray.of(widestType(parts), shape, rows.flat());
  }

  /** Applies `formula` under broadcasting. Shapes that do not fit give `undefined` too, and tensors report them. */
  static combine(
    operands: readonly HostArray[],
    type: StoredType,
    formula: (...elements: Element[]) => Element | boolean,
  ): HostArray | undefined {
    const shape = operands.reduce<Shape | undefined>((all, next) => all && broadcastShapes(all, next.shape), []);
    if (!shape || !fitsHost(shape)) return undefined;
    const spread = operands.map((operand) => operand.broadcastTo(shape).values);
    const values = spread[0].map((_, index) => formula(...spread.map((elements) => elements[index])));
    return HostArray.of(type, shape, values);
  }
}

/** Operands have one type in a valid model, but an int64 that was read back from a tensor has become i32. */
export function widestType(arrays: readonly HostArray[]): StoredType {
  return arrays.reduce((wide, next) => (STORED_BYTES[next.type] > STORED_BYTES[wide.type] ? next : wide)).type;
}

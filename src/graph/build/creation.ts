/** Tensors that are formulas of their own positions, so they take no memory until something needs them whole. */
import { type DType, isFloat } from '../../core/dtype.ts';
import { ArgumentError, DTypeError, ShapeError } from '../../core/errors.ts';
import { contiguous, type Layout } from '../../core/layout.ts';
import { checkShape, formatShape, type Shape, sizeOf } from '../../core/shape.ts';
import { labelled, Node } from '../node.ts';
import { operation } from '../operation.ts';
import { apply, binary, cast, castNumber, scalar, wideFloatOf } from './elementwise.ts';

export function position(shape: Shape, layout: Layout = contiguous(shape)): Node {
  return new Node(operation({ kind: 'position', layout }), [], shape, 'i32');
}

/** Positions are `i32`. */
export function checkIndexable(op: string, count: number, shape: Shape): void {
  if (count >= 2 ** 31) throw new ShapeError(`${op}: ${formatShape(shape)} has positions that do not fit i32`);
}

export function arange(start: number, stop: number, step: number, dtype: DType): Node {
  if (![start, stop, step].every(Number.isFinite) || step === 0) {
    throw new ArgumentError(`arange: needs finite bounds and a step other than 0, not ${start}, ${stop}, ${step}`);
  }
  const length = Math.max(0, Math.ceil((stop - start) / step));
  checkIndexable('arange', length, [length]);
  const isWhole = [start, step, start + step * length].every((value) => castNumber(value, 'i32') === value);
  const counted = cast(position([length]), isWhole ? 'i32' : wideFloatOf(dtype));
  const scaled = step === 1 ? counted : binary('mul', counted, step);
  return labelled('arange', cast(start === 0 ? scaled : binary('add', scaled, start), dtype));
}

export function eye(rows: number, columns: number, dtype: DType): Node {
  const offDiagonal = position(checkShape('eye', [rows, columns]), { strides: [1, -1], offset: 0 });
  return labelled('eye', cast(binary('eq', offDiagonal, 0), dtype));
}

/** The largest value below 1, so that rounding to a half keeps `rand` inside [0, 1). */
const BELOW_ONE: Partial<Record<DType, number>> = { f16: 1 - 2 ** -11, bf16: 1 - 2 ** -8 };

export function random(name: 'rand' | 'randn', shape: Shape, seed: number, dtype: DType): Node {
  if (!Number.isSafeInteger(seed))
    throw new ArgumentError(`${name}: the seed must be a whole number, not ${String(seed)}`);
  if (!isFloat(dtype)) throw new DTypeError(`${name}: needs a float dtype, not ${dtype}`);
  // Positions wrap at 2^32, after which the stream would repeat.
  if (sizeOf(shape) > 2 ** 32)
    throw new ShapeError(`${name}: ${formatShape(shape)} is over the limit of 2^32 elements`);
  const words = [seed | 0, Math.floor(seed / 2 ** 32)].map((word) => scalar(word, 'i32'));
  const drawn = apply(name === 'rand' ? 'uniform' : 'normal', [position(shape), ...words], 'f32');
  const ceiling = name === 'rand' ? BELOW_ONE[dtype] : undefined;
  return labelled(name, cast(ceiling ? binary('minimum', drawn, ceiling) : drawn, dtype));
}

/** Nodes that pick elements by position. */
import { isFloat } from '../../core/dtype.ts';
import { ArgumentError, DTypeError, IndexError } from '../../core/errors.ts';
import { contiguous } from '../../core/layout.ts';
import { checkAxis, checkShape, formatShape, sizeOf } from '../../core/shape.ts';
import { labelled, Node } from '../node.ts';
import { operation } from '../operation.ts';
import { checkIndexable, position } from './creation.ts';
import { binary, cast } from './elementwise.ts';
import { swapAxes, withShape } from './views.ts';

export function take(x: Node, indices: Node, requestedAxis: number, trusted = false): Node {
  const axis = checkAxis('take', requestedAxis, x.shape);
  if (isFloat(indices.dtype) || indices.dtype === 'bool') {
    throw new DTypeError(`take: indices must be i32 or u8, not ${indices.dtype}`);
  }
  const shape = checkShape('take', x.shape.toSpliced(axis, 1, ...indices.shape));
  if (x.shape[axis] === 0 && sizeOf(shape) > 0) {
    throw new IndexError(`take: axis ${axis} of ${formatShape(x.shape)} is empty, so every index is out of range`);
  }
  return new Node(operation({ kind: 'take', axis, trusted }), [x, cast(indices, 'i32')], shape, x.dtype);
}

export function topK(x: Node, k: number, requestedAxis: number, largest: boolean): { values: Node; indices: Node } {
  const axis = checkAxis('topK', requestedAxis, x.shape);
  if (!Number.isInteger(k) || k < 0 || k > x.shape[axis]) {
    throw new ArgumentError(
      `topK: k is ${String(k)}, but axis ${axis} of ${formatShape(x.shape)} has ${x.shape[axis]} elements`,
    );
  }
  checkIndexable('topK', sizeOf(x.shape), x.shape);
  const last = x.shape.length - 1;
  const rows = swapAxes(x, axis, last);
  const indices = new Node(operation({ kind: 'topK', largest }), [rows], rows.shape.with(last, k), 'i32');
  const rowStarts = position(indices.shape, { strides: contiguous(rows.shape).strides.with(last, 0), offset: 0 });
  const flat = binary('add', indices, rowStarts);
  const values = labelled('take', take(withShape(rows, [sizeOf(x.shape)]), flat, 0, true), rows, indices);
  return { values: swapAxes(values, axis, last), indices: swapAxes(indices, axis, last) };
}

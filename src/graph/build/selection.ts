/** Nodes that pick elements by position. */
import { isFloat } from '../../core/dtype.ts';
import { ArgumentError, DTypeError, IndexError } from '../../core/errors.ts';
import { contiguous } from '../../core/layout.ts';
import { checkAxis, checkShape, formatShape, sizeOf } from '../../core/shape.ts';
import { labelled, Node } from '../node.ts';
import { type Indexed, operation } from '../operation.ts';
import { checkIndexable, position } from './creation.ts';
import { binary, cast } from './elementwise.ts';
import { swapAxes, transpose, withShape } from './views.ts';

/** Picking single elements costs about this many times as much for each as turning them does. */
const GATHER_COST = 4;

/** From a permuted view, this takes first and permutes after, so that the whole source need not be copied. */
function takeNode(x: Node, indices: Node, axis: number, checked: Indexed | false): Node {
  const axes = x.operation.kind === 'permute' ? x.operation.axes : undefined;
  const cost = axes?.[axis] === x.shape.length - 1 ? GATHER_COST : 1;
  if (!axes || sizeOf(indices.shape) * cost > x.shape[axis]) {
    const shape = x.shape.toSpliced(axis, 1, ...indices.shape);
    return new Node(operation({ kind: 'take', axis, checked }), [x, indices], shape, x.dtype);
  }
  const picked = axes[axis];
  const order = axes.flatMap((source) => {
    if (source === picked) return indices.shape.map((_, at) => picked + at);
    return source < picked ? source : source + indices.shape.length - 1;
  });
  return transpose(takeNode(x.inputs[0], indices, picked, checked), order);
}

export function take(x: Node, indices: Node, requestedAxis: number, trusted = false): Node {
  const axis = checkAxis('take', requestedAxis, x.shape);
  if (isFloat(indices.dtype) || indices.dtype === 'bool') {
    throw new DTypeError(`take: indices must be i32 or u8, not ${indices.dtype}`);
  }
  const shape = checkShape('take', x.shape.toSpliced(axis, 1, ...indices.shape));
  if (x.shape[axis] === 0 && sizeOf(shape) > 0) {
    throw new IndexError(`take: axis ${axis} of ${formatShape(x.shape)} is empty, so every index is out of range`);
  }
  return takeNode(x, cast(indices, 'i32'), axis, !trusted && { shape: x.shape, axis });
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

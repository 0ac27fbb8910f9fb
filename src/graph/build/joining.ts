/** Nodes that put blocks side by side: concatenation, stacking and padding. */
import { checkOptionTypes } from '../../core/arguments.ts';
import { promote } from '../../core/dtype.ts';
import { ArgumentError, ShapeError } from '../../core/errors.ts';
import { checkAxis, checkShape, formatShape, type Shape, sameShape, sizeOf } from '../../core/shape.ts';
import { Node } from '../node.ts';
import { operation } from '../operation.ts';
import { cast, scalar } from './elementwise.ts';
import { broadcastTo, sliceAxis, unsqueeze } from './views.ts';

interface Block {
  readonly node: Node;
  readonly corner: readonly number[];
}

function assemble(op: string, all: readonly Block[], shape: Shape): Node {
  const blocks = all.filter(({ node }) => sizeOf(node.shape) > 0);
  if (blocks.length === 1) return blocks[0].node;
  const placing = operation({ kind: 'assemble', corners: blocks.map(({ corner }) => corner) });
  const result = new Node(
    placing,
    blocks.map(({ node }) => node),
    checkShape(op, shape),
    all[0].node.dtype,
  );
  result.label = op;
  return result;
}

export function concat(parts: readonly Node[], requestedAxis: number, op = 'concat'): Node {
  const [{ shape }] = parts;
  const axis = checkAxis(op, requestedAxis, shape);
  const dtype = parts.map((part) => part.dtype).reduce(promote);
  const origin = shape.map(() => 0);
  let length = 0;
  const blocks = parts.map((part): Block => {
    if (!sameShape(part.shape, shape.with(axis, part.shape[axis]))) {
      throw new ShapeError(
        `${op}: shapes ${formatShape(shape)} and ${formatShape(part.shape)} differ outside axis ${axis}`,
      );
    }
    length += part.shape[axis];
    return { node: cast(part, dtype), corner: origin.with(axis, length - part.shape[axis]) };
  });
  return assemble(op, blocks, shape.with(axis, length));
}

export function stack(parts: readonly Node[], axis: number): Node {
  const [{ shape }] = parts;
  const odd = parts.find((part) => !sameShape(part.shape, shape));
  if (odd) throw new ShapeError(`stack: shapes ${formatShape(shape)} and ${formatShape(odd.shape)} differ`);
  const position = checkAxis('stack', axis, shape, shape.length + 1);
  return concat(
    parts.map((part) => unsqueeze(part, position)),
    position,
    'stack',
  );
}

export interface PadOptions {
  /** As in NumPy. The default is `constant`. */
  readonly mode?: 'constant' | 'edge' | 'reflect' | 'wrap';
  readonly value?: number;
}

/** [before, after] for each axis, or one number for every side. */
export type PadWidths = number | readonly (readonly number[])[];

function padWithConstant(x: Node, widths: readonly (readonly number[])[], value: number): Node {
  const shape = x.shape.map((size, axis) => widths[axis][0] + size + widths[axis][1]);
  const blocks: Block[] = [{ node: x, corner: widths.map(([before]) => before) }];
  // The border of each axis spans the unpadded part of earlier axes and the whole of later ones.
  widths.forEach(([before, after], axis) => {
    const span = shape.map((size, other) => (other < axis ? x.shape[other] : size));
    const corner = widths.map(([offset], other) => (other < axis ? offset : 0));
    blocks.push({ node: scalar(value, x.dtype, span.with(axis, before)), corner });
    blocks.push({
      node: scalar(value, x.dtype, span.with(axis, after)),
      corner: corner.with(axis, shape[axis] - after),
    });
  });
  return assemble('pad', blocks, shape);
}

function padAxis(x: Node, axis: number, before: number, after: number, mode: 'edge' | 'reflect' | 'wrap'): Node {
  if (before + after === 0) return x;
  const size = x.shape[axis];
  if (size === 0)
    throw new ShapeError(`pad: mode ${mode} cannot extend the empty axis ${axis} of ${formatShape(x.shape)}`);
  if (mode === 'edge' || size === 1) {
    const repeat = (at: number, count: number): Node =>
      broadcastTo(sliceAxis(x, axis, at, at + 1), x.shape.with(axis, count));
    return concat([repeat(0, before), x, repeat(size - 1, after)], axis, 'pad');
  }
  // Padding wider than the axis goes on from the padded result, a whole period at a time.
  const reach = mode === 'wrap' ? size : size - 1;
  const [left, right] = [Math.min(before, reach), Math.min(after, reach)];
  const mirrored = sliceAxis(x, axis, -1, undefined, -1);
  const [source, skip] = mode === 'wrap' ? [x, 0] : [mirrored, 1];
  const head = sliceAxis(source, axis, size - skip - left, size - skip);
  const tail = sliceAxis(source, axis, skip, skip + right);
  if (left === before && right === after) return concat([head, x, tail], axis, 'pad');
  if (left < before) {
    const widened = padAxis(concat([head, x], axis, 'pad'), axis, before - left, 0, mode);
    return after === 0
      ? widened
      : concat([widened, sliceAxis(padAxis(x, axis, 0, after, mode), axis, size, undefined)], axis, 'pad');
  }
  const widened = padAxis(concat([x, tail], axis, 'pad'), axis, 0, after - right, mode);
  return concat([head, widened], axis, 'pad');
}

export function pad(x: Node, requested: PadWidths, options: PadOptions): Node {
  const { mode = 'constant', value = 0 } = checkOptionTypes('pad', options, { mode: 'checked later', value: 'number' });
  const widths = typeof requested === 'number' ? x.shape.map(() => [requested, requested]) : requested;
  const isPair = (pair: readonly number[]): boolean =>
    Array.isArray(pair) && pair.length === 2 && pair.every((width) => Number.isSafeInteger(width) && width >= 0);
  if (!Array.isArray(widths) || widths.length !== x.shape.length || !widths.every(isPair)) {
    throw new ShapeError(
      `pad: expected [before, after], both whole numbers from 0, for each axis of ${formatShape(x.shape)}`,
    );
  }
  if (mode === 'constant') return padWithConstant(x, widths, value);
  if (!['edge', 'reflect', 'wrap'].includes(mode)) throw new ArgumentError(`pad: unknown mode ${String(mode)}`);
  return widths.reduce((padded: Node, [before, after], axis) => padAxis(padded, axis, before, after, mode), x);
}

import { promote } from '../../core/dtype.ts';
import { ShapeError } from '../../core/errors.ts';
import { broadcastShapes, checkShape, formatShape, type Shape } from '../../core/shape.ts';
import { Node } from '../node.ts';
import { MATMUL } from '../operation.ts';
import { cast, scalar } from './elementwise.ts';
import { withShape } from './views.ts';

function mismatch(a: Node, b: Node, cause: string): ShapeError {
  return new ShapeError(`matmul: cannot multiply ${formatShape(a.shape)} by ${formatShape(b.shape)}: ${cause}`);
}

/** NumPy's `matmul`: a vector on the left is a row, one on the right is a column, and leading axes broadcast. */
export function matmul(a: Node, b: Node): Node {
  if (a.shape.length === 0 || b.shape.length === 0) throw mismatch(a, b, 'a scalar has no axis to sum over');
  const left = a.shape.length === 1 ? [1, a.shape[0]] : a.shape;
  const right = b.shape.length === 1 ? [b.shape[0], 1] : b.shape;
  const [m, k] = [left[left.length - 2], left[left.length - 1]];
  const n = right[right.length - 1];
  if (right[right.length - 2] !== k) throw mismatch(a, b, `the inner sizes ${k} and ${right[right.length - 2]} differ`);
  const isBatched = left.length > 2 || right.length > 2;
  const batch: Shape | undefined = isBatched ? broadcastShapes(left.slice(0, -2), right.slice(0, -2)) : [];
  if (!batch) throw mismatch(a, b, 'the leading axes cannot be broadcast together');

  const shape = checkShape('matmul', isBatched ? [...batch, m, n] : [m, n]);
  const dtype = promote(a.dtype, b.dtype);
  const working = dtype === 'u8' || dtype === 'bool' ? 'i32' : dtype;
  const operands = [withShape(cast(a, working), left), withShape(cast(b, working), right)];
  const product = k === 0 ? scalar(0, working, shape) : new Node(MATMUL, operands, shape, working);
  if (left === a.shape && right === b.shape) return product;
  return withShape(product, [...batch, ...(left === a.shape ? [m] : []), ...(right === b.shape ? [n] : [])]);
}

/**
 * A result that is only made ready may lie in memory in the order of its operands, as in NumPy. Work on a transposed
 * view then runs straight through memory, and its result is a transposed view too.
 */
import { sameShape } from '../../core/shape.ts';
import { Node } from '../node.ts';
import { operation } from '../operation.ts';
import { transpose } from './views.ts';

/** Smaller results are turned within the cache, for less than it would cost to plan a view. */
const MIN_BYTES = 2 ** 16;
const MAX_VISITED = 64;

/** The permutation that all of a node's full-sized operands have been through, if there is one. */
function sharedPermutation(root: Node): readonly number[] | undefined {
  let shared: readonly number[] | undefined;
  const found = new Set([root]);
  const blocks = root.operation.kind === 'assemble' ? root.inputs : [root];
  for (const node of found) {
    const { operation: made, inputs, shape } = node;
    // A row's statistics are fused with the work on that row, which a permutation would come between.
    if (made.kind === 'reduce' || (node.wanted && !node.stored) || found.size > MAX_VISITED) return undefined;
    const isFull = blocks.some((block) => sameShape(block.shape, shape));
    if (made.kind === 'elementwise' || node === root || (made.kind === 'reshape' && !isFull)) {
      for (const input of inputs) found.add(input);
    } else if (isFull && made.kind !== 'scalar') {
      if (made.kind !== 'permute' || !sameShape(shared ?? made.axes, made.axes)) return undefined;
      shared = made.axes;
    }
  }
  return shared;
}

/** A new node for `transpose(node, order)` that does not read `node`. */
function transposedTwin(node: Node, order: readonly number[]): Node {
  const { operation: made, inputs, shape, dtype } = node;
  const reorder = (values: readonly number[]): number[] => order.map((axis) => values[axis]);
  const twin =
    made.kind === 'assemble'
      ? new Node(
          operation({ kind: 'assemble', corners: made.corners.map(reorder) }),
          inputs.map((input) => transpose(input, order)),
          reorder(shape),
          dtype,
        )
      : new Node(made, inputs, shape, dtype);
  twin.label = node.label;
  return made.kind === 'assemble' ? twin : transpose(twin, order);
}

/** The node to compute so that `node` is ready. Where that is another, `node` has become a view of it. */
export function inStoredOrder(node: Node): Node {
  if (node.byteLength < MIN_BYTES) return node;
  // A view that is made ready for the first time is copied.
  if (node.operation.kind === 'permute') return node.record && node.inputs[0].stored ? node.inputs[0] : node;
  const { kind } = node.operation;
  const mayTurn = (kind === 'elementwise' || kind === 'assemble') && node.consumers === 0 && !node.running;
  const axes = mayTurn ? sharedPermutation(node) : undefined;
  if (!axes) return node;
  const order = axes.map((_, axis) => axes.indexOf(axis));
  const twin = transposedTwin(node, order);
  node.redefine(operation({ kind: 'permute', axes }), twin);
  return twin;
}

/** Graphs over inputs that have shapes and no values, for measuring and predicting work that nobody has asked for. */
import type { DType } from '../core/dtype.ts';
import { runToEnd } from '../core/pacing.ts';
import type { Shape } from '../core/shape.ts';
import { Node } from './node.ts';
import { makePlan, type Plan } from './plan.ts';
import { Tracer } from './trace.ts';

export function placeholder(shape: Shape, dtype: DType): Node {
  return Node.of({ uses: 0, productUses: 0, nonZeros: undefined, retain() {}, release() {} }, shape, dtype);
}

export function planOf(root: Node): Plan {
  const tracer = new Tracer(false);
  const { sketches } = tracer.structureOf(tracer.order([root]) as Node[], [root]);
  return runToEnd(makePlan(sketches, 'full'));
}

/** A pool that rounds down never reads the last rows and columns of its image. A convolution need not compute them. */
import type { Shape } from '../core/shape.ts';
import type { Sketch } from './trace.ts';

/** The nodes from `last` back to a convolution, if each has one reader and joins only values that span whole planes. */
function chainTo(sketches: readonly Sketch[], readers: readonly number[], last: number): number[] | undefined {
  const chain: number[] = [];
  for (let node = last; ; ) {
    const { operation, inputs, isRoot, wanted } = sketches[node];
    if (readers[node] > 1 || isRoot || wanted) return undefined;
    chain.push(node);
    if (operation.kind === 'conv') return chain;
    const varying = inputs.filter((input) => sketches[input].shape.slice(-2).some((size) => size > 1));
    if (operation.kind !== 'elementwise' || varying.length !== 1) return undefined;
    [node] = varying;
  }
}

/** Only trailing padding is given up, so what is left is still an ordinary convolution. */
function croppedPlane(sketches: readonly Sketch[], pool: Sketch, convolution: Sketch): Shape {
  const image = sketches[convolution.inputs[0]].shape;
  return [0, 1].map((axis) => {
    const reachOf = ({ operation }: Sketch): { stride: number; first: number } => {
      const { size, stride, dilation, padding } = (operation as Sketch['operation'] & { kind: 'conv' }).window;
      return { stride: stride[axis], first: (size[axis] - 1) * dilation[axis] + 1 - padding[axis] };
    };
    const [pooling, filter] = [reachOf(pool), reachOf(convolution)];
    const read = (pool.shape[2 + axis] - 1) * pooling.stride + pooling.first;
    const unpadded = Math.floor((image[2 + axis] - filter.first) / filter.stride) + 1;
    return Math.min(convolution.shape[2 + axis], Math.max(read, unpadded, 1));
  });
}

/** The same graph, with smaller shapes for the nodes that lead from a convolution to a pool. */
export function cropForPools(sketches: readonly Sketch[]): Sketch[] {
  const cropped = sketches.slice();
  const readers = sketches.map(() => 0);
  for (const { inputs } of sketches) for (const input of inputs) readers[input]++;
  for (const sketch of sketches) {
    const chain = sketch.operation.kind === 'pool' && chainTo(sketches, readers, sketch.inputs[0]);
    if (!chain) continue;
    const plane = croppedPlane(sketches, sketch, sketches[chain[chain.length - 1]]);
    for (const node of chain)
      cropped[node] = { ...sketches[node], shape: [...sketches[node].shape.slice(0, -2), ...plane] };
  }
  return cropped;
}

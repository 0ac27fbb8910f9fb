/** How a point of a step's domain picks an element of a node: one linear function of the point per axis of the node. */
import { contiguous, type Layout } from '../core/layout.ts';
import { type Shape, sameShape } from '../core/shape.ts';
import type { Sketch } from './trace.ts';

export type Mapping = readonly Layout[];

function linear(rank: number, parts: readonly Layout[], weights: readonly number[], constant = 0): Layout {
  const strides = new Array<number>(rank).fill(0);
  let offset = constant;
  parts.forEach((part, index) => {
    offset += part.offset * weights[index];
    for (let axis = 0; axis < rank; axis++) strides[axis] += part.strides[axis] * weights[index];
  });
  return { strides, offset };
}

export function identityMapping(domain: Shape): Mapping {
  return domain.map((size, own) => ({ strides: domain.map((_, axis) => +(axis === own && size > 1)), offset: 0 }));
}

/** The layout over the domain that reads a node laid out by `layout`. `rank` is the domain's. */
export function layoutThrough(mapping: Mapping, layout: Layout, rank: number): Layout {
  return linear(rank, mapping, layout.strides, layout.offset);
}

export function sameLayout(a: Layout, b: Layout): boolean {
  return a.offset === b.offset && sameShape(a.strides, b.strides);
}

export function throughBroadcast(mapping: Mapping, input: Shape, rank: number): Mapping {
  const skipped = mapping.length - input.length;
  return input.map((size, axis) => (size === 1 ? linear(rank, [], []) : mapping[axis + skipped]));
}

/** A reshape that merges axes would take a division to undo, so only one that splits them has a mapping. */
function throughReshape(mapping: Mapping, shape: Shape, input: Shape, rank: number): Mapping | undefined {
  const result: Layout[] = [];
  let next = 0;
  for (const size of input) {
    const first = next;
    let covered = 1;
    while (covered < size) covered *= shape[next++];
    if (covered !== size) return undefined;
    result.push(layoutThrough(mapping.slice(first, next), contiguous(shape.slice(first, next)), rank));
  }
  return result;
}

/** The mapping onto a view's input, where there is one. */
export function throughView(
  mapping: Mapping,
  { operation, shape }: Sketch,
  input: Shape,
  rank: number,
): Mapping | undefined {
  switch (operation.kind) {
    case 'permute':
      return input.map((_, axis) => mapping[operation.axes.indexOf(axis)]);
    case 'slice':
      return mapping.map((part, axis) => linear(rank, [part], [operation.steps[axis]], operation.starts[axis]));
    case 'broadcast':
      return throughBroadcast(mapping, input, rank);
    default:
      return throughReshape(mapping, shape, input, rank);
  }
}

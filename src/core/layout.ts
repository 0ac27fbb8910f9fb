import type { Shape } from './shape.ts';

/** Maps coordinates to a flat element index: offset + Σ coordinate × stride. Strides may be zero or negative. */
export interface Layout {
  readonly strides: readonly number[];
  readonly offset: number;
}

export function contiguous(shape: Shape): Layout {
  const strides = shape.map(() => 1);
  for (let axis = shape.length - 2; axis >= 0; axis--) strides[axis] = strides[axis + 1] * shape[axis + 1];
  return { strides, offset: 0 };
}

/** The least and greatest index that a layout gives over a shape that is not empty. */
export function reachOf({ strides, offset }: Layout, shape: Shape): [least: number, greatest: number] {
  const reach: [number, number] = [offset, offset];
  for (const [axis, size] of shape.entries()) reach[strides[axis] < 0 ? 0 : 1] += strides[axis] * (size - 1);
  return reach;
}

/**
 * Drops axes of size 1 and merges neighbours that every list of strides walks as one axis.
 * At least one axis remains.
 */
export function collapseAxes(
  shape: Shape,
  strideLists: readonly (readonly number[])[],
): { shape: number[]; strideLists: number[][] } {
  const sizes: number[] = [];
  const merged = strideLists.map((): number[] => []);
  shape.forEach((size, axis) => {
    if (size === 1) return;
    const last = sizes.length - 1;
    const joins = last >= 0 && strideLists.every((strides, list) => merged[list][last] === strides[axis] * size);
    const target = joins ? last : last + 1;
    sizes[target] = joins ? sizes[last] * size : size;
    for (const [list, strides] of strideLists.entries()) merged[list][target] = strides[axis];
  });
  return sizes.length > 0 ? { shape: sizes, strideLists: merged } : { shape: [1], strideLists: merged.map(() => [0]) };
}

/** The same elements in the same order under a new shape; `undefined` when that takes a copy. */
export function reshapeLayout(layout: Layout, from: Shape, to: Shape): Layout | undefined {
  const strides = to.map(() => 0);
  if (to.includes(0)) return { strides, offset: 0 };
  const runs = collapseAxes(from, [layout.strides]);
  let axis = to.length - 1;
  for (let run = runs.shape.length - 1; run >= 0; run--) {
    let covered = 1;
    for (; covered < runs.shape[run]; axis--) {
      strides[axis] = to[axis] === 1 ? 0 : runs.strideLists[0][run] * covered;
      covered *= to[axis];
    }
    if (covered !== runs.shape[run]) return undefined;
  }
  return { strides, offset: layout.offset };
}

/** Standard operations at any size, for benchmarks, default tuning and crossovers. */
import { ArgumentError } from '../core/errors.ts';
import type { Shape } from '../core/shape.ts';
import { unary } from './build/elementwise.ts';
import { matmul } from './build/matmul.ts';
import { reduce, softmax } from './build/reductions.ts';
import { conv2d } from './build/windows.ts';
import type { Node } from './node.ts';

export interface SizedOperation {
  /** What `size` counts. */
  readonly unit: string;
  /** Small, medium and large. */
  readonly sizes: readonly [number, number, number];
  shapes(size: number): Shape[];
  build(...operands: Node[]): Node;
}

function onVector(build: (x: Node) => Node): SizedOperation {
  return { unit: 'elements', sizes: [2 ** 10, 2 ** 17, 2 ** 24], shapes: (size) => [[size]], build };
}

const square = (size: number): Shape => [size, size];

export const SUITE = {
  matmul: {
    unit: 'rows and columns',
    sizes: [64, 512, 2048],
    shapes: (size) => [square(size), square(size)],
    build: matmul,
  },
  matvec: {
    unit: 'rows and columns',
    sizes: [128, 1024, 4096],
    shapes: (size) => [square(size), [size]],
    build: matmul,
  },
  conv2d: {
    unit: 'pixels a side, 64 channels, 3×3',
    sizes: [14, 56, 224],
    shapes: (size) => [
      [1, 64, size, size],
      [64, 64, 3, 3],
    ],
    build: (image, filter) => conv2d(image, filter, undefined, 1, { padding: 1 }),
  },
  relu: onVector((x) => unary('relu', x)),
  sigmoid: onVector((x) => unary('sigmoid', x)),
  tanh: onVector((x) => unary('tanh', x)),
  sum: onVector((x) => reduce('sum', x, undefined)),
  softmax: {
    unit: 'rows and columns',
    sizes: [32, 512, 4096],
    shapes: (size) => [square(size)],
    build: (x) => softmax('softmax', x, -1),
  },
} as const satisfies Record<string, SizedOperation>;

export type SuiteName = keyof typeof SUITE;

export function suiteNames(op: string, name: SuiteName | undefined): SuiteName[] {
  const all = Object.keys(SUITE) as SuiteName[];
  if (name === undefined) return all;
  if (all.includes(name)) return [name];
  throw new ArgumentError(`${op}: the operation must be one of ${all.join(', ')}, not ${String(name)}`);
}

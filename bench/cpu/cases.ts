import { erf } from '../../test/oracle/elementwise.ts';
import { noise, sizeOf } from '../figures.ts';

export type Op = 'add' | 'matmul' | 'matmulT' | 'Tmatmul' | 'conv' | 'gelu' | 'relu' | 'softmax' | 'dense';

export interface Case {
  readonly op: Op;
  readonly shapes: readonly (readonly number[])[];
  /** The ratio to the fastest peer that it aims for. */
  readonly goal: number;
  /** The operand that changes from call to call, for peers that prepare the others ahead. The default is the first. */
  readonly varying?: number;
}

const product = (goal: number, m: number, k = m, n = m): Case => ({
  op: 'matmul',
  shapes: [
    [m, k],
    [k, n],
  ],
  goal,
});

/** The headline cases, which the geometric means are over. */
export const MAIN_CASES: Record<string, Case> = {
  'add 4': { op: 'add', shapes: [[4], [4]], goal: 2 },
  'matmul 16': product(2, 16),
  'matmul 64': product(2, 64),
  'matmul 256': product(1, 256),
  'matmul 1024': product(1, 1024),
  'matmul 2048': product(1, 2048),
  'matvec 4096²': { ...product(1.3, 4096, 4096, 1), varying: 1 },
  '32×384 @ (100000×384)ᵀ': {
    op: 'matmulT',
    shapes: [
      [32, 384],
      [100_000, 384],
    ],
    goal: 1.3,
  },
  'conv 1×64×56×56, 3×3': {
    op: 'conv',
    shapes: [
      [1, 64, 56, 56],
      [64, 64, 3, 3],
    ],
    goal: 1.5,
  },
  'gelu 1e3': { op: 'gelu', shapes: [[1000]], goal: 2 },
  'relu 4e6': { op: 'relu', shapes: [[4e6]], goal: 1.3 },
  'gelu 4e6': { op: 'gelu', shapes: [[4e6]], goal: 1.3 },
  'softmax 1024²': { op: 'softmax', shapes: [[1024, 1024]], goal: 1.3 },
  'gelu(x@W+b) 128×768×3072': { op: 'dense', shapes: [[128, 768], [768, 3072], [3072]], goal: 1 },
};

export const CASES: Record<string, Case> = {
  ...MAIN_CASES,
  'matmul 1023': product(0.95, 1023),
  'matmul 1025': product(0.95, 1025),
  'prime 509×1021×257': product(0.95, 509, 1021, 257),
  'skinny 7×2048×2048': product(0.95, 7, 2048, 2048),
  'skinny 20000×64×10': product(0.95, 20_000, 64, 10),
  'batched 96×128×64×128': {
    op: 'matmul',
    shapes: [
      [96, 128, 64],
      [96, 64, 128],
    ],
    goal: 0.95,
  },
  'batched 4096×8×8×8': {
    op: 'matmul',
    shapes: [
      [4096, 8, 8],
      [4096, 8, 8],
    ],
    goal: 0.95,
  },
  'transposed 768ᵀ @ 768': {
    op: 'Tmatmul',
    shapes: [
      [768, 768],
      [768, 768],
    ],
    goal: 0.95,
  },
};

export function inputsOf({ shapes }: Case): Float32Array[] {
  return shapes.map((shape, seed) => noise(sizeOf(shape), seed));
}

/** The outputs that are checked, spread over the whole result. */
export function samplePositions(length: number): number[] {
  return Array.from({ length: 64 }, (_, index) => Math.round(((length - 1) * ((index * index) % 127)) / 124) % length);
}

function sum(count: number, term: (index: number) => number): number {
  let total = 0;
  for (let index = 0; index < count; index++) total += term(index);
  return total;
}

const gelu = (x: number): number => 0.5 * x * (1 + erf(x / Math.SQRT2));

/** One output, by plain loops in float64. */
export function expectedAt({ op, shapes }: Case, [x, y, bias]: Float32Array[], at: number): number {
  const [m, k] = shapes[0].slice(-2);
  const n = shapes[1]?.at(op === 'matmulT' ? 0 : -1) ?? 0;
  const [row, column] = [Math.floor(at / n), at % n];
  const dot = (): number => sum(k, (step) => x[row * k + step] * y[(Math.floor(row / m) * k + step) * n + column]);
  switch (op) {
    case 'add':
      return x[at] + y[at];
    case 'relu':
      return Math.max(x[at], 0);
    case 'gelu':
      return gelu(x[at]);
    case 'softmax':
      return Math.exp(x[at]) / sum(k, (step) => Math.exp(x[at - (at % k) + step]));
    case 'matmul':
      return dot();
    case 'dense':
      return gelu(dot() + bias[column]);
    case 'matmulT':
      return sum(k, (step) => x[row * k + step] * y[column * k + step]);
    case 'Tmatmul':
      return sum(m, (step) => x[step * k + row] * y[step * n + column]);
    case 'conv':
      return sum(shapes[0][1] * 9, (tap) => {
        const [top, left] = [(Math.floor(at / k) % m) + (Math.floor(tap / 3) % 3) - 1, (at % k) + (tap % 3) - 1];
        const pixel = top < 0 || top >= m || left < 0 || left >= k ? 0 : x[(Math.floor(tap / 9) * m + top) * k + left];
        return pixel * y[Math.floor(at / (m * k)) * shapes[0][1] * 9 + tap];
      });
  }
}

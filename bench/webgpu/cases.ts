export type Op = 'matmul' | 'conv' | 'softmax' | 'chain';

export interface Case {
  readonly name: string;
  readonly op: Op;
  readonly shapes: readonly number[][];
}

/** One library, set up for one case. Every `compute` is a result that has to be made. */
export interface Side<Input = unknown, Output = unknown> {
  upload(): Input[];
  compute(inputs: Input[]): Output;
  wait(results: Output[]): Promise<unknown>;
  read(result: Output): Promise<ArrayLike<number>>;
  /** As `read`, in NCHW order, where that is not the library's own. */
  readInOrder?(result: Output): Promise<ArrayLike<number>>;
  free(values: (Input | Output)[]): void;
}

export type Library = (chosen: Case, data: Float32Array[]) => Side | Promise<Side>;

/** `shrink` divides the long sides, for trying the benchmark on a software adapter. */
export function cases(shrink: number): Case[] {
  const [one, four, eight] = [1024 / shrink, 4096 / shrink, 8192 / shrink];
  const images = Math.ceil(32 / shrink);
  const made = (name: string, op: Op, ...shapes: number[][]) => ({ name, op, shapes });
  return [
    made(`matmul ${one}`, 'matmul', [one, one], [one, one]),
    made(`matmul ${four}`, 'matmul', [four, four], [four, four]),
    made(`matvec ${eight}²`, 'matmul', [eight, eight], [eight, 1]),
    made(`batched matvec 64×${one}²`, 'matmul', [64, one, one], [64, one, 1]),
    made(`conv ${images}×64×56×56, 3×3`, 'conv', [images, 64, 56, 56], [64, 64, 3, 3]),
    made(`softmax ${four}²`, 'softmax', [four, four]),
    made(`sigmoid(tanh(1.5x+b)·x) ${four}²`, 'chain', [four, four], [four]),
  ];
}

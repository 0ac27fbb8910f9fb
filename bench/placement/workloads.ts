/** Each workload is a list of parts. A part is one unit of work, read back, that a perfect dispatcher would place whole. */
import type { Ridgepoint, Tensor } from '../../src/node.ts';
import { noise, sizeOf } from '../figures.ts';

export type Part = () => Promise<unknown>;

export function workloadsOn({ tensor, scope }: Ridgepoint): Record<string, () => Part[]> {
  const scaled = (shape: number[], scale = 1): Float32Array =>
    noise(sizeOf(shape), shape[0]).map((value) => value * scale);
  const made = (shape: number[], scale = 1): Tensor => tensor(scaled(shape, scale), shape);
  /** New data from the host on every call, as a service would have. */
  const arriving = (shape: number[]): (() => Tensor) => {
    const values = scaled(shape);
    return () => tensor(values, shape);
  };
  const reading =
    (build: () => Tensor): Part =>
    async () => {
      const result = scope(build);
      await result.data();
      result.dispose();
    };

  function cnn(batch: number): Part[] {
    const [first, second, dense] = [made([16, 1, 5, 5], 0.2), made([32, 16, 5, 5], 0.05), made([32 * 7 * 7, 10], 0.03)];
    const images = arriving([batch, 1, 28, 28]);
    const stage = (x: Tensor, filter: Tensor): Tensor => x.conv2d(filter, { padding: 2 }).relu().maxPool2d(2);
    return [reading(() => stage(stage(images(), first), second).flatten(1).matmul(dense))];
  }

  return {
    'tiny operations'() {
      const [a, b, square] = [made([4]), made([4]), made([16, 16])];
      return [() => a.add(b).data(), () => square.matmul(square).data(), () => square.softmax().data()];
    },
    'growing products': () =>
      [32, 64, 128, 256, 512, 1024].map((size) => {
        const operand = arriving([size, size]);
        return reading(() => operand().matmul(operand()));
      }),
    'fixed weights'() {
      const [up, down] = [made([2048, 4096], 0.03), made([4096, 2048], 0.02)];
      return [1, 8].map((batch) => {
        const x = arriving([batch, 2048]);
        return reading(() => x().matmul(up).gelu().matmul(down));
      });
    },
    'iterative solver'() {
      const [matrix, target] = [made([3000, 3000], 0.01), made([3000])];
      let x = made([3000]);
      const iterate = (): Promise<unknown> => {
        const residual = target.sub(x).sub(matrix.matmul(x));
        x = x.add(residual);
        return residual.norm().item();
      };
      return [iterate];
    },
    'CNN at batch 1': () => cnn(1),
    'CNN at batch 512': () => cnn(512),
  };
}

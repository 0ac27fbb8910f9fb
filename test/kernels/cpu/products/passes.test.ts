/** Products deep enough to take several launches. Operands repeat, so every output is a known whole number. */
import { afterAll, describe, expect, it } from 'vitest';
import { createRuntime } from '../../../../src/node.ts';

const [m, n, k] = [601, 139, 4001];
const left = (row: number, step: number) => (row % 7) + (step % 3) - 3;
const right = (step: number, column: number) => ((step * (1 + (column % 5))) % 6) - 2;
const fill = (rows: number, columns: number, valueAt: typeof left) =>
  new Float32Array(rows * columns).map((_, at) => valueAt(Math.floor(at / columns), at % columns));
const sums = fill(7, 5, (row, column) =>
  fill(1, k, (_, step) => left(row, step) * right(step, column)).reduce((x, y) => x + y),
);

describe.each(['wasm', ...(process.arch === 'x64' ? ['cpu'] : [])])('a deep product on %s', (device) => {
  const runtime = createRuntime({ devices: [device], threads: 1, tuning: 'off' });
  afterAll(() => runtime.close());
  const [a, b] = [fill(m, k, left), fill(k, n, right)];

  it.each([
    ['sums that wait in the output', (y) => y, (sum) => sum],
    ['an epilogue over those sums', (y) => y.add(0.5).relu(), (sum) => Math.max(sum + 0.5, 0)],
    ['sums that wait in scratch', (y) => y.gt(0), (sum) => Number(sum > 0)],
  ])('is exact with %s', async (_, finish, expected) => {
    const actual = await finish(runtime.tensor(a, [m, k]).matmul(runtime.tensor(b, [k, n]))).data();
    const wrong = actual.findIndex(
      (value, at) => value !== expected(sums[(Math.floor(at / n) % 7) * 5 + ((at % n) % 5)]),
    );
    expect(wrong).toBe(-1);
  });
});

/**
 * Solves A x = b by conjugate gradients, in f64.
 *
 *   npx tsx examples/conjugate-gradient.ts [SIZE]
 *
 * Nothing is disposed of: the loop does the same work and holds the same memory in every round.
 */
import { eye, randn, ready, type Tensor } from 'ridgepoint';

const TOLERANCE = 1e-12;

function dot(a: Tensor, b: Tensor): Tensor {
  return a.mul(b).sum();
}

/** `a` must be symmetric and positive definite. */
async function solve(a: Tensor, b: Tensor): Promise<{ x: Tensor; rounds: number }> {
  let x = b.mul(0);
  let residual = b;
  let direction = b;
  let squared = dot(b, b);
  const goal = TOLERANCE ** 2 * (await squared.item());
  for (let rounds = 0; rounds < 10 * b.shape[0]; rounds++) {
    if ((await squared.item()) <= goal) return { x, rounds };
    const pushed = a.matmul(direction);
    const step = squared.div(dot(direction, pushed));
    x = x.add(direction.mul(step));
    residual = residual.sub(pushed.mul(step));
    const next = dot(residual, residual);
    direction = residual.add(direction.mul(next.div(squared)));
    squared = next;
    await ready(x, residual, direction, squared);
  }
  throw new Error('conjugate gradients did not converge');
}

const size = Number(process.argv[2] ?? 1000);
const m = randn([size, size], { seed: 1 }).cast('f64');
const a = m.matmul(m.T).div(size).add(eye(size).cast('f64').mul(0.1));
const truth = randn([size], { seed: 2 }).cast('f64');
const b = a.matmul(truth);
await ready(a, b, truth);

const start = performance.now();
const { x, rounds } = await solve(a, b);
const elapsedMs = performance.now() - start;

const error = await x.sub(truth).norm().div(truth.norm()).item();
console.log(`solved ${size} equations in ${rounds} rounds and ${elapsedMs.toFixed(0)} ms`);
console.log(`relative error: ${error.toExponential(1)}`);

/**
 * Whether pieces write every element of an output exactly once, in a time that does not grow with its length.
 *
 * Give index i the monomial xⁱ. A piece's indices then sum to x^offset times a geometric series per axis, and the
 * pieces tile the output exactly when their polynomials add up to 1 + x + … + x^(length − 1). Two different polynomials
 * of degree under 2⁴⁰ agree at a random point modulo a prime near 2¹²⁷ with a chance under 2⁻⁸⁷.
 */
import type { Piece } from '../step.ts';

type Part = Pick<Piece, 'shape' | 'target'>;

const PRIME = 2n ** 127n - 1n;

/** [1 + ratio + … + ratio^(count − 1), ratio^count], by doubling. */
function series(ratio: bigint, count: number): [sum: bigint, power: bigint] {
  let [sum, power] = [0n, 1n];
  for (const bit of count.toString(2)) {
    [sum, power] = [(sum * (1n + power)) % PRIME, (power * power) % PRIME];
    if (bit === '1') [sum, power] = [sum + power, (power * ratio) % PRIME];
  }
  return [sum % PRIME, power];
}

/** Offsets and strides must not be negative. */
export function tilesOutput(pieces: readonly Part[], length: number): boolean {
  const [high, low] = crypto.getRandomValues(new BigUint64Array(2));
  const x = ((high << 64n) | low) % PRIME;
  const axes = new Map<string, bigint>();
  const alongAxis = (stride: number, size: number): bigint => {
    const key = `${stride} ${size}`;
    if (!axes.has(key)) axes.set(key, series(series(x, stride)[1], size)[0]);
    return axes.get(key) as bigint;
  };
  const polynomialOf = ({ shape, target }: Part): bigint =>
    shape.reduce(
      (product, size, axis) => (product * alongAxis(target.strides[axis], size)) % PRIME,
      series(x, target.offset)[1],
    );
  return pieces.reduce((sum, piece) => sum + polynomialOf(piece), 0n) % PRIME === alongAxis(1, length);
}

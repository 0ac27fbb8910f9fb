export function median(values: readonly number[]): number {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

export function geometricMean(values: readonly number[]): number {
  return Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
}

export function rounded(value: number): number {
  return Number(value.toPrecision(3));
}

/** Uniform on [-1, 1), and the same in every process. */
export function noise(length: number, seed: number): Float32Array {
  const values = new Float32Array(length);
  for (let index = 0, state = seed + 1; index < length; index++) {
    state = (Math.imul(state, 1_664_525) + 1_013_904_223) | 0;
    values[index] = state / 2 ** 31;
  }
  return values;
}

export function sizeOf(shape: readonly number[]): number {
  return shape.reduce((product, size) => product * size, 1);
}

/** Gives whole numbers between two bounds, uniform in their logarithm. */
export function drawSizes(seed: number): (low: number, high: number) => number {
  let state = seed;
  return (low, high) => {
    state = (Math.imul(state, 1_664_525) + 1_013_904_223) >>> 0;
    return Math.round(low * (high / low) ** (state / 2 ** 32));
  };
}

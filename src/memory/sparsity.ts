/** Notices reused operands that are mostly zeros, so that their products can be offered a sparse candidate. */
import type { DType } from '../core/dtype.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { andThen, paced } from '../core/pacing.ts';
import type { Memory } from './memory.ts';
import type { Storage } from './storage.ts';

/** Above this share of non-zeros, indices cost more than the zeros that they skip. */
const MOST_DENSITY = 0.25;
/** Smaller operands sit in cache, where dense products are too fast to beat. */
const LEAST_ELEMENTS = 2 ** 14;
const SAMPLES = 128;
const ELEMENTS_PER_YIELD = 2 ** 17;

function countIn(values: Float32Array | Float64Array, start: number, end: number): number {
  let count = 0;
  for (let at = start; at < end; at++) if (values[at] !== 0) count++;
  return count;
}

function* countNonZeros(values: Float32Array | Float64Array): Generator<void, number> {
  let count = 0;
  for (let start = 0; start < values.length; start += ELEMENTS_PER_YIELD) {
    count += countIn(values, start, Math.min(start + ELEMENTS_PER_YIELD, values.length));
    yield;
  }
  return count;
}

/** A sample dismisses dense data at once. The exact count that kernels need follows in the background. */
export function surveySparsity(memory: Memory, storage: Storage, dtype: DType): void {
  const host = storage.bufferOn(memory.host) as HostBuffer | undefined;
  const Values = dtype === 'f32' ? Float32Array : dtype === 'f64' ? Float64Array : undefined;
  const length = storage.byteLength / (Values?.BYTES_PER_ELEMENT ?? Infinity);
  if (!host || !Values || length < LEAST_ELEMENTS || length >= 2 ** 31) return;
  const values = new Values(host.buffer as ArrayBuffer, host.byteOffset, length);
  // Steps of the golden ratio follow no row or diagonal.
  const sampled = Array.from(
    { length: SAMPLES },
    (_, index) => values[Math.floor(((index * 0.6180339887) % 1) * length)],
  );
  if (sampled.filter((value) => value !== 0).length > 1.5 * MOST_DENSITY * SAMPLES) return;
  storage.retain();
  void andThen(paced(countNonZeros(values)), (count) => {
    if (count <= MOST_DENSITY * length) storage.nonZeros = Math.max(count, 1);
    storage.release();
  });
}

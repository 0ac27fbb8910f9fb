import type { DType } from './dtype.ts';
import { pace } from './pacing.ts';
import type { Shape } from './shape.ts';

/** A span of host memory. Every typed array is one; unlike a `Uint8Array`, it may pass 4 GiB on Node 20. */
export interface HostBuffer {
  readonly buffer: ArrayBufferLike;
  readonly byteOffset: number;
  readonly byteLength: number;
  /** The native address of the first byte, where the allocator knows it. */
  readonly address?: number;
}

/** Returns uninitialised memory, aligned to at least 8 bytes, that the garbage collector frees. */
export type HostAllocator = (byteLength: number) => HostBuffer;

/** A whole tensor as plain data: row-major, little-endian, halves as their 16 bits, bools as 0 or 1. */
export interface HostTensor {
  readonly dtype: DType;
  readonly shape: Shape;
  readonly data: HostBuffer;
}

export function bytesOf(host: HostBuffer, start = 0, end: number = host.byteLength): Uint8Array {
  return new Uint8Array(host.buffer, host.byteOffset + start, end - start);
}

/** About a millisecond of copying into untouched pages. */
export const COPY_CHUNK_BYTES = 2 ** 20;

/** Fills `target` from the start of `source`. */
export async function copyInChunks(source: HostBuffer, target: HostBuffer): Promise<void> {
  for (let start = 0; start < target.byteLength; start += COPY_CHUNK_BYTES) {
    const end = Math.min(start + COPY_CHUNK_BYTES, target.byteLength);
    bytesOf(target, start, end).set(bytesOf(source, start, end));
    await pace();
  }
}

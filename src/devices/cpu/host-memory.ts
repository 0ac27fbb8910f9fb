/**
 * Host memory on Node: plain `ArrayBuffer`s, whose size the garbage collector sees, left uninitialised. Where koffi
 * loads, each span starts on a cache line and knows its address.
 */
import { Buffer, constants } from 'node:buffer';
import { messageOf, OutOfMemoryError } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import type { Koffi } from '../library.ts';
import { loadKoffi } from './system.ts';

const LINE_BYTES = 64;
const PAGE_BYTES = 4096;
/** Small spans are cut from slabs. A larger slab is made less often, but one live span keeps all of it. */
const SLAB_BYTES = 16_384;
const LARGEST_IN_SLAB = SLAB_BYTES / 8;
/** Below this, zeroing costs less than the way round it. */
const SMALLEST_UNZEROED = 4096;
/** From this size a span surely holds a whole 2 MiB page, which takes one fault in place of 512. */
const SMALLEST_HUGE = 4 * 2 ** 20;
const MADV_HUGEPAGE = 14;

let slab: HostBuffer = { buffer: new ArrayBuffer(0), byteOffset: 0, byteLength: 0, address: undefined };
let slabUsed = 0;
/** `null` once koffi has failed to load. */
let ffi: Koffi | null | undefined;
let madvise: ((address: number, bytes: number, advice: number) => number) | undefined;

export function allocateHost(byteLength: number): HostBuffer {
  if (byteLength > LARGEST_IN_SLAB) return allocateAligned(byteLength);
  if (slabUsed + byteLength >= slab.byteLength) {
    slab = allocateAligned(SLAB_BYTES);
    slabUsed = 0;
  }
  const start = slabUsed;
  slabUsed += (byteLength + LINE_BYTES - 1) & -LINE_BYTES;
  const address = slab.address === undefined ? undefined : slab.address + start;
  return { buffer: slab.buffer, byteOffset: slab.byteOffset + start, byteLength, address };
}

export function allocateResult(byteLength: number): ArrayBuffer {
  if (byteLength < SMALLEST_UNZEROED) return new ArrayBuffer(byteLength);
  let buffer: ArrayBuffer;
  try {
    buffer =
      byteLength < constants.MAX_LENGTH ? Buffer.allocUnsafeSlow(byteLength).buffer : new ArrayBuffer(byteLength);
  } catch (error) {
    throw new OutOfMemoryError(`cannot allocate ${byteLength} bytes of host memory: ${messageOf(error)}`);
  }
  if (byteLength >= SMALLEST_HUGE && process.platform === 'linux') adviseHugePages(buffer);
  return buffer;
}

/** Needs koffi unless the span knows its address. The address does not keep the memory alive. */
export function addressOf(span: HostBuffer): number {
  if (span.address !== undefined) return span.address;
  const isView: boolean = ArrayBuffer.isView(span as unknown);
  const view = isView ? span : new DataView(span.buffer, span.byteOffset, span.byteLength);
  return Number(loadKoffi().address(view));
}

function allocateAligned(byteLength: number): HostBuffer {
  const buffer = allocateResult(byteLength + LINE_BYTES);
  const start = startOf(buffer);
  if (start === undefined) return { buffer, byteOffset: 0, byteLength, address: undefined };
  const byteOffset = -start & (LINE_BYTES - 1);
  return { buffer, byteOffset, byteLength, address: start + byteOffset };
}

function startOf(buffer: ArrayBuffer): number | undefined {
  if (ffi === undefined) {
    try {
      ffi = loadKoffi();
    } catch {
      ffi = null;
    }
  }
  return ffi ? Number(ffi.address(buffer)) : undefined;
}

/** Only advice: where the kernel has no huge pages, the call fails and nothing changes. */
function adviseHugePages(buffer: ArrayBuffer): void {
  const start = startOf(buffer);
  if (start === undefined) return;
  madvise ??= loadKoffi().load(null).func('int madvise(uintptr_t, size_t, int)');
  const skipped = -start & (PAGE_BYTES - 1);
  madvise(start + skipped, buffer.byteLength - skipped, MADV_HUGEPAGE);
}

/** Divides tensors and puts them together, on the host, for work that runs in parts. */
import { bytesOf, COPY_CHUNK_BYTES, type HostBuffer } from '../core/host-buffer.ts';
import { paced } from '../core/pacing.ts';
import { keyOf } from '../graph/cut-plan.ts';
import type { Region } from '../graph/plan.ts';
import { type Memory, spanOf } from './memory.ts';
import { Storage } from './storage.ts';

/** A tensor keeps slices of this many times its size, which is enough for two ways of cutting it. */
const KEPT_CUTTINGS = 2;

function spanIn({ buffer, byteOffset, address }: HostBuffer, { start, end }: Region): HostBuffer {
  return { buffer, byteOffset: byteOffset + start, byteLength: end - start, address: address && address + start };
}

/** Calls `copy` on each stretch of the region, with the same stretch of its contiguous form. */
function* eachStretch(
  whole: HostBuffer,
  part: HostBuffer,
  { pitch, start, end }: Region,
  copy: (inWhole: Uint8Array, inPart: Uint8Array) => void,
): Generator<void, void> {
  let at = 0;
  for (let row = 0; at < part.byteLength; row += pitch) {
    for (let column = start; column < end; column += COPY_CHUNK_BYTES) {
      const length = Math.min(end - column, COPY_CHUNK_BYTES);
      copy(bytesOf(whole, row + column, row + column + length), bytesOf(part, at, at + length));
      at += length;
      yield;
    }
  }
}

export async function hostStorage(memory: Memory, byteLength: number): Promise<Storage> {
  const storage = new Storage(byteLength, undefined);
  memory.attach(storage, await memory.allocate(memory.host, byteLength));
  return storage;
}

/** The slice that a tensor has kept, with whatever copies devices have of it. */
export function keptSlice(whole: Storage | undefined, region: Region): Storage | undefined {
  return whole?.slices?.get(keyOf(region));
}

/** The whole is on the host, and has to outlive the slice, which shares its memory where it can. */
export async function makeSlice(memory: Memory, whole: Storage, region: Region): Promise<Storage> {
  const source = whole.bufferOn(memory.host) as HostBuffer;
  const { pitch, start, end } = region;
  if (pitch === whole.byteLength) return new Storage(end - start, spanIn(source, region));
  const slice = await hostStorage(memory, (whole.byteLength / pitch) * (end - start));
  const target = spanOf(slice.bufferOn(memory.host) as HostBuffer, slice.byteLength);
  await paced(eachStretch(source, target, region, (inWhole, inPart) => inPart.set(inWhole)));
  return slice;
}

/** Ties the slice to the whole, so that it is uploaded and packed only once. */
export function keepSlice(memory: Memory, whole: Storage, region: Region, slice: Storage): void {
  whole.slices ??= new Map();
  const { slices } = whole;
  // Another evaluation may have made the same one meanwhile.
  if (slices.has(keyOf(region))) return;
  slice.retain();
  memory.watch(slice);
  slices.set(keyOf(region), slice);
  let bytes = [...slices.values()].reduce((sum, { byteLength }) => sum + byteLength, 0);
  for (const [key, oldest] of slices) {
    if (bytes <= KEPT_CUTTINGS * whole.byteLength) break;
    bytes -= oldest.byteLength;
    slices.delete(key);
    oldest.release();
  }
}

/** Copies a piece, which the caller has locked, into its place in a whole on the host. */
export async function placePiece(memory: Memory, whole: Storage, region: Region, piece: Storage): Promise<void> {
  const target = whole.bufferOn(memory.host) as HostBuffer;
  if (region.pitch === whole.byteLength) return memory.read(piece, spanIn(target, region), undefined);
  await memory.fetch(piece, memory.host);
  const source = spanOf(piece.bufferOn(memory.host) as HostBuffer, piece.byteLength);
  await paced(eachStretch(target, source, region, (inWhole, inPart) => inWhole.set(inPart)));
}

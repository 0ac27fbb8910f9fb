/** Tensor files of every format. Reading goes by a file's first bytes, never by its name. */

import { FileError } from '../core/errors.ts';
import type { HostAllocator, HostTensor } from '../core/host-buffer.ts';
import {
  type ByteSink,
  type ByteSource,
  DIRECT_BYTES,
  piecesOf,
  readBytes,
  readerOf,
  type Spans,
  startsWith,
} from './bytes.ts';
import { type FileTensor, MAX_TENSORS } from './elements.ts';
import type { FileFormat } from './names.ts';
import { encodeNpy, NPY_MAGIC, readNpy } from './npy.ts';
import { encodeSafetensors, LENGTH_BYTES, readSafetensors } from './safetensors.ts';

/** One tensor for npy, and named tensors for the other formats. */
export type Content<T> = T | Map<string, T>;

/** An archive may unpack to the larger of these. Real data rarely shrinks tenfold; zeros and zip bombs, a thousandfold. */
const ALWAYS_UNPACKED_BYTES = 2 ** 30;
const UNPACKED_RATIO = 100;

const SIGNATURE_BYTES = 64;
const LOOK_ALIKES: readonly (readonly [string, string])[] = [
  ['version https://git-lfs', 'a Git LFS pointer, whose content was not fetched'],
  ['<', 'an HTML or XML page'],
  ['\x1f\x8b', 'compressed with gzip'],
  ['\x80', 'a Python pickle'],
  ['GGUF', 'a GGUF model'],
  ['\x89HDF', 'an HDF5 file'],
];

function readSignature(source: ByteSource): Promise<Uint8Array> {
  return readBytes(readerOf(source), Math.min(SIGNATURE_BYTES, source.size));
}

/** Says that a file is not `expected`, and what it looks like where that is a common mix-up. */
export async function wrongKind(source: ByteSource, expected: string): Promise<FileError> {
  if (source.size === 0) return new FileError('the file is empty');
  const start = await readSignature(source);
  const seems = LOOK_ALIKES.find(([prefix]) => startsWith(start, prefix))?.[1];
  return new FileError(`this is not ${expected}${seems ? `: it seems to be ${seems}` : ''}`);
}

export async function formatOf(source: ByteSource): Promise<FileFormat> {
  const start = await readSignature(source);
  if (startsWith(start, NPY_MAGIC)) return 'npy';
  // An archive starts with its first entry or, when empty, with the end of its directory.
  if (startsWith(start, 'PK\x03\x04') || startsWith(start, 'PK\x05\x06')) return 'npz';
  if (startsWith(start.subarray(LENGTH_BYTES), '{')) return 'safetensors';
  throw await wrongKind(source, 'an npy, npz or safetensors file');
}

/** `maxBytes` bounds the file's content, after unpacking. */
export async function readTensorFile(
  source: ByteSource,
  format: FileFormat,
  allocate: HostAllocator,
  maxBytes: number = Math.max(ALWAYS_UNPACKED_BYTES, UNPACKED_RATIO * source.size),
): Promise<Content<FileTensor>> {
  if (source.size > maxBytes) throw new FileError(`its ${source.size} bytes are over the limit of ${maxBytes}`);
  if (format === 'npy') return readNpy(readerOf(source), allocate);
  if (format === 'safetensors') return readSafetensors(readerOf(source), allocate);
  const { readNpz } = await import('./npz.ts');
  return readNpz(source, allocate, maxBytes);
}

async function writeSpans(spans: Spans, sink: ByteSink): Promise<void> {
  for (const span of spans) for (const piece of piecesOf(span, DIRECT_BYTES)) await sink(piece);
}

export async function writeTensorFile(content: Content<HostTensor>, format: FileFormat, sink: ByteSink): Promise<void> {
  if (!(content instanceof Map)) {
    if (format !== 'npy') throw new FileError(`${format} holds named tensors: pass a record, as in { x }`);
    return writeSpans(encodeNpy(content), sink);
  }
  if (format === 'npy') throw new FileError('npy holds one tensor: use npz or safetensors for a record');
  if (content.size > MAX_TENSORS) throw new FileError(`${content.size} tensors are over the limit of ${MAX_TENSORS}`);
  if (format === 'safetensors') return writeSpans(encodeSafetensors(content), sink);
  const { writeNpz } = await import('./npz.ts');
  return writeNpz(content, sink);
}

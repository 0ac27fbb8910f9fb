/** NumPy's .npz: a zip archive of .npy files, stored or deflated. Every entry's checksum is verified. */
import { type FileEntry, Reader, ZipReader, ZipWriter } from '@zip.js/zip.js/lib/zip-core-custom.js';
import CRC32 from 'crc-32';
import { FileError, messageOf, RidgepointError } from '../core/errors.ts';
import type { HostAllocator, HostTensor } from '../core/host-buffer.ts';
import { pace } from '../core/pacing.ts';
import {
  type ByteReader,
  type ByteSink,
  type ByteSource,
  byteLengthOf,
  naming,
  PIECE_BYTES,
  piecesOf,
  quote,
  readBytes,
  readerOf,
  type Spans,
  TRUNCATED,
  viewOf,
} from './bytes.ts';
import { type FileTensor, MAX_TENSORS } from './elements.ts';
import { encodeNpy, readNpy } from './npy.ts';

/** Node's own checksum, where it has one, uses the processor's instructions and is several times as fast. */
const nativeCrc32: ((bytes: Uint8Array, before: number) => number) | undefined =
  globalThis.process?.getBuiltinModule?.('zlib').crc32;

function crc32(bytes: Uint8Array, before: number): number {
  // zlib starts afresh when it is given no memory.
  return nativeCrc32 !== undefined && bytes.length > 0 ? nativeCrc32(bytes, before) : CRC32.buf(bytes, before) >>> 0;
}

const SUFFIX = '.npy';
const STORED = 0;
/** An entry's own header, whose last two 16-bit fields are the lengths of the name and extras that follow it. */
const LOCAL_HEADER_BYTES = 30;
/** Deflate codes at most 258 bytes in two bits. */
const DEFLATE_RATIO = 1032;
/** The zip library reads the directory, and nothing else this large, in one piece. */
const MAX_DIRECTORY_BYTES = 2 ** 26;
/** A zip header counts a name's bytes in 16 bits. */
const MAX_NAME_BYTES = 65_535;
/** The earliest date that zip can hold, so that the same tensors always give the same bytes. */
const FIXED_DATE = new Date(1980, 0, 1);

class SourceReader extends Reader<ByteSource> {
  readonly #source: ByteSource;

  constructor(source: ByteSource) {
    super(source);
    this.#source = source;
    this.size = source.size;
  }

  override async readUint8Array(position: number, length: number): Promise<Uint8Array> {
    const available = position < 0 ? 0 : Math.max(0, Math.min(length, this.size - position));
    if (available > MAX_DIRECTORY_BYTES) {
      throw new FileError(`the zip directory is over the limit of ${MAX_DIRECTORY_BYTES} bytes`);
    }
    const bytes = new Uint8Array(available);
    await this.#source.read(bytes, position);
    return bytes;
  }
}

async function unzipping<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    if (cause instanceof RidgepointError) throw cause;
    throw new FileError(`the zip archive is damaged, cut short or unsupported (${messageOf(cause)})`, { cause });
  }
}

async function readWhole(reader: ByteReader, allocate: HostAllocator): Promise<FileTensor> {
  const tensor = await readNpy(reader, allocate);
  if (reader.remaining > 0) throw new FileError(`${reader.remaining} bytes follow the array's data`);
  return tensor;
}

/** Reads straight into the tensor's buffer. The library's streams would copy each byte three times on the way. */
async function readStored(source: ByteSource, entry: FileEntry, allocate: HostAllocator): Promise<FileTensor> {
  const header = viewOf(await readBytes(readerOf(source, entry.offset), LOCAL_HEADER_BYTES));
  const trailing = header.getUint16(LOCAL_HEADER_BYTES - 4, true) + header.getUint16(LOCAL_HEADER_BYTES - 2, true);
  const start = entry.offset + LOCAL_HEADER_BYTES + trailing;
  if (start + entry.uncompressedSize > source.size) throw new FileError(TRUNCATED);
  let checksum = 0;
  const checked: ByteSource = {
    size: source.size,
    async read(into: Uint8Array, position: number): Promise<void> {
      let previous: Uint8Array = new Uint8Array(0);
      for (const piece of piecesOf(into)) {
        // The system reads one piece while the one before is summed.
        const reading = source.read(piece, position + piece.byteOffset - into.byteOffset);
        checksum = crc32(previous, checksum);
        await reading;
        previous = piece;
      }
      checksum = crc32(previous, checksum);
    },
  };
  const tensor = await readWhole(readerOf(checked, start, start + entry.uncompressedSize), allocate);
  if (checksum !== entry.crc32) throw new FileError('its data is damaged: the CRC32 does not match');
  return tensor;
}

async function readCompressed(entry: FileEntry, allocate: HostAllocator): Promise<FileTensor> {
  const { readable, writable } = new TransformStream<Uint8Array, Uint8Array>();
  const chunks = readable.getReader();
  const unpacked = entry.getData(writable, { checkCrc32: true, useWebWorkers: false });
  // An entry refused before its first byte leaves the stream open, and would leave the reader waiting.
  unpacked.catch(() => chunks.cancel()).catch(() => {});
  let chunk: Uint8Array = new Uint8Array(0);
  let remaining = entry.uncompressedSize;
  const reader: ByteReader = {
    get remaining(): number {
      return remaining;
    },
    async read(into: Uint8Array): Promise<void> {
      remaining -= into.length;
      for (let filled = 0; filled < into.length; await pace()) {
        if (chunk.length === 0) {
          const { value } = await chunks.read();
          if (!value) throw await unpacked.then(() => new FileError(TRUNCATED));
          chunk = value;
        }
        const length = Math.min(chunk.length, into.length - filled);
        into.set(chunk.subarray(0, length), filled);
        chunk = chunk.subarray(length);
        filled += length;
      }
    },
  };
  try {
    const tensor = await readWhole(reader, allocate);
    while (!(await chunks.read()).done) await pace();
    await unpacked;
    return tensor;
  } finally {
    await chunks.cancel().catch(() => {});
  }
}

/** The library's entries take some 20 kB each, so they are listed anew for each pass and never held together. */
async function* arraysIn(source: ByteSource): AsyncGenerator<[string, FileEntry]> {
  // Names are only ever keys, never paths.
  const archive = new ZipReader(new SourceReader(source), { filenameValidation: 'tolerant' });
  let count = 0;
  const onprogress = (_: number, total: number): undefined => {
    count = total;
  };
  for await (const entry of archive.getEntriesGenerator({ onprogress })) {
    if (count > MAX_TENSORS) throw new FileError(`the archive has over the limit of ${MAX_TENSORS} entries`);
    await pace();
    const { directory, filename } = entry;
    if (directory) continue;
    if (!filename.endsWith(SUFFIX)) throw new FileError(`the archive holds ${quote(filename)}, which is no npy array`);
    yield [filename.slice(0, -SUFFIX.length), entry];
  }
}

/** Refuses a directory that promises anything absurd. */
async function checkDirectory(source: ByteSource, maxBytes: number): Promise<void> {
  const names = new Set<string>();
  let packedBytes = 0;
  let unpackedBytes = 0;
  for await (const [name, { filename, compressedSize, uncompressedSize, compressionMethod }] of arraysIn(source)) {
    if (names.has(name)) throw new FileError(`the archive holds ${quote(filename)} twice`);
    if (uncompressedSize > compressedSize * (compressionMethod === STORED ? 1 : DEFLATE_RATIO)) {
      throw new FileError(`${quote(filename)} claims ${uncompressedSize} bytes, more than its ${compressedSize} hold`);
    }
    packedBytes += compressedSize;
    unpackedBytes += uncompressedSize;
    names.add(name);
  }
  if (packedBytes > source.size) throw new FileError(`${TRUNCATED}, or its entries overlap`);
  if (unpackedBytes > maxBytes) {
    const growth = `its ${source.size} bytes unpack to ${unpackedBytes}, over the limit of ${maxBytes}`;
    throw new FileError(`${growth}; pass a larger maxBytes if you trust it`);
  }
}

export function readNpz(
  source: ByteSource,
  allocate: HostAllocator,
  maxBytes: number,
): Promise<Map<string, FileTensor>> {
  return unzipping(async () => {
    await checkDirectory(source, maxBytes);
    const tensors = new Map<string, FileTensor>();
    for await (const [name, entry] of arraysIn(source)) {
      const isStored = entry.compressionMethod === STORED && !entry.encrypted;
      const read = (): Promise<FileTensor> =>
        isStored ? readStored(source, entry, allocate) : readCompressed(entry, allocate);
      tensors.set(name, await naming(`array ${quote(name)}`, () => unzipping(read)));
    }
    return tensors;
  });
}

function streamOf(spans: Spans): ReadableStream<Uint8Array> {
  const pieces = spans.flatMap((span) => [...piecesOf(span)]).values();
  return new ReadableStream({
    async pull(controller: ReadableStreamDefaultController<Uint8Array>): Promise<void> {
      await pace();
      const { value } = pieces.next();
      if (value) controller.enqueue(value);
      else controller.close();
    },
  });
}

/** The library writes 64 KiB at a time, and each write to a file is a trip to another thread. */
function gathering(sink: ByteSink): WritableStream<Uint8Array> {
  let [piece, filled] = [new Uint8Array(0), 0];
  return new WritableStream({
    async write(chunk: Uint8Array): Promise<void> {
      if (filled + chunk.length > piece.length) {
        await sink(piece.subarray(0, filled));
        [piece, filled] = [new Uint8Array(Math.max(PIECE_BYTES, chunk.length)), 0];
      }
      piece.set(chunk, filled);
      filled += chunk.length;
    },
    close: () => sink(piece.subarray(0, filled)),
  });
}

/** Stores without compression, as `numpy.savez` does: deflate gains little on floats, and is ten times slower. */
export async function writeNpz(tensors: ReadonlyMap<string, HostTensor>, sink: ByteSink): Promise<void> {
  const archive = new ZipWriter(gathering(sink), {
    useWebWorkers: false,
    extendedTimestamp: false,
    lastModDate: FIXED_DATE,
  });
  for (const [name, tensor] of tensors) {
    await naming(`array ${quote(name)}`, async () => {
      if (name.includes('\0') || new TextEncoder().encode(name + SUFFIX).length > MAX_NAME_BYTES) {
        throw new FileError('a zip archive cannot hold this name');
      }
      const spans = encodeNpy(tensor);
      const size = byteLengthOf(spans);
      let checksum = 0;
      for (const piece of spans.flatMap((span) => [...piecesOf(span)])) {
        checksum = crc32(piece, checksum);
        await pace();
      }
      const stored = { passThrough: true, compressionMethod: STORED, uncompressedSize: size, crc32: checksum };
      await archive.add(name + SUFFIX, { readable: streamOf(spans), size }, stored);
    });
  }
  await archive.close();
}

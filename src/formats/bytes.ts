/**
 * Where file formats get their bytes, and where they put them. Everything here and in the formats throws a `FileError`
 * that gives only the cause: the caller knows the file's name, and adds it with `naming`.
 */
import { FileError, ModelError, type RidgepointError } from '../core/errors.ts';
import { bytesOf, type HostBuffer } from '../core/host-buffer.ts';
import { pace } from '../core/pacing.ts';

/** Bytes that can be read in any order. */
export interface ByteSource {
  readonly size: number;
  /** Fills `into` from `position`. Callers stay within `size`. */
  read(into: Uint8Array, position: number): Promise<void>;
}

/** Bytes that are read once, in order. */
export interface ByteReader {
  readonly remaining: number;
  /** Fills `into`. Callers stay within `remaining`. */
  read(into: Uint8Array): Promise<void>;
}

/** Takes a file's bytes in order. It may keep them, and must not change them. */
export type ByteSink = (bytes: Uint8Array) => Promise<void>;

/** A file's content in order. Spans may share a tensor's memory. */
export type Spans = readonly HostBuffer[];

/** What JavaScript copies or converts between turns of the event loop. Fresh pages make this about 1 ms. */
export const PIECE_BYTES = 2 ** 20;

/** A read or write by the system costs JavaScript nothing per byte, so its pieces need only fit one call. */
export const DIRECT_BYTES = 2 ** 28;

export const TRUNCATED = 'the file ends before its data does';

/** Views of `host`, each small enough for a typed array and for one slice of time. */
export function* piecesOf(host: HostBuffer, pieceBytes: number = PIECE_BYTES): Generator<Uint8Array> {
  for (let start = 0; start < host.byteLength; start += pieceBytes) {
    yield bytesOf(host, start, Math.min(start + pieceBytes, host.byteLength));
  }
}

export function memorySource(host: HostBuffer): ByteSource {
  return {
    size: host.byteLength,
    async read(into: Uint8Array, position: number): Promise<void> {
      for (const piece of piecesOf(into)) {
        piece.set(bytesOf(host, position, position + piece.length));
        position += piece.length;
        await pace();
      }
    },
  };
}

export function blobSource(blob: Blob): ByteSource {
  return {
    size: blob.size,
    async read(into: Uint8Array, position: number): Promise<void> {
      for (const piece of piecesOf(into)) {
        piece.set(new Uint8Array(await blob.slice(position, position + piece.length).arrayBuffer()));
        position += piece.length;
        await pace();
      }
    },
  };
}

export function readerOf(source: ByteSource, start = 0, end: number = source.size): ByteReader {
  return {
    get remaining(): number {
      return end - start;
    },
    read(into: Uint8Array): Promise<void> {
      start += into.length;
      return source.read(into, start - into.length);
    },
  };
}

/** The next `length` bytes, in a new array. */
export async function readBytes(reader: ByteReader, length: number): Promise<Uint8Array> {
  if (length > reader.remaining) throw new FileError('the file ends inside its header');
  const bytes = new Uint8Array(length);
  await reader.read(bytes);
  return bytes;
}

export function viewOf(bytes: Uint8Array): DataView {
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
}

export function startsWith(bytes: Uint8Array, prefix: string): boolean {
  return String.fromCharCode(...bytes.subarray(0, prefix.length)) === prefix;
}

export function byteLengthOf(spans: Spans): number {
  return spans.reduce((total, span) => total + span.byteLength, 0);
}

/** Text from a file as it may appear in a one-line message: short, and with no control characters. */
export function quote(text: string): string {
  return JSON.stringify(text.length > 80 ? `${text.slice(0, 80)}…` : text).replace(/[\u007f-\u009f]/g, '?');
}

/** An error of the same class, whose message starts with `context`. */
export function prefixed(context: string, error: RidgepointError): RidgepointError {
  const Class = error.constructor as new (message: string, options?: ErrorOptions) => RidgepointError;
  return new Class(`${context}: ${error.message}`, error.cause === undefined ? undefined : { cause: error.cause });
}

/** Puts `name` before the cause in a `FileError` or `ModelError` from `work`. */
export async function naming<T>(name: string, work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw error instanceof FileError || error instanceof ModelError ? prefixed(name, error) : error;
  }
}

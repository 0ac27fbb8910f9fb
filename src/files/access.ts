/** How files are reached, which differs between Node and a browser. */
import { ArgumentError, FileError } from '../core/errors.ts';
import { type ByteSink, type ByteSource, blobSource, memorySource, naming } from '../formats/bytes.ts';

export type FileLocation = string | URL;
/** A path, a URL object, a `Blob` or bytes. In a browser a string is a URL, relative to the page. */
export type FileSource = FileLocation | Blob | ArrayBufferLike | ArrayBufferView;

export interface OpenFile extends ByteSource {
  /** Opens `relativePath`, which must lie inside this file's folder. Absent where the bytes come from no folder. */
  openBeside?(relativePath: string): Promise<OpenFile>;
  close?(): Promise<void>;
}

/** Failures are `FileError`s that give the cause alone. */
export interface FileAccess {
  /** A download stops once it passes `maxBytes`. */
  open(location: FileLocation, maxBytes?: number): Promise<OpenFile>;
  /** Replaces the file with all that `produce` writes, or else leaves it as it was. */
  replace(location: FileLocation, produce: (sink: ByteSink) => Promise<void>): Promise<void>;
}

export function isLocation(source: unknown): source is FileLocation {
  return typeof source === 'string' || source instanceof URL;
}

/** What errors call a source. A URL's password and query may be secrets, so they are left out. */
export function nameOf(source: FileSource): string {
  if (typeof source === 'string') return source;
  if (source instanceof URL) {
    return source.protocol === 'data:' ? 'the data URL' : `${source.protocol}//${source.host}${source.pathname}`;
  }
  return source instanceof Blob ? ((source as Partial<File>).name ?? 'the Blob') : 'the bytes given';
}

/** Splits a path from inside a file into its parts, refusing one that could leave its folder. */
export function partsInsideFolder(relativePath: string): string[] {
  const parts = relativePath.split(/[/\\]/);
  if (parts[0] === '' || parts.includes('..') || /[:\0]/.test(relativePath)) throw outsideFolder();
  return parts;
}

export function outsideFolder(): FileError {
  return new FileError("it is outside the model's folder");
}

function inMemory(op: string, source: Exclude<FileSource, FileLocation>): ByteSource {
  if (source instanceof Blob) return blobSource(source);
  if (ArrayBuffer.isView(source)) return memorySource(source);
  // By tag, so that buffers from another realm pass too.
  if (/ArrayBuffer]$/.test(Object.prototype.toString.call(source))) {
    return memorySource({ buffer: source, byteOffset: 0, byteLength: source.byteLength });
  }
  throw new ArgumentError(`${op}: the source must be a path, a URL, a Blob or bytes, not ${typeof source}`);
}

/** Opens `source` for as long as `use` runs, and puts its name in any `FileError`. */
export function withFile<T>(
  op: string,
  access: FileAccess,
  source: FileSource,
  use: (file: OpenFile) => Promise<T>,
  maxBytes?: number,
): Promise<T> {
  return naming(`${op}: ${nameOf(source)}`, async () => {
    const file: OpenFile = isLocation(source) ? await access.open(source, maxBytes) : inMemory(op, source);
    try {
      return await use(file);
    } finally {
      await file.close?.();
    }
  });
}

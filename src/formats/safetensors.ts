/** safetensors: an 8-byte length, a JSON header of that length, then every tensor's elements with no gap. */
import { BYTES } from '../core/dtype.ts';
import { FileError } from '../core/errors.ts';
import type { HostAllocator, HostTensor } from '../core/host-buffer.ts';
import { hasTooManyParts, MAX_JSON_PARTS } from '../core/json.ts';
import { pace } from '../core/pacing.ts';
import { formatShape, roundUp } from '../core/shape.ts';
import { type ByteReader, naming, quote, readBytes, type Spans, TRUNCATED, viewOf } from './bytes.ts';
import {
  checkStoredShape,
  MAX_TENSORS,
  readElements,
  STORED_BYTES,
  type Stored,
  type StoredType,
  storedBytes,
} from './elements.ts';

export const LENGTH_BYTES = 8;
/** Room for `MAX_TENSORS` entries. */
const MAX_HEADER_BYTES = 2 ** 25;
const METADATA = '__metadata__';
const TYPES = new Map(Object.keys(STORED_BYTES).map((type) => [type.toUpperCase(), type as StoredType]));

interface Entry extends Stored {
  readonly name: string;
  readonly start: number;
  readonly end: number;
}

function parseEntry(name: string, entry: unknown): Entry {
  const { dtype, shape, data_offsets: offsets } = (entry ?? {}) as Record<string, unknown>;
  if (typeof dtype !== 'string') throw new FileError('the header gives no dtype');
  const type = TYPES.get(dtype);
  if (!type) {
    throw new FileError(`${dtype === 'C64' ? 'complex numbers' : 'such elements'} are not supported (${quote(dtype)})`);
  }
  if (!Array.isArray(offsets) || offsets.length !== 2 || !offsets.every(Number.isSafeInteger)) {
    throw new FileError('data_offsets is not a pair of whole numbers');
  }
  const parsed = { name, type, shape: checkStoredShape(shape), start: offsets[0], end: offsets[1] };
  if (parsed.end - parsed.start !== storedBytes(parsed)) {
    const need = `${type} ${formatShape(parsed.shape)} takes ${storedBytes(parsed)} bytes`;
    throw new FileError(`${need}, but its offsets span ${parsed.end - parsed.start}`);
  }
  return parsed;
}

function parseHeader(bytes: Uint8Array): Record<string, unknown> {
  try {
    const text = new TextDecoder('utf-8', { fatal: true }).decode(bytes);
    if (!hasTooManyParts(text)) return JSON.parse(text);
  } catch (cause) {
    throw new FileError('the safetensors header is not valid JSON', { cause });
  }
  throw new FileError(`the header has over the limit of ${MAX_JSON_PARTS} parts`);
}

async function readEntries(reader: ByteReader): Promise<Entry[]> {
  const length = viewOf(await readBytes(reader, LENGTH_BYTES)).getBigUint64(0, true);
  if (length > MAX_HEADER_BYTES) {
    throw new FileError(`the header's ${length} bytes are over the limit of ${MAX_HEADER_BYTES}`);
  }
  const header = parseHeader(await readBytes(reader, Number(length)));
  const names = Object.keys(header).filter((name) => name !== METADATA);
  if (names.length > MAX_TENSORS) throw new FileError(`${names.length} tensors are over the limit of ${MAX_TENSORS}`);
  const entries: Entry[] = [];
  for (const name of names) {
    entries.push(await naming(`tensor ${quote(name)}`, async () => parseEntry(name, header[name])));
    await pace();
  }
  return entries.sort((a, b) => a.start - b.start || a.end - b.end);
}

/** The header must start with `{`, which is how the format is recognised. */
export async function readSafetensors(reader: ByteReader, allocate: HostAllocator): Promise<Map<string, HostTensor>> {
  const entries = await readEntries(reader);
  // Tensors that shared bytes would let a small file claim any amount of memory.
  let covered = 0;
  for (const { name, start, end } of entries) {
    if (start !== covered) {
      throw new FileError(`tensor ${quote(name)} ${start < covered ? 'overlaps other data' : 'follows a gap'}`);
    }
    covered = end;
  }
  if (covered > reader.remaining) {
    throw new FileError(`${TRUNCATED}: the tensors take ${covered} bytes, and ${reader.remaining} are left`);
  }
  if (covered < reader.remaining) throw new FileError(`${reader.remaining - covered} bytes belong to no tensor`);
  const tensors = new Map<string, HostTensor>();
  for (const entry of entries) {
    tensors.set(entry.name, await naming(`tensor ${quote(entry.name)}`, () => readElements(reader, entry, allocate)));
    await pace();
  }
  return tensors;
}

export function encodeSafetensors(tensors: ReadonlyMap<string, HostTensor>): Spans {
  if (tensors.has(METADATA)) throw new FileError(`safetensors reserves the name ${METADATA}`);
  // Widest first, so that every tensor is aligned for readers that map the file.
  const ordered = [...tensors].sort(([, a], [, b]) => BYTES[b.dtype] - BYTES[a.dtype]);
  let end = 0;
  const entries = ordered.map(([name, { dtype, shape, data }]) => {
    end += data.byteLength;
    return [name, { dtype: dtype.toUpperCase(), shape, data_offsets: [end - data.byteLength, end] }];
  });
  const json = new TextEncoder().encode(JSON.stringify(Object.fromEntries(entries)));
  const length = roundUp(json.length, BYTES.f64);
  if (length > MAX_HEADER_BYTES) throw new FileError(`the names are over the limit of ${MAX_HEADER_BYTES} bytes`);
  const header = new Uint8Array(LENGTH_BYTES + length).fill(' '.charCodeAt(0));
  viewOf(header).setBigUint64(0, BigInt(length), true);
  header.set(json, LENGTH_BYTES);
  return [header, ...ordered.map(([, tensor]) => tensor.data)];
}

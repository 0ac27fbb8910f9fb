/** NumPy's .npy: a magic string, a version, a Python dict that gives the type, order and shape, then the elements. */
import type { DType } from '../core/dtype.ts';
import { FileError } from '../core/errors.ts';
import type { HostAllocator, HostTensor } from '../core/host-buffer.ts';
import { roundUp } from '../core/shape.ts';
import { type ByteReader, quote, readBytes, type Spans, startsWith, viewOf } from './bytes.ts';
import { checkStoredShape, type FileTensor, readElements, type Stored, type StoredType } from './elements.ts';

export const NPY_MAGIC = '\x93NUMPY';
/** Only structured types, which are refused anyway, need more. */
const MAX_HEADER_BYTES = 65_535;
/** NumPy starts the elements at a multiple of this. */
const ALIGNMENT = 64;

const CODES = {
  bool: 'b1',
  u8: 'u1',
  u16: 'u2',
  u32: 'u4',
  u64: 'u8',
  i8: 'i1',
  i16: 'i2',
  i32: 'i4',
  i64: 'i8',
  f16: 'f2',
  f32: 'f4',
  f64: 'f8',
} as const satisfies Partial<Record<StoredType, string>>;
const TYPES = new Map<string, StoredType>(Object.entries(CODES).map(([type, code]) => [code, type as StoredType]));

const REFUSED_KINDS: Readonly<Record<string, string>> = {
  c: 'complex numbers',
  f: 'floats wider than 64 bits',
  m: 'time spans',
  M: 'dates',
  O: 'pickled Python objects',
  S: 'strings',
  U: 'strings',
  V: 'raw records',
};

function parseType(header: string): Pick<Stored, 'type' | 'bigEndian'> {
  if (/["']descr["']\s*:\s*[[(]/.test(header)) throw new FileError('structured types are not supported');
  const match = /["']descr["']\s*:\s*u?["']([<>|=]?)([^"']+)["']/.exec(header);
  if (!match) throw new FileError('the npy header gives no element type');
  const [, order, code] = match;
  const type = TYPES.get(code === '?' ? CODES.bool : code);
  if (type) return { type, bigEndian: order === '>' };
  throw new FileError(`${REFUSED_KINDS[code[0]] ?? 'such elements'} are not supported (type ${quote(order + code)})`);
}

function parseHeader(header: string): Stored & { fortranOrder: boolean } {
  const type = parseType(header);
  const order = /["']fortran_order["']\s*:\s*(True|False)/.exec(header);
  const tuple = /["']shape["']\s*:\s*\(([^()]*)\)/.exec(header);
  if (!order || !tuple) throw new FileError(`the npy header gives no ${order ? 'shape' : 'fortran_order'}`);
  const sizes = tuple[1].split(',').map((size) => size.trim());
  if (sizes.at(-1) === '') sizes.pop();
  // Python 2 wrote its long integers as 3L.
  const shape = checkStoredShape(sizes.map((size) => (/^-?\d+L?$/i.test(size) ? Number.parseInt(size, 10) : size)));
  return { ...type, shape, fortranOrder: order[1] === 'True' };
}

/** Leaves unread whatever follows the elements. */
export async function readNpy(reader: ByteReader, allocate: HostAllocator): Promise<FileTensor> {
  const start = await readBytes(reader, NPY_MAGIC.length + 2);
  if (!startsWith(start, NPY_MAGIC)) throw new FileError('this is not an npy array');
  const version = start[NPY_MAGIC.length];
  if (version < 1 || version > 3) throw new FileError(`npy version ${version} is not supported`);
  const lengthField = viewOf(await readBytes(reader, version === 1 ? 2 : 4));
  const length = version === 1 ? lengthField.getUint16(0, true) : lengthField.getUint32(0, true);
  if (length > MAX_HEADER_BYTES) {
    throw new FileError(`the header's ${length} bytes are over the limit of ${MAX_HEADER_BYTES}`);
  }
  const { fortranOrder, ...stored } = parseHeader(new TextDecoder().decode(await readBytes(reader, length)));
  if (!fortranOrder) return readElements(reader, stored, allocate);
  const reversed = { ...stored, shape: stored.shape.toReversed() };
  return { ...(await readElements(reader, reversed, allocate)), transposed: true };
}

function descriptorOf(dtype: DType): string {
  if (dtype === 'bf16') throw new FileError("NumPy has no bf16: use safetensors, or cast('f32'), which loses nothing");
  return (CODES[dtype].endsWith('1') ? '|' : '<') + CODES[dtype];
}

export function encodeNpy({ dtype, shape, data }: HostTensor): Spans {
  const tuple = shape.length === 1 ? `${shape[0]},` : shape.join(', ');
  const dict = `{'descr': '${descriptorOf(dtype)}', 'fortran_order': False, 'shape': (${tuple}), }`;
  const prefixLength = NPY_MAGIC.length + 4;
  const length = roundUp(prefixLength + dict.length + 1, ALIGNMENT) - prefixLength;
  const text = `${NPY_MAGIC}${String.fromCharCode(1, 0, length & 0xff, length >> 8)}${dict.padEnd(length - 1)}\n`;
  return [Uint8Array.from(text, (character) => character.charCodeAt(0)), data];
}

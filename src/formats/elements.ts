/** The element types that files hold, and their conversion to tensors' dtypes. */
import { BYTES, type DType } from '../core/dtype.ts';
import { FileError, messageOf } from '../core/errors.ts';
import { bytesOf, type HostAllocator, type HostTensor } from '../core/host-buffer.ts';
import { pace } from '../core/pacing.ts';
import { checkShape, formatShape, type Shape, sizeOf } from '../core/shape.ts';
import { type ByteReader, DIRECT_BYTES, PIECE_BYTES, piecesOf, TRUNCATED } from './bytes.ts';

const OTHER_INTEGER_BYTES = { i8: 1, i16: 2, u16: 2, u32: 4, i64: 8, u64: 8 } as const;
type OtherInteger = keyof typeof OTHER_INTEGER_BYTES;
export type StoredType = DType | OtherInteger;
export const STORED_BYTES: Readonly<Record<StoredType, number>> = { ...BYTES, ...OTHER_INTEGER_BYTES };

/** What a header says of one tensor. */
export interface Stored {
  readonly type: StoredType;
  readonly shape: Shape;
  readonly bigEndian?: boolean;
}

/** A tensor as read. Under `transposed` the file meant it with its axes reversed, which a view gives with no copy. */
export interface FileTensor extends HostTensor {
  readonly transposed?: boolean;
}

/** The most tensors in one file. The largest public checkpoints spread some 100,000 over many files. */
export const MAX_TENSORS = 250_000;

function isOtherInteger(type: StoredType): type is OtherInteger {
  return type in OTHER_INTEGER_BYTES;
}

export function dtypeOf(type: StoredType): DType {
  return isOtherInteger(type) ? 'i32' : type;
}

export function storedBytes({ type, shape }: Stored): number {
  return sizeOf(shape) * STORED_BYTES[type];
}

export function checkStoredShape(shape: unknown): Shape {
  if (!Array.isArray(shape) || shape.some((size) => typeof size !== 'number')) {
    throw new FileError('the shape is not a list of numbers');
  }
  try {
    return checkShape('bad shape', shape);
  } catch (error) {
    throw new FileError(messageOf(error));
  }
}

function swapBytes(bytes: Uint8Array, width: number): void {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const length = bytes.length;
  if (width === 2) for (let at = 0; at < length; at += 2) view.setUint16(at, view.getUint16(at), true);
  if (width === 4) for (let at = 0; at < length; at += 4) view.setInt32(at, view.getInt32(at), true);
  if (width !== 8) return;
  for (let at = 0; at < length; at += 8) {
    const high = view.getInt32(at);
    view.setInt32(at, view.getInt32(at + 4), true);
    view.setInt32(at + 4, high, true);
  }
}

/** Converts `from`, which starts its buffer. Returns the first value that does not fit, if there is one. */
function narrowIntegers(type: OtherInteger, from: Uint8Array, into: Int32Array): bigint | number | undefined {
  const count = into.length;
  if (type === 'i64' || type === 'u64') {
    const words = new Int32Array(from.buffer, 0, 2 * count);
    const signed = type === 'i64';
    for (let index = 0; index < count; index++) {
      const low = words[2 * index];
      if (words[2 * index + 1] !== (low < 0 ? -1 : 0) || (low < 0 && !signed)) {
        return new (signed ? BigInt64Array : BigUint64Array)(from.buffer as ArrayBuffer, 8 * index, 1)[0];
      }
      into[index] = low;
    }
    return undefined;
  }
  const Source = { i8: Int8Array, i16: Int16Array, u16: Uint16Array, u32: Int32Array }[type];
  into.set(new Source(from.buffer as ArrayBuffer, 0, count));
  if (type === 'u32') for (let index = 0; index < count; index++) if (into[index] < 0) return into[index] >>> 0;
  return undefined;
}

/** Reads one tensor's elements straight into their buffer. It allocates only once the bytes are known to be there. */
export async function readElements(reader: ByteReader, stored: Stored, allocate: HostAllocator): Promise<HostTensor> {
  const { type, shape, bigEndian } = stored;
  if (storedBytes(stored) > reader.remaining) {
    const need = `${type} ${formatShape(shape)} takes ${storedBytes(stored)} bytes`;
    throw new FileError(`${TRUNCATED}: ${need}, and ${reader.remaining} are left`);
  }
  const dtype = dtypeOf(type);
  const data = allocate(sizeOf(shape) * BYTES[dtype]);
  const width = STORED_BYTES[type];
  if (isOtherInteger(type)) {
    const scratch = new Uint8Array(Math.min(PIECE_BYTES, storedBytes(stored)));
    for (const piece of piecesOf(data, (PIECE_BYTES / width) * BYTES.i32)) {
      const into = new Int32Array(piece.buffer, piece.byteOffset, piece.length / BYTES.i32);
      const from = bytesOf(scratch, 0, into.length * width);
      await reader.read(from);
      if (bigEndian) swapBytes(from, width);
      const misfit = narrowIntegers(type, from, into);
      if (misfit !== undefined) throw new FileError(`a value does not fit i32: ${misfit}, stored as ${type}`);
      await pace();
    }
    return { dtype, shape, data };
  }
  for (const piece of piecesOf(data, bigEndian || type === 'bool' ? PIECE_BYTES : DIRECT_BYTES)) {
    await reader.read(piece);
    if (bigEndian) swapBytes(piece, width);
    if (type === 'bool') for (let index = 0; index < piece.length; index++) if (piece[index] > 1) piece[index] = 1;
    await pace();
  }
  return { dtype, shape, data };
}

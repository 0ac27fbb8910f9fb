/** The elements of an ONNX tensor as little-endian bytes, however the file holds them. */
import { FileError } from '../../core/errors.ts';
import { pace } from '../../core/pacing.ts';
import { formatShape, sizeOf } from '../../core/shape.ts';
import { type ByteReader, type ByteSource, quote, readBytes, readerOf, viewOf } from '../bytes.ts';
import { STORED_BYTES, type Stored, storedBytes } from '../elements.ts';
import { damaged, decoding, MAX_VARINT_BYTES, readInt64 } from './fields.ts';
import { describeRefusedType, ELEMENT_TYPES, type Span, type TensorProto } from './proto.ts';

/** Varints decoded between turns of the event loop. */
const VARINTS_PER_PIECE = 2 ** 13;

type OpenExternal = (location: string) => Promise<ByteSource>;

function joinSpans(source: ByteSource, spans: readonly Span[]): ByteReader {
  let remaining = spans.reduce((total, { start, end }) => total + end - start, 0);
  let next = 0;
  let part = readerOf(source, 0, 0);
  return {
    get remaining(): number {
      return remaining;
    },
    async read(into: Uint8Array): Promise<void> {
      remaining -= into.length;
      for (let filled = 0; filled < into.length; ) {
        if (part.remaining === 0) part = readerOf(source, spans[next].start, spans[next++].end);
        const length = Math.min(part.remaining, into.length - filled);
        await part.read(into.subarray(filled, filled + length));
        filled += length;
      }
    },
  };
}

/** Presents `count` varints as integers of `width` bytes. */
function widenVarints(varints: ByteReader, count: number, width: number): ByteReader {
  let unread: Uint8Array = new Uint8Array(0);
  const decodePiece = async (into: Uint8Array): Promise<void> => {
    const wanted = Math.max(0, (into.length / width) * MAX_VARINT_BYTES - unread.length);
    const more = await readBytes(varints, Math.min(wanted, varints.remaining));
    const bytes = new Uint8Array(unread.length + more.length);
    bytes.set(unread);
    bytes.set(more, unread.length);
    const view = viewOf(into);
    unread = decoding(bytes, (pbf) => {
      for (let at = 0; at < into.length; at += width) {
        if (width === 8) view.setBigInt64(at, readInt64(pbf), true);
        else if (width === 4) view.setInt32(at, pbf.readVarint(true), true);
        else if (width === 2) view.setInt16(at, pbf.readVarint(true), true);
        else into[at] = pbf.readVarint(true);
      }
      return bytes.subarray(pbf.pos);
    });
  };
  return {
    get remaining(): number {
      return count * width;
    },
    async read(into: Uint8Array): Promise<void> {
      for (let at = 0; at < into.length; at += VARINTS_PER_PIECE * width, await pace()) {
        await decodePiece(into.subarray(at, at + VARINTS_PER_PIECE * width));
      }
      count -= into.length / width;
      if (count === 0 && unread.length + varints.remaining > 0) throw damaged();
    },
  };
}

async function externalReader(
  entries: ReadonlyMap<string, string>,
  bytes: number,
  open: OpenExternal,
): Promise<ByteReader> {
  const location = entries.get('location') ?? '';
  const [offset, length] = [entries.get('offset') ?? 0, entries.get('length') ?? bytes].map(Number);
  if (![offset, length].every((value) => Number.isSafeInteger(value) && value >= 0)) {
    throw new FileError(`its offset and length in ${quote(location)} are not whole numbers`);
  }
  const source = await open(location);
  if (offset + length > source.size) throw new FileError(`${quote(location)} ends before its data does`);
  return readerOf(source, offset, offset + length);
}

/** The reader holds exactly the tensor's elements, so that no header can claim memory which the file does not back. */
export async function openTensor(tensor: TensorProto, open: OpenExternal): Promise<Stored & { reader: ByteReader }> {
  const { elementType, shape, source, spans, external } = tensor;
  const type = ELEMENT_TYPES.get(elementType);
  if (!type) throw new FileError(`${describeRefusedType(elementType)} are not supported`);
  const bytes = storedBytes({ type, shape });
  const reader = external ? await externalReader(external, bytes, open) : joinSpans(source, spans);
  const varints = tensor.varints && !external;
  if (varints ? reader.remaining < sizeOf(shape) : reader.remaining !== bytes) {
    throw new FileError(`${reader.remaining} bytes are not the elements of ${type} ${formatShape(shape)}`);
  }
  return { type, shape, reader: varints ? widenVarints(reader, sizeOf(shape), STORED_BYTES[type]) : reader };
}

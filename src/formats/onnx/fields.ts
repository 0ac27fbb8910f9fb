/**
 * Protobuf messages in a file too large to hold. The outer messages are walked field by field, so that weights are
 * passed over and later read straight into their buffers. Small inner messages are decoded whole.
 */
import { PbfReader } from 'pbf';
import { FileError, RidgepointError } from '../../core/errors.ts';
import { pace } from '../../core/pacing.ts';
import { type ByteSource, readBytes, readerOf, TRUNCATED } from '../bytes.ts';
import type { Span } from './proto.ts';

/** Read ahead, so that small fields cost no system call each. */
const WINDOW_BYTES = 2 ** 14;
export const MAX_VARINT_BYTES = 10;
const LENGTH_DELIMITED = 2;

interface Field extends Span {
  readonly number: number;
}

export function damaged(cause?: unknown): FileError {
  return new FileError('the ONNX model is damaged', { cause });
}

/** The library reports bad input with errors of its own, or by running past the end. */
export function decoding<T>(bytes: Uint8Array, decode: (pbf: PbfReader) => T): T {
  const pbf = new PbfReader(bytes);
  let result: T;
  try {
    result = decode(pbf);
  } catch (cause) {
    throw cause instanceof RidgepointError ? cause : damaged(cause);
  }
  if (pbf.pos > bytes.length) throw damaged();
  return result;
}

/** The library gives doubles, which are not exact past 2^53. */
export function readInt64(pbf: PbfReader): bigint {
  const start = pbf.pos;
  const rounded = pbf.readVarint(true);
  if (Number.isSafeInteger(rounded)) return BigInt(rounded);
  const groups = pbf.buf.subarray(start, pbf.pos);
  return BigInt.asIntN(
    64,
    groups.reduceRight((value, group) => (value << 7n) | BigInt(group & 0x7f), 0n),
  );
}

export class FieldReader {
  readonly source: ByteSource;
  #window: Uint8Array = new Uint8Array(0);
  #windowStart = 0;

  constructor(source: ByteSource) {
    this.source = source;
  }

  async bytes({ start, end }: Span): Promise<Uint8Array> {
    if (start < this.#windowStart || end > this.#windowStart + this.#window.length) {
      const length = Math.max(end - start, Math.min(WINDOW_BYTES, this.source.size - start));
      this.#window = await readBytes(readerOf(this.source, start), length);
      this.#windowStart = start;
    }
    return this.#window.subarray(start - this.#windowStart, end - this.#windowStart);
  }

  /** Each field's span is its value alone, without the tag or length. */
  async *fields(message: Span): AsyncGenerator<Field> {
    for (let position = message.start; position < message.end; await pace()) {
      const head = await this.bytes({ start: position, end: Math.min(position + 2 * MAX_VARINT_BYTES, message.end) });
      const field = decoding(head, (pbf): Field => {
        const tag = pbf.readVarint();
        const length = (tag & 7) === LENGTH_DELIMITED ? pbf.readVarint() : undefined;
        const start = position + pbf.pos;
        if (length === undefined) pbf.skip(tag);
        return { number: tag >>> 3, start, end: position + pbf.pos + (length ?? 0) };
      });
      if (field.number === 0 || field.end < field.start) throw damaged();
      if (field.end > message.end) throw field.end > this.source.size ? new FileError(TRUNCATED) : damaged();
      yield field;
      position = field.end;
    }
  }
}

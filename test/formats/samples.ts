import fc from 'fast-check';
import { memorySource } from '../../src/formats/bytes.ts';
import { formatOf, readTensorFile, writeTensorFile } from '../../src/formats/tensor-file.ts';

/** Fails where a reader trusts a header further than the file's size can justify. */
export function allocate(byteLength: number) {
  if (byteLength > 2 ** 24) throw new Error(`a small file made a reader allocate ${byteLength} bytes`);
  return new Uint8Array(byteLength).fill(0xa5);
}

export async function read(bytes: Uint8Array, maxBytes?: number) {
  const source = memorySource(bytes);
  return readTensorFile(source, await formatOf(source), allocate, maxBytes);
}

export async function write(content, format) {
  const pieces: Uint8Array[] = [];
  await writeTensorFile(content, format, async (piece) => void pieces.push(piece));
  return Buffer.concat(pieces);
}

export const bytesOfArray = (array) => Buffer.from(array.buffer, array.byteOffset, array.byteLength);

export function npy(descriptor: string, shape: string, data: ArrayBufferView = new Uint8Array(0)) {
  const header = `{'descr': ${descriptor}, 'fortran_order': False, 'shape': ${shape}, }\n`;
  const start = Buffer.from(`\x93NUMPY\x01\x00${String.fromCharCode(header.length, 0)}${header}`, 'latin1');
  return Buffer.concat([start, bytesOfArray(data)]);
}

export function safetensors(header: object | string, data: ArrayBufferView = new Uint8Array(0)) {
  const json = Buffer.from(typeof header === 'string' ? header : JSON.stringify(header));
  return Buffer.concat([bytesOfArray(BigUint64Array.of(BigInt(json.length))), json, bytesOfArray(data)]);
}

/** Only the directory, in zip64's form. */
export function zipOfEmptyEntries(count: number): Buffer {
  const entry = Buffer.concat([Buffer.from('PK\x01\x02'), Buffer.alloc(42), Buffer.from('a.npy')]);
  entry.writeUInt16LE(5, 28);
  const words = (...values: number[]) => bytesOfArray(BigUint64Array.from(values, BigInt));
  const [start, length] = [Buffer.from('PK\x03\x04'.padEnd(30, '\0')), count * entry.length];
  const end64 = [Buffer.from('PK\x06\x06'), words(44), Buffer.alloc(12), words(count, count, length, start.length)];
  const locator = [Buffer.from('PK\x06\x07\0\0\0\0'), words(start.length + length), Buffer.from([1, 0, 0, 0])];
  const end = [Buffer.from('PK\x05\x06\0\0\0\0'), Buffer.alloc(12, 0xff), Buffer.alloc(2)];
  return Buffer.concat([start, Buffer.alloc(length, entry), ...end64, ...locator, ...end]);
}

/** Copies of `original` with bytes overwritten, dropped, repeated or cut off. */
export function mutationsOf(original: Uint8Array) {
  const edit = fc.record({
    kind: fc.constantFrom('set', 'set', 'set', 'fill', 'drop', 'repeat', 'cut'),
    at: fc.noBias(fc.nat(original.length - 1)),
    byte: fc.oneof(fc.nat(255), fc.constantFrom(0, 1, 0x7f, 0x80, 0xff, 0x39, 0x2d)),
    length: fc.integer({ min: 1, max: 9 }),
  });
  return fc.array(edit, { minLength: 1, maxLength: 3 }).map((edits) =>
    edits.reduce((bytes, { kind, at, byte, length }) => {
      const end = Math.min(bytes.length, at + (kind === 'set' ? 1 : length));
      if (kind === 'cut') return bytes.subarray(0, at);
      if (kind === 'drop') return Buffer.concat([bytes.subarray(0, at), bytes.subarray(end)]);
      if (kind === 'repeat') return Buffer.concat([bytes.subarray(0, end), bytes.subarray(at)]);
      return Buffer.from(bytes).fill(byte, Math.min(at, end), end);
    }, Buffer.from(original)),
  );
}

/** Seeded and quick by default. FUZZ_RUNS asks for a longer search, from a fresh seed. */
export function fuzzing(numRuns: number) {
  return process.env.FUZZ_RUNS ? { numRuns: Number(process.env.FUZZ_RUNS) } : { numRuns, seed: 1 };
}

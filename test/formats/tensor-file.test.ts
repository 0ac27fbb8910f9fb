import { Uint8ArrayReader, Uint8ArrayWriter, ZipWriter } from '@zip.js/zip.js';
import fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { BYTES, DTYPES } from '../../src/core/dtype.ts';
import { FileError } from '../../src/core/errors.ts';
import { readTensorFile } from '../../src/formats/tensor-file.ts';
import { bytesOfArray, fuzzing, mutationsOf, npy, read, safetensors, write, zipOfEmptyEntries } from './samples.ts';

async function zip(entries: Record<string, Uint8Array>, options = {}) {
  const archive = new ZipWriter(new Uint8ArrayWriter(), { useWebWorkers: false, ...options });
  for (const [name, bytes] of Object.entries(entries))
    await archive.add(name, new Uint8ArrayReader(new Uint8Array(bytes)));
  return Buffer.from(await archive.close());
}

const pair = npy("'<f4'", '(2,)', Float32Array.of(1.5, -2));
const entry = (dtype, shape, start, end) => ({ dtype, shape, data_offsets: [start, end] });
const plain = ({ dtype, shape, data }) => ({ dtype, shape, bytes: [...bytesOfArray(data)] });

function sample(dtype, shape = [2, 3]) {
  const length = shape.reduce((a, b) => a * b, BYTES[dtype]);
  return { dtype, shape, data: Uint8Array.from({ length }, (_, index) => (dtype === 'bool' ? index % 2 : index * 37)) };
}

describe('npy', () => {
  it.each([
    ['i1', Int8Array.of(-128, 127)],
    ['i2', Int16Array.of(-32768, 258)],
    ['u2', Uint16Array.of(65535, 258)],
    ['i4', Int32Array.of(-(2 ** 31), 66051)],
    ['u4', Uint32Array.of(2 ** 31 - 1, 66051)],
    ['i8', BigInt64Array.of(-(2n ** 31n), 2n ** 31n - 1n)],
    ['u8', BigUint64Array.of(2n ** 31n - 1n, 258n)],
  ])('reads %s in both byte orders as i32', async (code, values) => {
    const swapped = Buffer.from(bytesOfArray(values.toReversed())).reverse();
    for (const file of [npy(`'<${code}'`, '(2,)', values), npy(`'>${code}'`, '(2,)', swapped)]) {
      const { dtype, data } = await read(file);
      expect([dtype, ...new Int32Array(data.buffer)]).toEqual(['i32', ...Array.from(values, Number)]);
    }
  });

  it('converts across pieces', async () => {
    const values = BigInt64Array.from({ length: 300_001 }, (_, index) => BigInt(index - 5));
    const { data } = await read(npy("'<i8'", '(300001,)', values));
    expect(new Int32Array(data.buffer).every((value, index) => value === index - 5)).toBe(true);
  });

  it("reads Python 2's long sizes, and any non-zero byte as true", async () => {
    const tensor = await read(npy("'|b1'", '(1L, 3L)', Uint8Array.of(0, 1, 255)));
    expect(plain(tensor)).toEqual({ dtype: 'bool', shape: [1, 3], bytes: [0, 1, 1] });
  });

  it("writes NumPy's header, aligned to 64 bytes", async () => {
    const bytes = await write(sample('f32', [3]), 'npy');
    const dict = "{'descr': '<f4', 'fortran_order': False, 'shape': (3,), }";
    expect(bytes.toString('latin1', 0, 128)).toBe(`\x93NUMPY\x01\x00v\x00${dict.padEnd(117)}\n`);
  });

  it('reads a tensor past 4 GiB in pieces, straight into its buffer', async () => {
    const length = 2 ** 32 + 2 ** 20;
    const header = npy("'|u1'", `(${length},)`);
    const source = {
      size: header.length + length,
      async read(into, position) {
        if (position < header.length) into.set(header.subarray(position, position + into.length));
        else into[0] = 1 + (position - header.length) / 2 ** 28;
      },
    };
    const untouched = (byteLength) => ({ buffer: new ArrayBuffer(byteLength), byteOffset: 0, byteLength });
    const { data } = await readTensorFile(source, 'npy', untouched);
    expect([2 ** 31, 2 ** 32].map((offset) => new Uint8Array(data.buffer, offset, 1)[0])).toEqual([9, 17]);
  });
});

describe.each(['npz', 'safetensors'] as const)('%s', (format) => {
  it('keeps every dtype, odd shapes and odd names', async () => {
    const tensors = new Map([
      ...DTYPES.filter((dtype) => format !== 'npz' || dtype !== 'bf16').map((dtype) => [dtype, sample(dtype)]),
      ...['__proto__', 'constructor', 'a/b.npy', '../up', '/root', ' é 😀 ', '', 'a\\b'].map((name) => [
        name,
        sample('f32', []),
      ]),
      ['empty', sample('f64', [0, 3])],
    ]);
    const loaded = await read(await write(tensors, format));
    expect([...loaded.keys()].sort()).toEqual([...tensors.keys()].sort());
    for (const [name, tensor] of tensors) expect(plain(loaded.get(name))).toEqual(plain(tensor));
  });

  it('keeps an empty record', async () => {
    expect(await read(await write(new Map(), format))).toEqual(new Map());
  });
});

it('reads deflated zip64 archives', async () => {
  const loaded = await read(await zip({ 'a.npy': pair, 'b.npy': pair }, { zip64: true }));
  expect([...new Float32Array(loaded.get('b').data.buffer)]).toEqual([1.5, -2]);
});

it('passes over safetensors metadata', async () => {
  const loaded = await read(
    safetensors({ __metadata__: { format: `"${'['.repeat(2e6)}` }, a: entry('U8', [], 0, 1) }, Uint8Array.of(7)),
  );
  expect([...loaded.keys()]).toEqual(['a']);
});

describe('refusals', () => {
  const four = new Uint8Array(4);
  it.each([
    [/file is empty/, new Uint8Array(0)],
    [/Git LFS pointer/, Buffer.from('version https://git-lfs.github.com/spec/v1\n')],
    [/ends before its data does/, npy("'<f4'", '(100000, 100000)')],
    [/ends inside its header/, pair.subarray(0, 30)],
    [/limit of 2\^40/, npy("'<f4'", '(99999999999999999999999,)')],
    [/limit of 32/, npy("'<f4'", `(${'1,'.repeat(33)})`)],
    [/whole numbers/, npy("'<f4'", '(-1,)')],
    [/over the limit of 65535/, Buffer.from('\x93NUMPY\x02\x00\xff\xff\xff\xff', 'latin1')],
    [/pickled/, npy("'|O'", '(1,)')],
    [/structured/, npy("[('a', '<f4')]", '(1,)')],
    [/does not fit i32: 2147483648/, npy("'<u4'", '(1,)', Uint32Array.of(2 ** 31))],
    [/does not fit i32: 18446744073709551615/, npy("'<u8'", '(1,)', BigUint64Array.of(2n ** 64n - 1n))],
    [/does not fit i32: -2147483649/, npy("'<i8'", '(1,)', BigInt64Array.of(-(2n ** 31n) - 1n))],
    [/over the limit of 1100000 parts/, safetensors(`{"a":${'['.repeat(2e6)}`)],
    [/not valid JSON/, safetensors('{"a"')],
    [/header's \d+ bytes are over the limit/, Buffer.from('\x00\x00\x00\x00\x00\x00\x00\x7f{}', 'latin1')],
    [/"b" overlaps/, safetensors({ a: entry('F32', [1], 0, 4), b: entry('F32', [1], 0, 4) }, four)],
    [/takes 8 bytes, but its offsets span 4/, safetensors({ a: entry('F32', [2], 0, 4) }, four)],
    [/ends before its data does/, safetensors({ a: entry('U8', [1e10], 0, 1e10) }, four)],
    [/"a".*not supported \("F8_E4M3"\)/, safetensors({ a: entry('F8_E4M3', [4], 0, 4) }, four)],
  ])('says %s', async (cause, bytes) => {
    await expect(read(bytes)).rejects.toThrow(cause);
  });

  it('refuses too many entries from the count alone', async () => {
    await expect(read(zipOfEmptyEntries(250_001))).rejects.toThrow(/over the limit of 250000 entries/);
  });

  it('refuses a zip bomb from its directory alone', async () => {
    const bomb = await zip({ 'a.npy': npy("'|u1'", '(20000000,)', new Uint8Array(2e7)) });
    await expect(read(bomb, 1e7)).rejects.toThrow(/unpack to 20000\d+, over the limit/);
    bomb.writeUInt32LE(4e9, bomb.indexOf('PK\x01\x02') + 24);
    await expect(read(bomb, 1e10)).rejects.toThrow(/claims 4000000000 bytes/);
  });

  it('refuses archives that are corrupt, locked or of something else', async () => {
    const corrupt = await zip({ 'a.npy': pair }, { level: 0 });
    corrupt[corrupt.indexOf(pair) + pair.length - 1] ^= 1;
    await expect(read(corrupt)).rejects.toThrow(/CRC32/);
    await expect(read(await zip({ 'a.npy': pair }, { password: 'x' }))).rejects.toThrow(/encrypted/);
    await expect(read(await zip({ 'archive/data.pkl': four }))).rejects.toThrow(/data.pkl", which is no npy/);
  });

  it('will not write bf16 where it would come back as something else', async () => {
    await expect(write(sample('bf16'), 'npy')).rejects.toThrow(/NumPy has no bf16/);
    await expect(write(new Map([['w', sample('bf16')]]), 'npz')).rejects.toThrow(/"w": NumPy has no bf16/);
  });
});

describe('fuzzing', async () => {
  const tensors = new Map(['f32', 'bool', 'f16'].map((dtype) => [dtype, sample(dtype)]));
  it.each([
    ['npy', npy("'>i8'", '(2, 3)', new BigInt64Array(6)), 1000],
    ['safetensors', await write(tensors, 'safetensors'), 1000],
    ['stored npz', await write(tensors, 'npz'), 200],
    ['deflated zip64 npz', await zip({ 'a.npy': pair }, { zip64: true }), 200],
  ])('a damaged %s gives whole tensors or a FileError', { timeout: 0 }, async (_, original, runs) => {
    const property = fc.asyncProperty(mutationsOf(original), async (bytes) => {
      const result = await read(bytes).catch((error) => error);
      if (result instanceof Error) return void expect(result).toBeInstanceOf(FileError);
      for (const { dtype, shape, data } of result instanceof Map ? result.values() : [result]) {
        expect(data.byteLength).toBe(shape.reduce((a, b) => a * b, BYTES[dtype]));
      }
    });
    await fc.assert(property, fuzzing(runs));
  });
});

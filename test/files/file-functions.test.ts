import { once } from 'node:events';
import * as fs from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { afterAll, describe, expect, it } from 'vitest';
import { nodeAccess } from '../../src/files/node-access.ts';
import { FileError, load, loadAll, save, tensor, toBytes } from '../../src/node.ts';

const FILES = '../shared/data/files';
const root = fs.mkdtempSync(join(tmpdir(), 'ridgepoint-'));
const newFolder = () => fs.mkdtempSync(join(root, 'case-'));
afterAll(() => fs.rmSync(root, { recursive: true }));

const plain = async (x) => ({ dtype: x.dtype, shape: x.shape, values: [...(await x.data())] });
const matrix = tensor([1, 2, 3, 4, 5, 6], [2, 3]);

describe.skipIf(!fs.existsSync(FILES))(`the files that people have (needs ${FILES})`, () => {
  const expected = fs.existsSync(FILES) ? JSON.parse(fs.readFileSync(`${FILES}/expected.json`, 'utf8')) : {};
  it.each(Object.entries(expected))('%s', async (name, wanted) => {
    const path = `${FILES}/${name}`;
    if (wanted.error) await expect(load(path)).rejects.toThrow(`${path}: ${wanted.error}`);
    else if (name.endsWith('.npy')) expect(await plain(await load(path))).toEqual(wanted);
    else expect({ a: await plain((await loadAll(path)).a) }).toEqual(wanted);
  });
});

describe('sources', () => {
  it('reads a path, a file URL, a Blob, a buffer and a view at an odd offset, whatever the name', async () => {
    const bytes = await toBytes(matrix.T, 'npy');
    const path = join(newFolder(), 'misnamed.safetensors');
    fs.writeFileSync(path, bytes);
    for (const source of [
      path,
      pathToFileURL(path),
      new Blob([bytes]),
      bytes.buffer,
      Uint8Array.of(0, ...bytes).subarray(1),
    ]) {
      expect(await (await load(source)).toArray()).toEqual([
        [1, 4],
        [2, 5],
        [3, 6],
      ]);
    }
  });

  it('fetches a URL object but never a string, and keeps its query out of errors', async () => {
    const bytes = await toBytes(matrix, 'npy');
    const server = createServer((request, response) =>
      response.writeHead(request.url === '/a.npy' ? 200 : 404).end(bytes),
    );
    await once(server.listen(0, '127.0.0.1'), 'listening');
    const origin = `http://127.0.0.1:${server.address().port}`;
    try {
      expect(await plain(await load(new URL(`${origin}/a.npy`)))).toEqual(await plain(matrix));
      await expect(load(`${origin}/a.npy`)).rejects.toThrow(/no such file/);
      await expect(load(new URL(`${origin}/a.npy`), { maxBytes: 100 })).rejects.toThrow(/over the limit of 100/);
      await expect(load(new URL(`${origin}/b.npy?key=secret`))).rejects.toThrow(
        `${origin}/b.npy: the server answered 404`,
      );
    } finally {
      server.close();
    }
  });

  it('points to the function that fits the file', async () => {
    await expect(load(await toBytes({ matrix }, 'npz'))).rejects.toThrow(/use loadAll/);
    await expect(loadAll(await toBytes(matrix, 'npy'))).rejects.toThrow(/use load\b/);
    await expect(load(root)).rejects.toThrow(new FileError(`load: ${root}: it is a folder`));
  });
});

describe('save', () => {
  it.each(['npz', 'safetensors'])('keeps a tensor named __proto__ in %s', async (format) => {
    const path = join(newFolder(), `a.${format}`);
    await save(path, { ['__proto__']: matrix.cast('f16') });
    const loaded = await loadAll(path);
    expect(Object.keys(loaded)).toEqual(['__proto__']);
    expect(await plain(Object.values(loaded)[0])).toEqual({ ...(await plain(matrix)), dtype: 'f16' });
  });

  it('writes through a link and keeps permissions', async () => {
    const [target, link] = ['target.npy', 'link.npy'].map((name) => join(root, name));
    fs.writeFileSync(target, 'old', { mode: 0o600 });
    fs.symlinkSync(target, link);
    await save(link, matrix);
    expect([fs.lstatSync(link).isSymbolicLink(), fs.statSync(target).mode & 0o777]).toEqual([true, 0o600]);
    expect((await load(target)).shape).toEqual([2, 3]);
  });

  it('leaves the old file, and nothing else, when it fails part of the way', async () => {
    const folder = newFolder();
    const path = join(folder, 'a.npz');
    fs.writeFileSync(path, 'old');
    await expect(save(path, { matrix, brain: matrix.cast('bf16') })).rejects.toThrow(/a\.npz.*NumPy has no bf16/);
    const fillDisk = async (sink) => {
      await sink(new Uint8Array(100));
      throw Object.assign(new Error('write failed'), { code: 'ENOSPC' });
    };
    await expect(nodeAccess.replace(path, fillDisk)).rejects.toThrow('the disk is full');
    expect([fs.readdirSync(folder), fs.readFileSync(path, 'utf8')]).toEqual([['a.npz'], 'old']);
  });

  it('refuses a name that gives no format, and values that are no tensors', async () => {
    await expect(save(join(root, 'a.bin'), matrix)).rejects.toThrow(/\.npy, \.npz or \.safetensors/);
    await expect(save(join(root, 'a.npz'), { a: [1] })).rejects.toThrow(/"a" is not a tensor/);
  });
});

import { constants, promises as fs } from 'node:fs';
import { dirname, join, resolve, sep } from 'node:path';
import { fileURLToPath } from 'node:url';
import { FileError, messageOf, RidgepointError } from '../core/errors.ts';
import { type ByteSink, TRUNCATED } from '../formats/bytes.ts';
import { type FileAccess, type FileLocation, type OpenFile, outsideFolder, partsInsideFolder } from './access.ts';
import { webAccess } from './web-access.ts';

const CAUSES: Readonly<Record<string, string>> = {
  ENOENT: 'no such file or folder',
  ENOTDIR: 'part of the path is not a folder',
  EACCES: 'permission denied',
  EPERM: 'permission denied',
  EROFS: 'the file system is read-only',
  ENOSPC: 'the disk is full',
  EDQUOT: 'the disk quota is used up',
  EFBIG: 'the file is larger than the system allows',
};
const PERMISSION_BITS = 0o777;

async function onDisk<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (cause) {
    if (cause instanceof RidgepointError) throw cause;
    throw new FileError(CAUSES[(cause as NodeJS.ErrnoException).code ?? ''] ?? messageOf(cause), { cause });
  }
}

function unlessMissing(error: NodeJS.ErrnoException): undefined {
  if (error.code !== 'ENOENT') throw error;
}

function notAFile(isFolder: boolean): FileError {
  return new FileError(isFolder ? 'it is a folder' : 'it is not a regular file');
}

async function openBeside(path: string, relativePath: string): Promise<OpenFile> {
  const folder = await fs.realpath(dirname(path));
  const target = await fs.realpath(join(folder, ...partsInsideFolder(relativePath)));
  // Download caches link a model and its data into one store, so the folder that really holds the model counts too.
  const folders = [folder, dirname(await fs.realpath(path))];
  if (!folders.some((inside) => target.startsWith(join(inside, sep)))) throw outsideFolder();
  return openPath(target);
}

async function openPath(path: string): Promise<OpenFile> {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const handle = await fs.open(path, constants.O_RDONLY | constants.O_NONBLOCK);
  const status = await handle.stat();
  if (!status.isFile()) {
    await handle.close();
    throw notAFile(status.isDirectory());
  }
  return {
    size: status.size,
    read: (into, position) =>
      onDisk(async () => {
        for (let filled = 0; filled < into.length; ) {
          const { bytesRead } = await handle.read(into, filled, into.length - filled, position + filled);
          if (bytesRead === 0) throw new FileError(TRUNCATED);
          filled += bytesRead;
        }
      }),
    openBeside: (relativePath) => onDisk(() => openBeside(path, relativePath)),
    close: () => handle.close(),
  };
}

/** The file that `path` stands for, even where it is a link to one that does not exist yet. */
async function followLinks(path: string): Promise<string> {
  const real = await fs.realpath(path).catch(unlessMissing);
  if (real) return real;
  const target = await fs.readlink(path).catch(unlessMissing);
  return target ? followLinks(resolve(await fs.realpath(dirname(path)), target)) : path;
}

/** Writes beside the target, flushes, then renames: a reader or a crash sees the old file or the new, never a part. */
async function replacePath(given: string, produce: (sink: ByteSink) => Promise<void>): Promise<void> {
  const path = await followLinks(given);
  const old = await fs.stat(path).catch(unlessMissing);
  if (old && !old.isFile()) throw notAFile(old.isDirectory());
  // A rename would go through even where the owner made the file read-only.
  if (old) await fs.access(path, constants.W_OK);
  const temporary = join(dirname(path), `.ridgepoint-${crypto.randomUUID()}.tmp`);
  const handle = await fs.open(temporary, 'wx', old && old.mode & PERMISSION_BITS);
  try {
    try {
      if (old) await handle.chmod(old.mode & PERMISSION_BITS);
      await produce(async (bytes) => {
        for (let sent = 0; sent < bytes.length; ) sent += (await handle.write(bytes, sent)).bytesWritten;
      });
      await handle.sync();
    } finally {
      await handle.close();
    }
    await fs.rename(temporary, path);
  } catch (error) {
    await fs.rm(temporary, { force: true });
    throw error;
  }
}

function isRemote(location: FileLocation): boolean {
  return location instanceof URL && location.protocol !== 'file:';
}

function pathOf(location: FileLocation): string {
  return resolve(location instanceof URL ? fileURLToPath(location) : location);
}

/** A string is always a path, so that text from elsewhere never opens a connection. Only a URL object is fetched. */
export const nodeAccess: FileAccess = {
  open: (location, maxBytes) =>
    isRemote(location) ? webAccess.open(location, maxBytes) : onDisk(() => openPath(pathOf(location))),
  replace: (location, produce) =>
    isRemote(location) ? webAccess.replace(location, produce) : onDisk(() => replacePath(pathOf(location), produce)),
};

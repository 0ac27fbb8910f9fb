import { FileError, messageOf } from '../core/errors.ts';
import { blobSource } from '../formats/bytes.ts';
import { type FileAccess, type FileLocation, type OpenFile, partsInsideFolder } from './access.ts';

/** A download is held whole while it is read, so one that never ends must be stopped somewhere. */
const MAX_DOWNLOAD_BYTES = 2 ** 32;

async function download(url: URL, maxBytes: number): Promise<Blob> {
  const response = await fetch(url);
  const chunks = response.body?.getReader();
  try {
    if (!response.ok) throw new FileError(`the server answered ${response.status}`);
    const parts: Blob[] = [];
    let size = 0;
    for (let next = await chunks?.read(); next?.value; next = await chunks?.read()) {
      size += next.value.length;
      if (size > maxBytes) throw new FileError(`the download is over the limit of ${maxBytes} bytes`);
      parts.push(new Blob([next.value]));
    }
    return new Blob(parts);
  } finally {
    await chunks?.cancel();
  }
}

async function open(location: FileLocation, maxBytes: number = MAX_DOWNLOAD_BYTES): Promise<OpenFile> {
  try {
    const url = new URL(location, globalThis.location?.href);
    return {
      ...blobSource(await download(url, maxBytes)),
      openBeside: async (path) => open(new URL(partsInsideFolder(path).map(encodeURIComponent).join('/'), url)),
    };
  } catch (cause) {
    if (cause instanceof FileError) throw cause;
    throw new FileError(`the download failed (${messageOf((cause as Error).cause ?? cause)})`, { cause });
  }
}

/** Reads with `fetch`, and cannot write. */
export const webAccess: FileAccess = {
  open,
  replace: () => Promise.reject(new FileError('only local files can be written: use toBytes() for their content')),
};

/** The cache as files in a folder. */
import { promises as fs } from 'node:fs';
import { join } from 'node:path';
import type { CacheStore } from '../devices/platform.ts';

/** The version is in the name, so that releases with other formats leave each other's files alone. */
const OWN_FILE = /^tuning-v1-[\w-]+\.(json|part)$/;
/** A part older than this was left by a process that died while writing. */
const ABANDONED_MS = 60_000;
const MAX_FILE_BYTES = 32 * 2 ** 20;

export function folderStore(folder: string): CacheStore {
  const list = async (): Promise<string[]> =>
    (await fs.readdir(folder).catch(() => [])).filter((name) => OWN_FILE.test(name));

  async function readOne(name: string): Promise<string> {
    const path = join(folder, name);
    const stats = await fs.stat(path);
    return stats.isFile() && stats.size <= MAX_FILE_BYTES ? fs.readFile(path, 'utf8') : '';
  }

  async function read(attempts = 5): Promise<Map<string, string>> {
    const names = (await list()).filter((name) => name.endsWith('.json'));
    const results = await Promise.allSettled(names.map(readOne));
    // A file that vanished was merged into a newer one, which listing again finds.
    if (attempts > 1 && results.some((result) => result.status === 'rejected' && result.reason.code === 'ENOENT'))
      return read(attempts - 1);
    return new Map(
      results.flatMap((result, index) => (result.status === 'fulfilled' ? [[names[index], result.value]] : [])),
    );
  }

  async function add(text: string): Promise<string> {
    const stem = `tuning-v1-${crypto.randomUUID()}`;
    const part = join(folder, `${stem}.part`);
    await fs.mkdir(folder, { recursive: true });
    try {
      await fs.writeFile(part, text, { flag: 'wx' });
      await fs.rename(part, join(folder, `${stem}.json`));
    } finally {
      await fs.rm(part, { force: true });
    }
    return `${stem}.json`;
  }

  async function remove(names: readonly string[]): Promise<void> {
    const abandoned: string[] = [];
    for (const name of (await list()).filter((other) => other.endsWith('.part'))) {
      const stats = await fs.stat(join(folder, name)).catch(() => undefined);
      if (stats && Date.now() - stats.mtimeMs > ABANDONED_MS) abandoned.push(name);
    }
    await Promise.all([...names, ...abandoned].map((name) => fs.rm(join(folder, name), { force: true })));
  }

  return { read, add, remove };
}

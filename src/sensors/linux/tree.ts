/** The files under /proc and /sys, or a recording of them. */
import { readFileSync } from 'node:fs';
import { readdir, readFile } from 'node:fs/promises';
import { Absent, derive, type Reading } from '../reading.ts';

function absence(path: string, error: unknown): Absent {
  const { code } = error as NodeJS.ErrnoException;
  if (code === 'ENOENT') return new Absent(`there is no ${path}`);
  return new Absent(code === 'EACCES' ? `${path} needs more privileges` : `${path} cannot be read (${code})`);
}

/** The number that `pattern` captures, by default the whole text. */
export function numberIn(text: Reading<string>, pattern = /^(-?\d+)$/): Reading {
  return derive(text, (present) => {
    const match = pattern.exec(present);
    return match ? Number(match[1]) : new Absent('the kernel gave no number for it');
  });
}

export class Tree {
  readonly #root: string;

  constructor(root: string) {
    this.#root = root;
  }

  /** For the kernel's own bookkeeping, which takes microseconds: less than handing the read to a thread would. */
  textNow(path: string): Reading<string> {
    try {
      return readFileSync(this.#root + path, 'utf8').trim();
    } catch (error) {
      return absence(path, error);
    }
  }

  /** For files behind which a driver may wait on a slow bus. */
  text(path: string): Promise<Reading<string>> {
    return readFile(this.#root + path, 'utf8').then(
      (text) => text.trim(),
      (error) => absence(path, error),
    );
  }

  /** `perUnit` of what the file counts make one unit of the result. */
  async number(path: string, perUnit = 1): Promise<Reading> {
    return derive(numberIn(await this.text(path)), (value) => value / perUnit);
  }

  /** The paths of a folder's entries whose names match. */
  async list(folder: string, pattern: RegExp): Promise<string[]> {
    const names = await readdir(this.#root + folder).catch(() => []);
    return names
      .filter((name) => pattern.test(name))
      .sort()
      .map((name) => `${folder}/${name}`);
  }
}

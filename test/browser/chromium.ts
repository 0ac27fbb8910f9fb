import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';

export const executablePath = process.env.PATH?.split(delimiter)
  .map((folder) => join(folder, 'chromium'))
  .find(existsSync);
if (!executablePath) console.warn('Skipping browser tests: there is no chromium on the PATH.');

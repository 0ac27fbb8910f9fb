/** Runs the built package in a child process, as a user would. `npm test` builds it first. */
import { execFile } from 'node:child_process';

export function node(...args: string[]): Promise<{ code: number; stdout: string; stderr: string }> {
  return new Promise((resolve) => {
    execFile(process.execPath, args, (error, stdout, stderr) =>
      resolve({ code: error ? Number(error.code ?? -1) : 0, stdout, stderr }),
    );
  });
}

export const ridgepoint = (...args: string[]) => node('dist/cli.js', ...args);

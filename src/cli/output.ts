/** How every command prints. Data goes to stdout; progress and errors go to stderr. */
import Table from 'cli-table3';

type Cell = string | number;

const ERASE_LINE = '\r\x1b[K';
let showsProgress = false;

/** Text from a file, driver or peer, made unable to move the cursor or restyle the terminal. */
export function oneLine(text: string): string {
  return text.replace(/[\p{Cc}\p{Bidi_Control}]+/gu, ' ').trim();
}

/** Replaces the last progress line. It shows only on a terminal. */
export function progress(text: string): void {
  if (!process.stderr.isTTY) return;
  process.stderr.write(ERASE_LINE + oneLine(text).slice(0, (process.stderr.columns || 80) - 1));
  showsProgress = true;
}

export function clearProgress(): void {
  if (showsProgress) process.stderr.write(ERASE_LINE);
  showsProgress = false;
}

export function print(text: string): void {
  clearProgress();
  process.stdout.write(`${text}\n`);
}

/** Prints `data` as JSON under `--json`, and otherwise as `describe` words it. */
export function report<T>(options: { readonly json?: boolean }, data: T, describe: (data: T) => string): void {
  print(options.json ? JSON.stringify(data, undefined, 2) : describe(data));
}

/** Columns in which every cell starts with a digit are aligned to the right. */
export function table(head: readonly string[], rows: readonly (readonly Cell[])[]): string {
  const cells = rows.map((row) => row.map((cell) => oneLine(String(cell))));
  const drawn = new Table({
    head: [...head],
    colAligns: head.map((_, column) => (cells.every((row) => /^(\d|-?$)/.test(row[column])) ? 'right' : 'left')),
    style: { head: [], border: [], compact: true },
  });
  drawn.push(...cells);
  return drawn.toString();
}

/** Three significant digits, never in exponent form. */
export function figure(value: number): string {
  return value.toLocaleString('en-US', { maximumSignificantDigits: 3 });
}

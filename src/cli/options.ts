/** Options and argument parsers that commands share. */
import { InvalidArgumentError, Option } from 'commander';
import { createRuntime, type Options, type Ridgepoint } from '../node.ts';

export interface CommonOptions {
  readonly json?: boolean;
  readonly device?: readonly string[];
}

export function jsonOption(): Option {
  return new Option('--json', 'print JSON');
}

export function deviceOption(): Option {
  return new Option('--device <id>', 'use only this device or kind, such as cpu or cuda:0; may be repeated').argParser(
    (ids: string, earlier: string[] = []) => [...earlier, ...ids.split(',')],
  );
}

export function parseInteger(text: string): number {
  if (!/^-?\d+$/.test(text)) throw new InvalidArgumentError('It must be a whole number.');
  return Number(text);
}

/** Runs `use` on a runtime limited to `--device`, and closes that afterwards. */
export async function withRuntime<T>(
  { device }: CommonOptions,
  use: (api: Ridgepoint) => Promise<T>,
  settings: Options = {},
): Promise<T> {
  const api = createRuntime(device ? { ...settings, devices: [...device] } : settings);
  try {
    return await use(api);
  } finally {
    await api.close();
  }
}

/** Checks on what callers pass, for those whom no type checker has stopped. */
import { ArgumentError } from './errors.ts';

/** By option, what `typeof` has to say of it; `checked later` leaves that to the code that uses it. */
export type OptionTypes = Readonly<Record<string, 'boolean' | 'number' | 'object' | 'function' | 'checked later'>>;

/** Any value, in a few words for a message. */
export function describeValue(value: unknown): string {
  if (typeof value === 'string') return JSON.stringify(value.slice(0, 80));
  if (typeof value === 'bigint') return `${value}n`;
  if (typeof value === 'function') return 'a function';
  if (typeof value !== 'object' || value === null) return String(value);
  const name = value.constructor?.name ?? 'Object';
  return `${/^[AEIO]/.test(name) ? 'an' : 'a'} ${name}`;
}

/** An option that is misspelt or misplaced would otherwise be ignored, and the answer be wrong without a word. */
export function checkOptionTypes<Options extends object | undefined>(
  op: string,
  options: Options,
  types: OptionTypes,
): Options {
  if (options === undefined) return options;
  const refuse = (fault: string): never => {
    throw new ArgumentError(`${op}: ${fault}; the options are { ${Object.keys(types).join(', ')} }`);
  };
  if (Object.prototype.toString.call(options) !== '[object Object]')
    refuse(`expected an object of options, not ${describeValue(options)}`);
  for (const name in options) {
    const value = (options as Record<string, unknown>)[name];
    if (!Object.hasOwn(types, name)) refuse(`unknown option ${name}`);
    const type = types[name];
    if (value !== undefined && type !== 'checked later' && typeof value !== type)
      refuse(`${name} cannot be ${describeValue(value)}`);
  }
  return options;
}

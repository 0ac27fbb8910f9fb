import { describeValue } from '../core/arguments.ts';
import { ArgumentError } from '../core/errors.ts';
import { DEVICE_KINDS, type RemoteOptions } from '../devices/device.ts';
import type { DispatchOptions } from '../dispatch/dispatcher.ts';
import { type FleetOptions, kindOf } from '../dispatch/fleet.ts';
import { checkStrategy, type Strategy } from '../dispatch/strategy.ts';
import type { Precision } from '../graph/step.ts';
import type { TuningOptions } from '../tune/tuner.ts';

export interface Options extends FleetOptions, DispatchOptions, TuningOptions {
  /** `fast` allows TF32 and half-precision products. The default is `full`. */
  readonly precision?: Precision;
}

export type OptionChanges = { readonly [Name in keyof Options]?: Options[Name] | undefined };

export function checkDeviceName(op: string, name: string): string {
  if (typeof name === 'string' && kindOf(name)) return name;
  throw new ArgumentError(
    `${op}: ${describeValue(name)} is no device; use one of ${DEVICE_KINDS.join(', ')}, or an id such as cuda:0`,
  );
}

type Rule = readonly [expectation: string, isValid: (value: unknown) => boolean];

const isPositive = (value: unknown): boolean => typeof value === 'number' && value > 0;
const isRecord = (value: unknown): value is object =>
  typeof value === 'object' && value !== null && !Array.isArray(value);
const oneOf = (...choices: readonly unknown[]): Rule => [
  choices.map((choice) => JSON.stringify(choice)).join(' or '),
  (value) => choices.includes(value),
];
const byDevice = (value: unknown, isValid: Rule[1]): boolean =>
  isRecord(value) && Object.entries(value).every(([id, entry]) => kindOf(id) && isValid(entry));

function hasOnlyFigures(value: unknown): boolean {
  if (typeof value === 'number') return Number.isFinite(value) && value >= 0;
  return (
    typeof value === 'object' &&
    value !== null &&
    Object.keys(value).length > 0 &&
    Object.values(value).every(hasOnlyFigures)
  );
}

const isText = (value: unknown): boolean => typeof value === 'string' && value !== '';

/** A misspelt field must not pass, since the connection would then go without what it asked for. */
function hasOnly(value: unknown, fields: Readonly<Record<string, Rule[1]>>): boolean {
  const isValid = ([name, entry]: [string, unknown]): boolean =>
    Object.hasOwn(fields, name) && (entry === undefined || fields[name](entry));
  return isRecord(value) && Object.entries(value).every(isValid);
}

function isRemote(value: unknown): boolean {
  const fields: Record<keyof RemoteOptions, Rule[1]> = {
    servers: (urls) => (Array.isArray(urls) ? urls.length > 0 && urls.every(isText) : isText(urls)),
    token: isText,
    credentialsFile: isText,
    tls: (files) => hasOnly(files, { caFile: isText, certFile: isText, keyFile: isText }),
    timeoutMs: (ms) => isPositive(ms) && Number(ms) < 2 ** 31,
  };
  return hasOnly(value, fields) && (value as RemoteOptions).servers !== undefined;
}

const RULES: Record<Exclude<keyof Options, 'strategy'>, Rule> = {
  devices: [
    'a list of device ids or kinds',
    (value) => Array.isArray(value) && value.length > 0 && value.every((name) => checkDeviceName('configure', name)),
  ],
  threads: [
    'a whole number from 1 to 1024',
    (value) => Number.isInteger(value) && isPositive(value) && Number(value) <= 1024,
  ],
  memoryLimit: ['a number of bytes, or one per device id', (value) => isPositive(value) || byDevice(value, isPositive)],
  powerBudgetWatts: ['a number above 0', isPositive],
  precision: oneOf('full', 'fast'),
  deterministic: oneOf(true, false),
  tuning: oneOf('auto', 'off'),
  cacheDir: ['a path', isText],
  profiles: ['the figures of a profile, by device id', (value) => byDevice(value, hasOnlyFigures)],
  remote: ['{ servers, token?, credentialsFile?, tls?: { caFile?, certFile?, keyFile? }, timeoutMs? }', isRemote],
};

/** Returns a private copy. An option set to `undefined` goes back to its default. */
export function checkOptions(options: Options): Options {
  if (!isRecord(options))
    throw new ArgumentError(`configure: expected an object of options, not ${describeValue(options)}`);
  for (const [name, value] of Object.entries(options)) {
    if (name !== 'strategy' && !Object.hasOwn(RULES, name)) {
      throw new ArgumentError(
        `configure: unknown option ${name}; the options are strategy, ${Object.keys(RULES).join(', ')}`,
      );
    }
    if (value === undefined) continue;
    if (name === 'strategy') checkStrategy('configure', value as Strategy);
    else if (!RULES[name as keyof typeof RULES][1](value)) {
      // Connection settings may hold a secret, which an error message would carry into logs.
      const found = name === 'remote' ? '' : `, not ${describeValue(value)}`;
      throw new ArgumentError(`configure: ${name} must be ${RULES[name as keyof typeof RULES][0]}${found}`);
    }
  }
  return structuredClone(options);
}

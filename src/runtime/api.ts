/** A runtime as users see it: plain functions, which need no `this`. */
import type { Platform } from '../devices/platform.ts';
import { type TensorFunctions, tensorFunctions } from './functions.ts';
import type { Options } from './options.ts';
import { Runtime } from './runtime.ts';
import { scope } from './scope.ts';

export interface RuntimeFunctions extends TensorFunctions {
  /** Changes the given options and keeps the rest. `undefined` restores an option's default. */
  configure(options: Options): void;
  /** Runs a synchronous function, and disposes the tensors that it made but did not return. */
  scope<Result>(work: () => Result): Result;
  /** Frees the devices and threads. Tensors stay readable, and the next use opens the devices again. */
  close(): Promise<void>;
}

export function runtimeFunctions(runtime: Runtime): RuntimeFunctions {
  return {
    ...tensorFunctions(runtime.engine),
    configure: (options) => runtime.configure(options),
    scope,
    close: () => runtime.engine.close(),
  };
}

export function createRuntimeOn(platform: Platform, options: Options = {}): RuntimeFunctions {
  return runtimeFunctions(new Runtime(platform, {}, options));
}

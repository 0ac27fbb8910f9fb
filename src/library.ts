/** The whole API over one platform. Each entry point supplies its platform and nothing else. */
import type { Platform } from './devices/platform.ts';
import { type RuntimeFunctions, runtimeFunctions } from './runtime/api.ts';
import type { Options } from './runtime/options.ts';
import { Runtime } from './runtime/runtime.ts';

/** A runtime with devices, options and measurements of its own. */
export interface Ridgepoint extends RuntimeFunctions {}

export function assemble(platform: Platform, defaults: Options, options: Options): Ridgepoint {
  const runtime = new Runtime(platform, defaults, options);
  return { ...runtimeFunctions(runtime) };
}

import { browserPlatform } from './browser-platform.ts';
import { webAccess } from './files/web-access.ts';
import { assemble, type Ridgepoint } from './library.ts';
import type { Options } from './runtime/options.ts';
import type { OpenSensors } from './sensors/sensors.ts';

export * from './public.ts';

const openSensors: OpenSensors = async () => (await import('./sensors/browser.ts')).openBrowserSensors();

/** Another runtime, with the same functions as the default one. Tensors belong to the runtime that made them. */
export function createRuntime(options: Options = {}): Ridgepoint {
  return assemble(browserPlatform, webAccess, openSensors, {}, options);
}

// biome-ignore format: one line per group of the reference
export const {
  tensor, zeros, ones, full, arange, eye, rand, randn,
  where, concat, stack, ready, plan, scope,
  load, loadAll, save, toBytes, loadOnnx,
  tune, tuningResults, exportTuning, importTuning, clearTuning,
  analyze, crossovers,
  devices, environment, stats, benchmark, recommendPowerState,
  on, eventHistory, sensorHistory, exportTrace, exportMetrics,
  configure, close,
}: Ridgepoint = createRuntime();

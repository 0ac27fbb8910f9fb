/** The whole API over one platform. Each entry point supplies its platform, its way to files and its sensors. */
import type { Platform } from './devices/platform.ts';
import type { FileAccess } from './files/access.ts';
import { type FileFunctions, fileFunctions } from './files/file-functions.ts';
import { type MonitorFunctions, monitorFunctions } from './monitor/monitor-functions.ts';
import { type OnnxFunctions, onnxFunctions } from './onnx/onnx-functions.ts';
import { type RuntimeFunctions, runtimeFunctions } from './runtime/api.ts';
import type { Options } from './runtime/options.ts';
import { Runtime } from './runtime/runtime.ts';
import type { OpenSensors } from './sensors/sensors.ts';

/** A runtime with devices, options and measurements of its own. */
export interface Ridgepoint extends RuntimeFunctions, FileFunctions, OnnxFunctions, MonitorFunctions {}

export function assemble(
  platform: Platform,
  access: FileAccess,
  openSensors: OpenSensors,
  defaults: Options,
  options: Options,
): Ridgepoint {
  const runtime = new Runtime(platform, defaults, options);
  return {
    ...runtimeFunctions(runtime),
    ...fileFunctions(runtime, access),
    ...onnxFunctions(runtime, access),
    ...monitorFunctions(runtime, openSensors),
  };
}

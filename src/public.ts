/** The classes and types that every entry point exports. */
export type { ArrayOf, DType } from './core/dtype.ts';
export {
  AbortError,
  ArgumentError,
  DataLostError,
  DeviceError,
  DeviceLostError,
  DeviceUnavailableError,
  DisposedError,
  DTypeError,
  FileError,
  IndexError,
  ModelError,
  OutOfMemoryError,
  RidgepointError,
  ShapeError,
} from './core/errors.ts';
export type { Crossover } from './dispatch/crossovers.ts';
export type { Alternative, ExplainedStep, Explanation } from './dispatch/explanation.ts';
export type { Strategy, Weights } from './dispatch/strategy.ts';
export type { FileSource } from './files/access.ts';
export type { LoadOptions } from './files/file-functions.ts';
export type { FileFormat } from './formats/names.ts';
export type { Ridgepoint } from './library.ts';
export type { BenchmarkOptions, BenchmarkResult } from './monitor/benchmark.ts';
export type { DeviceDescription, PowerAdvice, PowerTarget } from './monitor/devices.ts';
export type { Environment } from './monitor/environment.ts';
export type { EventType, RuntimeEvent } from './monitor/events.ts';
export type { SensorSample } from './monitor/sampler.ts';
export type { Stats } from './monitor/stats.ts';
export type { ModelPort } from './onnx/graph.ts';
export type { Model, ModelInputs } from './onnx/model.ts';
export type { Analysis } from './runtime/analysis.ts';
export type { TensorValues } from './runtime/arrays.ts';
export type { ReadOptions, WaitOptions } from './runtime/handle.ts';
export type { Options } from './runtime/options.ts';
export { type ConvOptions, type LayerNormOptions, Tensor, type TopKOptions } from './runtime/tensor.ts';
export type { ImportedTuning, TunedStep, TuneOptions, TuneProgress } from './runtime/tuning.ts';
export type { Profile } from './tune/profile.ts';

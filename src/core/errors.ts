/** The base of every error that Ridgepoint throws. Match on `code` or on the subclass, never on the message. */
export abstract class RidgepointError extends Error {
  abstract readonly code: string;
}

export class ShapeError extends RidgepointError {
  override readonly name = 'ShapeError';
  readonly code = 'SHAPE';
}

export class DTypeError extends RidgepointError {
  override readonly name = 'DTypeError';
  readonly code = 'DTYPE';
}

export class ArgumentError extends RidgepointError {
  override readonly name = 'ArgumentError';
  readonly code = 'ARGUMENT';
}

export class IndexError extends RidgepointError {
  override readonly name = 'IndexError';
  readonly code = 'INDEX';
}

export class DisposedError extends RidgepointError {
  override readonly name = 'DisposedError';
  readonly code = 'DISPOSED';
}

export class AbortError extends RidgepointError {
  override readonly name = 'AbortError';
  readonly code = 'ABORTED';
}

export class FileError extends RidgepointError {
  override readonly name = 'FileError';
  readonly code = 'FILE';
}

export class ModelError extends RidgepointError {
  override readonly name = 'ModelError';
  readonly code = 'MODEL';
}

export class OutOfMemoryError extends RidgepointError {
  override readonly name = 'OutOfMemoryError';
  readonly code = 'OUT_OF_MEMORY';
}

/** The device, its driver or its package is missing, or none of the allowed devices can run the work. */
export class DeviceUnavailableError extends RidgepointError {
  override readonly name = 'DeviceUnavailableError';
  readonly code = 'DEVICE_UNAVAILABLE';
}

/** One call to a device failed. The device and its buffers are still good. */
export class DeviceError extends RidgepointError {
  override readonly name = 'DeviceError';
  readonly code = 'DEVICE';
}

/** The device is gone, and so is every buffer on it. */
export class DeviceLostError extends RidgepointError {
  override readonly name = 'DeviceLostError';
  readonly code = 'DEVICE_LOST';
}

/** The only copy of a tensor was on a device that was lost. */
export class DataLostError extends RidgepointError {
  override readonly name = 'DataLostError';
  readonly code = 'DATA_LOST';
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Every copy between memories goes through here, to be counted and to have its failure laid at the right door. */
import { copyInChunks, type HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, attempt } from '../core/pacing.ts';
import type { Device } from '../devices/device.ts';
import type { Block } from './space.ts';

const culprits = new WeakMap<object, Device>();

/** The device whose transfer or allocation raised this error, if one did. */
export function culpritOf(error: unknown): Device | undefined {
  return error instanceof Error ? culprits.get(error) : undefined;
}

export function onDevice<T>(device: Device, call: () => Awaitable<T>): Awaitable<T> {
  return attempt(call, (error) => {
    if (error instanceof Error) culprits.set(error, device);
    throw error;
  });
}

export class Traffic {
  uploadedBytes = 0;
  downloadedBytes = 0;
  /** Uploads that an earlier copy made needless, and about how long they would have taken. */
  savedBytes = 0;
  savedMs = 0;

  upload(source: HostBuffer, { space, buffer }: Block): Awaitable<void> {
    const device = space.device as Device;
    this.uploadedBytes += source.byteLength;
    return onDevice(device, () => device.write(buffer, source));
  }

  download({ space, buffer }: Block, target: HostBuffer): Awaitable<void> {
    const device = space.device as Device;
    this.downloadedBytes += target.byteLength;
    return onDevice(device, () => device.read(buffer, target));
  }

  /** A device that shares host memory copies on all its threads. */
  copyOnHost(source: HostBuffer, target: HostBuffer, device: Device | undefined): Awaitable<void> {
    if (device) return onDevice(device, () => device.read(source, target));
    return copyInChunks(source, target);
  }
}

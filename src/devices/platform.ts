import type { HostAllocator } from '../core/host-buffer.ts';
import type { DeviceKind, OpenDevices } from './device.ts';

/** What differs between Node and a browser. Tests pass their own, to wrap or simulate devices. */
export interface Platform {
  readonly allocateHost: HostAllocator;
  /** Memory for an array that the caller will own: exactly this long, and not necessarily zeroed. */
  readonly allocateResult: (byteLength: number) => ArrayBuffer;
  readonly backends: Readonly<Partial<Record<DeviceKind, OpenDevices>>>;
}

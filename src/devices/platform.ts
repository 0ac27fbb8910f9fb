import type { HostAllocator } from '../core/host-buffer.ts';
import type { Step } from '../graph/step.ts';
import type { DeviceKind, OpenDevices, OpenOptions } from './device.ts';

/** A set of texts that are written whole and never changed, which lets processes share it with no lock. */
export interface CacheStore {
  /** Every text, by name. */
  read(): Promise<Map<string, string>>;
  /** Adds one atomically, and returns its name. */
  add(text: string): Promise<string>;
  remove(names: readonly string[]): Promise<void>;
}

/** What differs between Node and a browser. Tests pass their own, to wrap or simulate devices. */
export interface Platform {
  readonly allocateHost: HostAllocator;
  /** Memory for an array that the caller will own: exactly this long, and not necessarily zeroed. */
  readonly allocateResult: (byteLength: number) => ArrayBuffer;
  /** Without one, nothing is remembered between runs. */
  readonly openCache?: (cacheDir: string | undefined) => CacheStore | undefined;
  /** A look that costs microseconds: false where such a device cannot be here, so that nothing counts on opening one. */
  readonly mayHave?: (kind: DeviceKind, options: OpenOptions) => boolean;
  /** False for a step that such a device would refuse, so that it is not opened in vain. */
  readonly mayTake?: (kind: DeviceKind, step: Step) => boolean;
  readonly backends: Readonly<Partial<Record<DeviceKind, OpenDevices>>>;
}

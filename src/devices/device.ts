/** The interface between the runtime and hardware. A device knows steps and buffers, and nothing of tensors. */
import type { DType } from '../core/dtype.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import type { Awaitable } from '../core/pacing.ts';
import type { Step } from '../graph/step.ts';
import type { Candidate, Form } from '../kernels/program.ts';

export const DEVICE_KINDS = ['cpu', 'wasm', 'cuda', 'webgpu', 'opencl', 'coreml', 'remote'] as const;
export type DeviceKind = (typeof DEVICE_KINDS)[number];

/** Each device extends this with its own handle. */
export interface DeviceBuffer {
  readonly byteLength: number;
}

/** A compiled candidate. Each device extends this with its own code. */
export interface Routine {
  readonly forms: readonly Form<Routine>[];
  /** Bytes of each scratch buffer. */
  readonly scratch: readonly number[];
  /** On the host, the most threads that it keeps busy. */
  readonly threads?: number;
}

/** Facts read from the driver or processor, for people. `null` where it does not say. */
export interface Hardware {
  readonly computeUnits: number | null;
  readonly clockMHz: number | null;
  readonly cacheBytes: Readonly<Partial<Record<'l1' | 'l2' | 'l3' | 'shared', number>>>;
  readonly vectorBytes: number | null;
  readonly subgroupSize: number | null;
  readonly maxWorkgroupSize: number | null;
  /** Input precision and [m, n, k] tile of each tensor-core product. */
  readonly tensorCores: readonly { readonly precision: string; readonly tile: readonly number[] }[];
  readonly features: readonly string[];
  /** Deviations from IEEE arithmetic that a probe found. */
  readonly deviations: readonly string[];
}

export const UNKNOWN_HARDWARE: Hardware = {
  computeUnits: null,
  clockMHz: null,
  cacheBytes: {},
  vectorBytes: null,
  subgroupSize: null,
  maxWorkgroupSize: null,
  tensorCores: [],
  features: [],
  deviations: [],
};

export interface DeviceInfo {
  readonly id: string;
  readonly kind: DeviceKind;
  readonly name: string;
  /** Driver or engine version, instruction set and thread count: whatever makes old timings stale when it changes. */
  readonly driver: string;
  /** The chip that does the work: `host`, or a card's model, spelt alike under each API. See `shareChip`. */
  readonly chip: string;
  /** The PCI address, such as `0000:3b:00.0`, by which sensors find the card. */
  readonly pciBusId?: string;
  /** Emulated on the CPU: used only when named. */
  readonly software: boolean;
  /** Its buffers are `HostBuffer`s, and it takes any `HostBuffer` as one, so nothing is ever uploaded to it. */
  readonly sharesHostMemory: boolean;
  readonly memoryBytes: number;
  readonly maxBufferBytes: number;
  readonly hardware: Hardware;
}

/** A copy takes `latencyMs`, plus its bytes over the rate. */
export interface Link {
  readonly latencyMs: number;
  readonly bytesPerSecond: number;
}

/** A device's peaks and costs. */
export interface Figures {
  /** How the figures were got. */
  readonly basis: string;
  /** The best rate of a square product. */
  readonly flopsPerSecond: Readonly<Partial<Record<DType, number>> & { f32: number }>;
  /** The rate of a copy, reads and writes added, by the bytes that it touches, smallest first. */
  readonly bandwidth: readonly { readonly bytes: number; readonly bytesPerSecond: number }[];
  /** One more tiny launch in a queue, and the further wait for the queue to report that it is done. */
  readonly launchMs: number;
  readonly finishMs: number;
  readonly upload: Link;
  readonly download: Link;
}

/** The way to a device on another machine, as measured lately, and what that machine says of itself. */
export interface NetworkReading {
  /** Of a round trip. */
  readonly latencyMs: number;
  readonly uploadBytesPerSecond: number;
  readonly downloadBytesPerSecond: number;
  /** The share of recent requests that got no answer. */
  readonly lostShare: number;
  readonly quality: 'excellent' | 'good' | 'fair' | 'poor' | 'unavailable';
  readonly worker: {
    /** The share of recent time that it spent on all its clients' steps, and on those of clients other than this one. */
    readonly load: number;
    readonly othersLoad: number;
    /** Requests that it has yet to answer. */
    readonly queued: number;
    /** Of its hottest chip. */
    readonly thermal: 'normal' | 'elevated' | 'critical' | 'unknown';
    readonly celsius: number | null;
  };
}

/**
 * Calls take effect in order: once `write` or `launch` has returned (or its promise has resolved), later calls on this
 * device see its result, and its buffers may be freed or reused on this device. A GPU may only have queued the work.
 * Calls from several evaluations may be in flight at once. None holds the event loop for more than a few milliseconds.
 *
 * Failures are `OutOfMemoryError`, `DeviceError` or `DeviceLostError`. The failure of queued work is reported by
 * every `read` or `finish` that could see its output.
 */
export interface Device<Buffer extends DeviceBuffer = DeviceBuffer, Code extends Routine = Routine> {
  readonly info: DeviceInfo;

  /**
   * Every legal way to run the step here, lazily, and none if there is none. The first is the default: a good guess
   * whose order of summation does not depend on the thread count. The rest follow with the most promising first.
   */
  candidates(step: Step): Iterable<Candidate>;

  /** `candidate` is an object that `candidates(step)` yielded. Compiled code is freed once no routine refers to it. */
  compile(step: Step, candidate: Candidate): Awaitable<Code>;

  /** Uninitialised, and never empty. The runtime pools buffers, so one may be larger than the data in it. */
  allocate(byteLength: number): Awaitable<Buffer>;

  free(buffer: Buffer): void;

  /** Copies all of `source` to the start of `buffer`. */
  write(buffer: Buffer, source: HostBuffer): Awaitable<void>;

  /** Fills `target` from the start of `buffer`. */
  read(buffer: Buffer, target: HostBuffer): Awaitable<void>;

  /**
   * `buffers` are [output, ...step inputs, ...forms, ...scratch]. Both lists stay unchanged until the call settles.
   * `onTimed` gets the time that the device spent on this launch alone, at the latest when a later `finish` settles.
   */
  launch(
    routine: Code,
    buffers: readonly Buffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Awaitable<void>;

  /** Copies between host spans at once, on several threads, where the device has them. */
  copyHost?(target: HostBuffer, source: HostBuffer): void;

  /** For a device that measures itself: the latest figures, which take the place of the runtime's probes. */
  figures?(): Figures;

  network?(): NetworkReading;

  /** Waits for the work queued so far. */
  finish(): Awaitable<void>;

  close(): Awaitable<void>;
}

/** How to reach other machines' devices. Nothing connects unless this is set. */
export interface RemoteOptions {
  /** NATS server URLs. */
  readonly servers: string | readonly string[];
  readonly token?: string;
  /** The path of a NATS credentials file. */
  readonly credentialsFile?: string;
  /** Paths of PEM files. */
  readonly tls?: { readonly caFile?: string; readonly certFile?: string; readonly keyFile?: string };
  /** A worker that stays silent for this long is lost. The default is 10,000. */
  readonly timeoutMs?: number;
}

/** For a kind whose devices come and go. The same object is passed at each opening, until its signal aborts. */
export interface Arrivals {
  /** Hands over a device that appeared after the opening. It replaces an earlier one with its id. */
  add(device: Device): void;
  readonly signal: AbortSignal;
}

export interface OpenOptions {
  /** Ids or kinds to choose among. By default, every device that is not emulated in software. */
  readonly devices?: readonly string[];
  /** Fixes the device and the order of summation, so that one machine always gives the same bits. */
  readonly deterministic?: boolean;
  readonly remote?: RemoteOptions;
  /** The most CPU threads to compute on; by default, as many as the process may use. */
  readonly threads?: number;
  /** A folder for what a device has to remember between processes. It may be missing or read-only. */
  readonly cacheDir?: string;
}

/** Opens the devices of one kind, or throws a `DeviceUnavailableError` that says what is missing. */
export type OpenDevices = (options: OpenOptions, arrivals?: Arrivals) => Awaitable<readonly Device[]>;

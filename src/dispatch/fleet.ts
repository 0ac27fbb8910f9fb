/** The devices of one runtime: which are open, which could be, and which have failed. */
import { DeviceLostError, DeviceUnavailableError, messageOf } from '../core/errors.ts';
import { type Awaitable, attempt } from '../core/pacing.ts';
import { type Arrivals, DEVICE_KINDS, type Device, type DeviceKind, type OpenOptions } from '../devices/device.ts';
import type { Platform } from '../devices/platform.ts';
import type { Step } from '../graph/step.ts';
import type { Memory } from '../memory/memory.ts';
import type { Knowledge } from '../tune/knowledge.ts';
import type { Profile } from '../tune/profile.ts';
import { Seat } from './seat.ts';

export interface FleetOptions extends OpenOptions {
  /** The most bytes to hold on each device, the host (`cpu`) included, or a limit per device id. */
  readonly memoryLimit?: number | Readonly<Record<string, number>>;
  /** Figures to use in place of measured ones, by device id. */
  readonly profiles?: Readonly<Record<string, Partial<Profile>>>;
}

export interface DeviceEvent {
  readonly type: 'deviceOpened' | 'deviceQuarantined' | 'deviceLost' | 'deviceRestored';
  readonly device: string;
  readonly reason: string | null;
  /** How long until it is tried again. */
  readonly retryMs: number | null;
}

interface FleetHooks {
  report(event: DeviceEvent): void;
  /** New seats have joined. */
  seated(): void;
}

/** One kind of device, which is opened as a whole. */
export class Backend {
  readonly kind: DeviceKind;
  opening: Promise<void> | undefined = undefined;
  /** Why the last opening failed. */
  absence: string | undefined = undefined;
  /** When it may be opened next; infinite once it is open or known to be absent. */
  retryAt = 0;
  losses = 0;
  /** The time that evaluations have lost because it was closed. */
  rentMs = 0;

  constructor(kind: DeviceKind) {
    this.kind = kind;
  }
}

const FIRST_BACK_OFF_MS = 1000;
const LONGEST_BACK_OFF_MS = 60_000;

const backOffMs = (failures: number): number => Math.min(FIRST_BACK_OFF_MS * 2 ** (failures - 1), LONGEST_BACK_OFF_MS);

export function kindOf(name: string): DeviceKind | undefined {
  return DEVICE_KINDS.find((kind) => name === kind || name.startsWith(`${kind}:`));
}

const matches = (name: string, { info }: Device): boolean => name === info.id || name === info.kind;

export class Fleet {
  seats: readonly Seat[] = [];
  readonly backends: readonly Backend[] = DEVICE_KINDS.map((kind) => new Backend(kind));
  /** Changes whenever earlier decisions may no longer hold. */
  epoch = 0;
  /** Whether `start` has nothing left to do. */
  isStarted = false;
  #options: FleetOptions = {};
  #plausible: ReadonlySet<DeviceKind> = new Set();
  #listening: { readonly arrivals: Arrivals; readonly controller: AbortController } | undefined;
  readonly #platform: Platform;
  readonly #memory: Memory;
  readonly #knowledge: Knowledge;
  readonly #hooks: FleetHooks;

  constructor(platform: Platform, memory: Memory, knowledge: Knowledge, hooks: FleetHooks) {
    this.#platform = platform;
    this.#memory = memory;
    this.#knowledge = knowledge;
    this.#hooks = hooks;
  }

  configure(options: FleetOptions): void {
    this.#options = options;
    this.isStarted = false;
    this.epoch++;
    this.#memory.host.limitBytes = this.#limitOf('cpu');
    for (const seat of this.seats) this.#apply(seat);
  }

  /** Opens the named devices, or else the host's own. */
  async start(): Promise<void> {
    const options = this.#options;
    this.#plausible = new Set(DEVICE_KINDS.filter((kind) => this.#platform.mayHave?.(kind, options) ?? true));
    if (options.devices) {
      await Promise.all(options.devices.map((name) => this.require(name)));
    } else {
      for (const kind of ['cpu', 'wasm'] as const)
        if (!this.seats.some(({ device }) => device.info.chip === 'host')) await this.open(this.backendOf(kind));
      // No estimate can tell what is behind a server, and whoever names one means it to be used.
      if (options.remote) void this.open(this.backendOf('remote'));
    }
    this.isStarted = options === this.#options;
  }

  backendOf(kind: DeviceKind): Backend {
    return this.backends[DEVICE_KINDS.indexOf(kind)];
  }

  find(name: string): Seat | undefined {
    return this.seats.find(({ device }) => matches(name, device));
  }

  /** Opens every device that the options allow and that may be here. */
  async openAll(): Promise<Seat[]> {
    for (const backend of this.closedBackends(performance.now())) await this.open(backend);
    return this.seats.filter((seat) => this.isAllowed(seat));
  }

  /** Whether a device is closed, and not because it was lost a moment ago. */
  isDue(name: string): boolean {
    const { losses, retryAt } = this.backendOf(kindOf(name) as DeviceKind);
    return !this.find(name) && !(losses > 0 && retryAt > performance.now() && retryAt < Infinity);
  }

  async require(name: string): Promise<Seat> {
    const backend = this.backendOf(kindOf(name) as DeviceKind);
    if (!this.find(name)) await this.open(backend);
    const seat = this.find(name);
    if (seat) return seat;
    const found = this.seats.filter(({ device }) => device.info.kind === backend.kind).map(({ id }) => id);
    throw new DeviceUnavailableError(
      `${name} is not available: ${backend.absence ?? `only ${found.join(', ')} could be found`}`,
    );
  }

  isAllowed({ device }: Seat): boolean {
    return this.#options.devices?.some((name) => matches(name, device)) ?? !device.info.software;
  }

  mayTake({ kind }: Backend, step: Step): boolean {
    return this.#platform.mayTake?.(kind, step) ?? true;
  }

  /** Those that may be opened now, and that the options allow. */
  closedBackends(now: number): Backend[] {
    const isAllowed = (kind: DeviceKind): boolean =>
      this.#options.devices?.some((name) => kindOf(name) === kind) ?? this.#plausible.has(kind);
    return this.backends.filter(
      ({ kind, retryAt }) => retryAt <= now && this.#platform.backends[kind] && isAllowed(kind),
    );
  }

  /** Never rejects: a failure is kept as the backend's `absence`. */
  open(backend: Backend, arrived?: Device): Promise<void> {
    backend.opening ??= this.#open(backend, arrived).finally(() => {
      backend.opening = undefined;
      backend.rentMs = 0;
      this.epoch++;
    });
    return backend.opening;
  }

  /** Takes a device that failed out of service for a while. */
  report(seat: Seat, error: unknown): void {
    if (!this.seats.includes(seat)) return;
    this.epoch++;
    const event = { device: seat.id, reason: messageOf(error) };
    if (error instanceof DeviceLostError) {
      const backend = this.backendOf(seat.device.info.kind);
      const retryMs = backOffMs(++backend.losses);
      backend.retryAt = performance.now() + retryMs;
      backend.absence = event.reason;
      void this.#remove(seat);
      // A device that the user named is opened again at the next use.
      if (this.#options.devices?.length === 1) backend.retryAt = 0;
      this.#hooks.report({ type: 'deviceLost', ...event, retryMs });
    } else {
      const retryMs = backOffMs(++seat.failures);
      seat.quarantinedUntil = performance.now() + retryMs;
      this.#hooks.report({ type: 'deviceQuarantined', ...event, retryMs });
    }
  }

  restore(seat: Seat): void {
    seat.failures = 0;
    seat.quarantinedUntil = 0;
    this.epoch++;
    this.#hooks.report({ type: 'deviceRestored', device: seat.id, reason: null, retryMs: null });
  }

  /** Tensors outlive it: what only a device holds moves to the host first. */
  async close(): Promise<void> {
    this.isStarted = false;
    this.#listening?.controller.abort();
    this.#listening = undefined;
    await Promise.all(this.backends.map(({ opening }) => opening));
    for (const seat of this.seats) {
      try {
        await this.#memory.evacuate(seat.space);
      } catch (error) {
        if (!(error instanceof DeviceLostError)) throw error;
      }
      await this.#remove(seat);
    }
    this.#memory.host.trim(0);
    for (const backend of this.backends) backend.retryAt = 0;
  }

  get #arrivals(): Arrivals {
    if (this.#listening) return this.#listening.arrivals;
    const controller = new AbortController();
    const { signal } = controller;
    this.#listening = { controller, arrivals: { signal, add: (device) => void this.#welcome(device, signal) } };
    return this.#listening.arrivals;
  }

  async #welcome(device: Device, signal: AbortSignal): Promise<void> {
    const backend = this.backendOf(device.info.kind);
    while (backend.opening) await backend.opening;
    if (signal.aborted) return closeQuietly(device);
    const earlier = this.find(device.info.id);
    if (earlier && earlier.device !== device) this.report(earlier, new DeviceLostError(`${earlier.id} was replaced`));
    return this.open(backend, device);
  }

  async #open(backend: Backend, arrived?: Device): Promise<void> {
    const start = performance.now();
    try {
      const open = this.#platform.backends[backend.kind];
      if (!open) throw new DeviceUnavailableError(`there is no ${backend.kind} device in this environment`);
      const devices = arrived ? [arrived] : await open(this.#options, this.#arrivals);
      if (devices.length === 0) throw new DeviceUnavailableError(`no ${backend.kind} device was found`);
      const spare = devices.filter((device) => this.find(device.info.id));
      for (const device of spare) if (device !== this.find(device.info.id)?.device) await closeQuietly(device);
      const fresh = devices.filter((device) => !spare.includes(device));
      const seats = fresh.map(
        (device) => new Seat(device, this.#memory.spaceFor(device), this.#knowledge.of(device.info)),
      );
      for (const seat of seats) {
        // A driver may put off its slowest work until the first allocation, which no user's call should wait for.
        if (seat.space.device && this.isAllowed(seat)) seat.device.free(await seat.device.allocate(256));
        seat.openMs = performance.now() - start;
        this.#apply(seat);
      }

      this.seats = [...this.seats, ...seats].sort(
        (a, b) => DEVICE_KINDS.indexOf(a.device.info.kind) - DEVICE_KINDS.indexOf(b.device.info.kind),
      );
      backend.absence = undefined;
      this.#hooks.seated();
      backend.retryAt = Infinity;
      for (const { id } of seats) this.#hooks.report({ type: 'deviceOpened', device: id, reason: null, retryMs: null });
    } catch (error) {
      backend.absence = messageOf(error);
      // What was here once may come back.
      backend.retryAt = backend.losses > 0 ? performance.now() + backOffMs(++backend.losses) : Infinity;
    }
  }

  #remove(seat: Seat): Awaitable<void> {
    this.seats = this.seats.filter((other) => other !== seat);
    this.epoch++;
    this.#memory.abandon(seat.space);
    return closeQuietly(seat.device);
  }

  #limitOf(id: string): number {
    const { memoryLimit } = this.#options;
    return (typeof memoryLimit === 'number' ? memoryLimit : memoryLimit?.[id]) ?? Infinity;
  }

  #apply(seat: Seat): void {
    seat.override = this.#options.profiles?.[seat.id];
    if (seat.space.device) seat.space.limitBytes = Math.min(this.#limitOf(seat.id), seat.device.info.memoryBytes);
    // A container's limit refuses no allocation: the process is killed when it touches the pages.
    else if (this.#limitOf('cpu') === Infinity) seat.space.limitBytes = seat.device.info.memoryBytes;
  }
}

/** A device that cannot even close has nothing more to lose. */
function closeQuietly(device: Device): Awaitable<void> {
  return attempt(
    () => device.close(),
    () => undefined,
  );
}

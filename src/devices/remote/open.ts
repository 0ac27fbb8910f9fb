/** Finds the workers on a server, at first by asking and from then on as they announce themselves. */
import * as v from 'valibot';
import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import type { Arrivals, Device, OpenOptions, RemoteOptions } from '../device.ts';
import { Bus } from './bus.ts';
import { RemoteDevice } from './device.ts';
import { DISCOVERY_SUBJECT, IDENTITY, NO_PAYLOAD } from './protocol.ts';
import { Session } from './session.ts';

/** After the first worker's answer, how long the others get. Later ones still arrive, after the opening. */
const STRAGGLER_MS = 30;
/** The wait for a first answer, or for a worker that was asked for by name. */
const PATIENCE_MS = 2000;
/** An announcement is missed if the connection is down, so the question is also repeated. */
const ASKING_INTERVAL_MS = 5000;
/** Placement tells devices' memories apart by the bits of one integer. */
const MAX_WORKERS = 24;

function identityIn(data: Uint8Array): v.InferOutput<typeof IDENTITY> | undefined {
  try {
    return v.parse(IDENTITY, JSON.parse(new TextDecoder().decode(data)));
  } catch {
    return undefined;
  }
}

class Directory {
  readonly #options: OpenOptions;
  readonly #arrivals: Arrivals | undefined;
  readonly #bus: Bus;
  readonly #ticket: number;
  readonly #devices = new Map<string, RemoteDevice>();
  readonly #joining = new Map<string, { readonly session: Session; readonly joined: Promise<void> }>();
  #timer: NodeJS.Timeout | undefined;
  /** Set while `discover` collects what is found. It is told of each worker, or that there is none. */
  #onAnswer: ((worker: string | undefined) => void) | undefined;
  #absence = 'no worker answered';

  constructor(options: OpenOptions, remote: RemoteOptions, arrivals: Arrivals | undefined) {
    this.#options = options;
    this.#arrivals = arrivals;
    this.#bus = new Bus(remote, (data) => this.#hear(data));
    this.#ticket = this.#bus.listen((data) => this.#hear(data));
    if (!arrivals) return;
    this.#timer = setInterval(() => this.#ask().catch(() => {}), ASKING_INTERVAL_MS).unref();
    arrivals.signal.addEventListener('abort', () => {
      clearInterval(this.#timer);
      this.#onAnswer?.(undefined);
      for (const { session } of this.#joining.values()) session.end('it was closed');
      void this.#closeIfUnused();
    });
  }

  async discover(): Promise<Device[]> {
    try {
      await this.#bus.connect();
      if (this.#isWanted) await this.#collectAnswers();
      while (this.#joining.size > 0) await Promise.all([...this.#joining.values()].map(({ joined }) => joined));
    } finally {
      this.#onAnswer = undefined;
      await this.#closeIfUnused();
    }
    const devices = [...this.#devices.values()].filter(({ isLost }) => !isLost);
    if (devices.length === 0) throw new DeviceUnavailableError(this.#absence);
    return devices.sort((a, b) => a.info.id.localeCompare(b.info.id));
  }

  get #isWanted(): boolean {
    return !this.#arrivals?.signal.aborted;
  }

  #collectAnswers(): Promise<void> {
    const named = new Set(this.#options.devices?.filter((name) => name.startsWith('remote:')));
    return new Promise((resolve) => {
      let timer = setTimeout(resolve, PATIENCE_MS);
      let isEnding = false;
      this.#onAnswer = (worker): void => {
        named.delete(`remote:${worker}`);
        if (isEnding || (worker !== undefined && named.size > 0)) return;
        isEnding = true;
        clearTimeout(timer);
        timer = setTimeout(resolve, worker === undefined ? 0 : STRAGGLER_MS);
      };
      this.#bus.send(DISCOVERY_SUBJECT, NO_PAYLOAD, this.#ticket);
    });
  }

  async #ask(): Promise<void> {
    await this.#bus.connect();
    this.#bus.send(DISCOVERY_SUBJECT, NO_PAYLOAD, this.#ticket);
  }

  #hear(data: Uint8Array | undefined): void {
    if (!data) this.#onAnswer?.(undefined);
    const identity = data && identityIn(data);
    if (!identity || !this.#isWanted || !(this.#onAnswer || this.#arrivals)) return;
    const { worker } = identity.metadata;
    this.#onAnswer?.(worker);
    const known = this.#devices.get(worker);
    if ((known?.instance === identity.id && !known.isLost) || this.#joining.has(worker)) return;
    if (!known && this.#devices.size + this.#joining.size >= MAX_WORKERS) return;
    const session = new Session(this.#bus, worker);
    this.#joining.set(worker, { session, joined: this.#join(session) });
  }

  async #join(session: Session): Promise<void> {
    const { worker } = session;
    try {
      const offer = await session.open(this.#options.deterministic ?? false);
      const earlier = this.#devices.get(worker);
      const device = new RemoteDevice(session, offer, () => {
        if (this.#devices.get(worker) === device) this.#devices.delete(worker);
        return this.#closeIfUnused();
      });
      this.#devices.set(worker, device);
      // While an earlier one may hold the id, only `add` can put this one in its place.
      if (earlier || !this.#onAnswer) this.#arrivals?.add(device);
    } catch (error) {
      this.#absence = messageOf(error);
    } finally {
      this.#joining.delete(worker);
    }
  }

  #closeIfUnused(): Promise<void> | undefined {
    const isListening = this.#arrivals !== undefined && this.#isWanted;
    return isListening || this.#devices.size > 0 ? undefined : this.#bus.close();
  }
}

const directories = new WeakMap<Arrivals, Directory>();

export async function openRemote(options: OpenOptions, arrivals?: Arrivals): Promise<Device[]> {
  if (!options.remote) throw new DeviceUnavailableError('the remote option names no NATS server');
  const directory = (arrivals && directories.get(arrivals)) ?? new Directory(options, options.remote, arrivals);
  if (arrivals) directories.set(arrivals, directory);
  return directory.discover();
}

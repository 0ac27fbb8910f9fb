/** This machine's devices, served to clients that are not trusted. It knows requests and answers, and nothing of NATS. */
import { DTYPES } from '../core/dtype.ts';
import { ArgumentError, DeviceUnavailableError } from '../core/errors.ts';
import type { NetworkReading } from '../devices/device.ts';
import type { Platform } from '../devices/platform.ts';
import {
  type AnswerOf,
  checkFrame,
  decodeFrame,
  type Endpoint,
  encodeFrame,
  type Frame,
  REQUESTS,
  type RequestOf,
} from '../devices/remote/protocol.ts';
import type { Seat } from '../dispatch/seat.ts';
import { unary } from '../graph/build/elementwise.ts';
import { placeholder, planOf } from '../graph/placeholder.ts';
import { type MonitorFunctions, monitorFunctions } from '../monitor/monitor-functions.ts';
import type { Options } from '../runtime/options.ts';
import { Runtime } from '../runtime/runtime.ts';
import { openNodeSensors } from '../sensors/node.ts';
import type { OpenSensors } from '../sensors/sensors.ts';
import { Client, faultOf, type Respond } from './client.ts';
import { Budget, type Limits } from './limits.ts';
import { Speedometer } from './speedometer.ts';
import { Thermometer } from './thermometer.ts';
import { Workspace } from './workspace.ts';

/** Beyond clients' tensors, the host may hold packed weights, scratch space and copies of results. */
const WORKING_SHARE = 0.5;
const LEAST_WORKING_BYTES = 256 * 2 ** 20;
const IDLE_LOAD = 0.02;

export type Offer = Omit<AnswerOf<'open'>, 'instance'>;

function fastestOf(seats: readonly Seat[]): Seat {
  const [fastest] = seats.toSorted((a, b) => b.profile.flopsPerSecond.f32 - a.profile.flopsPerSecond.f32);
  if (!fastest) throw new DeviceUnavailableError('this machine has no device to offer');
  return fastest;
}

function offerOf(seats: readonly Seat[], fastest: Seat, { memoryBytes, leaseMs }: Limits): Omit<Offer, 'peaks'> {
  const { name, driver, hardware } = fastest.device.info;
  const dtypes = DTYPES.filter((dtype) => {
    const [{ step }] = planOf(unary('abs', placeholder([2], dtype))).steps;
    return seats.some(({ device }) => !device.candidates(step)[Symbol.iterator]().next().done);
  });
  const maxBufferBytes = Math.min(memoryBytes, Math.max(...seats.map(({ device }) => device.info.maxBufferBytes)));
  return { name, driver, computeUnits: hardware.computeUnits, dtypes, memoryBytes, maxBufferBytes, leaseMs };
}

export class Worker {
  readonly budget: Budget;
  /** Tells it from an earlier worker of the same name. */
  instance = '';
  readonly #limits: Limits;
  readonly #tuned: Runtime;
  /** For clients that want the same bits every time. It opens no device until one does. */
  readonly #fixed: Runtime;
  readonly #monitor: MonitorFunctions;
  readonly #thermometer = new Thermometer(() => this.#monitor.environment());
  readonly #clients = new Map<string, Client>();
  #started: { readonly offer: Omit<Offer, 'peaks'>; readonly speedometer: Speedometer } | undefined;
  #sweeper: NodeJS.Timeout | undefined;

  constructor(platform: Platform, options: Options, limits: Limits, openSensors: OpenSensors = openNodeSensors) {
    this.#limits = limits;
    this.budget = new Budget(limits.memoryBytes);
    const memoryLimit = { cpu: limits.memoryBytes + Math.max(WORKING_SHARE * limits.memoryBytes, LEAST_WORKING_BYTES) };
    this.#tuned = new Runtime(platform, { memoryLimit }, options);
    this.#fixed = new Runtime(platform, { memoryLimit }, { ...options, deterministic: true });
    this.#monitor = monitorFunctions(this.#tuned, openSensors);
  }

  /** Opens and measures every device. */
  async start(): Promise<Offer> {
    const { engine } = this.#tuned;
    const seats = await engine.openAll();
    const fastest = fastestOf(seats);
    const speedometer = new Speedometer(fastest, engine.tuner);
    await speedometer.start();
    this.#started = { offer: offerOf(seats, fastest, this.#limits), speedometer };
    this.#sweeper = setInterval(() => this.#expireLeases(), this.#limits.leaseMs / 4).unref();
    void this.#thermometer.refresh();
    return this.#offer;
  }

  /** Never throws: whatever is wrong with a request goes back as a refusal. */
  handle(endpoint: Endpoint, data: Uint8Array, respond: Respond): void {
    try {
      const frame = decodeFrame(data);
      if (endpoint === 'run') {
        const batch = checkFrame(REQUESTS.run, frame);
        this.#clientOf(batch.header.session).take(batch, respond);
      } else {
        respond(this.#answer(endpoint, frame));
      }
    } catch (error) {
      respond(encodeFrame({ refusal: faultOf(error) }));
    }
  }

  async stop(): Promise<void> {
    clearInterval(this.#sweeper);
    for (const session of this.#clients.keys()) this.#dismiss(session);
    await Promise.all([this.#monitor.close(), this.#fixed.engine.close()]);
  }

  get #offer(): Offer {
    if (!this.#started) throw new DeviceUnavailableError('the worker has not started');
    return { ...this.#started.offer, peaks: this.#started.speedometer.peaks };
  }

  #answer(endpoint: Exclude<Endpoint, 'run'>, frame: Frame): Uint8Array {
    if (endpoint === 'open') return encodeFrame(this.#admit(checkFrame(REQUESTS.open, frame).header));
    if (endpoint === 'close') {
      this.#dismiss(checkFrame(REQUESTS.close, frame).header.session);
      return encodeFrame({});
    }
    const { session, echoBytes } = checkFrame(REQUESTS.ping, frame).header;
    const client = this.#clientOf(session);
    const { received, answered } = client;
    const status = this.#statusFor(client);
    if (status.queued === 0 && status.load < IDLE_LOAD) this.#started?.speedometer.refresh();
    return encodeFrame({ received, answered, status, peaks: this.#offer.peaks }, new Uint8Array(echoBytes));
  }

  #admit({ session, deterministic }: RequestOf<'open'>): AnswerOf<'open'> {
    if (!this.#clients.has(session)) {
      const { maxClients } = this.#limits;
      if (this.#clients.size >= maxClients)
        throw new DeviceUnavailableError(`it has its ${maxClients} clients already`);
      const workspace = new Workspace((deterministic ? this.#fixed : this.#tuned).engine, this.budget, this.#limits);
      this.#clients.set(session, new Client(workspace));
    }
    return { ...this.#offer, instance: this.instance };
  }

  #clientOf(session: string): Client {
    const client = this.#clients.get(session);
    if (!client) throw new ArgumentError('the worker does not know this session: it restarted, or the lease ran out');
    client.heardAt = performance.now();
    return client;
  }

  #dismiss(session: string): void {
    this.#clients.get(session)?.close();
    this.#clients.delete(session);
  }

  #expireLeases(): void {
    const oldest = performance.now() - this.#limits.leaseMs;
    for (const [session, { heardAt }] of this.#clients) if (heardAt < oldest) this.#dismiss(session);
  }

  #statusFor(asker: Client): NetworkReading['worker'] {
    const clients = [...this.#clients.values()];
    const queued = clients.reduce((sum, { received, answered }) => sum + received - answered, 0);
    const others = clients.reduce((sum, client) => sum + (client === asker ? 0 : client.load.share), 0);
    const [load, othersLoad] = [others + asker.load.share, others].map((share) => Math.min(share, 1));
    return { load, othersLoad, queued, ...this.#thermometer.latest() };
  }
}

/**
 * A client's session on one worker: delivers batches once and in order, or reports the worker lost.
 *
 * NATS may drop a message but never reorders those of one sender. So the answer to a ping settles the fate of every
 * batch sent before it: one that the worker has not received, or has already answered, needs sending again.
 */
import { randomUUID } from 'node:crypto';
import * as v from 'valibot';
import { DeviceLostError, messageOf } from '../../core/errors.ts';
import type { NetworkReading } from '../device.ts';
import type { Bus } from './bus.ts';
import { Gauge, probeLink } from './gauge.ts';
import {
  ANSWERS,
  type AnswerOf,
  type Command,
  checkFrame,
  decodeFrame,
  type Endpoint,
  encodeFrame,
  type Frame,
  PROTOCOL_VERSION,
  REFUSAL,
  subjectOf,
  WINDOW,
} from './protocol.ts';

/** How often a silent worker is pinged while something waits on it. */
export const RETRY_MS = 200;
/** How often an idle session renews its lease and its readings. */
const IDLE_PING_MS = 2000;
const PINGS_PER_LEASE = 4;
/** Room for the header of a batch that has one command, or of its answer. */
const HEADER_BYTES = 512;
/** A link that seems slow gets no traffic to show otherwise, so it is probed again, after pauses that grow. */
const PROBE_PAUSE_MS = { first: 1000, growth: 4, longest: 300_000 };
/** A batch and answer of up to this size take a round trip, and no time worth counting for their bytes. */
const SMALL_BYTES = 2048;

interface Call {
  readonly endpoint: Endpoint;
  readonly header: object;
  readonly payload: Uint8Array | undefined;
  /** Batches only. */
  readonly serial: number | undefined;
  readonly ticket: number;
  readonly reject: (error: Error) => void;
  sentAt: number;
}

function workedMsIn(answer: AnswerOf<Endpoint>): number {
  const outcomes = 'outcomes' in answer ? answer.outcomes : [];
  return outcomes.reduce<number>((sum, outcome) => sum + (typeof outcome === 'number' ? outcome : 0), 0);
}

export class Session {
  readonly worker: string;
  readonly gauge = new Gauge();
  status: NetworkReading['worker'] = { load: 0, othersLoad: 0, queued: 0, thermal: 'unknown', celsius: null };
  /** As the worker last measured them. */
  peaks: AnswerOf<'ping'>['peaks'] | undefined = undefined;
  /** Placement has asked for the link's figures since they were last probed. */
  isConsidered = false;
  /** Set once the session is over. */
  failure: DeviceLostError | undefined = undefined;
  readonly #bus: Bus;
  readonly #secret = randomUUID();
  /** Sent and not answered, oldest first, and the batches that wait for room in the window. */
  readonly #inFlight = new Set<Call>();
  readonly #waiting: Call[] = [];
  /** The latest batches, by serial modulo the window. */
  readonly #frames: Uint8Array[] = [];
  #pingTickets: number[] = [];
  #timer: NodeJS.Timeout | undefined;
  #serial = 0;
  #probeDueAt = Infinity;
  #probePauseMs = PROBE_PAUSE_MS.first;
  #idlePingMs = IDLE_PING_MS;
  #heardAt = performance.now();
  #pingedAt = performance.now();
  /** How long pings have gone unanswered, not counting time for which this process was too busy to hear. */
  #silentMs = 0;

  constructor(bus: Bus, worker: string) {
    this.#bus = bus;
    this.worker = worker;
  }

  /** The most that a batch's commands may take, and the same for a payload that goes with them. */
  get batchBytes(): number {
    return this.#bus.maxMessageBytes >> 2;
  }

  /** The largest payload, which has a batch to itself. */
  get chunkBytes(): number {
    return this.#bus.maxMessageBytes - HEADER_BYTES;
  }

  get isReachable(): boolean {
    return !this.failure && this.#silentMs < this.#bus.timeoutMs / 4;
  }

  /** Whether no batch is on its way, so that a transfer would have the link to itself. */
  get isQuiet(): boolean {
    return this.#inFlight.size === 0;
  }

  async open(deterministic: boolean): Promise<AnswerOf<'open'>> {
    this.#schedule();
    const { header } = await this.#call('open', { version: PROTOCOL_VERSION, deterministic });
    this.#idlePingMs = Math.min(IDLE_PING_MS, header.leaseMs / PINGS_PER_LEASE);
    for (let round = 0; round < 3; round++) this.status = (await this.#call('ping', { echoBytes: 0 })).header.status;
    await this.#probe();
    return header;
  }

  run(commands: readonly Command[], payload?: Uint8Array): Promise<Frame<AnswerOf<'run'>>> {
    const serial = this.#serial++;
    return this.#call('run', { serial, commands }, payload, serial);
  }

  /** Tells the worker, if it still listens, that it need not wait for the lease to run out. */
  end(reason: string): void {
    if (this.failure) return;
    this.failure = new DeviceLostError(`remote:${this.worker} is lost: ${reason}`);
    this.#bus.send(subjectOf(this.worker, 'close'), encodeFrame({ session: this.#secret }));
    clearTimeout(this.#timer);
    for (const ticket of this.#pingTickets) this.#bus.forget(ticket);
    for (const call of [...this.#inFlight, ...this.#waiting.splice(0)]) {
      this.#bus.forget(call.ticket);
      call.reject(this.failure);
    }
    this.#inFlight.clear();
  }

  async #probe(): Promise<void> {
    this.#probeDueAt = Infinity;
    await probeLink(this.gauge, this.chunkBytes, (echoBytes, payload) => this.#call('ping', { echoBytes }, payload));
    this.isConsidered = false;
    this.#probeDueAt = performance.now() + this.#probePauseMs;
    this.#probePauseMs = Math.min(this.#probePauseMs * PROBE_PAUSE_MS.growth, PROBE_PAUSE_MS.longest);
  }

  #call<Name extends Endpoint>(
    endpoint: Name,
    header: object,
    payload?: Uint8Array,
    serial?: number,
  ): Promise<Frame<AnswerOf<Name>>> {
    if (this.failure) return Promise.reject(this.failure);
    return new Promise((resolve, reject) => {
      const ticket = this.#bus.listen((data) => {
        const answer = this.#hear(endpoint, data);
        if (!answer) return;
        this.#bus.forget(ticket);
        this.#inFlight.delete(call);
        this.gauge.noteRequest(false);
        if (isAlone && (data?.length ?? 0) + (payload?.length ?? 0) <= SMALL_BYTES)
          this.gauge.noteRoundTrip(performance.now() - call.sentAt - workedMsIn(answer.header));
        resolve(answer);
        this.#sendWaiting();
      });
      const call: Call = {
        endpoint,
        header: { session: this.#secret, ...header },
        payload,
        serial,
        ticket,
        reject,
        sentAt: 0,
      };
      const isAlone = this.isQuiet && endpoint !== 'open';
      this.#waiting.push(call);
      this.#sendWaiting();
    });
  }

  #sendWaiting(): void {
    for (let [next] = this.#waiting; next; [next] = this.#waiting) {
      const [oldest = next] = this.#inFlight;
      if ((next.serial ?? 0) - (oldest.serial ?? 0) >= WINDOW) break;
      this.#inFlight.add(next);
      this.#send(this.#waiting.shift() as Call);
    }
    // The socket does not keep the process alive, so this timer does while an answer is due.
    if (this.isQuiet) this.#timer?.unref();
    else this.#timer?.ref();
  }

  #send(call: Call): void {
    const { endpoint, header, payload, serial, ticket } = call;
    const slot = serial === undefined ? undefined : serial % WINDOW;
    const frame = encodeFrame(header, payload, slot === undefined ? undefined : this.#frames[slot]);
    if (slot !== undefined) this.#frames[slot] = frame;
    call.sentAt = performance.now();
    this.#bus.send(subjectOf(this.worker, endpoint), frame, ticket);
  }

  #sendAgain(call: Call): void {
    this.gauge.noteRequest(true);
    this.#send(call);
  }

  /** Ends the session on anything but a proper answer. */
  #hear<Name extends Endpoint>(endpoint: Name, data: Uint8Array | undefined): Frame<AnswerOf<Name>> | undefined {
    const now = performance.now();
    try {
      if (!data) {
        if (now - this.#bus.reconnectedAt > this.#bus.timeoutMs) this.end('it has left the server');
        return undefined;
      }
      const frame = decodeFrame(data);
      if (v.is(REFUSAL, frame.header)) throw new Error(frame.header.refusal.message);
      this.#heardAt = now;
      this.#silentMs = 0;
      return checkFrame(ANSWERS[endpoint] as v.GenericSchema<unknown, AnswerOf<Name>>, frame);
    } catch (error) {
      this.end(messageOf(error));
      return undefined;
    }
  }

  #schedule(): void {
    this.#timer = setTimeout(() => this.#watch(), Math.min(RETRY_MS, this.#idlePingMs));
    if (this.isQuiet) this.#timer.unref();
  }

  #watch(): void {
    const now = performance.now();
    const isUnanswered = this.#pingedAt > this.#heardAt;
    if (isUnanswered) this.#silentMs += RETRY_MS;
    if (this.#silentMs > this.#bus.timeoutMs) {
      this.end(`it has not answered for ${this.#bus.timeoutMs} ms`);
      this.#bus.dropIfSilent();
      return;
    }
    this.#schedule();
    if (this.isConsidered && this.isQuiet && !isUnanswered && now > this.#probeDueAt) this.#probe().catch(() => {});
    const [oldest] = this.#inFlight;
    const isOverdue = oldest !== undefined && now - oldest.sentAt > RETRY_MS;
    if (!isOverdue && !isUnanswered && now - this.#pingedAt < this.#idlePingMs) return;
    this.#pingedAt = now;
    // A server that stays away shows as silence.
    this.#bus.connect().then(
      () => this.#ping(),
      () => {},
    );
  }

  #ping(): void {
    if (this.failure) return;
    const [sentAt, wasQuiet] = [performance.now(), this.isQuiet];
    const [oldest] = this.#inFlight;
    // Until it is open, the worker knows of no session to ping. Opening twice does no harm.
    if (oldest?.endpoint === 'open') {
      this.#send(oldest);
      return;
    }
    const ticket = this.#bus.listen((data) => {
      const answer = this.#hear('ping', data)?.header;
      if (!answer) return;
      for (const earlier of this.#pingTickets.splice(0, this.#pingTickets.indexOf(ticket) + 1)) {
        this.#bus.forget(earlier);
        this.gauge.noteRequest(earlier !== ticket);
      }
      ({ status: this.status, peaks: this.peaks } = answer);
      if (wasQuiet) this.gauge.noteRoundTrip(performance.now() - sentAt);
      const isMissing = ({ serial }: Call): boolean =>
        serial === undefined || serial >= answer.received || serial < answer.answered;
      for (const call of this.#inFlight) if (call.sentAt < sentAt && isMissing(call)) this.#sendAgain(call);
    });
    this.#pingTickets.push(ticket);
    this.#bus.send(subjectOf(this.worker, 'ping'), encodeFrame({ session: this.#secret, echoBytes: 0 }), ticket);
  }
}

/**
 * A client's connection to the server. It never keeps the process alive, and after a break it connects again only when
 * asked. Sending is best effort: callers find out for themselves what was lost.
 */
import { createInbox, type Msg, type NatsConnection } from '@nats-io/transport-node';
import type { RemoteOptions } from '../device.ts';
import { connectTo, DEFAULT_TIMEOUT_MS, messageLimitOf, unreference } from './nats.ts';
import { ARRIVAL_SUBJECT } from './protocol.ts';

/** `undefined` is the server's word that nobody listens on the subject. */
type Listener = (data: Uint8Array | undefined) => void;

const NO_RESPONDERS = 503;

export class Bus {
  readonly timeoutMs: number;
  maxMessageBytes = 0;
  /** When a connection was last made after a break. Workers may need a while longer to come back. */
  reconnectedAt = -Infinity;
  readonly #remote: RemoteOptions;
  readonly #onArrival: Listener;
  readonly #inbox = createInbox();
  readonly #listeners = new Map<number, Listener>();
  #connection: NatsConnection | undefined;
  #connecting: Promise<void> | undefined;
  #heardAt = 0;
  #tickets = 0;
  #isClosed = false;

  constructor(remote: RemoteOptions, onArrival: Listener) {
    this.#remote = remote;
    this.#onArrival = onArrival;
    this.timeoutMs = remote.timeoutMs ?? DEFAULT_TIMEOUT_MS;
  }

  /** Does nothing while the connection stands. */
  connect(): Promise<void> {
    if (this.#isClosed || this.#connection?.isClosed() === false) return Promise.resolve();
    this.#connecting ??= this.#connect().finally(() => {
      this.#connecting = undefined;
    });
    return this.#connecting;
  }

  /** Drops a connection that has gone silent without closing, so that the next `connect` makes a new one. */
  dropIfSilent(): void {
    if (performance.now() - this.#heardAt > this.timeoutMs) void this.#connection?.close();
  }

  /** The listener gets every answer to what is sent under its ticket, until that is forgotten. */
  listen(listener: Listener): number {
    this.#listeners.set(++this.#tickets, listener);
    return this.#tickets;
  }

  forget(ticket: number): void {
    this.#listeners.delete(ticket);
  }

  send(subject: string, data: Uint8Array, ticket?: number): void {
    const connection = this.#connection;
    if (!connection || connection.isClosed() || data.length > this.maxMessageBytes) return;
    connection.publish(subject, data, ticket === undefined ? undefined : { reply: `${this.#inbox}.${ticket}` });
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    await this.#connecting?.catch(() => {});
    // Closing waits for the socket to drain, which a stalled one never does.
    let timer: NodeJS.Timeout | undefined;
    const patience = new Promise((resolve) => {
      timer = setTimeout(resolve, this.timeoutMs);
    });
    await Promise.race([this.#connection?.close(), patience]);
    clearTimeout(timer);
  }

  async #connect(): Promise<void> {
    const connection = await connectTo(this.#remote, { reconnect: false });
    unreference(connection);
    this.#heardAt = performance.now();
    if (this.#connection) this.reconnectedAt = this.#heardAt;
    this.#connection = connection;
    this.maxMessageBytes = messageLimitOf(connection);
    const subscribe = (subject: string, listenerOf: (message: Msg) => Listener | undefined): unknown =>
      connection.subscribe(subject, {
        callback: (error, message) => {
          if (error) return;
          this.#heardAt = performance.now();
          const isUnheard = message.data.length === 0 && message.headers?.code === NO_RESPONDERS;
          listenerOf(message)?.(isUnheard ? undefined : message.data);
        },
      });
    subscribe(`${this.#inbox}.*`, ({ subject }) => this.#listeners.get(Number(subject.slice(this.#inbox.length + 1))));
    subscribe(ARRIVAL_SUBJECT, () => this.#onArrival);
  }
}

/** Connects to NATS, which does the transport, authentication and TLS. */
import { readFile } from 'node:fs/promises';
import { type ConnectionOptions, connect, credsAuthenticator, type NatsConnection } from '@nats-io/transport-node';
import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import { decodeText } from '../../core/text.ts';
import type { RemoteOptions } from '../device.ts';
import { MAX_MESSAGE_BYTES } from './protocol.ts';

export const DEFAULT_TIMEOUT_MS = 10_000;

export async function connectTo(remote: RemoteOptions, settings: ConnectionOptions): Promise<NatsConnection> {
  const { servers, token, credentialsFile, tls, timeoutMs = DEFAULT_TIMEOUT_MS } = remote;
  try {
    return await connect({
      servers: [servers].flat(),
      token,
      authenticator: credentialsFile
        ? credsAuthenticator(Buffer.from(decodeText(await readFile(credentialsFile))))
        : undefined,
      tls,
      timeout: timeoutMs,
      ...settings,
    });
  } catch (error) {
    // The URLs are left out, since they may hold a password.
    throw new DeviceUnavailableError(`cannot connect to the NATS server: ${messageOf(error)}`);
  }
}

export function messageLimitOf(connection: NatsConnection): number {
  return Math.min(connection.info?.max_payload ?? Infinity, MAX_MESSAGE_BYTES);
}

interface Internals {
  readonly protocol: { readonly transport: { readonly socket: { unref(): void } }; readonly heartbeats: Cancellable };
}

interface Cancellable {
  cancel(): void;
}

/**
 * Lets the process exit while the connection is open. The client has no option for that, so this reaches inside it,
 * which is why its version is pinned. The caller has to watch for silence in place of the heartbeat.
 */
export function unreference(connection: NatsConnection): void {
  const { transport, heartbeats } = (connection as unknown as Internals).protocol;
  transport.socket.unref();
  heartbeats.cancel();
}

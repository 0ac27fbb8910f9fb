/** Offers a worker as a NATS service. */
import { type Service, Svcm } from '@nats-io/services';
import type { NatsConnection } from '@nats-io/transport-node';
import { ArgumentError } from '../core/errors.ts';
import type { RemoteOptions } from '../devices/device.ts';
import { connectTo, messageLimitOf } from '../devices/remote/nats.ts';
import {
  ARRIVAL_SUBJECT,
  type Endpoint,
  encodeFrame,
  malformed,
  NO_PAYLOAD,
  PROTOCOL_VERSION,
  REQUESTS,
  SERVICE,
  subjectOf,
  WORKER_NAME,
} from '../devices/remote/protocol.ts';
import { faultOf } from './client.ts';
import { litterSweeper } from './litter.ts';
import type { Offer, Worker } from './worker.ts';

/** Well within a client's patience, so that a restart of the server loses nothing. */
const RECONNECT_MS = 250;
const HEARTBEAT_MS = 5000;
const NAME_CHECK_MS = 1000;

interface Serving {
  readonly offer: Offer;
  /** Settles once it has stopped, and rejects if the server ended it. */
  readonly stopped: Promise<void>;
  stop(): Promise<void>;
}

/** Two workers of one name would each get a part of every client's messages. */
async function checkNameIsFree(connection: NatsConnection, name: string): Promise<void> {
  const asked = connection.request(subjectOf(name, 'ping'), NO_PAYLOAD, { timeout: NAME_CHECK_MS });
  const isTaken = await asked.then(Boolean, () => false);
  if (isTaken) throw new ArgumentError(`worker: the server already has a worker named ${name}`);
}

async function addService(connection: NatsConnection, name: string, worker: Worker): Promise<Service> {
  // The service package declares the connection with types of its own release.
  const service = await new Svcm(connection as never).add({
    name: SERVICE,
    version: PROTOCOL_VERSION,
    description: 'Runs tensor steps',
    metadata: { worker: name },
  });
  worker.instance = service.ping().id;
  const sweep = litterSweeper();
  for (const endpoint of Object.keys(REQUESTS) as Endpoint[]) {
    service.addEndpoint(endpoint, {
      subject: subjectOf(name, endpoint),
      handler: (_, { data, reply }) =>
        worker.handle(endpoint, data, (frame) => {
          sweep(data.length + frame.length);
          if (!reply || connection.isClosed()) return;
          const fits = frame.length <= messageLimitOf(connection);
          connection.publish(
            reply,
            fits ? frame : encodeFrame({ refusal: faultOf(malformed('its answer is too long')) }),
          );
        }),
    });
  }
  return service;
}

async function announce(connection: NatsConnection, service: Service): Promise<void> {
  const identity = JSON.stringify(service.ping());
  connection.publish(ARRIVAL_SUBJECT, identity);
  for await (const { type } of connection.status())
    if (type === 'reconnect' && !connection.isClosed()) connection.publish(ARRIVAL_SUBJECT, identity);
}

/** Takes over the worker, and stops it in the end. */
export async function serve(worker: Worker, name: string, remote: RemoteOptions): Promise<Serving> {
  if (!WORKER_NAME.test(name))
    throw new ArgumentError('worker: a name is at most 64 letters, digits, hyphens and underscores');
  const connection = await connectTo(remote, {
    name: `${SERVICE} worker ${name}`,
    maxReconnectAttempts: -1,
    reconnectTimeWait: RECONNECT_MS,
    pingInterval: HEARTBEAT_MS,
  });
  const end = async (): Promise<void> => {
    await connection.close();
    await worker.stop();
  };
  try {
    const offer = await worker.start();
    await checkNameIsFree(connection, name);
    const service = await addService(connection, name, worker);
    void announce(connection, service);
    await connection.flush();
    const stopped = Promise.race([connection.closed(), service.stopped]).then(async (error) => {
      await end();
      if (error) throw error;
    });
    const stop = async (): Promise<void> => {
      // Stopping the service waits for the server, which may be gone.
      void service.stop();
      await connection.close();
      await stopped;
    };
    return { offer, stopped, stop };
  } catch (error) {
    await end();
    throw error;
  }
}

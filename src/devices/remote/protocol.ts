/**
 * What a client and a worker say to each other. Each side checks whatever it receives.
 *
 * A client opens a session under a secret, and then sends numbered batches of commands, several at a time. The worker
 * runs each batch once and in order, and keeps its latest answers, so whatever NATS drops can simply be sent again.
 * A ping, which is answered at once, renews the session's lease and says how far the worker has got.
 */
import { Buffer } from 'node:buffer';
import * as v from 'valibot';
import { DTYPES } from '../../core/dtype.ts';
import { ArgumentError } from '../../core/errors.ts';
import { amount, list, parse, positive, text, whole } from '../../core/schema.ts';
import { PEAKS } from '../peaks.ts';

export const SERVICE = 'ridgepoint';
export const PROTOCOL_VERSION = '1.0.0';
/** The service API's own subject for discovery, and the one on which a worker says the same unasked. */
export const DISCOVERY_SUBJECT = `$SRV.PING.${SERVICE}`;
export const ARRIVAL_SUBJECT = `${SERVICE}.arrived`;

export type Endpoint = 'open' | 'run' | 'ping' | 'close';
export const subjectOf = (worker: string, endpoint: Endpoint): string => `${SERVICE}.worker.${worker}.${endpoint}`;
export const WORKER_NAME = /^[\w-]{1,64}$/;

/** Batches in flight per session. With the size of a message, it bounds what either side or the server must hold. */
export const WINDOW = 8;
export const MAX_MESSAGE_BYTES = 2 ** 20;
export const MAX_COMMANDS = 256;
/** Steps that a session keeps defined, and the longest description of one. */
export const STEP_SLOTS = 512;
const MAX_STEP_LENGTH = 2 ** 18;
const MAX_OPERANDS = 4096;

const count = whole(0, Number.MAX_SAFE_INTEGER);
const session = v.pipe(v.string(), v.uuid());
const share = v.pipe(amount, v.maxValue(1));
const slot = whole(0, STEP_SLOTS - 1);

const COMMAND = v.variant('op', [
  v.object({ op: v.literal('define'), slot, step: v.pipe(v.string(), v.maxLength(MAX_STEP_LENGTH)) }),
  /** Scalars are text, since JSON has no NaN, infinity or negative zero. */
  v.object({
    op: v.literal('launch'),
    slot,
    output: count,
    inputs: list(count, MAX_OPERANDS),
    scalars: list(text, MAX_OPERANDS),
  }),
  /** The batch's payload is the next part of a tensor of `bytes`. */
  v.object({ op: v.literal('write'), handle: count, bytes: whole(1, Number.MAX_SAFE_INTEGER), offset: count }),
  /** The part is the answer's payload. */
  v.object({ op: v.literal('read'), handle: count, offset: count, length: whole(1, MAX_MESSAGE_BYTES) }),
  v.object({ op: v.literal('free'), handle: count }),
]);

export const REQUESTS = {
  open: v.object({ session, version: v.literal(PROTOCOL_VERSION), deterministic: v.boolean() }),
  /** A batch has at most one write or read, which comes last. */
  run: v.object({ session, serial: count, commands: list(COMMAND, MAX_COMMANDS) }),
  ping: v.object({ session, echoBytes: whole(0, MAX_MESSAGE_BYTES) }),
  close: v.object({ session }),
};

export const FAULT = v.object({ code: text, message: text });

const STATUS = v.object({
  load: share,
  othersLoad: share,
  queued: count,
  thermal: v.picklist(['normal', 'elevated', 'critical', 'unknown']),
  celsius: v.nullable(v.pipe(v.number(), v.finite())),
});

export const ANSWERS = {
  open: v.object({
    instance: text,
    /** Its fastest device. */
    name: text,
    driver: text,
    computeUnits: v.nullable(count),
    peaks: PEAKS,
    dtypes: list(v.picklist(DTYPES), DTYPES.length),
    memoryBytes: positive,
    maxBufferBytes: positive,
    leaseMs: positive,
  }),
  /** Per command: its failure, or else the milliseconds that it took. */
  run: v.object({ outcomes: list(v.union([amount, FAULT]), MAX_COMMANDS) }),
  /** The number of batches that it has taken, and that it has answered. */
  ping: v.object({ received: count, answered: count, status: STATUS, peaks: PEAKS }),
  close: v.object({}),
};

/** In place of any answer. */
export const REFUSAL = v.object({ refusal: FAULT });

export const IDENTITY = v.object({
  id: text,
  version: v.literal(PROTOCOL_VERSION),
  metadata: v.object({ worker: v.pipe(v.string(), v.regex(WORKER_NAME)) }),
});

export type Command = v.InferOutput<typeof COMMAND>;
export type Fault = v.InferOutput<typeof FAULT>;
export type RequestOf<Name extends Endpoint> = v.InferOutput<(typeof REQUESTS)[Name]>;
export type AnswerOf<Name extends Endpoint> = v.InferOutput<(typeof ANSWERS)[Name]>;

export interface Frame<Header = unknown> {
  readonly header: Header;
  readonly payload: Uint8Array;
}

export const NO_PAYLOAD: Uint8Array = new Uint8Array(0);
const LENGTH_BYTES = 4;

/**
 * The header's length, the header as JSON, and then the payload. A large frame takes over the memory of a `spent` one
 * where it fits, since fresh pages cost more than the copy.
 */
export function encodeFrame(header: object, payload: Uint8Array = NO_PAYLOAD, spent?: Uint8Array): Uint8Array {
  const json = JSON.stringify(header);
  const length = Buffer.byteLength(json);
  const bytes = LENGTH_BYTES + length + payload.length;
  const isLarge = bytes > MAX_MESSAGE_BYTES / 2 && bytes <= MAX_MESSAGE_BYTES;
  const reusable = spent?.buffer.byteLength === MAX_MESSAGE_BYTES ? spent.buffer : undefined;
  const frame = isLarge
    ? Buffer.from(reusable ?? new ArrayBuffer(MAX_MESSAGE_BYTES), 0, bytes)
    : Buffer.allocUnsafe(bytes);
  frame.writeUInt32LE(length);
  frame.write(json, LENGTH_BYTES);
  frame.set(payload, LENGTH_BYTES + length);
  return frame;
}

export function malformed(fault: string): ArgumentError {
  return new ArgumentError(`the message is not valid: ${fault}`);
}

export function parseJson(json: string): unknown {
  try {
    return JSON.parse(json);
  } catch {
    throw malformed('it is not JSON');
  }
}

export function decodeFrame(data: Uint8Array): Frame {
  if (data.length > MAX_MESSAGE_BYTES) throw malformed(`it is over the limit of ${MAX_MESSAGE_BYTES} bytes`);
  const frame = Buffer.from(data.buffer, data.byteOffset, data.length);
  const end = frame.length < LENGTH_BYTES ? Infinity : LENGTH_BYTES + frame.readUInt32LE();
  if (end > frame.length) throw malformed('it is cut short');
  return { header: parseJson(frame.toString('utf8', LENGTH_BYTES, end)), payload: frame.subarray(end) };
}

export function checkFrame<Header>(schema: v.GenericSchema<unknown, Header>, frame: Frame): Frame<Header> {
  return { header: parse(schema, frame.header, malformed), payload: frame.payload };
}

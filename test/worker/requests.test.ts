/** A worker's answers to what clients may send, with no server between them. */
import { randomUUID } from 'node:crypto';
import { afterAll, afterEach, beforeAll, describe, expect, it, vi } from 'vitest';
import { decodeFrame, encodeFrame, PROTOCOL_VERSION, WINDOW } from '../../src/devices/remote/protocol.ts';
import { pick, randomStream } from '../conformance/inputs.ts';
import { EFFORT } from '../conformance/settings.ts';
import { changed, placesIn } from '../graph/check/mutants.ts';
import { mapStep } from '../kernels/cpu/steps.ts';
import { makeWorker } from './cluster.ts';

const LIMITS = { memoryBytes: 2 ** 16, maxOperations: 1e6, maxClients: 3, leaseMs: 600_000 };
const worker = makeWorker({ limits: LIMITS });
const sessions: string[] = [];

const sendBytes = (endpoint, data) =>
  new Promise((resolve) => worker.handle(endpoint, data, resolve)).then(decodeFrame);
const send = async (endpoint, header, payload?) => (await sendBytes(endpoint, encodeFrame(header, payload))).header;
const opening = (session) => send('open', { session, version: PROTOCOL_VERSION, deterministic: false });

async function connect() {
  const session = randomUUID();
  sessions.push(session);
  await opening(session);
  let serial = 0;
  /** Gives the fault of each command that failed, and what the last one read. */
  async function run(commands, values?: number[]) {
    const payload = values && new Uint8Array(Float32Array.from(values).buffer);
    const answer = await sendBytes('run', encodeFrame({ session, serial: serial++, commands }, payload));
    const faults = (answer.header.outcomes ?? [answer.header.refusal]).filter((outcome) => typeof outcome !== 'number');
    return { faults, values: [...new Float32Array(Uint8Array.from(answer.payload).buffer)] };
  }
  const faultOf = async (commands, values?) => (await run(commands, values)).faults.at(-1)?.message;
  return { session, run, faultOf };
}

const negation = (length = 2, stride = 1) =>
  mapStep(
    [length],
    [
      { kind: 'load', dtype: 'f32', input: 0, strides: [stride], offset: 0 },
      { kind: 'apply', dtype: 'f32', op: 'neg', args: [0] },
    ],
    [{ dtype: 'f32', length: 2 }],
  );
const define = (step = negation()) => ({ op: 'define', slot: 0, step: JSON.stringify(step) });
const launch = (output = 1, inputs = [0]) => ({ op: 'launch', slot: 0, output, inputs, scalars: [] });
const write = (handle = 0, bytes = 8, offset = 0) => ({ op: 'write', handle, bytes, offset });
const read = (handle = 0, length = 8, offset = 0) => ({ op: 'read', handle, offset, length });

async function expectWorking() {
  const { run } = await connect();
  await run([write()], [1, 2]);
  expect(await run([define(), launch(), read(1)])).toEqual({ faults: [], values: [-1, -2] });
}

async function closeAll() {
  for (const session of sessions.splice(0)) await send('close', { session });
  await vi.waitFor(() => expect(worker.budget.usedBytes).toBe(0));
}

beforeAll(async () => {
  vi.useFakeTimers({ toFake: ['setInterval', 'clearInterval'] });
  await worker.start();
});
afterEach(async () => {
  vi.restoreAllMocks();
  await closeAll();
});
afterAll(() => worker.stop().finally(vi.useRealTimers));

describe('handles', () => {
  it('are private to their client', async () => {
    const [owner, other] = [await connect(), await connect()];
    await owner.run([write()], [1, 2]);
    expect(await other.faultOf([read()])).toMatch(/there is no tensor 0/);
    expect(await other.faultOf([define(), launch()])).toMatch(/there is no tensor 0/);
    await other.run([{ op: 'free', handle: 0 }, write()], [8, 9]);
    expect((await owner.run([read()])).values).toEqual([1, 2]);
    const { refusal } = await send('run', { session: randomUUID(), serial: 0, commands: [read()] });
    expect(refusal.message).toMatch(/does not know this session/);
  });

  it('never show memory that the client did not write', async () => {
    const { run, faultOf } = await connect();
    await run([write(0, 16)], [1, 2]);
    expect(await faultOf([read()])).toMatch(/only partly written/);
    expect(await faultOf([write(0, 16, 12)], [3])).toMatch(/next part/);
    await run([write()], [1, 2]);
    expect(await faultOf([read(0, 8, 4)])).toMatch(/reaches outside/);
    await run([write(0, 4)], [1]);
    expect(await faultOf([define(), launch(), read(1)])).toMatch(/is not 2 elements of f32/);
  });

  it('expire with a silent client’s lease, and not with that of one that pings', async () => {
    const [silent, pinging] = [await connect(), await connect()];
    for (const { run } of [silent, pinging]) await run([write()], [1, 2]);
    const [heldBytes, start] = [worker.budget.usedBytes, performance.now()];
    for (const share of [0.7, 1.4]) {
      vi.spyOn(performance, 'now').mockReturnValue(start + share * LIMITS.leaseMs);
      await send('ping', { session: pinging.session, echoBytes: 0 });
      vi.advanceTimersByTime(LIMITS.leaseMs / 4);
    }
    expect(worker.budget.usedBytes).toBe(heldBytes / 2);
    expect(await silent.faultOf([read()])).toMatch(/lease ran out/);
    expect((await pinging.run([read()])).values).toEqual([1, 2]);
  });
});

describe('limits', () => {
  it('bound the memory of all clients together, which freeing gives back', async () => {
    const [first, second] = [await connect(), await connect()];
    expect(await first.faultOf([write(0, 40_000)], [1])).toBeUndefined();
    expect((await second.run([write(0, 40_000)], [1])).faults).toMatchObject([{ code: 'OUT_OF_MEMORY' }]);
    await second.run([write()], [1, 2]);
    expect(await second.faultOf([define(negation(10_000, 0)), launch()])).toMatch(/no room/);
    await first.run([{ op: 'free', handle: 0 }]);
    expect(await second.faultOf([launch()])).toBeUndefined();
  });

  it('bound the work in a step', async () => {
    expect(await (await connect()).faultOf([define(negation(2e6, 0)), launch()])).toMatch(/over the limit of 1000000/);
  });

  it('bound the clients, and the batches that one has in flight', async () => {
    const [{ session }] = [await connect(), await connect(), await connect()];
    expect((await opening(randomUUID())).refusal.message).toMatch(/3 clients already/);
    expect((await send('run', { session, serial: WINDOW, commands: [] })).refusal.message).toMatch(/in flight/);
  });

  it('bound a message', async () => {
    expect((await send('ping', {}, new Uint8Array(2 ** 20))).refusal.message).toMatch(/over the limit/);
  });
});

it('runs a batch once, however often it arrives', async () => {
  const { session, run } = await connect();
  await run([write()], [1, 2]);
  const batch = { session, serial: 1, commands: [define(), launch(), { op: 'free', handle: 0 }, read(1)] };
  expect(await send('run', batch)).toEqual(await send('run', batch));
});

it('tells each client the load that the others make', async () => {
  const [busy, idle] = [await connect(), await connect()];
  await busy.run([write()], [1, 2]);
  const [own, other] = await Promise.all([busy, idle].map(({ session }) => send('ping', { session, echoBytes: 0 })));
  expect([own.status.load > 0, own.status.othersLoad, other.status.othersLoad > 0]).toEqual([true, 0, true]);
});

it.each([
  ['nothing', new Uint8Array(0), /cut short/],
  ['a header longer than the message', Uint8Array.of(255, 255, 255, 255, 1), /cut short/],
  ['a header that is not JSON', Uint8Array.of(1, 0, 0, 0, 123), /not JSON/],
  ['code', encodeFrame({ session: randomUUID(), serial: 0, commands: [{ op: 'eval', source: '1' }] }), /commands.0.op/],
])('refuses %s by name', async (_, data, fault) => {
  expect((await sendBytes('run', data)).header.refusal).toEqual({
    code: 'ARGUMENT',
    message: expect.stringMatching(fault),
  });
});

it('answers every spoiled message, and lives on with nothing leaked', async () => {
  const random = randomStream(1);
  const codes = new Set();
  for (let round = 0; round < 200 * EFFORT; round++) {
    const { session, run } = await connect();
    await run([write()], [1, 2]);
    const step = negation();
    const commands = [define(), launch(), launch(2, [1]), { op: 'free', handle: 1 }, pick(random, [read(2), write(2)])];
    const [holder, key] = pick(
      random,
      placesIn([step, ...commands]).filter(([holder]) => holder !== commands[0]),
    );
    holder[key] = changed(holder[key], random);
    const frame = encodeFrame({ session, serial: 1, commands: commands.with(0, define(step)) }, new Uint8Array(8));
    // Past the serial, since the worker rightly keeps quiet about a batch that comes out of turn.
    if (random() < 0.2) frame[64 + Math.floor(random() * (frame.length - 64))] = 256 * random();
    const { refusal, outcomes = [refusal] } = (await sendBytes('run', frame)).header;
    for (const outcome of outcomes) codes.add(outcome.code ?? 'done');
    await closeAll();
  }
  expect([...codes].filter((code) => code !== 'OUT_OF_MEMORY').sort()).toEqual(['ARGUMENT', 'done']);
  await expectWorking();
});

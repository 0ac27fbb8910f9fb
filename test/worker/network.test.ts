/** Clients and workers on a real NATS server, through faults: a right answer or a named error, and never a hang. */
import { execFileSync } from 'node:child_process';
import { mkdtempSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { afterAll, afterEach, beforeAll, describe, expect, it, vi } from 'vitest';
import { createRuntime } from '../../src/node.ts';
import { openNodeSensors } from '../../src/sensors/node.ts';
import { node, ridgepoint } from '../cli/command.ts';
import { altered } from '../runtime/harness.ts';
import { startWorker } from './cluster.ts';
import { hasNatsServer, killAll, startServer, startWorkerProcess } from './processes.ts';
import { startRelay } from './relay.ts';

/** Long enough for a loaded machine. A test that waits for it to pass sets its own. */
const PATIENCE = { timeout: 60_000, interval: 20 };
const folder = mkdtempSync(join(tmpdir(), 'ridgepoint-worker-'));

function fileWith(name: string, text: string) {
  writeFileSync(join(folder, name), text);
  return join(folder, name);
}

const cleanUps = [];
afterEach(async () => {
  for (const cleanUp of cleanUps.splice(0).reverse()) await cleanUp();
});
afterAll(killAll);

function client(servers: string, devices: string[] | undefined, remote = {}, options = {}) {
  const settings = { servers, timeoutMs: PATIENCE.timeout, ...remote };
  const api = createRuntime({ devices, remote: settings, tuning: 'off', threads: 1, ...options });
  cleanUps.push(api.close);
  return api;
}

async function serving(servers: string, name: string, settings = {}, remote = {}) {
  const worker = await startWorker({ servers, ...remote }, name, settings);
  cleanUps.push(worker.stop);
  return worker;
}

async function relayTo({ port }) {
  const relay = await startRelay(port);
  cleanUps.push(relay.close);
  return relay;
}

/** A worker's backends, with a hook before each launch. */
const launching = (before: () => unknown) => ({
  backends: {
    cpu: altered('cpu', ({ launch }) => ({
      launch(...args) {
        const wait = before();
        return wait instanceof Promise ? wait.then(() => launch(...args)) : launch(...args);
      },
    })),
  },
});

const ramp = (length: number) => Float32Array.from({ length }, (_, at) => at);
const isNegatedRamp = (values: Float32Array) => values.every((value, at) => value === -at);
const placesOf = async (tensor) => [...new Set((await tensor.explain()).steps.map(({ device }) => device))].sort();

it('refuses a misspelt connection option without showing its value', () => {
  for (const remote of [{ tokn: 'secret' }, { tls: { ca: 'secret' } }, { timeoutMs: -1, token: 'secret' }])
    expect(() => createRuntime({ remote: { servers: 'nats://127.0.0.1:1', ...remote } })).toThrow(
      /^(?!.*secret).*remote must be/,
    );
});

describe.skipIf(!hasNatsServer)('with nats-server', () => {
  let server;
  let steady;
  const sensed = { temperatureC: 40, throttleC: 90 };

  beforeAll(async () => {
    // Small messages, so that a modest tensor takes several windows of parts.
    server = await startServer(['--config', fileWith('small.conf', 'max_payload: 16384')]);
    const sensors = async () => {
      const real = await openNodeSensors();
      const readHost = async () => {
        const host = await real.readHost();
        return { ...host, cpu: { ...host.cpu, ...sensed } };
      };
      return { ...real, readHost };
    };
    steady = await startWorker({ servers: server.url }, 'steady', { sensors });
  });
  afterAll(() => steady.stop());

  it('moves a tensor in parts once, and frees it when the client closes', async () => {
    const api = client(server.url, ['remote:steady']);
    const x = api.tensor(ramp(100_000));
    expect(isNegatedRamp(await x.neg().data())).toBe(true);
    const relay = await relayTo(server);
    const counted = client(relay.url, ['remote:steady']);
    const y = await counted.tensor(ramp(100_000)).neg().ready();
    let bytes = 0;
    relay.onData = (length) => (bytes += length);
    expect(await y.min().item()).toBe(-99_999);
    expect(bytes).toBeLessThan(400_000);
    await Promise.all([api.close(), counted.close()]);
    await vi.waitFor(() => expect(steady.worker.budget.usedBytes).toBe(0), PATIENCE);
    expect(isNegatedRamp(await y.data())).toBe(true);
  });

  it('refuses a second worker of one name', async () => {
    await expect(startWorker({ servers: server.url }, 'steady')).rejects.toThrow(/already has a worker named steady/);
  });

  it('measures added delay, grades the link by it, and keeps small work at home', async () => {
    const relay = await relayTo(server);
    relay.delayMs = 15;
    const api = client(relay.url, ['cpu', 'remote:steady']);
    const x = api.tensor(ramp(64));
    expect(isNegatedRamp(await x.to('remote:steady').neg().data())).toBe(true);
    const [step] = (await api.tensor(ramp(64)).neg().explain()).steps;
    expect(step.device).toBe('cpu');
    expect(step.alternatives[0].totalMs).toBeGreaterThan(25);
    const [link] = (await api.environment()).network;
    expect(link).toMatchObject({ device: 'remote:steady', quality: expect.stringMatching(/fair|poor/) });
    expect(link.latencyMs).toBeGreaterThan(25);
  });

  it('sends again what a broken connection lost, and counts the loss', async () => {
    const relay = await relayTo(server);
    const api = client(relay.url, ['remote:steady']);
    await api.tensor(1).neg().item();
    let bytes = 0;
    const cutsAt = [100_000, 800_000];
    relay.onData = (length) => {
      bytes += length;
      if (bytes > cutsAt[0] && cutsAt.shift()) relay.cut();
    };
    expect(isNegatedRamp(await api.tensor(ramp(120_000)).neg().data())).toBe(true);
    expect(relay.connections).toBe(3);
    expect((await api.environment()).network[0].lostShare).toBeGreaterThan(0);
  });

  it('gives up on a link that goes silent', async () => {
    const relay = await relayTo(server);
    const api = client(relay.url, ['cpu', 'remote:steady'], { timeoutMs: 1500 });
    const there = await vi.waitUntil(async () => {
      const y = await api
        .tensor(ramp(5000))
        .to('remote:steady')
        .neg()
        .ready()
        .catch(() => {});
      return y && (await placesOf(y))[0] === 'remote:steady' && y;
    }, PATIENCE);
    relay.isStalled = true;
    const moved = api.tensor(ramp(9)).to('remote:steady').neg().data();
    await expect(there.data()).rejects.toMatchObject({ code: expect.stringMatching(/DATA_LOST|DEVICE_LOST/) });
    expect(isNegatedRamp(await moved)).toBe(true);
  });

  it('shows a worker’s heat, and keeps work off one that is too hot', async () => {
    cleanUps.push(() => Object.assign(sensed, { temperatureC: 40 }));
    sensed.temperatureC = 95;
    const api = await vi.waitUntil(async () => {
      const fresh = client(server.url, ['cpu', 'remote:steady']);
      await fresh.tensor(1).neg().item();
      return (await fresh.environment()).network[0].worker.celsius === 95 && fresh;
    }, PATIENCE);
    expect((await api.environment()).network[0].worker.thermal).toBe('critical');
    const { steps } = await api.plan(api.tensor(ramp(9)).neg());
    expect(steps[0].alternatives).toMatchObject([{ device: 'remote:steady', note: 'it is too hot' }]);
  });

  it('finishes a job whose worker is killed in the middle, and takes its successor', async () => {
    const args = ['--device', 'cpu', '--threads', '1'];
    const doomed = await startWorkerProcess(server.url, 'doomed', args);
    const api = client(server.url, ['cpu', 'remote:doomed']);
    const stranded = await api.tensor(ramp(5000)).to('remote:doomed').neg().ready();
    const events = [];
    for (const type of ['deviceLost', 'deviceOpened']) api.on(type, ({ device }) => events.push(`${type} ${device}`));
    // Stopped first, so that the job is sure to be in flight when it dies.
    doomed.child.kill('SIGSTOP');
    const job = api.tensor(ramp(50_000)).to('remote:doomed').neg().data();
    await vi.waitUntil(() => api.stats().transfers.uploadedBytes > 200_000, PATIENCE);
    await doomed.kill();
    expect(isNegatedRamp(await job)).toBe(true);
    await expect(stranded.data()).rejects.toMatchObject({ code: 'DATA_LOST' });

    await serving(server.url, 'doomed');
    await vi.waitFor(
      () => expect(events).toEqual(['deviceLost remote:doomed', 'deviceOpened remote:doomed']),
      PATIENCE,
    );
    expect(await placesOf(api.tensor(ramp(9)).to('remote:doomed').neg())).toEqual(['remote:doomed']);
  });

  it('shares a batch between two workers, and finishes it when one leaves in the middle', async () => {
    const own = await startServer();
    let onLaunch = () => {};
    const [, leaving] = [
      await serving(own.url, 'a'),
      await serving(
        own.url,
        'b',
        launching(() => onLaunch()),
      ),
    ];
    const link = { latencyMs: 0.1, bytesPerSecond: 1e9 };
    const slow = { flopsPerSecond: { f32: 1e5 }, launchMs: 0.1, finishMs: 0.1, upload: link, download: link };
    const api = client(own.url, ['remote:a', 'remote:b'], {}, { profiles: { 'remote:a': slow, 'remote:b': slow } });
    const x = api.tensor(ramp(64 * 16), [64, 16]);
    const job = x.matmul(
      api.tensor(
        ramp(256).map((at) => (at % 17 === 0 ? -1 : 0)),
        [16, 16],
      ),
    );
    const { steps } = await api.plan(job);
    expect(steps.map(({ device }) => device).sort()).toEqual(['remote:a', 'remote:b']);
    onLaunch = vi.fn(() => void leaving.stop());
    expect(isNegatedRamp(await job.data())).toBe(true);
    expect(onLaunch).toHaveBeenCalled();
    expect(await placesOf(job)).toEqual(['remote:a']);
  });

  it('keeps its tensors and its job through a restart of the server', async () => {
    const own = await startServer();
    let onLaunch = () => {};
    await serving(
      own.url,
      'w',
      launching(() => onLaunch()),
    );
    const api = client(own.url, ['remote:w']);
    const resident = await api.tensor(ramp(5000)).abs().ready();
    let restarted;
    onLaunch = () => {
      restarted ??= own.kill().then(() => startServer([], own.port));
      return restarted;
    };
    expect(isNegatedRamp(await resident.neg().data())).toBe(true);
    await api.close();
    await (await restarted).kill();
    await expect(api.tensor(1).neg().item()).rejects.toMatchObject({ code: 'DEVICE_UNAVAILABLE' });
  });

  it('needs the server’s token, and never repeats one', async () => {
    const own = await startServer(['--auth', 'right']);
    await serving(own.url, 'w', {}, { token: 'right' });
    const negate = (remote) => client(own.url, ['remote:w'], remote).tensor(2).neg().item();
    expect(await negate({ token: 'right' })).toBe(-2);
    for (const remote of [{}, { token: 'wrong' }])
      await expect(negate(remote)).rejects.toThrow(/^(?!.*wrong).*Authorization/);
    const refused = await ridgepoint('worker', '--server', own.url, '--token-file', fileWith('token', 'wrong\n'));
    expect(refused).toMatchObject({ code: 1, stderr: expect.stringMatching(/^(?!.*wrong).*Authorization.*\n$/) });
  });

  it('uses TLS with the given authority, and will not go without it', async ({ skip }) => {
    const [caFile, key] = ['cert.pem', 'key.pem'].map((name) => join(folder, name));
    const request =
      'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1,DNS:localhost';
    try {
      execFileSync('openssl', [...request.split(' '), '-out', caFile, '-keyout', key], { stdio: 'ignore' });
    } catch {
      skip('openssl is not installed');
    }
    const own = await startServer(['--tls', '--tlscert', caFile, '--tlskey', key]);
    await serving(own.url, 'w', {}, { tls: { caFile } });
    const negate = (url, remote) => client(url, ['remote'], remote).tensor(2).neg().item();
    expect(await negate(own.url, { tls: { caFile } })).toBe(-2);
    await expect(negate(own.url, {})).rejects.toThrow(/certificate/);
    await expect(negate(server.url, { tls: { caFile } })).rejects.toThrow(/tls/i);
  });

  it('opens no socket until asked, and lets a script exit by itself afterwards', async () => {
    const script = `
      import { Server, Socket } from 'node:net';
      let sockets = 0;
      for (const [type, name] of [[Socket, 'connect'], [Server, 'listen']]) {
        const real = type.prototype[name];
        type.prototype[name] = function (...args) { sockets++; return real.apply(this, args); };
      }
      const { configure, environment, tensor } = await import('${pathToFileURL(resolve('dist/node.js'))}');
      console.log(await tensor(1).neg().item(), (await environment()).network, sockets);
      configure({ remote: { servers: '${server.url}' } });
      const y = tensor(2).add(tensor([3])).to('remote:steady').neg();
      console.log(await y.item(), (await y.explain()).steps.at(-1).device, sockets);`;
    const { stdout, ...end } = await node(
      fileWith('script.mjs', script.replaceAll('console.log(', 'console.log("%s %j %s", ')),
    );
    expect({ stdout, ...end }).toEqual({ code: 0, stderr: '', stdout: '-1 [] 0\n-5 "remote:steady" 1\n' });
  });
});

/** Instantiates a file's tests for every device present. `settings.ts` lists the ways to narrow or deepen a run. */
import fc from 'fast-check';
import { afterAll, describe, it } from 'vitest';
import { DeviceUnavailableError } from '../../src/core/errors.ts';
import type { Device } from '../../src/devices/device.ts';
import { nodePlatform } from '../../src/node-platform.ts';
import { guarded } from '../devices/cpu/guard-pages.ts';
import { oracle } from '../oracle/reference.ts';
import { createRuntimeOn } from '../runtime/on-platform.ts';
import { probe } from './probe.ts';
import { EFFORT, NAMED_DEVICES, SEED } from './settings.ts';

const KINDS = ['cpu', 'wasm', 'cuda', 'webgpu', 'opencl', 'remote'];
/** Emulated GPUs compile slowly, and a worker repeats the CPU's kernels, so they get this share of the random cases. */
const SOFTWARE_SHARE = 0.25;
const WHEN_NAMED = 'it is emulated here, which `npm run test:emulated` covers';
/** From the third use on, weights are taken in their packed forms. */
const USES_TO_PACK = 4;

/** Runs computations on one device. They are called as `compute(...inputs, library)`, for it and for the oracle. */
export class Subject {
  readonly #device: Device;
  /** Generated machine code can corrupt the process, so it also runs between guard pages. */
  readonly #guards: boolean[];
  readonly #usual;

  constructor(device: Device) {
    this.#device = device;
    this.#guards = device.info.kind === 'cpu' && process.platform !== 'win32' ? [false, true] : [false];
    this.#usual = this.#guards.map((guard) => this.#open(0, guard));
  }

  get info() {
    return this.#device.info;
  }

  /** The public API, on this device alone. */
  get runtime() {
    return this.#usual[0].runtime;
  }

  /** Another runtime on this device, for the caller to close. */
  runtimeWith(options) {
    return this.#open(0, false, options).runtime;
  }

  /** Whether a device may refuse `dtype`, and this one does. */
  lacks(dtype: string) {
    const copy = { kind: 'load', dtype, input: 0, offset: 0, strides: [1] };
    const pieces = [{ shape: [2], formula: [copy], target: { offset: 0, strides: [1] } }];
    const buffer = { dtype, length: 2, reused: false };
    const step = { kind: 'map', inputs: [buffer], output: buffer, scalarCount: 0, pieces };
    return dtype === 'f64' && [...this.#device.candidates(step)].length === 0;
  }

  /** Checks the default candidates against the oracle. */
  async check(inputs, compute, label = '') {
    const expected = this.#expected(inputs, compute);
    for (const session of this.#usual) await this.#run(session, inputs, compute, expected, 1, label);
  }

  /** Checks every shortlisted candidate. With `reuse`, also once the same inputs have come back a few times. */
  async checkCandidates(inputs, compute, { label = '', reuse = false } = {}) {
    const expected = this.#expected(inputs, compute);
    for (let round = 0, rounds = 1; round < rounds; round++) {
      for (const guard of this.#guards) {
        const session = this.#open(round, guard);
        await this.#run(session, inputs, compute, expected, reuse ? USES_TO_PACK : 1, label).finally(
          session.runtime.close,
        );
        rounds = Math.max(rounds, session.probed.rounds);
      }
    }
  }

  /** A seeded property over a record of arbitraries. */
  forAll(cases: number, arbitraries, holds) {
    const numRuns = Math.ceil(
      cases * EFFORT * (this.info.software || this.info.kind === 'remote' ? SOFTWARE_SHARE : 1),
    );
    const property = fc.asyncProperty(fc.record(arbitraries, { noNullPrototype: true }), holds);
    return fc.assert(property, { seed: SEED, numRuns, unbiased: true, includeErrorInReport: true });
  }

  async close() {
    for (const { runtime } of this.#usual) await runtime.close();
    await this.#device.close();
  }

  #open(round: number, guard: boolean, options = {}) {
    const probed = probe(guard ? guarded(this.#device) : this.#device, round);
    const name = guard ? `${this.info.id} between guard pages` : this.info.id;
    const platform = { ...nodePlatform, backends: { [this.info.kind]: () => [probed.device] } };
    return { name, probed, runtime: createRuntimeOn(platform, { devices: [this.info.id], tuning: 'off', ...options }) };
  }

  #expected(inputs, compute) {
    return [compute(...inputs.map((input) => input.view?.(input) ?? input), oracle)].flat();
  }

  async #run({ name, probed, runtime }, inputs, compute, expected, uses: number, label: string) {
    if ([...inputs, ...expected].some(({ dtype }) => dtype === 'f64' && this.lacks(dtype))) return;
    const stored = inputs.map(({ values, shape, dtype }) => runtime.tensor(values, shape, dtype));
    for (let use = 1; use <= uses; use++) {
      probed.ran.clear();
      const views = stored.map((tensor, at) => inputs[at].view?.(tensor) ?? tensor);
      for (const [at, result] of [compute(...views, runtime)].flat().entries()) {
        const fault = await faultOf(result, expected[at]);
        if (!fault) continue;
        const given = inputs.map(describeType).join(', ');
        const ran = [...probed.ran].join(' | ') || 'nothing';
        throw new Error(`${name}: ${label} (${given}), result ${at}, use ${use}\n  ran ${ran}\n  ${fault}`);
      }
    }
  }
}

const describeType = ({ dtype, shape }) => `${dtype}[${shape}]`;

async function faultOf(result, expected): Promise<string | undefined> {
  const [type, expectedType] = [result, expected].map(describeType);
  if (type !== expectedType) return `is ${type}, expected ${expectedType}`;
  return result.data().then(
    (values) => expected.mismatch(values),
    (error) => error.stack,
  );
}

/** A worker of the suite's own, which has to accept every step that the planner makes. */
async function startCluster() {
  const { hasNatsServer, startServer } = await import('../worker/processes.ts');
  const { startWorker } = await import('../worker/cluster.ts');
  if (!hasNatsServer) throw new DeviceUnavailableError('nats-server is not installed');
  const server = await startServer();
  const remote = { servers: server.url, timeoutMs: 120_000 };
  const worker = await startWorker(remote, 'suite', { limits: { leaseMs: 600_000 } });
  afterAll(() => worker.stop().finally(server.kill));
  return { remote };
}

/** The first device of a kind, or why there is none. A device that was asked for by name has to be there. */
async function open(name: string): Promise<Device | string> {
  const kind = name.split(':')[0];
  if (kind === 'remote' && !NAMED_DEVICES) return WHEN_NAMED;
  // Where there is no GPU, this points Dawn at a software driver.
  if (kind === 'webgpu' && NAMED_DEVICES) await import('../devices/webgpu/dawn.ts');
  try {
    const options = kind === 'remote' ? await startCluster() : {};
    const devices = (await nodePlatform.backends[kind]?.(options)) ?? [];
    const device = devices.find(({ info }) => (name === kind || info.id === name) && (NAMED_DEVICES || !info.software));
    await Promise.all(devices.filter((other) => other !== device).map((other) => other.close()));
    if (!device)
      throw new DeviceUnavailableError(devices.length > 0 && !NAMED_DEVICES ? WHEN_NAMED : `${name}: not found`);
    return device;
  } catch (error) {
    if (NAMED_DEVICES || !(error instanceof DeviceUnavailableError)) throw error;
    return error.message;
  }
}

export async function onEveryDevice(define: (subject: Subject) => void) {
  for (const name of NAMED_DEVICES ?? KINDS) {
    const device = await open(name);
    if (typeof device === 'string') {
      it.skip(`${name} is left out: ${device}`, () => {});
      continue;
    }
    describe(device.info.id, () => {
      const subject = new Subject(device);
      afterAll(() => subject.close());
      define(subject);
    });
  }
}

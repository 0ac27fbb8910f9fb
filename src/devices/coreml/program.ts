/** One compiled model. It serves only once it has matched the host's own kernels, and only data that f16 can carry. */
import { BYTES } from '../../core/dtype.ts';
import { DeviceError } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import { paced } from '../../core/pacing.ts';
import { operandsOf, type Step, type StepInput, withReuse } from '../../graph/step.ts';
import type { Device, DeviceBuffer } from '../device.ts';
import { agree, fillPoison, fillSpecimen } from '../specimens.ts';
import { inputName, type Model, scalarName } from './model.ts';
import type { Sessions, Values } from './sessions.ts';

export interface Backing {
  readonly sessions: Sessions;
  /** Computes what programs are checked against, and whatever they may not. */
  readonly host: Device;
}

const bitsOf = (value: number): number => new Uint32Array(Float32Array.of(value).buffer)[0];
const FINITE_HALVES = [0, 0x7bff] as const;
const LARGEST_HALF = 65_504;
/** The least that the largest f32 value may be. With these, no product of operands and no result is an f16 subnormal. */
const LEAST = { operand: 2 ** -7, scalar: 2 ** -14, result: 2 ** -10, other: 0 };

type Sized = Pick<StepInput, 'dtype' | 'length'>;

export function sharedBuffer(byteLength: number): HostBuffer {
  return { buffer: new SharedArrayBuffer(byteLength), byteOffset: 0, byteLength };
}

function spanOf({ buffer }: HostBuffer, { dtype, length }: Sized): HostBuffer {
  return { buffer, byteOffset: 0, byteLength: length * BYTES[dtype] };
}

function valuesOf({ buffer }: HostBuffer, { dtype, length }: Sized, least: number): Values {
  if (dtype === 'f16') return { bits: new Uint16Array(buffer, 0, length), range: FINITE_HALVES };
  return { bits: new Uint32Array(buffer, 0, length), range: [bitsOf(least), bitsOf(LARGEST_HALF)] };
}

/** `buffers` are [output, ...inputs]. */
async function runOnHost(
  host: Device,
  given: Step,
  buffers: readonly HostBuffer[],
  scalars: readonly number[],
): Promise<void> {
  const step = withReuse(given, []);
  const [candidate] = host.candidates(step);
  const routine = await host.compile(step, candidate);
  const spans = [step.output, ...step.inputs].map((sized, at) => spanOf(buffers[at], sized));
  const own: DeviceBuffer[] = [];
  try {
    for (const bytes of [...spans.map(({ byteLength }) => byteLength), ...routine.scratch])
      own.push(await host.allocate(bytes || 1));
    for (let at = 1; at < spans.length; at++) await host.write(own[at], spans[at]);
    await host.launch(routine, own, scalars);
    await host.read(own[0], spans[0]);
  } finally {
    for (const buffer of own) host.free(buffer);
  }
}

export class Program {
  readonly #backing: Backing;
  readonly #step: Step;
  readonly #fixed: number | undefined;
  /** Absent once the host serves in its place. */
  #session: number | undefined;
  #isVerified = false;

  private constructor(backing: Backing, step: Step, fixed: number | undefined, session: number | undefined) {
    this.#backing = backing;
    this.#step = step;
    this.#fixed = fixed;
    this.#session = session;
  }

  /** `weights` hold the model's fixed input. */
  static async build(backing: Backing, step: Step, { bytes, fixed }: Model, weights?: HostBuffer): Promise<Program> {
    const values = fixed === undefined ? undefined : valuesOf(weights as HostBuffer, step.inputs[fixed], LEAST.operand);
    return new Program(backing, step, fixed, await backing.sessions.build(bytes, values));
  }

  /** Gives the time that it took, apart from verifying. */
  async launch(buffers: readonly HostBuffer[], scalars: readonly number[]): Promise<number> {
    if (!this.#isVerified) await this.#verify(buffers, scalars);
    const start = performance.now();
    const isDone = this.#isVerified && (await this.#run(buffers, scalars));
    if (!isDone) await runOnHost(this.#backing.host, this.#step, buffers, scalars);
    return performance.now() - start;
  }

  release(): void {
    if (this.#session !== undefined) this.#backing.sessions.release(this.#session);
    this.#session = undefined;
  }

  async #run([output, ...inputs]: readonly HostBuffer[], scalars: readonly number[]): Promise<boolean> {
    if (this.#session === undefined) return false;
    const step = this.#step;
    const operands = step.kind === 'conv' ? [step.image, step.filter] : operandsOf(step);
    const feeds: Record<string, Values> = {};
    step.inputs.forEach((sized, input) => {
      const least = operands.includes(input) ? LEAST.operand : LEAST.other;
      if (input !== this.#fixed) feeds[inputName(input)] = valuesOf(inputs[input], sized, least);
    });
    for (const [slot, scalar] of scalars.entries())
      feeds[scalarName(slot)] = valuesOf(Float32Array.of(scalar), { dtype: 'f32', length: 1 }, LEAST.scalar);
    return this.#backing.sessions.run(this.#session, feeds, valuesOf(output, step.output, LEAST.result));
  }

  /** On made-up inputs, since the real ones may be too plain to show a fault. */
  async #verify(real: readonly HostBuffer[], scalars: readonly number[]): Promise<void> {
    if (this.#session === undefined) return;
    const step = this.#step;
    const fresh = (sized: Sized): HostBuffer => sharedBuffer(sized.length * BYTES[sized.dtype]);
    const inputs = step.inputs.map((sized, input) => (input === this.#fixed ? real[1 + input] : fresh(sized)));
    for (const [input, { dtype, length }] of step.inputs.entries())
      if (input !== this.#fixed) await paced(fillSpecimen(inputs[input], { dtype, length, reused: false }, 0));
    const [expected, found] = [fresh(step.output), fresh(step.output)];
    await paced(fillPoison(found));
    // Weights that take these out of f16's range would do the same to most data.
    if (!(await this.#run([found, ...inputs], scalars))) return this.release();
    await runOnHost(this.#backing.host, step, [expected, ...inputs], scalars);
    this.#isVerified = await paced(agree(step, expected, found));
    if (this.#isVerified) return;
    this.release();
    throw new DeviceError(`coreml: its ${step.kind} program gave wrong answers, and will not be used`);
  }
}

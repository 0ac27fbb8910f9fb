/**
 * Core ML, through onnxruntime. A program with weights in it is a packed form of those weights, so the runtime makes it
 * once, keeps it with them, and evicts it like any other.
 */
import { totalmem } from 'node:os';
import { BYTES } from '../../core/dtype.ts';
import { copyInChunks, type HostBuffer } from '../../core/host-buffer.ts';
import type { Step } from '../../graph/step.ts';
import type { Candidate } from '../../kernels/program.ts';
import { closerOf } from '../abandoned.ts';
import { type Device, type DeviceInfo, type Figures, type Routine, UNKNOWN_HARDWARE } from '../device.ts';
import { type Model, modelOf } from './model.ts';
import { type Backing, Program, sharedBuffer } from './program.ts';

const CANDIDATE: Candidate = { family: 'coreml', schedule: {} };
/** Its buffers are host memory, which the host's own tensors need too. */
const MEMORY_SHARE = 0.25;
const MAX_BUFFER_BYTES = 2 ** 31;

interface Code extends Routine {
  /** Gives the time that it took, where that is of interest. */
  run(buffers: readonly HostBuffer[], scalars: readonly number[]): Promise<number | undefined>;
}

const unreferenced = new FinalizationRegistry<Program>((program) => program.release());

export class CoremlDevice implements Device<HostBuffer, Code> {
  readonly info: DeviceInfo;
  /** Set once it has been measured. */
  figures: (() => Figures) | undefined = undefined;
  readonly #backing: Backing;
  readonly #close: () => unknown;
  /** By the buffer of the form that each stands for. */
  readonly #programs = new Map<HostBuffer, Program>();
  #queue: Promise<unknown> = Promise.resolve();

  constructor(backing: Backing, name: string, driver: string) {
    this.#backing = backing;
    this.#close = closerOf(this, [backing.sessions, backing.host]);
    this.info = {
      id: 'coreml',
      kind: 'coreml',
      name,
      driver,
      chip: 'coreml',
      software: false,
      sharesHostMemory: false,
      memoryBytes: Math.floor(MEMORY_SHARE * totalmem()),
      maxBufferBytes: MAX_BUFFER_BYTES,
      hardware: { ...UNKNOWN_HARDWARE, features: ['f16'], deviations: ['it computes in f16'] },
    };
  }

  candidates(step: Step): Candidate[] {
    return modelOf(step) ? [CANDIDATE] : [];
  }

  async compile(step: Step): Promise<Code> {
    const model = modelOf(step) as Model;
    if (model.fixed !== undefined) return this.#withWeights(step, model, model.fixed);
    const program = await Program.build(this.#backing, step, model);
    const code: Code = { forms: [], scratch: [], run: (buffers, scalars) => program.launch(buffers, scalars) };
    unreferenced.register(code, program);
    return code;
  }

  allocate(byteLength: number): HostBuffer {
    return sharedBuffer(byteLength);
  }

  free(buffer: HostBuffer): void {
    void this.#inTurn(async () => this.#vacate(buffer));
  }

  write(buffer: HostBuffer, source: HostBuffer): Promise<void> {
    return this.#inTurn(() => {
      this.#vacate(buffer);
      return copyInChunks(source, { ...buffer, byteLength: source.byteLength });
    });
  }

  read(buffer: HostBuffer, target: HostBuffer): Promise<void> {
    return this.#inTurn(() => copyInChunks(buffer, target));
  }

  launch(
    code: Code,
    buffers: readonly HostBuffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Promise<void> {
    return this.#inTurn(async () => {
      this.#vacate(buffers[0]);
      const ms = await code.run(buffers, scalars);
      if (ms !== undefined) onTimed?.(ms);
    });
  }

  async finish(): Promise<void> {
    await this.#queue;
  }

  async close(): Promise<void> {
    await this.#queue;
    this.#programs.clear();
    await this.#close();
  }

  #withWeights(step: Step, model: Model, input: number): Code {
    const maker: Code = {
      forms: [],
      scratch: [],
      run: async ([form, weights]) =>
        void this.#programs.set(form, await Program.build(this.#backing, step, model, weights)),
    };
    // The form's buffer is never touched. It makes the program's copy of the weights count against the device's memory.
    const bytes = step.inputs[input].length * BYTES[step.inputs[input].dtype];
    const programIn = (buffers: readonly HostBuffer[]): Program =>
      this.#programs.get(buffers[1 + step.inputs.length]) as Program;
    return {
      forms: [{ input, key: JSON.stringify(step), bytes, maker }],
      scratch: [],
      run: (buffers, scalars) => programIn(buffers).launch(buffers, scalars),
    };
  }

  /** The pool may hand a form's buffer out again for anything. */
  #vacate(buffer: HostBuffer): void {
    this.#programs.get(buffer)?.release();
    this.#programs.delete(buffer);
  }

  #inTurn(work: () => Promise<void>): Promise<void> {
    const done = this.#queue.then(work);
    this.#queue = done.catch(() => {});
    return done;
  }
}

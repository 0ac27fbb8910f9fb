/** Compiles programs into pipelines, and turns a launch of one into dispatches. */
import { DeviceError } from '../../core/errors.ts';
import type { Awaitable } from '../../core/pacing.ts';
import { ceilDivide, roundUp } from '../../core/shape.ts';
import { emitWgsl } from '../../emit/wgsl/emit.ts';
import type { Kernel } from '../../ir/kernel.ts';
import type { Launch, Program } from '../../kernels/program.ts';
import { type CompiledLaunch, type CompiledProgram, inSlices, ProgramCache, resolveArgument } from '../programs.ts';
import type { AdapterFacts, Dispatch } from './link.ts';
import { BUFFER_ALIGNMENT, type GpuBuffer, type Queue } from './queue.ts';

interface Pipeline {
  readonly id: number;
  /** For each buffer of the kernel, how many bindings it spans. */
  readonly windows: readonly number[];
  readonly arguments: Kernel['arguments'];
}

interface WindowedKernel extends Kernel {
  readonly windows: readonly number[];
}

export type GpuRoutine = CompiledProgram<Pipeline>;

const floatWord = new Float32Array(1);
const floatBits = new Int32Array(floatWord.buffer);

export class Routines {
  /** The most that one binding shows. */
  readonly #bindingBytes: number;
  /** What each binding shows of a larger buffer: a power of two, so that finding the window is a shift. */
  readonly #windowBytes: number;
  readonly #maxBindings: number;
  readonly #queue: Queue;
  readonly #cache: ProgramCache<Pipeline>;

  constructor(queue: Queue, { limits }: AdapterFacts, componentStores: boolean) {
    this.#queue = queue;
    this.#bindingBytes = limits.maxStorageBufferBindingSize - (limits.maxStorageBufferBindingSize % BUFFER_ALIGNMENT);
    this.#windowBytes = 2 ** Math.floor(Math.log2(this.#bindingBytes));
    this.#maxBindings = limits.maxStorageBuffersPerShaderStage;
    this.#cache = new ProgramCache({
      compile: (kernel) => this.#compileKernel(kernel as WindowedKernel, componentStores),
      serial: true,
      free: ({ id }) => queue.release(id),
    });
  }

  windowsOf(byteLength: number): number {
    return byteLength <= this.#bindingBytes ? 1 : ceilDivide(byteLength, this.#windowBytes);
  }

  /** `operandBytes` are the sizes of the output and then the inputs. */
  compile(program: Program, operandBytes: readonly number[]): Awaitable<GpuRoutine> {
    return this.#cache.compile(this.#windowed(program, operandBytes));
  }

  launch(
    routine: GpuRoutine,
    buffers: readonly GpuBuffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): void {
    this.#queue.launch({
      dispatches: routine.launches.map((launch) => this.#dispatchOf(launch, buffers, scalars)),
      output: buffers[0],
      inputs: buffers.slice(1, buffers.length - routine.scratch.length),
      onTimed,
      owner: routine,
    });
  }

  close(): void {
    this.#cache.close();
  }

  /** The same kernel is another pipeline when its buffers span other numbers of bindings. */
  #windowed({ launches, forms, scratch }: Program, operandBytes: readonly number[]): Program {
    const sizes = [...operandBytes, ...forms.map(({ bytes }) => bytes), ...scratch];
    const withWindows = (launch: Launch): Launch => {
      const windows = launch.buffers.map((buffer) => this.windowsOf(sizes[buffer]));
      return {
        ...launch,
        key: `${windows} ${launch.key}`,
        build: (): WindowedKernel => ({ ...launch.build(), windows }),
      };
    };
    return {
      launches: launches.map(withWindows),
      forms: forms.map((form) => ({
        ...form,
        maker: this.#windowed(form.maker, [form.bytes, operandBytes[1 + form.input]]),
      })),
      scratch,
    };
  }

  async #compileKernel(kernel: WindowedKernel, componentStores: boolean): Promise<Pipeline> {
    const { windows } = kernel;
    const writable = kernel.buffers.flatMap((buffer) => new Array<boolean>(windows[buffer.slot]).fill(buffer.writable));
    if (writable.length > this.#maxBindings) {
      throw new DeviceError(
        `webgpu: ${kernel.name} needs ${writable.length} bindings, and a shader may have ${this.#maxBindings}`,
      );
    }
    const source = await inSlices(emitWgsl(kernel, { windows, windowBytes: this.#windowBytes, componentStores }));
    return { id: await this.#queue.createPipeline(source, writable), windows, arguments: kernel.arguments };
  }

  #dispatchOf(launch: CompiledLaunch<Pipeline>, buffers: readonly GpuBuffer[], scalars: readonly number[]): Dispatch {
    const pipeline = launch.kernel.code;
    const bindings: [number, number, number][] = [];
    pipeline.windows.forEach((windows, slot) => {
      const { id, byteLength } = buffers[launch.buffers[slot]];
      const span = windows === 1 ? this.#bindingBytes : this.#windowBytes;
      for (let offset = 0; offset < windows * span; offset += span) {
        bindings.push([id, offset, Math.min(span, roundUp(byteLength, BUFFER_ALIGNMENT) - offset)]);
      }
    });
    const words = launch.arguments.map((argument, slot) => {
      const value = resolveArgument(argument, scalars);
      if (pipeline.arguments[slot] !== 'f32') return value | 0;
      floatWord[0] = value;
      return floatBits[0];
    });
    return { pipeline: pipeline.id, bindings, words, groups: launch.groups };
  }
}

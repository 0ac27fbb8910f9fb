/**
 * A device's context and its one in-order queue. Launches are queued from this thread; whatever may be slow runs on a
 * helper. A copy is queued by its helper, so calls made in the meantime wait for it, to keep their order.
 */
import { DeviceError, messageOf } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import type { Awaitable } from '../../core/pacing.ts';
import { emitOpencl, entryName } from '../../emit/opencl/emit.ts';
import type { Kernel } from '../../ir/kernel.ts';
import { resultCell, textOf } from '../library.ts';
import { type CompiledLaunch, inSlices, ProgramCache, resolveArgument } from '../programs.ts';
import type { Description } from './describe.ts';
import { handleCell, type Loader } from './loader.ts';

const QUEUE_PROFILING = 1 << 1;
const MEMORY_READ_WRITE = 1 << 0;
const CONTENT_UNDEFINED = 1 << 1;
const BUILD_LOG = 0x1183;
const [STARTED_AT, ENDED_AT] = [0x1282, 0x1283];
const BLOCKING = 1;
const NO_WAITS = [0, null, null] as const;
const MAX_LOG_CHARACTERS = 500;
/** Drivers place this much in well under a millisecond, which beats a trip to a helper thread. */
const QUICK_ALLOCATION_BYTES = 2 ** 20;

type ArgumentCell = Int32Array | BigInt64Array | Float32Array | Float64Array;

export interface OpenclKernel {
  readonly handle: number;
  readonly workgroupSize: number;
  /** For each argument, memory of its type. */
  readonly cells: readonly ArgumentCell[];
}

interface Timer {
  readonly events: readonly number[];
  readonly onTimed: (ms: number) => void;
}

export class Session {
  readonly programs: ProgramCache<OpenclKernel>;
  readonly #loader: Loader;
  readonly #description: Description;
  readonly #context: number;
  readonly #queue: number;
  readonly #kernels = new Set<number>();
  readonly #buffers = new Set<number>();
  readonly #timers: Timer[] = [];
  /** An address does not keep its memory alive. */
  readonly #copying = new Set<HostBuffer>();
  /** What helpers are doing with this context, which closing waits for. */
  readonly #running = new Set<Promise<unknown>>();
  /** Settles when the last call that waits for a copy has been queued. */
  #backlog: Promise<unknown> | undefined;
  readonly #handle = resultCell();
  readonly #globalSize = new BigUint64Array(3);
  readonly #localSize = new BigUint64Array(3).fill(1n);

  static async open(loader: Loader, description: Description): Promise<Session> {
    const context = await loader.createOffThread(
      'clCreateContext',
      null,
      1,
      handleCell(description.handle),
      null,
      null,
    );
    try {
      const queue = await loader.createOffThread('clCreateCommandQueue', context, description.handle, QUEUE_PROFILING);
      return new Session(loader, description, context, queue);
    } catch (error) {
      await loader.attempt('clReleaseContext', context);
      throw error;
    }
  }

  private constructor(loader: Loader, description: Description, context: number, queue: number) {
    this.#loader = loader;
    this.#description = description;
    this.#context = context;
    this.#queue = queue;
    this.programs = new ProgramCache({
      compile: (kernel) => this.#track(this.#build(kernel)),
      free: ({ handle }) => this.#kernels.delete(handle) && this.#track(loader.attempt('clReleaseKernel', handle)),
    });
  }

  /** Drivers put off finding the memory until first use. Moving the buffer to the device makes a failure show here. */
  allocate(byteLength: number): Awaitable<number> {
    const handle = this.#loader.create('clCreateBuffer', this.#context, MEMORY_READ_WRITE, byteLength, null);
    const args = [this.#queue, 1, handleCell(handle), CONTENT_UNDEFINED, ...NO_WAITS];
    const abandon = (error: unknown): never => {
      this.free(handle);
      throw error;
    };
    this.#buffers.add(handle);
    if (byteLength > QUICK_ALLOCATION_BYTES) {
      return this.#track(this.#loader.offThread('clEnqueueMigrateMemObjects', ...args).then(() => handle, abandon));
    }
    try {
      this.#loader.call('clEnqueueMigrateMemObjects', ...args);
      return handle;
    } catch (error) {
      return abandon(error);
    }
  }

  /** The driver keeps the memory until the queued work that uses it is done. */
  free(handle: number): void {
    this.#inOrder(() => {
      if (this.#buffers.delete(handle)) this.#loader.api.clReleaseMemObject(handle);
    });
  }

  copy(direction: 'clEnqueueWriteBuffer' | 'clEnqueueReadBuffer', handle: number, host: HostBuffer): Awaitable<void> {
    return this.#inOrder(async () => {
      const address = host.address ?? this.#loader.addressOf(host.buffer) + host.byteOffset;
      this.#copying.add(host);
      try {
        await this.#loader.offThread(
          direction,
          this.#queue,
          handle,
          BLOCKING,
          0,
          host.byteLength,
          address,
          ...NO_WAITS,
        );
      } finally {
        this.#copying.delete(host);
      }
      this.#reportTimers();
    });
  }

  launch(
    launches: readonly CompiledLaunch<OpenclKernel>[],
    buffers: readonly { readonly handle: number }[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Awaitable<void> {
    return this.#inOrder(() => {
      const events: number[] = [];
      try {
        for (const [at, launch] of launches.entries()) {
          const timed = onTimed !== undefined && (at === 0 || at === launches.length - 1);
          this.#enqueue(launch, buffers, scalars, timed);
          if (timed) events.push(Number(this.#handle[0]));
        }
        this.#loader.call('clFlush', this.#queue);
      } catch (error) {
        for (const event of events) this.#loader.api.clReleaseEvent(event);
        throw error;
      }
      if (onTimed) this.#timers.push({ events, onTimed });
      this.#reportTimers();
    });
  }

  async finish(): Promise<void> {
    await this.#backlog;
    await this.#track(this.#loader.offThread('clFinish', this.#queue));
    this.#reportTimers();
  }

  /** A lost device fails each of these, and there is nothing more to do about it. */
  async close(): Promise<void> {
    this.programs.close();
    await this.#backlog;
    await Promise.allSettled(this.#running);
    await this.#loader.attempt('clFinish', this.#queue);
    for (const event of this.#timers.splice(0).flatMap(({ events }) => events)) this.#loader.api.clReleaseEvent(event);
    for (const [handles, release] of [
      [this.#kernels, 'clReleaseKernel'],
      [this.#buffers, 'clReleaseMemObject'],
    ] as const) {
      for (const handle of handles) if (handles.delete(handle)) await this.#loader.attempt(release, handle);
    }
    await this.#loader.attempt('clReleaseCommandQueue', this.#queue);
    await this.#loader.attempt('clReleaseContext', this.#context);
  }

  async #build(kernel: Kernel): Promise<OpenclKernel> {
    const loader = this.#loader;
    const { handle: device, target, buildOptions } = this.#description;
    const source = new TextEncoder().encode(`${await inSlices(emitOpencl(kernel, target))}\0`);
    const lengths = handleCell(source.length - 1);
    const program = loader.create(
      'clCreateProgramWithSource',
      this.#context,
      1,
      handleCell(loader.addressOf(source)),
      lengths,
    );
    try {
      await loader.offThread('clBuildProgram', program, 0, null, buildOptions, null, null);
      const handle = await loader.createOffThread('clCreateKernel', program, entryName(kernel));
      this.#kernels.add(handle);
      const index = kernel.indexBits === 64 ? BigInt64Array : Int32Array;
      const cellTypes = { index, i32: Int32Array, bool: Int32Array, f32: Float32Array, f64: Float64Array };
      return {
        handle,
        workgroupSize: kernel.workgroupSize,
        cells: kernel.arguments.map((type) => new cellTypes[type](1)),
      };
    } catch (cause) {
      if (!(cause instanceof DeviceError)) throw cause;
      const log = textOf(loader.info('clGetProgramBuildInfo', program, device, BUILD_LOG) ?? new Uint8Array(1));
      const summary = `${kernel.name} (${source.length} bytes of OpenCL C) did not compile: ${messageOf(cause)}`;
      throw new DeviceError(`${summary}\n${log.slice(0, MAX_LOG_CHARACTERS)}`, { cause });
    } finally {
      // The kernel holds on to its program.
      loader.api.clReleaseProgram(program);
    }
  }

  /** With `timed`, leaves an event in `#handle`. */
  #enqueue(
    launch: CompiledLaunch<OpenclKernel>,
    buffers: readonly { readonly handle: number }[],
    scalars: readonly number[],
    timed: boolean,
  ): void {
    const { handle, workgroupSize, cells } = launch.kernel.code;
    let slot = 0;
    for (const position of launch.buffers) {
      this.#handle[0] = BigInt(buffers[position].handle);
      this.#loader.call('clSetKernelArg', handle, slot++, this.#handle.byteLength, this.#handle);
    }
    for (const [at, cell] of cells.entries()) {
      const value = resolveArgument(launch.arguments[at], scalars);
      cell[0] = cell instanceof BigInt64Array ? BigInt(value) : value;
      this.#loader.call('clSetKernelArg', handle, slot++, cell.byteLength, cell);
    }
    const [x, y = 1, z = 1] = launch.groups;
    this.#globalSize.set([x * workgroupSize, y, z].map(BigInt));
    this.#localSize[0] = BigInt(workgroupSize);
    const sizes = [3, null, this.#globalSize, this.#localSize];
    this.#loader.call('clEnqueueNDRangeKernel', this.#queue, handle, ...sizes, 0, null, timed ? this.#handle : null);
  }

  /** Reports the launches that have ended. An event gives no times until then. */
  #reportTimers(): void {
    const timeOf = (event: number, which: number): bigint | undefined =>
      this.#loader.api.clGetEventProfilingInfo(event, which, 8, this.#handle, null) === 0 ? this.#handle[0] : undefined;
    while (this.#timers.length > 0) {
      const { events, onTimed } = this.#timers[0];
      const [endNs, startNs] = [timeOf(events[events.length - 1], ENDED_AT), timeOf(events[0], STARTED_AT)];
      if (startNs === undefined || endNs === undefined) return;
      this.#timers.shift();
      for (const event of events) this.#loader.api.clReleaseEvent(event);
      onTimed(Number(endNs - startNs) / 1e6);
    }
  }

  #inOrder(action: () => Awaitable<void>): Awaitable<void> {
    const result = this.#backlog ? this.#backlog.then(action) : action();
    if (!(result instanceof Promise)) return;
    const settle = (): void => {
      if (this.#backlog === backlog) this.#backlog = undefined;
    };
    const backlog: Promise<void> = result.then(settle, settle);
    this.#backlog = backlog;
    return result;
  }

  #track<Result>(work: Promise<Result>): Promise<Result> {
    const forget = (): boolean => this.#running.delete(work);
    this.#running.add(work);
    work.then(forget, forget);
    return work;
  }
}

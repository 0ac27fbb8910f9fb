/** The system's OpenCL loader, and what its status codes mean to us. */
import { DeviceError, DeviceLostError, OutOfMemoryError } from '../../core/errors.ts';
import {
  type Argument,
  declareAll,
  HelperThreads,
  type Koffi,
  type NativeFunction,
  preload,
  prototypeOf,
  resultCell,
} from '../library.ts';

const INFO = 'uint, size_t, void *, void *';
const WAITS = 'uint, void *, void *';

/** These return a status. `uintptr_t` is a handle or an address that we hold as a number; `void *` is memory of ours. */
const FUNCTIONS = {
  clGetPlatformIDs: 'uint, void *, void *',
  clGetDeviceIDs: 'uintptr_t, uint64_t, uint, void *, void *',
  clGetDeviceInfo: `uintptr_t, ${INFO}`,
  clGetProgramBuildInfo: `uintptr_t, uintptr_t, ${INFO}`,
  clGetEventProfilingInfo: `uintptr_t, ${INFO}`,
  clBuildProgram: 'uintptr_t, uint, void *, str, void *, void *',
  clSetKernelArg: 'uintptr_t, uint, size_t, void *',
  clEnqueueNDRangeKernel: `uintptr_t, uintptr_t, uint, void *, void *, void *, ${WAITS}`,
  clEnqueueMigrateMemObjects: `uintptr_t, uint, void *, uint64_t, ${WAITS}`,
  clEnqueueWriteBuffer: `uintptr_t, uintptr_t, uint, size_t, size_t, uintptr_t, ${WAITS}`,
  clEnqueueReadBuffer: `uintptr_t, uintptr_t, uint, size_t, size_t, uintptr_t, ${WAITS}`,
  clFlush: 'uintptr_t',
  clFinish: 'uintptr_t',
  clReleaseEvent: 'uintptr_t',
  clReleaseKernel: 'uintptr_t',
  clReleaseProgram: 'uintptr_t',
  clReleaseMemObject: 'uintptr_t',
  clReleaseCommandQueue: 'uintptr_t',
  clReleaseContext: 'uintptr_t',
} as const;

/** These return a handle, and leave their status behind one more parameter. */
const CREATORS = {
  clCreateContext: 'void *, uint, void *, void *, void *',
  clCreateCommandQueue: 'uintptr_t, uintptr_t, uint64_t',
  clCreateBuffer: 'uintptr_t, uint64_t, size_t, void *',
  clCreateProgramWithSource: 'uintptr_t, uint, void *, void *',
  clCreateKernel: 'uintptr_t, str',
} as const;

type OpenclFunction = keyof typeof FUNCTIONS;
type Creator = keyof typeof CREATORS;

/** CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY and CL_INVALID_BUFFER_SIZE. */
const OUT_OF_MEMORY: ReadonlySet<number> = new Set([-4, -6, -61]);
/** CL_DEVICE_NOT_AVAILABLE, CL_INVALID_CONTEXT and CL_INVALID_COMMAND_QUEUE, which drivers give after a reset. */
const LOST: ReadonlySet<number> = new Set([-2, -34, -36]);
/** Calls that wait for queued work. When one fails, nothing says which results are still good. */
const WAITING: ReadonlySet<string> = new Set(['clFinish', 'clEnqueueReadBuffer']);

function check(status: number, name: string): void {
  if (status === 0) return;
  const message = `${name} failed with OpenCL error ${status}`;
  if (OUT_OF_MEMORY.has(status)) throw new OutOfMemoryError(message);
  throw LOST.has(status) || WAITING.has(name) ? new DeviceLostError(message) : new DeviceError(message);
}

function creatorPrototype(name: Creator): string {
  return `uintptr_t ${name}(${CREATORS[name]}, void *)`;
}

export function handleCell(handle: number): BigUint64Array {
  return resultCell().fill(BigInt(handle));
}

export class Loader {
  /** For calls whose failure is an answer; the others go through `call`. */
  readonly api: Readonly<Record<OpenclFunction, NativeFunction>>;
  readonly #koffi: Koffi;
  readonly #library: string;
  readonly #helpers: HelperThreads;
  readonly #creators: Readonly<Record<string, NativeFunction>>;

  static async load(library: string): Promise<Loader> {
    const { default: koffi } = await import('koffi');
    if (!(await preload(koffi, library))) throw new Error(`no OpenCL loader was found (${library} does not load)`);
    return new Loader(koffi, library);
  }

  private constructor(koffi: Koffi, library: string) {
    const loaded = koffi.load(library);
    const creators = Object.keys(CREATORS) as Creator[];
    this.api = declareAll(koffi, library, FUNCTIONS);
    this.#koffi = koffi;
    this.#library = library;
    this.#helpers = new HelperThreads(koffi);
    this.#creators = Object.fromEntries(creators.map((name) => [name, loaded.func(creatorPrototype(name))]));
  }

  call(name: OpenclFunction, ...args: Argument[]): void {
    check(this.api[name](...args), name);
  }

  /** Runs a slow function on a helper thread, and gives its status. */
  async attempt(name: OpenclFunction, ...args: Argument[]): Promise<number> {
    const { status } = await this.#helpers.run([
      { library: this.#library, prototype: prototypeOf(name, FUNCTIONS), args },
    ]);
    return status;
  }

  async offThread(name: OpenclFunction, ...args: Argument[]): Promise<void> {
    check(await this.attempt(name, ...args), name);
  }

  create(name: Creator, ...args: Argument[]): number {
    const status = new Int32Array(resultCell().buffer);
    const handle = this.#creators[name](...args, status);
    check(status[0], name);
    return handle;
  }

  async createOffThread(name: Creator, ...args: Argument[]): Promise<number> {
    const status = new Int32Array(resultCell().buffer);
    const call = { library: this.#library, prototype: creatorPrototype(name), args: [...args, status] };
    const { status: handle } = await this.#helpers.run([call]);
    check(status[0], name);
    return handle;
  }

  /** The whole answer of a `clGet…Info` function, or nothing when the driver does not know the question. */
  info(name: OpenclFunction, ...subject: Argument[]): Uint8Array | undefined {
    const length = resultCell();
    if (this.api[name](...subject, 0, null, length) !== 0) return undefined;
    const bytes = new Uint8Array(Number(length[0]));
    return this.api[name](...subject, bytes.length, bytes, null) === 0 ? bytes : undefined;
  }

  /** The caller keeps `memory` alive for as long as the address is in use. */
  addressOf(memory: ArrayBufferLike | ArrayBufferView): number {
    return Number(this.#koffi.address(memory));
  }
}

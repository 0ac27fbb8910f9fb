/** The CUDA driver API, and what its status codes mean to us. */
import {
  DeviceError,
  DeviceLostError,
  DeviceUnavailableError,
  messageOf,
  OutOfMemoryError,
} from '../../core/errors.ts';
import {
  type Argument,
  type Call,
  declareAll,
  HelperThreads,
  type Koffi,
  type NativeFunction,
  preload,
  prototypeOf,
  resultCell,
} from '../library.ts';

/** `uintptr_t` is a handle or an address that we hold as a number; `void *` is memory of ours. */
export const DRIVER_FUNCTIONS = {
  cuInit: 'uint',
  cuDriverGetVersion: 'void *',
  cuGetErrorName: 'int, void *',
  cuDeviceGetCount: 'void *',
  cuDeviceGet: 'void *, int',
  cuDeviceGetName: 'void *, int, int',
  cuDeviceGetPCIBusId: 'void *, int, int',
  cuDeviceGetAttribute: 'void *, int, int',
  cuDeviceTotalMem_v2: 'void *, int',
  cuDevicePrimaryCtxRetain: 'void *, int',
  cuDevicePrimaryCtxRelease_v2: 'int',
  cuCtxSetCurrent: 'uintptr_t',
  cuCtxSynchronize: '',
  cuStreamCreate: 'void *, uint',
  cuStreamDestroy_v2: 'uintptr_t',
  cuStreamWaitEvent: 'uintptr_t, uintptr_t, uint',
  cuEventCreate: 'void *, uint',
  cuEventDestroy_v2: 'uintptr_t',
  cuEventRecord: 'uintptr_t, uintptr_t',
  cuEventQuery: 'uintptr_t',
  cuEventElapsedTime: 'void *, uintptr_t, uintptr_t',
  cuMemAlloc_v2: 'void *, size_t',
  cuMemFree_v2: 'uintptr_t',
  cuMemHostRegister_v2: 'uintptr_t, size_t, uint',
  cuMemHostUnregister: 'uintptr_t',
  cuMemcpyHtoDAsync_v2: 'uintptr_t, uintptr_t, size_t, uintptr_t',
  cuMemcpyDtoHAsync_v2: 'uintptr_t, uintptr_t, size_t, uintptr_t',
  cuModuleLoadDataEx: 'void *, str, uint, void *, void *',
  cuModuleUnload: 'uintptr_t',
  cuModuleGetFunction: 'void *, uintptr_t, str',
  cuFuncSetAttribute: 'uintptr_t, int, int',
  cuLaunchKernel: 'uintptr_t, uint, uint, uint, uint, uint, uint, uint, uintptr_t, uintptr_t, uintptr_t',
  cuGraphCreate: 'void *, uint',
  cuGraphDestroy: 'uintptr_t',
  cuGraphAddKernelNode: 'void *, uintptr_t, void *, size_t, uintptr_t',
  cuGraphAddDependencies: 'uintptr_t, void *, void *, size_t',
  cuGraphAddDependencies_v2: 'uintptr_t, void *, void *, void *, size_t',
  cuGraphInstantiateWithFlags: 'void *, uintptr_t, uint64_t',
  cuGraphExecKernelNodeSetParams: 'uintptr_t, uintptr_t, uintptr_t',
  cuGraphExecDestroy: 'uintptr_t',
  cuGraphLaunch: 'uintptr_t, uintptr_t',
  cuTensorMapEncodeTiled: 'uintptr_t, int, uint, uintptr_t, void *, void *, void *, void *, int, int, int, int',
  cuTensorMapEncodeIm2col:
    'uintptr_t, int, uint, uintptr_t, void *, void *, void *, void *, uint, uint, void *, int, int, int, int',
} as const;

export type DriverFunction = keyof typeof DRIVER_FUNCTIONS;

export const NOT_READY = 600;
const OUT_OF_MEMORY = 2;
/** Faults that leave a context unusable for the rest of the process: bad addresses, traps, timeouts, ECC errors. */
const STICKY: ReadonlySet<number> = new Set([
  4, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 810, 911, 999,
]);
/** CUDA 11.4, the first with every graph function that we call. */
const OLDEST_VERSION = 11_040;

const loaded = new Map<string, Promise<Driver>>();

export class Driver {
  readonly koffi: Koffi;
  readonly api: Readonly<Record<DriverFunction, NativeFunction>>;
  readonly helpers: HelperThreads;
  /** 1000 × major + 10 × minor */
  readonly version: number;
  readonly #library: string;

  /** One per process and library, started. */
  static load(library: string): Promise<Driver> {
    const driver = loaded.get(library) ?? Driver.#start(library);
    loaded.set(library, driver);
    return driver;
  }

  static async #start(library: string): Promise<Driver> {
    try {
      const { default: koffi } = await import('koffi');
      if (!(await preload(koffi, library))) throw new Error(`no NVIDIA driver was found (${library} does not load)`);
      const driver = new Driver(koffi, library);
      if (driver.version < OLDEST_VERSION) throw new Error('the NVIDIA driver is older than CUDA 11.4');
      await driver.offThread(driver.call('cuInit', 0));
      return driver;
    } catch (cause) {
      throw new DeviceUnavailableError(messageOf(cause), { cause });
    }
  }

  private constructor(koffi: Koffi, library: string) {
    this.koffi = koffi;
    this.#library = library;
    this.api = declareAll(koffi, library, DRIVER_FUNCTIONS);
    this.helpers = new HelperThreads(koffi);
    this.version = this.query('cuDriverGetVersion');
  }

  /** Calls a quick function whose first parameter receives its result. */
  query(name: DriverFunction, ...args: Argument[]): number {
    const cell = resultCell();
    this.check(this.api[name](cell, ...args), name);
    return Number(cell[0]);
  }

  call(name: DriverFunction, ...args: Argument[]): Call {
    return { library: this.#library, prototype: prototypeOf(name, DRIVER_FUNCTIONS), args };
  }

  async offThread(...calls: Call[]): Promise<void> {
    const { status, position } = await this.helpers.run(calls);
    if (status !== 0) this.check(status, calls[position].prototype.split(/[ (]/)[1]);
  }

  check(status: number, name: string): void {
    if (status === 0) return;
    // Libraries on top of the driver number their statuses differently.
    if (!(name in DRIVER_FUNCTIONS)) throw new DeviceError(`${name} failed with status ${status}`);
    const text = resultCell();
    const known = this.api.cuGetErrorName(status, text) === 0;
    const message = `${name} failed with ${known ? this.koffi.decode(text, 'str') : 'an unknown error'} (${status})`;
    if (STICKY.has(status)) throw new DeviceLostError(message);
    throw status === OUT_OF_MEMORY ? new OutOfMemoryError(message) : new DeviceError(message);
  }

  /** The caller keeps `memory` alive for as long as the address is in use. */
  addressOf(memory: ArrayBufferLike | ArrayBufferView): number {
    return Number(this.koffi.address(memory));
  }
}

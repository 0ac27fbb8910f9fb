/** The WebAssembly device, wherever it runs. `open.ts` and `open-browser.ts` supply its threads. */
import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import { bytesOf, type HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, andThen, pace } from '../../core/pacing.ts';
import { VECTOR_BYTES } from '../../emit/wasm/assembler.ts';
import type { Step } from '../../graph/step.ts';
import { cpuRecipes } from '../../kernels/cpu/recipes.ts';
import type { Candidate, Recipe } from '../../kernels/program.ts';
import type { CpuTarget } from '../../kernels/target.ts';
import { closerOf } from '../abandoned.ts';
import type { Device, DeviceInfo } from '../device.ts';
import { type HostRoutine, layOutJob } from '../host/job.ts';
import { Runner } from '../host/runner.ts';
import { ProgramCache } from '../programs.ts';
import { dialectOf, type EngineSupport, probeEngine } from './engine.ts';
import { type WasmBuffer, type WasmCode, WasmExecutor } from './executor.ts';
import { Heap } from './heap.ts';
import type { Spawn } from './pool.ts';

/** Copied between looks at the clock. Into pages never touched before, this takes about a millisecond. */
const COPY_BYTES = 1 << 20;
/** WebAssembly cannot ask, so these are sizes that nearly every processor of the last decade reaches. */
const ASSUMED_CACHE_BYTES = [32 << 10, 512 << 10, 8 << 20] as const;
/** V8 on x86-64 keeps one of the sixteen for itself. */
const VECTOR_REGISTERS = 15;
/** Indices are signed 32-bit integers, and count bytes in a `u8` buffer. This leaves them room to overshoot. */
const MAX_BUFFER_BYTES = 2 ** 31 - 2 ** 24;

interface WasmHost {
  /** The engine and its version. */
  readonly engine: string;
  readonly threads: number;
  /** Absent where memory cannot be shared with workers. */
  readonly spawn?: Spawn;
}

export function openWasmOn(host: WasmHost): WasmDevice {
  try {
    const support = probeEngine();
    if (!support.simd) throw new Error('this JavaScript engine has no WebAssembly SIMD');
    return new WasmDevice(host, support);
  } catch (error) {
    throw new DeviceUnavailableError(`wasm: ${messageOf(error)}`, { cause: error });
  }
}

function copyInSlices(byteLength: number, copy: (start: number, end: number) => void, from = 0): Awaitable<void> {
  for (let start = from; ; start += COPY_BYTES) {
    const end = Math.min(byteLength, start + COPY_BYTES);
    copy(start, end);
    if (end === byteLength) return;
    const turn = pace();
    if (turn) return turn.then(() => copyInSlices(byteLength, copy, end));
  }
}

function describe({ engine, threads, spawn }: WasmHost, support: EngineSupport, memoryBytes: number): DeviceInfo {
  const optional = { 'relaxed-simd': support.relaxedSimd, fma: support.fused, threads: spawn !== undefined };
  const features = ['simd128', ...Object.entries(optional).flatMap(([name, present]) => (present ? [name] : []))];
  return {
    id: 'wasm',
    kind: 'wasm',
    name: 'WebAssembly SIMD',
    driver: `${engine}, ${features.join(' ')}, ${threads} ${threads === 1 ? 'thread' : 'threads'}`,
    chip: 'host',
    software: false,
    sharesHostMemory: false,
    memoryBytes,
    maxBufferBytes: Math.min(memoryBytes, MAX_BUFFER_BYTES),
    hardware: {
      computeUnits: threads,
      clockMHz: null,
      cacheBytes: {},
      vectorBytes: VECTOR_BYTES,
      subgroupSize: null,
      maxWorkgroupSize: null,
      tensorCores: [],
      features,
      deviations: [],
    },
  };
}

class WasmDevice implements Device<WasmBuffer, HostRoutine<WasmCode>> {
  readonly info: DeviceInfo;
  readonly #target: CpuTarget;
  readonly #heap: Heap;
  readonly #release: () => Awaitable<void>;
  readonly #programs: ProgramCache<WasmCode>;
  readonly #runner: Runner<WasmBuffer, WasmCode>;

  constructor(host: WasmHost, support: EngineSupport) {
    const { threads, spawn } = host;
    const features = { relaxedSimd: support.relaxedSimd, sharedMemory: spawn !== undefined };
    this.#heap = new Heap(features.sharedMemory);
    const executor = new WasmExecutor(this.#heap, features, threads, spawn);
    this.#programs = new ProgramCache(executor);
    this.#runner = new Runner(executor);
    this.#release = closerOf(this, [this.#runner, this.#programs, executor]);
    this.info = describe(host, support, this.#heap.capacity);
    this.#target = {
      ...dialectOf(support.fused),
      vectorBytes: VECTOR_BYTES,
      // A multiply-add in two instructions needs a register for the product.
      vectorRegisters: support.fused ? VECTOR_REGISTERS : VECTOR_REGISTERS - 1,
      cacheBytes: ASSUMED_CACHE_BYTES,
      threads,
    };
  }

  candidates(step: Step): Iterable<Candidate> {
    return cpuRecipes(step, this.#target);
  }

  compile(_: Step, candidate: Candidate): Awaitable<HostRoutine<WasmCode>> {
    const compiled = this.#programs.compile((candidate as Recipe).program());
    return andThen(compiled, (program) => layOutJob(program, this.#target.threads));
  }

  allocate(byteLength: number): WasmBuffer {
    return { address: this.#heap.allocate(byteLength), byteLength };
  }

  free({ address, byteLength }: WasmBuffer): void {
    this.#heap.free(address, byteLength);
  }

  write({ address }: WasmBuffer, source: HostBuffer): Awaitable<void> {
    return copyInSlices(source.byteLength, (start, end) => {
      this.#heap.bytes.set(bytesOf(source, start, end), address + start);
    });
  }

  read({ address }: WasmBuffer, target: HostBuffer): Awaitable<void> {
    return copyInSlices(target.byteLength, (start, end) => {
      bytesOf(target, start, end).set(this.#heap.bytes.subarray(address + start, address + end));
    });
  }

  launch(
    routine: HostRoutine<WasmCode>,
    buffers: readonly WasmBuffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Awaitable<void> {
    return this.#runner.launch(routine, buffers, scalars, onTimed);
  }

  finish(): Awaitable<void> {
    return this.#runner.finish();
  }

  close(): Awaitable<void> {
    return this.#release();
  }

  /** Where a buffer lies in this process. It stays there only if the heap is shared. */
  spanOf({ address, byteLength }: WasmBuffer): HostBuffer {
    return { buffer: this.#heap.bytes.buffer, byteOffset: address, byteLength };
  }
}

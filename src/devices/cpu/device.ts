/** The `cpu` device: kernels of the CPU family as x86-64 code, run in place on host memory. */
import { totalmem } from 'node:os';
import { bytesOf, type HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, andThen, nextTurn, runToEnd } from '../../core/pacing.ts';
import { emitX86InSteps, X86_DIALECT } from '../../emit/x86/emit.ts';
import type { Step } from '../../graph/step.ts';
import { cpuRecipes } from '../../kernels/cpu/recipes.ts';
import type { Candidate, Program, Recipe } from '../../kernels/program.ts';
import type { CpuTarget } from '../../kernels/target.ts';
import { closerOf } from '../abandoned.ts';
import type { Device, DeviceInfo } from '../device.ts';
import { type HostRoutine, layOutJob } from '../host/job.ts';
import { Runner } from '../host/runner.ts';
import { type CompiledProgram, inSlices, ProgramCache } from '../programs.ts';
import { freeCode, HOST_CONVENTION, type NativeCode, placeCode } from './code-memory.ts';
import { COPY_TASK_BYTES, copyProgram } from './copy.ts';
import { allocateHost } from './host-memory.ts';
import { ThreadPool } from './pool.ts';
import type { Processor } from './processor.ts';
import type { System } from './system.ts';

/** For blocking only, where a hypervisor hides the real sizes. */
const TYPICAL_CACHE_BYTES = { l1: 2 ** 15, l2: 2 ** 18, l3: 2 ** 23 };

export class CpuDevice implements Device<HostBuffer, HostRoutine> {
  readonly info: DeviceInfo;
  readonly target: CpuTarget;
  readonly #programs: ProgramCache<NativeCode>;
  /** Compiles at once, for `copyHost`. */
  readonly #copies: ProgramCache<NativeCode>;
  readonly #runner: Runner<HostBuffer>;
  readonly #release: () => void;
  /** Measured on the last large copy. */
  #copyMsPerTask = Number.POSITIVE_INFINITY;

  constructor(system: System, processor: Processor, vectorBytes: 32 | 64, threads: number) {
    const { l1, l2, l3 } = { ...TYPICAL_CACHE_BYTES, ...processor.cacheBytes };
    this.info = describeDevice(processor, vectorBytes, threads);
    this.target = {
      ...X86_DIALECT,
      vectorBytes,
      vectorRegisters: vectorBytes === 64 ? 32 : 16,
      cacheBytes: [l1, l2, l3],
      threads,
    };
    const pool = new ThreadPool(system, threads);
    this.#programs = cacheOfNativeCode(system, vectorBytes, inSlices, nextTurn);
    this.#copies = cacheOfNativeCode(system, vectorBytes, runToEnd);
    this.#runner = new Runner(pool);
    this.#release = closerOf(this, [this.#runner, pool]);
  }

  candidates(step: Step): Iterable<Candidate> {
    return cpuRecipes(step, this.target);
  }

  compile(_step: Step, candidate: Candidate): Awaitable<HostRoutine> {
    return this.compileProgram((candidate as Recipe).program());
  }

  compileProgram(program: Program): Awaitable<HostRoutine> {
    return andThen(this.#programs.compile(program), (compiled) => layOutJob(compiled, this.target.threads));
  }

  allocate(byteLength: number): HostBuffer {
    return allocateHost(byteLength);
  }

  /** The garbage collector frees host memory. */
  free(): void {}

  write(buffer: HostBuffer, source: HostBuffer): Awaitable<void> {
    return this.#copy(buffer, source, source.byteLength);
  }

  read(buffer: HostBuffer, target: HostBuffer): Awaitable<void> {
    return this.#copy(target, buffer, target.byteLength);
  }

  /** Copies all of `source` on every thread, and holds the event loop until that is done. */
  copyHost(target: HostBuffer, source: HostBuffer): void {
    const routine = this.#beginCopy(target, source, source.byteLength);
    if (routine) this.#runner.launchBlocking(routine, [target, source]);
  }

  launch(
    routine: HostRoutine,
    buffers: readonly HostBuffer[],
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

  #copy(target: HostBuffer, source: HostBuffer, byteLength: number): Awaitable<void> {
    const routine = this.#beginCopy(target, source, byteLength);
    if (!routine) return;
    const [tasks] = routine.launches[0].groups;
    routine.expectedMs = tasks * this.#copyMsPerTask;
    return this.launch(routine, [target, source], [], (ms) => {
      this.#copyMsPerTask = ms / tasks;
    });
  }

  /** Copies what is too little to share among threads, and returns the routine for the rest, if there is any. */
  #beginCopy(target: HostBuffer, source: HostBuffer, byteLength: number): HostRoutine | undefined {
    const tasks = byteLength < 4 * COPY_TASK_BYTES ? 0 : Math.floor(byteLength / COPY_TASK_BYTES);
    const rest = tasks * COPY_TASK_BYTES;
    bytesOf(target, rest, byteLength).set(bytesOf(source, rest, byteLength));
    if (tasks === 0) return undefined;
    const compiled = this.#copies.compile(copyProgram(tasks, this.target)) as CompiledProgram<NativeCode>;
    return layOutJob(compiled, this.target.threads);
  }
}

/** Made outside the device, so that the closures do not keep it alive. */
function cacheOfNativeCode(
  system: System,
  vectorBytes: 32 | 64,
  drive: (emission: Generator<void, Uint8Array>) => Awaitable<Uint8Array>,
  beforeBuilding?: () => Promise<void>,
): ProgramCache<NativeCode> {
  const target = { vectorBytes, convention: HOST_CONVENTION };
  return new ProgramCache({
    compile: (kernel) => andThen(drive(emitX86InSteps(kernel, target)), (code) => placeCode(system, code)),
    serial: true,
    beforeBuilding,
    free: (code) => freeCode(system, code),
  });
}

function describeDevice({ brand, features, cacheBytes }: Processor, vectorBytes: number, threads: number): DeviceInfo {
  const memoryBytes = Math.min(totalmem(), process.constrainedMemory() || Number.POSITIVE_INFINITY);
  return {
    id: 'cpu',
    kind: 'cpu',
    name: brand,
    driver: `${vectorBytes === 64 ? 'AVX-512' : 'AVX2'}, ${threads} ${threads === 1 ? 'thread' : 'threads'}`,
    chip: 'host',
    software: false,
    sharesHostMemory: true,
    memoryBytes,
    maxBufferBytes: memoryBytes,
    hardware: {
      computeUnits: threads,
      clockMHz: null,
      cacheBytes,
      vectorBytes,
      subgroupSize: null,
      maxWorkgroupSize: null,
      tensorCores: [],
      features,
      deviations: [],
    },
  };
}

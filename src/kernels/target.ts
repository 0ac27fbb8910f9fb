import type { Dialect } from '../ir/builder.ts';

/** What the CPU kernel family knows about x86 or WebAssembly on this machine. */
export interface CpuTarget extends Dialect {
  readonly vectorBytes: number;
  /** Vector registers that a kernel can keep live without spilling. */
  readonly vectorRegisters: number;
  /** Data cache of one core at levels 1 and 2, and the shared level 3. */
  readonly cacheBytes: readonly [number, number, number];
  readonly threads: number;
}

/** What the GPU kernel family knows about a CUDA, WebGPU or OpenCL device. `indexBits` is the most it allows. */
export interface GpuTarget extends Dialect {
  readonly computeUnits: number;
  readonly maxWorkgroupSize: number;
  readonly maxThreadsPerUnit: number;
  /** 32-bit registers of one compute unit. */
  readonly registersPerUnit: number;
  readonly sharedBytesPerWorkgroup: number;
  readonly sharedBytesPerUnit: number;
  /** Whether a second stage of tiles in shared memory usually costs more in occupancy than its barrier saves. */
  readonly scarceSharedMemory?: boolean;
  /** Consecutive threads that `subgroupXor` can exchange among; 1 where it is missing. */
  readonly subgroupSize: number;
  /** The most workgroups along x, y and z. */
  readonly maxGroups: readonly [number, number, number];
  readonly maxBuffersPerKernel: number;
  readonly f64: boolean;
}

/** What the driver says about a card, none of which needs a context. */
import type { Architecture } from '../../emit/ptx/writer.ts';
import type { CudaTarget } from '../../kernels/gpu/tensor-cores/target.ts';
import { chipNamed } from '../chip.ts';
import type { DeviceInfo, Hardware } from '../device.ts';
import { textOf } from '../library.ts';
import type { Driver, DriverFunction } from './driver.ts';

/** `CUdevice_attribute`, by its names in cuda.h. */
export const ATTRIBUTES = {
  MAX_THREADS_PER_BLOCK: 1,
  MAX_GRID_DIM_X: 5,
  MAX_GRID_DIM_Y: 6,
  MAX_GRID_DIM_Z: 7,
  WARP_SIZE: 10,
  CLOCK_RATE: 13,
  MULTIPROCESSOR_COUNT: 16,
  L2_CACHE_SIZE: 38,
  MAX_THREADS_PER_MULTIPROCESSOR: 39,
  COMPUTE_CAPABILITY_MAJOR: 75,
  COMPUTE_CAPABILITY_MINOR: 76,
  MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: 81,
  MAX_REGISTERS_PER_MULTIPROCESSOR: 82,
  MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: 97,
} as const;

/** Parameters may take 4 KiB in all, and this leaves half of that for arguments. */
const MAX_BUFFERS_PER_KERNEL = 256;
/** CUDA 12.0 is the first that compiles Hopper's own instructions. */
const HOPPER_DRIVER_VERSION = 12_000;

type Rates = Pick<CudaTarget, 'halfProductsPerClock' | 'floatProductsPerClock'>;

/** The driver does not report these. They only steer the choice of a first kernel. */
const PRODUCTS_PER_CLOCK: Readonly<Record<string, Rates>> = {
  '8.0': { halfProductsPerClock: 1024, floatProductsPerClock: 64 },
  '9.0': { halfProductsPerClock: 2048, floatProductsPerClock: 128 },
  '10.0': { halfProductsPerClock: 1024, floatProductsPerClock: 128 },
};
const DESKTOP_PRODUCTS_PER_CLOCK: Rates = { halfProductsPerClock: 256, floatProductsPerClock: 128 };

export interface Card {
  readonly handle: number;
  readonly info: DeviceInfo;
  readonly target: CudaTarget;
  readonly architecture: Architecture;
}

export function describeCard(driver: Driver, ordinal: number): Card {
  const handle = driver.query('cuDeviceGet', ordinal);
  const attribute = (name: keyof typeof ATTRIBUTES): number =>
    driver.query('cuDeviceGetAttribute', ATTRIBUTES[name], handle);
  const text = (name: DriverFunction): string => {
    const bytes = new Uint8Array(256);
    driver.check(driver.api[name](bytes, bytes.length - 1, handle), name);
    return textOf(bytes);
  };
  const [major, minor] = [attribute('COMPUTE_CAPABILITY_MAJOR'), attribute('COMPUTE_CAPABILITY_MINOR')];
  const isHopper = major === 9 && minor === 0 && driver.version >= HOPPER_DRIVER_VERSION;
  const target: CudaTarget = {
    indexBits: 64,
    fusedMultiplyAdd: true,
    nativeHalf: true,
    nativeBfloat: major >= 8,
    computeUnits: attribute('MULTIPROCESSOR_COUNT'),
    maxWorkgroupSize: attribute('MAX_THREADS_PER_BLOCK'),
    maxThreadsPerUnit: attribute('MAX_THREADS_PER_MULTIPROCESSOR'),
    registersPerUnit: attribute('MAX_REGISTERS_PER_MULTIPROCESSOR'),
    sharedBytesPerWorkgroup: attribute('MAX_SHARED_MEMORY_PER_BLOCK_OPTIN'),
    sharedBytesPerUnit: attribute('MAX_SHARED_MEMORY_PER_MULTIPROCESSOR'),
    subgroupSize: attribute('WARP_SIZE'),
    maxGroups: [attribute('MAX_GRID_DIM_X'), attribute('MAX_GRID_DIM_Y'), attribute('MAX_GRID_DIM_Z')],
    maxBuffersPerKernel: MAX_BUFFERS_PER_KERNEL,
    f64: true,
    hasMma: major >= 8,
    hasWgmma: isHopper,
    ...(PRODUCTS_PER_CLOCK[`${major}.${minor}`] ?? DESKTOP_PRODUCTS_PER_CLOCK),
  };
  const hardware: Hardware = {
    computeUnits: target.computeUnits,
    clockMHz: attribute('CLOCK_RATE') / 1000,
    cacheBytes: { shared: target.sharedBytesPerUnit, l2: attribute('L2_CACHE_SIZE') },
    vectorBytes: 16,
    subgroupSize: target.subgroupSize,
    maxWorkgroupSize: target.maxWorkgroupSize,
    tensorCores: [...(target.hasMma ? tensorCoresOf(16, 8) : []), ...(isHopper ? tensorCoresOf(64, 256) : [])],
    features: [`sm_${major}${minor}`, 'f64', ...(target.hasMma ? ['mma'] : []), ...(isHopper ? ['wgmma', 'tma'] : [])],
    deviations: [],
  };
  const name = text('cuDeviceGetName');
  const memoryBytes = driver.query('cuDeviceTotalMem_v2', handle);
  const info: DeviceInfo = {
    id: `cuda:${ordinal}`,
    kind: 'cuda',
    name,
    driver: `CUDA ${Math.floor(driver.version / 1000)}.${(driver.version % 1000) / 10}, sm_${major}${minor}`,
    chip: chipNamed(name),
    pciBusId: text('cuDeviceGetPCIBusId').toLowerCase(),
    software: false,
    sharesHostMemory: false,
    memoryBytes,
    maxBufferBytes: memoryBytes,
    hardware,
  };
  return { handle, info, target, architecture: isHopper ? 'sm_90a' : target.hasMma ? 'sm_80' : 'sm_50' };
}

function tensorCoresOf(m: number, n: number): Hardware['tensorCores'] {
  return Object.entries({ f16: 16, bf16: 16, tf32: 8 }).map(([precision, k]) => ({ precision, tile: [m, n, k] }));
}

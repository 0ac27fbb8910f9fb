/** Reads a device's limits and features from its driver. */
import type { GpuTarget } from '../../kernels/target.ts';
import { chipNamed } from '../chip.ts';
import type { DeviceInfo } from '../device.ts';
import { textOf } from '../library.ts';
import type { Loader } from './loader.ts';

/** The `CL_DEVICE_…` questions. */
const QUERY = {
  type: 0x1000,
  computeUnits: 0x1002,
  maxWorkgroupSize: 0x1004,
  maxWorkItemSizes: 0x1005,
  nativeFloatWidth: 0x103a,
  clockMHz: 0x100c,
  addressBits: 0x100d,
  maxBufferBytes: 0x1010,
  maxParameterBytes: 0x1017,
  singleConfig: 0x101b,
  cacheBytes: 0x101e,
  memoryBytes: 0x101f,
  sharedBytes: 0x1023,
  littleEndian: 0x1026,
  available: 0x1027,
  hasCompiler: 0x1028,
  name: 0x102b,
  driverVersion: 0x102d,
  version: 0x102f,
  doubleConfig: 0x1032,
  nvidiaRegisters: 0x4002,
  nvidiaWarpSize: 0x4003,
  pciBusInfo: 0x410f,
} as const;

const TYPE_CPU = 1 << 1;
const FP = { subnormals: 1 << 0, infinityAndNaN: 1 << 1, fma: 1 << 5, roundedDivideAndSqrt: 1 << 7 } as const;
/** OpenCL does not tell what a compute unit holds. These figures, usual for a GPU, only steer the order of schedules. */
const ASSUMED = { threadsPerUnit: 2048, registersPerUnit: 65_536, groupsOfFullSharedMemory: 2 } as const;
/** NVIDIA's driver keeps a few bytes of a workgroup's shared memory. */
const RESERVED_SHARED_BYTES = 64;
/** A CPU offers megabytes as shared memory, but only this much stays in its first-level cache. */
const MAX_SHARED_BYTES = 64 * 1024;
const MAX_WORKGROUP = 1024;
/** Keeps every global size within 32 bits, and suits the drivers that take 16-bit counts along y and z. */
const MAX_GROUPS = [2 ** 21, 65_535, 65_535] as const;
/** Parameter bytes to allow for each buffer, with the strides that come with it. */
const BYTES_PER_BUFFER = 40;

export interface Description {
  readonly handle: number;
  readonly info: DeviceInfo;
  readonly target: GpuTarget;
  readonly buildOptions: string;
}

/** Nothing for a device that cannot run our kernels: one before OpenCL 1.2, with no compiler, or without NaN. */
export function describe(loader: Loader, handle: number, id: string): Description | undefined {
  const bytes = (query: keyof typeof QUERY): Uint8Array | undefined =>
    loader.info('clGetDeviceInfo', handle, QUERY[query]);
  const text = (query: keyof typeof QUERY): string => textOf(bytes(query) ?? new Uint8Array(1)).trim();
  const number = (query: keyof typeof QUERY): number =>
    bytes(query)
      ?.subarray(0, 8)
      .reduceRight((value, byte) => value * 256 + byte, 0) ?? 0;

  const single = number('singleConfig');
  const usable = number('available') && number('hasCompiler') && number('littleEndian') && single & FP.infinityAndNaN;
  if (!usable || /^OpenCL 1\.[01]\b/.test(text('version'))) return undefined;

  const software = (number('type') & TYPE_CPU) !== 0;
  const shared = Math.min(number('sharedBytes'), MAX_SHARED_BYTES);
  const target: GpuTarget = {
    indexBits: number('addressBits') === 64 ? 64 : 32,
    fusedMultiplyAdd: (single & FP.fma) !== 0,
    nativeHalf: !software,
    computeUnits: number('computeUnits'),
    maxWorkgroupSize: Math.min(number('maxWorkgroupSize'), number('maxWorkItemSizes'), MAX_WORKGROUP),
    maxThreadsPerUnit: ASSUMED.threadsPerUnit,
    registersPerUnit: number('nvidiaRegisters') || ASSUMED.registersPerUnit,
    sharedBytesPerWorkgroup: shared - RESERVED_SHARED_BYTES,
    sharedBytesPerUnit: shared * ASSUMED.groupsOfFullSharedMemory,
    subgroupSize: 1,
    maxGroups: MAX_GROUPS,
    maxBuffersPerKernel: Math.floor(number('maxParameterBytes') / BYTES_PER_BUFFER),
    f64: number('doubleConfig') !== 0,
  };
  const rounded = (single & FP.roundedDivideAndSqrt) !== 0;
  const name = text('name');
  const info: DeviceInfo = {
    id,
    kind: 'opencl',
    name,
    driver: `${text('version')}, driver ${text('driverVersion')}, ${target.computeUnits} units`,
    chip: software ? 'host' : chipNamed(name),
    pciBusId: software ? undefined : pciAddressOf(bytes('pciBusInfo')),
    software,
    sharesHostMemory: false,
    memoryBytes: number('memoryBytes'),
    maxBufferBytes: number('maxBufferBytes'),
    hardware: {
      computeUnits: target.computeUnits,
      clockMHz: number('clockMHz') || null,
      // The driver does not say which level its one cache figure is for, but on a CPU it is the last.
      cacheBytes: software ? { l3: number('cacheBytes') } : { shared: number('sharedBytes') },
      vectorBytes: number('nativeFloatWidth') * Float32Array.BYTES_PER_ELEMENT || null,
      subgroupSize: number('nvidiaWarpSize') || null,
      maxWorkgroupSize: number('maxWorkgroupSize'),
      tensorCores: [],
      features: [...(target.f64 ? ['f64'] : []), ...(target.fusedMultiplyAdd ? ['fma'] : [])],
      deviations: [
        ...(single & FP.subnormals ? [] : ['f32 subnormals flush to zero']),
        ...(rounded ? [] : ['f32 division and square root are within 3 ulp, not correctly rounded']),
      ],
    },
  };
  return { handle, info, target, buildOptions: rounded ? '-w -cl-fp32-correctly-rounded-divide-sqrt' : '-w' };
}

function pciAddressOf(answer: Uint8Array | undefined): string | undefined {
  if (!answer) return undefined;
  const [domain, bus, device, part] = new Uint32Array(answer.buffer);
  const hex = (value: number, digits: number): string => value.toString(16).padStart(digits, '0');
  return `${hex(domain, 4)}:${hex(bus, 2)}:${hex(device, 2)}.${hex(part, 1)}`;
}

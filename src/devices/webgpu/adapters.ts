/** Opens the adapters that WebGPU offers, at most a fast one and a frugal one, and describes them. */
import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import type { GpuTarget } from '../../kernels/target.ts';
import { chipNamed } from '../chip.ts';
import type { Device, DeviceInfo } from '../device.ts';
import { WebgpuDevice, type WebgpuTarget } from './device.ts';
import type { AdapterFacts, Link, OpenLink } from './link.ts';
import { DIALECT, type Findings, probe } from './probe.ts';
import { Queue } from './queue.ts';
import { Routines } from './routines.ts';

/** Indices are signed 32-bit integers, and count bytes in a `u8` buffer. This leaves them room to overshoot. */
const MAX_BUFFER_BYTES = 2 ** 31 - 2 ** 24;
/** What some drivers give for no limit. Then only a failed allocation shows that memory is full. */
const NO_BUFFER_LIMIT = 2 ** 40;

/**
 * WebGPU does not say how large a GPU is. These only steer which schedule is tried first, and are never shown. Too many
 * units costs a small GPU less than too few costs a large one.
 */
const ASSUMED_UNITS: Readonly<Record<string, number>> = { nvidia: 128, amd: 64 };
const ASSUMED_UNITS_OTHERWISE = 24;
const ASSUMED_UNIT = { maxThreadsPerUnit: 2048, registersPerUnit: 65_536, sharedBytesPerUnit: 96 << 10 };

interface Backend {
  /** Whether the adapters are known to run on Vulkan. */
  readonly vulkan: boolean;
}

/** The largest product of halves into f32, if every subgroup is of the size that the probe confirmed. */
function fragmentOf(facts: AdapterFacts, subgroupSize: number): WebgpuTarget['fragment'] {
  if (!facts.features.includes('shader-f16') || subgroupSize === 1 || facts.subgroupSizes[1] !== subgroupSize)
    return undefined;
  return facts.matrixShapes
    .filter(({ componentType, resultComponentType }) => componentType === 'f16' && resultComponentType === 'f32')
    .map(({ M, N, K }) => ({ m: M, n: N, k: K }))
    .sort((x, y) => y.m * y.n * y.k - x.m * x.n * x.k)[0];
}

function targetOf(facts: AdapterFacts, { subgroupSize }: Findings): WebgpuTarget {
  const { vendor, software, limits } = facts;
  const groups = limits.maxComputeWorkgroupsPerDimension;
  return {
    ...DIALECT,
    ...ASSUMED_UNIT,
    computeUnits: software ? 4 : (ASSUMED_UNITS[vendor] ?? ASSUMED_UNITS_OTHERWISE),
    maxWorkgroupSize: Math.min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX),
    sharedBytesPerWorkgroup: limits.maxComputeWorkgroupStorageSize,
    scarceSharedMemory: true,
    subgroupSize,
    maxGroups: [groups, groups, groups],
    maxBuffersPerKernel: limits.maxStorageBuffersPerShaderStage,
    f64: false,
    fragment: fragmentOf(facts, subgroupSize),
  };
}

function describe(id: string, facts: AdapterFacts, target: GpuTarget, { deviations }: Findings): DeviceInfo {
  const { limits, software } = facts;
  // Browsers withhold the model, and give only the vendor and architecture.
  const name = facts.device || `${facts.vendor} ${facts.architecture}`.trim() || 'WebGPU adapter';
  return {
    id,
    kind: 'webgpu',
    name: software ? `${name} (software)` : name,
    driver: [facts.description || 'WebGPU', ...facts.features].join(', '),
    chip: software ? 'host' : chipNamed(name),
    software,
    sharesHostMemory: false,
    // WebGPU does not report memory. The largest buffer that it allows is the nearest figure.
    memoryBytes: limits.maxBufferSize < NO_BUFFER_LIMIT ? limits.maxBufferSize : Number.POSITIVE_INFINITY,
    maxBufferBytes: Math.min(limits.maxBufferSize, MAX_BUFFER_BYTES),
    hardware: {
      computeUnits: null,
      clockMHz: null,
      cacheBytes: { shared: target.sharedBytesPerWorkgroup },
      vectorBytes: null,
      subgroupSize: target.subgroupSize > 1 ? target.subgroupSize : null,
      maxWorkgroupSize: target.maxWorkgroupSize,
      tensorCores: facts.matrixShapes
        .filter(({ resultComponentType }) => resultComponentType === 'f32')
        .map(({ componentType, M, N, K }) => ({ precision: componentType, tile: [M, N, K] })),
      features: facts.features,
      deviations,
    },
  };
}

export async function openOnLink(id: string, link: Link, { vulkan }: Backend): Promise<Device> {
  const { facts } = link;
  const queue = new Queue(link);
  const routines = new Routines(queue, facts, vulkan);
  try {
    const findings = await probe(queue, routines, facts.features.includes('subgroups') ? facts.subgroupSizes[0] : 1);
    const target = targetOf(facts, findings);
    return new WebgpuDevice(describe(id, facts, target, findings), target, queue, routines);
  } catch (error) {
    await queue.close();
    throw error;
  }
}

export async function openAdapters(openLink: OpenLink, backend: Backend): Promise<Device[]> {
  try {
    const link = await openLink('high-performance');
    const first = await openOnLink('webgpu:0', link, backend);
    if (!link.facts.hasLowPowerSibling) return [first];
    const second = openLink('low-power').then((sibling) => openOnLink('webgpu:1', sibling, backend));
    return [
      first,
      ...(await second.then(
        (device) => [device],
        () => [],
      )),
    ];
  } catch (error) {
    throw new DeviceUnavailableError(`webgpu: ${messageOf(error)}`, { cause: error });
  }
}

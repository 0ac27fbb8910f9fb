import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import type { OpenOptions } from '../device.ts';
import { threadCount } from '../host/thread-count.ts';
import { CpuDevice } from './device.ts';
import { AVX2_FEATURES, AVX512_FEATURES, type Processor, readProcessor } from './processor.ts';
import { openSystem, type System } from './system.ts';

let host: { readonly system: System; readonly processor: Processor } | undefined;

export function openCpu({ threads }: OpenOptions): CpuDevice[] {
  host ??= inspectHost();
  const { system, processor } = host;
  const missing = AVX2_FEATURES.filter((feature) => !processor.features.includes(feature));
  if (missing.length > 0) throw new DeviceUnavailableError(`cpu: ${processor.brand} lacks ${missing.join(', ')}`);
  const vectorBytes = AVX512_FEATURES.every((feature) => processor.features.includes(feature)) ? 64 : 32;
  return [new CpuDevice(system, processor, vectorBytes, threadCount(threads))];
}

function inspectHost(): NonNullable<typeof host> {
  if (process.arch !== 'x64')
    throw new DeviceUnavailableError(`cpu: native code needs x86-64, and this is ${process.arch}`);
  try {
    const system = openSystem();
    return { system, processor: readProcessor(system) };
  } catch (error) {
    const reason = messageOf(error).split('\n')[0];
    throw new DeviceUnavailableError(`cpu: cannot run native code through the koffi package: ${reason}`, {
      cause: error,
    });
  }
}

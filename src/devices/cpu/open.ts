import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import { nextTurn } from '../../core/pacing.ts';
import { BARE } from '../../emit/x86/encodings.ts';
import type { Device, OpenOptions } from '../device.ts';
import { threadCount } from '../host/thread-count.ts';
import { CpuDevice } from './device.ts';
import { AVX2_FEATURES, emitQuery, type Processor, readProcessor, vectorBytesOf } from './processor.ts';
import { bindSystem, loadKoffi, type System } from './system.ts';

interface Host {
  readonly system: System;
  readonly processor: Processor;
  readonly vectorBytes: 32 | 64;
}

let host: Promise<Host> | undefined;

export async function openCpu(options: OpenOptions): Promise<Device[]> {
  const device = await openCpuDevice(options);
  if (process.platform !== 'darwin') return [device];
  const { withAccelerate } = await import('./blas.ts');
  return [withAccelerate(device, options, (buffer) => buffer)];
}

/** The device with its generated kernels only. */
export async function openCpuDevice({ threads, cacheDir }: OpenOptions): Promise<CpuDevice> {
  host ??= inspectHost(cacheDir).catch((error) => {
    const reason = messageOf(error).split('\n')[0];
    throw new DeviceUnavailableError(`cpu: cannot run native code: ${reason}`, { cause: error });
  });
  const { system, processor, vectorBytes } = await host;
  return new CpuDevice(system, processor, vectorBytes, threadCount(threads));
}

async function inspectHost(cacheDir: string | undefined): Promise<Host> {
  if (process.arch !== 'x64') throw new Error(`it needs an x86-64 processor, and this one is ${process.arch}`);
  // Loading this module, the work here and the caller's first plan would together hold the event loop too long.
  await nextTurn();
  const system = bindSystem(loadKoffi());
  const selfTest = process.platform === 'linux' ? undefined : await import('./self-test.ts');
  await selfTest?.tryCode(emitQuery(BARE.cpuid), cacheDir);
  const processor = readProcessor(system);
  const vectorBytes = vectorBytesOf(processor);
  if (vectorBytes === 0) {
    const missing = AVX2_FEATURES.filter((feature) => !processor.features.includes(feature));
    throw new Error(`${processor.brand} lacks ${missing.join(', ')}`);
  }
  await selfTest?.tryKernels(vectorBytes, cacheDir);
  await nextTurn();
  return { system, processor, vectorBytes };
}

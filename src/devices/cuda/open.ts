import { DeviceUnavailableError } from '../../core/errors.ts';
import { openCpuDevice } from '../cpu/open.ts';
import type { Device, OpenOptions } from '../device.ts';
import { describeCard } from './card.ts';
import { findCublas } from './cublas.ts';
import { CudaDevice } from './device.ts';
import { Driver } from './driver.ts';
import { type CopyHost, copyOnOneThread } from './transfers.ts';

/** One thread copies several times slower than the bus. This many keep up with it, and leave cores for other work. */
const MAX_COPY_THREADS = 8;

export function openCuda(options: OpenOptions): Promise<Device[]> {
  return openCudaFrom(process.platform === 'win32' ? 'nvcuda.dll' : 'libcuda.so.1', options);
}

/** Every card of the driver in this library. None gets a context until it is given work. */
export async function openCudaFrom(library: string, options: OpenOptions = {}): Promise<Device[]> {
  const driver = await Driver.load(library);
  const [copyHost, cublas] = await Promise.all([openCopier(options), findCublas(driver.version)]);
  const length = driver.query('cuDeviceGetCount');
  return Array.from(
    { length },
    (_, ordinal) => new CudaDevice(driver, describeCard(driver, ordinal), copyHost, cublas),
  );
}

/** Its threads start with the first large copy, and stop when it is collected. */
async function openCopier({ threads = MAX_COPY_THREADS, cacheDir }: OpenOptions): Promise<CopyHost> {
  try {
    const cpu = await openCpuDevice({ threads: Math.min(threads, MAX_COPY_THREADS), cacheDir });
    return (target, source) => cpu.copyHost(target, source);
  } catch (error) {
    if (error instanceof DeviceUnavailableError) return copyOnOneThread;
    throw error;
  }
}

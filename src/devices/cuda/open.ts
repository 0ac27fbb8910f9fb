import type { Device } from '../device.ts';
import { describeCard } from './card.ts';
import { findCublas } from './cublas.ts';
import { CudaDevice } from './device.ts';
import { Driver } from './driver.ts';

export function openCuda(): Promise<Device[]> {
  return openCudaFrom(process.platform === 'win32' ? 'nvcuda.dll' : 'libcuda.so.1');
}

/** Every card of the driver in this library. None gets a context until it is given work. */
export async function openCudaFrom(library: string): Promise<Device[]> {
  const driver = await Driver.load(library);
  const cublas = await findCublas(driver.version);
  const length = driver.query('cuDeviceGetCount');
  return Array.from({ length }, (_, ordinal) => new CudaDevice(driver, describeCard(driver, ordinal), cublas));
}

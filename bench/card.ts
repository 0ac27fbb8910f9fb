/** An NVIDIA card as seen from outside the library: by `nvidia-smi`, and by its own energy counter. */
import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import koffi from 'koffi';

/** The first card's fields, by their `--query-gpu` names. */
export async function askSmi(fields: readonly string[]): Promise<string[]> {
  const query = [`--query-gpu=${fields.join(',')}`, '--format=csv,noheader,nounits', '--id=0'];
  return (await promisify(execFile)('nvidia-smi', query)).stdout.trim().split(', ');
}

/** Returns the reader of the first card's counter, in joules. */
export function openEnergyCounter(): () => number {
  const nvml = koffi.load('libnvidia-ml.so.1');
  const result = new BigUint64Array(1);
  const caller = (prototype: string) => {
    const native = nvml.func(prototype);
    return (...args: unknown[]): bigint => {
      const status = native(...args);
      if (status !== 0) throw new Error(`${prototype} failed with status ${status}`);
      return result[0];
    };
  };
  caller('int nvmlInit_v2()')();
  const handle = caller('int nvmlDeviceGetHandleByIndex_v2(uint, void *)')(0, result);
  const read = caller('int nvmlDeviceGetTotalEnergyConsumption(uintptr_t, void *)');
  return () => Number(read(handle, result)) / 1000;
}

import { nvidiaReader } from './nvidia.ts';
import type { Sensors } from './sensors.ts';

export async function openNodeSensors(): Promise<Sensors> {
  const readHost =
    process.platform === 'linux'
      ? await (await import('./linux/host.ts')).openLinuxHost()
      : await (await import('./portable-host.ts')).openPortableHost();
  return { readHost, readGpus: nvidiaReader(process.platform === 'win32' ? 'nvml.dll' : 'libnvidia-ml.so.1') };
}

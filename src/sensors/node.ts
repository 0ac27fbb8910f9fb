import { amdReader } from './linux/amd.ts';
import { openLinuxHost } from './linux/host.ts';
import { Tree } from './linux/tree.ts';
import { nvidiaReader } from './nvidia.ts';
import { valueIn } from './reading.ts';
import type { Sensors } from './sensors.ts';

/** `root` is the folder that holds `proc` and `sys`. */
export async function openNodeSensors(root = ''): Promise<Sensors> {
  const readNvidia = nvidiaReader(process.platform === 'win32' ? 'nvml.dll' : 'libnvidia-ml.so.1');
  if (process.platform !== 'linux')
    return { readHost: await (await import('./portable-host.ts')).openPortableHost(), readGpus: readNvidia };
  const tree = new Tree(root);
  const readAmd = amdReader(tree);
  return {
    readHost: await openLinuxHost(tree),
    async readGpus() {
      const [amd, nvidia] = [await readAmd(), await readNvidia()];
      return amd.length > 0 ? [...(valueIn(nvidia) ?? []), ...amd] : nvidia;
    },
  };
}

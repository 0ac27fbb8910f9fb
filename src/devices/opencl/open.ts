import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import type { Device } from '../device.ts';
import { describe } from './describe.ts';
import { OpenclDevice } from './device.ts';
import { Loader } from './loader.ts';

const LIBRARIES: Readonly<Partial<Record<NodeJS.Platform, string>>> = {
  win32: 'OpenCL.dll',
  darwin: '/System/Library/Frameworks/OpenCL.framework/OpenCL',
};
/** CL_DEVICE_TYPE_GPU, _ACCELERATOR and _CPU, in the order that ids are given out. */
const TYPES = [1 << 2, 1 << 3, 1 << 1];
const MAX_LISTED = 64;

let systemLoader: Promise<Loader> | undefined;

/** Listing starts the drivers, which is slow. A list that fails is an empty one: most mean just that. */
async function list(
  loader: Loader,
  name: 'clGetPlatformIDs' | 'clGetDeviceIDs',
  ...subject: number[]
): Promise<number[]> {
  const handles = new BigUint64Array(MAX_LISTED);
  const status = await loader.attempt(name, ...subject, MAX_LISTED, handles, null);
  return status === 0 ? Array.from(handles, Number).filter((handle) => handle !== 0) : [];
}

/** Every usable device of every platform, GPUs first. None gets a context until it is given work. */
export async function openOpencl(): Promise<Device[]> {
  try {
    systemLoader ??= Loader.load(LIBRARIES[process.platform] ?? 'libOpenCL.so.1');
    const loader = await systemLoader;
    const platforms = await list(loader, 'clGetPlatformIDs');
    if (platforms.length === 0) throw new Error('the OpenCL loader lists no driver');
    const devices: Device[] = [];
    for (const type of TYPES) {
      for (const platform of platforms) {
        for (const handle of await list(loader, 'clGetDeviceIDs', platform, type)) {
          const description = describe(loader, handle, `opencl:${devices.length}`);
          if (description) devices.push(new OpenclDevice(loader, description));
        }
      }
    }
    if (devices.length === 0) throw new Error('no driver offers an OpenCL 1.2 device with a compiler');
    return devices;
  } catch (cause) {
    throw new DeviceUnavailableError(messageOf(cause), { cause });
  }
}

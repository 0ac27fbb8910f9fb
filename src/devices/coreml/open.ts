import { createRequire } from 'node:module';
import { release } from 'node:os';
import { DeviceUnavailableError, messageOf } from '../../core/errors.ts';
import type { Device, OpenOptions } from '../device.ts';
import { openWasm } from '../wasm/open.ts';
import { CoremlDevice } from './device.ts';
import { measure } from './measure.ts';
import { type Engine, Sessions } from './sessions.ts';

const PACKAGE = 'onnxruntime-node';
/** An ML Program (0x10), the only format that takes f16, with static shapes (0x8). */
const CORE_ML = { name: 'coreml', coreMlFlags: 0x18 };

/** Through any of onnxruntime's providers. */
export async function openThrough(engine: Engine, version: string, options: OpenOptions): Promise<Device> {
  const [host] = await openWasm(options);
  const { name } = engine.provider;
  const driver = `onnxruntime ${version} on ${release()}`;
  const device = new CoremlDevice(
    { sessions: new Sessions(engine), host },
    name === CORE_ML.name ? 'Core ML' : name,
    driver,
  );
  try {
    const figures = await measure(device);
    device.figures = () => figures;
    return device;
  } catch (cause) {
    await device.close();
    throw new DeviceUnavailableError(`onnxruntime cannot use its ${name} provider: ${messageOf(cause)}`, { cause });
  }
}

function locate(): [module: string, version: string] {
  const require = createRequire(import.meta.url);
  try {
    return [require.resolve(PACKAGE), require(`${PACKAGE}/package.json`).version];
  } catch (cause) {
    throw new DeviceUnavailableError(`it needs the package ${PACKAGE}, which is not installed`, { cause });
  }
}

export async function openCoreml(options: OpenOptions): Promise<Device[]> {
  if (process.platform !== 'darwin' || process.arch !== 'arm64')
    throw new DeviceUnavailableError('it needs macOS on Apple silicon');
  const [module, version] = locate();
  return [await openThrough({ module, provider: CORE_ML }, version, options)];
}

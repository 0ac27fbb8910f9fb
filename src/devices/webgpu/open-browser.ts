/** WebGPU in a page or Web Worker. */
import { DeviceUnavailableError } from '../../core/errors.ts';
import type { OpenDevices } from '../device.ts';
import { openAdapters } from './adapters.ts';
import { openDriver } from './driver.ts';
import { WISHES } from './link.ts';

export const openWebgpu: OpenDevices = () => {
  const { gpu } = navigator;
  if (!gpu)
    throw new DeviceUnavailableError('webgpu: this browser has no WebGPU, or the page is not served over HTTPS');
  return openAdapters((powerPreference) => openDriver(gpu, powerPreference, WISHES), { vulkan: false });
};

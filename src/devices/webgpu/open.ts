/** WebGPU in Node, through the optional `webgpu` package, which is Dawn. */
import { readdir } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { pathToFileURL } from 'node:url';
import { DeviceUnavailableError } from '../../core/errors.ts';
import type { OpenDevices } from '../device.ts';
import { openAdapters } from './adapters.ts';
import { openChildLink } from './child-link.ts';
import type { OpenLink } from './link.ts';

/** The entries of /dev through which Linux drivers reach a GPU. */
const GPU_NODES = /^(dri|dxg|nvidia|mali|kgsl)/;

/** Spares a machine with no GPU the cost of starting a process and loading every Vulkan driver to learn as much. */
async function mayHaveAdapter(): Promise<boolean> {
  if (process.platform !== 'linux' || process.env.VK_DRIVER_FILES || process.env.VK_ICD_FILENAMES) return true;
  return (await readdir('/dev').catch(() => [])).some((name) => GPU_NODES.test(name));
}

export function dawnLinks(): OpenLink {
  try {
    const { href } = pathToFileURL(createRequire(import.meta.url).resolve('webgpu'));
    return (powerPreference) => openChildLink(href, powerPreference);
  } catch (error) {
    throw new DeviceUnavailableError('webgpu: the optional package "webgpu" is not installed', { cause: error });
  }
}

export const openWebgpu: OpenDevices = async () => {
  if (!(await mayHaveAdapter())) {
    throw new DeviceUnavailableError('webgpu: there is no GPU in /dev, and VK_DRIVER_FILES names no software driver');
  }
  // Dawn runs on Vulkan on Linux.
  return openAdapters(dawnLinks(), { vulkan: process.platform === 'linux' });
};

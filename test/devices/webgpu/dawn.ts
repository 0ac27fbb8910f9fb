import { existsSync } from 'node:fs';
import { dawnLinks, openWebgpu } from '../../../src/devices/webgpu/open.ts';

/** The software Vulkan driver of Debian's chromium package. */
const SWIFTSHADER = '/usr/lib/chromium/vk_swiftshader_icd.json';

async function whyUnavailable() {
  try {
    await Promise.all((await openWebgpu({})).map((device) => device.close()));
    return undefined;
  } catch (error) {
    if (process.env.VK_DRIVER_FILES || !existsSync(SWIFTSHADER)) return error.message;
    process.env.VK_DRIVER_FILES = SWIFTSHADER;
    return whyUnavailable();
  }
}

export const unavailable = await whyUnavailable();
if (unavailable) console.warn(`Skipping WebGPU tests. ${unavailable}`);

/** A link to the adapter, which claims these limits in place of its own. */
export async function openLink(limits = {}) {
  const link = await dawnLinks()('high-performance');
  Object.assign(link.facts.limits, limits);
  return link;
}

import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { describe, expect, it, onTestFinished } from 'vitest';
import { DataLostError, DeviceLostError } from '../../../src/core/errors.ts';
import { openOnLink } from '../../../src/devices/webgpu/adapters.ts';
import { nodePlatform } from '../../../src/node-platform.ts';
import { createRuntimeOn } from '../../runtime/on-platform.ts';
import { openLink, unavailable } from './dawn.ts';

/** Runs a module that imports the built package. */
function script(source, env = {}) {
  const options = { env: { ...process.env, ...env }, timeout: 60_000 };
  return promisify(execFile)(process.execPath, ['--input-type=module', '-e', source], options);
}

function open(limits = {}) {
  const links = [];
  const webgpu = async () => [
    await openOnLink('webgpu:0', links[links.push(await openLink(limits)) - 1], { vulkan: false }),
  ];
  const runtime = createRuntimeOn({ ...nodePlatform, backends: { webgpu } }, { devices: ['webgpu'], tuning: 'off' });
  onTestFinished(runtime.close);
  return { runtime, links };
}

describe.skipIf(unavailable)('a WebGPU device', () => {
  it('runs work on buffers that are larger than a binding', async () => {
    const { runtime } = open({ maxStorageBufferBindingSize: 1 << 16 });
    const [rows, columns] = [1025, 32];
    const values = Float32Array.from({ length: rows * columns }, (_, at) => at % 97);
    const x = runtime.tensor(values, [rows, columns]);
    expect(await x.add(1).data()).toEqual(values.map((value) => value + 1));
    expect(await x.sum().item()).toBe(values.reduce((a, b) => a + b));
    expect(await x.matmul(runtime.eye(columns)).data()).toEqual(values);
  });

  it('gives right data or a named error when it is lost during a read, and then works', async () => {
    const { runtime, links } = open();
    const twos = runtime.tensor(new Float32Array(1 << 20).fill(1)).add(1);
    await twos.ready();
    const reading = twos.data();
    links[0].close();
    await reading.then(
      (values) => expect(new Set(values)).toEqual(new Set([2])),
      (error) => expect([DataLostError, DeviceLostError]).toContain(error.constructor),
    );
    expect(
      await runtime
        .tensor([1])
        .add(runtime.tensor([1]))
        .toArray(),
    ).toEqual([2]);
  });

  it('lets a script exit by itself, with nothing on stderr', async () => {
    const source = `import { tensor } from 'ridgepoint';
      console.log(await tensor([[2]]).matmul(tensor([[3]])).item());`;
    expect(await script(source, { RIDGEPOINT_DEVICES: 'webgpu', XDG_RUNTIME_DIR: '' })).toEqual({
      stdout: '6\n',
      stderr: '',
    });
  });

  it.runIf(process.platform === 'linux')('says quietly that it is unavailable when the driver is missing', async () => {
    const source = `import { tensor } from 'ridgepoint';
      await tensor([1]).add(1).data().catch((error) => console.log(error.code));`;
    const env = { RIDGEPOINT_DEVICES: 'webgpu', VK_DRIVER_FILES: '/missing.json', VK_ICD_FILENAMES: '/missing.json' };
    expect(await script(source, env)).toEqual({ stdout: 'DEVICE_UNAVAILABLE\n', stderr: '' });
  });
});

/** Each library's fastest way to run the cases. The peers get Dawn with the same flags as Ridgepoint does. */

import { create, globals } from 'webgpu';
import { createRuntime } from '../../dist/node.js';
import { DAWN_FLAGS } from '../../src/devices/webgpu/child.ts';
import type { Library } from './cases.ts';

Object.assign(globalThis, globals);
Object.defineProperty(globalThis, 'navigator', { value: { gpu: create(DAWN_FLAGS), userAgent: '' } });

/**
 * The host's own device is open too, as it is by default, and copies arrays in. All work is pinned to the GPU. Each
 * case is tuned before it is timed, and not in the background, where that would take GPU time from the peers.
 */
export const runtime = createRuntime({ devices: ['cpu', 'webgpu:0'], tuning: 'off' });

export const ridgepoint =
  (dtype: 'f32' | 'f16'): Library =>
  ({ op, shapes }, data) => ({
    upload: () =>
      data.map((values, at) => runtime.scope(() => runtime.tensor(values, shapes[at], dtype).to('webgpu:0'))),
    compute([x, other]) {
      if (op === 'matmul') return x.matmul(other);
      if (op === 'conv') return x.conv2d(other, { padding: 1 });
      return op === 'softmax' ? x.softmax() : x.mul(1.5).add(other).tanh().mul(x).sigmoid();
    },
    // One evaluation each, so that equal results are not merged.
    wait: (results) => Promise.all(results.map((result) => result.ready())),
    read: (result) => result.data(),
    free(values) {
      for (const value of values) value.dispose();
    },
  });

export async function tfjs(): Promise<Library> {
  const tf = await import('@tensorflow/tfjs-core');
  await import('@tensorflow/tfjs-backend-webgpu');
  await tf.setBackend('webgpu');
  const backend = tf.backend();
  const reordered = async (make, axes) => {
    const result = tf.tidy(() => tf.transpose(make(), axes));
    return { shape: result.shape, values: await result.data().finally(() => result.dispose()) };
  };
  return async ({ op, shapes }, data) => {
    const given = data.map((values, at) => ({ shape: shapes[at], values }));
    if (op === 'conv') {
      given[0] = await reordered(() => tf.tensor(data[0], shapes[0]), [0, 2, 3, 1]);
      given[1] = await reordered(() => tf.tensor(data[1], shapes[1]), [2, 3, 1, 0]);
    }
    return {
      upload: () => given.map(({ values, shape }) => tf.tensor(values, shape)),
      compute: ([x, other]) =>
        tf.tidy(() => {
          if (op === 'matmul') return tf.matMul(x, other);
          if (op === 'conv') return tf.conv2d(x, other, 1, 'same');
          return op === 'softmax' ? tf.softmax(x) : tf.sigmoid(tf.mul(tf.tanh(tf.add(tf.mul(x, 1.5), other)), x));
        }),
      wait() {
        backend.ensureCommandEncoderReady();
        backend.endComputePassEncoder();
        backend.submitQueue();
        return backend.queue.onSubmittedWorkDone();
      },
      read: (result) => result.data(),
      readInOrder: op === 'conv' ? async (result) => (await reordered(() => result, [0, 3, 1, 2])).values : undefined,
      free: (values) => tf.dispose(values),
    };
  };
}

export async function jaxJs(): Promise<Library> {
  const jax = await import('@jax-js/jax');
  const { numpy: np, nn, lax } = jax;
  await jax.init('webgpu');
  jax.defaultDevice('webgpu');
  const functions = {
    matmul: (x, other) => np.matmul(x, other),
    conv: (x, other) => lax.conv(x, other, [1, 1], 'SAME'),
    softmax: (x) => nn.softmax(x, -1),
    chain: (x, other) => nn.sigmoid(np.tanh(x.ref.mul(1.5).add(other)).mul(x)),
  };
  return ({ op, shapes }, data) => {
    const compiled = jax.jit(functions[op]);
    return {
      upload: () => data.map((values, at) => np.array(values, { shape: shapes[at] })),
      compute: (inputs) => compiled(...inputs.map((input) => input.ref)),
      async wait(results) {
        await jax.blockUntilReady(results);
        await jax.getWebGPUDevice().queue.onSubmittedWorkDone();
      },
      read: (result) => result.ref.data(),
      free(values) {
        for (const value of values) value.dispose();
      },
    };
  };
}

import { close, configure, createRuntime, environment, full, load, tensor, toBytes } from 'ridgepoint';

export async function layer(device) {
  configure({ devices: [device] });
  const x = tensor([
    [1, 2],
    [3, 4],
  ]);
  const weights = await load(
    await toBytes(
      tensor([
        [1, -1],
        [0, 2],
      ]),
      'npy',
    ),
  );
  const y = x.matmul(weights).sub(2).relu();
  return {
    values: await y.toArray(),
    device: (await y.explain()).steps[0].device,
    halves: await y.mul(0).softmax().toArray(),
  };
}

/** Long products on `wasm`, and how often a timer fired during the last. */
export async function longProducts() {
  configure({ devices: ['wasm'] });
  let ticks = 0;
  const timer = setInterval(() => ticks++, 1);
  const seen = new Set();
  for (let round = 0; round < 3; round++) {
    const a = tensor(new Float32Array(1024 * 2048).fill(0.5), [1024, 2048]);
    ticks = 0;
    const values = await a.matmul(a.T).data();
    for (let at = 0; at < values.length; at += 61) seen.add(values[at]);
  }
  clearInterval(timer);
  return { values: [...seen], ticks };
}

/** What the default runtime knows of a product before it has run one, and then a run to remember. */
export async function basisThenRun() {
  const runtime = createRuntime({ devices: ['wasm'] });
  const product = () =>
    runtime.tensor(new Float32Array(96 * 96), [96, 96]).matmul(runtime.tensor(new Float32Array(96 * 96), [96, 96]));
  await runtime.tensor([1]).add(1).data();
  const { basis } = (await runtime.plan(product())).steps[0];
  for (let round = 0; round < 30; round++) await product().data();
  await runtime.close();
  return basis;
}

/** Destroys the GPU device during a read, and then uses it again. */
export async function loseDevice() {
  await close();
  const opened = [];
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (...values) {
    return opened[opened.push(await requestDevice.apply(this, values)) - 1];
  };
  configure({ devices: ['webgpu'] });
  const twos = full([1 << 21], 1).add(tensor([1]));
  await twos.ready();
  const reading = twos.data();
  opened[0].destroy();
  const outcome = await reading.then(
    (values) => (values.every((value) => value === 2) ? 'right' : 'wrong'),
    (error) => error.code,
  );
  return {
    outcome,
    after: await tensor([1])
      .add(tensor([1]))
      .toArray(),
  };
}

export function sense() {
  return environment();
}

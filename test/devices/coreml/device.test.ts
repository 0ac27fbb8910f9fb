/** The whole Core ML path, with onnxruntime's CPU provider in Core ML's place. */
import { existsSync, mkdtempSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { afterAll, afterEach, beforeAll, describe, expect, it, vi } from 'vitest';
import { openThrough } from '../../../src/devices/coreml/open.ts';
import { Sessions } from '../../../src/devices/coreml/sessions.ts';
import { nodePlatform } from '../../../src/node-platform.ts';
import { sample } from '../../conformance/inputs.ts';
import { oracle } from '../../oracle/reference.ts';
import { start } from '../../runtime/harness.ts';

const MODULE = resolve('bench/node_modules/onnxruntime-node');
const open = (module = MODULE) => openThrough({ module, provider: { name: 'cpu' } }, 'test', { threads: 1 });

it('says what is missing where it cannot open', async () => {
  const absent = join(mkdtempSync(join(tmpdir(), 'ridgepoint-coreml-')), 'broken.cjs');
  writeFileSync(absent, 'throw new Error("no binary for this machine")');
  await expect(open(absent)).rejects.toMatchObject({
    code: 'DEVICE_UNAVAILABLE',
    message: expect.stringContaining('no binary for this machine'),
  });
  if (process.platform !== 'darwin')
    await expect(
      start({ devices: ['coreml'] })
        .tensor(1)
        .neg()
        .item(),
    ).rejects.toThrow(/needs macOS on Apple silicon/);
});

describe.skipIf(!existsSync(MODULE))('coreml (needs npm ci --prefix bench)', () => {
  let device;
  beforeAll(async () => {
    device = await open();
  });
  afterAll(() => device.close());
  afterEach(() => void vi.restoreAllMocks());

  /** The device outlives the runtime. */
  function runtimeOn(options = {}) {
    const kept = new Proxy(device, {
      get: (_, name) => (name === 'close' ? () => {} : (device[name]?.bind?.(device) ?? device[name])),
    });
    const runtime = start({ devices: ['coreml'], ...options }, { ...nodePlatform.backends, coreml: () => [kept] });
    const spies = Object.fromEntries(
      ['build', 'run', 'release'].map((name) => [name, vi.spyOn(Sessions.prototype, name)]),
    );
    const load = (inputs) => inputs.map(({ values, shape, dtype }) => runtime.tensor(values, shape, dtype));
    const served = () => spies.run.mock.settledResults.at(-1)?.value;
    return { runtime, spies, load, served };
  }

  const inputsOf = (dtype: string, shapes: number[][]) =>
    shapes.map((shape, seed) => sample(shape, dtype, 'normal', seed));

  /** Within a few f16 roundings of the largest value. */
  function expectNear(found, expected) {
    const largest = Math.max(...expected.values.map(Math.abs));
    const worst = Math.max(...expected.values.map((value, at) => Math.abs(value - found[at])));
    expect(worst).toBeLessThanOrEqual(4 * 2 ** -11 * largest);
  }

  const CONV = { stride: [2, 1], padding: [1, 0, 2, 1], dilation: [1, 2], groups: 2 };
  const LAYERS = [
    ['a linear layer', [[5, 24], [24, 7], [7]], (x, w, b) => x.matmul(w).add(b).gelu()],
    [
      'transposed weights',
      [
        [2, 5, 24],
        [7, 24],
      ],
      (x, w) => x.matmul(w.T).mul(0.25).silu(),
    ],
    [
      'a batch of products',
      [
        [3, 1, 4, 8],
        [2, 8, 5],
      ],
      (x, w) => x.matmul(w).leakyRelu(0.1),
    ],
    ['a convolution', [[2, 4, 9, 8], [6, 2, 3, 2], [6]], (x, w, bias) => x.conv2d(w, { ...CONV, bias }).relu()],
  ];

  it.each(['f16', 'f32'].flatMap((dtype) => LAYERS.map((layer) => [dtype, ...layer])))(
    'runs in %s %s, and builds the weights into one program once they are reused',
    async (dtype, _, shapes, compute) => {
      const { spies, load, served } = runtimeOn({ devices: ['cpu'], precision: dtype === 'f32' ? 'fast' : 'full' });
      const inputs = inputsOf(dtype, shapes);
      const weights = await Promise.all(load(inputs.slice(1)).map((weight) => weight.ready()));
      for (let use = 0; use < 5; use++) {
        expectNear(
          await compute((await load([inputs[0]])[0].ready()).to('coreml'), ...weights).data(),
          compute(...inputs),
        );
        expect(served()).toBe(true);
      }
      expect(spies.build.mock.calls.filter(([, fixed]) => fixed)).toHaveLength(1);
    },
  );

  it('runs activations on their own', async () => {
    const { load, served } = runtimeOn({ devices: ['cpu'] });
    const [x] = inputsOf('f16', [[3, 50]]);
    const all = (y) =>
      y.T.sigmoid()
        .add(y.T.tanh())
        .sub(y.T.erf())
        .div(y.T.softplus().add(1))
        .add(y.T.gelu({ approximate: 'tanh' }));
    const [stored] = load([x]);
    const y = all((await stored.ready()).to('coreml'));
    expectNear(await y.data(), all(x));
    expect(served()).toBe(true);
  });

  it('takes no f32 work at full precision, and is not opened for it', async () => {
    const { load } = runtimeOn();
    const [x, w] = load(
      inputsOf('f32', [
        [4, 4],
        [4, 4],
      ]),
    );
    await expect(x.matmul(w).data()).rejects.toThrow(/coreml: it has no kernel/);
    const closed = start({}, { cpu: nodePlatform.backends.cpu, coreml: vi.fn() });
    vi.spyOn(closed.engine.platform, 'mayHave').mockReturnValue(true);
    const [{ alternatives }] = (await closed.plan(closed.ones([9000, 9000]).matmul(closed.ones([9000, 9000])))).steps;
    expect(alternatives).toMatchObject([{ device: 'coreml', predictedMs: null }]);
  });

  it.each([
    ['NaN', Number.NaN, 1],
    ['an infinity', -Infinity, 1],
    ['values too large for f16', 1, 1e6],
    ['results too large for f16', 1, 3e4],
    ['values too small for f16', 1, 1e-7],
  ])('leaves %s to the host’s kernels', async (_, first, scale) => {
    const { load, served } = runtimeOn({ precision: 'fast' });
    const values = Array.from({ length: 24 }, (_, at) => (at === 0 ? first : (at % 3) / 2) * scale);
    const inputs = [oracle.tensor(values, [2, 12], 'f32'), sample([12, 3], 'f32', 'positive')];
    const [x, w] = load(inputs);
    expect(
      inputs[0]
        .matmul(inputs[1])
        .relu()
        .mismatch(await x.matmul(w).relu().data()),
    ).toBeUndefined();
    expect(served()).toBe(false);
  });

  it('reports a program that gives wrong answers, and never serves from it', async () => {
    const { run } = Sessions.prototype;
    const { runtime, spies, load } = runtimeOn({ devices: ['cpu', 'coreml'], precision: 'fast' });
    spies.run.mockImplementation(async function (id, feeds, output) {
      await run.call(this, id, feeds, output);
      output.bits[5] ^= 1 << 30;
      return true;
    });
    const reasons = [];
    runtime.events.on('deviceQuarantined', ({ reason }) => reasons.push(reason));
    const inputs = inputsOf('f32', [
      [6, 9],
      [9, 4],
    ]);
    for (let use = 0; use < 2; use++) {
      const [x, w] = load(inputs);
      expect(inputs[0].matmul(inputs[1]).mismatch(await x.to('coreml').matmul(w).data())).toBeUndefined();
    }
    expect(reasons).toEqual([expect.stringContaining('gave wrong answers')]);
    expect(spies.run).toHaveBeenCalledTimes(1);
  });

  it('is timed and explained like any device, and lets go of a program with its weights', async () => {
    const { runtime, spies, load } = runtimeOn({ precision: 'fast' });
    const [x, w] = load(
      inputsOf('f32', [
        [6, 10],
        [10, 4],
      ]),
    );
    for (let use = 0; use < 3; use++) await x.matmul(w).data();
    const [step] = (await x.matmul(w).explain()).steps;
    expect(step).toMatchObject({ device: 'coreml', kernel: 'coreml', measuredMs: expect.any(Number) });
    const id = await spies.build.mock.results.at(-1).value;
    await runtime.close();
    await device.finish();
    expect(spies.release).toHaveBeenCalledWith(id);
    expect(process.env.ORT_DISABLE_TELEMETRY).toBe('1');
  });
});

import { describe, expect, it } from 'vitest';
import { start } from './harness.ts';

describe('bad input', () => {
  const CASES = [
    [(r) => r.tensor([[1, 2], [3]]), 'SHAPE', /ragged/],
    [(r) => r.tensor([1, [2]]), 'SHAPE', /depth/],
    [(r) => r.tensor([1, '2']), 'ARGUMENT', /element 1 is "2"/],
    [(r) => r.tensor(undefined), 'ARGUMENT', /undefined/],
    [(r) => r.tensor([1, 2, 3], [2, 2]), 'SHAPE', /\[2, 2\] needs 4 values, but 3/],
    [(r) => r.tensor(new Uint32Array([2 ** 31])), 'DTYPE', /2147483648, does not fit i32/],
    [(r) => r.tensor(new BigInt64Array([2n ** 40n])), 'DTYPE', /does not fit i32/],
    [(r) => r.zeros([2], 'float32'), 'DTYPE', /unknown dtype float32/],
    [(r) => r.zeros([-1]), 'SHAPE', /whole numbers/],
    [(r) => r.zeros([2 ** 30, 2 ** 30]), 'SHAPE', /over the limit/],
    [(r) => r.zeros([2 ** 30, 1]).add(r.zeros([2 ** 30])), 'SHAPE', /over the limit/],
    [(r) => r.ones([2, 3]).matmul(r.ones([4, 5])), 'SHAPE', /matmul: cannot multiply \[2, 3\] by \[4, 5\]/],
    [(r) => r.ones([2]).add([1, 2]), 'ARGUMENT', /add: expected a tensor/],
    [(r) => r.ones([2]).sum(1), 'SHAPE', /sum: axis 1 is out of range for shape \[2\]/],
    [(r) => r.ones([6]).reshape([4, -1]), 'SHAPE', /cannot turn \[6\] into \[4, -1\]/],
    [(r) => r.ones([6]).reshape([-1, -1]), 'SHAPE', /only one size/],
    [(r) => r.ones([2]).sum(0, true), 'ARGUMENT', /sum: expected an object of options, not true/],
    [(r) => r.ones([2]).sum(0, { keepdims: true }), 'ARGUMENT', /unknown option keepdims; .*keepDims/],
    [(r) => r.ones([2]).sum(0, { keepDims: 'no' }), 'ARGUMENT', /keepDims cannot be "no"/],
    [(r) => r.ones([2]).topK(1, 0), 'ARGUMENT', /topK: expected an object/],
    [(r) => r.ones([2]).gelu('tanh'), 'ARGUMENT', /gelu: expected an object/],
    [(r) => r.ones([2]).pad(1, 'edge'), 'ARGUMENT', /pad: expected an object/],
    [(r) => r.ones([2]).layerNorm(r.ones([2])), 'ARGUMENT', /layerNorm: .* not a Tensor/],
    [(r) => r.ones([1, 2, 2]).conv2d(r.ones([1, 1, 1, 1]), { strides: 2 }), 'ARGUMENT', /unknown option strides/],
    [(r) => r.ones([1, 2, 2]).maxPool2d(2, 1), 'ARGUMENT', /maxPool2d: expected an object/],
    [(r) => r.randn([2], 42), 'ARGUMENT', /randn: expected an object of options, not 42/],
    [(r) => r.configure({ threads: 1n }), 'ARGUMENT', /threads must be .* not 1n/],
    [(r) => r.configure({ remote: { servers: 'x', token: () => '' } }), 'ARGUMENT', /remote must be \{ servers/],
    [(r) => r.ones([2]).to('gpu'), 'ARGUMENT', /"gpu" is no device/],
    [(r) => r.configure({ device: 'cpu' }), 'ARGUMENT', /unknown option device/],
    [(r) => r.configure({ threads: 0 }), 'ARGUMENT', /threads must be/],
    [(r) => r.configure({ strategy: { speed: 1 } }), 'ARGUMENT', /strategy must be/],
  ];
  it.each(CASES)('%s', (call, code, message) => {
    expect(() => call(start())).toThrow(expect.objectContaining({ code, message: expect.stringMatching(message) }));
  });

  it('refuses an array in the place of the options of a read', async () => {
    await expect(start().ones([2]).data(new Float32Array(2))).rejects.toThrow(/not a Float32Array.*into/);
  });

  it('says what a named device is missing', async () => {
    await expect(
      start({ devices: ['cuda:99'] })
        .ones([1])
        .data(),
    ).rejects.toMatchObject({
      code: 'DEVICE_UNAVAILABLE',
      message: expect.stringMatching(/^cuda:99 is not available: ./),
    });
  });
});

it('prints tensors without running anything', () => {
  const { tensor, engine } = start();
  expect(String(tensor([[0.1, 2]]))).toBe('Tensor f32 [1, 2] [0.1, 2]');
  expect(String(tensor([1]).add(1))).toBe('Tensor f32 [1] (await data() for its values)');
  expect(engine.history.count).toBe(0);
});

describe('analyze', () => {
  it('describes the finite values and counts the rest', async () => {
    const { analyze, tensor } = start();
    const analysis = await analyze(
      tensor([
        [0, 0, 16],
        [Number.NaN, -Infinity, 4],
      ]),
    );
    expect(analysis).toMatchObject({
      sparsity: 1 / 3,
      nanCount: 1,
      infinityCount: 1,
      symmetric: null,
      min: 0,
      max: 16,
      mean: 5,
    });
    expect(analysis.std).toBeCloseTo(Math.sqrt(43), 12);
    expect(analysis.histogram.filter(({ count }) => count > 0)).toEqual([
      { from: 0, count: 2 },
      { from: 4, count: 1 },
      { from: 15, count: 1 },
    ]);
  });

  it('estimates condition numbers', async () => {
    const { analyze, tensor } = start();
    const conditionOf = async (rows) =>
      (await analyze(tensor(rows, undefined, 'f64'), { conditionNumber: true })).conditionNumber;
    const hilbert = [1, 2, 3, 4, 5].map((row) => [0, 1, 2, 3, 4].map((column) => 1 / (row + column)));
    expect((await conditionOf(hilbert)) / 476_607.25).toBeCloseTo(1, 1);
    expect(
      await conditionOf([
        [3, 0, 0],
        [0, 0.5, 0],
      ]),
    ).toBeCloseTo(6, 1);
    expect(
      await conditionOf([
        [1, 2],
        [2, 4],
      ]),
    ).toBe(Infinity);
    expect((await analyze(tensor(hilbert))).symmetric).toBe(true);
  });
});

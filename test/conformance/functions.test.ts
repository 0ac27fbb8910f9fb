import { existsSync, readFileSync } from 'node:fs';
import { describe, expect, it } from 'vitest';
import { ulp } from '../oracle/dense.ts';
import { oracle } from '../oracle/reference.ts';
import { padded, randomStream, sample } from './inputs.ts';
import { EFFORT } from './settings.ts';
import { onEveryDevice } from './suite.ts';

const ULP_FOLDER = '../shared/data/ulp';
const COUNT = Math.ceil(4000 * EFFORT);
const PLAIN = ['exp', 'log', 'sin', 'cos', 'erf', 'tanh', 'sigmoid', 'silu', 'softplus', 'gelu', 'elu', 'sqrt'];
const FUNCTIONS = {
  ...Object.fromEntries(PLAIN.map((name) => [name, (x) => x[name]()])),
  geluTanh: (x) => x.gelu({ approximate: 'tanh' }),
  leakyRelu: (x) => x.leakyRelu(0.2),
};
const MAGNITUDES = [0, 0.5, 1, 2, 3, 2.5, 11, 87.3, 88.72283, 88.72284, 1000, 1e10, 3.4028234e38, Infinity];
const LANDMARKS = [Number.NaN, ...MAGNITUDES, ...MAGNITUDES.map((x) => -x)];

/** Landmarks, then random values of every size: near zero, where the functions bend, where they saturate, and huge. */
function sweep(dtype: string) {
  const random = randomStream(0);
  const [reach, octaves] = dtype === 'f64' ? [750, 1020] : [105, 125];
  const signed = () => 2 * random() - 1;
  const kinds = [
    signed,
    () => 6 * signed(),
    () => reach * signed(),
    () => Math.sign(signed()) * 2 ** (octaves * signed()),
  ];
  const values = [...LANDMARKS, ...Array.from({ length: COUNT }, (_, at) => kinds[at % kinds.length]())];
  return oracle.tensor(values, [values.length], dtype);
}

/** The inputs and correctly rounded results that one of NumPy's validation files has for `dtype`. */
function hardCases(name: string, dtype: string) {
  const [Bits, Floats, parse] =
    dtype === 'f64' ? [BigUint64Array, Float64Array, BigInt] : [Uint32Array, Float32Array, Number];
  const lines = readFileSync(`${ULP_FOLDER}/${name}.csv`, 'utf8').split('\n');
  const rows = lines.filter((line) => line.startsWith(`np.float${dtype.slice(1)}`)).map((line) => line.split(','));
  return [1, 2].map((column) => new Floats(Bits.from(rows, (row) => parse(row[column])).buffer));
}

await onEveryDevice((device) => {
  describe.each(['f32', 'f64'])('in %s', (dtype) => {
    const test = it.skipIf(device.lacks(dtype));

    test.each(Object.keys(FUNCTIONS))('%s keeps its bound over the whole range', (name) =>
      device.check([sweep(dtype)], FUNCTIONS[name], name),
    );

    test('pow has the special cases of C', () => {
      const column = oracle.tensor(LANDMARKS, [LANDMARKS.length, 1], dtype);
      return device.check([column], (x) => x.pow(x.T));
    });

    test('pow keeps its bound up to the largest results', () => {
      const random = randomStream(1);
      const bases = sweep(dtype).abs();
      const exponents = bases.values.map((x) => ((dtype === 'f64' ? 709 : 88) * random()) / Math.log(x));
      return device.check([bases, oracle.tensor(exponents, bases.shape, dtype)], (x, y) => x.pow(y));
    });

    test('is exact where people expect it, and keeps the sign of zero', async () => {
      const of = (...values) => device.runtime.tensor(values, [values.length], dtype);
      expect(
        await of(3, 10, -2, 2, 7)
          .pow(of(2, 5, 3, 40, 0))
          .toArray(),
      ).toEqual([9, 1e5, -8, 2 ** 40, 1]);
      for (const name of ['sin', 'tanh', 'erf']) expect(await of(0, -0)[name]().toArray(), name).toEqual([0, -0]);
      for (const name of ['exp', 'cos']) expect(await of(0, -0)[name]().toArray(), name).toEqual([1, 1]);
      expect(await of(1, 1).log().toArray()).toEqual([0, 0]);
    });

    test.for(['exp', 'log', 'tanh'])("%s is within 4 ulp on NumPy's hard inputs", async (name, { skip }) => {
      skip(!existsSync(ULP_FOLDER), `${ULP_FOLDER} is absent`);
      const [inputs, results] = hardCases(name, dtype);
      const expected = oracle.tensor(results, [results.length], dtype);
      expected.errors = expected.values.map((value) => (Number.isFinite(value) ? 4 * ulp(value, dtype) : 0));
      expect(inputs.length).toBeGreaterThan(100);
      expect(expected.mismatch(await device.runtime.tensor(inputs)[name]().data())).toBeUndefined();
    });
  });

  it.each(['f16', 'bf16', 'i32', 'u8'])('computes functions of %s in f32 and rounds once', (dtype) =>
    device.check([sample([1027], dtype, 'edges')], (x) => [x.exp(), x.gelu(), x.sin()]),
  );

  it('does not overflow inside tanh or sigmoid', async () => {
    for (const extend of [(values) => values, padded]) {
      const of = (values) => device.runtime.tensor(extend(values));
      expect(await of([-1000, -89, 89, 1000]).tanh().toArray()).toEqual(extend([-1, -1, 1, 1]));
      const expected = [0, expect.closeTo(2.061154e-9, 14), 0.5, 1];
      expect(await of([-1000, -20, 0, 1000]).sigmoid().toArray()).toEqual(extend(expected));
    }
  });

  it('draws uniform numbers from Threefry, so they are the same on every device', async () => {
    const { rand } = device.runtime;
    const values = await rand([100_003], { seed: 0 }).data();
    // The published result for a zero key and counter starts with 0x6b200159.
    expect(values[0]).toBe(0x6b2001 / 2 ** 24);
    const bins = new Array(20).fill(0);
    for (const value of values) bins[Math.floor(value * bins.length)]++;
    expect(bins).toHaveLength(20);
    for (const count of bins) expect(Math.abs(count - 5000)).toBeLessThan(300);
    expect(await rand([7], { seed: 0 }).data()).toEqual(values.slice(0, 7));
    expect(await rand([7], { seed: 2 ** 32 }).data()).not.toEqual(values.slice(0, 7));
  });

  it('draws normal numbers with the right moments', async () => {
    const values = await device.runtime.randn([100_003], { seed: 5 }).data();
    const moment = (power) => values.reduce((sum, value) => sum + value ** power, 0) / values.length;
    expect(Math.abs(moment(1))).toBeLessThan(0.015);
    expect(Math.abs(moment(2) - 1)).toBeLessThan(0.02);
    expect(Math.abs(moment(4) - 3)).toBeLessThan(0.15);
  });
});

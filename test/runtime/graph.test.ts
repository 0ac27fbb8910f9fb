import { describe, expect, it } from 'vitest';
import { start } from './harness.ts';

const opsOf = async (tensor) => (await tensor.explain()).steps.map(({ ops }) => ops.join(' '));

describe('fusion', () => {
  const CASES = {
    'matmul add gelu': (x, w, b) => x.matmul(w.T).add(b).gelu(),
    'matmul add div erf add mul': (x, w, b) => {
      const h = x.matmul(w).add(b);
      return h.mul(h.div(Math.SQRT2).erf().add(1));
    },
    'mul softmax': (x) => x.mul(0.5).softmax(),
    'add layerNorm': (x, w, b) => x.add(w).layerNorm({ weight: b, bias: b }),
    'max sub exp sum div': (x) => {
      const raised = x.sub(x.max(-1, { keepDims: true })).exp();
      return raised.div(raised.sum(-1, { keepDims: true }));
    },
    'sub abs mean sqrt': (x, w) => x.sub(w.T).abs().mean(0).sqrt(),
    'conv2d relu': (x, w) =>
      x
        .reshape([1, 1, 8, 8])
        .conv2d(w.reshape([4, 1, 4, 4]))
        .relu(),
  };
  it.each(Object.entries(CASES))('runs %s as one step', async (ops, build) => {
    const { tensor } = start();
    const ones = (...shape) => tensor(new Float32Array(shape.reduce((a, b) => a * b)).fill(1), shape);
    expect(await opsOf(build(ones(8, 8), ones(8, 8), ones(8)))).toEqual([ops]);
  });
});

describe('loops', () => {
  it('recomputes nothing once it has learned what each round comes back for', async () => {
    const { tensor, eye, engine } = start();
    const matrix = await eye(64).mul(2).ready();
    let [x, r] = [tensor(new Float32Array(64)), tensor(new Float32Array(64).fill(1))];
    const products = () => engine.history.list().filter(({ ops }) => ops.includes('matmul')).length;
    let before = 0;
    for (let round = 0; round < 30; round++) {
      if (round === 10) before = products();
      const step = matrix.matmul(r).mul(0.25);
      [x, r] = [x.add(step), r.sub(step)];
      await r.norm().item();
    }
    expect(products() - before).toBe(20);
    expect((await x.data())[0]).toBeCloseTo(1, 6);
  });

  it.each([4, 100_000])('computes a chain 100,000 operations deep over %i elements', async (size) => {
    const { zeros } = start();
    let x = zeros([size]);
    for (let level = 0; level < 100_000; level++) x = x.add(1);
    expect(await x.min().item()).toBe(100_000);
  });

  it('answers first without tuning, and then takes 200 new shapes', async () => {
    const { ones, engine } = start({ tuning: 'auto', devices: ['cpu'] });
    const corner = (rows) =>
      ones([rows, 64])
        .matmul(ones([64, 64]))
        .data();
    expect([(await corner(64))[0], engine.tuner.backgroundMs]).toEqual([64, 0]);
    for (let rows = 65; rows < 265; rows++) expect((await corner(rows)).at(-1)).toBe(64);
  });

  it('lets timers run during a loop of tiny reads', async () => {
    const a = start().tensor([1, 2]);
    await a.neg().data();
    let hasFired = false;
    setTimeout(() => {
      hasFired = true;
    }, 1);
    let reads = 0;
    for (; !hasFired && reads < 1e6; reads++) await a.neg().data();
    expect(hasFired).toBe(true);
  });

  it('computes work that concurrent reads share once', async () => {
    const { ones, engine } = start();
    const shared = ones([300, 300]).matmul(ones([300, 300]));
    const sums = [1, 2, 3].map((factor) => shared.mul(factor).max());
    expect(await Promise.all(sums.map((sum) => sum.item()))).toEqual([300, 600, 900]);
    expect(engine.history.list().filter(({ ops }) => ops.includes('matmul'))).toHaveLength(1);
  });
});

describe('reads', () => {
  it('gives arrays that the caller owns', async () => {
    const source = new Float32Array(5000).fill(1);
    const x = start().tensor(source);
    const y = x.add(1);
    source.fill(9);
    for (const [tensor, value] of [
      [x, 1],
      [y, 2],
      [y, 2],
    ]) {
      const values = await tensor.data();
      expect([values[4999], values.buffer.byteLength]).toEqual([value, 20_000]);
      values.fill(7);
    }
  });

  it('fills a given array, and refuses a wrong or detached one', async () => {
    const x = start().arange(600).add(1);
    const into = new Float32Array(602).subarray(1, 601);
    expect(await x.data({ into })).toBe(into);
    expect([...new Float32Array(into.buffer).filter((_, at) => at < 2 || at > 599)]).toEqual([0, 1, 600, 0]);
    await expect(x.data({ into: new Float64Array(600) })).rejects.toThrow(/must be a Float32Array/);
    await expect(x.data({ into: new Float32Array(5) })).rejects.toThrow(/has 5 elements.*\[600\]/);
    structuredClone(into.buffer, { transfer: [into.buffer] });
    await expect(x.data({ into })).rejects.toThrow(/detached/);
  });

  it('can be aborted, and read again', async () => {
    const { ones } = start();
    const product = ones([600, 600]).matmul(ones([600, 600]));
    const controller = new AbortController();
    const read = product.data({ signal: controller.signal });
    controller.abort();
    await expect(read).rejects.toMatchObject({ code: 'ABORTED' });
    expect((await product.data())[359_999]).toBe(600);
  });

  it('rejects only the reads that depend on a failure in the background', async () => {
    const { tensor } = start();
    await tensor(1).neg().item();
    let x = tensor([1, 2]).take([5]);
    for (let level = 0; level < 3000; level++) x = x.add(1);
    await expect(x.data()).rejects.toThrow('take: index 5 is out of range for axis 0 of [2]');
    expect(await tensor(1).add(1).item()).toBe(2);
  });
});

describe('work on a transposed view that is made ready', () => {
  const [rows, columns] = [150, 130];
  const CASES = {
    elementwise: (x, { arange }) => x.mul(2).add(arange(rows).cast('f32')).relu(),
    concat: (x, { concat }) => concat([x, x.neg()], 1),
    pad: (x) =>
      x.cast('f16').pad(
        [
          [1, 200],
          [3, 4],
        ],
        { value: 5 },
      ),
  };
  it.each(Object.entries(CASES))('turns nothing for %s, and reads back the same', async (_, build) => {
    const api = start();
    const x = api.tensor(
      Float32Array.from({ length: rows * columns }, (_, at) => at % 1009),
      [rows, columns],
    );
    const expected = await build(x.T, api).data();
    const result = await api.scope(() => build(x.T, api)).ready();
    x.dispose();
    const { steps } = await (await result.ready()).explain();
    expect(steps.map(({ kernel }) => kernel.split(' ')[0])).toEqual(['map']);
    expect(await result.data()).toEqual(expected);
    expect(await result.max().item()).toBe(expected.reduce((a, b) => Math.max(a, b)));
  });

  it('stays one step where it has rows to reduce', async () => {
    const x = await start().rand([rows, columns]).ready();
    expect(await opsOf(await x.T.softmax().ready())).toEqual(['softmax']);
  });
});

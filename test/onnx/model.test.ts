import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import fc from 'fast-check';
import { afterAll, describe, expect, it } from 'vitest';
import { FileError, loadOnnx, ModelError, ones, RidgepointError, randn, tensor } from '../../src/node.ts';
import { fuzzing, mutationsOf } from '../formats/samples.ts';
import { modelOf, run } from './models.ts';
import { f32, i64, ModelWriter, TYPE } from './writer.ts';

const opsOf = async (model) => (await model.explain()).steps.flatMap(({ ops }) => ops);
const furthest = (a, b) => a.sub(b).abs().max().item();

function written(build) {
  const writer = new ModelWriter();
  writer.output('y', build(writer));
  return writer.bytes();
}

/** Flattens all but the first axis, and adds each column's position. */
const dynamic = written((m) => {
  const x = m.input('x', 'f32', ['batch', 2, 'length']);
  const rows = m.op('Slice', [m.op('Shape', [x]), i64([0]), i64([1])]);
  const flat = m.op('Reshape', [x, m.op('Concat', [rows, i64([-1])], { axis: 0 })]);
  const width = m.op('Gather', [m.op('Shape', [flat]), i64(1)]);
  return m.op('Add', [flat, m.op('Cast', [m.op('Range', [i64(0), width, i64(1)])], { to: TYPE.f32 })]);
});

describe('running', () => {
  it('follows dynamic axes, in overlapping runs', async () => {
    const model = await loadOnnx(dynamic);
    expect(model.inputs).toEqual([{ name: 'x', dtype: 'f32', shape: ['batch', 2, 'length'] }]);
    const answer = async (shape) => (await model.run({ x: ones(shape) })).y.toArray();
    const [tall, wide] = [
      [
        [1, 2],
        [1, 2],
      ],
      [[1, 2, 3, 4]],
    ];
    for (let round = 0; round < 2; round++) {
      expect(
        await Promise.all(
          [
            [2, 2, 1],
            [1, 2, 2],
            [2, 2, 1],
          ].map(answer),
        ),
      ).toEqual([tall, wide, tall]);
    }
  });

  it('never reuses a shape that depends on data', async () => {
    const inputs = (rows) => ({ x: ones([6]), shape: tensor(Int32Array.of(rows, -1)) });
    const model = await modelOf(inputs(1), (m) => m.op('Shape', [m.op('Relu', [m.op('Reshape', ['x', 'shape'])])]));
    for (const rows of [2, 3]) expect(await (await model.run(inputs(rows))).y0.toArray()).toEqual([rows, 6 / rows]);
  });

  it('tells inputs apart that were one tensor on the first run', async () => {
    const x = tensor([5]);
    const model = await modelOf({ a: x, b: x }, (m) => m.op('Sub', ['a', 'b']));
    await model.run({ a: x, b: x });
    expect(await (await model.run({ a: x, b: tensor([2]) })).y0.toArray()).toEqual([3]);
  });

  it('shares no handle with its caller', async () => {
    const model = await modelOf({ x: ones([1]) }, (m) => ['x', m.op('Identity', [f32([1, 2])])]);
    for (let round = 0; round < 2; round++) {
      const x = tensor([7]);
      const running = model.run({ x });
      x.dispose();
      const { y0, y1 } = await running;
      expect([await y0.toArray(), await y1.toArray()]).toEqual([[7], [1, 2]]);
      y1.dispose();
    }
    model.dispose();
    await expect(model.run({ x: ones([1]) })).rejects.toMatchObject({ code: 'DISPOSED' });
  });

  it.each([
    ['"x" is missing', {}],
    ['there is no input "z"', { z: ones([1]) }],
    ['"x" is not a tensor', { x: [1] }],
    ['"x" is f32 [1, 3, 1]', { x: ones([1, 3, 1]) }],
    ['"x" is i32 [1, 2, 1]', { x: ones([1, 2, 1], 'i32') }],
  ])('says %s, and what it takes', async (problem, inputs) => {
    await expect((await loadOnnx(dynamic)).run(inputs)).rejects.toThrow(
      `${problem}; the model takes { "x": f32 [batch, 2, length] }`,
    );
  });

  it('runs a graph 5,000 operators deep, which starts computing while it is built', async () => {
    const chain = (m) => Array.from({ length: 5000 }).reduce((x) => m.op('Neg', [x]), 'x');
    const model = await modelOf({ x: tensor([0]) }, chain);
    for (const value of [3, 4]) expect(await (await model.run({ x: tensor([value]) })).y0.toArray()).toEqual([value]);
  });
});

describe('rewriting', async () => {
  const x = await randn([1, 2, 5, 5], { seed: 1 }).ready();
  const cubic = (m, cube) =>
    m.op('Tanh', [m.op('Mul', [f32(Math.sqrt(2 / Math.PI)), m.op('Add', ['x', m.op('Mul', [cube, f32(0.044715)])])])]);
  const gated = (m, curve, half = 0.5) => m.op('Mul', [m.op('Mul', ['x', f32(half)]), m.op('Add', [f32(1), curve])]);
  const erf = (m) => m.op('Erf', [m.op('Div', ['x', f32(Math.SQRT2)])]);

  it.each([
    ['erf', (m) => gated(m, erf(m)), x.gelu()],
    ['erf, halved last', (m) => m.op('Div', [m.op('Mul', [m.op('Add', [erf(m), f32(1)]), 'x']), f32(2)]), x.gelu()],
    ['tanh', (m) => gated(m, cubic(m, m.op('Pow', ['x', f32(3)]))), x.gelu({ approximate: 'tanh' })],
  ])('recognises gelu spelled with %s', async (_, build, expected) => {
    const model = await modelOf({ x }, build);
    expect(await furthest((await model.run({ x })).y0, expected)).toBe(0);
    expect((await opsOf(model)).join()).toMatch(/^gelu\w*$/);
  });

  it('joins the products that are reshaped into heads', async () => {
    const rows = tensor([1, 2], [1, 2]);
    const model = await modelOf({ rows }, (m) =>
      [2, 3].map((width) => {
        const counting = (count) => Array.from({ length: count }, (_, index) => index);
        const product = m.op('MatMul', ['rows', f32(counting(2 * width), [2, width])]);
        return m.op('Reshape', [m.op('Add', [f32(counting(width)), product]), i64([-1])]);
      }),
    );
    const { y0, y1 } = await model.run({ rows });
    expect([await y0.toArray(), await y1.toArray()]).toEqual([
      [4, 8],
      [6, 10, 14],
    ]);
    expect((await opsOf(model)).filter((op) => op === 'matmul')).toHaveLength(1);
  });

  it('leaves alone what only resembles gelu', async () => {
    const model = await modelOf({ x }, (m) => gated(m, erf(m), 0.501));
    expect(await furthest((await model.run({ x })).y0, x.gelu().mul(1.002))).toBeLessThan(1e-6);
  });

  it.each([false, true])('folds batch norm into a convolution unless that is read elsewhere (%s)', async (isShared) => {
    const filters = [1, -2, 0.5, 3];
    const model = await modelOf({ x }, (m) => {
      const features = m.op('Conv', ['x', f32(filters, [2, 2, 1, 1]), f32([1, 2])]);
      const statistics = [
        [2, 3],
        [0.5, -1],
        [1, -1],
        [4, 0.25],
      ].map((values) => f32(values));
      const normalised = m.op('BatchNormalization', [features, ...statistics], { epsilon: { float: 0 } });
      return isShared ? [normalised, features] : normalised;
    });
    const column = (values) => tensor(values, [2, 1, 1]);
    const expected = x
      .conv2d(tensor(filters, [2, 2, 1, 1]))
      .add(column([0, 3]))
      .mul(column([1, 6]))
      .add(column([0.5, -1]));
    expect(await furthest((await model.run({ x })).y0, expected)).toBeLessThan(1e-4);
    expect((await opsOf(model)).includes('mul')).toBe(isShared);
  });
});

describe('loading', () => {
  it('lists everything that it cannot run', async () => {
    const bytes = written((m) => {
      const steps = [
        ['LSTM'],
        ['com.example.Magic'],
        ['MaxPool', { kernel_shape: [2, 2, 2] }],
        ['Relu', { leak: 1 }],
        ['LSTM'],
      ];
      return steps.reduce((x, [operator, attributes]) => m.op(operator, [x], attributes), m.input('x', 'string'));
    });
    const listed = 'LSTM, MaxPool in 3 dimensions, Relu with the attribute leak, com.example.Magic, strings in "x"';
    await expect(loadOnnx(bytes)).rejects.toThrow(
      new ModelError(`loadOnnx: the bytes given: not supported: ${listed}`),
    );
  });

  it.each([
    [/"a" depends on itself/, (m) => m.node('Relu', ['a'], ['a'])[0]],
    [/"a" is used but never defined/, (m) => m.op('Relu', ['a'])],
    [/4 bytes are not the elements of f32 \[1000000000\]/, (m) => m.op('Relu', [f32([1], [1e9])])],
    [/over the limit of 2\^28/, (m) => m.op('ReduceSum', [m.op('ConstantOfShape', [i64([1e6, 1e6])])])],
  ])('says %s', async (cause, build) => {
    await expect(loadOnnx(written(build))).rejects.toThrow(cause);
  });

  const many = Array.from({ length: 20_000 }, (_, index) => (index - 9) * 4099);
  it.each([
    ['f32', [1.5, -2], (pbf) => pbf.writePackedFloat(4, [1.5, -2])],
    ['f32', [1.5, -2], (pbf) => [1.5, -2].map((value) => pbf.writeFloatField(4, value))],
    ['f64', [0.1, 2], (pbf) => pbf.writePackedDouble(10, [0.1, 2])],
    ['f16', [1, -2], (pbf) => pbf.writePackedVarint(5, [0x3c00, 0xc000])],
    ['i8', [-128, 5], (pbf) => pbf.writePackedVarint(5, [-128, 5])],
    ['i64', many, (pbf) => pbf.writePackedVarint(7, many)],
  ])('reads %s weights from typed fields', async (type, values, write) => {
    expect(await run({}, (m) => m.op('Identity', [{ type, shape: [values.length], write }]))).toEqual(values);
  });

  it('a damaged model loads or gets a named error, and so does running it', { timeout: 0 }, async () => {
    const property = fc.asyncProperty(mutationsOf(dynamic), async (bytes) => {
      const model = await loadOnnx(bytes).catch((error) => {
        if (!(error instanceof FileError || error instanceof ModelError)) throw error;
      });
      await model?.run({ x: ones([1, 2, 2]) }).catch((error) => expect(error).toBeInstanceOf(RidgepointError));
    });
    await fc.assert(property, fuzzing(400));
  });
});

describe('external data', () => {
  const root = mkdtempSync(join(tmpdir(), 'ridgepoint-'));
  const folder = join(root, 'model');
  mkdirSync(join(folder, 'data'), { recursive: true });
  for (const path of ['outside.bin', 'model/data/w.bin']) writeFileSync(join(root, path), Float32Array.of(1, 2, 3));
  symlinkSync('../outside.bin', join(folder, 'link.bin'));
  afterAll(() => rmSync(root, { recursive: true }));

  function modelPointingAt(entries: Record<string, string>) {
    const write = (pbf) => {
      for (const entry of Object.entries(entries))
        pbf.writeMessage(13, () => entry.map((text, at) => pbf.writeStringField(at + 1, text)));
      pbf.writeVarintField(14, 1);
    };
    writeFileSync(
      join(folder, 'model.onnx'),
      written((m) => m.op('Neg', [{ type: 'f32', shape: [2], write }])),
    );
    return loadOnnx(join(folder, 'model.onnx'));
  }

  it("is read from inside the model's folder", async () => {
    const model = await modelPointingAt({ location: 'data/w.bin', offset: '4', length: '8' });
    expect(await (await model.run({})).y.toArray()).toEqual([-2, -3]);
    await expect(modelPointingAt({ location: 'data/w.bin', offset: '8' })).rejects.toThrow(/ends before its data does/);
  });

  it.each(['../outside.bin', join(root, 'outside.bin'), 'link.bin'])('is refused outside it (%#)', async (location) => {
    await expect(modelPointingAt({ location })).rejects.toThrow(/outside the model's folder/);
  });
});

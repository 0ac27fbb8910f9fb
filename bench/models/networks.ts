/** The benchmark's models, with random weights, in the form that PyTorch exports. torch-peer.py has the same three. */
import { f32, i64, ModelWriter, TYPE } from '../../test/onnx/writer.ts';

export interface Input {
  readonly shape: readonly number[];
  readonly values: Float32Array | BigInt64Array;
}

export interface Network {
  readonly write: () => ModelWriter;
  readonly inputs: (batch: number) => Record<string, Input>;
}

const SEQUENCE = 128;
const VOCABULARY = 30_522;
const WIDTH = 384;
const HEADS = 12;
const LAYERS = 6;

let state = 1;

/** Uniform around `centre`, with the given standard deviation. */
function random(shape: readonly number[], deviation: number, centre = 0): Float32Array {
  const values = new Float32Array(shape.reduce((a, b) => a * b, 1));
  for (let index = 0; index < values.length; index++) {
    state = (Math.imul(state, 1_664_525) + 1_013_904_223) | 0;
    values[index] = centre + (state / 2 ** 31) * Math.sqrt(3) * deviation;
  }
  return values;
}

class NetworkWriter extends ModelWriter {
  constructor() {
    super();
    state = 1;
  }

  random(name: string, shape: readonly number[], deviation: number, centre = 0): string {
    return this.weight(name, { type: 'f32', shape, data: random(shape, deviation, centre) });
  }

  conv(name: string, x: string, [from, to]: number[], size: number, stride: number, bias: string[] = []): string {
    const filters = this.random(`${name}.weight`, [to, from, size, size], Math.sqrt(1 / (from * size * size)));
    const pads = new Array(4).fill(size >> 1);
    return this.op('Conv', [x, filters, ...bias], { kernel_shape: [size, size], strides: [stride, stride], pads });
  }

  normalisedConv(name: string, x: string, channels: number[], size: number, stride = 1): string {
    const statistics = Object.entries({ scale: 1, bias: 0, mean: 0, variance: 1 }).map(([part, centre]) =>
      this.random(`${name}.${part}`, [channels[1]], 0.1, centre),
    );
    return this.op('BatchNormalization', [this.conv(name, x, channels, size, stride), ...statistics]);
  }

  linear(name: string, x: string, from: number, to: number): string {
    const product = this.op('MatMul', [x, this.random(`${name}.weight`, [from, to], Math.sqrt(1 / from))]);
    return this.op('Add', [this.random(`${name}.bias`, [to], 0.1), product]);
  }

  layerNorm(name: string, x: string): string {
    const weights = [this.random(`${name}.weight`, [WIDTH], 0.1, 1), this.random(`${name}.bias`, [WIDTH], 0.1)];
    return this.op('LayerNormalization', [x, ...weights], { axis: -1, epsilon: 1e-5 });
  }
}

function mnist(): ModelWriter {
  const model = new NetworkWriter();
  let x = model.input('images', 'f32', ['batch', 1, 28, 28]);
  for (const [name, from, to, pool] of [
    ['conv1', 1, 8, 2],
    ['conv2', 8, 16, 3],
  ] as const) {
    const features = model.op('Relu', [
      model.conv(name, x, [from, to], 5, 1, [model.random(`${name}.bias`, [to], 0.1)]),
    ]);
    x = model.op('MaxPool', [features], { kernel_shape: [pool, pool], strides: [pool, pool] });
  }
  model.output('output', model.linear('dense', model.op('Flatten', [x]), 256, 10));
  return model;
}

function resnet50(): ModelWriter {
  const model = new NetworkWriter();
  const relu = (x: string): string => model.op('Relu', [x]);
  const stem = relu(model.normalisedConv('stem', model.input('images', 'f32', ['batch', 3, 224, 224]), [3, 64], 7, 2));
  let x = model.op('MaxPool', [stem], { kernel_shape: [3, 3], strides: [2, 2], pads: [1, 1, 1, 1] });
  let channels = 64;
  for (const [stage, blocks] of [3, 4, 6, 3].entries()) {
    const width = 64 * 2 ** stage;
    for (let block = 0; block < blocks; block++) {
      const name = `${stage}.${block}`;
      const stride = stage > 0 && block === 0 ? 2 : 1;
      const narrowed = relu(model.normalisedConv(`${name}.narrow`, x, [channels, width], 1));
      const mixed = relu(model.normalisedConv(`${name}.mix`, narrowed, [width, width], 3, stride));
      const widened = model.normalisedConv(`${name}.widen`, mixed, [width, 4 * width], 1);
      const shortcut = block === 0 ? model.normalisedConv(`${name}.shortcut`, x, [channels, 4 * width], 1, stride) : x;
      x = relu(model.op('Add', [widened, shortcut]));
      channels = 4 * width;
    }
  }
  const pooled = model.op('Flatten', [model.op('GlobalAveragePool', [x])]);
  model.output('output', model.linear('dense', pooled, channels, 1000));
  return model;
}

function encoderLayer(model: NetworkWriter, name: string, x: string, maskBias: string, leading: string[]): string {
  const reshaped = (value: string, ...sizes: number[]): string =>
    model.op('Reshape', [value, model.op('Concat', [...leading, i64(sizes)], { axis: 0 })]);
  const heads = (part: string, perm: number[]): string =>
    model.op('Transpose', [reshaped(model.linear(`${name}.${part}`, x, WIDTH, WIDTH), HEADS, WIDTH / HEADS)], { perm });
  const scores = model.op('MatMul', [heads('query', [0, 2, 1, 3]), heads('key', [0, 2, 3, 1])]);
  const masked = model.op('Add', [model.op('Div', [scores, f32(Math.sqrt(WIDTH / HEADS))]), maskBias]);
  const mixed = model.op('MatMul', [model.op('Softmax', [masked], { axis: -1 }), heads('value', [0, 2, 1, 3])]);
  const joined = reshaped(model.op('Transpose', [mixed], { perm: [0, 2, 1, 3] }), WIDTH);
  const attended = model.layerNorm(
    `${name}.norm1`,
    model.op('Add', [model.linear(`${name}.out`, joined, WIDTH, WIDTH), x]),
  );
  const hidden = model.linear(`${name}.up`, attended, WIDTH, 4 * WIDTH);
  const gate = model.op('Add', [model.op('Erf', [model.op('Div', [hidden, f32(Math.SQRT2)])]), f32(1)]);
  const activated = model.op('Mul', [model.op('Mul', [hidden, gate]), f32(0.5)]);
  return model.layerNorm(
    `${name}.norm2`,
    model.op('Add', [model.linear(`${name}.down`, activated, 4 * WIDTH, WIDTH), attended]),
  );
}

/** The shape of all-MiniLM-L6-v2, with mean pooling. */
function encoder(): ModelWriter {
  const model = new NetworkWriter();
  const ids = model.input('ids', 'i64', ['batch', 'sequence']);
  const mask = model.op('Cast', [model.input('mask', 'i64', ['batch', 'sequence'])], { to: TYPE.f32 });
  const sizes = [0, 1].map((axis) => model.op('Gather', [model.op('Shape', [ids]), i64(axis)]));
  const leading = sizes.map((size) => model.op('Unsqueeze', [size, i64([0])]));
  const words = model.op('Gather', [model.random('words', [VOCABULARY, WIDTH], 1), ids]);
  const places = model.op('Gather', [
    model.random('places', [512, WIDTH], 1),
    model.op('Range', [i64(0), sizes[1], i64(1)]),
  ]);
  const maskBias = model.op('Mul', [
    model.op('Sub', [f32(1), model.op('Unsqueeze', [mask, i64([1, 2])])]),
    f32(-10_000),
  ]);
  let x = model.layerNorm('norm', model.op('Add', [words, places]));
  for (let layer = 0; layer < LAYERS; layer++) x = encoderLayer(model, String(layer), x, maskBias, leading);
  const weights = model.op('Unsqueeze', [mask, i64([2])]);
  const [total, count] = [model.op('Mul', [x, weights]), weights].map((value) =>
    model.op('ReduceSum', [value, i64([1])], { keepdims: 0 }),
  );
  model.output('output', model.op('Div', [total, count]));
  return model;
}

function images(shape: number[]): Record<string, Input> {
  state = 2;
  return { images: { shape, values: random(shape, 1) } };
}

function tokens(batch: number): Record<string, Input> {
  const input = (value: (index: number) => number): Input => ({
    shape: [batch, SEQUENCE],
    values: BigInt64Array.from({ length: batch * SEQUENCE }, (_, index) => BigInt(value(index))),
  });
  return { ids: input((index) => (index * 7919) % VOCABULARY), mask: input((index) => Number(index % SEQUENCE < 120)) };
}

export const NETWORKS: Readonly<Record<string, Network>> = {
  mnist: { write: mnist, inputs: (batch) => images([batch, 1, 28, 28]) },
  resnet50: { write: resnet50, inputs: (batch) => images([batch, 3, 224, 224]) },
  encoder: { write: encoder, inputs: tokens },
};

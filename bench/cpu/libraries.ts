/** Each library's fastest way to run a case: inputs loaded, weights prepared, and the result read into a typed array. */
import { availableParallelism } from 'node:os';
import { ModelWriter } from '../../test/onnx/writer.ts';
import type { Case } from './cases.ts';

export interface Runner {
  run(): Float32Array | Promise<Float32Array>;
  /** Where `run` gives another element order. */
  runInOrder?(): Float32Array;
  /** Its gelu is the tanh approximation, for want of erf. */
  readonly isApproximate?: boolean;
  free?(): unknown;
}

export type Library = (work: Case, data: Float32Array[]) => Runner | undefined | Promise<Runner | undefined>;

async function fastestOf(ways: Runner['run'][]): Promise<Runner['run']> {
  const times: number[] = [];
  for (const way of ways) {
    await way();
    const start = performance.now();
    let calls = 0;
    for (; performance.now() - start < 50; calls++) await way();
    times.push((performance.now() - start) / calls);
  }
  return ways[times.indexOf(Math.min(...times))];
}

async function ridgepoint(device: string): Promise<Library> {
  const { configure, tensor } = await import('../../dist/node.js');
  configure({ devices: [device] });
  return ({ op, shapes }, data) => {
    const [x, y, bias] = data.map((values, at) => tensor(values, shapes[at]));
    const run = {
      add: () => x.add(y).data(),
      matmul: () => x.matmul(y).data(),
      matmulT: () => x.matmul(y.T).data(),
      Tmatmul: () => x.T.matmul(y).data(),
      conv: () => x.conv2d(y, { padding: 1 }).data(),
      gelu: () => x.gelu().data(),
      relu: () => x.relu().data(),
      softmax: () => x.softmax().data(),
      dense: () => x.matmul(y).add(bias).gelu().data(),
    }[op];
    return { run };
  };
}

async function onnxruntime(name: string): Promise<Library> {
  process.env.ORT_DISABLE_TELEMETRY = '1';
  const { InferenceSession, Tensor, env } = await import(name);
  env.wasm.numThreads = availableParallelism();
  const prepare = async ({ op, shapes, varying = 0 }: Case, data: Float32Array[]): Promise<Runner> => {
    const model = new ModelWriter(20);
    const [x, y, bias] = shapes.map((shape, at) =>
      at === varying
        ? model.input('input', 'f32', shape)
        : model.weight(`weight${at}`, { type: 'f32', shape, data: data[at] }),
    );
    const result = {
      add: () => model.op('Add', [x, y]),
      matmul: () => model.op('MatMul', [x, y]),
      matmulT: () => model.op('MatMul', [x, model.op('Transpose', [y])]),
      Tmatmul: () => model.op('MatMul', [model.op('Transpose', [x]), y]),
      conv: () => model.op('Conv', [x, y], { pads: [1, 1, 1, 1] }),
      gelu: () => model.op('Gelu', [x]),
      relu: () => model.op('Relu', [x]),
      softmax: () => model.op('Softmax', [x]),
      dense: () => model.op('Gelu', [model.op('Add', [model.op('MatMul', [x, y]), bias])]),
    }[op]();
    model.output('output', result);
    const session = await InferenceSession.create(model.bytes());
    const feed = { input: new Tensor(data[varying], shapes[varying]) };
    return { run: async () => (await session.run(feed)).output.data, free: () => session.release() };
  };
  return async (work, data) => {
    const runners = [await prepare(work, data)];
    // Only a right-hand weight is packed ahead, so a matrix by a vector is also tried as the vector by its transpose.
    if (work.varying === 1) {
      const turned: Case = {
        ...work,
        op: 'matmulT',
        shapes: [work.shapes[1].toReversed(), work.shapes[0]],
        varying: 0,
      };
      runners.push(await prepare(turned, data.toReversed()));
    }
    return {
      run: await fastestOf(runners.map(({ run }) => run)),
      free: () => Promise.all(runners.map(({ free }) => free())),
    };
  };
}

async function jaxJs(): Promise<Library> {
  const jax = await import('@jax-js/jax');
  const { numpy: np, nn, lax } = jax;
  await jax.init('wasm');
  jax.defaultDevice('wasm');
  const gelu = (x) => nn.gelu(x, { approximate: false });
  const functions = {
    add: (x, y) => x.add(y),
    matmul: (x, y) => np.matmul(x, y),
    matmulT: (x, y) => np.matmul(x, y.transpose()),
    Tmatmul: (x, y) => np.matmul(x.transpose(), y),
    conv: (x, y) => lax.conv(x, y, [1, 1], 'SAME'),
    gelu,
    relu: (x) => nn.relu(x),
    softmax: (x) => nn.softmax(x, -1),
    dense: (x, y, bias) => gelu(np.matmul(x, y).add(bias)),
  };
  return async ({ op, shapes }, data) => {
    const inputs = data.map((values, at) => np.array(values, { shape: [...shapes[at]] }));
    // Tracing helps some cases and hurts others, so both ways are tried.
    const ways = [functions[op], jax.jit(functions[op])].map(
      (way) => () => way(...inputs.map((input) => input.ref)).data(),
    );
    return { run: await fastestOf(ways), free: () => inputs.map((input) => input.dispose()) };
  };
}

async function tfjs(): Promise<Library> {
  const tf = await import('@tensorflow/tfjs-core');
  await import('@tensorflow/tfjs-backend-wasm');
  await tf.setBackend('wasm');
  tf.enableProdMode();
  const gelu = (x) => tf.mul(tf.mul(x, 0.5), tf.add(tf.erf(tf.mul(x, Math.SQRT1_2)), 1));
  // `tidy` searches what it returns for tensors, which would visit every element of an array.
  const read = (make): Float32Array => {
    const result = tf.tidy(make);
    const values = result.dataSync();
    result.dispose();
    return values;
  };
  return ({ op, shapes }, data) => {
    const given = data.map((values, at) => tf.tensor(values, [...shapes[at]]));
    const prepared = {
      conv: () => [tf.transpose(given[0], [0, 2, 3, 1]), tf.transpose(given[1], [2, 3, 1, 0])],
      matmulT: () => [given[0], tf.transpose(given[1])],
    };
    const [x, y, bias] = prepared[op]?.() ?? given;
    const compute = {
      add: () => tf.add(x, y),
      matmul: () => tf.matMul(x, y),
      matmulT: () => tf.matMul(x, y),
      Tmatmul: () => tf.matMul(tf.transpose(x), y),
      conv: () => tf.conv2d(x, y, 1, 'same'),
      gelu: () => gelu(x),
      relu: () => tf.relu(x),
      softmax: () => tf.softmax(x),
      dense: () => gelu(tf.fused.matMul({ a: x, b: y, bias })),
    }[op];
    return {
      run: () => read(compute),
      runInOrder: op === 'conv' ? () => read(() => tf.transpose(compute(), [0, 3, 1, 2])) : undefined,
      free: () => tf.dispose([...given, x, y]),
    };
  };
}

async function numpyTs(): Promise<Library> {
  const np = await import('numpy-ts');
  return ({ op, shapes }, data) => {
    if (op === 'conv') return undefined;
    const [x, y, bias] = data.map((values, at) => np.array(values, 'float32').reshape(...shapes[at]));
    const made = [];
    const own = (array) => made[made.push(array) - 1];
    const gelu = (h) => {
      const inner = own(own(own(own(h.multiply(h)).multiply(0.044715 * 0.7978845608)).add(0.7978845608)).multiply(h));
      return own(own(own(np.tanh(inner)).add(1)).multiply(h)).multiply(0.5);
    };
    const compute = {
      add: () => x.add(y),
      matmul: () => x.matmul(y),
      matmulT: () => x.matmul(y.T),
      Tmatmul: () => x.T.matmul(y),
      gelu: () => gelu(x),
      relu: () => np.maximum(x, 0),
      softmax() {
        const raised = own(np.exp(own(x.subtract(own(np.max(x, -1, true))))));
        return raised.divide(own(np.sum(raised, -1, true)));
      },
      dense: () => gelu(own(own(x.matmul(y)).add(bias))),
    }[op];
    const run = (): Float32Array => {
      const values = own(compute()).data.slice();
      while (made.length > 0) made.pop().dispose();
      return values;
    };
    return { run, isApproximate: op === 'gelu' || op === 'dense' };
  };
}

export const LIBRARIES = {
  cpu: () => ridgepoint('cpu'),
  wasm: () => ridgepoint('wasm'),
  'ort-node': () => onnxruntime('onnxruntime-node'),
  'ort-web': () => onnxruntime('onnxruntime-web'),
  'jax-js': jaxJs,
  tfjs,
  'numpy-ts': numpyTs,
};

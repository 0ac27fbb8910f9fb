/** Steps built by hand, and a Hopper card to plan them for. */
import type { CudaTarget } from '../../../../src/kernels/gpu/tensor-cores/target.ts';

export const HOPPER: CudaTarget = {
  indexBits: 64,
  fusedMultiplyAdd: true,
  nativeHalf: true,
  computeUnits: 132,
  maxWorkgroupSize: 1024,
  maxThreadsPerUnit: 2048,
  registersPerUnit: 65_536,
  sharedBytesPerWorkgroup: 232_448,
  sharedBytesPerUnit: 233_472,
  subgroupSize: 32,
  maxGroups: [2 ** 31 - 1, 65_535, 65_535],
  maxBuffersPerKernel: 256,
  f64: true,
  hasMma: true,
  hasWgmma: true,
  halfProductsPerClock: 2048,
  floatProductsPerClock: 128,
};

export function matmulStep(m: number, k: number, n: number, options = {}) {
  const {
    dtype = 'f32',
    precision = 'full',
    batch = 1,
    swapA = false,
    swapB = false,
    reused = false,
    gelu = false,
  } = options;
  const batched = (stride: number) => (batch > 1 ? [stride] : []);
  const input = (length: number, isReused = false) => ({ dtype, length, reused: isReused });
  const biasAndGelu = [
    { kind: 'load', dtype, input: 2, offset: 0, strides: [...batched(0), 0, 1] },
    { kind: 'apply', dtype, op: 'add', args: [0, 1] },
    { kind: 'apply', dtype, op: 'gelu', args: [2] },
  ];
  return {
    kind: 'matmul',
    inputs: [input(batch * m * k), input(batch * k * n, reused), ...(gelu ? [input(n)] : [])],
    output: { dtype, length: batch * m * n },
    scalarCount: 0,
    batch: batched(batch),
    m,
    n,
    k,
    a: { input: 0, offset: 0, strides: [...batched(m * k), ...(swapA ? [1, m] : [k, 1])] },
    b: { input: 1, offset: 0, strides: [...batched(k * n), ...(swapB ? [1, k] : [n, 1])] },
    epilogue: [{ kind: 'anchor', dtype }, ...(gelu ? biasAndGelu : [])],
    precision,
  };
}

export function convStep(imageShape: number[], filters: number, options = {}) {
  const {
    dtype = 'f32',
    precision = 'full',
    size = [3, 3],
    stride = [1, 1],
    dilation = [1, 1],
    padding = [1, 1],
    reused = false,
  } = options;
  const [images, channels, height, width] = imageShape;
  const outputs = [height, width].map(
    (length, axis) =>
      Math.floor((length + 2 * padding[axis] - (size[axis] - 1) * dilation[axis] - 1) / stride[axis]) + 1,
  );
  return {
    kind: 'conv',
    inputs: [
      { dtype, length: images * channels * height * width, reused: false },
      { dtype, length: filters * channels * size[0] * size[1], reused },
    ],
    output: { dtype, length: images * filters * outputs[0] * outputs[1] },
    scalarCount: 0,
    image: 0,
    filter: 1,
    groups: 1,
    imageShape,
    outputShape: [images, filters, ...outputs],
    window: { size, stride, dilation, padding },
    epilogue: [{ kind: 'anchor', dtype }],
    precision,
  };
}

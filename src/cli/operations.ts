/** The operations that the command line can name. */
import type { Tensor } from '../runtime/tensor.ts';

export interface OperationOptions {
  readonly axis?: number;
  readonly k?: number;
  readonly size?: number;
  readonly stride?: number;
  readonly padding?: number;
  readonly dilation?: number;
  readonly groups?: number;
}

interface Operation {
  /** Their names, for messages. Those in brackets may be left out. */
  readonly operands: readonly string[];
  /** The options that it heeds. */
  readonly options?: readonly (keyof OperationOptions)[];
  readonly apply: (operands: readonly Tensor[], options: OperationOptions) => Tensor | Record<string, Tensor>;
}

const UNARY = [
  ...['relu', 'leakyRelu', 'elu', 'sigmoid', 'tanh', 'silu', 'softplus', 'gelu', 'transpose'],
  ...['neg', 'abs', 'sqrt', 'exp', 'log', 'sin', 'cos', 'erf', 'floor', 'round'],
] as const;
const BINARY = ['matmul', 'add', 'sub', 'mul', 'div', 'pow', 'maximum', 'minimum'] as const;
const ALONG_AXIS = [
  'softmax',
  'logSoftmax',
  'sum',
  'mean',
  'max',
  'min',
  'norm',
  'var',
  'std',
  'argmax',
  'argmin',
] as const;
const POOLS = ['maxPool2d', 'avgPool2d'] as const;

function family<Name extends string>(
  names: readonly Name[],
  describe: (name: Name) => Operation,
): [string, Operation][] {
  return names.map((name) => [name, describe(name)]);
}

export const OPERATIONS: ReadonlyMap<string, Operation> = new Map([
  ...family(BINARY, (name) => ({ operands: ['A', 'B'], apply: ([a, b]) => a[name](b) })),
  ...family(['conv2d'], () => ({
    operands: ['IMAGE', 'FILTER', '[BIAS]'],
    options: ['stride', 'padding', 'dilation', 'groups'],
    apply: ([image, filter, bias], { stride, padding, dilation, groups }) =>
      image.conv2d(filter, { stride, padding, dilation, groups, bias }),
  })),
  ...family(POOLS, (name) => ({
    operands: ['IMAGE'],
    options: ['size', 'stride', 'padding', 'dilation'],
    apply: ([image], { size = 2, stride, padding, dilation }) => image[name](size, { stride, padding, dilation }),
  })),
  ...family(UNARY, (name) => ({ operands: ['X'], apply: ([x]) => x[name]() })),
  ...family(ALONG_AXIS, (name) => ({ operands: ['X'], options: ['axis'], apply: ([x], { axis }) => x[name](axis) })),
  ...family(['layerNorm'], () => ({
    operands: ['X', '[WEIGHT]', '[BIAS]'],
    apply: ([x, weight, bias]) => x.layerNorm({ weight, bias }),
  })),
  ...family(['topK'], () => ({
    operands: ['X'],
    options: ['k', 'axis'],
    apply: ([x], { k = 10, axis }) => ({ ...x.topK(k, { axis }) }),
  })),
]);

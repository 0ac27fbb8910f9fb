/** The operations that are ranked, each with the least work that it could do on a square matrix. */
import type { DType } from '../../src/core/dtype.ts';
import type { ElementwiseOp } from '../../src/ops/elementwise.ts';
import type { Tensor } from '../../src/runtime/tensor.ts';

export interface Operands {
  readonly x: Tensor;
  /** Another matrix, which is never transposed. */
  readonly other: Tensor;
  readonly row: Tensor;
  readonly order: Tensor;
  concat(parts: Tensor[], axis: number): Tensor;
  where(mask: Tensor, x: Tensor, y: Tensor): Tensor;
}

export interface Case {
  readonly name: string;
  readonly dtypes: readonly DType[];
  /** What it has to compute for each element of `x`. */
  readonly maths: readonly ElementwiseOp[];
  /** Whole matrices that it reads; 1 unless given. */
  readonly reads?: number;
  readonly isProduct?: boolean;
  call(operands: Operands): Tensor;
}

const FLOATS: DType[] = ['f32', 'f64', 'f16', 'bf16'];
const NUMBERS: DType[] = [...FLOATS, 'i32', 'u8'];
const ALL: DType[] = [...NUMBERS, 'bool'];

const SOFTMAX: ElementwiseOp[] = ['maximum', 'sub', 'exp', 'add', 'mul'];

const image = (x: Tensor): Tensor => x.reshape([1, 1, ...x.shape]);
const unary = (names: string, dtypes: DType[]): Case[] =>
  names.split(' ').map((name) => ({ name, dtypes, maths: [name as ElementwiseOp], call: ({ x }) => x[name]() }));
const withRow = (names: string, dtypes: DType[]): Case[] =>
  unary(names, dtypes).map((each) => ({ ...each, call: ({ x, row }) => x[each.name](row) }));
const reductions = (op: string, maths: ElementwiseOp[], dtypes: DType[]): Case[] => [
  { name: op, dtypes, maths, call: ({ x }) => x[op]() },
  { name: `${op} of rows`, dtypes, maths, call: ({ x }) => x[op](1) },
];

export const CASES: readonly Case[] = [
  ...unary('abs relu', NUMBERS),
  ...unary('sqrt exp log sin erf tanh sigmoid silu softplus gelu', FLOATS),
  ...unary('not', ['bool']),
  ...withRow('add maximum lt', NUMBERS),
  ...withRow('div pow', FLOATS),
  ...withRow('and', ['bool']),
  { name: 'add of two', dtypes: NUMBERS, maths: ['add'], reads: 2, call: ({ x, other }) => x.add(other) },
  { name: 'mul', dtypes: NUMBERS, maths: ['mul'], call: ({ x }) => x.mul(3) },
  { name: 'cast', dtypes: ALL, maths: [], call: ({ x }) => x.cast(x.dtype === 'f32' ? 'u8' : 'f32') },
  { name: 'where', dtypes: NUMBERS, maths: ['lt'], call: ({ x, row, where }) => where(x.lt(row), x, row) },
  { name: 'softmax', dtypes: FLOATS, maths: SOFTMAX, call: ({ x }) => x.softmax() },
  { name: 'softmax of columns', dtypes: FLOATS, maths: SOFTMAX, call: ({ x }) => x.softmax(0) },
  { name: 'layerNorm', dtypes: FLOATS, maths: ['add', 'sub', 'mul', 'add', 'mul'], call: ({ x }) => x.layerNorm() },
  ...reductions('sum', ['add'], ALL),
  ...reductions('max', ['maximum'], ALL),
  ...reductions('argmax', ['maximum'], NUMBERS),
  { name: 'var of rows', dtypes: FLOATS, maths: ['add', 'sub', 'mul', 'add'], call: ({ x }) => x.var(1) },
  { name: 'topK', dtypes: NUMBERS, maths: ['maximum'], call: ({ x }) => x.topK(Math.min(8, x.shape[1])).indices },
  { name: 'flatten', dtypes: ALL, maths: [], call: ({ x }) => x.slice([1]).flatten() },
  { name: 'take', dtypes: ALL, maths: [], call: ({ x, order }) => x.take(order, 0) },
  { name: 'take of columns', dtypes: ALL, maths: [], call: ({ x, order }) => x.take(order, 1) },
  { name: 'reverse', dtypes: ALL, maths: [], call: ({ x }) => x.slice([], [], [-1, -1]) },
  { name: 'concat', dtypes: ALL, maths: [], call: ({ x, concat }) => concat([x, x], 1) },
  { name: 'pad', dtypes: ALL, maths: [], call: ({ x }) => x.pad(1) },
  { name: 'maxPool2d', dtypes: NUMBERS, maths: ['maximum'], call: ({ x }) => image(x).maxPool2d(2) },
  {
    name: 'avgPool2d',
    dtypes: FLOATS,
    maths: ['add'],
    call: ({ x }) => image(x).avgPool2d(3, { stride: 2, padding: 1 }),
  },
  { name: 'matvec', dtypes: FLOATS, maths: ['mul', 'add'], call: ({ x, row }) => x.matmul(row.T) },
  {
    name: 'matmul',
    dtypes: FLOATS,
    maths: [],
    isProduct: true,
    call: ({ x, other }) => x.matmul(other.slice([0, 0], [null, Math.ceil(x.shape[0] / 8)])),
  },
];

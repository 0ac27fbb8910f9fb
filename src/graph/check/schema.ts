/** The form of a step that came from outside. It drops what the sender says of reuse and sparsity. */
import * as v from 'valibot';
import { DTYPES } from '../../core/dtype.ts';
import { list, whole } from '../../core/schema.ts';
import { MAX_RANK } from '../../core/shape.ts';
import { ELEMENTWISE, type ElementwiseOp } from '../../ops/elementwise.ts';
import { MAX_HEAD_WIDTH, type Step } from '../step.ts';

/** Several times what fusion makes. */
const MAX_TERMS = 256;
const MAX_PIECES = 4096;
const MAX_SIZE = 2 ** 40;
/** Of a window's size, stride, dilation and padding. */
const MAX_WINDOW = 2 ** 20;

const size = whole(1, MAX_SIZE);
const index = whole(0, MAX_PIECES);
const dtype = v.picklist(DTYPES);
const shape = list(size, MAX_RANK, 1);
const precision = v.picklist(['full', 'fast']);
const distance = whole(-MAX_SIZE, MAX_SIZE);
const layout = { strides: list(distance, MAX_RANK + 2), offset: distance };
const view = { input: index, ...layout };

const formula = list(
  v.variant('kind', [
    v.object({ kind: v.literal('load'), dtype, ...view }),
    v.object({ kind: v.literal('position'), dtype, ...layout }),
    v.object({ kind: v.literal('scalar'), dtype, slot: index }),
    v.object({
      kind: v.literal('apply'),
      dtype,
      op: v.picklist(Object.keys(ELEMENTWISE) as ElementwiseOp[]),
      args: list(index, MAX_TERMS),
    }),
    v.object({ kind: v.literal('anchor'), dtype }),
    v.object({
      kind: v.literal('reduce'),
      dtype,
      op: v.picklist(['sum', 'max', 'min', 'argmax', 'argmin']),
      args: v.strictTuple([index]),
    }),
  ]),
  MAX_TERMS,
  1,
);

const buffer = v.object({ dtype, length: size });
const unseen = v.pipe(
  buffer,
  v.transform((input) => ({ ...input, reused: false })),
);
const base = { inputs: list(unseen, MAX_PIECES), output: buffer, scalarCount: index };

const pair = (least: number): v.GenericSchema<[number, number]> =>
  v.strictTuple([whole(least, MAX_WINDOW), whole(least, MAX_WINDOW)]);
const windowed = {
  ...base,
  image: index,
  imageShape: list(size, 4, 4),
  outputShape: list(size, 4, 4),
  window: v.object({ size: pair(1), stride: pair(1), dilation: pair(1), padding: pair(0) }),
  epilogue: formula,
};

export const STEP: v.GenericSchema<unknown, Step> = v.variant('kind', [
  v.object({
    kind: v.literal('map'),
    ...base,
    pieces: list(v.object({ shape, formula, target: v.object(layout) }), MAX_PIECES, 1),
  }),
  v.object({
    kind: v.picklist(['reduce', 'rows']),
    ...base,
    outer: shape,
    inner: shape,
    formula,
    perElement: v.boolean(),
  }),
  v.object({
    kind: v.literal('matmul'),
    ...base,
    batch: list(size, MAX_RANK),
    m: size,
    n: size,
    k: size,
    a: v.object(view),
    b: v.object(view),
    epilogue: formula,
    precision,
  }),
  v.object({
    kind: v.literal('attention'),
    ...base,
    batch: shape,
    queries: size,
    keys: size,
    depth: whole(1, MAX_HEAD_WIDTH),
    width: whole(1, MAX_HEAD_WIDTH),
    q: v.object(view),
    k: v.object(view),
    v: v.object(view),
    formula,
    target: v.object(layout),
  }),
  v.object({ kind: v.literal('conv'), ...windowed, filter: index, groups: size, precision }),
  v.object({ kind: v.literal('pool'), ...windowed, op: v.picklist(['max', 'sum']) }),
  v.object({ kind: v.literal('take'), ...base, source: index, indices: index, outer: size, length: size, inner: size }),
  v.object({ kind: v.literal('topK'), ...base, rows: size, length: size, k: size, largest: v.boolean() }),
]);

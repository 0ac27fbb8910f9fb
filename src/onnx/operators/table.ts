import { ELEMENTWISE_OPERATORS } from './elementwise.ts';
import { BATCH_NORM_PARTS, LAYER_OPERATORS } from './layers.ts';
import type { Operator } from './operator.ts';
import { REDUCTION_OPERATORS } from './reductions.ts';
import { SHAPE_OPERATORS } from './shapes.ts';
import { WINDOW_OPERATORS } from './windows.ts';

/** What a model may ask of an operator. */
type Signature = Omit<Operator, 'run'>;

const RUN_AS_WRITTEN = {
  ...ELEMENTWISE_OPERATORS,
  ...LAYER_OPERATORS,
  ...REDUCTION_OPERATORS,
  ...SHAPE_OPERATORS,
  ...WINDOW_OPERATORS,
};

/** Loading turns these into something else. */
const REWRITTEN: Readonly<Record<string, Signature>> = {
  BatchNormalization: {
    inputs: [5, 5],
    attributes: ['epsilon', 'momentum', 'spatial', 'training_mode'],
    refuse: (node) => (node.flag('training_mode') ? 'in training mode' : undefined),
  },
  Constant: {
    inputs: [0, 0],
    attributes: ['value', 'value_float', 'value_floats', 'value_int', 'value_ints'],
    refuse: ({ node }) => (node.attributes.size === 1 ? undefined : 'without exactly one value'),
  },
};

export const SIGNATURES: ReadonlyMap<string, Signature> = new Map(Object.entries({ ...RUN_AS_WRITTEN, ...REWRITTEN }));

export const OPERATORS: ReadonlyMap<string, Operator> = new Map(
  Object.entries({ ...RUN_AS_WRITTEN, ...BATCH_NORM_PARTS }),
);

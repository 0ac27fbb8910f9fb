/** What a step asks of any device, from its description alone. */
import { BYTES, type DType } from '../core/dtype.ts';
import { hashOfText } from '../core/hash.ts';
import { type Shape, sizeOf } from '../core/shape.ts';
import type { Formula, Step } from '../graph/step.ts';
import { ELEMENTWISE } from '../ops/elementwise.ts';

export interface Workload {
  /** Two per multiply-add, and one per vector instruction of elementwise maths. */
  readonly flops: number;
  /** Each element that it touches, counted once. */
  readonly bytes: number;
  /** Operations per byte. */
  readonly intensity: number;
  /** Its inputs and output, whole. */
  readonly memoryBytes: number;
  readonly access: 'contiguous' | 'strided' | 'gathered';
  /** Outputs that can be computed independently. */
  readonly parallelism: number;
  /** What the arithmetic is done in. */
  readonly dtype: DType;
  /** The sizes that set its speed. Steps of one kind have equally many. */
  readonly sizes: readonly number[];
  /** Everything else that may change which candidate is best. */
  readonly traits: string;
}

interface Demand {
  readonly flops: number;
  readonly reads: number;
  readonly sizes: readonly number[];
  readonly traits: readonly (string | number | boolean)[];
  readonly isStrided: boolean;
}

function costOf(formula: Formula): number {
  return formula.reduce(
    (sum, term) => sum + (term.kind === 'apply' ? ELEMENTWISE[term.op].cost : +(term.kind === 'reduce')),
    0,
  );
}

function loadsOf(formula: Formula): (Formula[number] & { kind: 'load' })[] {
  return formula.filter((term) => term.kind === 'load');
}

function bytesRead(formula: Formula, domain: Shape): number {
  const touched = (strides: readonly number[]): number => sizeOf(domain.filter((_, axis) => strides[axis] !== 0));
  return loadsOf(formula).reduce((sum, { strides, dtype }) => sum + touched(strides) * BYTES[dtype], 0);
}

function readsAcross(formula: Formula): boolean {
  return loadsOf(formula).some(({ strides }) => Math.abs(strides[strides.length - 1]) > 1);
}

function demandOf(step: Step): Demand {
  const outputs = step.output.length;
  const whole = (input: number): number => step.inputs[input].length * BYTES[step.inputs[input].dtype];
  switch (step.kind) {
    case 'map': {
      const flops = step.pieces.reduce((sum, { shape, formula }) => sum + sizeOf(shape) * costOf(formula), 0);
      const reads = step.pieces.reduce((sum, { shape, formula }) => sum + bytesRead(formula, shape), 0);
      const [{ shape }] = step.pieces;
      const isStrided = step.pieces.some(({ formula }) => readsAcross(formula));
      const sizes = [outputs, Math.min(shape[shape.length - 1], 256), step.pieces.length, 1 + flops / outputs];
      return { flops, reads, sizes, traits: [Math.min(shape.length, 3)], isStrided };
    }
    case 'reduce':
    case 'rows': {
      const { outer, inner, formula } = step;
      const domain = [...outer, ...inner];
      const ops = formula.flatMap((term) => (term.kind === 'reduce' ? [term.op] : []));
      const sizes = [sizeOf(outer), sizeOf(inner), costOf(formula)];
      const traits = [...ops, step.perElement];
      return {
        flops: sizeOf(domain) * costOf(formula),
        reads: bytesRead(formula, domain),
        sizes,
        traits,
        isStrided: readsAcross(formula),
      };
    }
    case 'matmul': {
      const { batch, m, n, k, a, b, epilogue } = step;
      const loads: Formula[] = [a, b].map((view) => [{ kind: 'load', dtype: step.inputs[view.input].dtype, ...view }]);
      const reads =
        bytesRead(loads[0], [...batch, m, k]) +
        bytesRead(loads[1], [...batch, k, n]) +
        bytesRead(epilogue, [...batch, m, n]);
      const order = [a, b].map(({ strides }) => (strides[strides.length - 1] === 1 ? 'n' : 't')).join('');
      const kept = [a, b]
        .map(({ input }) => step.inputs[input])
        .map(({ reused, nonZeros }) => (nonZeros !== undefined ? 'sparse' : reused ? 'reused' : 'fresh'));
      const traits = [order, ...kept, step.precision];
      return {
        flops: outputs * (2 * k + costOf(epilogue)),
        reads,
        sizes: [m, n, k, sizeOf(batch)],
        traits,
        isStrided: order !== 'nn',
      };
    }
    case 'attention': {
      const { batch, queries, keys, depth, width, formula } = step;
      const scores = [...batch, queries, keys];
      const operands = sizeOf(batch) * (queries * depth + keys * (depth + width)) * BYTES.f32;
      return {
        flops: sizeOf(scores) * (2 * (depth + width) + costOf(formula) + ELEMENTWISE.exp.cost),
        reads: operands + bytesRead(formula, scores),
        sizes: [queries, keys, depth, width, sizeOf(batch)],
        traits: [],
        isStrided: false,
      };
    }
    case 'conv': {
      const { imageShape, outputShape, window, groups, epilogue } = step;
      const depth = (imageShape[1] / groups) * sizeOf(window.size);
      const reads = whole(step.image) + whole(step.filter) + bytesRead(epilogue, outputShape);
      const sizes = [outputShape[0], outputShape[1], outputShape[2], outputShape[3], depth, groups];
      const traits = [
        ...window.size,
        ...window.stride,
        ...window.dilation,
        step.inputs[step.filter].reused ? 'reused' : 'fresh',
        step.precision,
      ];
      return { flops: outputs * (2 * depth + costOf(epilogue)), reads, sizes, traits, isStrided: window.stride[1] > 1 };
    }
    case 'pool': {
      const { outputShape, window } = step;
      const sizes = [outputs, outputShape[3], sizeOf(window.size)];
      const flops = outputs * (sizeOf(window.size) + costOf(step.epilogue));
      return {
        flops,
        reads: whole(step.image),
        sizes,
        traits: [step.op, ...window.stride],
        isStrided: window.stride[1] > 1,
      };
    }
    case 'take':
      return {
        flops: 0,
        reads: outputs * BYTES[step.output.dtype] + whole(step.indices),
        sizes: [outputs, step.inner],
        traits: [],
        isStrided: false,
      };
    case 'topK':
      return {
        flops: step.rows * step.length,
        reads: whole(0),
        sizes: [step.rows, step.length, step.k],
        traits: [],
        isStrided: false,
      };
  }
}

export function workloadOf(step: Step): Workload {
  const { flops, reads, sizes, traits, isStrided } = demandOf(step);
  const outputBytes = step.output.length * BYTES[step.output.dtype];
  const dtype = step.inputs[0]?.dtype ?? step.output.dtype;
  const access = step.kind === 'take' ? 'gathered' : isStrided ? 'strided' : 'contiguous';
  return {
    flops,
    bytes: reads + outputBytes,
    intensity: flops / (reads + outputBytes),
    memoryBytes: step.inputs.reduce((sum, input) => sum + input.length * BYTES[input.dtype], outputBytes),
    access,
    parallelism: step.output.length,
    dtype,
    sizes,
    traits: [step.kind, dtype, step.output.dtype, access, ...traits].join(' '),
  };
}

/**
 * Steps in one bucket share a tuned winner. Each size counts, to the nearest power of two, and never their product.
 * So does the default candidate, which differs wherever the kernels see a difference, such as alignment or reuse.
 */
export function bucketOf({ traits, sizes }: Workload, defaultCandidate: string): string {
  const rounded = sizes.map((size) => 2 ** Math.round(Math.log2(size)));
  return `${traits.replace(/ (reused|fresh)/g, '')} ${rounded.join('x')} ${hashOfText(defaultCandidate).toString(36)}`;
}

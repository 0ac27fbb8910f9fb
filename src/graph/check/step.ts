/**
 * Kernels trust their steps completely, so a step from another process has to be shown to keep every promise of
 * `step.ts` first: it reads only within its inputs, writes each element of its output once, and is well typed.
 */

import { type DType, isFloat, isHalf } from '../../core/dtype.ts';
import { parse } from '../../core/schema.ts';
import { type Shape, sizeOf } from '../../core/shape.ts';
import {
  type AttentionStep,
  type ConvStep,
  MAX_ROW_LENGTH,
  type MapStep,
  type MatmulStep,
  MIN_QUERIES,
  type PoolStep,
  type ReduceStep,
  type Step,
  type TakeStep,
  type TopKStep,
  variesFrom,
} from '../step.ts';
import { checkLayout, demand, invalid, Uses } from './formula.ts';
import { STEP } from './schema.ts';
import { tilesOutput } from './tiling.ts';

/** Positions are `i32`, and kernels find a window's taps in `i32` too. */
const MAX_POSITIONS = 2 ** 31 - 1;
const MAX_WINDOW_REACH = 2 ** 30;

export interface CheckedStep {
  readonly step: Step;
  /** By slot. A scalar has to be rounded to its dtype before a launch. */
  readonly scalarTypes: readonly DType[];
}

function checkAxes(shape: Shape): void {
  demand(shape.length === 1 || !shape.includes(1), 'axes of size 1 have to be dropped');
}

function checkOutput({ output }: Step, shape: Shape): void {
  demand(output.length === sizeOf(shape), 'the output’s length does not match its shape');
}

function checkMap(step: MapStep, uses: Uses): void {
  const { pieces, output } = step;
  for (const { shape, formula, target } of pieces) {
    checkAxes(shape);
    uses.formula(formula, shape);
    checkLayout(target, shape, 0, output.length - 1);
    const span = (axis: number): number => (axis < shape.length ? target.strides[axis] * shape[axis] : 1);
    const isBlock = shape.every((size, axis) => size === 1 || target.strides[axis] >= span(axis + 1));
    demand(isBlock, 'a piece is not a row-major block of the output');
  }
  const covered = pieces.reduce((sum, { shape }) => sum + sizeOf(shape), 0);
  demand(
    covered === output.length && (pieces.length === 1 || tilesOutput(pieces, output.length)),
    'the pieces do not tile the output',
  );
}

function checkReduce(step: ReduceStep, uses: Uses): void {
  const { kind, outer, inner, formula, perElement } = step;
  checkAxes(outer);
  checkAxes(inner);
  uses.formula(formula, [...outer, ...inner], { mayReduce: true });
  checkOutput(step, perElement ? [...outer, ...inner] : outer);
  const ops = formula.flatMap((term) => (term.kind === 'reduce' ? [term.op] : []));
  demand(ops.length > 0 && sizeOf(inner) > 1, 'there is nothing to reduce');
  demand((kind === 'rows') === (perElement || ops.length > 1), 'its kind does not match its reductions');
  const longest = kind === 'rows' ? MAX_ROW_LENGTH : ops[0].startsWith('arg') ? MAX_POSITIONS : Infinity;
  demand(sizeOf(inner) <= longest, 'its rows are too long');
  demand(perElement || !variesFrom(formula, outer.length).at(-1), 'a result per row varies along the row');
}

/** Halves accumulate in f32, which the epilogue may take before or after rounding. */
function anchorTypes(dtype: DType): DType[] {
  return isHalf(dtype) ? [dtype, 'f32'] : [dtype];
}

function checkMatmul(step: MatmulStep, uses: Uses): void {
  const { batch, m, n, k } = step;
  demand(!batch.includes(1), 'axes of size 1 have to be dropped');
  const dtype = uses.view(step.a, [...batch, m, k]);
  const isShared = uses.view(step.b, [...batch, k, n]) === dtype;
  demand(isShared && (isFloat(dtype) || dtype === 'i32'), 'the operands need one dtype, a float or i32');
  uses.formula(step.epilogue, [...batch, m, n], { anchor: anchorTypes(dtype) });
  checkOutput(step, [...batch, m, n]);
}

function checkAttention(step: AttentionStep, uses: Uses): void {
  const { batch, queries, keys, depth, width, formula, target, output } = step;
  checkAxes(batch);
  const operands = [
    uses.view(step.q, [...batch, queries, depth]),
    uses.view(step.k, [...batch, keys, depth]),
    uses.view(step.v, [...batch, keys, width]),
  ];
  demand(
    [...operands, output.dtype].every((dtype) => dtype === 'f32') && formula.every(({ dtype }) => dtype !== 'f64'),
    'attention is computed in f32',
  );
  demand(queries >= MIN_QUERIES && keys > 1, 'it has too few queries or keys');
  uses.formula(formula, [...batch, queries, keys], { anchor: ['f32'] });
  const shape = [...batch, queries, width];
  checkOutput(step, shape);
  checkLayout(target, shape, 0, output.length - 1);
  demand(target.offset === 0 && tilesOutput([{ shape, target }], output.length), 'its target does not tile the output');
}

function checkWindowed(step: ConvStep | PoolStep, uses: Uses): void {
  const { imageShape, outputShape, window } = step;
  const { dtype, length } = uses.input(step.image);
  demand(length === sizeOf(imageShape), 'the image’s length does not match its shape');
  demand(outputShape[0] === imageShape[0], 'the image and the output differ in batch');
  checkOutput(step, outputShape);
  for (const axis of [0, 1]) {
    const reach = outputShape[2 + axis] * window.stride[axis] + window.size[axis] * window.dilation[axis];
    demand(Math.max(reach, imageShape[2 + axis]) <= MAX_WINDOW_REACH, 'its windows reach too far');
  }
  const isSum = step.kind === 'conv' || step.op === 'sum';
  demand(!isSum || isFloat(dtype), 'the image has to be of a float dtype');
  uses.formula(step.epilogue, outputShape, { anchor: [isSum && isHalf(dtype) ? 'f32' : dtype] });
  if (step.kind === 'pool') {
    demand(outputShape[1] === imageShape[1], 'the image and the output differ in channels');
    return;
  }
  const [filter, { groups }] = [uses.input(step.filter), step];
  demand(imageShape[1] % groups === 0 && outputShape[1] % groups === 0, 'the groups do not divide the channels');
  const taps = outputShape[1] * (imageShape[1] / groups) * sizeOf(window.size);
  demand(filter.dtype === dtype && filter.length === taps, 'the filter does not match the image and the window');
}

function checkTake(step: TakeStep, uses: Uses): void {
  const { outer, length, inner } = step;
  const [source, indices] = [uses.input(step.source), uses.input(step.indices)];
  demand(source.dtype === step.output.dtype && indices.dtype === 'i32', 'its buffers have the wrong dtypes');
  demand(source.length === outer * length * inner, 'the source’s length does not match its shape');
  demand(length <= MAX_POSITIONS, 'its axis is too long');
  checkOutput(step, [outer, indices.length, inner]);
}

function checkTopK(step: TopKStep, uses: Uses): void {
  const { rows, length, k } = step;
  demand(uses.input(0).length === rows * length, 'the input’s length does not match its shape');
  demand(k <= length && rows * length <= MAX_POSITIONS, 'k or the input is too large');
  demand(step.output.dtype === 'i32', 'positions are i32');
  checkOutput(step, [rows, k]);
}

function checkBody(step: Step, uses: Uses): void {
  if (step.kind === 'map') checkMap(step, uses);
  else if (step.kind === 'matmul') checkMatmul(step, uses);
  else if (step.kind === 'attention') checkAttention(step, uses);
  else if (step.kind === 'conv' || step.kind === 'pool') checkWindowed(step, uses);
  else if (step.kind === 'take') checkTake(step, uses);
  else if (step.kind === 'topK') checkTopK(step, uses);
  else checkReduce(step, uses);
}

/** Returns a private copy, or throws an `ArgumentError` that names the fault. */
export function checkStep(untrusted: unknown): CheckedStep {
  const step = parse(STEP, untrusted, invalid);
  const uses = new Uses(step);
  checkBody(step, uses);
  uses.checkAllUsed();
  return { step, scalarTypes: uses.scalarTypes };
}

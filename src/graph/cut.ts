/**
 * Cuts a step along one axis of its output, into smaller steps that each need only their share of the inputs.
 *
 * A buffer that the axis walks is seen as a table, whose rows are one `pitch` long and span the axis once. A part is a
 * range of its columns. For a leading axis the table has one row, so each part is contiguous.
 */
import { contiguous, type Layout, reachOf } from '../core/layout.ts';
import { type Shape, sizeOf } from '../core/shape.ts';
import type { AttentionStep, ConvStep, Formula, MatmulStep, PoolStep, Step, StepInput } from './step.ts';

/** `rows` divides a batch or the rows of a result. `columns` divides a product's weights. */
export type Direction = 'rows' | 'columns';

export interface Cut {
  /** The size of the axis. */
  readonly extent: number;
  /** In elements. An input with none is needed whole by every part. */
  readonly inputPitches: readonly (number | undefined)[];
  readonly outputPitch: number;
  part(start: number, end: number): Step;
}

/** Restates the pieces of a step for one part. */
interface Knife {
  readonly size: number;
  /** `axis` is the cut one's place in the domain, if it has one. */
  layout<L extends Layout & { readonly input?: number }>(layout: L, domain: Shape, axis: number | undefined): L;
  /** A layout of the output over the anatomy's domain. */
  target(layout: Layout): Layout;
  /** An input that is read in its stored order, with no layout that could point into it. */
  dense(input: number, shape: Shape, axis: number | undefined): void;
}

interface Anatomy {
  readonly domain: Shape;
  readonly axis: number;
  /** Where the output is not in the domain's order. */
  readonly target?: Layout;
  /** Whether the axis has to go once its size is 1. */
  readonly isDroppable: boolean;
  restate(knife: Knife, resize: (shape: Shape) => Shape): Step;
}

function restated(formula: Formula, knife: Knife, domain: Shape, axis: number): Formula {
  return formula.map((term) => ('strides' in term ? knife.layout(term, domain, axis) : term));
}

function productAnatomy(step: MatmulStep, direction: Direction, ways: number): Anatomy {
  const { batch, m, n, k } = step;
  const domain = [...batch, m, n];
  const axis = direction === 'columns' ? batch.length + 1 : [...batch, Infinity].findIndex((size) => size >= ways);
  const [isRows, isColumns] = [axis === batch.length, axis > batch.length];
  return {
    domain,
    axis,
    isDroppable: axis < batch.length,
    restate: (knife, resize) => ({
      ...step,
      batch: resize(domain).slice(0, -2),
      m: isRows ? knife.size : m,
      n: isColumns ? knife.size : n,
      a: knife.layout(step.a, [...batch, m, k], isColumns ? undefined : axis),
      b: knife.layout(step.b, [...batch, k, n], isRows ? undefined : axis),
      epilogue: restated(step.epilogue, knife, domain, axis),
    }),
  };
}

function attentionAnatomy(step: AttentionStep): Anatomy {
  const { batch, queries, keys, depth, width, target } = step;
  return {
    domain: [...batch, queries, width],
    axis: 0,
    target,
    isDroppable: batch.length > 1,
    restate: (knife, resize) => ({
      ...step,
      batch: resize(batch),
      q: knife.layout(step.q, [...batch, queries, depth], 0),
      k: knife.layout(step.k, [...batch, keys, depth], 0),
      v: knife.layout(step.v, [...batch, keys, width], 0),
      formula: restated(step.formula, knife, [...batch, queries, keys], 0),
      target: knife.target(target),
    }),
  };
}

function windowAnatomy(step: ConvStep | PoolStep, direction: Direction): Anatomy | undefined {
  const { imageShape, outputShape: domain } = step;
  const isBatch = direction === 'rows';
  if (!isBatch && (step.kind === 'pool' || step.groups > 1)) return undefined;
  const axis = isBatch ? 0 : 1;
  return {
    domain,
    axis,
    isDroppable: false,
    restate(knife, resize) {
      knife.dense(step.image, imageShape, isBatch ? 0 : undefined);
      if (step.kind === 'conv')
        knife.dense(step.filter, [domain[1], step.inputs[step.filter].length / domain[1]], isBatch ? undefined : 0);
      const epilogue = restated(step.epilogue, knife, domain, axis);
      return { ...step, imageShape: isBatch ? resize(imageShape) : imageShape, outputShape: resize(domain), epilogue };
    },
  };
}

function anatomyOf(step: Step, direction: Direction, ways: number): Anatomy | undefined {
  if (step.kind === 'matmul') return productAnatomy(step, direction, ways);
  if (step.kind === 'conv' || step.kind === 'pool') return windowAnatomy(step, direction);
  if (direction === 'columns') return undefined;
  if (step.kind === 'attention') return attentionAnatomy(step);
  const leading = (domain: Shape, restate: Anatomy['restate']): Anatomy => ({
    domain,
    axis: 0,
    isDroppable: domain.length > 1,
    restate,
  });
  if (step.kind === 'map' && step.pieces.length === 1) {
    const [{ shape, formula, target }] = step.pieces;
    return leading(shape, (knife, resize) => {
      const piece = { shape: resize(shape), formula: restated(formula, knife, shape, 0), target: knife.target(target) };
      return { ...step, pieces: [piece] };
    });
  }
  if (step.kind === 'reduce' || step.kind === 'rows') {
    const { outer, inner, formula } = step;
    return leading(outer, (knife, resize) => ({
      ...step,
      outer: resize(outer),
      formula: restated(formula, knife, [...outer, ...inner], 0),
    }));
  }
  if (step.kind !== 'topK') return undefined;
  return leading([step.rows], (knife) => {
    knife.dense(0, [step.rows, step.length], 0);
    return { ...step, rows: knife.size };
  });
}

/** The pitch under which the view reads only its own columns at each point of the axis, if there is one. */
function pitchOf(view: Layout, length: number, domain: Shape, axis: number | undefined): number | undefined {
  if (axis === undefined || view.strides[axis] <= 0) return undefined;
  const stride = view.strides[axis];
  const pitch = stride * domain[axis];
  const within = view.strides.map((other, at) => (at === axis || other % pitch === 0 ? 0 : other));
  const [low, high] = reachOf({ strides: within, offset: view.offset % pitch }, domain);
  return length % pitch === 0 && low >= 0 && high < stride ? pitch : undefined;
}

/** By input. Nothing, if an input that has to be divided is also needed whole. */
function pitchesOf({ inputs }: Step, { restate }: Anatomy): (number | undefined)[] | undefined {
  const found = inputs.map(() => new Set<number | undefined>());
  const divided: number[] = [];
  const layout: Knife['layout'] = (view, domain, axis) => {
    const { input } = view;
    if (input !== undefined) found[input].add(pitchOf(view, inputs[input].length, domain, axis));
    return view;
  };
  const dense: Knife['dense'] = (input, shape, axis) => {
    layout({ input, ...contiguous(shape) }, shape, axis);
    if (axis !== undefined) divided.push(input);
  };
  restate({ size: 0, layout, dense, target: (target) => target }, (shape) => shape);
  const pitches = found.map((set) => (set.size === 1 ? [...set][0] : undefined));
  return divided.every((input) => pitches[input] !== undefined) ? pitches : undefined;
}

function partOf(step: Step, anatomy: Anatomy, cut: Omit<Cut, 'part'>, start: number, end: number): Step {
  const { extent, inputPitches: pitches, outputPitch } = cut;
  const size = end - start;
  const isDropped = size === 1 && anatomy.isDroppable;
  const narrowed = (length: number): number => (length / extent) * size;
  const narrow = <L extends Layout>(given: L, axis: number, pitch: number | undefined): L => {
    let { strides, offset } = given;
    if (pitch === undefined) {
      offset += start * strides[axis];
    } else {
      strides = strides.map((stride) => (stride % pitch === 0 ? narrowed(stride) : stride));
      offset = narrowed(offset - (offset % pitch)) + (offset % pitch);
    }
    if (size === 1) strides = isDropped ? strides.toSpliced(axis, 1) : strides.with(axis, 0);
    return { ...given, strides, offset };
  };
  const knife: Knife = {
    size,
    layout: (given, _, axis) => (axis === undefined ? given : narrow(given, axis, pitches[given.input ?? -1])),
    target: (given) => narrow(given, anatomy.axis, outputPitch),
    dense() {},
  };
  const resize = (shape: Shape): Shape =>
    isDropped ? shape.toSpliced(anatomy.axis, 1) : shape.with(anatomy.axis, size);
  // A count of zeros holds for a whole tensor only.
  const inputs = step.inputs.map((input, index): StepInput => {
    const { dtype, length, reused } = input;
    return pitches[index] === undefined ? input : { dtype, length: narrowed(length), reused };
  });
  const output = { ...step.output, length: narrowed(step.output.length) };
  return { ...anatomy.restate(knife, resize), inputs, output };
}

/** Nothing where the step has no such axis with at least `ways` points. */
export function cutOf(step: Step, direction: Direction, ways: number): Cut | undefined {
  const anatomy = anatomyOf(step, direction, ways);
  if (!anatomy || anatomy.domain[anatomy.axis] < ways) return undefined;
  const { domain, axis, target } = anatomy;
  const inputPitches = pitchesOf(step, anatomy);
  const outputPitch = target
    ? pitchOf(target, step.output.length, domain, axis)
    : step.output.length / sizeOf(domain.slice(0, axis));
  if (!inputPitches || !outputPitch) return undefined;
  const cut = { extent: domain[axis], inputPitches, outputPitch };
  return { ...cut, part: (start, end) => partOf(step, anatomy, cut, start, end) };
}

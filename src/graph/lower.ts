/** Writes a fused group out as a step, with as few axes as its layouts allow. */
import { collapseAxes, contiguous, type Layout, reshapeLayout } from '../core/layout.ts';
import { type Shape, sizeOf } from '../core/shape.ts';
import type { Cell, Content, Frame, Fusion, Group } from './fuse.ts';
import type { Formula, Piece, Precision, Step, StepInput, Term, View } from './step.ts';
import type { Sketch } from './trace.ts';

export interface Lowered {
  readonly step: Step;
  /** The nodes that own its input buffers, and those that hold its scalars. */
  readonly inputs: readonly number[];
  readonly scalars: readonly number[];
  /** Which inputs are operands of a product. */
  readonly operands: readonly number[];
}

type Strides = readonly number[];
type StepBody<S = Step> = S extends Step ? Omit<S, 'inputs' | 'output' | 'scalarCount'> : never;

function stridesOf(formula: Formula): Strides[] {
  return formula.flatMap((term) => ('strides' in term ? [term.strides] : []));
}

/** The reverse of `stridesOf`. */
function withStrides(formula: Formula, lists: readonly Strides[]): Formula {
  let next = 0;
  return formula.map((term) => ('strides' in term ? { ...term, strides: lists[next++] } : term));
}

function pick(values: Strides, axes: readonly number[]): number[] {
  return axes.map((axis) => values[axis]);
}

/** For shapes that differ only in axes of size 1. */
function restate(layout: Layout, from: Shape, to: Shape): Layout {
  return reshapeLayout(layout, from, to) as Layout;
}

function slotOf(slots: Map<number, number>, node: number): number {
  if (!slots.has(node)) slots.set(node, slots.size);
  return slots.get(node) as number;
}

/** The node whose buffer holds this one's values. */
export function bufferOwner(sketches: readonly Sketch[], node: number): number {
  let owner = node;
  while (sketches[owner].operation.kind === 'reshape') owner = sketches[owner].inputs[0];
  return owner;
}

export function stepInputOf(sketch: Sketch, isOperand: boolean): StepInput {
  const reused = sketch.reused && isOperand;
  const sparsity = reused && sketch.nonZeros !== undefined ? { nonZeros: sketch.nonZeros } : {};
  return { dtype: sketch.dtype, length: sizeOf(sketch.shape), reused, ...sparsity };
}

class Lowering {
  readonly #sketches: readonly Sketch[];
  readonly #precision: Precision;
  readonly #inputs = new Map<number, number>();
  readonly #scalars = new Map<number, number>();
  readonly #operands = new Set<number>();

  constructor(sketches: readonly Sketch[], precision: Precision) {
    this.#sketches = sketches;
    this.#precision = precision;
  }

  lower(group: Group): Lowered {
    const body = this.#body(group);
    const { shape, dtype } = this.#sketches[group.node];
    const owners = [...this.#inputs.keys()];
    const inputs = owners.map((owner, input) => stepInputOf(this.#sketches[owner], this.#operands.has(input)));
    const step: Step = { ...body, inputs, output: { dtype, length: sizeOf(shape) }, scalarCount: this.#scalars.size };
    return { step, inputs: owners, scalars: [...this.#scalars.keys()], operands: [...this.#operands] };
  }

  #input(node: number): number {
    return slotOf(this.#inputs, bufferOwner(this.#sketches, node));
  }

  #operand(node: number): number {
    const input = this.#input(node);
    this.#operands.add(input);
    return input;
  }

  #body({ node, fusions }: Group): StepBody {
    const { operation, inputs, shape } = this.#sketches[node];
    const source = this.#sketches[inputs[0]]?.shape;
    if (operation.kind === 'take') {
      const { axis } = operation;
      const sizes = {
        outer: sizeOf(source.slice(0, axis)),
        length: source[axis],
        inner: sizeOf(source.slice(axis + 1)),
      };
      return { kind: 'take', source: this.#input(inputs[0]), indices: this.#input(inputs[1]), ...sizes };
    }
    if (operation.kind === 'topK') {
      this.#input(inputs[0]);
      const last = shape.length - 1;
      return {
        kind: 'topK',
        rows: sizeOf(shape) / shape[last],
        length: source[last],
        k: shape[last],
        largest: operation.largest,
      };
    }
    const [fusion] = fusions;
    if (fusion.attention) return this.#attention(fusion.attention.scores, fusion.operands[0], fusion.attention.target);
    if (fusion.reduction) return this.#reduction(fusion.result, fusion.reduction.frame, fusion.reduction.axes);
    if (fusion.anchor !== undefined) return this.#anchored(fusion, this.#sketches[fusion.anchor]);
    const { strides } = contiguous(shape);
    const corners = operation.kind === 'assemble' ? operation.corners : [[]];
    const offsets = corners.map((corner) => corner.reduce((sum, start, axis) => sum + start * strides[axis], 0));
    return {
      kind: 'map',
      pieces: fusions.map(({ result }, index) => this.#piece(result, { strides, offset: offsets[index] })),
    };
  }

  /** `place` restates a layout over its frame as one over the step's domain. */
  #formula(result: Cell, place: (layout: Layout, frame: Frame) => Layout): Formula {
    const terms: Term[] = [];
    const visited = new Map<Content, number>();
    const distinct = new Map<string, number>();
    const termOf = (content: Content, { dtype, frame }: Cell): Term => {
      switch (content.kind) {
        case 'load':
          return { kind: 'load', dtype, input: this.#input(content.node), ...place(content.layout, frame) };
        case 'position':
          return { kind: 'position', dtype, ...place(content.layout, frame) };
        case 'scalar':
          return { kind: 'scalar', dtype, slot: slotOf(this.#scalars, content.node) };
        case 'apply':
          return { kind: 'apply', dtype, op: content.op, args: content.args.map(visit) };
        case 'reduce':
          return { kind: 'reduce', dtype, op: content.op, args: [visit(content.args[0])] };
        default:
          return { kind: 'anchor', dtype };
      }
    };
    const visit = (cell: Cell): number => {
      const content = cell.content as Content;
      let position = visited.get(content);
      if (position === undefined) {
        const term = termOf(content, cell);
        const key = JSON.stringify(term);
        position = distinct.get(key) ?? terms.push(term) - 1;
        distinct.set(key, position);
        visited.set(content, position);
      }
      return position;
    };
    visit(result);
    return terms;
  }

  #piece(result: Cell, target: Layout): Piece {
    const formula = this.#formula(result, (layout) => layout);
    const { shape, strideLists } = collapseAxes(result.frame.domain, [target.strides, ...stridesOf(formula)]);
    return {
      shape,
      formula: withStrides(formula, strideLists.slice(1)),
      target: { strides: strideLists[0], offset: target.offset },
    };
  }

  #reduction(result: Cell, rows: Frame, axes: readonly number[]): StepBody {
    const { domain } = rows;
    const perRow = domain.map((size, axis) => (axes.includes(axis) ? 1 : size));
    const formula = this.#formula(result, (layout, frame) =>
      frame === rows ? layout : restate(layout, frame.domain, perRow),
    );
    const lists = stridesOf(formula);
    const reduces = formula.filter((term) => term.kind === 'reduce');
    const perElement = result.frame === rows;
    const kind = perElement || reduces.length > 1 ? 'rows' : 'reduce';
    // Where no position is reported, the inner axes may be walked in the order that memory has them.
    const guide = kind === 'reduce' && !reduces[0].op.startsWith('arg') ? lists[0] : undefined;
    const innerAxes = guide ? axes.toSorted((a, b) => Math.abs(guide[b]) - Math.abs(guide[a])) : axes;
    const outerAxes = domain.map((_, axis) => axis).filter((axis) => !axes.includes(axis));
    const [outer, inner] = [outerAxes, innerAxes].map((part) =>
      collapseAxes(
        pick(domain, part),
        lists.map((list) => pick(list, part)),
      ),
    );
    const joined = outer.strideLists.map((list, index) => [...list, ...inner.strideLists[index]]);
    return { kind, outer: outer.shape, inner: inner.shape, formula: withStrides(formula, joined), perElement };
  }

  #anchored({ result, operands }: Fusion, { operation, inputs, shape }: Sketch): StepBody {
    const epilogue = (): Formula => this.#formula(result, (layout, frame) => restate(layout, frame.domain, shape));
    const image = (input: number): { image: number; imageShape: Shape; outputShape: Shape } => ({
      image: input,
      imageShape: this.#sketches[inputs[0]].shape,
      outputShape: shape,
    });
    if (operation.kind === 'pool') {
      return {
        kind: 'pool',
        op: operation.op,
        window: operation.window,
        ...image(this.#input(inputs[0])),
        epilogue: epilogue(),
      };
    }
    if (operation.kind === 'conv') {
      const { window, groups } = operation;
      return {
        kind: 'conv',
        window,
        groups,
        ...image(this.#input(inputs[0])),
        filter: this.#operand(inputs[1]),
        epilogue: epilogue(),
        precision: this.#precision,
      };
    }
    const [a, b] = operands.map(({ content, frame }): View => {
      const { node, layout } = content as Content & { kind: 'load' };
      // A packed copy of one part of a tensor would be no use to the next slice of it.
      const isWhole =
        sizeOf(frame.domain.filter((_, axis) => layout.strides[axis] !== 0)) >= sizeOf(this.#sketches[node].shape);
      return { input: isWhole ? this.#operand(node) : this.#input(node), ...layout };
    });
    return this.#matmul(shape, operands[0].frame.domain[shape.length - 1], a, b, epilogue());
  }

  #attention({ result, operands }: Fusion, values: Cell, target: Layout): StepBody {
    const { domain } = result.frame;
    const rank = domain.length - 2;
    const [q, turned, v] = [...operands, values].map(({ content }): View => {
      const { node, layout } = content as Content & { kind: 'load' };
      return { input: this.#input(node), ...layout };
    });
    const k = { ...turned, strides: [...turned.strides.slice(0, rank), ...pick(turned.strides, [rank + 1, rank])] };
    const formula = this.#formula(result, (layout) => layout);
    const lists = [q.strides, k.strides, v.strides, target.strides, ...stridesOf(formula)];
    const batch = collapseAxes(domain.slice(0, rank), lists);
    const strides = batch.strideLists.map((list, index) => [...list, ...lists[index].slice(rank)]);
    return {
      kind: 'attention',
      batch: batch.shape,
      queries: domain[rank],
      keys: domain[rank + 1],
      depth: operands[0].frame.domain[rank + 1],
      width: values.frame.domain[rank + 1],
      q: { ...q, strides: strides[0] },
      k: { ...k, strides: strides[1] },
      v: { ...v, strides: strides[2] },
      target: { ...target, strides: strides[3] },
      formula: withStrides(formula, strides.slice(4)),
    };
  }

  #matmul(shape: Shape, k: number, a: View, b: View, epilogue: Formula): StepBody {
    const last = shape.length - 1;
    const lists = [a.strides, b.strides, ...stridesOf(epilogue)];
    // The rows are one more batch axis, along which b stands still, so collapsing folds batches into them where it can.
    const leading = lists.map((list, index) => (index === 1 ? list.with(last - 1, 0) : list).slice(0, last));
    const { shape: sizes, strideLists } = collapseAxes(shape.slice(0, last), leading);
    const rowsAreBatch = strideLists[1][sizes.length - 1] !== 0;
    if (rowsAreBatch) for (const list of strideLists) list.push(0);
    const m = rowsAreBatch ? 1 : (sizes.pop() as number);
    const [aStrides, bStrides, ...rest] = strideLists.map((list, index) => [...list, lists[index][last]]);
    return {
      kind: 'matmul',
      batch: sizes,
      m,
      n: shape[last],
      k,
      a: { ...a, strides: aStrides },
      b: { ...b, strides: bStrides.with(sizes.length, b.strides[last - 1]) },
      epilogue: withStrides(epilogue, rest),
      precision: this.#precision,
    };
  }
}

export function lower(group: Group, sketches: readonly Sketch[], precision: Precision): Lowered {
  return new Lowering(sketches, precision).lower(group);
}

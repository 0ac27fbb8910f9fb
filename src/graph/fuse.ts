/**
 * Fusion: which nodes get a buffer, and which are computed inside the step that reads them.
 *
 * Nodes are visited consumers first. Each read of a node is a `Cell`, a hole in some step's formula. A view passes its
 * cells on to its input. A node that is read in just one way fills the hole with its own formula, which opens holes
 * for its inputs. Any other node gets a buffer and a step, and its cells become loads.
 */
import { BYTES, type DType } from '../core/dtype.ts';
import { contiguous, type Layout } from '../core/layout.ts';
import { type Shape, sameShape, sizeOf } from '../core/shape.ts';
import { ELEMENTWISE, type ElementwiseOp } from '../ops/elementwise.ts';
import { type Attention, targetOf } from './attention.ts';
import { identityMapping, layoutThrough, type Mapping, sameLayout, throughBroadcast, throughView } from './mapping.ts';
import { isView } from './operation.ts';
import { MAX_ROW_LENGTH, type ReduceOp } from './step.ts';
import type { Sketch } from './trace.ts';

/** With the output and an anchor's second operand, a kernel stays within WebGPU's eight bindings. */
const MAX_SOURCES = 6;
/** Longer formulas save passes over memory, but spill registers and compile slowly. */
const MAX_OPERATIONS = 32;
/** Work under a broadcast is repeated for every copy, which only the cheapest operations are worth. */
const MAX_REPEATED_COST = 2;

export type Content =
  | { readonly kind: 'load'; readonly node: number; readonly layout: Layout }
  | { readonly kind: 'position'; readonly layout: Layout }
  | { readonly kind: 'scalar'; readonly node: number }
  | { readonly kind: 'apply'; readonly op: ElementwiseOp; readonly args: readonly Cell[] }
  | { readonly kind: 'reduce'; readonly op: ReduceOp; readonly args: readonly [Cell] }
  | { readonly kind: 'anchor' };

/** The index space of some cells. */
export interface Frame {
  readonly fusion: Fusion;
  readonly domain: Shape;
  /** An operand of a product is a strided view, and nothing more. */
  readonly viewsOnly: boolean;
}

export interface Cell {
  readonly frame: Frame;
  readonly dtype: DType;
  mapping: Mapping;
  content?: Content;
}

/** What a formula may be built around. A piece of a concatenation is elementwise only, and scores come of a product. */
type Anchors = 'any' | 'matmul' | 'none';

/** One formula in the making. */
export class Fusion {
  readonly pin: string | undefined;
  readonly result: Cell;
  /** The nodes computed here, last first. */
  readonly members: number[] = [];
  readonly sources = new Set<number>();
  readonly takes: Anchors;
  /** The node of its product or pool, and a product's operands. */
  anchor: number | undefined;
  operands: readonly Cell[] = [];
  reduction: { readonly frame: Frame; readonly axes: readonly number[] } | undefined;
  /** Where the anchor is the last product of an attention, whose one operand here is the values. */
  attention: { readonly scores: Fusion; readonly target: Layout } | undefined;

  constructor({ shape, dtype }: Sketch, pin: string | undefined, takes: Anchors) {
    this.pin = pin;
    this.takes = takes;
    this.result = { frame: { fusion: this, domain: shape, viewsOnly: false }, dtype, mapping: identityMapping(shape) };
  }
}

/** A node that gets a step. `fusions` has one entry, or one per piece, or none for `take` and `topK`. */
export interface Group {
  readonly node: number;
  readonly pin: string | undefined;
  readonly fusions: readonly Fusion[];
}

function withoutUnits(shape: Shape): Shape {
  return shape.filter((size) => size !== 1);
}

export class Fuser {
  /** Nodes whose values exist whole. A reshape among them shares its input's buffer. */
  readonly buffered: boolean[];
  /** Nodes whose buffers outlive the plan. */
  readonly kept: boolean[];
  readonly #sketches: readonly Sketch[];
  readonly #cells: Cell[][];
  readonly #pins: (string | undefined)[];
  readonly #followsReduce: boolean[] = [];

  readonly #attentions: ReadonlyMap<number, Attention>;
  /** Nodes that an attention step computes in its own way. */
  readonly #absorbed = new Set<number>();

  /** `attentions` are listed by their last products. */
  constructor(sketches: readonly Sketch[], attentions: ReadonlyMap<number, Attention>) {
    this.#attentions = attentions;
    this.#sketches = sketches;
    this.#cells = sketches.map(() => []);
    this.#pins = sketches.map(({ pin }) => pin);
    this.buffered = sketches.map(({ isRoot, operation }) => isRoot || operation.kind === 'stored');
    this.kept = sketches.map(({ isRoot, wanted }) => isRoot || wanted);
    for (const { operation, inputs } of sketches) {
      const passes = operation.kind === 'elementwise' || operation.kind === 'reshape';
      this.#followsReduce.push(
        operation.kind === 'reduce' || (passes && inputs.some((input) => this.#followsReduce[input])),
      );
    }
  }

  /** Call for each node, from last to first. */
  visit(node: number): Group | undefined {
    const sketch = this.#sketches[node];
    const { kind } = sketch.operation;
    if (this.#absorbed.has(node)) return undefined;
    if (isView(sketch.operation)) {
      // Keeping what it looks at keeps the view, and copies nothing.
      if (this.kept[node] && !sketch.isRoot) this.kept[sketch.inputs[0]] = true;
      if (!this.buffered[node] && this.#passOn(node)) return undefined;
    } else if (!this.buffered[node] && this.#inline(node)) return undefined;

    this.buffered[node] = true;
    for (const cell of this.#cells[node]) cell.content = { kind: 'load', node, layout: this.#flatLayout(cell, node) };
    if (kind === 'stored') return undefined;
    if (kind !== 'reshape') return this.#startGroup(node);
    const [input] = sketch.inputs;
    this.buffered[input] = true;

    this.#pins[input] ??= this.#pins[node];
    return undefined;
  }

  #startGroup(node: number): Group {
    const sketch = this.#sketches[node];
    const pin = this.#pins[node];
    const { kind } = sketch.operation;
    if (kind === 'take' || kind === 'topK') {
      for (const input of sketch.inputs) this.buffered[input] = true;
      return { node, pin, fusions: [] };
    }
    if (kind === 'assemble') {
      const fusions = sketch.inputs.map((input) => new Fusion(this.#sketches[input], pin, 'none'));
      for (const [piece, { result }] of fusions.entries()) this.#read(sketch.inputs[piece], result);
      return { node, pin, fusions };
    }
    const fusion = new Fusion(sketch, pin, 'any');
    this.#cells[node] = [fusion.result];
    if (isView(sketch.operation)) this.#passOn(node);
    else this.#fill(node);
    return { node, pin, fusions: [fusion] };
  }

  #read(node: number, cell: Cell): Cell {
    this.#cells[node].push(cell);
    if (!cell.frame.viewsOnly && this.#needsBuffer(node)) cell.frame.fusion.sources.add(node);
    return cell;
  }

  #needsBuffer(node: number): boolean {
    const { kind } = this.#sketches[node].operation;
    return kind !== 'scalar' && kind !== 'position';
  }

  #open(node: number, frame: Frame, outer: Mapping): Cell {
    const { shape, dtype } = this.#sketches[node];
    return this.#read(node, { frame, dtype, mapping: throughBroadcast(outer, shape, frame.domain.length) });
  }

  #flatLayout({ mapping, frame }: Cell, node: number): Layout {
    return layoutThrough(mapping, contiguous(this.#sketches[node].shape), frame.domain.length);
  }

  #passOn(view: number): boolean {
    const sketch = this.#sketches[view];
    const [input] = sketch.inputs;
    const cells = this.#cells[view];
    const mappings = cells.map(({ mapping, frame }) =>
      throughView(mapping, sketch, this.#sketches[input].shape, frame.domain.length),
    );
    if (mappings.includes(undefined)) return false;
    cells.forEach((cell, index) => {
      cell.mapping = mappings[index] as Mapping;
      cell.frame.fusion.sources.delete(view);
      this.#read(input, cell);
    });
    return true;
  }

  #inline(node: number): boolean {
    const cells = this.#cells[node];
    if (cells.some(({ frame }) => frame.viewsOnly)) return false;
    if (this.#isWidening(node) && !this.kept[node]) {
      // Converting again for each reader is cheaper than storing the wider copy.
      for (const cell of cells) this.#fill(node, [cell]);
      return true;
    }
    if (this.#needsBuffer(node) && !this.#mayJoin(node)) return false;
    this.#fill(node);
    return true;
  }

  #isWidening(node: number): boolean {
    const { operation, dtype, inputs } = this.#sketches[node];
    return (
      operation.kind === 'elementwise' &&
      operation.op === 'cast' &&
      BYTES[dtype] > BYTES[this.#sketches[inputs[0]].dtype]
    );
  }

  #mayJoin(node: number): boolean {
    const { operation, inputs, shape, pin } = this.#sketches[node];
    const [cell, ...others] = this.#cells[node];
    const { frame } = cell;
    const { fusion, domain } = frame;
    const layout = this.#flatLayout(cell, node);
    if (this.kept[node] || (pin !== undefined && pin !== fusion.pin) || fusion.members.length >= MAX_OPERATIONS)
      return false;
    if (others.some((other) => other.frame !== frame || !sameLayout(this.#flatLayout(other, node), layout)))
      return false;

    if (this.#attentions.has(node))
      return fusion.takes === 'any' && cell === fusion.result && targetOf(cell.mapping, shape, domain) !== undefined;

    const added = new Set(inputs.filter((input) => this.#needsBuffer(input) && !fusion.sources.has(input)));
    const fits = fusion.sources.size - 1 + added.size <= MAX_SOURCES;
    if (operation.kind === 'elementwise') {
      const isRepeated = sizeOf(domain) > sizeOf(shape);
      const isPerRow = this.#followsReduce[node] && layout.strides.at(-1) === 0;
      return fits && (!isRepeated || isPerRow || ELEMENTWISE[operation.op].cost <= MAX_REPEATED_COST);
    }

    const takesIt = fusion.takes === 'any' || fusion.takes === operation.kind;
    const isFree = takesIt && fusion.anchor === undefined && fusion.reduction === undefined;
    const whole = layoutThrough(identityMapping(domain), contiguous(domain), domain.length);
    const isPointForPoint = sameShape(withoutUnits(domain), withoutUnits(shape)) && sameLayout(layout, whole);
    if (operation.kind !== 'reduce')
      return isFree && isPointForPoint && ['matmul', 'conv', 'pool'].includes(operation.kind);
    if (isFree && isPointForPoint) return fits;
    const joinsRows = isFree || (fusion.reduction?.frame === frame && sameShape(fusion.reduction.axes, operation.axes));
    return (
      fits &&
      joinsRows &&
      operation.op !== 'argmax' &&
      operation.op !== 'argmin' &&
      this.#spansRows(node, frame, layout)
    );
  }

  /** Whether a reduce is over the trailing axes of the frame, and is read back by the same rows that it came from. */
  #spansRows(node: number, { domain }: Frame, layout: Layout): boolean {
    const { shape, inputs } = this.#sketches[node];
    if (!sameShape(this.#sketches[inputs[0]].shape, domain)) return false;
    const firstReduced = domain.findIndex((size, axis) => size !== shape[axis]);
    if (sizeOf(shape.slice(firstReduced)) > 1 || sizeOf(domain.slice(firstReduced)) > MAX_ROW_LENGTH) return false;
    const perRow = throughBroadcast(identityMapping(domain), shape, domain.length);
    return sameLayout(layout, layoutThrough(perRow, contiguous(shape), domain.length));
  }

  /** Computes the node in its cells. */
  #fill(node: number, cells: readonly Cell[] = this.#cells[node]): void {
    const { operation } = this.#sketches[node];
    if (operation.kind === 'scalar' || operation.kind === 'position') {
      for (const cell of cells) {
        const rank = cell.frame.domain.length;
        cell.content =
          operation.kind === 'scalar'
            ? { kind: 'scalar', node }
            : { kind: 'position', layout: layoutThrough(cell.mapping, operation.layout, rank) };
      }
      return;
    }
    cells[0].frame.fusion.members.push(node);
    const content = this.#expand(node, cells[0]);
    for (const cell of cells) cell.content = content;
  }

  #expand(node: number, { frame, mapping }: Cell): Content {
    const { operation, inputs, shape } = this.#sketches[node];
    const { fusion } = frame;
    if (operation.kind === 'elementwise') {
      fusion.sources.delete(node);
      return { kind: 'apply', op: operation.op, args: inputs.map((input) => this.#open(input, frame, mapping)) };
    }
    if (operation.kind === 'reduce') {
      fusion.sources.delete(node);
      const domain = this.#sketches[inputs[0]].shape;
      const rows = sameShape(domain, frame.domain) ? frame : { fusion, domain, viewsOnly: false };
      fusion.reduction = { frame: rows, axes: operation.axes };
      return { kind: 'reduce', op: operation.op, args: [this.#open(inputs[0], rows, identityMapping(domain))] };
    }
    fusion.anchor = node;
    fusion.sources.add(node);
    const attention = this.#attentions.get(node);
    if (operation.kind === 'matmul') {
      fusion.operands = inputs.slice(attention ? 1 : 0).map((input) => {
        const domain = [...shape.slice(0, -2), ...this.#sketches[input].shape.slice(-2)];
        return this.#open(input, { fusion, domain, viewsOnly: true }, identityMapping(domain));
      });
      if (attention) this.#attend(attention, fusion, targetOf(mapping, shape, frame.domain) as Layout);
    } else {
      for (const input of inputs) this.buffered[input] = true;
    }
    return { kind: 'anchor' };
  }

  #attend({ softmax, scores: input }: Attention, fusion: Fusion, target: Layout): void {
    for (const node of softmax) this.#absorbed.add(node);
    fusion.members.push(...softmax);
    const scores = new Fusion(this.#sketches[input], fusion.pin, 'matmul');
    // The values take a binding too.
    scores.sources.add(fusion.anchor as number);
    this.#read(input, scores.result);
    fusion.attention = { scores, target };
  }
}

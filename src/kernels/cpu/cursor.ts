/** Evaluates a formula, a vector at a time, at points of its domain. */
import { BYTES } from '../../core/dtype.ts';
import type { Formula, Term } from '../../graph/step.ts';
import type { Builder } from '../../ir/builder.ts';
import { ELEMENT_BYTES, type Memory } from '../../ir/kernel.ts';
import type { Value, ValueLike } from '../../ir/value.ts';
import { applyToBytes, worksOnBytes } from '../../ops/bytes.ts';
import { decode } from '../../ops/storage.ts';
import { evaluateTerm, type LeafTerm } from '../formula.ts';
import type { Bound, FormulaSpec, LayoutSpec } from '../launch.ts';
import type { CpuTarget } from '../target.ts';
import {
  type Address,
  advance,
  laneNumbers,
  loadAlong,
  registerLanes,
  type Span,
  spread,
  storeAlong,
} from './access.ts';

export const LINE_BYTES = 64;

/** Terms already generated, by position. */
export type Known = ReadonlyMap<number, Value>;

/** Lanes that run along one axis of the domain. */
export interface Vector extends Span {
  readonly axis: number;
}

/** The most lanes at which every term fits one register. */
export function lanesFor(formula: Formula, { vectorBytes }: CpuTarget): number {
  return vectorBytes / (formula.some(({ dtype }) => dtype === 'f64') ? 8 : 4);
}

/** Whether a term can be computed on bytes that are never widened. `lies` says if a load's strides allow that. */
export function staysInBytes(term: Term, lies: (strides: readonly number[]) => boolean): boolean {
  if (BYTES[term.dtype] > 1) return false;
  if (term.kind === 'load') return lies(term.strides);
  return term.kind === 'apply' ? worksOnBytes(term.op) : term.kind !== 'anchor';
}

/** Something else that is laid out over the domain, such as the output. Without `memory` it reads as its flat index. */
export interface Track {
  readonly memory?: Memory;
  readonly layout: Bound<LayoutSpec>;
}

type Layouts = ReadonlyMap<Bound<LayoutSpec>, Address>;

/**
 * A point of the domain, held as its address in each layout. Move it axis by axis, so that loops share the outer sums.
 */
export class Cursor {
  readonly formula: Bound<FormulaSpec>;
  readonly #addresses: Layouts;

  private constructor(formula: Bound<FormulaSpec>, addresses: Layouts) {
    this.formula = formula;
    this.#addresses = addresses;
  }

  /** `coordinates` may leave out the last axes, which are then 0. */
  static at(
    formula: Bound<FormulaSpec>,
    coordinates: readonly ValueLike[] = [],
    tracks: readonly Track[] = [],
  ): Cursor {
    const layouts = [...formula.leaves, ...tracks].flatMap(({ layout }) => layout ?? []);
    const origin = new Map(layouts.map((layout) => [layout, { index: layout.offset, offset: 0 }]));
    return coordinates.reduce<Cursor>((cursor, by, axis) => cursor.moved(axis, by), new Cursor(formula, origin));
  }

  /** A constant distance along a contiguous axis costs no instruction. */
  moved(axis: number, by: ValueLike): Cursor {
    const addresses = new Map(this.#addresses);
    for (const [layout, address] of addresses) addresses.set(layout, advance(address, layout.strides[axis], by));
    return new Cursor(this.formula, addresses);
  }

  /** This point and those that follow it along `axis`. */
  steps(axis: number, count: number): Cursor[] {
    const cursors: Cursor[] = [this];
    while (cursors.length < count) cursors.push(cursors[cursors.length - 1].moved(axis, 1));
    return cursors;
  }

  /** The same point, for a formula whose leaves are all among this cursor's leaves and tracks. */
  reading(formula: Bound<FormulaSpec>): Cursor {
    return new Cursor(formula, this.#addresses);
  }

  /** `layout` belongs to a leaf of the formula, or to one of the cursor's tracks. */
  address(layout: Bound<LayoutSpec>): Address {
    return this.#addresses.get(layout) as Address;
  }

  read({ memory, layout }: Track, vector: Vector): Value {
    const address = this.address(layout);
    const stride = layout.strides[vector.axis];
    if (memory) return loadAlong(memory, address, stride, vector);
    const first = address.index.add(address.offset).convert('i32').splat(vector.lanes);
    if (stride.constant === 0 || vector.lanes === 1) return first;
    const lanes = laneNumbers(first.builder, vector.lanes);
    return first.add(stride.constant === 1 ? lanes : lanes.mul(stride.convert('i32')));
  }

  write({ memory, layout }: Required<Track>, vector: Vector, value: Value, streaming = false): void {
    storeAlong(memory, this.address(layout), layout.strides[vector.axis], value, vector, streaming);
  }

  /** Stores whole vectors one after another from here, whatever axes they cross. */
  writeRun({ memory, layout }: Required<Track>, vectors: readonly Value[]): void {
    const { index, offset } = this.address(layout);
    for (const [at, value] of vectors.entries())
      index.builder.store(memory, index, value, { offset: offset + at * value.lanes });
  }

  /** Asks for the cache lines of the next `length` elements of each track that is contiguous along `axis`. */
  prefetch(tracks: readonly Partial<Track>[], axis: number, length: number): void {
    for (const { memory, layout } of tracks) {
      if (!memory || layout?.strides[axis].constant !== 1) continue;
      const { index, offset } = this.address(layout);
      const perLine = LINE_BYTES / ELEMENT_BYTES[memory.element];
      for (let at = 0; at < length; at += perLine) index.builder.prefetch(memory, index, offset + at);
    }
  }

  /** The last term, given the anchor's value here. It is not yet encoded for storing. */
  result(vector: Vector, anchor?: Value, known: Known = new Map()): Value {
    const { terms } = this.formula;
    const all = new Map(known);
    if (anchor) for (const [position, { kind }] of terms.entries()) if (kind === 'anchor') all.set(position, anchor);
    return this.term(terms.length - 1, vector, all);
  }

  /** Adds what it generates to `known`, which must hold the anchor and reduce terms that `root` needs. */
  term(root: number, vector: Vector, known: Map<number, Value>): Value {
    const leaf = (term: LeafTerm, position: number): Value => this.#leaf(term, position, vector);
    const apply = vector.packing ? applyToBytes : undefined;
    return evaluateTerm(this.formula.terms, root, leaf, known, apply).splat(registerLanes(vector));
  }

  /**
   * Generates, ahead of loops over `axes`, the terms that stay the same in them: those that need no anchor, and no
   * reduce term outside `known`. The unused ones are dropped later.
   */
  hoisted(axes: readonly number[], vector: Vector, known: Known = new Map()): Map<number, Value> {
    const all = new Map(known);
    this.formula.terms.forEach((term, position) => {
      if (term.kind === 'anchor' || term.kind === 'reduce' || all.has(position)) return;
      if ('strides' in term && axes.some((axis) => term.strides[axis] !== 0)) return;
      if (term.kind !== 'apply' || term.args.every((arg) => all.has(arg))) this.term(position, vector, all);
    });
    return all;
  }

  #leaf(term: LeafTerm, position: number, vector: Vector): Value {
    const { memory, layout, value } = this.formula.leaves[position];
    if (value) return spread(value, vector);
    if (!layout) throw new TypeError(`kernel IR: the ${term.kind} term has no value here`);
    return decode(this.read({ memory, layout }, vector), term.dtype);
  }
}

/** The coordinates of the point that comes `flat`-th in row-major order. */
export function coordinatesOf(builder: Builder, flat: ValueLike, shape: readonly Value[]): Value[] {
  const coordinates: Value[] = [];
  let rest = builder.index(flat);
  for (let axis = shape.length - 1; axis > 0; axis--) {
    const quotient = rest.div(shape[axis]);
    coordinates[axis] = rest.sub(quotient.mul(shape[axis]));
    rest = quotient;
  }
  if (shape.length > 0) coordinates[0] = rest;
  return coordinates;
}

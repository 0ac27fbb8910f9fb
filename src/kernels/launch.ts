/**
 * Writes a launch from a generator and its spec: plain data, in which slots stand for buffers and sizes.
 *
 * The spec, less the values of its arguments, is the kernel's key. The generator gets the spec with each slot replaced
 * by its IR value. So long as it reads nothing else (but the target), equal keys mean equal kernels.
 */
import type { DType } from '../core/dtype.ts';
import type { Layout } from '../core/layout.ts';
import type { Formula, Term } from '../graph/step.ts';
import { Builder, type Dialect } from '../ir/builder.ts';
import type { ElementType, Memory } from '../ir/kernel.ts';
import type { Value } from '../ir/value.ts';
import { ELEMENT_TYPE, REGISTER_TYPE } from '../ops/storage.ts';
import type { Launch } from './program.ts';

/** Becomes a `Value`: a constant, or an argument. */
export class ValueSlot {
  readonly type: 'index' | 'f32' | 'f64' | 'i32';
  readonly value: Launch['arguments'][number];
  readonly isConstant: boolean;

  constructor(type: ValueSlot['type'], value: ValueSlot['value'], isConstant: boolean) {
    this.type = type;
    this.value = value;
    this.isConstant = isConstant;
  }
}

/** Becomes a `Memory`. Slots of one position and element type share it. */
export class BufferSlot {
  readonly position: number;
  readonly element: ElementType;
  readonly writable: boolean;

  constructor(position: number, element: ElementType, writable: boolean) {
    this.position = position;
    this.element = element;
    this.writable = writable;
  }
}

/** A spec as its generator sees it. */
export type Bound<Spec> = Spec extends ValueSlot
  ? Value
  : Spec extends BufferSlot
    ? Memory
    : Spec extends object
      ? { readonly [Key in keyof Spec]: Bound<Spec[Key]> }
      : Spec;

/** An index passed at launch, so that a new value needs no new kernel. */
export const size = (value: number): ValueSlot => new ValueSlot('index', value, false);

/** An index that the kernel is specialised for. */
export const fixed = (value: number): ValueSlot => new ValueSlot('index', value, true);

/** A stride or offset: fixed at the few values that change how memory is read, and otherwise passed at launch. */
export const stride = (value: number): ValueSlot => (value >= -1 && value <= 2 ? fixed(value) : size(value));

/** `position` counts through the program's buffers: [output, ...step inputs, ...forms, ...scratch]. */
export const buffer = (position: number, element: ElementType, writable = false): BufferSlot =>
  new BufferSlot(position, element, writable);

export const inputBuffer = (input: number, dtype: DType): BufferSlot => buffer(1 + input, ELEMENT_TYPE[dtype]);

export const outputBuffer = (dtype: DType): BufferSlot => buffer(0, ELEMENT_TYPE[dtype], true);

export interface LayoutSpec {
  readonly strides: readonly ValueSlot[];
  readonly offset: ValueSlot;
}

export function layoutSpec({ strides, offset }: Layout, toSlot: (value: number) => ValueSlot = stride): LayoutSpec {
  return { strides: strides.map((value) => toSlot(value)), offset: offset === 0 ? fixed(0) : size(offset) };
}

export interface FormulaSpec {
  /** For `evaluateTerm` and `variesFrom`: its strides say only whether they are zero. */
  readonly terms: Formula;
  /** By term: loads have `memory` and `layout`, positions `layout`, and scalars `value`. */
  readonly leaves: readonly {
    readonly memory?: BufferSlot;
    readonly layout?: LayoutSpec;
    readonly value?: ValueSlot;
  }[];
}

export function formulaSpec(formula: Formula, toSlot: (value: number) => ValueSlot = stride): FormulaSpec {
  const withoutSizes = (term: Term): Term =>
    'strides' in term ? { ...term, strides: term.strides.map((value) => Number(value !== 0)), offset: 0 } : term;
  const leafOf = (term: Term): FormulaSpec['leaves'][number] => {
    if (term.kind === 'load') return { memory: inputBuffer(term.input, term.dtype), layout: layoutSpec(term, toSlot) };
    if (term.kind === 'position') return { layout: layoutSpec(term, toSlot) };
    if (term.kind !== 'scalar') return {};
    return { value: new ValueSlot(REGISTER_TYPE[term.dtype], { scalar: term.slot }, false) };
  };
  return { terms: formula.map(withoutSizes), leaves: formula.map(leafOf) };
}

export interface LaunchOptions extends Pick<Launch, 'groups' | 'threads'> {
  /** Names the kernel. No two generators may share one. */
  readonly name: string;
  readonly dialect: Dialect;
  readonly workgroupSize?: number;
}

/** A slot that appears twice in `spec` is passed once. */
export function launchOf<Spec>(
  generate: (builder: Builder, spec: Bound<Spec>) => void,
  spec: Spec,
  { name, dialect, groups, threads, workgroupSize = 1 }: LaunchOptions,
): Launch {
  const buffers: BufferSlot[] = [];
  const passed: ValueSlot[] = [];
  const findBuffer = (slot: BufferSlot): number =>
    buffers.findIndex(({ position, element }) => position === slot.position && element === slot.element);

  const describe = (node: unknown): string => {
    if (typeof node !== 'object' || node === null) return String(node);
    if (node instanceof ValueSlot) {
      if (node.isConstant) return `#${node.value}`;
      const known = passed.indexOf(node);
      return `${node.type}$${known < 0 ? passed.push(node) - 1 : known}`;
    }
    if (node instanceof BufferSlot) {
      const known = findBuffer(node);
      const slot = known < 0 ? buffers.push(node) - 1 : known;
      if (node.writable) buffers[slot] = node;
      return `${node.element}@${slot}${node.writable ? '!' : ''}`;
    }
    if (Array.isArray(node)) return `[${node.map(describe).join()}]`;
    let text = '{';
    for (const field in node) text += `${field}:${describe(node[field as keyof typeof node])},`;
    return `${text}}`;
  };
  const key = `${name} ${workgroupSize} ${dialect.indexBits} ${describe(spec)}`;

  const build: Launch['build'] = () => {
    const builder = new Builder(dialect);
    const memories = buffers.map(({ element, writable }) => builder.buffer(element, writable));
    const values = passed.map(({ type }) => builder.argument(type));
    const bind = (node: unknown): unknown => {
      if (typeof node !== 'object' || node === null) return node;
      if (node instanceof BufferSlot) return memories[findBuffer(node)];
      if (node instanceof ValueSlot) {
        return node.isConstant ? builder.constant(node.type, node.value as number) : values[passed.indexOf(node)];
      }
      if (Array.isArray(node)) return node.map(bind);
      return Object.fromEntries(Object.entries(node).map(([field, value]) => [field, bind(value)]));
    };
    generate(builder, bind(spec) as Bound<Spec>);
    return builder.finish(name, workgroupSize);
  };
  const positions = buffers.map(({ position }) => position);
  return { key, build, buffers: positions, arguments: passed.map(({ value }) => value), groups, threads };
}

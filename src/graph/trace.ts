/** Walks the pending graph behind some nodes, and finds the plan for its structure. This runs on every read. */
import { DTYPES, type DType } from '../core/dtype.ts';
import { RecentMap } from '../core/recent-map.ts';
import type { Shape } from '../core/shape.ts';
import type { Node, Origin } from './node.ts';
import { codeOfWord, type Operation } from './operation.ts';

/** A node as the planner sees it: frozen, and with no values. `inputs` are earlier positions. */
export interface Sketch {
  readonly operation: Operation;
  readonly inputs: readonly number[];
  readonly shape: Shape;
  readonly dtype: DType;
  readonly pin: string | undefined;
  readonly label: string | undefined;
  readonly isRoot: boolean;
  /** Something outside this graph will need it. */
  readonly wanted: boolean;
  readonly reused: boolean;
  readonly nonZeros: number | undefined;
}

/** One structure of graph, and what has been learned about the programs that build it. */
export class Structure<Plan> implements Origin {
  readonly key: readonly number[];
  sketches: readonly Sketch[];
  plan: Plan | undefined = undefined;
  readonly #learns: boolean;

  constructor(key: readonly number[], sketches: readonly Sketch[], learns: boolean) {
    this.key = key;
    this.sketches = sketches;
    this.#learns = learns;
  }

  want(position: number): void {
    const sketch = this.sketches[position];
    if (!this.#learns || sketch.wanted) return;
    this.sketches = this.sketches.with(position, { ...sketch, wanted: true });
    this.plan = undefined;
  }
}

/** The third use of an operand packs it: two uses are too little evidence that more will follow. */
export const USES_BEFORE_PACKING = 2;

/** Bounds the cache in traced nodes, each of which costs a sketch and its share of a plan. */
const MAX_CACHED_NODES = 40_000;

const DTYPE_CODES = Object.fromEntries(DTYPES.map((dtype, code) => [dtype, code])) as Record<DType, number>;

let lastStamp = 0;

export class Tracer<Plan> {
  /** Off where results must not depend on what ran before. */
  readonly #learns: boolean;
  /** By hash. Of two structures with one hash, the later takes the place. */
  readonly #structures = new RecentMap<number, Structure<Plan>>(
    MAX_CACHED_NODES,
    ({ sketches }) => sketches.length + 16,
  );
  readonly #key: number[] = [];
  /** Per position: reads by nodes of this graph. */
  readonly #reads: number[] = [];
  readonly #stack: (Node | undefined)[] = [];

  constructor(learns: boolean) {
    this.#learns = learns;
  }

  /** Lists the graph, inputs first. If another evaluation is computing part of it, gives that to wait for instead. */
  order(roots: readonly Node[], ownsRoots = false): Node[] | Promise<void> {
    const opened = ++lastStamp;
    const closed = ++lastStamp;
    const nodes: Node[] = [];
    const stack = this.#stack;
    let running: Promise<void> | undefined;
    let top = 0;
    for (let index = roots.length - 1; index >= 0; index--) stack[top++] = roots[index];
    while (top > 0) {
      const node = stack[top - 1] as Node;
      if (node.stamp < opened) {
        node.stamp = opened;
        if (!ownsRoots || top > roots.length) running ??= node.running;
        const inputs = running ? [] : node.inputs;
        for (let index = inputs.length - 1; index >= 0; index--)
          if (inputs[index].stamp < opened) stack[top++] = inputs[index];
        continue;
      }
      stack[--top] = undefined;
      if (node.stamp === closed) continue;
      node.stamp = closed;
      // Its origin counts positions in an earlier trace.
      node.origin = undefined;
      node.position = nodes.push(node) - 1;
    }
    return running ?? nodes;
  }

  /** Call straight after `order`. */
  structureOf(nodes: readonly Node[], roots: readonly Node[]): Structure<Plan> {
    const length = this.#spell(nodes, roots);
    const key = this.#key;
    let hash = 0;
    for (let index = 0; index < length; index++) hash = Math.imul(hash ^ (hash >>> 15) ^ key[index], 0x2c1b3c6d);
    // Thirty bits are a small integer in every engine, which a Map finds fastest.
    hash >>>= 2;
    const found = this.#structures.get(hash);
    if (found?.key.length === length) {
      let index = 0;
      while (index < length && found.key[index] === key[index]) index++;
      if (index === length) return found;
    }
    const structure = new Structure<Plan>(key.slice(0, length), this.#sketch(nodes, roots), this.#learns);
    this.#structures.set(hash, structure);
    return structure;
  }

  /** Writes everything that a plan depends on into the key, and returns its length. */
  #spell(nodes: readonly Node[], roots: readonly Node[]): number {
    const key = this.#key;
    const reads = this.#reads;
    let at = 0;
    key[at++] = nodes.length;
    for (let position = 0; position < nodes.length; position++) {
      const { operation, inputs, shape, dtype, pin } = nodes[position];
      const { code } = operation;
      reads[position] = 0;
      for (let index = 0; index < code.length; index++) key[at++] = code[index];
      key[at++] = DTYPE_CODES[dtype] + 8 * (shape.length + 64 * inputs.length);
      key[at++] = pin === undefined ? 0 : codeOfWord(pin);
      for (let axis = 0; axis < shape.length; axis++) key[at++] = shape[axis];
      for (let index = 0; index < inputs.length; index++) {
        key[at++] = inputs[index].position;
        reads[inputs[index].position]++;
      }
    }
    for (let position = 0; position < nodes.length; position++) {
      const node = nodes[position];
      key[at++] =
        node.stored === undefined ? +this.#isWanted(node) : this.#isReused(node) ? 2 + (node.stored.nonZeros ?? -1) : 0;
    }
    for (let index = 0; index < roots.length; index++) key[at++] = roots[index].position;
    return at;
  }

  #isWanted(node: Node): boolean {
    return node.wanted || node.consumers > this.#reads[node.position];
  }

  #isReused({ stored }: Node): boolean {
    return this.#learns && stored !== undefined && stored.productUses >= USES_BEFORE_PACKING;
  }

  #sketch(nodes: readonly Node[], roots: readonly Node[]): Sketch[] {
    const rootSet = new Set(roots);
    return nodes.map((node) => ({
      operation: node.operation,
      inputs: node.inputs.map((input) => input.position),
      shape: node.shape,
      dtype: node.dtype,
      pin: node.pin,
      label: node.label,
      isRoot: rootSet.has(node),
      wanted: node.stored === undefined && this.#isWanted(node),
      reused: this.#isReused(node),
      nonZeros: this.#isReused(node) ? node.stored?.nonZeros : undefined,
    }));
  }
}

/**
 * A node of the lazy graph. Once computed it holds its values and lets go of its inputs.
 *
 * References are counted so that `dispose()` can free memory at once. Nothing depends on the count reaching zero: the
 * garbage collector frees whatever is dropped without it.
 */
import { BYTES, type DType } from '../core/dtype.ts';
import { type Awaitable, ensuring } from '../core/pacing.ts';
import { type Shape, sizeOf } from '../core/shape.ts';
import { type Operation, SCALAR, STORED } from './operation.ts';

/** What the graph needs to know of a node's values. */
export interface Stored {
  /** Evaluations that have read it, and those that have read it as an operand of a product. */
  readonly uses: number;
  readonly productUses: number;
  readonly nonZeros: number | undefined;
  retain(): void;
  release(): void;
}

/** The graph structure under which a node was computed and then discarded. */
export interface Origin {
  /** Asks that the node at this position be kept, the next time the same structure is computed. */
  want(position: number): void;
}

const NO_INPUTS: readonly Node[] = [];

/** A pending node holds new data alive, so each MiB of it counts as a level of depth, up to this many. */
const MAX_DEPTH_OF_DATA = 32;

export class Node {
  operation: Operation;
  inputs: readonly Node[];
  readonly shape: Shape;
  readonly dtype: DType;
  readonly byteLength: number;
  /** Scalars only. */
  value = 0;
  stored: Stored | undefined = undefined;
  /** The id of the device that `to()` tied this node, or one of its inputs, to. */
  pin: string | undefined = undefined;
  /** How explanations name it, where its operation's name would not do. Empty for the inside of a composite. */
  label: string | undefined = undefined;
  /** The longest chain of pending nodes that ends here. */
  depth = 0;
  /** Tensors that refer to it. */
  handles = 0;
  /** Pending nodes that read it. */
  consumers = 0;
  /** It was discarded once and then needed again. */
  wanted = false;
  origin: Origin | undefined = undefined;
  /** Its place in the latest trace that reached it, which `stamp` identifies. */
  position = 0;
  stamp = 0;
  /** Settles, never rejecting, when the evaluation that is computing this node ends. */
  running: Promise<void> | undefined = undefined;
  /** How it was computed, in whatever form the runtime explains that. */
  record: object | undefined = undefined;

  constructor(operation: Operation, inputs: readonly Node[], shape: Shape, dtype: DType) {
    // An empty result depends on nothing, which spares every later stage from empty steps.
    this.byteLength = sizeOf(shape) * BYTES[dtype];
    const isEmpty = this.byteLength === 0;
    this.operation = isEmpty ? SCALAR : operation;
    this.inputs = isEmpty ? NO_INPUTS : inputs;
    this.shape = shape;
    this.dtype = dtype;
    for (let index = 0; index < this.inputs.length; index++) {
      const input = inputs[index];
      input.consumers++;
      input.noteDemand();
      this.pin ??= input.pin;
      const held = input.stored?.uses === 0 ? Math.min(input.byteLength / 2 ** 20, MAX_DEPTH_OF_DATA) | 0 : 0;
      this.depth = Math.max(this.depth, input.depth + 1) + held;
    }
  }

  static of(stored: Stored, shape: Shape, dtype: DType): Node {
    const node = new Node(STORED, NO_INPUTS, shape, dtype);
    node.resolve(stored);
    return node;
  }

  /** Something new needs this node. If it was computed before, discarding it was a mistake not to repeat. */
  noteDemand(): void {
    if (this.origin === undefined) return;
    this.origin.want(this.position);
    this.origin = undefined;
    this.wanted = true;
  }

  resolve(stored: Stored): void {
    stored.retain();
    const { inputs } = this;
    this.stored = stored;
    this.operation = STORED;
    this.inputs = NO_INPUTS;
    this.origin = undefined;
    this.depth = 0;
    releaseInputs(inputs);
  }

  /** Gives a pending node another way to the same values. */
  redefine(operation: Operation, input: Node): void {
    const { inputs } = this;
    input.consumers++;
    this.operation = operation;
    this.inputs = [input];
    this.origin = this.label = undefined;
    releaseInputs(inputs);
  }

  releaseHandle(): void {
    this.handles--;
    releaseInputs(this.dieIfUnused());
  }

  /** Returns the inputs that it no longer holds. */
  dieIfUnused(): readonly Node[] {
    if (this.handles > 0 || this.consumers > 0) return NO_INPUTS;
    const { inputs } = this;
    this.inputs = NO_INPUTS;
    this.stored?.release();
    this.stored = undefined;
    return inputs;
  }
}

/** A loop, because a chain of nodes can be longer than the stack is deep. */
function releaseInputs(first: readonly Node[]): void {
  let waiting: (readonly Node[])[] | undefined;
  for (let inputs: readonly Node[] | undefined = first; inputs; inputs = waiting?.pop()) {
    for (let index = 0; index < inputs.length; index++) {
      inputs[index].consumers--;
      const freed = inputs[index].dieIfUnused();
      if (freed.length === 0) continue;
      waiting ??= [];
      waiting.push(freed);
    }
  }
}

/** Whatever is disposed or computed while `work` runs, the nodes outlive it. */
export function keepingAlive<T>(nodes: readonly Node[], work: () => Awaitable<T>): Awaitable<T> {
  for (const node of nodes) node.handles++;
  return ensuring(work, () => {
    for (const node of nodes) node.releaseHandle();
  });
}

/** Names a composite in explanations, and hides the nodes between it and its operands. */
export function labelled(label: string, result: Node, ...operands: (Node | undefined)[]): Node {
  if (operands.includes(result)) return result;
  const hide = (node: Node): void => {
    if (node.label === '' || operands.includes(node)) return;
    node.label = '';
    node.inputs.forEach(hide);
  };
  hide(result);
  result.label = label;
  return result;
}

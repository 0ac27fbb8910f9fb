/** What a tensor is apart from its operations: a handle on a node, and the ways to read it and to let go of it. */
/// <reference lib="esnext.disposable" preserve="true" />
import { checkOptionTypes, describeValue, type OptionTypes } from '../core/arguments.ts';
import { type ArrayOf, type DType, isHalf } from '../core/dtype.ts';
import { AbortError, ArgumentError, DisposedError, ShapeError } from '../core/errors.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, andThen } from '../core/pacing.ts';
import { formatShape, type Shape, sizeOf } from '../core/shape.ts';
import type { Decision } from '../dispatch/decision.ts';
import type { Explanation } from '../dispatch/explanation.ts';
import { checkStrategy, type Strategy } from '../dispatch/strategy.ts';
import { cast } from '../graph/build/elementwise.ts';
import { inStoredOrder } from '../graph/build/stored-order.ts';
import type { Node } from '../graph/node.ts';
import type { Storage } from '../memory/storage.ts';
import { arrayOver, checkInto, copyOut, type Nested, nest } from './arrays.ts';
import { type Engine, MAX_PENDING_DEPTH } from './engine.ts';
import { Request } from './request.ts';
import { enlist } from './scope.ts';

export interface WaitOptions {
  /** Aborting rejects the read with an `AbortError`. The tensor can still be read later. */
  readonly signal?: AbortSignal;
  /** For this read alone. */
  readonly strategy?: Strategy;
}

export interface ReadOptions<D extends DType, Into = ArrayOf[D]> extends WaitOptions {
  /** An array of exactly the right type and length, to fill in place of a new one. */
  readonly into?: Into;
}

type ElementOf<D extends DType> = D extends 'bool' ? boolean : number;

const WAIT_OPTIONS: OptionTypes = { signal: 'checked later', strategy: 'checked later' };
const READ_OPTIONS: OptionTypes = { into: 'checked later', ...WAIT_OPTIONS };
const PREVIEWED_ELEMENTS = 8;

function submit(engine: Engine, op: string, request: Request, options: WaitOptions | undefined): Awaitable<void> {
  if (options === undefined) return engine.evaluate(request);
  const { signal, strategy } = checkOptionTypes(op, options, request.readsBack ? READ_OPTIONS : WAIT_OPTIONS);
  if (strategy !== undefined) checkStrategy(op, strategy);
  if (signal !== undefined && typeof signal?.addEventListener !== 'function')
    throw new ArgumentError(`${op}: signal must be an AbortSignal`);
  request.signal = signal;
  request.strategy = strategy;
  const done = engine.evaluate(request);
  if (!signal || !done) return done;
  return new Promise((resolve, reject) => {
    const abort = (): void => {
      if (!request.isDelivering) reject(new AbortError(`${op}: the read was aborted`, { cause: signal.reason }));
    };
    signal.addEventListener('abort', abort, { once: true });
    (done as Promise<void>).then(resolve, reject).finally(() => signal.removeEventListener('abort', abort));
  });
}

/** @internal */
export function makeReady(engine: Engine, nodes: readonly Node[], options?: WaitOptions): Awaitable<void> {
  const roots = nodes.map(inStoredOrder);
  return andThen(submit(engine, 'ready', new Request(roots, false), options), () => {
    for (let index = 0; index < nodes.length; index++) nodes[index].record = roots[index].record;
  });
}

/** @internal */
export async function explanationOf(engine: Engine, decision: Decision | undefined): Promise<Explanation> {
  const { Explanation } = await import('../dispatch/explanation.ts');
  return new Explanation(decision, engine.options.deterministic ?? false);
}

export class Handle<D extends DType> {
  readonly dtype: D;
  readonly #engine: Engine;
  #node: Node | undefined;
  #shape: Shape;

  /** @internal */
  constructor(engine: Engine, node: Node) {
    this.dtype = node.dtype as D;
    this.#engine = engine;
    this.#node = node;
    this.#shape = node.shape;
    node.handles++;
    enlist(this);
    if (node.depth > MAX_PENDING_DEPTH) engine.checkpoint(node);
  }

  /**
   * The node behind an operand of `op`, which has to be a live tensor of this engine.
   * @internal
   */
  static nodeOf(op: string, tensor: unknown, engine: Engine): Node {
    if (typeof tensor !== 'object' || tensor === null || !(#node in tensor)) {
      throw new ArgumentError(`${op}: expected a tensor, not ${describeValue(tensor)}; tensor() makes one`);
    }
    if (tensor.#engine !== engine) throw new ArgumentError(`${op}: the tensors belong to different runtimes`);
    return tensor.node(op);
  }

  /** @internal */
  get engine(): Engine {
    return this.#engine;
  }

  /** @internal */
  node(op: string): Node {
    if (this.#node !== undefined) return this.#node;
    throw new DisposedError(`${op}: the ${this.dtype} tensor of shape ${formatShape(this.#shape)} has been disposed`);
  }

  get shape(): readonly number[] {
    // Kernels trust the node's own shape, so users get a copy.
    if (!Object.isFrozen(this.#shape)) this.#shape = Object.freeze([...this.#shape]);
    return this.#shape;
  }

  /** The number of elements. */
  get size(): number {
    return sizeOf(this.#shape);
  }

  /** Computes the tensor and copies its values, in row-major order, into an array that the caller owns. */
  data<Into extends ArrayOf[D] = ArrayOf<ArrayBuffer>[D]>(options?: ReadOptions<D, Into>): Promise<NoInfer<Into>> {
    try {
      const node = this.node('data');
      const values = options === undefined && !isHalf(node.dtype) ? this.#engine.shortcuts.take(node) : undefined;
      if (values !== undefined) return Promise.resolve(copyOut(values, node.dtype) as Into);
      // The values of a half are kept as they are, and widened only for the caller.
      if (isHalf(node.dtype)) node.wanted = true;
      const request = new Request([isHalf(node.dtype) ? cast(node, 'f32') : node], true);
      request.array = options?.into;
      if (request.array !== undefined) checkInto(request.array, node.dtype, node.shape);
      const done = submit(this.#engine, 'data', request, options);
      return (
        done ? (done as Promise<void>).then(() => request.array) : Promise.resolve(request.array)
      ) as Promise<Into>;
    } catch (error) {
      return Promise.reject(error);
    }
  }

  /** The value of a tensor with one element. */
  async item(options?: WaitOptions): Promise<ElementOf<D>> {
    if (this.size !== 1)
      throw new ShapeError(`item: a tensor of shape ${formatShape(this.#shape)} does not have exactly one element`);
    const value = (await this.data(options))[0];
    return (this.dtype === 'bool' ? value !== 0 : value) as ElementOf<D>;
  }

  /** The values as nested arrays. */
  async toArray(options?: WaitOptions): Promise<Nested<ElementOf<D>>> {
    return nest(await this.data(options), this.#shape, this.dtype === 'bool') as Nested<ElementOf<D>>;
  }

  /** Computes the tensor, and leaves it on its device. */
  async ready(options?: WaitOptions): Promise<this> {
    await makeReady(this.#engine, [this.node('ready')], options);
    return this;
  }

  /** Computes the tensor if that has not happened, and says where and how each step ran, and why. */
  async explain(): Promise<Explanation> {
    const node = this.node('explain');
    if (!node.record && !node.stored) {
      const request = new Request([node], false);
      request.isTimed = true;
      await this.#engine.evaluate(request);
    }
    return explanationOf(this.#engine, node.record as Decision | undefined);
  }

  /** Releases this handle now. Results and views that depend on the tensor are not affected. */
  dispose(): void {
    this.#node?.releaseHandle();
    this.#node = undefined;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  get [Symbol.toStringTag](): string {
    return 'Tensor';
  }

  /** Shows the first values if they are on the host. Printing never starts work. */
  toString(): string {
    const header = `Tensor ${this.dtype} ${formatShape(this.#shape)}`;
    const storage = this.#node?.stored as Storage | undefined;
    if (!storage) return `${header} (${this.#node ? 'await data() for its values' : 'disposed'})`;
    const host = storage.bufferOn(this.#engine.memory.host) as HostBuffer | undefined;
    if (!host || isHalf(this.dtype))
      return `${header} (computed, on ${storage.residence?.copies[0]?.block.space.id ?? 'cpu'})`;
    const shown = [...arrayOver(host, this.dtype, Math.min(this.size, PREVIEWED_ELEMENTS))];
    const words = shown.map((value) =>
      this.dtype === 'bool' ? value !== 0 : this.dtype === 'f32' ? Number(value.toPrecision(7)) : value,
    );
    return `${header} [${words.join(', ')}${this.size > shown.length ? ', …' : ''}]`;
  }

  [Symbol.for('nodejs.util.inspect.custom')](): string {
    return this.toString();
  }
}

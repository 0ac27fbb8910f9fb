/** onnxruntime's sessions, on a thread of their own, since it compiles and runs them synchronously. */
import { Worker } from 'node:worker_threads';
import { DeviceError, DeviceLostError, messageOf } from '../../core/errors.ts';

export interface Engine {
  /** The path of onnxruntime-node's entry point. */
  readonly module: string;
  readonly provider: { readonly name: string; readonly coreMlFlags?: number };
}

/** The bits of f16 or f32 values, in shared memory. */
export interface Values {
  readonly bits: Uint16Array | Uint32Array;
  /** Bounds on the bits of the largest magnitude, unless all are zero. Outside them, f16 cannot be trusted. */
  readonly range: readonly [least: number, most: number];
}

type Order =
  | { readonly op: 'build'; readonly id: number; readonly model: Uint8Array; readonly weights: Values | undefined }
  | { readonly op: 'run'; readonly id: number; readonly feeds: Record<string, Values>; readonly output: Values }
  | { readonly op: 'release'; readonly id: number };

/** Whether the values were in range and the work was done, or why it failed. */
type Reply = boolean | string;

interface Session {
  run(feeds: object): Promise<{ y: { data: ArrayBufferView } }>;
  release(): Promise<void>;
}

interface Onnxruntime {
  readonly InferenceSession: { create(model: Uint8Array, options: object): Promise<Session> };
  readonly Tensor: new (type: string, data: ArrayBufferView, shape: number[]) => object;
}

/** Runs on the thread, from its text, so it may refer to nothing outside itself. */
function serveOrders(ort: Onnxruntime, provider: Engine['provider']): (order: Order) => Promise<boolean> {
  const sessions = new Map<number, Session>();
  const isInRange = ({ bits, range }: Values): boolean => {
    const magnitude = bits.BYTES_PER_ELEMENT === 2 ? 0x7fff : 0x7fffffff;
    let largest = 0;
    for (let at = 0; at < bits.length; at++) largest = Math.max(largest, bits[at] & magnitude);
    return largest === 0 || (largest >= range[0] && largest <= range[1]);
  };
  const bytesOf = (view: ArrayBufferView): Uint8Array => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
  // The binding does not take shared memory.
  const tensorOf = ({ bits }: Values): object =>
    bits.BYTES_PER_ELEMENT === 2
      ? new ort.Tensor('float16', bits.slice(), [bits.length])
      : new ort.Tensor('float32', new Float32Array(bits.slice().buffer), [bits.length]);
  return async (order) => {
    if (order.op === 'build') {
      const { id, model, weights } = order;
      if (weights && !isInRange(weights)) return false;
      const bytes = new Uint8Array(model.length + (weights?.bits.byteLength ?? 0));
      bytes.set(model);
      if (weights) bytes.set(bytesOf(weights.bits), model.length);
      // The basic level folds the weights' casts and transposes, and makes no operator that only the CPU has.
      const options = { executionProviders: [provider], graphOptimizationLevel: 'basic', logSeverityLevel: 4 };
      sessions.set(id, await ort.InferenceSession.create(bytes, options));
    } else if (order.op === 'run') {
      const feeds = Object.entries(order.feeds);
      if (!feeds.every(([, values]) => isInRange(values))) return false;
      const tensors = Object.fromEntries(feeds.map(([name, values]) => [name, tensorOf(values)]));
      const { y } = await (sessions.get(order.id) as Session).run(tensors);
      if (y.data.byteLength !== order.output.bits.byteLength) throw new Error('its output has the wrong size');
      bytesOf(order.output.bits).set(bytesOf(y.data));
      return isInRange(order.output);
    } else {
      await sessions.get(order.id)?.release();
      sessions.delete(order.id);
    }
    return true;
  };
}

// A loader that keeps names wraps functions in calls of __name.
const SCRIPT = `const { workerData, parentPort } = require('node:worker_threads');
  const __name = (named) => named;
  const serve = (${serveOrders})(require(workerData.module), workerData.provider);
  let turn = Promise.resolve();
  parentPort.on('message', (order) => {
    turn = turn.then(() => serve(order)).catch(String).then((reply) => parentPort.postMessage(reply));
  });`;

export class Sessions {
  readonly #thread: Worker;
  /** Replies come in the order of asking. */
  readonly #waiting: { resolve(isDone: boolean): void; reject(error: Error): void }[] = [];
  #latest: Promise<unknown> = Promise.resolve();
  #loss: DeviceLostError | undefined;
  #ids = 0;

  constructor(engine: Engine) {
    // Its native code reads the real environment, and not a thread's copy.
    process.env.ORT_DISABLE_TELEMETRY = '1';
    this.#thread = new Worker(SCRIPT, { eval: true, workerData: engine, execArgv: [] });
    this.#thread.on('message', (reply: Reply) => {
      const waiter = this.#waiting.shift();
      if (this.#waiting.length === 0) this.#thread.unref();
      if (typeof reply === 'string') waiter?.reject(new DeviceError(`coreml: ${reply}`));
      else waiter?.resolve(reply);
    });
    this.#thread.on('error', (error) => this.#lose(messageOf(error).split('\n')[0]));
    this.#thread.on('exit', () => this.#lose('its thread has ended'));
    this.#thread.unref();
  }

  /** Gives the session's id, or nothing if the weights are out of range. */
  async build(model: Uint8Array, weights: Values | undefined): Promise<number | undefined> {
    const id = this.#ids++;
    return (await this.#ask({ op: 'build', id, model, weights })) ? id : undefined;
  }

  /** False, with the output undefined, if any values were out of range. */
  run(id: number, feeds: Record<string, Values>, output: Values): Promise<boolean> {
    return this.#ask({ op: 'run', id, feeds, output });
  }

  release(id: number): void {
    this.#ask({ op: 'release', id }).catch(() => {});
  }

  /** A thread that is stopped inside native code takes the process with it. */
  async close(): Promise<void> {
    this.#loss ??= new DeviceLostError('coreml is closed');
    await this.#latest;
    await this.#thread.terminate();
  }

  #ask(order: Order): Promise<boolean> {
    if (this.#loss) return Promise.reject(this.#loss);
    const reply = new Promise<boolean>((resolve, reject) => this.#waiting.push({ resolve, reject }));
    this.#thread.ref();
    this.#thread.postMessage(order);
    this.#latest = reply.catch(() => {});
    return reply;
  }

  #lose(reason: string): void {
    this.#loss ??= new DeviceLostError(`coreml is lost: ${reason}`);
    for (const { reject } of this.#waiting.splice(0)) reject(this.#loss);
  }
}

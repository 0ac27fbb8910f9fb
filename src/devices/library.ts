/**
 * A native library whose functions return a status, callable here or on a helper thread.
 *
 * CUDA keeps its context per thread, and koffi's own asynchronous calls land on whichever pool thread is free, with a
 * stack too small for the driver's compiler. So slow calls go to worker threads, as short lists that run in order.
 */
import { createRequire } from 'node:module';
import { Worker } from 'node:worker_threads';
import { DeviceError } from '../core/errors.ts';

export type Koffi = typeof import('koffi').default;

/** Handles and addresses are numbers. A typed array passes its memory, which is how results come back. */
export type Argument = number | string | null | ArrayBufferView;
export type NativeFunction = (...args: Argument[]) => number;

export interface Call {
  readonly library: string;
  readonly prototype: string;
  readonly args: readonly Argument[];
}

/** The first status that was not zero, and the position of the call that gave it. */
interface Outcome {
  readonly status: number;
  readonly position: number;
}

/** More compile more kernels at once; each costs a few megabytes. */
const MAX_HELPERS = 4;
const HELPER_STACK_BYTES = 16 * 2 ** 20;

const HELPER_SOURCE = `
const { parentPort, workerData } = require('node:worker_threads');
const koffi = require(workerData.koffi);
koffi.config({ ...koffi.config(), sync_stack_size: workerData.stackBytes });
const functions = new Map();
parentPort.on('message', (calls) => {
  let status = 0;
  try {
    const position = calls.findIndex(({ library, prototype, args }) => {
      if (!functions.has(library + prototype)) functions.set(library + prototype, koffi.load(library).func(prototype));
      status = functions.get(library + prototype)(...args);
      return status !== 0;
    });
    parentPort.postMessage({ status, position });
  } catch (error) {
    parentPort.postMessage({ failure: error.message });
  }
});`;

interface Request {
  /** Held until the reply, because the helper works on their memory. */
  readonly calls: readonly Call[];
  resolve(outcome: Outcome): void;
  reject(error: Error): void;
}

export class HelperThreads {
  readonly #koffi: Koffi;
  readonly #idle: Worker[] = [];
  readonly #running = new Map<Worker, Request>();
  readonly #waiting: Request[] = [];

  constructor(koffi: Koffi) {
    this.#koffi = koffi;
  }

  /** Whether a slow call may be holding the driver's locks. */
  get isBusy(): boolean {
    return this.#running.size > 0;
  }

  run(calls: readonly Call[]): Promise<Outcome> {
    return new Promise((resolve, reject) => {
      this.#waiting.push({ calls, resolve, reject });
      this.#startNext();
    });
  }

  #startNext(): void {
    const request = this.#running.size < MAX_HELPERS ? this.#waiting.shift() : undefined;
    if (!request) return;
    const helper = this.#idle.pop() ?? this.#spawn();
    const byAddress = (arg: Argument): Argument | bigint => (ArrayBuffer.isView(arg) ? this.#koffi.address(arg) : arg);
    this.#running.set(helper, request);
    helper.ref();
    helper.postMessage(request.calls.map((call) => ({ ...call, args: call.args.map(byAddress) })));
  }

  #spawn(): Worker {
    const workerData = { koffi: createRequire(import.meta.url).resolve('koffi'), stackBytes: HELPER_STACK_BYTES };
    const helper = new Worker(HELPER_SOURCE, { eval: true, execArgv: [], workerData });
    const settle = (reply: Outcome | { failure: string }): void => {
      const request = this.#running.get(helper);
      this.#running.delete(helper);
      if ('failure' in reply) request?.reject(new DeviceError(reply.failure));
      else request?.resolve(reply);
      this.#startNext();
    };
    helper.on('message', (reply) => {
      helper.unref();
      this.#idle.push(helper);
      settle(reply);
    });
    helper.on('error', (error) => settle({ failure: error.message }));
    return helper;
  }
}

/** Declares every function of a table of parameter lists. Each returns an `int`. */
export function declareAll<Name extends string>(
  koffi: Koffi,
  library: string,
  parameters: Readonly<Record<Name, string>>,
): Record<Name, NativeFunction> {
  const loaded = koffi.load(library);
  const declare = (name: Name): NativeFunction => {
    // An old driver lacks the newest functions, and nothing calls those on it.
    const declared = loaded.func(prototypeOf(name, parameters));
    functions[name] = declared;
    return declared;
  };
  const functions = Object.fromEntries(
    Object.keys(parameters).map((name) => [name, (...args: Argument[]): number => declare(name as Name)(...args)]),
  ) as Record<Name, NativeFunction>;
  return functions;
}

export function prototypeOf<Name extends string>(name: Name, parameters: Readonly<Record<Name, string>>): string {
  return `int ${name}(${parameters[name]})`;
}

/** Where a function leaves a handle, an address or a size. */
export function resultCell(): BigUint64Array {
  return new BigUint64Array(new ArrayBuffer(8));
}

/** Maps a library into the process without holding the event loop, and says whether it was found. */
export function preload(koffi: Koffi, library: string): Promise<boolean> {
  const BIND_LAZILY = 1;
  return new Promise((resolve, reject) => {
    const done = (error: unknown, handle: unknown): void => (error ? reject(error) : resolve(handle !== null));
    if (process.platform === 'win32') koffi.load('kernel32.dll').func('void *LoadLibraryA(str)').async(library, done);
    else koffi.load(null).func('void *dlopen(str, int)').async(library, BIND_LAZILY, done);
  });
}

/** The text that a driver function left in `bytes`. */
export function textOf(bytes: Uint8Array): string {
  return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
}

/** Compiles kernels against one heap, and runs the jobs that `Runner` writes into it. */
import { DeviceError, messageOf } from '../../core/errors.ts';
import { type Awaitable, andThen } from '../../core/pacing.ts';
import { emitWasm, type WasmFeatures } from '../../emit/wasm/emit.ts';
import type { Kernel } from '../../ir/kernel.ts';
import type { DeviceBuffer } from '../device.ts';
import { type HostCode, type HostRoutine, RECORD } from '../host/job.ts';
import type { Executor } from '../host/runner.ts';
import { type Compiler, inSlices } from '../programs.ts';
import { type Entry, entryOf } from './engine.ts';
import type { Heap } from './heap.ts';
import { Pool, type Spawn } from './pool.ts';
import { PROTOCOL } from './tasks.ts';

const DOUBLE_BYTES = Float64Array.BYTES_PER_ELEMENT;
/** Enough for all but the longest jobs, so that a full heap can still launch. */
const FIRST_TABLE_DOUBLES = 1024;
/**
 * V8 optimises a function, in the background, once it has run through a budget of baseline code, and charges each
 * return with the function's whole size. Empty calls that add up to this many bytes of module spend that budget in
 * microseconds, so that neither users nor the tuner see the baseline's speed for long.
 */
const TIER_UP_BYTES = 8_000_000;
const MAX_TIER_UP_CALLS = 4096;

export interface WasmBuffer extends DeviceBuffer {
  readonly address: number;
}

export interface WasmCode extends HostCode {
  readonly run: Entry;
  /** What it takes of the heap, from `entry`. */
  readonly byteLength: number;
}

/** Room in the heap for one job. */
class Table {
  readonly #heap: Heap;
  address: number;
  #length = FIRST_TABLE_DOUBLES;
  #view: Float64Array | undefined;

  constructor(heap: Heap) {
    this.#heap = heap;
    this.address = heap.allocate(this.#length * DOUBLE_BYTES);
  }

  view(length: number): Float64Array {
    // Growing a heap that is not shared empties every view of it.
    if (this.#view && this.#view.length >= length) return this.#view;
    if (length > this.#length) {
      const address = this.#heap.allocate(length * DOUBLE_BYTES);
      this.#heap.free(this.address, this.#length * DOUBLE_BYTES);
      [this.address, this.#length] = [address, length];
    }
    this.#view = new Float64Array(this.#heap.doubles.buffer, this.address, this.#length);
    return this.#view;
  }
}

export class WasmExecutor implements Executor<WasmBuffer, WasmCode>, Compiler<WasmCode> {
  readonly serial = true;
  readonly #heap: Heap;
  readonly #features: WasmFeatures;
  readonly #inline: Table;
  readonly #pooled: Table;
  readonly #pool: Pool;
  readonly #kernels = new Map<number, Entry>();
  #serial = 0;

  constructor(heap: Heap, features: WasmFeatures, threads: number, spawn: Spawn | undefined) {
    this.#heap = heap;
    this.#features = features;
    this.#inline = new Table(heap);
    this.#pooled = new Table(heap);
    this.#pool = new Pool(heap, threads, (entry) => this.#kernels.get(entry) as Entry, spawn);
  }

  compile(kernel: Kernel): Awaitable<WasmCode> {
    return andThen(inSlices(emitWasm(kernel, this.#features)), (bytes) => this.#load(kernel, bytes));
  }

  #load(kernel: Kernel, bytes: Uint8Array<ArrayBuffer>): WasmCode {
    const heap = this.#heap;
    let run: Entry;
    try {
      run = entryOf(new WebAssembly.Instance(new WebAssembly.Module(bytes), { env: { memory: heap.memory } }));
    } catch (error) {
      throw new DeviceError(`wasm: ${kernel.name} did not compile: ${messageOf(error)}`, { cause: error });
    }
    for (let calls = Math.min(MAX_TIER_UP_CALLS, TIER_UP_BYTES / bytes.length); calls > 0; calls--) run(0, -1, 0);
    const byteLength = PROTOCOL.moduleHeaderBytes + bytes.length;
    const entry = heap.allocate(byteLength);
    heap.doubles.set([this.#serial++, bytes.length], entry / DOUBLE_BYTES);
    heap.bytes.set(bytes, entry + PROTOCOL.moduleHeaderBytes);
    this.#kernels.set(entry, run);
    return { entry, run, byteLength };
  }

  free({ entry, byteLength }: WasmCode): void {
    this.#kernels.delete(entry);
    this.#heap.free(entry, byteLength);
  }

  addressOf(buffer: WasmBuffer): number {
    return buffer.address;
  }

  inlineTable(length: number): Float64Array {
    return this.#inline.view(length);
  }

  runInline({ launches, template }: HostRoutine<WasmCode>): void {
    let at = 0;
    try {
      for (const { kernel } of launches) {
        const block = this.#inline.address + (at + RECORD.block) * DOUBLE_BYTES;
        for (let task = 0; task < template[at + RECORD.tasks]; task++) kernel.code.run(block, task, 0);
        at += template[at + RECORD.size];
      }
    } catch (error) {
      throw new DeviceError(`wasm: a kernel trapped: ${messageOf(error)}`, { cause: error });
    }
  }

  poolTable(length: number): Float64Array {
    return this.#pooled.view(length);
  }

  runPooled(_: HostRoutine<WasmCode>, holdMs: number): Awaitable<void> {
    return this.#pool.run(this.#pooled.address, holdMs);
  }

  close(): Promise<void> {
    return this.#pool.close();
  }
}

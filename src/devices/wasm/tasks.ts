/**
 * How threads share out a job (see `host/job.ts`), through a few atomic words.
 *
 * Tasks are numbered by tickets that only ever rise. A thread claims ticket `next` by compare-and-swap, and a launch
 * cannot end while it has a ticket unclaimed, so what a thread read before a claim that succeeds was current. Whoever
 * finishes a launch's last task starts the next launch, so a job needs no coordinator.
 *
 * Workers get these functions as source text. So they refer to nothing outside themselves but their parameters, and
 * name no inner function, which some bundlers would wrap in a helper.
 */
import { RECORD } from '../host/job.ts';
import type { Entry } from './engine.ts';

export const PROTOCOL = {
  record: RECORD,
  /** Positions among the control words. Those that threads fight over have a cache line each. */
  word: { next: 0, unfinished: 16, end: 32, record: 33, state: 34, failed: 35, heapDoubles: 36 },
  wordCount: 48,
  /** A kernel's entry is the address of two doubles, a serial number and a length, and then its module's bytes. */
  moduleHeaderBytes: 16,
  /** While a job is `held`, the caller is its thread 0. Once it is `delegated`, worker 0 is. */
  state: { done: 0, held: 1, delegated: 2 },
  /** An idle worker polls this long before it sleeps. Longer catches more back-to-back jobs, but burns power. */
  spinMs: 0.2,
  /** A worker forgets its instances once it has this many, since it is never told which were freed. */
  maxInstances: 1024,
} as const;

/** What one thread needs to take part. */
export interface Seat {
  readonly protocol: typeof PROTOCOL;
  readonly control: Int32Array;
  readonly thread: number;
  /** The state that the job must be in for this thread to work on it, if that matters. */
  readonly onlyWhile: number | undefined;
  /** The whole heap. */
  doubles(): Float64Array;
  kernel(entry: number): Entry;
  /** Called on the thread that ends a delegated job. */
  reportDone(): void;
}

/** Starts the first launch with tasks from `position`, counted in doubles, or else ends the job. */
export function startLaunch(seat: Seat, position: number): void {
  const { control, protocol } = seat;
  const { record, word, state } = protocol;
  const job = seat.doubles();
  let at = position;
  while (job[at + record.size] > 0 && job[at + record.tasks] === 0) at += job[at + record.size];
  if (job[at + record.size] === 0) {
    if (Atomics.exchange(control, word.state, state.done) === state.delegated) seat.reportDone();
    return;
  }
  Atomics.store(control, word.record, at);
  Atomics.store(control, word.unfinished, job[at + record.tasks]);
  Atomics.add(control, word.end, job[at + record.tasks]);
  Atomics.notify(control, word.end);
}

/** Returns false if there is no task for this thread at present. */
export function runTask(seat: Seat, start: typeof startLaunch): boolean {
  const { control, protocol, thread, onlyWhile } = seat;
  const { record, word } = protocol;
  const ticket = Atomics.load(control, word.next);
  const unclaimed = (Atomics.load(control, word.end) - ticket) | 0;
  if (unclaimed <= 0 || (onlyWhile !== undefined && Atomics.load(control, word.state) !== onlyWhile)) return false;
  const at = Atomics.load(control, word.record);
  const job = seat.doubles();
  if (thread >= job[at + record.threads]) return false;
  if (Atomics.compareExchange(control, word.next, ticket, ticket + 1) !== ticket) return true;
  try {
    const task = job[at + record.tasks] - unclaimed;
    if (control[word.failed] === 0) seat.kernel(job[at + record.entry])((at + record.block) * 8, task, thread);
  } catch {
    Atomics.store(control, word.failed, 1);
  }
  if (Atomics.sub(control, word.unfinished, 1) === 1) start(seat, at + job[at + record.size]);
  return true;
}

export interface WorkerSetup {
  readonly protocol: typeof PROTOCOL;
  readonly control: Int32Array;
  readonly memory: WebAssembly.Memory;
  readonly thread: number;
}

export type WorkerMessage = 'ready' | 'done';

function serve(
  { protocol, control, memory, thread }: WorkerSetup,
  post: (message: WorkerMessage) => void,
  run: typeof runTask,
  start: typeof startLaunch,
): never {
  const { word, state } = protocol;
  const instances = new Map<number, Entry>();
  let heap = new Float64Array(memory.buffer);
  const seat: Seat = {
    protocol,
    control,
    thread,
    onlyWhile: thread === 0 ? state.delegated : undefined,
    doubles(): Float64Array {
      if (heap.length < control[word.heapDoubles]) {
        // Growing by nothing makes this thread see another's growth at once.
        memory.grow(0);
        heap = new Float64Array(memory.buffer);
      }
      return heap;
    },
    kernel(entry: number): Entry {
      const serial = heap[entry / 8];
      if (!instances.has(serial)) {
        if (instances.size >= protocol.maxInstances) instances.clear();
        const bytes = new Uint8Array(heap.buffer, entry + protocol.moduleHeaderBytes, heap[entry / 8 + 1]);
        // V8 shares compiled code between modules with the same bytes.
        const module = new WebAssembly.Module(bytes.slice());
        instances.set(serial, new WebAssembly.Instance(module, { env: { memory } }).exports.kernel as Entry);
      }
      return instances.get(serial) as Entry;
    },
    reportDone(): void {
      post('done');
    },
  };
  post('ready');
  for (let lastBusy = 0; ; ) {
    const end = Atomics.load(control, word.end);
    const now = Atomics.load(control, word.state);
    if (thread === 0 && now !== state.delegated) Atomics.wait(control, word.state, now);
    else if (run(seat, start)) lastBusy = performance.now();
    else if (performance.now() - lastBusy > protocol.spinMs) Atomics.wait(control, word.end, end);
  }
}

/** An expression for a function that takes a `WorkerSetup` and a way to post messages, and never returns. */
export function workerSource(): string {
  return `((setup, post) => (${serve})(setup, post, ${runTask}, ${startLaunch}))`;
}

/** Work that finishes at once returns its value, so that tiny operations pay for no promise. */
export type Awaitable<T> = T | Promise<T>;

/** How long work may hold the event loop: longer costs fewer turns, shorter keeps timers more punctual. */
export const SLICE_MS = 3;

let sliceStart = 0;

const waiting: (() => void)[] = [];

function scheduleTurn(): void {
  if (typeof setImmediate === 'function') {
    setImmediate(takeTurn);
    return;
  }
  // Browsers clamp nested timeouts to 4 ms; a message has no such delay.
  const { port1, port2 } = new MessageChannel();
  port1.onmessage = (): void => {
    port1.close();
    takeTurn();
  };
  port2.postMessage(0);
}

/** One waiter to a turn of the event loop: resuming them all at once would add their slices together. */
function takeTurn(): void {
  sliceStart = performance.now();
  waiting.shift()?.();
  if (waiting.length > 0) scheduleTurn();
}

/** Resolves in a later macrotask, after timers, I/O and finalizers have had their turn. */
export function nextTurn(): Promise<void> {
  return new Promise((resolve) => {
    if (waiting.push(resolve) === 1) scheduleTurn();
  });
}

export function isSliceSpent(nowMs: number): boolean {
  return nowMs - sliceStart > SLICE_MS;
}

/** Call between pieces of long work: gives the event loop a turn once this slice is spent. */
export function pace(): Promise<void> | undefined {
  return isSliceSpent(performance.now()) ? nextTurn() : undefined;
}

/** Applies `next` at once when `value` is ready, and otherwise when it resolves. */
export function andThen<T, U>(value: Awaitable<T>, next: (value: T) => Awaitable<U>): Awaitable<U> {
  return value instanceof Promise ? value.then(next) : next(value);
}

/** A try-catch that works the same whether `work` finishes at once or later. */
export function attempt<T>(work: () => Awaitable<T>, recover: (error: unknown) => Awaitable<T>): Awaitable<T> {
  try {
    const result = work();
    return result instanceof Promise ? result.catch(recover) : result;
  } catch (error) {
    return recover(error);
  }
}

/** A try-finally likewise. */
export function ensuring<T>(work: () => Awaitable<T>, cleanUp: () => void): Awaitable<T> {
  const result = attempt(work, (error) => {
    cleanUp();
    throw error;
  });
  return andThen(result, (value) => {
    cleanUp();
    return value;
  });
}

/** Runs `work` for each index in turn, and stays synchronous for as long as it does. */
export function inSequence(count: number, work: (index: number) => unknown, first = 0): Awaitable<void> {
  for (let index = first; index < count; index++) {
    const result = work(index);
    if (result instanceof Promise) return result.then(() => inSequence(count, work, index + 1));
  }
}

/** Drives a generator to its end, giving the event loop turns at its yields. */
export function paced<T>(work: Generator<void, T>): Awaitable<T> {
  for (;;) {
    const { done, value } = work.next();
    if (done) return value;
    if (isSliceSpent(performance.now())) return nextTurn().then(() => paced(work));
  }
}

export function runToEnd<T>(work: Generator<void, T>): T {
  for (;;) {
    const { done, value } = work.next();
    if (done) return value;
  }
}

/** Small items of work between looks at the clock. */
export const ITEMS_PER_PACE = 64;

/** A loop that gives the event loop its turns, at little cost to each item. */
export async function forEachPaced<T>(items: Iterable<T>, visit: (item: T) => void): Promise<void> {
  let visits = 0;
  for (const item of items) {
    visit(item);
    if (++visits % ITEMS_PER_PACE === 0) await pace();
  }
}

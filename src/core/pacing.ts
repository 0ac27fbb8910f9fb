/** Work that finishes at once returns its value, so that tiny operations pay for no promise. */
export type Awaitable<T> = T | Promise<T>;

/** How long work may hold the event loop: longer costs fewer turns, shorter keeps timers more punctual. */
export const SLICE_MS = 3;

let sliceStart = 0;

/** Resolves in a later macrotask, after timers, I/O and finalizers have had their turn. */
export function nextTurn(): Promise<void> {
  return new Promise((resolve) => {
    const resume = (): void => {
      sliceStart = performance.now();
      resolve();
    };
    if (typeof setImmediate === 'function') {
      setImmediate(resume);
      return;
    }
    // Browsers clamp nested timeouts to 4 ms; a message has no such delay.
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = (): void => {
      port1.close();
      resume();
    };
    port2.postMessage(0);
  });
}

/** Call between pieces of long work: gives the event loop a turn once this slice is spent. */
export function pace(): Promise<void> | undefined {
  return performance.now() - sliceStart > SLICE_MS ? nextTurn() : undefined;
}

/** Applies `next` at once when `value` is ready, and otherwise when it resolves. */
export function andThen<T, U>(value: Awaitable<T>, next: (value: T) => Awaitable<U>): Awaitable<U> {
  return value instanceof Promise ? value.then(next) : next(value);
}

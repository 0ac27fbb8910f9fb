import { ArgumentError } from './errors.ts';

/** Typed listeners, by the `type` of the event. */
export class Emitter<Event extends { readonly type: string }> {
  readonly #listeners = new Map<string, Set<(event: never) => void>>();

  /** Returns the function that removes the listener. */
  on<Type extends Event['type']>(type: Type, listener: (event: Event & { readonly type: Type }) => void): () => void {
    if (typeof listener !== 'function') throw new ArgumentError('on: the listener must be a function');
    const listeners = this.#listeners.get(type) ?? new Set();
    this.#listeners.set(type, listeners.add(listener));
    return () => void listeners.delete(listener);
  }

  /** Each listener runs in a microtask of its own, so that one that throws cannot break the work that raised the event. */
  emit(event: Event): void {
    for (const listener of this.#listeners.get(event.type) ?? []) queueMicrotask(() => listener(event as never));
  }
}

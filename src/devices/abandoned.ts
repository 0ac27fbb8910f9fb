import { type Awaitable, inSequence } from '../core/pacing.ts';

const abandoned = new FinalizationRegistry<() => unknown>((close) => close());

/**
 * Returns a function that closes a device's parts in turn. It also runs if the device is dropped without being closed,
 * to stop its threads and processes. So no part may refer to the device, and each must be safe to close twice.
 */
export function closerOf(device: object, parts: readonly { close(): Awaitable<void> }[]): () => Awaitable<void> {
  const close = (): Awaitable<void> => inSequence(parts.length, (at) => parts[at].close());
  abandoned.register(device, close);
  return close;
}

import { nextTurn } from '../core/pacing.ts';

/** More than the growth of external memory at which V8 starts a full collection. Never touched, so it costs no pages. */
const BALLAST_BYTES = 128 * 2 ** 20;

let collecting: Promise<void> | undefined;

async function collect(patienceMs: number): Promise<void> {
  let isCollected = false;
  const registry = new FinalizationRegistry(() => {
    isCollected = true;
  });
  // A collection that is already marking may have seen the tensors alive, and treats this newcomer as alive too.
  registry.register({}, undefined);
  const deadline = performance.now() + patienceMs;
  while (!isCollected && performance.now() < deadline) {
    new ArrayBuffer(BALLAST_BYTES);
    await nextTurn();
  }
  // Each registry's finalizers run in a task of their own. The unregistering only keeps this one alive until here.
  await nextTurn();
  registry.unregister(registry);
}

/**
 * Gets dropped tensors finalized. The collector cannot see the device memory behind a small handle, so it is shown
 * ballast until it has run.
 */
export function collectGarbage(patienceMs: number): Promise<void> {
  collecting ??= collect(patienceMs).finally(() => {
    collecting = undefined;
  });
  return collecting;
}

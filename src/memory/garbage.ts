import { nextTurn } from '../core/pacing.ts';

/** More than the growth of external memory at which V8 starts a full collection. Never touched, so it costs no pages. */
const BALLAST_BYTES = 128 * 2 ** 20;

/** A busy machine can use up the patience before the collector has had a chance. */
const LEAST_TURNS = 8;

let collecting: Promise<boolean> | undefined;

async function collect(patienceMs: number): Promise<boolean> {
  let isCollected = false;
  const registry = new FinalizationRegistry(() => {
    isCollected = true;
  });
  // A collection that is already marking may have seen the tensors alive, and treats this newcomer as alive too.
  registry.register({}, undefined);
  const deadline = performance.now() + patienceMs;
  for (let turn = 0; !isCollected && (turn < LEAST_TURNS || performance.now() < deadline); turn++) {
    new ArrayBuffer(BALLAST_BYTES);
    await nextTurn();
  }
  // Each registry's finalizers run in a task of their own. The unregistering only keeps this one alive until here.
  await nextTurn();
  registry.unregister(registry);
  return isCollected;
}

/**
 * Gets dropped tensors finalized. The collector cannot see the device memory behind a small handle, so it is shown
 * ballast until it has run. Says whether it did.
 */
export function collectGarbage(patienceMs: number): Promise<boolean> {
  collecting ??= collect(patienceMs).finally(() => {
    collecting = undefined;
  });
  return collecting;
}

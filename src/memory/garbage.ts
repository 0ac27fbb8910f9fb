import { nextTurn } from '../core/pacing.ts';

/** More than the growth of external memory at which V8 starts a full collection. Never touched, so it costs no pages. */
const BALLAST_BYTES = 128 * 2 ** 20;

/** A busy machine can use up the patience before the collector has had a chance. */
const LEAST_TURNS = 8;

/**
 * Never make a registry that can itself be dropped. If V8 collects one whose callbacks are due, no finalizer in the
 * whole process runs again.
 */
export const finalizer = new FinalizationRegistry<{ free(isGarbage: true): void }>((remains) => remains.free(true));

let collecting: Promise<boolean> | undefined;

async function collect(patienceMs: number): Promise<boolean> {
  let isCollected = false;
  const free = (): void => {
    isCollected = true;
  };
  // A collection that is already marking may have seen the tensors alive, and treats this newcomer as alive too.
  finalizer.register({}, { free });
  const deadline = performance.now() + patienceMs;
  for (let turn = 0; !isCollected && (turn < LEAST_TURNS || performance.now() < deadline); turn++) {
    new ArrayBuffer(BALLAST_BYTES);
    await nextTurn();
  }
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

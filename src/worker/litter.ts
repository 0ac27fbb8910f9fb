/**
 * The NATS client leaves new buffers behind for each message. V8 answers those with full collections, which cost a
 * third of a transfer's time, though one of the young generation frees them in well under a millisecond. A worker owns
 * its process, so it may ask for those.
 */
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

/** Well under the growth at which V8 starts a full collection. */
const BYTES_PER_SWEEP = 4 * 2 ** 20;

/** Gives the function to call with the size of each message. */
export function litterSweeper(): (bytes: number) => void {
  setFlagsFromString('--expose-gc');
  const collect: ((options: { type: 'minor' }) => void) | undefined = runInNewContext('globalThis.gc');
  let litterBytes = 0;
  return (bytes) => {
    litterBytes += bytes;
    if (litterBytes < BYTES_PER_SWEEP) return;
    litterBytes = 0;
    collect?.({ type: 'minor' });
  };
}

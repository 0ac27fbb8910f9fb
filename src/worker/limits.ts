import { totalmem } from 'node:os';
import { OutOfMemoryError } from '../core/errors.ts';

export interface Limits {
  /** For the tensors and step descriptions of all clients together. */
  readonly memoryBytes: number;
  /** The most arithmetic in one step, which cannot be stopped once it runs. */
  readonly maxOperations: number;
  readonly maxClients: number;
  /** A client that is silent for this long loses its tensors. */
  readonly leaseMs: number;
}

export function defaultLimits(): Limits {
  // Without a container's limit, Node reports 0, nothing or 2^64.
  const available = Math.min(totalmem(), process.constrainedMemory() || Infinity);
  // The rest is for packed weights, scratch space and pools. A product of 16,384 cubed is within the operations.
  return { memoryBytes: Math.floor(available / 2), maxOperations: 1e13, maxClients: 256, leaseMs: 30_000 };
}

/** The memory that clients hold, against the limit. */
export class Budget {
  usedBytes = 0;
  readonly #limitBytes: number;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  charge(bytes: number): void {
    if (this.usedBytes + bytes > this.#limitBytes) {
      throw new OutOfMemoryError(
        `the worker has no room for ${bytes} more bytes, with ${this.usedBytes} of ${this.#limitBytes} in use`,
      );
    }
    this.usedBytes += bytes;
  }

  refund(bytes: number): void {
    this.usedBytes -= bytes;
  }
}

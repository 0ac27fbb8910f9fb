/** What a caller wants of an evaluation, and the copying out that ends it. */
import { BYTES } from '../core/dtype.ts';
import { AbortError, OutOfMemoryError } from '../core/errors.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { formatShape } from '../core/shape.ts';
import type { Platform } from '../devices/platform.ts';
import type { Demand } from '../dispatch/dispatcher.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { Strategy } from '../dispatch/strategy.ts';
import type { Node } from '../graph/node.ts';
import { ARRAY_CLASS, arrayOver, checkInto, copyOut, type ResultArray } from './arrays.ts';

export class Request implements Demand {
  readonly roots: readonly Node[];
  /** Whether the values of the one root are wanted on the host. */
  readonly readsBack: boolean;
  /** Where they go. `array` is made when it is needed, unless the caller gave it or a raw `target`. */
  array: ResultArray | undefined = undefined;
  target: HostBuffer | undefined = undefined;
  signal: AbortSignal | undefined = undefined;
  strategy: Strategy | undefined = undefined;
  excluded: Seat[] | undefined = undefined;
  /** Why the last of the excluded devices failed. */
  failure: Error | undefined = undefined;
  /** It ran out of memory once, perhaps only because other evaluations held some, so it now waits to run alone. */
  needsRoom = false;
  /** It has the devices to itself. */
  isSolo = false;
  /** It computes a node that has grown too deep, and is itself what that node's `running` waits for. */
  isCheckpoint = false;
  /** Its steps have been started, as opposed to waiting for a device, a plan or a turn. */
  isRunning = false;
  /** Times every step, and not just a sample. */
  isTimed = false;
  /** The caller's memory is being written, so an abort has to wait. */
  isDelivering = false;

  constructor(roots: readonly Node[], readsBack: boolean) {
    this.roots = roots;
    this.readsBack = readsBack;
  }

  throwIfAborted(): void {
    if (this.signal?.aborted) throw new AbortError('the read was aborted', { cause: this.signal.reason });
  }

  /** The memory to deliver into. */
  openTarget({ allocateResult }: Platform): HostBuffer {
    this.throwIfAborted();
    this.isDelivering = true;
    if (this.target) return this.target;
    const [{ dtype, shape, byteLength }] = this.roots;
    // Checked again, since the caller may have detached it while the work ran.
    if (this.array) checkInto(this.array, dtype, shape);
    try {
      this.array ??= new ARRAY_CLASS[dtype](allocateResult(byteLength));
    } catch (error) {
      throw new OutOfMemoryError(`data: cannot make an array for ${dtype} ${formatShape(shape)}; read it in slices`, {
        cause: error,
      });
    }
    return this.array;
  }

  /** Delivers tiny values that are on the host. */
  copyFrom(source: HostBuffer, platform: Platform): void {
    const [{ dtype }] = this.roots;

    if (this.target) {
      arrayOver(this.target, 'u8', source.byteLength).set(arrayOver(source, 'u8', source.byteLength));
      return;
    }
    if (this.array === undefined) this.array = copyOut(source, dtype);
    else (this.openTarget(platform) as ResultArray).set(arrayOver(source, dtype, source.byteLength / BYTES[dtype]));
  }
}

/** Gets one step's inputs, packed forms, scratch and output onto its device, and launches it. */
import { DeviceLostError, IndexError } from '../core/errors.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, andThen, attempt, ensuring, inSequence, paced } from '../core/pacing.ts';
import { formatShape } from '../core/shape.ts';
import type { DeviceBuffer, Routine } from '../devices/device.ts';
import type { PlannedStep } from '../graph/plan.ts';
import type { TakeStep } from '../graph/step.ts';
import type { Form } from '../kernels/program.ts';
import { type Memory, releasing, TINY_BYTES } from '../memory/memory.ts';
import type { Block, Space } from '../memory/space.ts';
import type { Storage } from '../memory/storage.ts';
import { transferMs } from '../tune/profile.ts';
import type { Station } from '../tune/station.ts';

interface Launching {
  readonly station: Station;
  readonly inputs: readonly Storage[];
  readonly scalars: readonly number[];
  /** Called just before the launch; it gives the callback for the launch's time, if that is wanted. */
  starting(): ((ms: number) => void) | undefined;
}

/** Keeps storages from being evicted while `work` uses them. */
export function holding<T>(memory: Memory, storages: readonly Storage[], work: () => Awaitable<T>): Awaitable<T> {
  const residences = storages.map((storage) => memory.residenceOf(storage));
  for (const residence of residences) residence.locks++;
  return ensuring(work, () => {
    for (const residence of residences) residence.locks--;
  });
}

/** Another evaluation may have found the device lost, and its buffers are then forgotten. */
function checkPresent({ id, isGone }: Space): void {
  if (isGone) throw new DeviceLostError(`${id} was lost while it had work in hand`);
}

function withScratch(
  memory: Memory,
  { space }: Station,
  sizes: readonly number[],
  work: (scratch: DeviceBuffer[]) => Awaitable<void>,
): Awaitable<void> {
  if (sizes.length === 0) return work([]);
  const blocks: Block[] = [];
  const allocate = (index: number): Awaitable<number> =>
    andThen(memory.allocate(space, sizes[index] || 1), (block) => blocks.push(block));
  return ensuring(
    () => andThen(inSequence(sizes.length, allocate), () => work(blocks.map(({ buffer }) => buffer))),
    () => {
      for (const block of blocks) space.release(block);
    },
  );
}

function makeForm(
  memory: Memory,
  station: Station,
  storage: Storage,
  { key, bytes, maker }: Form<Routine>,
  needed: readonly Form<Routine>[],
): Awaitable<unknown> {
  const { space, device } = station;
  if (storage.residence?.find(space, key)) return undefined;
  return memory.change(storage, () => {
    if (storage.residence?.find(space, key)) return undefined;
    storage.residence?.makeRoomForForm(space, needed);
    return andThen(memory.allocate(space, bytes), (block) => {
      const pack = (): Awaitable<void> =>
        withScratch(memory, station, maker.scratch, (scratch) => {
          checkPresent(space);
          return device.launch(maker, [block.buffer, storage.bufferOn(space) as DeviceBuffer, ...scratch], []);
        });
      return andThen(attempt(pack, releasing(block)), () => memory.attach(storage, block, key));
    });
  });
}

function bring(memory: Memory, { space, profile }: Station, storage: Storage): Awaitable<unknown> {
  memory.touch(storage);
  if (!storage.bufferOn(space)) return memory.fetch(storage, space);
  if (space.device && storage.isWatched) {
    memory.traffic.savedBytes += storage.byteLength;
    memory.traffic.savedMs += transferMs(profile.upload, storage.byteLength);
  }
  return undefined;
}

/** Fills `output`, or else `direct`, which is the caller's own array on a device that shares host memory. */
export function launch(
  memory: Memory,
  launching: Launching,
  routine: Routine,
  output: Storage,
  direct: HostBuffer | undefined,
): Awaitable<void> {
  const { station, inputs, scalars } = launching;
  const { space, device } = station;
  const { forms, scratch } = routine;
  const run = (target: DeviceBuffer): Awaitable<void> =>
    withScratch(memory, station, scratch, (spare) => {
      checkPresent(space);
      const buffers = [target];
      for (const input of inputs) buffers.push(input.bufferOn(space) as DeviceBuffer);
      for (const { input, key } of forms)
        buffers.push(inputs[input].residence?.find(space, key)?.block.buffer as DeviceBuffer);
      return device.launch(routine, buffers.concat(spare), scalars, launching.starting());
    });
  const fill = (): Awaitable<void> => {
    if (direct) return run(direct);
    const isTiny = output.byteLength < TINY_BYTES && device.info.chip === 'host';
    if (isTiny && !space.device) {
      output.own = memory.allocateHost(output.byteLength);
      return run(output.own);
    }
    return andThen(memory.allocate(space, output.byteLength), (block) => {
      if (!isTiny)
        return andThen(
          attempt(() => run(block.buffer), releasing(block)),
          () => memory.attach(output, block),
        );
      return ensuring(
        () => andThen(run(block.buffer), () => memory.bringHome(output, block)),
        () => space.release(block),
      );
    });
  };
  const prepare = (index: number): Awaitable<unknown> => {
    if (index < inputs.length) return bring(memory, station, inputs[index]);
    const form = forms[index - inputs.length];
    return makeForm(memory, station, inputs[form.input], form, forms);
  };
  // Tiny tensors that are only on the host cannot be evicted from it, so they need no lock.
  const evictable = space.device || forms.length > 0 ? inputs : inputs.filter(({ residence }) => residence);
  return holding(memory, evictable, () => andThen(inSequence(inputs.length + forms.length, prepare), fill));
}

function* rangeOf({ buffer, byteOffset }: HostBuffer, length: number): Generator<void, [number, number]> {
  const indices = new Int32Array(buffer, byteOffset, length);
  let [least, greatest] = [0, -1];
  for (let at = 0; at < length; at++) {
    least = Math.min(least, indices[at]);
    greatest = Math.max(greatest, indices[at]);
    if ((at & 0xffff) === 0xffff) yield;
  }
  return [least, greatest];
}

/** On the host, so that every device reports a bad index the same way. Each tensor of indices is scanned once. */
export function checkIndices(
  memory: Memory,
  { step, indexed }: PlannedStep,
  inputs: readonly Storage[],
): Awaitable<void> {
  const { indices, length } = step as TakeStep;
  const storage = inputs[indices];
  const scan = (): Awaitable<[number, number]> =>
    andThen(memory.fetch(storage, memory.host), () =>
      paced(rangeOf(storage.bufferOn(memory.host) as HostBuffer, storage.byteLength / 4)),
    );
  return andThen(storage.indexRange ?? holding(memory, [storage], scan), (range) => {
    storage.indexRange = range;
    const stray = range.find((index) => index < -length || index >= length);
    if (stray === undefined || !indexed) return;
    throw new IndexError(
      `take: index ${stray} is out of range for axis ${indexed.axis} of ${formatShape(indexed.shape)}`,
    );
  });
}

/** Memory that lies flush against an inaccessible page, so that a stray access kills the process. POSIX only. */

import { BYTES } from '../../../src/core/dtype.ts';
import { bytesOf, type HostBuffer } from '../../../src/core/host-buffer.ts';
import { andThen } from '../../../src/core/pacing.ts';
import { bindSystem, loadKoffi, type System } from '../../../src/devices/cpu/system.ts';
import type { Device, Routine } from '../../../src/devices/device.ts';

/** Wide enough to catch an access that is a whole row out. */
const GUARD_BYTES = 1 << 20;
const PAGE_BYTES = 4096;
const [NO_ACCESS, READ_ONLY] = [0, 1];

export const SIDES = ['start', 'end'] as const;

let native: { system: System; protect: (address: number, bytes: number, access: number) => void };

/** A copy of `bytes` whose `side` touches a guard page. */
export function guardedCopy(bytes: Uint8Array, side: (typeof SIDES)[number], writable: boolean) {
  native ??= {
    system: bindSystem(loadKoffi()),
    protect: loadKoffi().load(null).func('int mprotect(uintptr_t, size_t, int)'),
  };
  const { system, protect } = native;
  const usable = Math.ceil(bytes.length / PAGE_BYTES) * PAGE_BYTES;
  const first = system.map(usable + 2 * GUARD_BYTES) + GUARD_BYTES;
  const address = side === 'start' ? first : first + usable - bytes.length;
  system.copy(address, bytes);
  protect(first - GUARD_BYTES, GUARD_BYTES, NO_ACCESS);
  protect(first + usable, GUARD_BYTES, NO_ACCESS);
  if (!writable) protect(first, usable, READ_ONLY);
  return {
    buffer: new ArrayBuffer(0),
    byteOffset: 0,
    byteLength: bytes.length,
    address,
    contents: (): Uint8Array => loadKoffi().decode(BigInt(address), 'uint8_t', bytes.length),
    unmap: () => system.unmap(first - GUARD_BYTES, usable + 2 * GUARD_BYTES),
  };
}

/** Runs each launch of a cpu device twice, on exact-size copies of its buffers guarded on each side. Inputs are read-only. */
export function guarded(inner: Device): Device {
  const sizes = new WeakMap<Routine, number[]>();
  const remember = (routine: Routine, output: number, inputs: number[]) => {
    sizes.set(routine, [output, ...inputs, ...routine.forms.map((form) => form.bytes), ...routine.scratch]);
    for (const form of routine.forms) remember(form.maker, form.bytes, [inputs[form.input]]);
    return routine;
  };
  const bytesIn = ({ dtype, length }) => length * BYTES[dtype];
  return {
    info: inner.info,
    candidates: (step) => inner.candidates(step),
    compile: (step, candidate) =>
      andThen(inner.compile(step, candidate), (routine) =>
        remember(routine, bytesIn(step.output), step.inputs.map(bytesIn)),
      ),
    async launch(routine, buffers, scalars, onTimed) {
      const originals = sizes.get(routine).map((size, at) => bytesOf(buffers[at] as HostBuffer, 0, size));
      const isWritable = (at: number) => at === 0 || at >= originals.length - routine.scratch.length;
      for (const side of SIDES) {
        const copies = originals.map((bytes, at) => guardedCopy(bytes, side, isWritable(at)));
        await inner.launch(routine, copies, scalars, side === 'end' ? onTimed : undefined);
        if (side === 'end') originals[0].set(copies[0].contents());
        for (const copy of copies) copy.unmap();
      }
    },
    allocate: (byteLength) => inner.allocate(byteLength),
    free: (buffer) => inner.free(buffer),
    write: (buffer, source) => inner.write(buffer, source),
    read: (buffer, target) => inner.read(buffer, target),
    finish: () => inner.finish(),
    close: () => inner.close(),
  };
}

/** A device wrapper that decides which candidates run, and fills their outputs and scratch with poison first. */
import { andThen } from '../../src/core/pacing.ts';
import type { Device } from '../../src/devices/device.ts';
import { candidateName } from '../../src/kernels/program.ts';
import { nodePlatform } from '../../src/node-platform.ts';
import { pick, randomStream } from './inputs.ts';
import { CANDIDATE_PATTERN, EFFORT } from './settings.ts';

/** All ones is NaN in every float type. Larger buffers are poisoned only this far. */
const poison = nodePlatform.allocateHost(16 << 20);
new Uint8Array(poison.buffer, poison.byteOffset, poison.byteLength).fill(0xff);

/** The default, then the first of every other family, then a seeded sample of schedules, spread over the families. */
function shortlist(all, seed: number) {
  if (CANDIDATE_PATTERN) return [all[0], ...all.slice(1).filter((each) => CANDIDATE_PATTERN.test(candidateName(each)))];
  const random = randomStream(seed);
  const families = [...new Set(all.map(({ family }) => family))].map((name) =>
    all.filter(({ family }) => family === name),
  );
  const sampled = Array.from({ length: Math.ceil(2 * EFFORT) }, () => pick(random, pick(random, families)));
  return [...new Set([...families.map((family) => family[0]), ...sampled])];
}

/** In round 0 every step gets its default, and in round n the nth candidate of its shortlist. */
export function probe(inner: Device, round = 0) {
  const names = new WeakMap<object, string>();
  const state = { ran: new Set<string>(), rounds: 1 };

  const device: Device = {
    info: inner.info,
    candidates(step) {
      const all = [...inner.candidates(step)];
      if (all.length === 0) return [];
      const listed = shortlist(all, step.output.length);
      state.rounds = Math.max(state.rounds, listed.length);
      return [listed[round] ?? all[0]];
    },
    compile: (step, candidate) =>
      andThen(inner.compile(step, candidate), (routine) => {
        names.set(routine, candidateName(candidate));
        return routine;
      }),
    async launch(routine, buffers, scalars, onTimed) {
      state.ran.add(names.get(routine) ?? 'a packed form');
      for (const buffer of [buffers[0], ...buffers.slice(buffers.length - routine.scratch.length)]) {
        const { buffer: memory, byteOffset, address } = poison;
        await inner.write(buffer, {
          buffer: memory,
          byteOffset,
          address,
          byteLength: Math.min(buffer.byteLength, poison.byteLength),
        });
      }
      await inner.launch(routine, buffers, scalars, onTimed);
    },
    allocate: (byteLength) => inner.allocate(byteLength),
    free: (buffer) => inner.free(buffer),
    write: (buffer, source) => inner.write(buffer, source),
    read: (buffer, target) => inner.read(buffer, target),
    finish: () => inner.finish(),
    // The wrapped device outlives each runtime, and keeps its compiled kernels.
    close: () => inner.finish(),
  };
  return Object.assign(state, { device });
}

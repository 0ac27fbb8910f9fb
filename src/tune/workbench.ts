/** Runs candidates on scratch buffers, apart from users' tensors. */
import { BYTES } from '../core/dtype.ts';
import { OutOfMemoryError } from '../core/errors.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, pace, paced } from '../core/pacing.ts';
import type { DeviceBuffer, Routine } from '../devices/device.ts';
import { fillPoison, fillSpecimen } from '../devices/specimens.ts';
import type { Step } from '../graph/step.ts';
import type { Candidate } from '../kernels/program.ts';
import { type Memory, spanOf } from '../memory/memory.ts';
import type { Block } from '../memory/space.ts';
import type { Activity } from './activity.ts';
import { typicalTime } from './samples.ts';
import type { Station } from './station.ts';

/** Short kernels are repeated for about this long, to see past the clock's grain. */
const TIMING_MS = 0.5;
const MOST_REPEATS = 15;
/** A clock that reads zero has to tick this often before the mean says much. */
const COARSE = { ticks: 20, mostRepeats: 1000 };
/** A longer first run is not repeated just for having been cold. */
const LONG_RUN_MS = 20;

export interface Workshop {
  readonly memory: Memory;
  readonly activity: Activity;
}

/** A step with inputs to run on. */
export interface Setup {
  readonly step: Step;
  readonly scalars: readonly number[];
  readonly output: DeviceBuffer;
  readonly inputs: readonly DeviceBuffer[];
}

/** A compiled candidate with all its buffers. */
export interface Trial {
  readonly setup: Setup;
  readonly candidate: Candidate;
  readonly routine: Routine;
  readonly buffers: readonly DeviceBuffer[];
  readonly blocks: readonly Block[];
}

export class Workbench {
  readonly station: Station;
  /** Time spent working, as opposed to waiting for users' work to pause. */
  spentMs = 0;
  readonly #workshop: Workshop;
  readonly #blocks = new Set<Block>();
  #roomBytes: number;
  #hasTheFloor = false;

  constructor(workshop: Workshop, station: Station, capBytes: number) {
    this.#workshop = workshop;
    this.station = station;
    // It never evicts, and leaves most of what is free to the users' work.
    this.#roomBytes = Math.min(capBytes, (station.space.limitBytes - station.space.usedBytes) / 2);
  }

  async allocate(bytes: number): Promise<Block> {
    const { space, device } = this.station;
    if (bytes > Math.min(this.#roomBytes, device.info.maxBufferBytes))
      throw new OutOfMemoryError(`measuring on ${space.id} would pass its memory cap`);
    const block = space.reuse(bytes) ?? (await space.grow(bytes || 1));
    this.#roomBytes -= block.capacity;
    this.#blocks.add(block);
    return block;
  }

  release(blocks: Iterable<Block> = this.#blocks): void {
    for (const block of blocks) {
      if (!this.#blocks.delete(block)) continue;
      this.#roomBytes += block.capacity;
      block.space.release(block);
    }
  }

  setUp(step: Step, scalars: readonly number[]): Promise<Setup> {
    return this.spend(async () => {
      const inputs: DeviceBuffer[] = [];
      for (const input of step.inputs) {
        const bytes = input.length * BYTES[input.dtype];
        const { buffer } = await this.allocate(bytes);
        await this.#fill(buffer, bytes, (host) => fillSpecimen(host, input, step.kind === 'take' ? step.length : 8));
        inputs.push(buffer);
      }
      const { buffer: output } = await this.allocate(outputBytes(step));
      return {
        step,
        scalars: Array.from({ length: step.scalarCount }, (_, slot) => scalars[slot] ?? 1),
        output,
        inputs,
      };
    });
  }

  prepare(setup: Setup, candidate: Candidate): Promise<Trial> {
    return this.spend(async () => {
      const { device } = this.station;
      await pace();
      const routine = await this.station.compile(setup.step, candidate);
      const blocks: Block[] = [];
      const allocateAll = async (sizes: readonly number[]): Promise<DeviceBuffer[]> => {
        for (const bytes of sizes) blocks.push(await this.allocate(bytes));
        return blocks.slice(blocks.length - sizes.length).map(({ buffer }) => buffer);
      };
      try {
        const extras = await allocateAll([...routine.forms.map(({ bytes }) => bytes), ...routine.scratch]);
        for (const [index, { input, maker }] of routine.forms.entries()) {
          await device.launch(maker, [extras[index], setup.inputs[input], ...(await allocateAll(maker.scratch))], []);
        }
        return { setup, candidate, routine, buffers: [setup.output, ...setup.inputs, ...extras], blocks };
      } catch (error) {
        this.release(blocks);
        throw error;
      }
    });
  }

  /** By the device's own timer. A first run over `giveUpMs` is the answer. */
  time(trial: Trial, giveUpMs: number = LONG_RUN_MS): Promise<number> {
    return this.undisturbed(async () => {
      const times: number[] = [];
      const run = async (repeats: number): Promise<void> => {
        for (let repeat = 0; repeat < repeats; repeat++) await (this.launch(trial, (ms) => times.push(ms)) ?? pace());
        await this.station.device.finish();
      };
      await run(1);
      const [first] = times;
      if (first < Math.min(giveUpMs, LONG_RUN_MS)) await run(Math.min(Math.ceil(TIMING_MS / first), MOST_REPEATS));
      const isUnresolved = (): boolean => times.includes(0) && times.filter(Boolean).length < COARSE.ticks;
      while (isUnresolved() && times.length < COARSE.mostRepeats) await run(times.length);
      return typicalTime(times, 0.3) ?? (times.length > 0 ? 1e-5 : Infinity);
    });
  }

  launch({ routine, buffers, setup }: Trial, onTimed?: (ms: number) => void): Awaitable<void> {
    return this.station.device.launch(routine, buffers, setup.scalars, onTimed);
  }

  /** What the trial leaves in an output that was poisoned first. */
  result(trial: Trial): Promise<HostBuffer> {
    return this.spend(async () => {
      const { output, step } = trial.setup;
      await this.#fill(output, outputBytes(step), fillPoison);
      await this.launch(trial);
      const host = this.#workshop.memory.allocateHost(outputBytes(step));
      await this.station.device.read(output, host);
      return host;
    });
  }

  undisturbed<T>(work: () => Promise<T>): Promise<T> {
    if (this.#hasTheFloor) return work();
    return this.#workshop.activity.exclusively(() => {
      this.#hasTheFloor = true;
      return this.spend(work).finally(() => {
        this.#hasTheFloor = false;
      });
    });
  }

  async spend<T>(work: () => Awaitable<T>): Promise<T> {
    const start = performance.now();
    try {
      return await work();
    } finally {
      this.spentMs += performance.now() - start;
    }
  }

  async #fill(buffer: DeviceBuffer, bytes: number, fill: (host: HostBuffer) => Generator<void, void>): Promise<void> {
    const { device, space } = this.station;
    const host = spanOf(space.device ? this.#workshop.memory.allocateHost(bytes) : buffer, bytes);
    await pace();
    await paced(fill({ buffer: host.buffer, byteOffset: host.byteOffset, byteLength: bytes }));
    if (space.device) await device.write(buffer, host);
  }
}

function outputBytes({ output }: Step): number {
  return output.length * BYTES[output.dtype];
}

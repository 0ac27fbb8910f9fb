/** For one run of a plan that was cut: slices the parts' inputs when they are needed, and joins their outputs. */
import type { Part, Plan, PlannedStep } from '../graph/plan.ts';
import type { Memory } from '../memory/memory.ts';
import { hostStorage, keepSlice, keptSlice, makeSlice, placePiece } from '../memory/parts.ts';
import type { Space } from '../memory/space.ts';
import type { Storage } from '../memory/storage.ts';
import { holding } from './launching.ts';

function retained(storage: Storage): Storage {
  storage.retain();
  return storage;
}

export class Assembly {
  readonly #memory: Memory;
  readonly #plan: Plan;
  readonly #parts: ReadonlyMap<number, Part>;
  /** The execution's own, each of which it retains. */
  readonly #buffers: (Storage | undefined)[];
  readonly #consume: (buffer: number) => void;
  readonly #making = new Map<number, Promise<void>>();
  /** By whole: the pieces that it still lacks. */
  readonly #lacking = new Map<number, number>();

  constructor(memory: Memory, plan: Plan, buffers: (Storage | undefined)[], consume: (buffer: number) => void) {
    this.#memory = memory;
    this.#plan = plan;
    this.#parts = plan.parts ?? new Map();
    this.#buffers = buffers;
    this.#consume = consume;
    for (const { whole, isSlice } of this.#parts.values())
      if (!isSlice) this.#lacking.set(whole, (this.#lacking.get(whole) ?? 0) + 1);
  }

  async slice(inputs: readonly number[]): Promise<void> {
    for (const input of inputs) {
      const part = this.#parts.get(input);
      if (part?.isSlice) await this.#once(input, () => this.#slice(part));
    }
  }

  /** Call once the step has been launched. A tile's slices make way for the next tile's. */
  conclude({ inputs, output }: PlannedStep, space: Space): Promise<void> {
    for (const input of this.#plan.isTiled && space.device ? inputs : []) {
      const residence = this.#parts.get(input)?.isSlice ? this.#buffers[input]?.residence : undefined;
      if (residence?.locks === 0) residence.drop(space);
    }
    return this.#join(output);
  }

  async #join(output: number): Promise<void> {
    const part = this.#parts.get(output);
    if (!part || part.isSlice) return;
    const { whole, region } = part;
    const memory = this.#memory;
    await this.#once(whole, async () => retained(await hostStorage(memory, this.#plan.bytes[whole])));
    const piece = this.#buffers[output] as Storage;
    await holding(memory, [piece], () => placePiece(memory, this.#buffers[whole] as Storage, region, piece));
    this.#consume(output);
    const lacking = (this.#lacking.get(whole) as number) - 1;
    this.#lacking.set(whole, lacking);
    if (lacking === 0) await this.#join(whole);
  }

  #once(buffer: number, make: () => Promise<Storage>): Promise<void> {
    const making =
      this.#making.get(buffer) ??
      make().then((storage) => {
        this.#buffers[buffer] = storage;
      });
    this.#making.set(buffer, making);
    return making;
  }

  async #slice({ whole, region }: Part): Promise<Storage> {
    const memory = this.#memory;
    await this.slice([whole]);
    const source = this.#buffers[whole] as Storage;
    const kept = keptSlice(source, region);
    if (kept) return retained(kept);
    await holding(memory, [source], () => memory.fetch(source, memory.host));
    const slice = retained(await makeSlice(memory, source, region));
    if (!this.#plan.isTiled && source.uses > 1) keepSlice(memory, source, region, slice);
    return slice;
  }
}

/**
 * Numbers the code from 1, giving a loop or branch one position before its blocks and one after. A register lives from
 * its first write to its last use, or to the end of a loop that uses it and began after that write.
 */
import type { Bank } from './encodings.ts';
import type { Branch, Loop, Node, Operation, Virtual } from './machine.ts';

/** The guessed rounds of an inner loop, and share of rounds that take a branch. */
const LOOP_WEIGHT = 8;
const BRANCH_WEIGHT = 0.25;
/** A constant left in memory usually costs only a memory operand. */
const CONSTANT_WEIGHT = 0.5;

export function analyseLiveness(nodes: readonly Node[]): void {
  const analysis = new Liveness();
  analysis.walk(nodes, 1);
  analysis.measurePressure();
}

class Liveness {
  #position = 0;
  /** Where the current run of straight code began. */
  #straightFrom = 1;
  #firstOfRun: Operation | undefined;
  readonly #regions: (Loop | Branch)[] = [];
  readonly #openLoops: { loop: Loop; weight: number }[] = [];
  readonly #loops: Loop[] = [];
  readonly #written: Virtual[] = [];
  readonly #lastReader = new Map<Virtual, Operation>();
  /** Spans over which a variable holds nothing of use: from a last read to the next write. */
  readonly #gaps: { bank: Bank; from: number; to: number }[] = [];

  walk(nodes: readonly Node[], weight: number): void {
    for (const node of nodes) {
      this.#position++;
      if (node.kind === 'operation') this.#operation(node, weight);
      else if (node.kind === 'break') this.#straightFrom = this.#position + 1;
      else this.#region(node, weight);
    }
    this.#straightFrom = this.#position + 1;
  }

  measurePressure(): void {
    if (this.#loops.length === 0) return;
    const counts = (): number[] => Array(this.#position + 2).fill(0);
    const live = { general: counts(), vector: counts(), mask: counts() };
    for (const { bank, start, end } of this.#written) {
      live[bank][start]++;
      live[bank][end]--;
    }
    for (const { bank, from, to } of this.#gaps) {
      live[bank][from]--;
      live[bank][to]++;
    }
    for (const loop of this.#loops) {
      for (const bank of ['general', 'vector', 'mask'] as const) {
        const changes = live[bank];
        let [count, most] = [0, 0];
        for (let position = loop.start + 1; position < loop.end; position++) {
          count += changes[position];
          if (count > most) most = count;
        }
        loop.pressure[bank] = most;
      }
    }
  }

  #region(region: Loop | Branch, weight: number): void {
    region.start = this.#position;
    this.#straightFrom = this.#position + 1;
    this.#regions.push(region);
    if (region.kind === 'loop') {
      this.#loops.push(region);
      this.#openLoops.push({ loop: region, weight: weight * LOOP_WEIGHT });
      this.walk(region.body, weight * LOOP_WEIGHT);
      this.#openLoops.pop();
      for (const virtual of region.weights.keys()) virtual.end = this.#position + 1;
    } else {
      this.walk(region.taken, weight * BRANCH_WEIGHT);
      this.walk(region.otherwise, weight * BRANCH_WEIGHT);
    }
    this.#regions.pop();
    region.end = ++this.#position;
    this.#straightFrom = this.#position + 1;
  }

  #operation(operation: Operation, weight: number): void {
    if (this.#position === this.#straightFrom) this.#firstOfRun = operation;
    for (const source of operation.sources) {
      source.reads.push(this.#position);
      if (source.mutable) this.#lastReader.set(source, operation);
      this.#touch(source, source.words ? weight * CONSTANT_WEIGHT : weight);
    }
    const { result } = operation;
    if (!result) return;
    if (result.start === 0) {
      result.start = this.#position;
      result.depth = this.#openLoops.length;
      this.#written.push(result);
    } else {
      this.#overwrite(result);
    }
    this.#touch(result, weight);
  }

  #overwrite(variable: Virtual): void {
    for (const region of this.#regions) region.assigned.add(variable);
    const lastUse = variable.end;
    const reader = this.#lastReader.get(variable);
    this.#lastReader.delete(variable);
    if (lastUse < this.#straightFrom && this.#firstOfRun) {
      this.#firstOfRun.discards ??= [];
      this.#firstOfRun.discards.push(variable);
      this.#gaps.push({ bank: variable.bank, from: this.#straightFrom, to: this.#position });
    } else if (reader) {
      reader.releases ??= [];
      reader.releases.push(variable);
      this.#gaps.push({ bank: variable.bank, from: lastUse, to: this.#position });
    }
  }

  #touch(virtual: Virtual, weight: number): void {
    virtual.end = this.#position;
    for (let depth = virtual.depth; depth < this.#openLoops.length; depth++) {
      const open = this.#openLoops[depth];
      open.loop.weights.set(virtual, (open.loop.weights.get(virtual) ?? 0) + weight / open.weight);
    }
  }
}

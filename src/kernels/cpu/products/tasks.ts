/** Divides work among tasks and threads. Nothing here changes the order of a sum. Costs are in cycles of one core. */
import { ceilDivide } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, size, type ValueSlot } from '../../launch.ts';
import type { CpuTarget } from '../../target.ts';

/** A little over a millisecond. Longer tasks reuse more of what they load, but the pool can only pause between tasks. */
export const MAX_TASK_CYCLES = 4e6;
/** Cheaper items are grouped, so that claiming a task stays a small part of running it. */
const MIN_TASK_CYCLES = 2e4;
/** Work that repays waking one more thread. */
const CYCLES_PER_THREAD = 2e4;
/** How long the last thread is expected to run alone, as a share of one task. */
const STRAGGLING = 0.25;
/** The most scratch that all threads have for their own use. */
export const SCRATCH_BYTES = 20 * 2 ** 20;

export function threadsFor(cycles: number, target: CpuTarget, bytesPerThread = 0): number {
  const wanted = Math.min(cycles / CYCLES_PER_THREAD, SCRATCH_BYTES / bytesPerThread, target.threads);
  return Math.max(1, Math.floor(wanted));
}

/** Equal pieces of work, of which each task takes a run. */
export interface Items {
  readonly count: ValueSlot;
  readonly perTask: ValueSlot;
}

export function shareItems(count: number, cyclesEach: number, threads: number): { items: Items; tasks: number } {
  const cycles = threads === 1 ? MAX_TASK_CYCLES : Math.max(MIN_TASK_CYCLES, (count * cyclesEach) / (16 * threads));
  const perTask = Math.max(1, Math.min(count, Math.floor(Math.min(cycles, MAX_TASK_CYCLES) / cyclesEach)));
  return { items: { count: size(count), perTask: size(perTask) }, tasks: ceilDivide(count, perTask) };
}

export function forEachItem(builder: Builder, items: Bound<Items>, task: Value, body: (item: Value) => void): void {
  const first = task.mul(items.perTask);
  builder.loop(first, first.add(items.perTask).min(items.count), 1, body);
}

/** The size of the fewest equal parts of `length`, none over `most`, in whole units. */
export function evenPart(length: number, most: number, unit = 1): number {
  const units = ceilDivide(length, unit);
  return ceilDivide(units, ceilDivide(units, Math.max(1, Math.min(units, Math.floor(most / unit))))) * unit;
}

interface BlockAxis {
  readonly length: number;
  /** Blocks are a whole number of these. */
  readonly unit: number;
  readonly most: number;
}

interface BlockChoice {
  /** How many matrices there are to cut. */
  readonly copies: number;
  readonly rows: BlockAxis;
  readonly columns: BlockAxis;
  readonly threads: number;
  /** Blocks that cost more are taken only if nothing else is left. */
  readonly mostCycles: number;
  cycles(rows: number, columns: number): number;
}

export interface Block {
  readonly rows: number;
  readonly columns: number;
  /** Of one block. */
  readonly cycles: number;
}

/** Sizes that cut the axis evenly, largest first: every one at first, then more sparsely. */
function partSizes({ length, unit, most }: BlockAxis): number[] {
  const sizes = [evenPart(length, most, unit)];
  for (let last = sizes[0]; last > unit && sizes.length < 24; sizes.push(last)) {
    last = evenPart(length, Math.min(last - unit, last * 0.9), unit);
  }
  return sizes;
}

/** The block that finishes soonest: large ones reuse more, and small ones keep every thread busy to the end. */
export function chooseBlock(choice: BlockChoice): Block {
  const { copies, threads } = choice;
  let best: Block = { rows: choice.rows.unit, columns: choice.columns.unit, cycles: 0 };
  let soonest = Infinity;
  const widths = partSizes(choice.columns);
  for (const rows of partSizes(choice.rows)) {
    for (const columns of widths) {
      const cycles = choice.cycles(Math.min(rows, choice.rows.length), Math.min(columns, choice.columns.length));
      const blocks = copies * ceilDivide(choice.rows.length, rows) * ceilDivide(choice.columns.length, columns);
      const rounds = ceilDivide(blocks, threads) + (threads > 1 ? STRAGGLING : 0);
      const time = rounds * cycles * Math.max(1, cycles / choice.mostCycles);
      if (time < soonest) [best, soonest] = [{ rows, columns, cycles }, time];
    }
  }
  return best;
}

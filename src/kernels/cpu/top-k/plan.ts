/**
 * Top-k by selection. Each task keeps the best of a chunk of a row in a heap; chunks' lists are then merged in pairs.
 *
 * For a large k, heaps would admit too much. So the row is first cut into a few times k groups: the k-th best of their
 * best elements is a floor that k elements reach, and on typical data few others.
 */
import { BYTES, type DType } from '../../../core/dtype.ts';
import { ceilDivide, roundUp, sizeOf } from '../../../core/shape.ts';
import type { Formula, TopKStep } from '../../../graph/step.ts';
import { ELEMENT_TYPE, REGISTER_TYPE } from '../../../ops/storage.ts';
import { buffer, launchOf, size } from '../../launch.ts';
import type { Recipe } from '../../program.ts';
import type { CpuTarget } from '../../target.ts';
import { type ProgramWriter, recipesOf, sharingChoices } from '../program-writer.ts';
import { writeReduction } from '../reduce/plan.ts';
import {
  axisSpecs,
  DEFAULT_SHARING,
  growTile,
  launchOptions,
  partsOf,
  pointsPerTask,
  type Sharing,
  TILE_GRANULE,
} from '../tasks.ts';
import type { EntriesSpec } from './entries.ts';
import { type ListsSpec, mergeLists, type SelectSpec, selectBest } from './kernels.ts';

interface Selection extends Pick<TopKStep, 'rows' | 'length' | 'k' | 'largest'> {
  readonly dtype: DType;
  /** Positions among the program's buffers. */
  readonly source: number;
  readonly output: number;
}

type TopKSchedule = Sharing & { readonly floor: boolean };

/** One level of a heap, or one step of a merge. */
const STEP_CYCLES = 15;
/** Bounds a task on rising data, where every element enters the heap, to about a millisecond. */
const MAX_HEAP_STEPS = 2 ** 18;
const GROUPS_PER_WINNER = 2;
/** Smaller groups would exclude too little to repay a second selection. */
const MIN_GROUP = 4;

function canFloor({ length, k }: Selection): boolean {
  return length >= MIN_GROUP * GROUPS_PER_WINNER * k;
}

function chunkLimit(k: number): number {
  return MAX_HEAP_STEPS / (2 + Math.log2(k));
}

function prefersFloor(selection: Selection): boolean {
  return canFloor(selection) && selection.k >= 32 && selection.length > chunkLimit(selection.k);
}

function writeFloor(writer: ProgramWriter, selection: Selection): SelectSpec['floor'] {
  const { rows, length, k, largest, dtype, source } = selection;
  const groups = GROUPS_PER_WINNER * k;
  const members = Math.floor(length / groups);
  const values = writer.allocate(rows * groups * BYTES[dtype]);
  const best = writer.allocate(rows * k * BYTES.i32);
  // Groups take turns along the row, so that each has its share of a run of good elements.
  const formula: Formula = [
    { kind: 'load', dtype, input: source - 1, strides: [length, 1, groups], offset: 0 },
    { kind: 'reduce', dtype, op: largest ? 'max' : 'min', args: [0] },
  ];
  const outer = [rows, groups];
  writeReduction(writer, { kind: 'reduce', outer, inner: [members], formula, perElement: false, output: values });
  writeSelection(
    writer,
    { ...selection, length: groups, source: values, output: best },
    { ...DEFAULT_SHARING, floor: false },
  );
  return { values: buffer(values, ELEMENT_TYPE[dtype]), best: buffer(best, 'i32'), groups: size(groups), k: size(k) };
}

function allocateEntries(writer: ProgramWriter, dtype: DType, count: number): EntriesSpec {
  const type = REGISTER_TYPE[dtype];
  return {
    keys: buffer(writer.allocate(count * BYTES[type]), type, true),
    ranks: buffer(writer.allocate(count * BYTES.i32), 'i32', true),
  };
}

/** The lists of each round, from `chunks` per row down to one. Rounds take turns in two sets of buffers. */
function roundsOf(
  writer: ProgramWriter,
  { rows, k, dtype, output }: Selection,
  chunks: number,
  chunk: number,
): ListsSpec[] {
  const shapes: [number, number][] = [];
  for (let span = 1; span < chunks; span *= 2) shapes.push([ceilDivide(chunks, span), Math.min(k, chunk * span)]);
  const most = rows * Math.max(...shapes.map(sizeOf));
  const sets = shapes.slice(0, 2).map(() => ({
    ...allocateEntries(writer, dtype, most),
    counts: buffer(writer.allocate(rows * chunks * BYTES.i32), 'i32', true),
  }));
  const rounds = shapes.map(([lists, capacity], at) => ({
    perRow: size(lists),
    capacity: size(capacity),
    stored: sets[at % 2],
  }));
  return [...rounds, { perRow: size(1), capacity: size(k), positions: buffer(output, 'i32', true) }];
}

function writeSelection(writer: ProgramWriter, selection: Selection, schedule: TopKSchedule): void {
  const { target } = writer;
  const { rows, length, k, dtype, largest } = selection;
  const floor = schedule.floor ? writeFloor(writer, selection) : undefined;
  const shape = [rows, length];
  const [, chunk] = growTile(shape, [1], chunkLimit(k) * Math.max(1, schedule.task), [1, TILE_GRANULE]);
  const kept = Math.min(k, chunk);
  const heapCycles = STEP_CYCLES * kept * (2 + Math.log(chunk / kept)) * (2 + Math.log2(kept));
  const tile = growTile(shape, [0], pointsPerTask(0.5 + heapCycles / chunk, schedule), [1, chunk]);
  const parts = partsOf(shape, tile);
  const options = launchOptions('top_k_select', sizeOf(parts), schedule, target);
  const pitch = roundUp(kept, TILE_GRANULE);
  const rounds = roundsOf(writer, selection, parts[1], chunk);
  const spec: SelectSpec = {
    source: buffer(selection.source, ELEMENT_TYPE[dtype]),
    dtype,
    largest,
    axes: axisSpecs(shape, tile),
    lanes: target.vectorBytes / BYTES[REGISTER_TYPE[dtype]],
    heaps: { ...allocateEntries(writer, dtype, (options.threads ?? 1) * pitch), pitch: size(pitch) },
    lists: rounds[0],
    floor,
  };
  writer.launches.push(launchOf(selectBest, spec, options));
  for (let round = 1; round < rounds.length; round++) {
    const [from, to] = [rounds[round - 1], rounds[round]];
    const merged = [rows, to.perRow.value as number, to.capacity.value as number];
    const stretch = growTile(merged, [2, 1, 0], pointsPerTask(STEP_CYCLES, schedule), [1, 1, 1]);
    const axes = merged.map((extent, axis) => ({
      extent: size(extent),
      tile: size(stretch[axis]),
      parts: size(ceilDivide(extent, stretch[axis])),
    }));
    const tasks = sizeOf(partsOf(merged, stretch));
    writer.launches.push(
      launchOf(mergeLists, { from, to, axes }, launchOptions('top_k_merge', tasks, schedule, target)),
    );
  }
}

export function topKRecipes(step: TopKStep, target: CpuTarget): Iterable<Recipe> {
  const selection = { ...step, dtype: step.inputs[0].dtype, source: 1, output: 0 };
  return recipesOf<TopKSchedule>(step, target, [
    {
      name: 'topK',
      initial: { ...DEFAULT_SHARING, floor: prefersFloor(selection) },
      choices: { floor: canFloor(selection) ? [true, false] : [], ...sharingChoices(step.rows * step.length, target) },
      write: (writer, schedule) => writeSelection(writer, selection, schedule),
    },
  ]);
}

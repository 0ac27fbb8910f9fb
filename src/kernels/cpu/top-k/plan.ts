/**
 * Top-k by selection. Each task keeps the best of a chunk of a row in a heap; chunks' lists are then merged in pairs.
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
import { type ChunkFloorSpec, GROUP_VECTORS, type RowFloorSpec, SAMPLE_PER_WINNER } from './floors.ts';
import { type ListsSpec, mergeLists, type SelectSpec, selectBest } from './kernels.ts';
import type { ShortlistSpec } from './shortlist.ts';

interface Selection extends Pick<TopKStep, 'rows' | 'length' | 'k' | 'largest'> {
  readonly dtype: DType;
  /** Positions among the program's buffers. */
  readonly source: number;
  readonly output: number;
}

type TopKSchedule = Sharing & { readonly floor: 'none' | 'chunk' | 'row' };

/** One level of a heap, or one step of a merge. */
const STEP_CYCLES = 15;
/** Bounds a task on rising data, where every element enters the heap, to about a millisecond. */
const MAX_HEAP_STEPS = 2 ** 18;
/** Testing one element in a vector, and the mispredicted branches that lead one to the heap. */
const SCAN_CYCLES = 0.25;
const OFFER_CYCLES = 100;
/** A chunk's floor costs k² comparisons, and a row's costs more launches. */
const MAX_CHUNK_FLOOR_K = 256;
const MIN_ROW_FLOOR_K = 64;
/**
 * Where much of a row is wanted, this is a merge sort. Shorter runs keep heaps in the first cache, but add launches.
 */
const SORTED_CHUNK = 1024;
const GROUPS_PER_WINNER = 2;
/** Of distinct values in random order, about 1.4 for each winner reach the floor. */
const LISTED_PER_WINNER = 2;
/** Smaller groups would exclude too little to repay a second selection. */
const MIN_GROUP = 4;

/** Behind a floor, only contrived data sends most elements to the heap, so chunks may be longer. */
function chunkLimit(k: number, hasFloor: boolean): number {
  return ((hasFloor ? 2 : 1) * MAX_HEAP_STEPS) / (2 + Math.log2(k));
}

/** Of n elements in random order, about k ln(n / k) displace another from a heap of k. */
function displacementCycles(k: number, length: number): number {
  return k * Math.log(length / k) * (OFFER_CYCLES + STEP_CYCLES * Math.log2(k));
}

function canFloor({ length, k }: Selection): boolean {
  return length >= Math.max(TILE_GRANULE, MIN_GROUP * GROUPS_PER_WINNER * k);
}

/** The floors that apply, the best first. */
function floorsOf(selection: Selection): TopKSchedule['floor'][] {
  const { length, k } = selection;
  if (!canFloor(selection)) return ['none'];
  if (k > MAX_CHUNK_FLOOR_K) return ['row'];
  return k >= MIN_ROW_FLOOR_K && length > chunkLimit(k, true) ? ['row', 'chunk'] : ['chunk', 'none'];
}

function chunkFloorOf(writer: ProgramWriter, { k, dtype }: Selection, lanes: number, threads: number): ChunkFloorSpec {
  const groups = roundUp(GROUPS_PER_WINNER * k, GROUP_VECTORS * lanes);
  const [type, pitch] = [REGISTER_TYPE[dtype], groups + TILE_GRANULE];
  return {
    keys: buffer(writer.allocate(threads * pitch * BYTES[type]), type, true),
    groups: size(groups),
    pitch: size(pitch),
  };
}

function writeRowFloor(writer: ProgramWriter, selection: Selection): RowFloorSpec {
  const { rows, length, k, largest, dtype, source } = selection;
  const groups = GROUPS_PER_WINNER * k;
  const members = Math.floor(length / groups);
  const values = writer.allocate(rows * groups * BYTES[dtype]);
  const best = writer.allocate(rows * k * BYTES.i32);

  const formula: Formula = [
    { kind: 'load', dtype, input: source - 1, strides: [length, 1, groups], offset: 0 },
    { kind: 'reduce', dtype, op: largest ? 'max' : 'min', args: [0] },
  ];
  const outer = [rows, groups];
  writeReduction(writer, { kind: 'reduce', outer, inner: [members], formula, perElement: false, output: values });
  writeSelection(
    writer,
    { ...selection, length: groups, source: values, output: best },
    { ...DEFAULT_SHARING, floor: 'none' },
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

function shortlistOf(writer: ProgramWriter, selection: Selection, lanes: number, threads: number): ShortlistSpec {
  const { length, k, dtype, largest } = selection;
  const most = Math.max(LISTED_PER_WINNER * k, TILE_GRANULE);
  const pitch = roundUp(Math.max(most + lanes, length / lanes + 1), TILE_GRANULE);
  const numbers = buffer(writer.allocate(threads * pitch * BYTES.i32), 'i32', true);
  const entries = allocateEntries(writer, dtype, threads * pitch);
  return { ...entries, numbers, most: size(most), pitch: size(pitch), lanes, largest };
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
  const rowFloor = schedule.floor === 'row' ? writeRowFloor(writer, selection) : undefined;
  const lanes = target.vectorBytes / BYTES[REGISTER_TYPE[dtype]];
  const shape = [rows, length];
  const limit = canFloor(selection) ? chunkLimit(k, schedule.floor !== 'none') : SORTED_CHUNK * schedule.task;
  const [, chunk] = growTile(shape, [1], limit, [1, TILE_GRANULE]);
  const kept = Math.min(k, chunk);
  const heapCycles = displacementCycles(kept, Math.E * chunk);
  const tile = growTile(shape, [0], pointsPerTask(SCAN_CYCLES + heapCycles / chunk, schedule), [1, chunk]);
  const parts = partsOf(shape, tile);
  const options = launchOptions('top_k_select', sizeOf(parts), schedule, target);
  const pitch = kept + TILE_GRANULE;
  const rounds = roundsOf(writer, selection, parts[1], chunk);
  // A floor from just a sample of the row lets too many through.
  const isListed = schedule.floor === 'chunk' && parts[1] === 1 && length <= k * SAMPLE_PER_WINNER;
  const spec: SelectSpec = {
    source: buffer(selection.source, ELEMENT_TYPE[dtype]),
    dtype,
    largest,
    axes: axisSpecs(shape, tile),
    lanes,
    heaps: { ...allocateEntries(writer, dtype, options.threads * pitch), pitch: size(pitch) },
    lists: rounds[0],
    rowFloor,
    chunkFloor: schedule.floor === 'chunk' ? chunkFloorOf(writer, selection, lanes, options.threads) : undefined,
    shortlist: isListed ? shortlistOf(writer, selection, lanes, options.threads) : undefined,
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
  const floors = floorsOf(selection);
  return recipesOf<TopKSchedule>(step, target, [
    {
      name: 'topK',
      initial: { ...DEFAULT_SHARING, floor: floors[0] },
      choices: { floor: floors, ...sharingChoices(step.rows * step.length, target) },
      write: (writer, schedule) => writeSelection(writer, selection, schedule),
    },
  ]);
}

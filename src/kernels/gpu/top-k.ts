/** Selects in rounds: each chunk of a row keeps only its own best k, until one list is left. */
import { BYTES } from '../../core/dtype.ts';
import { ceilDivide } from '../../core/shape.ts';
import type { TopKStep } from '../../graph/step.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import { buffer, inputBuffer, size } from '../launch.ts';
import type { Launch, Program, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import { ceilPowerOfTwo, type Grid, gpuLaunch, occupancyOf, residentThreads, usualWorkgroup } from './grid.ts';
import { mergeKernel, type SelectionSpec, sortKernel, tournamentKernel } from './top-k-kernels.ts';

/** A tournament has k rounds, so past this k a sort is sooner. */
const MAX_TOURNAMENT_K = 32;
const TOURNAMENT_TEAM = 32;
/** Entries that a workgroup sorts: 12 KiB of shared memory at the most. */
const SORTED_ENTRIES = 1024;
/** A round of chunks must shrink a row this many times, or merging is sooner. */
const MIN_SHRINK = 4;
const BASE_REGISTERS = 24;

/** `held` is the entries that each thread brings to a tournament, or 0 to sort. */
function selectionProgram(step: TopKStep, held: number, target: GpuTarget): Program {
  const { rows, length, k, largest } = step;
  const { dtype } = step.inputs[0];
  const workgroupSize = usualWorkgroup(target);
  const gridOf = (name: string, threads: number): Grid => ({
    name,
    target,
    workgroupSize,
    groups: ceilDivide(threads, workgroupSize),
  });
  const launches: Launch[] = [];
  const scratch: number[] = [];
  let [lists, kept] = [length, 1];

  /** Rounds write to two scratch buffers in turn, and the last to the output. */
  const advance = (nextLists: number, nextKept: number): SelectionSpec => {
    const round = launches.length;
    const from = round === 0 ? undefined : buffer(1 + step.inputs.length + ((round - 1) % 2), 'i32');
    const to = buffer(nextLists === 1 ? 0 : 1 + step.inputs.length + (round % 2), 'i32', true);
    if (nextLists > 1) scratch[round % 2] = Math.max(scratch[round % 2] ?? 0, rows * nextLists * nextKept * BYTES.i32);
    const count = size(lists * kept);
    [lists, kept] = [nextLists, nextKept];
    const sizes = { length: size(length), count, lists: size(lists), kept: size(kept), total: size(rows * lists) };
    return { dtype, largest, values: inputBuffer(0, dtype), from, to, ...sizes };
  };

  do {
    const count = lists * kept;
    const chunk = Math.min(ceilPowerOfTwo(count), held > 0 ? held * TOURNAMENT_TEAM : SORTED_ENTRIES);
    if (launches.length > 0 && count > chunk && kept * MIN_SHRINK > chunk) {
      const merged = { run: size(kept), probes: size(Math.ceil(Math.log2(kept + 1))) };
      const threads = 2 * kept * rows * ceilDivide(lists, 2);
      const spec = { ...advance(ceilDivide(lists, 2), Math.min(k, 2 * kept)), ...merged };
      launches.push(gpuLaunch(mergeKernel, spec, gridOf('mergeLists', threads)));
      continue;
    }
    const spec = advance(ceilDivide(count, chunk), Math.min(k, chunk));
    if (held > 0) {
      const each = Math.min(held, chunk);
      const shape = { team: chunk / each, held: each, depth: Math.min(each, ceilPowerOfTwo(k)) };
      launches.push(
        gpuLaunch(tournamentKernel, { ...spec, ...shape }, gridOf('tournament', rows * lists * shape.team)),
      );
    } else {
      const threads = (rows * lists * chunk * workgroupSize) / SORTED_ENTRIES;
      launches.push(gpuLaunch(sortKernel, { ...spec, chunk, held: SORTED_ENTRIES }, gridOf('sortChunks', threads)));
    }
  } while (lists > 1);
  return { launches, forms: [], scratch };
}

export function* topKRecipes(step: TopKStep, target: GpuTarget): Generator<Recipe> {
  const entryBytes = BYTES[REGISTER_TYPE[step.inputs[0].dtype]] + BYTES.i32;
  const workgroupSize = usualWorkgroup(target);
  const plentiful = step.rows * step.length > 8 * residentThreads(target);
  const choices = plentiful ? [32, 16, 8, 0] : [16, 8, 32, 0];
  for (const held of step.k <= MAX_TOURNAMENT_K ? choices : [0]) {
    const sharedBytes =
      entryBytes * (held === 0 ? SORTED_ENTRIES : target.subgroupSize < TOURNAMENT_TEAM ? workgroupSize : 0);
    const occupancy = occupancyOf(target, {
      workgroupSize,
      registers: BASE_REGISTERS + (held * entryBytes) / 4,
      sharedBytes,
    });
    if (occupancy === 0) continue;
    const program = (): Program => selectionProgram(step, held, target);
    yield held > 0
      ? { family: 'topK.tournament', schedule: { held }, occupancy, program }
      : { family: 'topK.sort', schedule: {}, occupancy, program };
  }
}

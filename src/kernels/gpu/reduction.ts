/** Schedules for reductions. When rows are few, workgroups share them, and a second launch combines what they found. */
import { BYTES, type DType } from '../../core/dtype.ts';
import { contiguous } from '../../core/layout.ts';
import { ceilDivide, type Shape, sizeOf } from '../../core/shape.ts';
import type { Formula, Term, View } from '../../graph/step.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import { buffer } from '../launch.ts';
import type { Launch, Program, Recipe } from '../program.ts';
import { tracksPosition } from '../reducer.ts';
import type { GpuTarget } from '../target.ts';
import {
  ceilPowerOfTwo,
  type Footprint,
  floorPowerOfTwo,
  occupancyOf,
  range,
  residentThreads,
  usualWorkgroup,
} from './grid.ts';
import {
  type Arrangement,
  arrange,
  extentOf,
  needsPeeling,
  type Reduction,
  type ReductionSchedule,
  reductionLaunch,
  teamOf,
} from './reduction-plan.ts';
import { overAxes, substitute, withAnchor } from './rewrite.ts';
import { alternate, around } from './search.ts';
import { RESIDENT_VECTORS } from './sweep.ts';
import { teamSharedBytes } from './team.ts';

type ReduceTerm = Extract<Term, { kind: 'reduce' }>;

const BASE_REGISTERS = 24;
/** Neighbouring threads should read at least this many together, or memory transactions are partly wasted. */
const MIN_RUN_ELEMENTS = 32;
/** Vectors per thread when there is work for the whole device: more spreads the cost of combining. */
const VECTORS_PER_THREAD = 16;
/** Turns of its loop, each a wait for memory, that a thread takes before a second launch would be sooner. */
const MAX_UNSPLIT_TURNS = 8;
/** Registers of a row that one thread holds, by choice and at most. */
const [USUAL_HELD, MAX_HELD] = [16, 32];
const MAX_BLOCK = 8;
const MAX_UNROLL = 8;
/** Fewer threads than this along a row would each touch a different line of memory. */
const MIN_TEAM = 8;

function reducesOf({ formula }: Reduction): ReduceTerm[] {
  return formula.filter((term) => term.kind === 'reduce');
}

/** Only one reduce term, read in one pass, can be left in parts. */
function readsOnce(reduction: Reduction): boolean {
  return !reduction.perElement && reducesOf(reduction).length === 1;
}

function wordsOf({ formula }: Reduction): number {
  return formula.some(({ dtype }) => dtype === 'f64') ? 2 : 1;
}

function footprintOf(arrangement: Arrangement, schedule: ReductionSchedule, target: GpuTarget): Footprint {
  const { reduction, across } = arrangement;
  const { workgroup, lanes, unroll, block } = schedule;
  const reduces = reducesOf(reduction);
  const types = new Set(reduces.map(({ args }) => REGISTER_TYPE[reduction.formula[args[0]].dtype]));
  const positionBytes = reduces.some(({ op }) => tracksPosition(op)) ? 4 : 0;
  const resultBytes = [...types].reduce((bytes, type) => bytes + BYTES[type], positionBytes);
  const results = block * (across ? lanes : 1);
  return {
    workgroupSize: workgroup,
    registers: BASE_REGISTERS + wordsOf(reduction) * (lanes * unroll + results),
    sharedBytes: teamSharedBytes(target, workgroup, teamOf(arrangement, schedule), results, resultBytes),
  };
}

/** Across, how many neighbouring threads should take different rows. */
function spanOf({ reduction }: Arrangement, lanes: number, items: number, plentiful: boolean): number {
  // Elements are written along a row, so then a subgroup needs several members of each team too.
  const span = reduction.perElement ? Math.min(8, 16 / lanes) : plentiful ? 32 : MIN_RUN_ELEMENTS / Math.min(4, lanes);
  return Math.min(span, ceilPowerOfTwo(items));
}

/** Along, the team that neither scatters its reads nor spends its time combining. */
function teamFor(vectors: number): number {
  const sizes = [Math.min(MIN_TEAM, vectors / 2), Math.min(2 * MIN_TEAM, vectors / 4), vectors / VECTORS_PER_THREAD];
  return floorPowerOfTwo(Math.max(...sizes));
}

function streamingGuess(arrangement: Arrangement, target: GpuTarget, maySplit: boolean): ReductionSchedule {
  const { reduction, across, lanes, lengths, sharesLeader } = arrangement;
  const wanted = residentThreads(target);
  const plentiful = sizeOf(lengths) / lanes > wanted * VECTORS_PER_THREAD;
  const sharing = sharesLeader ? MAX_BLOCK : plentiful && !needsPeeling(arrangement, lanes) ? 2 : 1;
  const block = Math.min(sharing, ceilPowerOfTwo(lengths[1]));
  const { vectors, items } = extentOf(arrangement, lanes, block);

  // The largest teams leave the fewest rows in flight, which then stay in the cache from one pass to the next.
  const rereads = !readsOnce(reduction) && vectors >= 4 * target.maxWorkgroupSize;
  const workgroup = rereads ? floorPowerOfTwo(target.maxWorkgroupSize) : usualWorkgroup(target);
  const inFlight = rereads ? MAX_HELD / wordsOf(reduction) : USUAL_HELD;
  const deepest = block > 2 ? 2 : Math.min(MAX_UNROLL, Math.max(2, inFlight / lanes));
  const enough = ceilPowerOfTwo(vectors / deepest);
  const filling =
    rereads || (across && reduction.perElement) ? enough : Math.min(ceilPowerOfTwo(wanted / items), enough);
  const team = across
    ? Math.min(filling, workgroup / spanOf(arrangement, lanes, items, plentiful))
    : Math.min(workgroup, Math.max(filling, teamFor(vectors)));
  const unroll = Math.min(deepest, ceilPowerOfTwo(vectors / team));

  const turns = vectors / (team * unroll);
  const threads = ceilDivide(items, workgroup / team) * workgroup;
  const splitting = maySplit && turns > MAX_UNSPLIT_TURNS && threads < wanted / 2;
  const splits = splitting ? Math.min(ceilPowerOfTwo(wanted / threads), floorPowerOfTwo(turns / 2)) : 1;
  return { workgroup, team, lanes, unroll, block, splits, resident: false };
}

function* streamingSchedules(
  arrangement: Arrangement,
  target: GpuTarget,
  maySplit: boolean,
): Generator<ReductionSchedule> {
  const guess = streamingGuess(arrangement, target, maySplit);
  const { across, lengths, sharesLeader } = arrangement;
  const near = (value: number): number[] => [value * 2, value / 2, value * 4, value / 4].filter((next) => next >= 1);
  const options = {
    team: near(guess.team),
    splits: maySplit ? near(guess.splits) : [],
    unroll: near(guess.unroll).slice(0, 2),
    block: near(guess.block).slice(0, 2),
    workgroup: [512, 128, 256],
    lanes: across && guess.lanes > 1 ? [guess.lanes / 2] : [],
  };
  for (const schedule of around(guess, options)) {
    const { workgroup, team, lanes, unroll, block, splits } = schedule;
    const { vectors } = extentOf(arrangement, lanes, block);
    const idles =
      team * unroll * splits > ceilPowerOfTwo(vectors) || block > Math.min(MAX_BLOCK, ceilPowerOfTwo(lengths[1]));
    // Rows that start at different alignments cannot share a loop.
    const misaligned = block > 1 && !sharesLeader && needsPeeling(arrangement, lanes);
    if (schedule === guess || (team <= workgroup && unroll * lanes <= MAX_HELD && !idles && !misaligned))
      yield schedule;
  }
}

/** Schedules that hold each row in a team's registers, and so read it once. */
function residentSchedules(arrangement: Arrangement, target: GpuTarget): ReductionSchedule[] {
  const { across, evenLanes, reduction } = arrangement;
  const lanes = across ? Math.min(evenLanes, 4) : evenLanes;
  const { vectors, items } = extentOf(arrangement, lanes, 1);
  const perVector = lanes * wordsOf(reduction);
  const span = across ? spanOf(arrangement, lanes, items, false) : 1;
  const ideal = Math.max(
    1,
    Math.min(USUAL_HELD / perVector / (across ? 2 : 1), (items * vectors) / residentThreads(target)),
  );
  const coalesced = across ? 1 : Math.min(MIN_TEAM, floorPowerOfTwo(vectors));
  const usual = usualWorkgroup(target);
  // A team within one subgroup needs no barrier, and the largest workgroups leave a unit nothing to overlap with.
  const distance = ({ unroll, team, workgroup }: ReductionSchedule): number =>
    Math.abs(Math.log2(unroll / ideal)) +
    (ideal * perVector === USUAL_HELD && !across && team > target.subgroupSize ? 1.1 : 0) +
    (workgroup > 2 * usual ? 1.1 : 0);
  return range(Math.log2(ceilPowerOfTwo(vectors)) + 1)
    .map((power) => 2 ** power)
    .filter((team) => team >= coalesced && ceilDivide(vectors, team) * perVector <= 2 * MAX_HELD)
    .flatMap((team) => {
      const sizes = new Set((across ? [64] : [usual / 2, usual]).map((least) => Math.max(team * span, least)));
      const unroll = RESIDENT_VECTORS.find((count) => count * team >= vectors) as number;
      return [...sizes].map((workgroup) => ({ workgroup, team, lanes, unroll, block: 1, splits: 1, resident: true }));
    })
    .sort((a, b) => distance(a) - distance(b));
}

function* legal(
  arrangement: Arrangement,
  schedules: Iterable<ReductionSchedule>,
  target: GpuTarget,
): Generator<{ schedule: ReductionSchedule; occupancy: number }> {
  for (const schedule of schedules) {
    const occupancy = occupancyOf(target, footprintOf(arrangement, schedule, target));
    if (occupancy > 0) yield { schedule, occupancy };
  }
}

/** One launch, by the default schedule, that writes no partial results. */
export function unsplitLaunch(reduction: Reduction, target: GpuTarget): Launch {
  const arrangement = arrange(reduction);
  const [{ schedule }] = legal(arrangement, streamingSchedules(arrangement, target, false), target);
  return reductionLaunch(arrangement, schedule, target);
}

/** The buffer at `position` holds [splits, ...shape]; this views it over [...shape, splits]. */
function partialsView(position: number, shape: Shape): View {
  return { input: position - 1, strides: [...contiguous(shape).strides, sizeOf(shape)], offset: 0 };
}

/** Adds up [splits, ...shape] partial products of `dtype`, from the buffer at `position`, and applies the epilogue. */
export function sumPartials(
  partials: { position: number; dtype: DType; splits: number; shape: Shape },
  epilogue: Formula,
  target: GpuTarget,
): Launch {
  const { position, dtype, splits, shape } = partials;
  const formula = withAnchor(epilogue, range(shape.length + 1), [
    { kind: 'load', dtype, ...partialsView(position, shape) },
    { kind: 'reduce', op: 'sum', args: [0], dtype },
  ]);
  return unsplitLaunch({ outer: shape, inner: [splits], formula, perElement: false }, target);
}

function programOf(
  arrangement: Arrangement,
  schedule: ReductionSchedule,
  scratchAt: number,
  target: GpuTarget,
): Program {
  if (schedule.splits === 1)
    return { launches: [reductionLaunch(arrangement, schedule, target)], forms: [], scratch: [] };
  const { outer, formula } = arrangement.reduction;
  const [term] = reducesOf(arrangement.reduction);
  const dtype = REGISTER_TYPE[formula[term.args[0]].dtype];
  const types = tracksPosition(term.op) ? [dtype, 'i32' as const] : [dtype];
  const partials = types.map((type, part) => buffer(scratchAt + part, type, true));
  const rest = substitute(overAxes(formula, [...range(outer.length), -1]), formula.indexOf(term), [
    { kind: 'load', dtype, ...partialsView(scratchAt, outer) },
    { ...term, args: [0] },
  ]);
  const positions = partialsView(scratchAt + 1, outer);
  const finish = unsplitLaunch(
    { outer, inner: [schedule.splits], formula: rest, perElement: false, positions },
    target,
  );
  return {
    launches: [reductionLaunch(arrangement, schedule, target, partials), finish],
    forms: [],
    scratch: types.map((type) => schedule.splits * sizeOf(outer) * BYTES[type]),
  };
}

/** `inputs` is how many the step has. Families are named `name.along`, `name.across` and `name.resident`. */
export function* reductionRecipes(
  name: string,
  reduction: Reduction,
  inputs: number,
  target: GpuTarget,
): Generator<Recipe> {
  const arrangement = arrange(reduction);
  const once = readsOnce(reduction);
  // A split binds the output that it does not write, and up to two buffers of partial results.
  const maySplit = once && inputs + 3 <= target.maxBuffersPerKernel;
  const resident = legal(arrangement, once ? [] : residentSchedules(arrangement, target), target);
  const streaming = legal(arrangement, streamingSchedules(arrangement, target, maySplit), target);
  for (const { schedule, occupancy } of alternate(resident, streaming)) {
    const family = `${name}.${schedule.resident ? 'resident' : arrangement.across ? 'across' : 'along'}`;
    yield { family, schedule, occupancy, program: () => programOf(arrangement, schedule, 1 + inputs, target) };
  }
}

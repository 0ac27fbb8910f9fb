/** Arranges a reduction's axes to follow memory, and writes its launch for a schedule. */
import { BYTES, isFloat } from '../../core/dtype.ts';
import { collapseAxes, contiguous, type Layout } from '../../core/layout.ts';
import { ceilDivide, roundUp, type Shape, sizeOf } from '../../core/shape.ts';
import type { Formula, Term, View } from '../../graph/step.ts';
import { type BufferSlot, fixed, inputBuffer, size } from '../launch.ts';
import type { Launch } from '../program.ts';
import { tracksPosition } from '../reducer.ts';
import type { GpuTarget } from '../target.ts';
import { epilogueSpec } from './epilogue.ts';
import { alignmentOf, gpuLaunch, range, VECTOR_BYTES, wholeOrSingle } from './grid.ts';
import { INNER, OUTER, type ReductionSpec, reductionKernel } from './reduction-kernel.ts';
import { bytesRead, closestAxis, loadsOf, overAxes, pickAxes } from './rewrite.ts';
import { Domain } from './site.ts';
import { SUM_BLOCK } from './sweep.ts';
import type { TeamShape } from './team.ts';

/** In shorter rows, the elements at the unaligned ends cost more than vectors save. */
const MIN_PEELED_LENGTH = 256;
/** Across rows every lane has a running result, and more of them would crowd the registers. */
const MAX_LANES_ACROSS = 8;

/** As a `ReduceStep`, but its axes need not be collapsed. */
export interface Reduction {
  readonly outer: Shape;
  readonly inner: Shape;
  readonly formula: Formula;
  readonly perElement: boolean;
  /** The reduced term is a product's, and may be fused with its addition. */
  readonly fused?: boolean;
  /** Positions that an earlier launch found, to use in place of counting. */
  readonly positions?: View;
  /** Where the result goes, if not to the step's output. */
  readonly into?: BufferSlot;
}

export interface Arrangement {
  readonly reduction: Reduction;
  /** The reduction's axes, by dimension of the kernel. */
  readonly axes: readonly (readonly number[])[];
  /** Sizes of the dimensions: [outer, block, inner]. */
  readonly lengths: readonly number[];
  /** The largest view that is read along the rows. */
  readonly leader: Layout;
  readonly across: boolean;
  /** Whether the block's positions share the leader, and not just smaller views. */
  readonly sharesLeader: boolean;
  /** The widest useful vector. */
  readonly lanes: number;
  /** The widest vector that divides the rows, or the outer dimension when across. */
  readonly evenLanes: number;
}

export type ReductionSchedule = {
  workgroup: number;
  /** Threads that share a row. */
  team: number;
  lanes: number;
  unroll: number;
  /** Rows that one team serves at once. */
  block: number;
  /** Workgroups that share a row. */
  splits: number;
  resident: boolean;
};

function isReduce({ kind }: Term): boolean {
  return kind === 'reduce';
}

export function arrange(reduction: Reduction): Arrangement {
  const { outer, inner, formula, perElement } = reduction;
  const shape = [...outer, ...inner];
  const axes = range(shape.length).filter((axis) => shape[axis] > 1);
  const innerAxes = axes.filter((axis) => axis >= outer.length);
  const outerAxes = axes.filter((axis) => axis < outer.length);
  const swept = loadsOf(formula)
    .filter(({ strides }) => innerAxes.some((axis) => strides[axis] !== 0))
    .sort((a, b) => bytesRead(b, shape) - bytesRead(a, shape));
  const leader = swept[0] ?? contiguous(shape);
  const closest = closestAxis(leader, shape);
  const across = closest >= 0 && closest < outer.length;

  const shares = ({ strides }: Layout, axis: number): boolean => strides[axis] === 0;
  const single = !perElement && formula.filter(isReduce).length === 1 && swept.length > 1;
  const leaderAxis = single ? outerAxes.findLast((axis) => shares(leader, axis)) : undefined;
  const otherAxis = single && !across ? outerAxes.findLast((axis) => shares(swept[1], axis)) : undefined;
  const blockAxis = leaderAxis ?? otherAxis;

  const byStride = (a: number, b: number): number => Math.abs(leader.strides[b]) - Math.abs(leader.strides[a]);
  const rest = outerAxes.filter((axis) => axis !== blockAxis);
  const ordered = [
    across ? rest.sort(byStride) : rest,
    blockAxis === undefined ? [] : [blockAxis],
    innerAxes.sort(byStride),
  ];

  const vectorAxes = ordered[across ? OUTER : INNER];
  const run = collapseAxes(
    vectorAxes.map((axis) => shape[axis]),
    [pickAxes(leader, vectorAxes).strides],
  );
  const moved = perElement ? [...swept, formula[formula.length - 1]] : swept;
  const fitting = VECTOR_BYTES / Math.max(moved.length > 0 ? 1 : 4, ...moved.map(({ dtype }) => BYTES[dtype]));
  const widest = run.strideLists[0].at(-1) !== 1 ? 1 : across ? Math.min(fitting, MAX_LANES_ACROSS) : fitting;
  // Narrow elements need whatever width they can get.
  const evenLanes = (widest > 4 ? alignmentOf : wholeOrSingle)(widest, run.shape.slice(-1));
  const peelable = !across && innerAxes.length === 1 && sizeOf(inner) >= MIN_PEELED_LENGTH && leader.offset >= 0;
  return {
    reduction,
    axes: ordered,
    lengths: ordered.map((list) => sizeOf(list.map((axis) => shape[axis]))),
    leader,
    across,
    sharesLeader: leaderAxis !== undefined,
    lanes: peelable ? widest : evenLanes,
    evenLanes,
  };
}

/** Whether rows start or end inside a vector of the leader, so that their edges go one element at a time. */
export function needsPeeling({ across, axes, lengths, leader }: Arrangement, lanes: number): boolean {
  if (across || axes[INNER].length !== 1 || lengths[INNER] < MIN_PEELED_LENGTH) return false;
  const starts = axes.slice(0, INNER).flatMap((list) => pickAxes(leader, list).strides);
  return alignmentOf(lanes, [lengths[INNER], leader.offset, ...starts]) < lanes;
}

/** The vectors in a row, and the teams that the rows need. */
export function extentOf(
  { across, lengths }: Arrangement,
  lanes: number,
  block: number,
): { vectors: number; items: number } {
  const [outer, blocked, inner] = lengths;
  const blocks = ceilDivide(blocked, block);
  return across
    ? { vectors: inner, items: (outer / lanes) * blocks }
    : { vectors: Math.floor(inner / lanes), items: outer * blocks };
}

export function teamOf({ across }: Arrangement, { workgroup, team }: ReductionSchedule): TeamShape {
  return { size: team, spacing: across ? workgroup / team : 1 };
}

/** With `splits`, each part of the partial results goes to one of `partials`, as [splits, ...outer]. */
export function reductionLaunch(
  arrangement: Arrangement,
  schedule: ReductionSchedule,
  target: GpuTarget,
  partials: readonly BufferSlot[] = [],
): Launch {
  const { reduction, axes, lengths, across } = arrangement;
  const { outer, inner, formula, perElement, fused = false } = reduction;
  const { workgroup, team, lanes, unroll, block, splits, resident } = schedule;
  const shape = [...outer, ...inner];
  const order = axes.flat();
  const domain = new Domain(axes.map((list) => list.map((axis) => shape[axis])));
  const leader = pickAxes(arrangement.leader, order);
  const peels = !resident && needsPeeling(arrangement, lanes);
  const access = { along: across ? OUTER : INNER, lanes, alignedTo: peels ? leader : undefined };
  const written = pickAxes(contiguous(perElement ? shape : outer), order);

  const { vectors, items } = extentOf(arrangement, lanes, block);
  const groups = ceilDivide(items, workgroup / team);
  const chunk = roundUp(ceilDivide(vectors, splits), team * unroll);
  const sumsFloats = formula.some((term) => term.kind === 'reduce' && term.op === 'sum' && isFloat(term.dtype));
  let levels = 1;
  while (sumsFloats && !resident && chunk > team * SUM_BLOCK ** levels) levels++;

  const counted = { strides: [...outer.map(() => 0), ...contiguous(inner).strides], offset: 0 };
  const stored = reduction.positions && inputBuffer(reduction.positions.input, 'i32');
  const tracks = formula.some((term) => term.kind === 'reduce' && tracksPosition(term.op));
  const partsDomain = new Domain(domain.dimensions.with(INNER, [splits]));
  const partsLayout = {
    strides: [...pickAxes(contiguous(outer), axes.slice(0, INNER).flat()).strides, sizeOf(outer)],
    offset: 0,
  };
  const partsAccess = { along: OUTER, lanes: across ? lanes : 1 };

  const spec: ReductionSpec = {
    epilogue: epilogueSpec(overAxes(formula, order), domain, access, written, reduction.into),
    perElement,
    fused,
    team: teamOf(arrangement, schedule),
    sweep: {
      length: size(lengths[INNER]),
      lanes: across ? 1 : lanes,
      unroll,
      resident,
      levels,
      chunk: splits > 1 ? size(chunk) : undefined,
    },
    outer: { vectors: size(lengths[OUTER] / partsAccess.lanes), lanes: partsAccess.lanes },
    block: { length: lengths[1] === 1 ? fixed(1) : size(lengths[1]), count: block },
    items: size(items),
    peeled: peels ? domain.site(leader, undefined, access) : undefined,
    positions: tracks ? domain.site(pickAxes(reduction.positions ?? counted, order), stored, access) : undefined,
    inOrder: tracks && across && !stored && axes[INNER].length === 1 && formula.filter(isReduce).length === 1,
    split:
      splits > 1
        ? {
            groups: size(groups),
            partials: partials.map((memory) => partsDomain.site(partsLayout, memory, partsAccess)),
          }
        : undefined,
  };
  return gpuLaunch(reductionKernel, spec, {
    name: 'reduction',
    target,
    workgroupSize: workgroup,
    groups: groups * splits,
  });
}

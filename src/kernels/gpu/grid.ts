/** Launches a GPU generator as a flat list of one-dimensional workgroups, within the target's limits. */
import { ceilDivide } from '../../core/shape.ts';
import type { Builder } from '../../ir/builder.ts';
import type { Value } from '../../ir/value.ts';
import { type Bound, launchOf, size } from '../launch.ts';
import type { Launch } from '../program.ts';
import type { GpuTarget } from '../target.ts';

/** The most bytes that one thread moves in one access. */
export const VECTOR_BYTES = 16;
/** More workgroups than this on one compute unit are not scheduled together. */
const MAX_RESIDENT_GROUPS = 32;

/** Where one thread of a kernel stands. */
export interface Thread {
  readonly builder: Builder;
  readonly target: GpuTarget;
  readonly workgroupSize: number;
  /** Its position in its workgroup. */
  readonly id: Value;
  /** Its workgroup's position in the launch. */
  readonly group: Value;
}

export interface Grid {
  /** Names the kernel. No two generators may share one. */
  readonly name: string;
  readonly target: GpuTarget;
  readonly workgroupSize: number;
  readonly groups: number;
  /** As in `Kernel`. It must follow from the spec and the target. */
  readonly residentGroups?: number;
}

/** As `launchOf`. Workgroups past the limit along x continue along y and z, which the generator never sees. */
export function gpuLaunch<Spec>(
  generate: (thread: Thread, spec: Bound<Spec>) => void,
  spec: Spec,
  { name, target, workgroupSize, groups, residentGroups }: Grid,
): Launch {
  const [maxX, maxY] = target.maxGroups;
  const z = ceilDivide(groups, maxX * maxY);
  const y = ceilDivide(groups, maxX * z);
  const x = ceilDivide(groups, y * z);
  const folded = x === groups ? undefined : { x: size(x), y: size(y), groups: size(groups) };
  const whole = { spec, folded };
  const generateWhole = (builder: Builder, bound: Bound<typeof whole>): void => {
    const id = builder.builtin('thread');
    const run = (group: Value): void => generate({ builder, target, workgroupSize, id, group }, bound.spec);
    const first = builder.builtin('groupX');
    if (!bound.folded) {
      run(first);
      return;
    }
    const row = builder.builtin('groupZ').mul(bound.folded.y).add(builder.builtin('groupY'));
    const group = row.mul(bound.folded.x).add(first);
    builder.branch(group.lt(bound.folded.groups), () => run(group));
  };
  const launch = launchOf(generateWhole, whole, { name, dialect: target, groups: [x, y, z], workgroupSize });
  return { ...launch, build: () => ({ ...launch.build(), residentGroups }) };
}

/** What one workgroup takes of a compute unit. */
export interface Footprint {
  readonly workgroupSize: number;
  /** Estimated, per thread. */
  readonly registers: number;
  readonly sharedBytes: number;
}

/** Workgroups that one compute unit holds at once; 0 when one is over a limit. */
export function residentGroups(target: GpuTarget, { workgroupSize, registers, sharedBytes }: Footprint): number {
  if (workgroupSize > target.maxWorkgroupSize || sharedBytes > target.sharedBytesPerWorkgroup) return 0;
  const byThreads = target.maxThreadsPerUnit / workgroupSize;
  const byRegisters = target.registersPerUnit / (registers * workgroupSize);
  const byShared = sharedBytes > 0 ? target.sharedBytesPerUnit / sharedBytes : Infinity;
  return Math.floor(Math.min(byThreads, byRegisters, byShared, MAX_RESIDENT_GROUPS));
}

export function occupancyOf(target: GpuTarget, footprint: Footprint): number {
  return (residentGroups(target, footprint) * footprint.workgroupSize) / target.maxThreadsPerUnit;
}

export function range(length: number): number[] {
  return Array.from({ length }, (_, position) => position);
}

/** The least power of two that is not below `value`. */
export function ceilPowerOfTwo(value: number): number {
  return value <= 1 ? 1 : 2 ** Math.ceil(Math.log2(value));
}

/** The greatest power of two that is not above `value`, and at least 1. */
export function floorPowerOfTwo(value: number): number {
  return value <= 1 ? 1 : 2 ** Math.floor(Math.log2(value));
}

/** The greatest power of two, up to the power of two `limit`, that divides every value. */
export function alignmentOf(limit: number, values: readonly number[]): number {
  let alignment = limit;
  for (const value of values) while (value % alignment !== 0) alignment /= 2;
  return alignment;
}

/** `lanes` where it divides every value, and else 1. Widths between gain too little for the kernels they would add. */
export function wholeOrSingle(lanes: number, values: readonly number[]): number {
  return alignmentOf(lanes, values) === lanes ? lanes : 1;
}

/** The workgroup size that suits most kernels, where the target allows it. */
export function usualWorkgroup(target: GpuTarget): number {
  return Math.min(256, floorPowerOfTwo(target.maxWorkgroupSize));
}

/** Threads that the whole device holds at once. */
export function residentThreads(target: GpuTarget): number {
  return target.computeUnits * target.maxThreadsPerUnit;
}

/**
 * A thread's `count` items of a list that the launch shares out, neighbouring threads taking neighbouring items.
 * An item past the end is the last one again and is not `live`, so that loads need no branch and overlap freely.
 */
export function itemsOf(thread: Thread, count: number, total: Value): { item: Value; live: Value }[] {
  const first = thread.group.mul(count * thread.workgroupSize).add(thread.id);
  return range(count).map((turn) => {
    const item = first.add(turn * thread.workgroupSize);
    return { item: item.min(total.sub(1)), live: item.lt(total) };
  });
}

/**
 * A thread's share of a tile of `lines` lines of `length` elements, all powers of two: the line of each of its vectors,
 * and where in that line it starts. In a tile with fewer vectors than threads, the last threads' lines are past the end.
 */
export function tileVectors(thread: Thread, lines: number, length: number, lanes: number): TileVector[] {
  const { id, workgroupSize } = thread;
  const perLine = length / lanes;
  const [line, start] =
    perLine >= workgroupSize ? [id.like(0), id.mul(lanes)] : [id.div(perLine), id.rem(perLine).mul(lanes)];
  return range(ceilDivide(lines * perLine, workgroupSize)).map((turn) => {
    const shift = [Math.floor((turn * workgroupSize) / perLine), ((turn * workgroupSize) % perLine) * lanes];
    return { major: line.add(shift[0]), minor: start.add(shift[1]), shift };
  });
}

interface TileVector {
  readonly major: Value;
  readonly minor: Value;
  /** How far each of those is from the thread's first vector. */
  readonly shift: readonly number[];
}

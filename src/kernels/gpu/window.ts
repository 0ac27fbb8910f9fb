/**
 * Pooling and direct convolution. Neighbouring threads take neighbouring columns of the output. Each computes a few
 * rows and channels, whose windows overlap and so share their loads.
 */
import type { DType } from '../../core/dtype.ts';
import { ceilDivide, sizeOf } from '../../core/shape.ts';
import type { ConvStep, PoolStep } from '../../graph/step.ts';
import type { Memory } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { decode, encode, REGISTER_TYPE } from '../../ops/storage.ts';
import type { Window } from '../../ops/window.ts';
import { type Bound, type BufferSlot, fixed, inputBuffer, size, type ValueSlot } from '../launch.ts';
import type { Launch, Recipe } from '../program.ts';
import { combine, identityOf } from '../reducer.ts';
import type { GpuTarget } from '../target.ts';
import { type EpilogueSpec, epilogueSpec, resultAt } from './epilogue.ts';
import {
  alignmentOf,
  gpuLaunch,
  itemsOf,
  occupancyOf,
  range,
  residentThreads,
  type Thread,
  usualWorkgroup,
} from './grid.ts';
import { around } from './search.ts';
import { Domain, storeAt, unflatten } from './site.ts';

/** Windows with more taps than this are walked by loops. */
const MAX_UNROLLED_TAPS = 49;
/** Results that a thread holds by default. */
const MAX_RESULTS = 32;
const BASE_REGISTERS = 32;

type WindowSchedule = { workgroup: number; rows: number; channels: number };

interface WindowSpec {
  readonly dtype: DType;
  readonly op: 'sum' | 'max';
  readonly window: Window;
  readonly image: BufferSlot;
  readonly filter: BufferSlot | undefined;
  /** By axis of the image: its length, and whether any window passes its ends. */
  readonly edges: readonly { readonly length: ValueSlot; readonly overhangs: boolean }[];
  readonly groups: ValueSlot;
  /** In each group: the input channels, and the sets of `channels` output channels. */
  readonly depth: ValueSlot;
  readonly sets: ValueSlot;
  readonly strips: ValueSlot;
  readonly height: ValueSlot;
  readonly width: ValueSlot;
  readonly items: ValueSlot;
  readonly rows: number;
  readonly channels: number;
  readonly epilogue: EpilogueSpec;
}

/** Whether some window reaches outside the image, along its height (0) or width (1). */
export function overhangs({ window, imageShape, outputShape }: ConvStep | PoolStep, axis: number): boolean {
  const reach = (outputShape[2 + axis] - 1) * window.stride[axis] + (window.size[axis] - 1) * window.dilation[axis];
  return window.padding[axis] > 0 || reach >= imageShape[2 + axis];
}

function windowKernel(thread: Thread, spec: Bound<WindowSpec>): void {
  const { builder } = thread;
  const { dtype, op, window, filter, edges, depth, rows, channels, epilogue } = spec;
  const [{ item, live }] = itemsOf(thread, 1, spec.items);
  const [image, group, set, strip, column] = unflatten(item, [spec.groups, spec.sets, spec.strips, spec.width]);
  const firstChannel = group.mul(spec.sets).add(set).mul(channels);
  const firstPlane = image.mul(spec.groups).add(group).mul(depth);
  const corner = [strip.mul(rows), column].map((at, axis) => at.mul(window.stride[axis]).sub(window.padding[axis]));
  const identity = builder.constant(REGISTER_TYPE[dtype], identityOf(op, dtype)[0]);
  const results = range(rows * channels).map(() => builder.variable(identity));
  const taps = sizeOf(window.size);

  /** A constant distance folds into the address, which is most of what a load costs. */
  const loadAfter = (memory: Memory, start: Value, distance: Value): Value =>
    distance.constant === undefined
      ? builder.load(memory, start.add(distance))
      : builder.load(memory, start, { offset: distance.constant });

  const pixelAt = (plane: Value, offsets: readonly Value[]): Value => {
    const start = plane.mul(edges[0].length).add(corner[0]).add(offsets[0]).mul(edges[1].length).add(corner[1]);
    const tests = edges.flatMap(({ length, overhangs }, axis) => {
      const position = corner[axis].add(offsets[axis]);
      const mayPrecede = window.padding[axis] > (offsets[axis].constant ?? 0);
      // The last strip may reach below the image even when no window does.
      const mayFollow = overhangs || (axis === 0 && rows > 1);
      return [...(mayPrecede ? [position.ge(0)] : []), ...(mayFollow ? [position.lt(length)] : [])];
    });
    if (tests.length === 0) return decode(loadAfter(spec.image, start, offsets[1]), dtype);
    const stored = builder.variable(encode(identity, dtype));
    builder.branch(
      tests.reduce((a, b) => a.and(b)),
      () => stored.set(loadAfter(spec.image, start, offsets[1])),
    );
    return decode(stored, dtype);
  };

  const addChannel = (channel: Value): void => {
    const plane = firstPlane.add(channel);
    const filterStarts = range(channels).map((at) => firstChannel.add(at).mul(depth).add(channel).mul(taps));
    const pixels = new Map<string, Value>();
    const addTap = (tapRow: Value, tapColumn: Value, sums: readonly Value[]): Value[] => {
      const tap = tapRow.mul(window.size[1]).add(tapColumn);
      const weights = filterStarts.map((start) => filter && decode(loadAfter(filter, start, tap), dtype));
      return range(rows).flatMap((row) => {
        const offsets = [tapRow.mul(window.dilation[0]).add(row * window.stride[0]), tapColumn.mul(window.dilation[1])];
        const key = offsets.map((offset) => offset.constant ?? `r${offset.id}`).join();
        const pixel = pixels.get(key) ?? pixelAt(plane, offsets);
        pixels.set(key, pixel);
        return weights.map((weight, at) => {
          const sum = sums[row * channels + at];
          return weight ? pixel.fma(weight, sum) : combine(op, [sum], [pixel])[0];
        });
      });
    };
    if (taps <= MAX_UNROLLED_TAPS) {
      let sums: readonly Value[] = results;
      for (let tap = 0; tap < taps; tap++) {
        sums = addTap(builder.index(Math.floor(tap / window.size[1])), builder.index(tap % window.size[1]), sums);
      }
      for (const [at, result] of results.entries()) result.set(sums[at]);
      return;
    }
    builder.loop(0, window.size[0], 1, (tapRow) => {
      // A subtotal for each row of taps keeps a large window's sum accurate.
      const subtotals = results.map(() => builder.variable(identity));
      builder.loop(0, window.size[1], 1, (tapColumn) => {
        for (const [at, sum] of addTap(tapRow, tapColumn, subtotals).entries()) subtotals[at].set(sum);
      });
      for (const [at, result] of results.entries()) result.set(combine(op, [result], [subtotals[at]])[0]);
    });
  };
  if (depth.constant === 1) addChannel(builder.index(0));
  else builder.loop(0, depth, 1, addChannel);

  const outputs = results.map((result, at) => {
    const row = strip.mul(rows).add(Math.floor(at / channels));
    const point = [image, firstChannel.add(at % channels), row.min(spec.height.sub(1)), column];
    return { point, inside: live.and(row.lt(spec.height)), value: resultAt(epilogue, point, 1, result) };
  });
  for (const { point, inside, value } of outputs) builder.branch(inside, () => storeAt(epilogue.output, point, value));
}

function groupsOf(step: ConvStep | PoolStep): number {
  return step.kind === 'conv' ? step.groups : step.imageShape[1];
}

function windowLaunch(
  step: ConvStep | PoolStep,
  { workgroup, rows, channels }: WindowSchedule,
  target: GpuTarget,
): Launch {
  const { dtype } = step.inputs[step.image];
  const [images, outputs, height, width] = step.outputShape;
  const groups = groupsOf(step);
  const count = (value: number): ValueSlot => (value === 1 ? fixed(1) : size(value));
  const items = images * (outputs / channels) * ceilDivide(height, rows) * width;
  const spec: WindowSpec = {
    dtype,
    op: step.kind === 'conv' ? 'sum' : step.op,
    window: step.window,
    image: inputBuffer(step.image, dtype),
    filter: step.kind === 'conv' ? inputBuffer(step.filter, dtype) : undefined,
    edges: [0, 1].map((axis) => ({ length: size(step.imageShape[2 + axis]), overhangs: overhangs(step, axis) })),
    groups: size(groups),
    depth: count(step.imageShape[1] / groups),
    sets: count(outputs / groups / channels),
    strips: size(ceilDivide(height, rows)),
    height: size(height),
    width: size(width),
    items: size(items),
    rows,
    channels,
    epilogue: epilogueSpec(step.epilogue, new Domain(step.outputShape.map((length) => [length])), {
      along: 3,
      lanes: 1,
    }),
  };
  return gpuLaunch(windowKernel, spec, {
    name: 'window',
    target,
    workgroupSize: workgroup,
    groups: ceilDivide(items, workgroup),
  });
}

export function* windowRecipes(step: ConvStep | PoolStep, target: GpuTarget): Generator<Recipe> {
  const [, outputs, height] = step.outputShape;
  const perThread = step.output.length / residentThreads(target);
  const widest = alignmentOf(8, [outputs / groupsOf(step)]);
  const channels = Math.min(widest, perThread > 1 ? 8 : 2);
  const heights = [1, 2, 4, 8].filter((rows) => rows < 2 * height);
  // Rows share more of their loads when windows overlap more, but tall windows already crowd the registers.
  const most = Math.min(
    step.window.stride[0] > 1 ? 2 : step.window.size[0] > 3 ? 4 : 8,
    MAX_RESULTS / channels,
    (4 * perThread) / channels,
  );
  const rows = heights.findLast((count) => count <= most) ?? 1;
  const options = { rows: heights, channels: [widest, Math.max(1, channels / 2)], workgroup: [128] };
  for (const schedule of around({ workgroup: usualWorkgroup(target), rows, channels }, options)) {
    const registers = BASE_REGISTERS + schedule.rows * (schedule.channels + 2);
    const occupancy = occupancyOf(target, { workgroupSize: schedule.workgroup, registers, sharedBytes: 0 });
    if (occupancy === 0) continue;
    yield {
      family: `${step.kind}.direct`,
      schedule,
      occupancy,
      program: () => ({ launches: [windowLaunch(step, schedule, target)], forms: [], scratch: [] }),
    };
  }
}

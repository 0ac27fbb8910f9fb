/**
 * Pooling. A window that never meets the padding is an ordinary reduction over a strided view.
 *
 * Any window is separable: a task first reduces down the image, into rows of scratch whose margins hold the identity,
 * and then along those rows. That takes height + width steps per output, and no test for the left and right edges.
 */
import { BYTES, type DType } from '../../core/dtype.ts';
import { collapseAxes, contiguous } from '../../core/layout.ts';
import { roundUp, sizeOf } from '../../core/shape.ts';
import type { PoolStep, Term } from '../../graph/step.ts';
import type { Builder } from '../../ir/builder.ts';
import type { Value } from '../../ir/value.ts';
import { decode, encode, REGISTER_TYPE } from '../../ops/storage.ts';
import {
  type Bound,
  type BufferSlot,
  buffer,
  type FormulaSpec,
  fixed,
  formulaSpec,
  inputBuffer,
  launchOf,
  layoutSpec,
  outputBuffer,
  size,
  type ValueSlot,
} from '../launch.ts';
import type { Recipe } from '../program.ts';
import { identityOf, type Partial } from '../reducer.ts';
import type { CpuTarget } from '../target.ts';
import { advance, loadAlong, strideSlot } from './access.ts';
import { cyclesPerPoint } from './cost.ts';
import { Cursor, lanesFor } from './cursor.ts';
import { type Family, type ProgramWriter, recipesOf, sharingChoices } from './program-writer.ts';
import { fold, levelsFor, mergeAll, type Reducer } from './reduce/fold.ts';
import type { Reduction } from './reduce/plan.ts';
import { reductionFamily } from './reduce/recipes.ts';
import type { TrackSpec } from './reduce/spec.ts';
import { splice, withStrides } from './reduce/terms.ts';
import { range } from './shuffles.ts';
import {
  type AxisSpec,
  axisSpecs,
  boxOfTask,
  DEFAULT_SHARING,
  forEachIn,
  growTile,
  lanesWithin,
  launchOptions,
  partsOf,
  pointsPerTask,
  type Sharing,
  type Side,
  sweep,
  TILE_GRANULE,
  widened,
} from './tasks.ts';

/** Windows up to this size along an axis get straight-line code. */
const MAX_UNROLLED_TAPS = 16;

/** The window along one axis of the image. */
interface SlideSpec {
  readonly extent: ValueSlot;
  readonly taps: ValueSlot;
  readonly stride: ValueSlot;
  readonly dilation: ValueSlot;
  readonly padding: ValueSlot;
  readonly levels: number;
}

interface PoolSpec {
  readonly op: 'max' | 'sum';
  readonly dtype: DType;
  readonly image: BufferSlot;
  readonly epilogue: FormulaSpec;
  readonly output: TrackSpec;
  readonly axes: readonly AxisSpec[];
  readonly down: SlideSpec;
  readonly along: SlideSpec;
  /** Per thread, one row of `pitch` elements for each output row of a tile. */
  readonly lines: BufferSlot;
  readonly pitch: ValueSlot;
  readonly imageLanes: number;
  readonly outputLanes: number;
}

function reducerOf(builder: Builder, { op, dtype }: Bound<PoolSpec>, lanes: number): Reducer {
  return { op, identity: [builder.constant(REGISTER_TYPE[dtype], identityOf(op, dtype)[0], lanes)], ordered: true };
}

function foldTaps(reducer: Reducer, start: Value, end: Value, levels: number, tap: (at: Value) => Value): Value {
  const run = (from: Value, count: number): Partial =>
    mergeAll(
      reducer,
      range(count).map((at) => [tap(from.add(at))]),
    );
  if (start.constant === 0 && end.constant !== undefined) return run(start, end.constant)[0];
  return fold(reducer, { start, end }, { step: 1, unroll: 2, levels, width: 1 }, (at, count) => [run(at, count)])[0][0];
}

/** Reduces the window's rows into one line of scratch. `line` is where the image's column 0 would go. */
function reduceDown(
  spec: Bound<PoolSpec>,
  plane: Value,
  row: Value,
  line: Value,
  columns: Pick<Side, 'start' | 'end'>,
): void {
  const { builder } = row;
  const { down, along, imageLanes: lanes } = spec;
  const top = row.mul(down.stride).sub(down.padding);
  const tapsBefore = (limit: Value): Value =>
    limit.sub(top).max(0).add(down.dilation.sub(1)).div(down.dilation).min(down.taps);
  const [first, end] = [tapsBefore(builder.index(0)), tapsBefore(down.extent)];
  const corner = plane.mul(down.extent).add(top).mul(along.extent);
  const tapPitch = down.dilation.mul(along.extent);
  const reduce = (from: Value, to: Value): void =>
    sweep(columns, lanes, 1, (column) => {
      const index = corner.add(column);
      const tap = (at: Value): Value =>
        decode(builder.load(spec.image, index.add(at.mul(tapPitch)), { lanes }), spec.dtype);
      builder.store(
        spec.lines,
        line.add(column),
        foldTaps(reducerOf(builder, spec, lanes), from, to, down.levels, tap),
      );
    });
  const whole = (): void => reduce(builder.index(0), down.taps);
  const isUnrolled = down.taps.constant === undefined ? builder.constant('bool', 0) : end.sub(first).eq(down.taps);
  builder.branch(isUnrolled, whole, () => reduce(first, end));
}

function poolSeparable(builder: Builder, spec: Bound<PoolSpec>): void {
  const { along, lines, pitch, output, imageLanes, outputLanes: lanes } = spec;
  const [batch, channels, rows, tileColumns] = boxOfTask(builder, spec.axes);
  const columns = widened(tileColumns, lanes);
  const left = columns.start.mul(along.stride).sub(along.padding);
  const right = columns.end
    .sub(1)
    .mul(along.stride)
    .sub(along.padding)
    .add(along.taps.sub(1).mul(along.dilation))
    .add(1);
  const inside = { start: left.max(0), end: right.min(along.extent).max(imageLanes) };
  const area = spec.axes[2].tile.mul(pitch);
  const base = builder.builtin('thread').mul(area);
  // Lines start a vector late, since that is how far the overlapping vector can reach back.
  const lineOf = (row: Value): Value => base.add(row.sub(rows.start).mul(pitch)).add(imageLanes).sub(left);
  const [identity] = reducerOf(builder, spec, imageLanes).identity;
  builder.loop(base, base.add(area), imageLanes, (at) => builder.store(lines, at, identity));

  const vector = { axis: 3, lanes };
  const { dtype } = spec.epilogue.terms[spec.epilogue.terms.length - 1];
  const reduceAlong = (cursor: Cursor, row: Value): void => {
    const line = lineOf(row).sub(along.padding);
    const known = cursor.hoisted([vector.axis], vector);
    sweep(columns, lanes, 1, (column) => {
      const first = { index: line.add(column.mul(along.stride)), offset: 0 };
      const tap = (at: Value): Value => loadAlong(lines, advance(first, along.dilation, at), along.stride, vector);
      const pooled = foldTaps(reducerOf(builder, spec, lanes), builder.index(0), along.taps, along.levels, tap);
      const here = cursor.moved(vector.axis, column);
      here.write(output, vector, encode(here.result(vector, pooled, known), dtype));
    });
  };
  forEachIn(batch, (image) =>
    forEachIn(channels, (channel) => {
      const plane = image.mul(spec.axes[1].extent).add(channel);
      const cursor = Cursor.at(spec.epilogue, [image, channel], [output]);
      builder.branch(right.gt(0), () => forEachIn(rows, (row) => reduceDown(spec, plane, row, lineOf(row), inside)));
      forEachIn(rows, (row) => reduceAlong(cursor.moved(2, row), row));
    }),
  );
}

function writeSeparable(writer: ProgramWriter, step: PoolStep, schedule: Sharing): void {
  const { target } = writer;
  const { window, imageShape, outputShape, epilogue } = step;
  const { dtype } = step.inputs[step.image];
  const held = REGISTER_TYPE[dtype];
  const widest = lanesFor([...epilogue, { kind: 'anchor', dtype }], target);
  const loads = window.size[0] * window.stride[1] + window.size[1] * window.stride[1];
  const points = pointsPerTask(cyclesPerPoint(epilogue, 3, widest, loads * BYTES[held]), schedule);
  // One plane of a tile's lines should stay in the first-level cache.
  const linePoints = Math.min(points, target.cacheBytes[0] / 2 / BYTES[held] / window.stride[1]);
  const tile = growTile(
    outputShape,
    [1, 0],
    points,
    growTile(outputShape, [3, 2], linePoints, [1, 1, 1, TILE_GRANULE]),
  );
  const reach = (tile[3] - 1) * window.stride[1] + (window.size[1] - 1) * window.dilation[1] + 1;
  const pitch = roundUp(reach + 2 * widest, widest);
  const options = launchOptions('pool', sizeOf(partsOf(outputShape, tile)), schedule, target);
  const slide = (axis: number): SlideSpec => ({
    extent: size(imageShape[2 + axis]),
    taps: (window.size[axis] <= MAX_UNROLLED_TAPS ? fixed : size)(window.size[axis]),
    stride: strideSlot(window.stride[axis]),
    dilation: strideSlot(window.dilation[axis]),
    padding: size(window.padding[axis]),
    levels: step.op === 'sum' ? levelsFor(window.size[axis]) : 1,
  });
  const spec: PoolSpec = {
    op: step.op,
    dtype,
    image: inputBuffer(step.image, dtype),
    epilogue: formulaSpec(epilogue),
    output: { memory: outputBuffer(step.output.dtype), layout: layoutSpec(contiguous(outputShape)) },
    axes: axisSpecs(outputShape, tile),
    down: slide(0),
    along: slide(1),
    lines: buffer(writer.allocate(options.threads * tile[2] * pitch * BYTES[held]), held, true),
    pitch: size(pitch),
    imageLanes: lanesWithin(imageShape[3], widest),
    outputLanes: lanesWithin(outputShape[3], widest),
  };
  writer.launches.push(launchOf(poolSeparable, spec, options));
}

function asReduction({
  op,
  image,
  inputs,
  imageShape,
  outputShape,
  window,
  epilogue,
}: PoolStep): Reduction | undefined {
  const reach = (axis: number): number =>
    (outputShape[2 + axis] - 1) * window.stride[axis] + (window.size[axis] - 1) * window.dilation[axis];
  if ([0, 1].some((axis) => window.padding[axis] > 0 || reach(axis) >= imageShape[2 + axis])) return undefined;
  const [imagePitch, planePitch, rowPitch] = contiguous(imageShape).strides;
  const perOutput = [imagePitch, planePitch, rowPitch * window.stride[0], window.stride[1]];
  const perTaps = [rowPitch * window.dilation[0], window.dilation[1]];
  const { shape: inner, strideLists } = collapseAxes(window.size, [perTaps]);
  const { dtype } = inputs[image];
  const load: Term = { kind: 'load', dtype, input: image, strides: [...perOutput, ...strideLists[0]], offset: 0 };
  const reduce: Term = { kind: 'reduce', op, args: [0], dtype: op === 'sum' ? REGISTER_TYPE[dtype] : dtype };
  const widened = withStrides(epilogue, (strides) => [...strides, ...inner.map(() => 0)]);
  const formula = splice(widened, ({ kind }) => kind === 'anchor', [load, reduce]);
  return { kind: 'reduce', outer: outputShape, inner, formula, perElement: false, output: 0 };
}

export function poolRecipes(step: PoolStep, target: CpuTarget): Iterable<Recipe> {
  const separable: Family<Sharing> = {
    name: 'pool.separable',
    initial: DEFAULT_SHARING,
    choices: sharingChoices(sizeOf(step.imageShape), target),
    write: (writer, schedule) => writeSeparable(writer, step, schedule),
  };
  const reduction = asReduction(step);
  if (!reduction) return recipesOf(step, target, [separable]);
  const direct = reductionFamily('pool.direct', reduction, target) as Family<Sharing>;
  const overlaps = step.output.length * sizeOf(step.window.size) > 1.5 * sizeOf(step.imageShape);
  return recipesOf(
    step,
    target,
    overlaps && step.output.length > TILE_GRANULE ? [separable, direct] : [direct, separable],
  );
}

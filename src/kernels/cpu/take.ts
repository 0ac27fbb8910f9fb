/** Gathers slices along one axis. Elements are moved as bits, in the widest unit that divides a slice. */
import { BYTES } from '../../core/dtype.ts';
import { sizeOf } from '../../core/shape.ts';
import type { TakeStep } from '../../graph/step.ts';
import type { Builder } from '../../ir/builder.ts';
import { ELEMENT_BYTES } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { type Bound, type BufferSlot, buffer, inputBuffer, launchOf, size, type ValueSlot } from '../launch.ts';
import type { Recipe } from '../program.ts';
import type { CpuTarget } from '../target.ts';
import { loadAlong, type Span, spanOfBytes, storeAlong } from './access.ts';
import { BYTES_PER_CYCLE } from './cost.ts';
import { type ProgramWriter, recipesOf, sharingChoices } from './program-writer.ts';
import { BLOCK_BYTES, range } from './shuffles.ts';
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
  sweep,
  TILE_GRANULE,
} from './tasks.ts';

/** Finding a slice, with a share of a cache miss. */
const LOOKUP_CYCLES = 8;
const UNROLL = 4;

interface TakeSpec {
  readonly source: BufferSlot;
  readonly indices: BufferSlot;
  readonly output: BufferSlot;
  readonly length: ValueSlot;
  /** [outer, indices, inner] */
  readonly axes: readonly AxisSpec[];
  readonly span: Omit<Span, 'count'>;
  readonly unroll: number;
}

function take(builder: Builder, { source, indices, output, length, axes, span, unroll }: Bound<TakeSpec>): void {
  const { lanes } = span;
  const [planes, picks, columns] = boxOfTask(builder, axes);
  const [count, inner] = [axes[1].extent, axes[2].extent];
  const last = length.sub(1);
  const lookUp = (pick: Value): Value => {
    const given = builder.load(indices, pick).convert('index');
    return given.lt(0).select(given.add(length).max(0), given.min(last));
  };
  const copy = (from: Value, to: Value, vectors: number): void => {
    const next = builder.index(1);
    for (const offset of range(vectors).map((vector) => vector * lanes))
      storeAlong(output, { index: to, offset }, next, loadAlong(source, { index: from, offset }, next, span), span);
  };
  // Looking up an index costs more than moving one element, so several planes share it.
  sweep(planes, 1, inner.constant === 1 && !planes.isSingle ? UNROLL : 1, (first, together) => {
    const rows = range(together).map((plane) => [first.add(plane).mul(length), first.add(plane).mul(count)]);
    forEachIn(picks, (pick) => {
      const picked = lookUp(pick);
      for (const [sourceRow, outputRow] of rows) {
        const [from, to] = [sourceRow.add(picked).mul(inner), outputRow.add(pick).mul(inner)];
        if (inner.constant === 1) copy(from, to, 1);
        else sweep(columns, lanes, unroll, (at, vectors) => copy(from.add(at), to.add(at), vectors));
      }
    });
  });
}

function writeTake(writer: ProgramWriter, step: TakeStep, schedule: Sharing): void {
  const sliceBytes = step.inner * BYTES[step.output.dtype];
  const element = (['f64', 'i32', 'u16'] as const).find((unit) => sliceBytes % ELEMENT_BYTES[unit] === 0) ?? 'u8';
  const inner = sliceBytes / ELEMENT_BYTES[element];
  const shape = [step.outer, step.output.length / step.outer / step.inner, inner];
  const cycles = LOOKUP_CYCLES / inner + (2 * ELEMENT_BYTES[element]) / BYTES_PER_CYCLE;
  const tile = growTile(shape, [2, 1, 0], pointsPerTask(cycles, schedule), [inner === 1 ? UNROLL : 1, 1, TILE_GRANULE]);
  const bytes = lanesWithin(sliceBytes, writer.target.vectorBytes);
  const span = bytes < BLOCK_BYTES ? { lanes: lanesWithin(inner, BLOCK_BYTES / 4) } : spanOfBytes({ element }, bytes);
  const spec: TakeSpec = {
    source: buffer(1 + step.source, element),
    indices: inputBuffer(step.indices, 'i32'),
    output: buffer(0, element, true),
    length: size(step.length),
    axes: axisSpecs(shape, tile),
    span,
    unroll: inner >= 2 * UNROLL * span.lanes ? UNROLL : 1,
  };
  writer.launches.push(
    launchOf(take, spec, launchOptions('take', sizeOf(partsOf(shape, tile)), schedule, writer.target)),
  );
}

export function takeRecipes(step: TakeStep, target: CpuTarget): Iterable<Recipe> {
  const choices = sharingChoices(step.output.length, target);
  const write = (writer: ProgramWriter, schedule: Sharing): void => writeTake(writer, step, schedule);
  return recipesOf(step, target, [{ name: 'take', initial: DEFAULT_SHARING, choices, write }]);
}

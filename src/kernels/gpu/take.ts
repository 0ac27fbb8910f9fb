/** Gathers slices by index, in the widest vectors that a slice allows. */
import { BYTES } from '../../core/dtype.ts';
import { ceilDivide } from '../../core/shape.ts';
import type { TakeStep } from '../../graph/step.ts';
import { type Bound, type BufferSlot, fixed, inputBuffer, outputBuffer, size, type ValueSlot } from '../launch.ts';
import type { Program, Recipe } from '../program.ts';
import type { GpuTarget } from '../target.ts';
import {
  alignmentOf,
  gpuLaunch,
  itemsOf,
  occupancyOf,
  residentThreads,
  type Thread,
  usualWorkgroup,
  VECTOR_BYTES,
} from './grid.ts';
import { around } from './search.ts';
import { unflatten } from './site.ts';

const BASE_REGISTERS = 16;

interface TakeSpec {
  readonly source: BufferSlot;
  readonly indices: BufferSlot;
  readonly output: BufferSlot;
  readonly length: ValueSlot;
  readonly count: ValueSlot;
  /** Vectors in one slice, and in the whole output. */
  readonly slice: ValueSlot;
  readonly vectors: ValueSlot;
  readonly lanes: number;
  readonly unroll: number;
}

function takeKernel(thread: Thread, spec: Bound<TakeSpec>): void {
  const { builder } = thread;
  const { length, slice, lanes } = spec;
  const moves = itemsOf(thread, spec.unroll, spec.vectors).map(({ item, live }) => {
    const [outer, entry, within] = unflatten(item, [spec.count, slice]);
    const asked = builder.load(spec.indices, entry).convert('index');
    const chosen = asked.lt(0).select(asked.add(length), asked).max(0).min(length.sub(1));
    const vector = outer.mul(length).add(chosen).mul(slice).add(within);
    return { item, live, value: builder.load(spec.source, vector.mul(lanes), { lanes }) };
  });
  for (const { item, live, value } of moves)
    builder.branch(live, () => builder.store(spec.output, item.mul(lanes), value));
}

export function* takeRecipes(step: TakeStep, target: GpuTarget): Generator<Recipe> {
  const { dtype } = step.output;
  const lanes = alignmentOf(VECTOR_BYTES / BYTES[dtype], [step.inner]);
  const vectors = step.output.length / lanes;
  const deepest = lanes * BYTES[dtype] < 4 ? 8 : 4;
  const guess = { workgroup: usualWorkgroup(target), unroll: vectors > 2 * residentThreads(target) ? deepest : 1 };
  for (const schedule of around(guess, { unroll: [1, 2, 4, 8] })) {
    const { workgroup: workgroupSize, unroll } = schedule;
    const program = (): Program => {
      const spec: TakeSpec = {
        source: inputBuffer(step.source, dtype),
        indices: inputBuffer(step.indices, 'i32'),
        output: outputBuffer(dtype),
        length: size(step.length),
        count: size(step.output.length / (step.outer * step.inner)),
        slice: step.inner === lanes ? fixed(1) : size(step.inner / lanes),
        vectors: size(vectors),
        lanes,
        unroll,
      };
      const grid = { name: 'take', target, workgroupSize, groups: ceilDivide(vectors, workgroupSize * unroll) };
      return { launches: [gpuLaunch(takeKernel, spec, grid)], forms: [], scratch: [] };
    };
    const occupancy = occupancyOf(target, { workgroupSize, registers: BASE_REGISTERS + 6 * unroll, sharedBytes: 0 });
    yield { family: 'take', schedule, occupancy, program };
  }
}

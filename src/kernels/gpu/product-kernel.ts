/**
 * The tiled product, on ordinary multiply-adds. A workgroup walks the depth through tiles in shared memory, and each
 * thread keeps a block of the result in registers.
 *
 * Two waits are hidden. A tile is fetched a whole turn of the loop before it is needed, where no compiler can move
 * the loads down to their use. And the barrier falls before a tile's
 * last step, so the first fragments of the next tile are read during it.
 */
import { ELEMENT_BYTES } from '../../ir/kernel.ts';
import type { Value } from '../../ir/value.ts';
import { ELEMENTWISE } from '../../ops/elementwise.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import type { Bound, ValueSlot } from '../launch.ts';
import { type EpilogueSpec, resultAt } from './epilogue.ts';
import { range, type Thread, VECTOR_BYTES } from './grid.ts';
import { lanesOf, sliceLanes, storeAt, unflatten } from './site.ts';
import { Team } from './team.ts';
import { type LoaderSpec, TileLoader } from './tile-loader.ts';

/** A costlier epilogue is generated for one row and not for each, or it would take longer to compile than the product. */
const MAX_UNROLLED_COST = 16;

export interface ProductSpec {
  readonly a: LoaderSpec;
  readonly b: LoaderSpec;
  /** Over [split and batch], [rows] and [columns]. */
  readonly epilogue: EpilogueSpec;
  readonly outputLanes: number;
  /** One thread's block of the result. */
  readonly rows: number;
  readonly columns: number;
  /** Sets of threads that take different depths of each tile, and add their results at the end. */
  readonly slices: number;
  readonly stages: number;
  readonly depth: ValueSlot;
  /** Whether the depth ends inside a tile. */
  readonly ragged: boolean;
  /** Tiles along the side that has fewer, which varies fastest so that the larger operand is read once. */
  readonly tiles: { readonly fewer: ValueSlot; readonly more: ValueSlot; readonly fewerRows: ValueSlot };
  readonly split: { readonly batches: ValueSlot; readonly depth: ValueSlot } | undefined;
}

/**
 * A thread's place in a grid `across` wide. Each 32 neighbours form a patch of 4 by 8 in which pairs share a row or a
 * column: shared memory then serves their 16-byte reads in half the cycles.
 */
function placeOf(id: Value, down: number, across: number): Value[] {
  if (down < 4 || across < 8) return unflatten(id, [id.like(across)]);
  const [patchRow, patchColumn, half, column, pair] = unflatten(
    id,
    [across / 8, 2, 8, 2].map((length) => id.like(length)),
  );
  return [patchRow.mul(4).add(half.mul(2)).add(pair), patchColumn.mul(8).add(column)];
}

/** The elements of a tile's side that one thread multiplies: vectors spread evenly, so that neighbours read neighbours. */
class Fragment {
  readonly #loader: TileLoader;
  readonly #lanes: number;
  readonly #first: Value;
  readonly #cursor: Value;
  readonly #offsets: readonly number[];

  constructor(loader: TileLoader, extent: number, count: number, place: Value, firstDepth: Value) {
    this.#loader = loader;
    this.#lanes = Math.min(count, VECTOR_BYTES / ELEMENT_BYTES[loader.shared.element]);
    this.#first = place.mul(this.#lanes);
    this.#cursor = loader.cursor(firstDepth, this.#first);
    this.#offsets = range(count / this.#lanes).map((vector) => (vector * this.#lanes * extent) / count);
  }

  /** Where its element `at` lies in the tile. */
  position(at: Value): Value {
    const spacing = this.#offsets[1] ?? 0;
    return this.#first.add(at.div(this.#lanes).mul(spacing).add(at.rem(this.#lanes)));
  }

  read(step: number): Value[] {
    const { builder } = this.#cursor;
    return this.#offsets.flatMap((side) => {
      const offset = this.#loader.offsetOf(step) + side;
      return lanesOf(builder.load(this.#loader.shared, this.#cursor, { lanes: this.#lanes, offset }));
    });
  }
}

export function multiplyAdd(a: Value, b: Value, sum: Value): Value {
  return a.type === 'i32' ? a.mul(b).add(sum) : a.fma(b, sum);
}

/** Odd rows are held backwards, so that each multiply-add shares an operand with the one before. */
function asRow(row: number, elements: readonly Value[]): readonly Value[] {
  return row % 2 === 0 ? elements : elements.toReversed();
}

function accumulate(sums: readonly Value[], [a, b]: readonly (readonly Value[])[]): Value[] {
  const factors = [0, 1].map((row) => b[0].builder.pack(asRow(row, b)));
  return sums.map((sum, row) => multiplyAdd(a[row], factors[row % 2], sum));
}

/** Visits a thread's rows in a loop, which moves the next one up each turn, or else one after another. */
function forEachRow(rows: readonly Value[], inLoop: boolean, visit: (row: Value, sums: Value) => void): void {
  const { builder } = rows[0];
  if (!inLoop) {
    for (const [row, sums] of rows.entries()) visit(builder.index(row), sums);
    return;
  }
  const waiting = rows.map((sums) => builder.variable(sums));
  builder.loop(0, rows.length, 1, (row) => {
    visit(row, waiting[0]);
    for (let at = 1; at < rows.length; at++) waiting[at - 1].set(waiting[at]);
  });
}

export function productKernel(thread: Thread, spec: Bound<ProductSpec>): void {
  const { builder, id, workgroupSize } = thread;
  const { a, b, rows, columns, slices, stages, tiles, split, epilogue, outputLanes } = spec;
  const zero = builder.index(0);
  const [layer, slow, fast] = unflatten(thread.group, [tiles.more, tiles.fewer]);
  const [part, batch] = split ? unflatten(layer, [split.batches]) : [zero, layer];
  const top = tiles.fewerRows.ne(0).select(fast, slow).mul(a.extent);
  const left = tiles.fewerRows.ne(0).select(slow, fast).mul(b.extent);
  const start = part.mul(split?.depth ?? 0);
  const end = split ? start.add(split.depth).min(spec.depth) : spec.depth;

  const team = new Team(thread, { size: slices, spacing: workgroupSize / slices });
  const [row, column] = placeOf(slices > 1 ? id.rem(workgroupSize / slices) : id, a.extent / rows, b.extent / columns);
  const loaders = [new TileLoader(thread, a, stages, batch, top), new TileLoader(thread, b, stages, batch, left)];
  const steps = a.depth / slices;
  const fragments = [
    new Fragment(loaders[0], a.extent, rows, row, team.member.mul(steps)),
    new Fragment(loaders[1], b.extent, columns, column, team.member.mul(steps)),
  ];
  const fetch = (first: Value): void => {
    for (const loader of loaders) loader.fetch(first, spec.ragged ? end : undefined);
  };
  const commitAndFetch = (next: Value): void => {
    for (const loader of loaders) loader.commit();
    builder.barrier();
    builder.branch(next.lt(end), () => fetch(next));
  };
  const read = (step: number): Value[][] => fragments.map((fragment) => fragment.read(step));

  fetch(start);
  const nothing = builder.constant(REGISTER_TYPE[a.dtype], 0, columns);
  const sums = range(rows).map(() => builder.variable(nothing));
  commitAndFetch(start.add(a.depth));
  const carried = read(0).map((fragment) => fragment.map((element) => builder.variable(element)));
  const direction = builder.variable(builder.index(1));
  const freeStage = (): void => {
    if (stages === 1) {
      builder.barrier();
      return;
    }
    for (const loader of loaders) loader.changeStage(direction);
    direction.set(zero.sub(direction));
  };
  builder.loop(start, end, a.depth, (first) => {
    let current: Value[][] = carried;
    let running: readonly Value[] = sums;
    for (let step = 1; step <= steps; step++) {
      if (step === steps) {
        freeStage();
        commitAndFetch(first.add(2 * a.depth));
      }
      const following = read(step % steps);
      running = accumulate(running, current);
      current = following;
    }
    const next = [...running, ...current.flat()];
    for (const [at, variable] of [...sums, ...carried.flat()].entries()) variable.set(next[at]);
  });

  const inOrder = sums.map((sum, at) => [builder.pack(asRow(at, lanesOf(sum)))]);
  const leads = team.member.eq(0);
  const cost = epilogue.terms.reduce((sum, term) => sum + (term.kind === 'apply' ? ELEMENTWISE[term.op].cost : 0), 0);
  forEachRow(team.combine('sum', inOrder).flat(), cost > MAX_UNROLLED_COST, (at, totals) => {
    const y = top.add(fragments[0].position(at));
    const results = range(columns / outputLanes).map((vector) => {
      const x = left.add(fragments[1].position(builder.index(vector * outputLanes)));
      const point = [layer, y.min(a.length.sub(1)), x.min(b.length.sub(outputLanes))];
      const value = resultAt(epilogue, point, outputLanes, sliceLanes(totals, vector * outputLanes, outputLanes));
      const inside = y.lt(a.length).and(x.lt(b.length));
      return { point, value, live: slices > 1 ? inside.and(leads) : inside };
    });
    for (const { point, live, value } of results) builder.branch(live, () => storeAt(epilogue.output, point, value));
  });
}

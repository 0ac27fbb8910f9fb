/**
 * The tiled product, on ordinary multiply-adds. A workgroup walks the depth through tiles in shared memory, and each
 * thread keeps a block of the result in registers.
 *
 * Two waits are hidden. A tile is fetched a whole turn of the loop before it is needed, where no compiler can move
 * the loads down to their use. And the barrier falls before a tile's
 * last step, so the first fragments of the next tile are read during it.
 */
import { ELEMENT_BYTES } from '../../ir/kernel.ts';
import type { Value, Variable } from '../../ir/value.ts';
import { REGISTER_TYPE } from '../../ops/storage.ts';
import type { Bound, ValueSlot } from '../launch.ts';
import { type EpilogueSpec, resultAt } from './epilogue.ts';
import { range, type Thread, VECTOR_BYTES } from './grid.ts';
import { lanesOf, storeAt, unflatten } from './site.ts';
import { Team } from './team.ts';
import { type LoaderSpec, TileLoader } from './tile-loader.ts';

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
  position(at: number): Value {
    return this.#first.add(this.#offsets[Math.floor(at / this.#lanes)] + (at % this.#lanes));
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

/** Rows run back and forth, so that each multiply-add shares an operand with the one before. */
function accumulate(sums: readonly Variable[][], a: readonly Value[], b: readonly Value[]): void {
  sums.forEach((row, i) => {
    for (const j of i % 2 === 0 ? range(row.length) : range(row.length).reverse()) {
      row[j].set(multiplyAdd(a[i], b[j], row[j]));
    }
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
  const nothing = builder.constant(REGISTER_TYPE[a.dtype], 0);
  const sums = range(rows).map(() => range(columns).map(() => builder.variable(nothing)));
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
    for (let step = 1; step <= steps; step++) {
      if (step === steps) {
        freeStage();
        commitAndFetch(first.add(2 * a.depth));
      }
      const following = read(step % steps);
      accumulate(sums, current[0], current[1]);
      current = following;
    }
    const elements = current.flat();
    for (const [at, variable] of carried.flat().entries()) variable.set(elements[at]);
  });

  const totals = team.combine(
    'sum',
    sums.flat().map((sum) => [sum]),
  );
  const leads = team.member.eq(0);
  for (let i = 0; i < rows; i++) {
    const y = top.add(fragments[0].position(i));
    const results = range(columns / outputLanes).map((vector) => {
      const first = i * columns + vector * outputLanes;
      const x = left.add(fragments[1].position(vector * outputLanes));
      const point = [layer, y.min(a.length.sub(1)), x.min(b.length.sub(outputLanes))];
      const anchor = builder.pack(totals.slice(first, first + outputLanes).flat());
      const inside = y.lt(a.length).and(x.lt(b.length));
      return {
        point,
        live: slices > 1 ? inside.and(leads) : inside,
        value: resultAt(epilogue, point, outputLanes, anchor),
      };
    });
    for (const { point, live, value } of results) builder.branch(live, () => storeAt(epilogue.output, point, value));
  }
}

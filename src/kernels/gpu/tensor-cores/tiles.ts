/** What both tensor-core kernels share: their view of a product, the order of tiles, and adding up chunks of k. */
import { ceilDivide } from '../../../core/shape.ts';
import type { Builder } from '../../../ir/builder.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { type Bound, type BufferSlot, buffer, fixed, size, ValueSlot } from '../../launch.ts';
import { type EpilogueSpec, epilogueSpec } from '../epilogue.ts';
import { alignmentOf, range } from '../grid.ts';
import { Domain, lanesOf, type Point, type SiteSpec } from '../site.ts';
import type { HalfType } from './instructions.ts';
import { type Halves, packingOf } from './operands.ts';
import { type Method, type Product, type Source, stagesOf, stagesPerSegment } from './product.ts';
import { magnitudePerLoss } from './scaling.ts';

/** Tiles run down bands of this many rows, so that those in flight cover a square and share their operands in cache. */
const BAND_ROWS = 2048;
/**
 * Tensor cores truncate, by up to 120 × 2⁻²⁴ of a chunk's magnitudes for each split stage in it. So chunks are added
 * up in ordinary f32, and are short enough for that to fit the bound of a dot product of length k.
 */
const K_PER_CHUNK_STAGE = 160;
const MAX_CHUNK_STAGES = 4;

/** A product whose operands have been given places. */
export interface PlacedProduct extends Product {
  readonly halves: readonly [Halves, Halves];
  /** The buffer of the word that asks for the fallback. */
  readonly flag: number;
}

type Pair = readonly [ValueSlot, ValueSlot];

export interface TilesSpec {
  readonly method: Method;
  readonly type: HalfType;
  readonly rows: number;
  readonly columns: number;
  readonly counts: Readonly<Record<'m' | 'n' | 'down' | 'across' | 'tiles' | 'stages' | 'chunkStages', ValueSlot>>;
  /** For each operand, 1 if it differs along the batch. */
  readonly batched: Pair;
  readonly window?: Readonly<Record<'size' | 'stride' | 'dilation' | 'padding' | 'image' | 'output', Pair>> & {
    readonly stagesPerTap: ValueSlot;
  };
  readonly lanes: number;
  readonly epilogue: EpilogueSpec;
  readonly scaling?: {
    readonly tables: readonly { readonly unscales: SiteSpec; readonly losses: SiteSpec }[];
    readonly magnitudePerLoss: ValueSlot;
    readonly flag: BufferSlot;
  };
}

export type Tiles = Bound<TilesSpec>;

export function tileCount({ batches, m, n }: Product, rows: number, columns: number): number {
  return batches * ceilDivide(m, rows) * ceilDivide(n, columns);
}

/** Results are stored up to `maxLanes` columns at a time. */
export function tilesSpec(product: PlacedProduct, rows: number, columns: number, maxLanes: number): TilesSpec {
  const { step, method, a, b, m, n, k, halves } = product;
  const domain = new Domain(product.dimensions);
  const vectors = { along: 2, lanes: alignmentOf(maxLanes, [product.columnRun]) };
  const tablesOf = (source: Source, operand: number): { unscales: SiteSpec; losses: SiteSpec } => {
    const { unscales, losses } = packingOf(source, method);
    const site = (offset: number): SiteSpec =>
      domain.site({ strides: source.scaleStrides, offset }, buffer(halves[operand].buffer, 'f32'), vectors);
    return { unscales: site(unscales), losses: site(losses) };
  };
  const pair = (values: readonly number[]): Pair => [size(values[values.length - 2]), size(values[values.length - 1])];
  return {
    method,
    type: a.dtype === 'bf16' ? 'bf16' : 'f16',
    rows,
    columns,
    counts: {
      m: size(m),
      n: size(n),
      down: size(ceilDivide(m, rows)),
      across: size(ceilDivide(n, columns)),
      tiles: size(tileCount(product, rows, columns)),
      stages: size(stagesOf(product)),
      chunkStages: size(Math.max(1, Math.min(MAX_CHUNK_STAGES, Math.floor(k / K_PER_CHUNK_STAGE)))),
    },
    batched: [fixed(Number(halves[0].batches > 1)), fixed(Number(halves[1].batches > 1))],
    window:
      step.kind === 'conv' && b.isImage
        ? {
            size: pair(step.window.size),
            stride: pair(step.window.stride),
            dilation: pair(step.window.dilation),
            padding: pair(step.window.padding),
            image: pair(step.imageShape),
            output: pair(step.outputShape),
            stagesPerTap: size(stagesPerSegment(b, method)),
          }
        : undefined,
    lanes: vectors.lanes,
    epilogue: epilogueSpec(product.epilogue, domain, vectors, product.target),
    scaling:
      method === 'halves'
        ? undefined
        : {
            tables: [a, b].map(tablesOf),
            magnitudePerLoss: new ValueSlot('f32', magnitudePerLoss(method, k), false),
            flag: buffer(product.flag, 'i32', true),
          },
  };
}

/** The first point of a tile: [batch, row, column]. */
export function tileOrigin({ counts: { down, across }, rows, columns }: Tiles, tile: Value): Point {
  const bandTiles = BAND_ROWS / rows;
  const inBatch = tile.rem(down.mul(across));
  const [band, inBand] = [inBatch.div(across.mul(bandTiles)), inBatch.rem(across.mul(bandTiles))];
  const height = down.sub(band.mul(bandTiles)).min(bandTiles);
  const row = band.mul(bandTiles).add(inBand.rem(height));
  return [tile.div(down.mul(across)), row.mul(rows), inBand.div(height).mul(columns)];
}

type Window = NonNullable<Tiles['window']>;

/** The image of a column, and the [y, x] of its window's corner. */
export function windowAt({ output, stride, padding }: Window, column: Value): { image: Value; corner: Value[] } {
  const line = column.div(output[1]);
  const position = [line.rem(output[0]), column.rem(output[1])];
  return { image: line.div(output[0]), corner: position.map((at, axis) => at.mul(stride[axis]).sub(padding[axis])) };
}

/** A stage's position among its tap's channels, and the tap's [y, x] from the corner. */
export function tapAt({ size: taps, dilation, stagesPerTap }: Window, stage: Value): { stage: Value; offset: Value[] } {
  const tap = stage.div(stagesPerTap);
  return {
    stage: stage.rem(stagesPerTap),
    offset: [tap.div(taps[1]).mul(dilation[0]), tap.rem(taps[1]).mul(dilation[1])],
  };
}

export interface Sums {
  readonly sum: Value;
  /** A lower bound on the sum of its terms' magnitudes. */
  readonly magnitude: Value;
}

/** A warp's fragments: a grid of them, whose rows lie 16 apart and columns 8 apart. */
export class Accumulator {
  /** How many of each one thread holds. */
  readonly rows: number;
  readonly columns: number;
  /** What the tensor cores add to. */
  readonly fragments: Variable[][];
  /** When split, the sum of the chunks before the one in `fragments`. */
  readonly #earlier: Variable[][] | undefined;
  readonly #builder: Builder;
  readonly #tiles: Tiles;

  constructor(builder: Builder, tiles: Tiles, down: number, across: number) {
    const zeros = (): Variable[][] =>
      range(down).map(() => range(across).map(() => builder.variable(builder.constant('f32', 0, 4))));
    this.rows = 2 * down;
    this.columns = 2 * across;
    this.#builder = builder;
    this.#tiles = tiles;
    this.fragments = zeros();
    this.#earlier = tiles.method === 'split' ? zeros() : undefined;
  }

  /** Calls `multiply` on each chunk of stages. It must replace what the fragments held. */
  eachChunk(multiply: (start: Value, end: Value) => void): void {
    const { stages, chunkStages } = this.#tiles.counts;
    const [earlier, latest] = [this.#earlier?.flat(), this.fragments.flat()];
    if (!earlier) multiply(stages.like(0), stages);
    else {
      this.#builder.loop(0, stages, chunkStages, (start) => {
        for (const [at, sum] of earlier.entries()) sum.set(sum.add(latest[at]));
        multiply(start, start.add(chunkStages).min(stages));
      });
    }
  }

  /** One of the thread's rows, at `lanes` of its columns. */
  sumsAt(row: number, column: number, lanes: number): Sums {
    const first = 2 * (row % 2) + (column % 2);
    const parts = [this.fragments, ...(this.#earlier ? [this.#earlier] : [])].map((grid) =>
      this.#builder.pack(lanesOf(grid[row >> 1][column >> 1]).slice(first, first + lanes)),
    );
    const total = (terms: readonly Value[]): Value => terms.reduce((sum, term) => sum.add(term));
    return { sum: total(parts), magnitude: total(parts.map((part) => part.abs())) };
  }
}

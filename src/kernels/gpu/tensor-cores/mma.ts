/**
 * Products on Ampere and later, one tile per workgroup. Every thread helps to copy stages into a ring in shared
 * memory, a few ahead, and each warp multiplies its part of the tile from there.
 *
 * A line's stage is eight pieces of 16 bytes. Piece p of line l sits at p xor (l % 8), so that the eight lines of one
 * matrix load fall in different banks.
 */
import type { Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import { type Bound, type BufferSlot, buffer, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import { type Footprint, gpuLaunch, range, type Thread } from '../grid.ts';
import { lanesOf, type Point } from '../site.ts';
import { Instructions, type Place, WARP } from './instructions.ts';
import { type Method, pairingsOf, STAGE_BYTES } from './product.ts';
import { storeFragments } from './results.ts';
import type { CudaTarget } from './target.ts';
import {
  Accumulator,
  type PlacedProduct,
  type TilesSpec,
  tapAt,
  tileCount,
  tileOrigin,
  tilesSpec,
  windowAt,
} from './tiles.ts';

const PIECES = 8;
const PIECE_BYTES = STAGE_BYTES / PIECES;
const PIECE_WORDS = PIECE_BYTES / 4;
const STAGE_WORDS = STAGE_BYTES / 4;
/** Warps lie in two rows. */
const WARPS_DOWN = 2;

export interface MmaSchedule {
  readonly rows: number;
  readonly columns: number;
  readonly warps: number;
  /** Stages in the ring. */
  readonly depth: number;
}

interface MmaSpec extends MmaSchedule {
  readonly tiles: TilesSpec;
  readonly operands: readonly {
    readonly words: BufferSlot;
    readonly lines: ValueSlot;
    readonly pitchWords: ValueSlot;
  }[];
}

export function mmaFootprint({ rows, columns, warps, depth }: MmaSchedule, method: Method): Footprint {
  const sums = ((method === 'split' ? 2 : 1) * rows * columns) / (warps * WARP);
  return { workgroupSize: warps * WARP, registers: sums + 64, sharedBytes: depth * (rows + columns) * STAGE_BYTES };
}

/** Both operands must be packed. */
export function mmaLaunch(product: PlacedProduct, schedule: MmaSchedule, target: CudaTarget): Launch {
  const { rows, columns, warps } = schedule;
  const operands = product.halves.map((halves) => ({
    words: buffer(halves.buffer, 'i32'),
    lines: size(halves.lines),
    pitchWords: size(halves.pitch / 2),
  }));
  const spec: MmaSpec = { ...schedule, tiles: tilesSpec(product, rows, columns, 2), operands };
  const groups = tileCount(product, rows, columns);
  return gpuLaunch(multiply, spec, { name: 'product_mma', target, workgroupSize: warps * WARP, groups });
}

function multiply(thread: Thread, spec: Bound<MmaSpec>): void {
  const { builder, id, group } = thread;
  const { rows, columns, warps, depth, tiles } = spec;
  const gpu = new Instructions(builder);
  const ring = builder.shared('i32', depth * (rows + columns) * STAGE_WORDS);
  const origin = tileOrigin(tiles, group);
  const [warp, lane] = [id.div(WARP), id.rem(WARP)];
  const [height, width] = [rows / WARPS_DOWN, (columns * WARPS_DOWN) / warps];
  const [top, left] = [warp.rem(WARPS_DOWN).mul(height), warp.div(WARPS_DOWN).mul(width)];
  const accumulator = new Accumulator(builder, tiles, height / 16, width / 8);

  const copyStage = stageCopier(thread, spec, ring, origin);
  const prefetch = (stage: Value): void => {
    builder.branch(stage.lt(tiles.counts.stages), () => copyStage(stage));
    gpu.commitCopies();
  };
  for (const stage of range(depth - 1)) prefetch(builder.index(stage));

  // A 16 × 16 block of `a` is loaded as its upper left, lower left, upper right and lower right quarters. One of `b`
  // comes as both halves of k for eight columns, then for the next eight.
  const [inEight, second, upper] = [lane.rem(8), lane.div(8).rem(2), lane.div(16)];
  const loaders = [
    { line: top.add(second.mul(8)), piece: upper },
    { line: left.add(rows).add(upper.mul(8)), piece: second },
  ];
  const multiplyStage = (stage: Value): void => {
    const loaded = new Map<string, Value>();
    const block = (operand: number, position: number, sixteenth: number): Value => {
      const { line, piece } = loaders[operand];
      const key = [operand, position, sixteenth].join();
      const place = (): Place => pieceAt(spec, ring, stage, line.add(inEight), 16 * position, piece.add(2 * sixteenth));
      const words = loaded.get(key) ?? gpu.loadMatrices(place());
      loaded.set(key, words);
      return words;
    };
    for (const [a, b] of pairingsOf(tiles.method)) {
      for (const [down, fragments] of accumulator.fragments.entries()) {
        for (const [across, fragment] of fragments.entries()) {
          const words = lanesOf(block(1, across >> 1, b)).slice(2 * (across % 2), 2 * (across % 2) + 2);
          gpu.warpProduct(tiles.type, fragment, block(0, down, a), builder.pack(words));
        }
      }
    }
  };

  accumulator.eachChunk((start, end) => {
    for (const fragment of accumulator.fragments.flat()) fragment.set(0);
    builder.loop(start, end, 1, (stage) => {
      gpu.waitCopies(depth - 2);
      // Past this, the stage has arrived from every thread, and every warp is done with the slot to be refilled.
      builder.barrier();
      prefetch(stage.add(depth - 1));
      multiplyStage(stage);
    });
  });
  storeFragments(tiles, accumulator, [origin[0], origin[1].add(top), origin[2].add(left)], lane);
}

/** A piece of line `line + further` in a stage's slot. `further` is a multiple of eight. */
function pieceAt(
  { rows, columns, depth }: Bound<MmaSpec>,
  ring: Memory,
  stage: Value,
  line: Value,
  further: number,
  piece: Value,
): Place {
  const start = stage
    .rem(depth)
    .mul(rows + columns)
    .add(line)
    .mul(STAGE_WORDS);
  return [ring, start.add(piece.xor(line.rem(PIECES)).mul(PIECE_WORDS)).add(further * STAGE_WORDS)];
}

/** Returns what starts this thread's copies for a stage. Lines past an edge repeat the last one. */
function stageCopier(
  { builder, id, workgroupSize }: Thread,
  spec: Bound<MmaSpec>,
  ring: Memory,
  origin: Point,
): (stage: Value) => void {
  const { rows, columns, tiles } = spec;
  const gpu = new Instructions(builder);
  const [firstLine, piece] = [id.div(PIECES), id.rem(PIECES)];
  const linesPerPass = workgroupSize / PIECES;
  const copies = range((rows + columns) / linesPerPass).map((pass) => {
    const further = pass * linesPerPass;
    const operand = Number(further >= rows);
    const { words, lines, pitchWords } = spec.operands[operand];
    const wanted = origin[1 + operand].add(firstLine).add(further - operand * rows);
    const line = wanted.min((operand ? tiles.counts.n : tiles.counts.m).sub(1));
    const copy = (stage: Value, sourceLine: Value, sourceStage: Value, bytes: Value): void => {
      const from = sourceLine.mul(pitchWords).add(piece.mul(PIECE_WORDS)).add(sourceStage.mul(STAGE_WORDS));
      gpu.copyAsync(pieceAt(spec, ring, stage, firstLine, further, piece), [words, from], bytes);
    };
    const window = operand === 1 ? tiles.window : undefined;
    if (!window) {
      const sourceLine = origin[0].mul(tiles.batched[operand]).mul(lines).add(line);
      return (stage: Value): void => copy(stage, sourceLine, stage, builder.index(PIECE_BYTES));
    }
    const { image, corner } = windowAt(window, line);
    return (stage: Value): void => {
      const tap = tapAt(window, stage);
      const [y, x] = corner.map((at, axis) => at.add(tap.offset[axis]));
      const isInside = y.ge(0).and(y.lt(window.image[0])).and(x.ge(0)).and(x.lt(window.image[1]));
      const pixel = image.mul(lines).add(y.mul(window.image[1])).add(x);
      copy(stage, isInside.select(pixel, 0), tap.stage, isInside.select(builder.index(PIECE_BYTES), 0));
    };
  });
  return (stage) => {
    for (const copy of copies) copy(stage);
  };
}

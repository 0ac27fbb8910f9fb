/**
 * Packs operands of any strides into padded lines of halves, scaling and splitting f32 on the way.
 *
 * A workgroup owns a strip of lines for all of k. It reads them once for their largest magnitudes, and again, from
 * cache where they fit, to convert them. A thread moves a piece of eight k at a time, of one line, or of four where
 * lines are the contiguous axis; either way reads and writes fill whole sectors with no pass through shared memory.
 */
import { ceilDivide, sizeOf } from '../../../core/shape.ts';
import { fromHalf } from '../../../ir/halves.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';
import { ELEMENT_TYPE } from '../../../ops/storage.ts';
import { type Bound, type BufferSlot, buffer, fixed, size, type ValueSlot } from '../../launch.ts';
import type { Launch } from '../../program.ts';
import type { GpuTarget } from '../../target.ts';
import { alignmentOf, ceilPowerOfTwo, gpuLaunch, range, type Thread } from '../grid.ts';
import { Domain, lanesOf, loadAt, type SiteSpec } from '../site.ts';
import { Instructions, WARP } from './instructions.ts';
import { packingOf } from './operands.ts';
import { type Method, type Source, STAGE_HALVES, stagesPerSegment } from './product.ts';
import { isLossy, magnitudeOf, raisePeak, scaleFor } from './scaling.ts';

const WORKGROUP_SIZE = 256;
const PIECE = 8;
const PIECE_WORDS = PIECE / 2;
/** Pieces of high parts in a split stage. */
const SPLIT_PIECES = STAGE_HALVES / PIECE / 2;
/** Strips are narrowed until each compute unit has about this many, which keeps enough loads in flight. */
const STRIPS_PER_UNIT = 1.5;

/** A source, with the positions of its buffer and of its packed copy. */
export interface PackJob {
  readonly source: Source;
  readonly from: number;
  readonly to: number;
}

/** A workgroup's threads are numbered as [lineThreads / neighbours, kThreads, neighbours]. */
interface Arrangement {
  readonly linesPerThread: number;
  readonly kThreads: number;
  /** Consecutive threads that take consecutive lines. */
  readonly neighbours: number;
  /** Lanes of one load, along the contiguous axis. */
  readonly lanes: number;
}

interface OperandSpec extends Arrangement {
  readonly site: SiteSpec;
  readonly words: BufferSlot;
  readonly tables: BufferSlot;
  /** By name, sizes in the source and positions in its `Packing`. */
  readonly counts: Readonly<
    Record<'lines' | 'length' | 'pieces' | 'strips' | 'groups' | 'pitchWords' | 'unscales' | 'losses', ValueSlot>
  >;
  readonly piecesPerSegment: ValueSlot | undefined;
  readonly peaks: { readonly start: ValueSlot; readonly perImage: ValueSlot } | undefined;
}

interface PackSpec {
  readonly method: Method;
  readonly operands: readonly OperandSpec[];
  readonly flag: BufferSlot | undefined;
}

/** One launch for all the jobs, which also clears the word in the buffer `flag`. */
export function packLaunch(jobs: readonly PackJob[], method: Method, target: GpuTarget, flag?: number): Launch {
  const operands = jobs.map((job) => operandSpec(job, method, target));
  const groups = operands.reduce((total, { counts }) => total + (counts.groups.value as number), 0);
  const spec: PackSpec = { method, operands, flag: flag === undefined ? undefined : buffer(flag, 'i32', true) };
  return gpuLaunch(packAll, spec, {
    name: 'pack_halves',
    target,
    workgroupSize: WORKGROUP_SIZE,
    groups: Math.max(1, groups),
  });
}

function arrange(source: Source, pieces: number, target: GpuTarget): Arrangement {
  const [lineStride, , kStride] = source.strides.slice(-3).map(Math.abs);
  if (lineStride === 0 || lineStride >= kStride) {
    const kThreads = Math.min(Math.max(ceilPowerOfTwo(pieces / 2), SPLIT_PIECES), WORKGROUP_SIZE);
    return { linesPerThread: 1, kThreads, neighbours: 1, lanes: alignmentOf(PIECE, [source.length]) };
  }
  const linesPerThread = 4;
  const strips = (kThreads: number): number =>
    (sizeOf(source.batch) * source.lines * kThreads) / (linesPerThread * WORKGROUP_SIZE);
  let kThreads = Math.min(ceilPowerOfTwo(pieces), WARP);
  while (kThreads < Math.min(pieces, WORKGROUP_SIZE / 2) && strips(kThreads) < STRIPS_PER_UNIT * target.computeUnits)
    kThreads *= 2;
  const neighbours = Math.min(WARP / SPLIT_PIECES, WORKGROUP_SIZE / kThreads);
  return { linesPerThread, kThreads, neighbours, lanes: alignmentOf(linesPerThread, [source.lines]) };
}

function operandSpec({ source, from, to }: PackJob, method: Method, target: GpuTarget): OperandSpec {
  const { batch, lines, segments, length } = source;
  const { pitch, unscales, losses, peaks, peaksPerImage } = packingOf(source, method);
  const piecesPerSegment = stagesPerSegment(source, method) * (method === 'split' ? SPLIT_PIECES : 2 * SPLIT_PIECES);
  const arrangement = arrange(source, segments * piecesPerSegment, target);
  const { linesPerThread, kThreads, lanes } = arrangement;
  const strips = ceilDivide(lines, (linesPerThread * WORKGROUP_SIZE) / kThreads);
  const domain = new Domain([batch, source.lineShape, [segments], [length]]);
  const sizeOrOne = (value: number): ValueSlot => (value === 1 ? fixed(1) : size(value));
  return {
    ...arrangement,
    site: domain.site(source, buffer(from, ELEMENT_TYPE[source.dtype]), { along: linesPerThread > 1 ? 1 : 3, lanes }),
    words: buffer(to, 'i32', true),
    tables: buffer(to, 'f32', true),
    counts: {
      lines: size(lines),
      length: size(length),
      pieces: size(segments * piecesPerSegment),
      strips: sizeOrOne(strips),
      groups: size(sizeOf(batch) * strips),
      pitchWords: size(pitch / 2),
      unscales: size(unscales),
      losses: size(losses),
    },
    piecesPerSegment: segments > 1 ? size(piecesPerSegment) : undefined,
    peaks: peaksPerImage > 0 ? { start: size(peaks), perImage: size(peaksPerImage) } : undefined,
  };
}

function packAll(thread: Thread, { method, operands, flag }: Bound<PackSpec>): void {
  const { builder, id } = thread;
  if (flag) builder.branch(thread.group.add(id).eq(0), () => builder.store(flag, 0, builder.constant('i32', 0)));
  let first = builder.index(0);
  for (const operand of operands) {
    const group = thread.group.sub(first);
    builder.branch(group.ge(0).and(group.lt(operand.counts.groups)), () =>
      new Strip({ ...thread, group }, operand, method).pack(),
    );
    first = first.add(operand.counts.groups);
  }
}

/** One thread's part of a strip. */
class Strip {
  readonly #thread: Thread;
  readonly #spec: Bound<OperandSpec>;
  readonly #method: Method;
  readonly #gpu: Instructions;
  readonly #batch: Value;
  readonly #kThread: Value;
  /** For each of its lines: the position in the operand, and in the strip. */
  readonly #lines: Value[];
  readonly #slots: Value[];
  readonly #stripLines: number;

  constructor(thread: Thread, spec: Bound<OperandSpec>, method: Method) {
    const { id, group, builder } = thread;
    const { linesPerThread, kThreads, neighbours, counts } = spec;
    this.#thread = thread;
    this.#spec = spec;
    this.#method = method;
    this.#gpu = new Instructions(builder);
    this.#batch = group.div(counts.strips);
    this.#kThread = id.div(neighbours).rem(kThreads);
    this.#stripLines = (linesPerThread * WORKGROUP_SIZE) / kThreads;
    const lineThread = id
      .div(neighbours * kThreads)
      .mul(neighbours)
      .add(id.rem(neighbours));
    this.#slots = range(linesPerThread).map((line) => lineThread.mul(linesPerThread).add(line));
    this.#lines = this.#slots.map((slot) => group.rem(counts.strips).mul(this.#stripLines).add(slot));
  }

  pack(): void {
    if (this.#method !== 'halves') {
      this.#packScaled();
      return;
    }
    this.#eachPiece((piece, elements) => {
      for (const [line, bits] of elements.entries()) {
        this.#store(
          line,
          piece,
          pairsOf(bits).map(([low, high]) => low.or(high.shiftLeft(16))),
        );
      }
    });
  }

  #packScaled(): void {
    const { builder, id } = this.#thread;
    const { counts, tables, peaks } = this.#spec;
    const [sharedPeaks, sharedLosses] = range(2).map(() => builder.shared('i32', this.#stripLines));
    const zero = builder.constant('i32', 0);
    builder.loop(id, this.#stripLines, WORKGROUP_SIZE, (slot) => {
      for (const table of [sharedPeaks, sharedLosses]) builder.store(table, slot, zero);
    });
    builder.barrier();
    const slots = peaks ? this.#slots.map(() => builder.index(0)) : this.#slots;
    this.#measure(sharedPeaks);
    builder.barrier();

    const scales = slots.map((slot) => scaleFor(builder.load(sharedPeaks, slot)));
    const losses = slots.map(() => builder.variable(zero));
    this.#eachPiece((piece, elements) => {
      for (const [line, floats] of elements.entries()) {
        const scaled = floats.map((float) => float.mul(scales[line].scale));
        for (const [at, float] of floats.entries()) {
          losses[line].set(isLossy(float, scaled[at], this.#method).select(losses[line].add(1), losses[line]));
        }
        this.#storeScaled(line, piece, scaled);
      }
    });
    for (const [line, count] of losses.entries()) {
      const isCounted = count.gt(0).and(this.#lines[line].lt(counts.lines));
      builder.branch(isCounted, () => this.#gpu.atomic('add', [sharedLosses, slots[line]], count));
    }
    builder.barrier();

    if (peaks) {
      builder.branch(id.eq(0), () => {
        const count = builder.load(sharedLosses, 0);
        builder.branch(count.gt(0), () =>
          this.#gpu.atomic('add', [tables, counts.losses.add(this.#batch)], count.convert('f32')),
        );
        builder.branch(this.#lines[0].eq(0), () =>
          builder.store(tables, counts.unscales.add(this.#batch), scales[0].unscale),
        );
      });
      return;
    }
    for (const [line, position] of this.#lines.entries()) {
      builder.branch(this.#kThread.eq(0).and(position.lt(counts.lines)), () => {
        const entry = this.#batch.mul(counts.lines).add(position);
        builder.store(tables, counts.unscales.add(entry), scales[line].unscale);
        builder.store(tables, counts.losses.add(entry), builder.load(sharedLosses, slots[line]).convert('f32'));
      });
    }
  }

  /** Leaves each line's largest magnitude at its slot, or the whole image's at slot 0. */
  #measure(shared: Memory): void {
    const { builder, id } = this.#thread;
    const { peaks, words, neighbours, kThreads } = this.#spec;
    if (peaks) {
      const peak = builder.load(
        words,
        peaks.start.add(this.#batch.mul(peaks.perImage)).add(id.min(peaks.perImage.sub(1))),
      );
      raisePeak(this.#thread, [shared, builder.index(0)], peak, 1, WARP);
      return;
    }
    const largest = this.#slots.map(() => builder.variable(builder.constant('i32', 0)));
    builder.loop(this.#kThread, this.#spec.counts.pieces, kThreads, (piece) => {
      for (const [line, floats] of this.#load(piece).entries()) {
        for (const float of floats) largest[line].set(largest[line].max(magnitudeOf(float)));
      }
    });
    for (const [line, peak] of largest.entries()) {
      raisePeak(this.#thread, [shared, this.#slots[line]], peak, neighbours, Math.min(kThreads, WARP / neighbours));
    }
  }

  /** Last piece first, as those are the likeliest to be still in cache. */
  #eachPiece(visit: (piece: Value, elements: Value[][]) => void): void {
    const { counts, kThreads } = this.#spec;
    this.#thread.builder.loop(this.#kThread, counts.pieces, kThreads, (fromEnd) => {
      const piece = counts.pieces.sub(1).sub(fromEnd);
      visit(piece, this.#load(piece));
    });
  }

  /** By line, then k. Elements past the end of k are zero, and lines past the end repeat earlier ones. */
  #load(piece: Value): Value[][] {
    const { site, counts, piecesPerSegment, linesPerThread, lanes } = this.#spec;
    const segment = piecesPerSegment ? piece.div(piecesPerSegment) : piece.like(0);
    const first = piece.sub(segment.mul(piecesPerSegment ?? 0)).mul(PIECE);
    const [lineLanes, kLanes] = linesPerThread > 1 ? [lanes, 1] : [1, lanes];
    const elements = this.#lines.map((): Value[] => []);
    for (let line = 0; line < linesPerThread; line += lineLanes) {
      for (let at = 0; at < PIECE; at += kLanes) {
        const k = first.add(at);
        const point = [
          this.#batch,
          this.#lines[line].min(counts.lines.sub(lineLanes)),
          segment,
          k.min(counts.length.sub(kLanes)),
        ];
        const loaded = k.lt(counts.length).select(loadAt(site, point, lanes), 0);
        for (const [lane, element] of lanesOf(loaded).entries()) elements[line + (lane % lineLanes)].push(element);
      }
    }
    return elements;
  }

  #storeScaled(line: number, piece: Value, scaled: readonly Value[]): void {
    const pairs = pairsOf(scaled);
    const highs = pairs.map(([even, odd]) => this.#gpu.packHalves(even, odd));
    if (this.#method === 'rounded') {
      this.#store(line, piece, highs);
      return;
    }
    const lows = pairs.map(([even, odd], at) =>
      this.#gpu.packHalves(
        even.sub(fromHalf(highs[at].and(0xffff))),
        odd.sub(fromHalf(highs[at].shiftRightUnsigned(16))),
      ),
    );
    const position = piece.add(piece.div(SPLIT_PIECES).mul(SPLIT_PIECES));
    this.#store(line, position, highs);
    this.#store(line, position.add(SPLIT_PIECES), lows);
  }

  #store(line: number, position: Value, packed: readonly Value[]): void {
    const { builder } = this.#thread;
    const { counts, words } = this.#spec;
    const start = this.#batch.mul(counts.lines).add(this.#lines[line]).mul(counts.pitchWords);
    const index = start.add(position.mul(PIECE_WORDS));
    builder.branch(this.#lines[line].lt(counts.lines), () => builder.store(words, index, builder.pack(packed)));
  }
}

function pairsOf(values: readonly Value[]): Value[][] {
  return range(values.length / 2).map((pair) => values.slice(2 * pair, 2 * pair + 2));
}

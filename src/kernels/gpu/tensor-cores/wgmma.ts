/**
 * Products on Hopper. One workgroup stays on each compute unit and takes tile after tile.
 *
 * Its first warpgroup is the producer: one thread tells the copy engine to fill a ring of stages in shared memory,
 * running ahead into the next tile while results are stored. Each consumer multiplies 64 rows straight from the
 * ring. In a cluster, two workgroups take tiles one above the other, and each fetches half of `b` for both.
 */
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';
import { type Bound, size, type ValueSlot } from '../../launch.ts';
import { gpuLaunch, range, type Thread } from '../grid.ts';
import { moved, type Point } from '../site.ts';
import { Instructions, type Place, type SharedMatrix, WARP } from './instructions.ts';
import { type Method, pairingsOf, STAGE_BYTES, STAGE_HALVES } from './product.ts';
import { StagedTile, storeFragments } from './results.ts';
import type { CudaTarget, MappedLaunch } from './target.ts';
import { BLOCK_LINES, tensorMapsFor } from './tensor-maps.ts';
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

const WARPGROUP = 4 * WARP;
export const WARPGROUP_ROWS = 64;
/** With two consumers, the other warpgroups hand over the registers that they do not need. */
const REGISTERS = { producer: 40, consumer: 232, consumerBesideStorer: 184, storer: 104 } as const;
const BARRIER_BYTES = 8;
/** More stages than this hide no more latency. */
const MAX_DEPTH = 8;

export interface WgmmaSchedule {
  /** Of one workgroup's tile. */
  readonly rows: number;
  readonly columns: number;
  /** Warpgroups that multiply: stacked if the tile has the rows for that, and otherwise side by side. */
  readonly consumers: number;
  readonly cluster: number;
  /** Whether results pass through shared memory to a last warpgroup, the storer. */
  readonly staged: boolean;
}

interface WgmmaSpec extends WgmmaSchedule {
  /** Its tiles are those of a whole cluster. */
  readonly tiles: TilesSpec;
  readonly depth: number;
  readonly transposed: readonly boolean[];
  readonly clusters: ValueSlot;
}

export function wgmmaThreads({ consumers, staged }: WgmmaSchedule): number {
  return (1 + consumers + Number(staged)) * WARPGROUP;
}

/** The stages that fit in shared memory. */
function wgmmaDepth({ rows, columns, staged }: WgmmaSchedule, method: Method, target: CudaTarget): number {
  const reserved =
    (staged ? StagedTile.bytes(rows, columns, method !== 'halves') : 0) + 2 * (MAX_DEPTH + 2) * BARRIER_BYTES;
  return Math.min(
    MAX_DEPTH,
    Math.floor((target.sharedBytesPerWorkgroup - reserved) / ((rows + columns) * STAGE_BYTES)),
  );
}

export function wgmmaLaunch(product: PlacedProduct, schedule: WgmmaSchedule, target: CudaTarget): MappedLaunch {
  const { rows, columns, cluster, staged } = schedule;
  const clusters = Math.min(tileCount(product, rows * cluster, columns), Math.floor(target.computeUnits / cluster));
  const spec: WgmmaSpec = {
    ...schedule,
    tiles: tilesSpec(product, rows * cluster, columns, staged ? 4 : 2),
    depth: wgmmaDepth(schedule, product.method, target),
    transposed: product.halves.map(({ isTransposed }) => isTransposed),
    clusters: size(clusters),
  };
  const grid = { name: 'product_wgmma', target, workgroupSize: wgmmaThreads(schedule), groups: clusters * cluster };
  return { ...gpuLaunch(multiply, spec, grid), tensorMaps: tensorMapsFor(product, rows, columns / cluster) };
}

/** Passes tiles from the consumers to the storer. */
interface Handover {
  readonly tile: StagedTile;
  readonly filled: Place;
  readonly drained: Place;
}

/** A position in the ring. Each slot has a barrier that says it is full, and one that says it is empty again. */
class Ring {
  readonly slot: Variable;
  /** Flips on each lap. */
  readonly parity: Variable;
  readonly #memories: readonly Memory[];
  readonly #spec: Bound<WgmmaSpec>;

  constructor(builder: Builder, memories: readonly Memory[], spec: Bound<WgmmaSpec>) {
    this.slot = builder.variable(builder.index(0));
    this.parity = builder.variable(builder.index(0));
    this.#memories = memories;
    this.#spec = spec;
  }

  /** The lines of `b` follow those of `a`. */
  line(line: Value | number): Place {
    return [
      this.#memories[0],
      this.slot
        .mul(this.#spec.rows + this.#spec.columns)
        .add(line)
        .mul(STAGE_BYTES),
    ];
  }

  full(slot: Value = this.slot): Place {
    return [this.#memories[1], slot];
  }

  empty(slot: Value = this.slot): Place {
    return [this.#memories[2], slot];
  }

  advance(): void {
    const wraps = this.slot.eq(this.#spec.depth - 1);
    this.parity.set(wraps.select(this.parity.xor(1), this.parity));
    this.slot.set(wraps.select(0, this.slot.add(1)));
  }
}

function multiply(thread: Thread, spec: Bound<WgmmaSpec>): void {
  const { builder, id } = thread;
  const { rows, columns, consumers, cluster, depth } = spec;
  const gpu = new Instructions(builder);
  const stages = builder.shared('u8', depth * (rows + columns) * STAGE_BYTES);
  const memories = [stages, builder.shared('f64', depth), builder.shared('f64', depth)];
  const newRing = (): Ring => new Ring(builder, memories, spec);
  const newBarrier = (): Place => [builder.shared('f64', 1), builder.index(0)];
  const handover = spec.staged
    ? { tile: new StagedTile(builder, spec.tiles, rows), filled: newBarrier(), drained: newBarrier() }
    : undefined;
  builder.branch(id.eq(0), () => {
    const ring = newRing();
    for (const slot of range(depth)) {
      gpu.initBarrier(ring.full(builder.index(slot)), 1);
      gpu.initBarrier(ring.empty(builder.index(slot)), (cluster * consumers * WARPGROUP) / WARP);
    }
    if (handover) {
      gpu.initBarrier(handover.filled, consumers * WARPGROUP);
      gpu.initBarrier(handover.drained, WARPGROUP);
    }
    gpu.publishBarriers();
  });
  if (cluster > 1) gpu.syncCluster(cluster);
  else builder.barrier();

  const warpgroup = gpu.uniform(id.div(WARPGROUP));
  const asProducer = (): void => {
    if (consumers > 1) gpu.setRegisters('dec', REGISTERS.producer);
    builder.branch(id.eq(0), () => produce(thread, spec, newRing()));
  };
  const asConsumer = (): void => {
    if (consumers > 1) gpu.setRegisters('inc', handover ? REGISTERS.consumerBesideStorer : REGISTERS.consumer);
    consume(thread, spec, newRing(), warpgroup.sub(1), handover);
  };
  const asStorer = ({ tile, filled, drained }: Handover): void => {
    if (consumers > 1) gpu.setRegisters('dec', REGISTERS.storer);
    eachTile(thread, spec, (origin, parity) => {
      gpu.waitBarrier(filled, parity);
      tile.drain(origin, id.rem(WARPGROUP), WARPGROUP);
      gpu.arrive(drained, builder.constant('bool', 1));
    });
  };
  builder.branch(warpgroup.eq(0), asProducer, () =>
    handover ? builder.branch(warpgroup.le(consumers), asConsumer, () => asStorer(handover)) : asConsumer(),
  );
  // Neither workgroup may leave while the other can still arrive at its barriers.
  if (cluster > 1) gpu.syncCluster(cluster);
}

/** `parity` is 0 for this workgroup's first tile, and flips with each one. */
function eachTile(
  { builder, group }: Thread,
  spec: Bound<WgmmaSpec>,
  visit: (origin: Point, parity: Value) => void,
): void {
  const parity = builder.variable(builder.index(0));
  builder.loop(group.div(spec.cluster), spec.tiles.counts.tiles, spec.clusters, (tile) => {
    visit(moved(tileOrigin(spec.tiles, tile), 1, group.rem(spec.cluster).mul(spec.rows)), parity);
    parity.set(parity.xor(1));
  });
}

function produce(thread: Thread, spec: Bound<WgmmaSpec>, ring: Ring): void {
  const { builder, group } = thread;
  const { rows, columns, cluster, tiles, transposed } = spec;
  const gpu = new Instructions(builder);
  const share = group.rem(cluster).mul(columns / cluster);
  eachTile(thread, spec, ([batch, row, column]) => {
    const windows = tiles.window && { window: tiles.window, ...windowAt(tiles.window, column.add(share)) };
    builder.loop(0, tiles.counts.stages, 1, (stage) => {
      const copyLines = (operand: number, to: Value, from: Value, count: number, sharers: number): void => {
        const [k, matrix] = [stage.mul(STAGE_HALVES), batch.mul(tiles.batched[operand])];
        for (let line = 0; line < count; line += transposed[operand] ? BLOCK_LINES : count) {
          const at = transposed[operand] ? [from.add(line), k, matrix] : [k, from, matrix];
          gpu.copyTensor(ring.line(to.add(line)), ring.full(), operand, at, [], sharers);
        }
      };
      gpu.waitBarrier(ring.empty(), ring.parity.xor(1));
      gpu.expectBytes(ring.full(), (rows + columns) * STAGE_BYTES);
      copyLines(0, builder.index(0), row, rows, 1);
      if (windows) {
        const tap = tapAt(windows.window, stage);
        const at = [tap.stage.mul(STAGE_HALVES), ...windows.corner.toReversed(), windows.image];
        gpu.copyTensor(ring.line(share.add(rows)), ring.full(), 1, at, tap.offset.toReversed(), cluster);
      } else copyLines(1, share.add(rows), column.add(share), columns / cluster, cluster);
      ring.advance();
    });
  });
}

function consume(
  thread: Thread,
  spec: Bound<WgmmaSpec>,
  ring: Ring,
  consumer: Value,
  handover: Handover | undefined,
): void {
  const { builder, id } = thread;
  const { rows, columns, consumers, cluster, tiles, transposed } = spec;
  const gpu = new Instructions(builder);
  const stacked = rows / WARPGROUP_ROWS;
  const width = (columns * stacked) / consumers;
  const [top, left] = [consumer.rem(stacked).mul(WARPGROUP_ROWS), consumer.div(stacked).mul(width)];
  const lane = id.rem(WARP);
  const previous = builder.variable(builder.index(0));
  const release = (isDue: Value): void =>
    gpu.arrive(ring.empty(previous), isDue.and(lane.lt(cluster)), cluster > 1 ? lane : undefined);
  const always = builder.constant('bool', 1);

  eachTile(thread, spec, ([batch, row, column], parity) => {
    handover?.tile.prefetch([batch, row, column], id.sub(WARPGROUP), consumers * WARPGROUP);
    const accumulator = new Accumulator(builder, tiles, 1, width / 8);
    accumulator.eachChunk((start, end) => {
      builder.loop(start, end, 1, (stage) => {
        const starts = [top, left.add(rows)].map((line) => gpu.matrixStart(ring.line(line), BLOCK_LINES * STAGE_BYTES));
        const part = (operand: number, sixteenth: number): SharedMatrix => {
          const isTransposed = transposed[operand];
          return {
            start: starts[operand],
            byteOffset: sixteenth * 16 * (isTransposed ? STAGE_BYTES : 2),
            isTransposed,
          };
        };
        const isUnderWay = stage.gt(start);
        gpu.waitBarrier(ring.full(), ring.parity);
        gpu.beginProducts();
        for (const [at, [a, b]] of pairingsOf(tiles.method).entries()) {
          gpu.warpgroupProduct(
            tiles.type,
            accumulator.fragments[0],
            part(0, a),
            part(1, b),
            at > 0 ? always : isUnderWay,
          );
        }
        gpu.commitProducts();
        // This stage keeps the tensor cores busy while the one before is handed back.
        gpu.waitProducts(1);
        release(isUnderWay);
        previous.set(ring.slot);
        ring.advance();
      });
      gpu.waitProducts(0);
      release(always);
    });
    const warpTop = top.add(id.rem(WARPGROUP).div(WARP).mul(16));
    if (handover) {
      gpu.waitBarrier(handover.drained, parity.xor(1));
      handover.tile.fill(accumulator, warpTop, left, lane);
      gpu.arrive(handover.filled, always);
    } else storeFragments(tiles, accumulator, [batch, row.add(warpTop), column.add(left)], lane);
  });
}

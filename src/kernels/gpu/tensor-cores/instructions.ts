/**
 * NVIDIA's own instructions, for generators. Barriers are 8-byte elements of shared memory.
 *
 * A fragment is a warp's share of a 16 × 8 block of sums, as four lanes in each thread. Thread t has row t / 4 in
 * lanes 0 and 1, and the row eight below it in lanes 2 and 3, each at columns 2 (t % 4) and the next.
 */
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value, Variable } from '../../../ir/value.ts';

export type HalfType = 'f16' | 'bf16';
export type Place = readonly [memory: Memory, index: Value];

export const WARP = 32;

/** A matrix in shared memory, as `warpgroupProduct` reads it. */
export interface SharedMatrix {
  /** From `matrixStart`. */
  readonly start: Value;
  readonly byteOffset: number;
  /** Whether each row of shared memory holds one k of 64 lines, and not 64 k of one line. */
  readonly isTransposed: boolean;
}

export class Instructions {
  readonly #builder: Builder;

  constructor(builder: Builder) {
    this.#builder = builder;
  }

  /** Rounds two floats to f16, in one word. */
  packHalves(low: Value, high: Value): Value {
    return this.#result('packHalves', 1, [], [low, high]);
  }

  /** An index that is the same across the warp, in a form that lets the assembler know it. */
  uniform(index: Value): Value {
    return this.#result('uniform', 1, [], [index.convert('i32')]).convert('index');
  }

  atomic(op: 'add' | 'max', place: Place, value: Value): void {
    this.#emit('atomic', [place], [value], [op]);
  }

  /** Starts to fill 16 bytes of shared memory with the first `bytes` bytes at `from`, and then zeros. */
  copyAsync(to: Place, from: Place, bytes: Value): void {
    this.#emit('copyAsync', [to, from], [bytes]);
  }

  commitCopies(): void {
    this.#emit('commitCopies');
  }

  /** Waits until at most `pending` of this thread's committed groups are unfinished. */
  waitCopies(pending: number): void {
    this.#emit('waitCopies', [], [], [pending]);
  }

  /** Loads four 8 × 8 blocks of halves, one per lane. Thread t gives the place of row t % 8 of block t / 8. */
  loadMatrices(row: Place): Value {
    return this.#result('loadMatrices', 4, [row]);
  }

  /** fragment += a (16 × 16, in four words) × b (16 × 8, in two). */
  warpProduct(type: HalfType, fragment: Variable, a: Value, b: Value): void {
    this.#emit('warpProduct', [], [fragment, a, b], [type]);
  }

  initBarrier(barrier: Place, arrivals: number): void {
    this.#emit('initBarrier', [barrier], [], [arrivals]);
  }

  /** Shows new barriers to the copy engine and to the cluster. */
  publishBarriers(): void {
    this.#emit('publishBarriers');
  }

  /** Arrives, and keeps the phase open until copies have delivered this many bytes. */
  expectBytes(barrier: Place, bytes: number): void {
    this.#emit('expectBytes', [barrier], [], [bytes]);
  }

  /** Arrives if `condition` holds: here, or at the same barrier in the cluster's workgroup `rank`. */
  arrive(barrier: Place, condition: Value, rank?: Value): void {
    this.#emit('arrive', [barrier], rank ? [condition, rank] : [condition]);
  }

  /** Waits for the phase of this parity to end. A new barrier has just ended a phase of parity 1. */
  waitBarrier(barrier: Place, parity: Value): void {
    this.#emit('waitBarrier', [barrier], [parity]);
  }

  /** Makes each `size` consecutive workgroups a cluster, and waits for all of its threads. */
  syncCluster(size: number): void {
    this.#emit('syncCluster', [], [], [size]);
  }

  /** Gives up or claims registers, so that each thread of this warpgroup has `count`. */
  setRegisters(direction: 'dec' | 'inc', count: number): void {
    this.#emit('setRegisters', [], [], [direction, count]);
  }

  /**
   * Starts to copy one box of the launch's tensor map `map`, to the same place in the cluster's first `sharers`
   * workgroups. An image's map also takes the tap's offsets from each window's corner.
   */
  copyTensor(
    to: Place,
    barrier: Place,
    map: number,
    at: readonly Value[],
    tap: readonly Value[],
    sharers: number,
  ): void {
    this.#emit('copyTensor', [to, barrier], [...at, ...tap], [map, at.length, sharers]);
  }

  /** For a swizzled tile, aligned to 1024 bytes. If it is transposed, its blocks of 64 lines lie `blockBytes` apart. */
  matrixStart(tile: Place, blockBytes: number): Value {
    return this.#result('matrixStart', 1, [tile], [], [blockBytes]);
  }

  beginProducts(): void {
    this.#emit('beginProducts');
  }

  /** Starts fragments = a (64 × 16) × b (16 × 8 per fragment), added to their old values if `accumulates`. */
  warpgroupProduct(
    type: HalfType,
    fragments: readonly Variable[],
    a: SharedMatrix,
    b: SharedMatrix,
    accumulates: Value,
  ): void {
    const immediates = [type, a.byteOffset, b.byteOffset, Number(a.isTransposed), Number(b.isTransposed)];
    this.#emit('warpgroupProduct', [], [a.start, b.start, accumulates, ...fragments], immediates);
  }

  commitProducts(): void {
    this.#emit('commitProducts');
  }

  /** Waits until at most `pending` committed groups are unfinished. Only after 0 may their fragments be read. */
  waitProducts(pending: number): void {
    this.#emit('waitProducts', [], [], [pending]);
  }

  #result(
    name: string,
    lanes: number,
    places: readonly Place[],
    values: readonly Value[] = [],
    immediates: readonly number[] = [],
  ): Value {
    const result = this.#builder.register('i32', lanes);
    this.#emit(name, places, values, immediates, [result]);
    return result;
  }

  #emit(
    name: string,
    places: readonly Place[] = [],
    values: readonly Value[] = [],
    immediates: readonly (number | string)[] = [],
    results: readonly Value[] = [],
  ): void {
    const memories = places.map(([memory]) => memory);
    const operands = [...places.map(([, index]) => index), ...values];
    this.#builder.emit({ kind: 'intrinsic', name, results, operands, memories, immediates });
  }
}

/** Matrices that a whole subgroup holds and multiplies at once, as intrinsics of the WGSL emitter. */
import type { Builder } from '../../../ir/builder.ts';
import type { Memory } from '../../../ir/kernel.ts';
import type { Value } from '../../../ir/value.ts';

/** The hardware's product: [m, k] × [k, n] halves, added to [m, n] in f32. */
export interface FragmentShape {
  readonly m: number;
  readonly n: number;
  readonly k: number;
}

/** Each takes the fragment that it sets, or stores, as its first immediate. */
export type FragmentIntrinsic = 'fragment.zero' | 'fragment.load' | 'fragment.accumulate' | 'fragment.store';

/** Where a fragment lies in shared memory. `index` and `pitch` count 32-bit words, and are multiples of 4. */
export interface FragmentPlace {
  readonly memory: Memory;
  readonly index: Value;
  readonly pitch: number;
}

/** A fragment has no IR type, so it goes by a number. Every thread of a subgroup must give the same place. */
export class Fragments {
  readonly #builder: Builder;
  readonly #shape: FragmentShape;
  #count = 0;

  constructor(builder: Builder, shape: FragmentShape) {
    this.#builder = builder;
    this.#shape = shape;
  }

  zero(): number {
    this.#emit('fragment.zero', [this.#count, this.#shape.m, this.#shape.n]);
    return this.#count++;
  }

  load(role: 'left' | 'right', place: FragmentPlace, order: 'row' | 'col'): number {
    const { m, n, k } = this.#shape;
    this.#emit('fragment.load', [this.#count, place.pitch, role, order, ...(role === 'left' ? [m, k] : [k, n])], place);
    return this.#count++;
  }

  accumulate(sum: number, left: number, right: number): void {
    this.#emit('fragment.accumulate', [sum, left, right]);
  }

  store(sum: number, place: FragmentPlace): void {
    this.#emit('fragment.store', [sum, place.pitch], place);
  }

  #emit(name: FragmentIntrinsic, immediates: readonly (number | string)[], place?: FragmentPlace): void {
    const [operands, memories] = place ? [[place.index], [place.memory]] : [[], []];
    this.#builder.emit({ kind: 'intrinsic', name, results: [], operands, memories, immediates });
  }
}

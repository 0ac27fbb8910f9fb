/** Vector loads and stores along an axis of any stride, which never touch an element outside the lanes asked for. */
import type { Builder } from '../../ir/builder.ts';
import { ELEMENT_BYTES, type Memory } from '../../ir/kernel.ts';
import type { Value, ValueLike } from '../../ir/value.ts';
import { repeatByte } from '../../ops/bytes.ts';
import { fixed, size, type ValueSlot } from '../launch.ts';
import { permute, range } from './shuffles.ts';

export { range };

/** A flat element index. Its constant part is kept apart, to fold into the addressing mode. */
export interface Address {
  readonly index: Value;
  readonly offset: number;
}

/** The lanes of a vector, of which only the first `count` may be live. `count` is at least 1. */
export interface Span {
  readonly lanes: number;
  readonly count?: Value;
  /**
   * How many narrow elements stay side by side in each 32-bit lane, as they lie in memory; `lanes` then counts elements.
   * Such a vector is whole, and its stride is 1 or, for bytes, 0.
   */
  readonly packing?: number;
}

export function registerLanes({ lanes, packing = 1 }: Span): number {
  return lanes / packing;
}

/** The vector that holds this many bytes of `memory` as they lie there. */
export function spanOfBytes({ element }: Pick<Memory, 'element'>, bytes: number): Span {
  const packing = ELEMENT_BYTES.i32 / ELEMENT_BYTES[element];
  return { lanes: bytes / ELEMENT_BYTES[element], packing: packing > 1 ? packing : undefined };
}

/** A scalar in every element of a vector. */
export function spread(scalar: Value, span: Span): Value {
  return (span.packing ? repeatByte(scalar) : scalar).splat(registerLanes(span));
}

/** Larger constants could overflow a 32-bit displacement in bytes. */
const MAX_FOLDED_OFFSET = 2 ** 24;

/** Up to this stride, loading every element and shuffling beats loading the wanted ones one by one. */
export const MAX_SHUFFLED_STRIDE = 4;

/** Fixes the strides that `loadAlong` has a faster way for. */
export function strideSlot(value: number): ValueSlot {
  return value >= -1 && value <= MAX_SHUFFLED_STRIDE ? fixed(value) : size(value);
}

export function advance({ index, offset }: Address, stride: Value, steps: ValueLike): Address {
  const distance = stride.mul(steps);
  // WebAssembly cannot fold a negative offset.
  const folds = distance.constant !== undefined && distance.constant >= 0 && distance.constant < MAX_FOLDED_OFFSET;
  return folds ? { index, offset: offset + distance.constant } : { index: index.add(distance), offset };
}

/** 0, 1, 2, … as `i32` lanes. */
export function laneNumbers(builder: Builder, lanes: number): Value {
  return builder.pack(range(lanes).map((lane) => builder.constant('i32', lane)));
}

/** Lanes past `count` repeat the last live one. */
function laneAddresses(start: Address, stride: Value, { lanes, count }: Span): Address[] {
  const last = count?.sub(1);
  if (last) return range(lanes).map((lane) => (lane === 0 ? start : advance(start, stride, last.min(lane))));
  const addresses = [start];
  while (addresses.length < lanes) addresses.push(advance(addresses[addresses.length - 1], stride, 1));
  return addresses;
}

/** Lanes past `count` hold arbitrary values. */
export function loadAlong(memory: Memory, start: Address, stride: Value, span: Span): Value {
  const { index, offset } = start;
  const { builder } = index;
  const { lanes } = span;
  if (span.packing) {
    if (stride.constant === 0) return spread(builder.load(memory, index, { offset }), span);
    return builder.load(memory, index, { lanes: registerLanes(span), offset, packed: true });
  }
  const count = span.count?.constant === lanes ? undefined : span.count;
  if (lanes === 1 || stride.constant === 0) return builder.load(memory, index, { lanes, offset, splat: true });
  if (stride.constant === 1) return builder.load(memory, index, { lanes, offset, count });
  if (!count && stride.constant === -1) {
    const forward = builder.load(memory, index.add(offset + 1 - lanes), { lanes });
    return forward.shuffle(forward, range(lanes).reverse());
  }
  const step = stride.constant ?? 0;
  if (!count && step > 1 && step <= MAX_SHUFFLED_STRIDE && step < lanes) {
    // Each vector starts on the last element of the one before, so that the final one ends on the last element wanted.
    const vectors = range(step).map((vector) =>
      builder.load(memory, index, { lanes, offset: offset + vector * (lanes - 1) }),
    );
    const picks = range(lanes).map((lane) => lane * step + Math.min(step - 1, Math.floor((lane * step) / (lanes - 1))));
    return permute(vectors, picks);
  }
  const addresses = laneAddresses(start, stride, { lanes, count });
  return builder.pack(addresses.map((address) => builder.load(memory, address.index, { offset: address.offset })));
}

export function storeAlong(
  memory: Memory,
  start: Address,
  stride: Value,
  value: Value,
  { lanes, count, packing }: Span,
  streaming = false,
): void {
  const { builder } = value;
  if (packing) {
    builder.store(memory, start.index, value, { offset: start.offset, packed: true, streaming });
    return;
  }
  if (lanes === 1 || stride.constant === 1) {
    const partial = lanes === 1 ? undefined : count;
    builder.store(memory, start.index, value, { lanes, offset: start.offset, count: partial, streaming });
    return;
  }
  // Backwards, so that the last live lane overwrites the dead ones that share its address.
  const addresses = laneAddresses(start, stride, { lanes, count });
  for (const lane of range(lanes).reverse()) {
    builder.store(memory, addresses[lane].index, value.lane(lane), { offset: addresses[lane].offset });
  }
}

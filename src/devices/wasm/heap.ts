/** The memory that kernels see: one `WebAssembly.Memory`, which grows on demand, and an allocator over it. */
import { OutOfMemoryError } from '../../core/errors.ts';
import { LOWEST_BUFFER_ADDRESS } from '../../emit/wasm/access.ts';
import { MAX_PAGES } from '../../emit/wasm/binary.ts';

const PAGE_BYTES = 65_536;
/** A cache line, so that no two buffers share one. */
const ALIGNMENT = 64;
/** Growing by at least this share of the heap costs address space, and saves collections that each growth can start. */
const GROWTH = 0.25;
/** Phones refuse to reserve 4 GiB. Below this many pages, halving further is not worth it. */
const FEWEST_PAGES = 2048;
const SIZE_CLASSES = 33;

interface Span {
  readonly start: number;
  readonly end: number;
}

function sizeClassOf(bytes: number): number {
  return 32 - Math.clz32(bytes / ALIGNMENT);
}

function reserve(pages: number, shared: boolean): { memory: WebAssembly.Memory; pages: number } {
  try {
    const initial = LOWEST_BUFFER_ADDRESS / PAGE_BYTES;
    return { memory: new WebAssembly.Memory({ initial, maximum: pages, shared }), pages };
  } catch (error) {
    if (pages <= FEWEST_PAGES) throw error;
    return reserve(pages / 2, shared);
  }
}

export class Heap {
  readonly memory: WebAssembly.Memory;
  /** The most bytes that buffers can take together. */
  readonly capacity: number;
  /** Views of the whole memory. Growth replaces them. */
  bytes: Uint8Array;
  doubles: Float64Array;

  /** Free spans, by the power of two of their size and by each edge. No two are adjacent. */
  readonly #bySize = Array.from({ length: SIZE_CLASSES }, () => new Set<Span>());
  readonly #byStart = new Map<number, Span>();
  readonly #byEnd = new Map<number, Span>();

  /** The last page stays unused, so that every end address fits in 32 bits. */
  constructor(shared: boolean, maxPages: number = MAX_PAGES - 1) {
    const { memory, pages } = reserve(maxPages + 1, shared);
    this.memory = memory;
    this.capacity = (pages - 1) * PAGE_BYTES - LOWEST_BUFFER_ADDRESS;
    this.bytes = new Uint8Array(memory.buffer);
    this.doubles = new Float64Array(memory.buffer);
  }

  allocate(byteLength: number): number {
    const size = Math.ceil(byteLength / ALIGNMENT) * ALIGNMENT;
    const span = this.#firstFit(size) ?? this.#grow(size);
    this.#unlist(span);
    if (span.start + size < span.end) this.#list({ start: span.start + size, end: span.end });
    return span.start;
  }

  free(address: number, byteLength: number): void {
    this.#merge(address, address + Math.ceil(byteLength / ALIGNMENT) * ALIGNMENT);
  }

  #firstFit(size: number): Span | undefined {
    if (size > this.capacity) return undefined;
    for (let sizeClass = sizeClassOf(size); sizeClass < SIZE_CLASSES; sizeClass++) {
      for (const span of this.#bySize[sizeClass]) if (span.end - span.start >= size) return span;
    }
    return undefined;
  }

  #grow(size: number): Span {
    const top = this.bytes.length;
    const missing = (this.#byEnd.get(top)?.start ?? top) + size - top;
    const room = LOWEST_BUFFER_ADDRESS + this.capacity - top;
    const generous = Math.min(room, Math.max(missing, top * GROWTH));
    if (missing > room || !(this.#tryGrowing(generous) || this.#tryGrowing(missing))) {
      throw new OutOfMemoryError(`wasm: no room for ${size} more bytes in a heap of at most ${this.capacity}`);
    }
    this.bytes = new Uint8Array(this.memory.buffer);
    this.doubles = new Float64Array(this.memory.buffer);
    return this.#merge(top, this.bytes.length);
  }

  #tryGrowing(bytes: number): boolean {
    try {
      this.memory.grow(Math.ceil(bytes / PAGE_BYTES));
      return true;
    } catch {
      return false;
    }
  }

  /** Lists a span as free, joined to its free neighbours. */
  #merge(start: number, end: number): Span {
    const [before, after] = [this.#byEnd.get(start), this.#byStart.get(end)];
    if (before) this.#unlist(before);
    if (after) this.#unlist(after);
    const span = { start: before?.start ?? start, end: after?.end ?? end };
    this.#list(span);
    return span;
  }

  #list(span: Span): void {
    this.#bySize[sizeClassOf(span.end - span.start)].add(span);
    this.#byStart.set(span.start, span);
    this.#byEnd.set(span.end, span);
  }

  #unlist(span: Span): void {
    this.#bySize[sizeClassOf(span.end - span.start)].delete(span);
    this.#byStart.delete(span.start);
    this.#byEnd.delete(span.end);
  }
}

/**
 * Memory in WGSL. An array has one element type, here called its unit, so each memory takes the widest unit that its
 * accesses allow: wider accesses are split, and narrower ones pick components.
 *
 * WGSL has no 8- or 16-bit integers. Those elements are fields of 32-bit words, and where a thread writes only part of
 * a word, the array is of atomics, since a neighbour may be writing the rest.
 *
 * A buffer too large for one binding is bound as several windows, and each access picks its window.
 */
import { ELEMENT_BYTES, type Memory } from '../../ir/kernel.ts';
import type { InstructionOf, SourceWriter } from '../source/writer.ts';

const WORD_BYTES = 4;

export type MemoryAccess = InstructionOf<'load' | 'store'>;

export interface StorageOptions {
  /** A power of two: the size of each window of a buffer that has several. */
  readonly windowBytes: number;
  /**
   * Whether a store to one component of a vector leaves the others alone. WGSL does not promise that, because Metal
   * does not, but Vulkan does.
   */
  readonly componentStores: boolean;
}

function range(length: number): number[] {
  return Array.from({ length }, (_, position) => position);
}

function lanesOf(access: MemoryAccess): number {
  if (access.kind === 'store') return access.value.lanes;
  return access.splat ? 1 : access.result.lanes;
}

export class Storage {
  readonly unitWords: number;
  readonly #memory: Memory;
  readonly #names: readonly string[];
  readonly #elementBytes: number;
  readonly #wordType: string;
  readonly #unitsPerWindow: number;
  readonly #atomic: boolean;

  constructor(memory: Memory, accesses: readonly MemoryAccess[], windows: number, options: StorageOptions) {
    if (memory.element === 'f64') throw new TypeError('WGSL emitter: WGSL has no f64');
    this.#memory = memory;
    this.#names = range(windows).map((window) => `${memory.space}${memory.slot}_${window}`);
    this.#elementBytes = ELEMENT_BYTES[memory.element];
    this.#wordType = this.#elementBytes === WORD_BYTES ? memory.element : 'u32';
    const widths = (kinds: readonly MemoryAccess[]): number[] => [
      ...new Set(kinds.map((access) => (lanesOf(access) * this.#elementBytes) / WORD_BYTES)),
    ];
    const narrowestStore = Math.min(...widths(accesses.filter(({ kind }) => kind === 'store')));
    const widest = Math.max(1, ...widths(accesses));
    this.#atomic = narrowestStore < 1;
    this.unitWords = this.#atomic ? 1 : options.componentStores ? widest : Math.min(widest, narrowestStore);
    this.#unitsPerWindow = options.windowBytes / (this.unitWords * WORD_BYTES);
  }

  /** The array's name. Only for memory with a single window. */
  get name(): string {
    return this.#names[0];
  }

  /** One declaration for each window, less its binding attributes. */
  declarations(): string[] {
    const { space, length, writable } = this.#memory;
    const unit = this.#atomic ? 'atomic<u32>' : this.#unitType();
    if (space === 'shared') {
      const units = Math.ceil((length * this.#elementBytes) / (this.unitWords * WORD_BYTES));
      return [`var<workgroup> ${this.name}: array<${unit}, ${units}>;`];
    }
    return this.#names.map((name) => `var<storage, ${writable ? 'read_write' : 'read'}> ${name}: array<${unit}>;`);
  }

  load(writer: SourceWriter, load: InstructionOf<'load'>): string[] {
    const lanes = lanesOf(load);
    const position = this.#position(writer, load);
    const words = this.#places(position, lanes).flatMap(({ unit, component }) => {
      const name = writer.newName();
      const whole = component === '' && this.unitWords > 1;
      const read = (array: string): string => (this.#atomic ? `atomicLoad(&${array})` : array + component);
      if (this.#names.length === 1) {
        writer.line(`let ${name} = ${read(`${this.name}[${unit}]`)};`);
      } else {
        writer.line(`var ${name}: ${whole ? this.#unitType() : this.#wordType};`);
        this.#inWindow(writer, unit, (array) => `${name} = ${read(array)};`);
      }
      return whole ? range(this.unitWords).map((word) => `${name}[${word}]`) : [name];
    });
    if (this.#elementBytes === WORD_BYTES) return words;
    return range(lanes).map((lane) => {
      const word = words[Math.floor((lane * this.#elementBytes) / WORD_BYTES)];
      return `i32((${word} >> ${this.#shift(position, lanes, lane)}) & ${this.#mask(1)})`;
    });
  }

  store(writer: SourceWriter, store: InstructionOf<'store'>): void {
    const { lanes } = store.value;
    const position = this.#position(writer, store);
    const words = this.#packWords(writer.lanes(store.value).map(({ text }) => text));
    const places = this.#places(position, lanes);
    places.forEach(({ unit, component }, at) => {
      const count = words.length / places.length;
      const value =
        count === 1 ? words[at] : `${this.#unitType()}(${words.slice(at * count, (at + 1) * count).join(', ')})`;
      this.#inWindow(writer, unit, (array) => {
        if (!this.#atomic) return `${array}${component} = ${value};`;
        if (lanes * this.#elementBytes >= WORD_BYTES) return `atomicStore(&${array}, ${value});`;
        const shift = this.#shift(position, lanes, 0);
        return `atomicAnd(&${array}, ~(${this.#mask(lanes)} << ${shift})); atomicOr(&${array}, (${value}) << ${shift});`;
      });
    });
  }

  #unitType(): string {
    return this.unitWords === 1 ? this.#wordType : `vec${this.unitWords}<${this.#wordType}>`;
  }

  /** Names the access's first element. Clearing bits that are zero anyway tells the compiler that it is aligned. */
  #position(writer: SourceWriter, access: MemoryAccess): string {
    const name = writer.newName();
    const lanes = lanesOf(access);
    const aligned = lanes * this.#elementBytes > this.unitWords * WORD_BYTES ? ` & ~${lanes - 1}u` : '';
    const offset = access.offset === 0 ? '' : ` + ${access.offset}`;
    writer.line(`let ${name} = u32(${writer.scalar(access.index)}${offset})${aligned};`);
    return name;
  }

  /** The whole units that an access covers, or else each of its words as a component of one unit. */
  #places(position: string, lanes: number): { unit: string; component: string }[] {
    const words = Math.ceil((lanes * this.#elementBytes) / WORD_BYTES);
    const divided = (bytes: number): string =>
      bytes === this.#elementBytes ? position : `(${position} >> ${Math.log2(bytes / this.#elementBytes)}u)`;
    const unit = divided(this.unitWords * WORD_BYTES);
    const plus = (text: string, step: number): string => (step === 0 ? text : `(${text} + ${step}u)`);
    if (words >= this.unitWords) {
      return range(words / this.unitWords).map((step) => ({ unit: plus(unit, step), component: '' }));
    }
    return range(words).map((step) => ({
      unit,
      component: `[${plus(divided(WORD_BYTES), step)} & ${this.unitWords - 1}u]`,
    }));
  }

  #inWindow(writer: SourceWriter, unit: string, statement: (array: string) => string): void {
    if (this.#names.length === 1) {
      writer.line(statement(`${this.name}[${unit}]`));
      return;
    }
    const cases = this.#names.map((name, window) => {
      const label = window === 0 ? 'default' : `case ${window}u`;
      return `${label}: { ${statement(`${name}[${unit} % ${this.#unitsPerWindow}u]`)} }`;
    });
    writer.line(`switch (${unit} / ${this.#unitsPerWindow}u) { ${cases.join(' ')} }`);
  }

  #packWords(lanes: readonly string[]): readonly string[] {
    const perWord = WORD_BYTES / this.#elementBytes;
    if (perWord === 1) return lanes;
    const field = (lane: string, at: number): string =>
      `((u32(${lane}) & ${this.#mask(1)}) << ${at * this.#elementBytes * 8}u)`;
    return range(Math.ceil(lanes.length / perWord)).map((word) =>
      lanes
        .slice(word * perWord, (word + 1) * perWord)
        .map(field)
        .join(' | '),
    );
  }

  /** Where a lane of a narrow element starts in its word, in bits. */
  #shift(position: string, lanes: number, lane: number): string {
    const [perWord, bits] = [WORD_BYTES / this.#elementBytes, this.#elementBytes * 8];
    return lanes >= perWord ? `${(lane % perWord) * bits}u` : `((${position} % ${perWord}u + ${lane}u) * ${bits}u)`;
  }

  #mask(lanes: number): string {
    return `${2 ** (lanes * this.#elementBytes * 8) - 1}u`;
  }
}

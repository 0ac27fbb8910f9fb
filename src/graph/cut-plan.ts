/**
 * Rewrites a plan so that some of its steps run in parts. A step that reads just what one part of an earlier step made
 * is cut likewise, so a share of a batch passes through a whole network before anything is put together.
 */
import { BYTES } from '../core/dtype.ts';
import { type Cut, cutOf, type Direction } from './cut.ts';
import type { Part, Plan, PlannedStep, Region } from './plan.ts';

interface Cutting {
  readonly direction: Direction;
  readonly ways: number;
  /** The steps to cut where they can be. Others only follow. */
  readonly seeds: readonly number[];
}

const gcd = (a: number, b: number): number => (b === 0 ? a : gcd(b, a % b));

export const keyOf = ({ pitch, start, end }: Region): string => `${pitch} ${start} ${end}`;

/** The buffer that a slice is taken from in the end. Any other is its own source. */
export function sourceOf(plan: Pick<Plan, 'parts'>, buffer: number): number {
  const part = plan.parts?.get(buffer);
  return part?.isSlice ? sourceOf(plan, part.whole) : buffer;
}

/** The buffers that a piece goes into, innermost first. */
export function wholesOf(plan: Pick<Plan, 'parts'>, buffer: number): number[] {
  const part = plan.parts?.get(buffer);
  return part && !part.isSlice ? [part.whole, ...wholesOf(plan, part.whole)] : [];
}

/** `bounds` are where the parts meet on the axis, from 0 to its extent. */
function regionsOf(pitch: number, bounds: readonly number[]): Region[] {
  const stride = pitch / bounds[bounds.length - 1];
  return bounds.slice(1).map((end, part) => ({ pitch, start: bounds[part] * stride, end: end * stride }));
}

class Cutter {
  readonly #plan: Plan;
  readonly #ways: number;
  readonly #bytes: number[];
  readonly #parts: Map<number, Part>;
  readonly #steps: PlannedStep[] = [];
  /** By part: the steps that are held back, so that each part's run together. */
  #stage: PlannedStep[][] = [];
  /** Whole buffers that do not wait for the stage. */
  readonly #settled: Set<number>;
  /** By output that is made in parts: their regions and buffers. */
  readonly #made = new Map<number, { readonly regions: Region[]; readonly buffers: number[] }>();
  readonly #slices = new Map<string, number>();

  constructor(plan: Plan, ways: number) {
    this.#plan = plan;
    this.#ways = ways;
    this.#bytes = [...plan.bytes];
    this.#parts = new Map(plan.parts);
    this.#settled = new Set(plan.leaves);
  }

  /** The bounds at which the step would read an earlier step's parts just as they are. */
  inheritedBounds({ step, inputs }: PlannedStep, { extent, inputPitches }: Cut): number[] | undefined {
    for (const [index, input] of inputs.entries()) {
      const regions = this.#made.get(input)?.regions;
      const pitch = (inputPitches[index] ?? 0) * BYTES[step.inputs[index].dtype];
      if (regions?.[0].pitch !== pitch) continue;
      const bounds = [0, ...regions.map(({ end }) => end / (pitch / extent))];
      if (bounds.every(Number.isInteger)) return bounds;
    }
    return undefined;
  }

  keep(planned: PlannedStep): void {
    for (const input of planned.inputs) this.#needWhole(input);
    this.#steps.push(planned);
    this.#settled.add(planned.output);
  }

  cut(planned: PlannedStep, cut: Cut, bounds: readonly number[]): void {
    const { step, output } = planned;
    const inputs = planned.inputs.map((input, index) => {
      const pitch = cut.inputPitches[index];
      if (pitch) return this.#divide(input, regionsOf(pitch * BYTES[step.inputs[index].dtype], bounds));
      this.#needWhole(input);
      return bounds.map(() => input);
    });
    const regions = regionsOf(cut.outputPitch * BYTES[step.output.dtype], bounds);
    const buffers = regions.map((region) => this.#addBuffer(output, region));
    this.#made.set(output, { regions, buffers });
    buffers.forEach((buffer, index) => {
      this.#stage[index] ??= [];
      this.#stage[index].push({
        ...planned,
        step: cut.part(bounds[index], bounds[index + 1]),
        inputs: inputs.map((parts) => parts[index]),
        output: buffer,
        // Uses are counted by evaluation, and not by part.
        operands: index === 0 ? planned.operands : [],
      });
    });
  }

  finish(): Plan {
    const { results } = this.#plan;
    for (const { buffer } of results) this.#needWhole(buffer);
    for (const [buffer, { isSlice }] of this.#plan.parts ?? []) if (!isSlice) this.#needWhole(buffer);
    this.#endStage();
    const readers = this.#bytes.map(() => 0);
    for (const { inputs } of this.#steps) for (const input of inputs) readers[input]++;
    for (const { buffer } of results) readers[buffer]++;
    for (const [buffer, { whole, isSlice }] of this.#parts) readers[isSlice ? whole : buffer]++;
    return { ...this.#plan, steps: this.#steps, bytes: this.#bytes, readers, parts: this.#parts };
  }

  #addBuffer(whole: number, { pitch, start, end }: Region): number {
    return this.#bytes.push((this.#bytes[whole] / pitch) * (end - start)) - 1;
  }

  #divide(whole: number, regions: readonly Region[]): number[] {
    const made = this.#made.get(whole);
    if (made?.regions.every((region, part) => keyOf(region) === keyOf(regions[part]))) return made.buffers;
    this.#needWhole(whole);
    return regions.map((region) => {
      const key = `${whole} ${keyOf(region)}`;
      const slice = this.#slices.get(key) ?? this.#addBuffer(whole, region);
      this.#slices.set(key, slice);
      this.#parts.set(slice, { whole, region, isSlice: true });
      return slice;
    });
  }

  #needWhole(buffer: number): void {
    const whole = sourceOf(this.#plan, buffer);
    if (this.#settled.has(whole)) return;
    const { regions = [], buffers = [] } = this.#made.get(whole) ?? {};
    for (const [index, region] of regions.entries()) this.#parts.set(buffers[index], { whole, region, isSlice: false });
    this.#endStage();
    this.#settled.add(whole);
  }

  #endStage(): void {
    this.#stage.forEach((steps, index) => {
      const share = { index, ways: this.#ways };
      for (const step of steps) this.#steps.push({ ...step, share });
    });
    this.#stage = [];
  }
}

/** Nothing if no seed can be cut that way. The result can be cut again. */
export function cutPlan(plan: Plan, { direction, ways, seeds }: Cutting): Plan | undefined {
  const cuts = plan.steps.map(({ step }) => cutOf(step, direction, ways));
  const extents = seeds.flatMap((seed) => cuts[seed]?.extent ?? []);
  if (extents.length === 0) return undefined;
  const evenBounds = (extent: number): number[] => {
    // Parts meet where those of the other seeds can too, such as between the sequences of a batch.
    const units = extents.reduce((count, other) => (gcd(count, other) >= ways ? gcd(count, other) : count), extent);
    return Array.from({ length: ways + 1 }, (_, part) => Math.round((part * units) / ways) * (extent / units));
  };
  const cutter = new Cutter(plan, ways);
  plan.steps.forEach((planned, index) => {
    const cut = cuts[index];
    const bounds =
      cut && (cutter.inheritedBounds(planned, cut) ?? (seeds.includes(index) ? evenBounds(cut.extent) : undefined));
    if (cut && bounds) cutter.cut(planned, cut, bounds);
    else cutter.keep(planned);
  });
  return cutter.finish();
}

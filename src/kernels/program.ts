/** What a kernel family makes of a step: launches of kernels, for a device to compile and run in order. */
import type { Kernel } from '../ir/kernel.ts';

/** One way to run a step on one device. */
export interface Candidate {
  /** The algorithm, such as `matmul.packed`. The cost model learns one correction per family. */
  readonly family: string;
  /** Its tunable choices. They hold no sizes of the step, so that neighbouring shapes can share a winner. */
  readonly schedule: Readonly<Record<string, number | string | boolean>>;
  /** On GPUs, the estimated share of a compute unit's threads that stay resident. */
  readonly occupancy?: number;
  /** For a library that has to be loaded first: about how long that takes. It is tried only once it could repay that. */
  readonly loadMs?: number;
}

/** A buffer derived from one input alone, such as packed weights. The runtime makes it once and may evict it. */
export interface Form<Maker> {
  readonly input: number;
  /** Equal keys on the same input and device mean equal contents. */
  readonly key: string;
  readonly bytes: number;
  /** Runs with the buffers [form, input, ...scratch], and has no forms of its own. */
  readonly maker: Maker;
}

export interface Launch {
  /** Equal keys on one device mean equal kernels, so `build` runs once per key. */
  readonly key: string;
  build(): Kernel;
  /** For each buffer of the kernel, its position in the program's buffers. */
  readonly buffers: readonly number[];
  /** For each argument of the kernel, its value or the slot of the step's scalar that holds it. */
  readonly arguments: readonly (number | { readonly scalar: number })[];
  /** Workgroups along x, y and z; on a CPU, [tasks]. Tasks are independent and run in any order. */
  readonly groups: readonly number[];
  /** CPUs only: the most threads worth using. The `thread` builtin stays below it. */
  readonly threads?: number;
}

/** Its buffers are [output, ...step inputs, ...forms, ...scratch]. Output and scratch start with arbitrary contents. */
export interface Program {
  readonly launches: readonly Launch[];
  readonly forms: readonly Form<Program>[];
  /** Bytes of each scratch buffer. */
  readonly scratch: readonly number[];
}

/** A candidate, with the means to generate it. Listing one is cheap; `program` does the work. */
export interface Recipe extends Candidate {
  program(): Program;
}

/** Identifies a candidate among those of one step, in explanations and in the tuning cache. */
export function candidateName({ family, schedule }: Candidate): string {
  return [family, ...Object.entries(schedule).map(([name, value]) => `${name}=${value}`)].join(' ');
}

/** One WebGPU adapter as a device. */
import { BYTES } from '../../core/dtype.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import type { Awaitable } from '../../core/pacing.ts';
import type { Step } from '../../graph/step.ts';
import { gpuRecipes } from '../../kernels/gpu/recipes.ts';
import type { FragmentShape } from '../../kernels/gpu/subgroup-matrices/fragments.ts';
import { subgroupMatrixRecipes } from '../../kernels/gpu/subgroup-matrices/recipes.ts';
import type { Candidate, Recipe } from '../../kernels/program.ts';
import type { GpuTarget } from '../../kernels/target.ts';
import { closerOf } from '../abandoned.ts';
import type { Device, DeviceInfo } from '../device.ts';
import type { GpuBuffer, Queue } from './queue.ts';
import type { GpuRoutine, Routines } from './routines.ts';

export interface WebgpuTarget extends GpuTarget {
  /** Absent without subgroup matrices of f16. */
  readonly fragment: FragmentShape | undefined;
}

/** The output's size, then each input's. */
function operandBytesOf({ output, inputs }: Step): number[] {
  return [output, ...inputs].map(({ dtype, length }) => length * BYTES[dtype]);
}

export class WebgpuDevice implements Device<GpuBuffer, GpuRoutine> {
  readonly info: DeviceInfo;
  readonly close: () => Awaitable<void>;
  readonly #target: WebgpuTarget;
  readonly #queue: Queue;
  readonly #routines: Routines;

  constructor(info: DeviceInfo, target: WebgpuTarget, queue: Queue, routines: Routines) {
    this.info = info;
    this.#target = target;
    this.#queue = queue;
    this.#routines = routines;
    this.close = closerOf(this, [routines, queue]);
  }

  /** A buffer past the binding limit takes several bindings, which leaves a kernel room for fewer buffers. */
  *candidates(step: Step): Iterable<Candidate> {
    const sizes = operandBytesOf(step);
    if (sizes.some((bytes) => bytes > this.info.maxBufferBytes)) return;
    const extraBindings = sizes.reduce((sum, bytes) => sum + this.#routines.windowsOf(bytes) - 1, 0);
    const target = { ...this.#target, maxBuffersPerKernel: this.#target.maxBuffersPerKernel - extraBindings };
    const general = gpuRecipes(step, target)[Symbol.iterator]();
    const first = general.next();
    if (first.done) return;
    if (target.fragment) yield* subgroupMatrixRecipes(step, target, target.fragment);
    yield first.value;
    yield* { [Symbol.iterator]: () => general };
  }

  compile(step: Step, candidate: Candidate): Awaitable<GpuRoutine> {
    return this.#routines.compile((candidate as Recipe).program(), operandBytesOf(step));
  }

  allocate(byteLength: number): Awaitable<GpuBuffer> {
    return this.#queue.allocate(byteLength);
  }

  free(buffer: GpuBuffer): void {
    this.#queue.release(buffer.id);
  }

  write(buffer: GpuBuffer, source: HostBuffer): Promise<void> {
    return this.#queue.write(buffer, source);
  }

  read(buffer: GpuBuffer, target: HostBuffer): Promise<void> {
    return this.#queue.read(buffer, target);
  }

  launch(
    routine: GpuRoutine,
    buffers: readonly GpuBuffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): void {
    this.#routines.launch(routine, buffers, scalars, onTimed);
  }

  finish(): Promise<void> {
    return this.#queue.finish();
  }
}

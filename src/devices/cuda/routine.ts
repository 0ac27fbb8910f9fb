import { tensorMapsOf } from '../../kernels/gpu/tensor-cores/target.ts';
import type { Form, Program } from '../../kernels/program.ts';
import type { Routine } from '../device.ts';
import type { CompiledProgram } from '../programs.ts';
import type { Context } from './context.ts';
import { BoundKernel, type KernelCode } from './kernel.ts';

export interface CudaRoutine extends Routine {
  readonly forms: readonly Form<CudaRoutine>[];
  /** Empty for a library's routine, which cannot be part of a graph. */
  readonly kernels: readonly BoundKernel[];
  /** Queues the work on the context's stream. */
  start(addresses: readonly number[], scalars: readonly number[]): void;
}

/** A routine with what it runs on. */
export interface Run {
  readonly routine: CudaRoutine;
  readonly addresses: readonly number[];
  readonly scalars: readonly number[];
}

export function routineOf(context: Context, program: Program, compiled: CompiledProgram<KernelCode>): CudaRoutine {
  const kernels = compiled.launches.map(
    (launch, position) => new BoundKernel(context, launch, tensorMapsOf(program.launches[position])),
  );
  const forms = compiled.forms.map((form, position) => ({
    ...form,
    maker: routineOf(context, program.forms[position].maker, form.maker),
  }));
  const start = (addresses: readonly number[], scalars: readonly number[]): void => {
    for (const kernel of kernels) {
      kernel.bind(addresses, scalars);
      kernel.start();
    }
  };
  return { forms, scratch: compiled.scratch, kernels, start };
}

/**
 * A job is a whole program written out as doubles, so that threads can run it with no help from the caller:
 *
 *     entry, tasks, threads, size, ...block     one record per launch; `size` is the distance to the next record
 *     0, 0, 0, 0                                a record of size 0 ends the job
 *
 * A record's block holds the address of each buffer and then each argument, as its kernel expects them.
 */
import type { Form } from '../../kernels/program.ts';
import type { CompiledProgram } from '../programs.ts';

/** The position of each field in a record. */
export const RECORD = { entry: 0, tasks: 1, threads: 2, size: 3, block: 4 } as const;

export interface HostCode {
  /** What the executor knows the kernel by, such as its address. */
  readonly entry: number;
}

export interface HostRoutine<Code extends HostCode = HostCode> extends CompiledProgram<Code> {
  readonly forms: readonly Form<HostRoutine<Code>>[];
  /** The job, less what only a launch knows. */
  readonly template: readonly number[];
  /** Pairs of a position in the job and the buffer whose address goes there. */
  readonly bufferSlots: readonly number[];
  /** Pairs of a position in the job and the scalar that goes there. */
  readonly scalarSlots: readonly number[];
  /** The most threads that any of its launches uses. */
  readonly threads: number;
  /** How long it has been taking; infinite until it has run. */
  expectedMs: number;
}

/** Resolves all that is known before a launch. */
export function layOutJob<Code extends HostCode>(
  program: CompiledProgram<Code>,
  maxThreads: number,
): HostRoutine<Code> {
  const template: number[] = [];
  const bufferSlots: number[] = [];
  const scalarSlots: number[] = [];
  let widest = 1;
  for (const launch of program.launches) {
    const [tasks] = launch.groups;
    const threads = Math.max(1, Math.min(tasks, launch.threads ?? maxThreads, maxThreads));
    widest = Math.max(widest, threads);
    const size = RECORD.block + launch.buffers.length + launch.arguments.length;
    template.push(launch.kernel.code.entry, tasks, threads, size);
    for (const buffer of launch.buffers) bufferSlots.push(template.push(0) - 1, buffer);
    for (const argument of launch.arguments) {
      if (typeof argument === 'number') template.push(argument);
      else scalarSlots.push(template.push(0) - 1, argument.scalar);
    }
  }
  template.push(0, 0, 0, 0);
  return {
    launches: program.launches,
    forms: program.forms.map((form) => ({ ...form, maker: layOutJob(form.maker, maxThreads) })),
    scratch: program.scratch,
    template,
    bufferSlots,
    scalarSlots,
    threads: widest,
    expectedMs: Number.POSITIVE_INFINITY,
  };
}

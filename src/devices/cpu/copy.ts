/** A copy between host buffers as a program, so that a large one is shared among threads and leaves the event loop free. */
import { ceilDivide } from '../../core/shape.ts';
import { Builder } from '../../ir/builder.ts';
import type { Kernel } from '../../ir/kernel.ts';
import type { Program } from '../../kernels/program.ts';
import type { CpuTarget } from '../../kernels/target.ts';

/** Larger tasks are claimed less often; smaller ones share out more evenly. */
export const COPY_TASK_BYTES = 2 ** 17;
const TASK_WORDS = COPY_TASK_BYTES / 4;

/** Copies the first `tasks` × `COPY_TASK_BYTES` bytes of buffer 1 to buffer 0. */
export function copyProgram(tasks: number, target: CpuTarget): Program {
  const threads = ceilDivide(tasks, 2);
  const launch = {
    key: 'copy',
    build: () => copyKernel(target),
    buffers: [0, 1],
    arguments: [],
    groups: [tasks],
    threads,
  };
  return { launches: [launch], forms: [], scratch: [] };
}

function copyKernel(target: CpuTarget): Kernel {
  const builder = new Builder(target);
  const [to, from] = [builder.buffer('i32', true), builder.buffer('i32')];
  const lanes = target.vectorBytes / 4;
  const start = builder.builtin('groupX').mul(TASK_WORDS);
  builder.loop(0, TASK_WORDS, 2 * lanes, (word) => {
    const position = start.add(word);
    for (const offset of [0, lanes])
      builder.store(to, position, builder.load(from, position, { lanes, offset }), { offset });
  });
  return builder.finish('copy');
}

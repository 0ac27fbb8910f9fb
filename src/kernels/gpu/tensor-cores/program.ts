/** A whole tensor-core program: pack the operands, multiply, and if f32 did not fit in halves, do it again with FMA. */
import type { Instruction, Kernel, Memory, Operand } from '../../../ir/kernel.ts';
import type { Form, Launch, Program, Recipe } from '../../program.ts';
import type { GpuTarget } from '../../target.ts';
import { gpuRecipes } from '../recipes.ts';
import { type Halves, packedHalves, packingOf } from './operands.ts';
import { type PackJob, packLaunch } from './pack.ts';
import type { Product, Source } from './product.ts';
import { peakLaunches } from './scaling.ts';
import type { PlacedProduct } from './tiles.ts';

const FLAG_BYTES = 4;
/** The fallback is always compiled and launched but seldom runs, so it is a single kernel with few sums per thread. */
const FALLBACK_SUMS = 32;
/** Above the ids of any generated kernel. */
const FIRST_GUARD_ID = 2 ** 30;

/** `direct` holds the operands that `multiply` can read as they are. */
export function productProgram(
  product: Product,
  direct: readonly (Halves | undefined)[],
  target: GpuTarget,
  multiply: (placed: PlacedProduct) => Launch,
): Program {
  const { step, method } = product;
  const sources = [product.a, product.b];
  const packed = sources.filter((_, operand) => !direct[operand]);
  const reused = packed.filter(({ input }) => step.inputs[input].reused);
  const fresh = packed.filter((source) => !reused.includes(source));
  const firstForm = 1 + step.inputs.length;
  const positionOf = (source: Source): number => firstForm + [...reused, ...fresh].indexOf(source);
  const flag = method === 'halves' ? undefined : firstForm + packed.length;
  const pack = (jobs: readonly PackJob[], cleared?: number): Launch[] => [
    ...jobs.flatMap((job) => peakLaunches(job, method, target)),
    ...(jobs.length > 0 || cleared !== undefined ? [packLaunch(jobs, method, target, cleared)] : []),
  ];
  const formOf = (source: Source): Form<Program> => {
    const { input, scaleStrides: _, ...contents } = source;
    const maker = { launches: pack([{ source, from: 1, to: 0 }]), forms: [], scratch: [] };
    return {
      input,
      key: `tensor cores ${method} ${JSON.stringify(contents)}`,
      bytes: packingOf(source, method).bytes,
      maker,
    };
  };

  const [a, b] = sources.map((source, operand) => direct[operand] ?? packedHalves(source, method, positionOf(source)));
  const launches = [
    ...pack(
      fresh.map((source) => ({ source, from: 1 + source.input, to: positionOf(source) })),
      flag,
    ),
    multiply({ ...product, halves: [a, b], flag: flag ?? 0 }),
  ];
  const scratch = fresh.map((source) => packingOf(source, method).bytes);
  if (flag !== undefined) {
    const fallback = fallbackFor(step, target);
    const relocate = (position: number): number => (position < firstForm ? position : position - firstForm + flag + 1);
    for (const launch of fallback.launches) {
      const buffers = [...launch.buffers.map(relocate), flag];
      launches.push({ ...launch, key: `guarded ${launch.key}`, build: () => guarded(launch.build()), buffers });
    }
    scratch.push(FLAG_BYTES, ...fallback.scratch);
  }
  return { launches, forms: reused.map(formOf), scratch };
}

/** With no input marked as reused it has no forms, so its scratch follows its inputs. */
function fallbackFor(step: Product['step'], target: GpuTarget): Program {
  const inputs = step.inputs.map(({ dtype, length }) => ({ dtype, length, reused: false }));
  const recipes = [...gpuRecipes({ ...step, inputs }, target)];
  const isLight = ({ family, schedule: { rows, columns, splits } }: Recipe): boolean =>
    family.endsWith('.tiled') && splits === 1 && Number(rows) * Number(columns) <= FALLBACK_SUMS;
  return (recipes.find(isLight) ?? recipes[0]).program();
}

/** The same kernel with one more buffer. It does nothing while that buffer's first word is zero. */
function guarded(kernel: Kernel): Kernel {
  const memory: Memory = { space: 'global', slot: kernel.buffers.length, element: 'i32', length: 0, writable: false };
  const word: Operand = { id: FIRST_GUARD_ID, type: 'i32', lanes: 1 };
  const isRaised: Operand = { id: FIRST_GUARD_ID + 1, type: 'bool', lanes: 1 };
  const zero = (type: Operand['type']): Operand => ({ id: -1, type, lanes: 1, constant: 0 });
  const body: Instruction[] = [
    { kind: 'load', result: word, memory, index: zero('index'), offset: 0, splat: false },
    { kind: 'compute', op: 'ne', result: isRaised, operands: [word, zero('i32')], immediates: [] },
    { kind: 'branch', condition: isRaised, taken: [...kernel.body], otherwise: [] },
  ];
  return { ...kernel, name: `${kernel.name}_fallback`, buffers: [...kernel.buffers, memory], body };
}

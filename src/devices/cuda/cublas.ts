/** cuBLAS, where it is installed, as one more way to run a product. A generated kernel applies any epilogue after it. */
import { access } from 'node:fs/promises';
import { delimiter, join } from 'node:path';
import { BYTES, type DType } from '../../core/dtype.ts';
import { collapseAxes, contiguous } from '../../core/layout.ts';
import { roundUp } from '../../core/shape.ts';
import type { MapStep, MatmulStep, Step, View } from '../../graph/step.ts';
import type { Candidate } from '../../kernels/program.ts';
import { type Argument, type Call, declareAll, type NativeFunction, prototypeOf, resultCell } from '../library.ts';
import type { Context } from './context.ts';
import type { CudaRoutine } from './routine.ts';

const FUNCTIONS = {
  cublasCreate_v2: 'void *',
  cublasDestroy_v2: 'uintptr_t',
  cublasSetStream_v2: 'uintptr_t, uintptr_t',
  cublasSetMathMode: 'uintptr_t, int',
  cublasGemmStridedBatchedEx:
    'uintptr_t, int, int, int, int, int, void *, uintptr_t, int, int, int64_t, uintptr_t, int, int, int64_t, ' +
    'void *, uintptr_t, int, int, int64_t, int, int, int',
} as const;
const GEMM = 'cublasGemmStridedBatchedEx';

const DATA_TYPE: Readonly<Partial<Record<DType, number>>> = { f32: 0, f64: 1, f16: 2, bf16: 14 };
const COMPUTE = { f32: 68, f64: 70, tf32: 77 } as const;
const MATH_WITHOUT_REDUCED_PRECISION = 16;
const DEFAULT_ALGORITHM = -1;
const OLDEST_MAJOR_VERSION = 11;
/** Loading the library and making a handle, as measured on a server with the files in its cache. */
const LOAD_MS = 450;
const ALLOCATION_ALIGNMENT = 256;
const MAX_COUNT = 2 ** 31 - 1;

const LINUX_FOLDERS = [
  '/usr/local/cuda/lib64',
  '/usr/lib/x86_64-linux-gnu',
  '/usr/lib/aarch64-linux-gnu',
  '/usr/lib64',
];

/** The newest cuBLAS that this driver can run. It is found by its file, because loading it to see is too slow. */
export async function findCublas(driverVersion: number): Promise<string | undefined> {
  const isWindows = process.platform === 'win32';
  const listed = (process.env[isWindows ? 'PATH' : 'LD_LIBRARY_PATH'] ?? '').split(delimiter).filter(Boolean);
  for (let major = Math.floor(driverVersion / 1000); major >= OLDEST_MAJOR_VERSION; major--) {
    const name = isWindows ? `cublas64_${major}.dll` : `libcublas.so.${major}`;
    const paths = [...listed, ...(isWindows ? [] : LINUX_FOLDERS)].map((folder) => join(folder, name));
    const found = await Promise.allSettled(paths.map((path) => access(path)));
    const path = paths.find((_, at) => found[at].status === 'fulfilled');
    if (path) return path;
  }
  return undefined;
}

/** A row-major operand, which cuBLAS takes as its column-major transpose. */
interface Matrix extends Pick<View, 'input' | 'offset'> {
  readonly transposed: number;
  readonly pitch: number;
  readonly batchStride: number;
}

export interface CublasCandidate extends Candidate {
  readonly gemm: { readonly step: MatmulStep; readonly batches: number; readonly a: Matrix; readonly b: Matrix };
}

function matrixOf(
  { input, offset, strides }: View,
  rows: number,
  columns: number,
  batchStride: number,
): Matrix | undefined {
  const [down, across] = strides.slice(-2);
  const place = { input, offset, batchStride };
  if (batchStride < 0 || Math.max(down, across) > MAX_COUNT) return undefined;
  if (across === 1 && down >= columns) return { ...place, transposed: 0, pitch: down };
  return down === 1 && across >= rows ? { ...place, transposed: 1, pitch: across } : undefined;
}

export function cublasCandidate(step: Step, isLoaded: boolean): CublasCandidate | undefined {
  if (step.kind !== 'matmul' || DATA_TYPE[step.inputs[step.a.input].dtype] === undefined) return undefined;
  const { m, n, k } = step;
  const { shape, strideLists } = collapseAxes(step.batch, [step.a.strides.slice(0, -2), step.b.strides.slice(0, -2)]);
  const [a, b] = [matrixOf(step.a, m, k, strideLists[0][0]), matrixOf(step.b, k, n, strideLists[1][0])];
  if (!a || !b || shape.length > 1 || Math.max(m, n, k, shape[0]) > MAX_COUNT) return undefined;
  const gemm = { step, batches: shape[0], a, b };
  return { family: 'matmul.cublas', schedule: {}, loadMs: isLoaded ? undefined : LOAD_MS, gemm };
}

/** The epilogue as a step of its own, whose last input is the product; `undefined` when there is nothing to apply. */
export function epilogueStep({
  batch,
  m,
  n,
  a,
  inputs,
  output,
  scalarCount,
  epilogue,
}: MatmulStep): MapStep | undefined {
  if (epilogue.length === 1) return undefined;
  const shape = [...batch, m, n];
  const target = contiguous(shape);
  const { dtype } = inputs[a.input];
  const product = { kind: 'load', dtype, input: inputs.length, ...target } as const;
  const formula = epilogue.map((term) => (term.kind === 'anchor' ? product : term));
  const withProduct = [...inputs, { dtype, length: output.length, reused: false }];
  return { kind: 'map', inputs: withProduct, output, scalarCount, pieces: [{ shape, formula, target }] };
}

export class Cublas {
  readonly #context: Context;
  readonly #library: string;
  readonly #handle: number;
  readonly #gemm: NativeFunction;

  static async open(context: Context, library: string): Promise<Cublas> {
    const call = (name: keyof typeof FUNCTIONS, ...args: Argument[]): Call => ({
      library,
      prototype: prototypeOf(name, FUNCTIONS),
      args,
    });
    const cell = resultCell();
    await context.offThread(call('cublasCreate_v2', cell));
    const handle = Number(cell[0]);
    context.own(handle, call('cublasDestroy_v2', handle));
    await context.offThread(
      call('cublasSetStream_v2', handle, context.stream),
      call('cublasSetMathMode', handle, MATH_WITHOUT_REDUCED_PRECISION),
    );
    return new Cublas(context, library, handle);
  }

  private constructor(context: Context, library: string, handle: number) {
    this.#context = context;
    this.#library = library;
    this.#handle = handle;
    this.#gemm = declareAll(context.driver.koffi, library, FUNCTIONS)[GEMM];
  }

  /** `epilogue` is the routine of `epilogueStep`. */
  async routine(
    { gemm: { step, batches, a, b } }: CublasCandidate,
    epilogue: CudaRoutine | undefined,
  ): Promise<CudaRoutine> {
    const context = this.#context;
    const { m, n, k, inputs, output, precision } = step;
    const { dtype } = inputs[a.input];
    const type = DATA_TYPE[dtype] as number;
    const compute = COMPUTE[dtype === 'f64' ? 'f64' : dtype === 'f32' && precision === 'fast' ? 'tf32' : 'f32'];
    const [one, zero] = [1, 0].map((value) => (dtype === 'f64' ? Float64Array : Float32Array).of(value));
    const argumentsOf = (product: number, addressOf: (input: number) => number): Argument[] => [
      ...[this.#handle, b.transposed, a.transposed, n, m, k, one],
      ...[b, a].flatMap(({ input, offset, pitch, batchStride }) => [
        addressOf(input) + offset * BYTES[dtype],
        type,
        pitch,
        batchStride,
      ]),
      ...[zero, product, type, n, m * n, batches, compute, DEFAULT_ALGORITHM],
    ];

    // The first product of each kind loads its kernels, which is too slow for this thread. Any data will do.
    const productBytes = output.length * BYTES[dtype];
    const operandBytes = Math.max(inputs[a.input].length, inputs[b.input].length) * BYTES[dtype];
    const operandStart = roundUp(productBytes, ALLOCATION_ALIGNMENT);
    const spare = await context.createOffThread('cuMemAlloc_v2', 'cuMemFree_v2', operandStart + operandBytes);
    const args = argumentsOf(spare, () => spare + operandStart);
    await context
      .offThread(
        { library: this.#library, prototype: prototypeOf(GEMM, FUNCTIONS), args },
        context.driver.call('cuCtxSynchronize'),
      )
      .finally(() => context.destroy([spare]));

    const start: CudaRoutine['start'] = (addresses, scalars) => {
      const product = addresses[epilogue ? 1 + inputs.length : 0];
      context.check(this.#gemm(...argumentsOf(product, (input) => addresses[1 + input])), GEMM);
      epilogue?.start(addresses, scalars);
    };
    return { forms: [], scratch: epilogue ? [productBytes, ...epilogue.scratch] : [], kernels: [], start };
  }
}

/**
 * A CBLAS library as one more candidate for `f32` and `f64` products, on any device whose buffers lie in this process.
 * The library writes plain sums, and an epilogue then runs as a map step of the device's own.
 */
import { BYTES } from '../../core/dtype.ts';
import { DeviceError, messageOf } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import { contiguous } from '../../core/layout.ts';
import { type Awaitable, andThen, SLICE_MS } from '../../core/pacing.ts';
import { sizeOf } from '../../core/shape.ts';
import type { MapStep, MatmulStep, Step, Term, View } from '../../graph/step.ts';
import type { Candidate } from '../../kernels/program.ts';
import type { Device, DeviceBuffer, DeviceInfo, OpenOptions, Routine } from '../device.ts';
import { HelperThreads, preload } from '../library.ts';
import { addressOf } from './host-memory.ts';
import { loadKoffi } from './system.ts';

const ACCELERATE = '/System/Library/Frameworks/Accelerate.framework/Accelerate';
const [ROW_MAJOR, AS_STORED, TRANSPOSED] = [101, 111, 112];
const MAX_INT = 2 ** 31 - 1;
/** Each product of a batch is a call of its own, which generated kernels beat when there are many. */
const MAX_BATCH = 64;
/** Mapping the library, and starting a helper thread: an estimate. */
const LOAD_MS = 50;
const CANDIDATE: Candidate = { family: 'matmul.cblas', schedule: {}, loadMs: LOAD_MS };

/** Accelerate picks its own number of threads, so it is left out when the user has set one. */
export function withAccelerate<Buffer extends DeviceBuffer>(
  device: Device<Buffer>,
  { threads }: OpenOptions,
  spanOf: (buffer: Buffer) => HostBuffer,
): Device<Buffer> {
  return threads === undefined ? new BlasDevice(device, ACCELERATE, spanOf) : device;
}

class BlasRoutine implements Routine {
  readonly forms = [];
  readonly scratch: readonly number[];
  readonly step: MatmulStep;
  readonly prototype: string;
  readonly gemm: (...values: number[]) => void;
  readonly epilogue: Routine | undefined;
  /** How long its calls took last time. */
  expectedMs = Number.POSITIVE_INFINITY;

  constructor(step: MatmulStep, library: string, epilogue: Routine | undefined) {
    const { dtype } = step.inputs[step.a.input];
    const [name, real] = dtype === 'f32' ? ['cblas_sgemm', 'float'] : ['cblas_dgemm', 'double'];
    this.step = step;
    this.prototype = `void ${name}(int, int, int, int, int, int, ${real}, size_t, int, size_t, int, ${real}, size_t, int)`;
    this.gemm = loadKoffi().load(library).func(this.prototype);
    this.epilogue = epilogue;
    this.scratch = epilogue ? [step.output.length * BYTES[dtype], ...epilogue.scratch] : [];
  }
}

export class BlasDevice<Buffer extends DeviceBuffer> implements Device<Buffer> {
  readonly info: DeviceInfo;
  readonly #inner: Device<Buffer>;
  readonly #library: string;
  readonly #spanOf: (buffer: Buffer) => HostBuffer;
  /** Calls on helper threads, with the buffers that they keep alive. */
  readonly #running = new Map<Promise<void>, readonly Buffer[]>();
  #helpers: HelperThreads | undefined;
  #isMissing = false;

  constructor(inner: Device<Buffer>, library: string, spanOf: (buffer: Buffer) => HostBuffer) {
    this.info = inner.info;
    this.#inner = inner;
    this.#library = library;
    this.#spanOf = spanOf;
  }

  /** The library comes second: its order of summation may depend on its threads. */
  *candidates(step: Step): Iterable<Candidate> {
    let pending = !this.#isMissing && step.kind === 'matmul' && suits(step);
    for (const candidate of this.#inner.candidates(step)) {
      yield candidate;
      if (pending) yield CANDIDATE;
      pending = false;
    }
  }

  compile(step: Step, candidate: Candidate): Awaitable<Routine> {
    return candidate === CANDIDATE ? this.#compileCalls(step as MatmulStep) : this.#inner.compile(step, candidate);
  }

  launch(
    routine: Routine,
    buffers: readonly Buffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Awaitable<void> {
    if (!(routine instanceof BlasRoutine)) return this.#inner.launch(routine, buffers, scalars, onTimed);
    const { step, epilogue } = routine;
    const start = performance.now();
    // The sums are the first scratch buffer, which is where the epilogue expects its last input.
    const sums = buffers[epilogue ? 1 + step.inputs.length : 0];
    const [a, b, c] = [buffers[1 + step.a.input], buffers[1 + step.b.input], sums].map((buffer) =>
      addressOf(this.#spanOf(buffer)),
    );
    return andThen(this.#multiply(routine, gemmCalls(step, a, b, c), buffers), () => {
      routine.expectedMs = performance.now() - start;
      const finished = epilogue && this.#inner.launch(epilogue, buffers, scalars);
      return andThen(finished, () => onTimed?.(performance.now() - start));
    });
  }

  allocate(byteLength: number): Awaitable<Buffer> {
    return this.#inner.allocate(byteLength);
  }

  free(buffer: Buffer): void {
    this.#inner.free(buffer);
  }

  write(buffer: Buffer, source: HostBuffer): Awaitable<void> {
    return this.#inner.write(buffer, source);
  }

  read(buffer: Buffer, target: HostBuffer): Awaitable<void> {
    return this.#inner.read(buffer, target);
  }

  finish(): Awaitable<void> {
    return andThen(this.#settled(), () => this.#inner.finish());
  }

  close(): Awaitable<void> {
    return andThen(this.#settled(), () => this.#inner.close());
  }

  #settled(): Awaitable<unknown> {
    return this.#running.size > 0 ? Promise.allSettled(this.#running.keys()) : undefined;
  }

  async #compileCalls(step: MatmulStep): Promise<Routine> {
    const map =
      step.epilogue.length > 1 || step.output.dtype !== step.inputs[step.a.input].dtype
        ? epilogueStep(step)
        : undefined;
    const [candidate] = map ? this.#inner.candidates(map) : [];
    const epilogue = map && (await this.#inner.compile(map, candidate));
    try {
      await preload(loadKoffi(), this.#library);
      return new BlasRoutine(step, this.#library, epilogue);
    } catch (error) {
      this.#isMissing = true;
      throw new DeviceError(`${this.info.id}: cannot use ${this.#library}: ${messageOf(error)}`);
    }
  }

  #multiply(
    { gemm, prototype, expectedMs }: BlasRoutine,
    calls: number[][],
    buffers: readonly Buffer[],
  ): Awaitable<void> {
    if (expectedMs <= SLICE_MS) {
      for (const call of calls) gemm(...call);
      return;
    }
    this.#helpers ??= new HelperThreads(loadKoffi());
    const helpers = this.#helpers;
    const inTurn = async (): Promise<void> => {
      for (const args of calls) await helpers.run([{ library: this.#library, prototype, args }]);
    };
    const running: Promise<void> = inTurn().finally(() => this.#running.delete(running));
    this.#running.set(running, buffers);
    return running;
  }
}

/** How CBLAS is told of an operand of these rows and columns: whether it is transposed, and its leading dimension. */
function storageOf({ strides }: View, rows: number, columns: number): [number, number] | undefined {
  const [down, across] = strides.slice(-2);
  const leading = (lines: number, stride: number, length: number, step: number): number | undefined => {
    const pitch = lines === 1 ? length : stride;
    return (step === 1 || length === 1) && pitch >= length && pitch <= MAX_INT ? pitch : undefined;
  };
  const [byRows, byColumns] = [leading(rows, down, columns, across), leading(columns, across, rows, down)];
  if (byRows !== undefined) return [AS_STORED, byRows];
  return byColumns === undefined ? undefined : [TRANSPOSED, byColumns];
}

function suits({ inputs, batch, m, n, k, a, b }: MatmulStep): boolean {
  const { dtype } = inputs[a.input];
  const fits = sizeOf(batch) <= MAX_BATCH && Math.max(m, n, k) <= MAX_INT;
  return (dtype === 'f32' || dtype === 'f64') && fits && !!storageOf(a, m, k) && !!storageOf(b, k, n);
}

/** The arguments of each call, given where the operands and the sums lie. */
function gemmCalls(
  { inputs, batch, m, n, k, a, b }: MatmulStep,
  aAddress: number,
  bAddress: number,
  sums: number,
): number[][] {
  const bytes = BYTES[inputs[a.input].dtype];
  const [[aOrder, aLeading], [bOrder, bLeading]] = [storageOf(a, m, k), storageOf(b, k, n)] as number[][];
  const { strides: batchStrides } = contiguous(batch);
  return Array.from({ length: sizeOf(batch) }, (_, item) => {
    const start = ({ offset, strides }: View): number =>
      bytes *
      batch.reduce((sum, size, axis) => sum + (Math.floor(item / batchStrides[axis]) % size) * strides[axis], offset);
    const operands = [aAddress + start(a), aLeading, bAddress + start(b), bLeading];
    return [ROW_MAJOR, aOrder, bOrder, m, n, k, 1, ...operands, 0, sums + item * m * n * bytes, n];
  });
}

/** The step's epilogue, reading the sums from one more input. */
function epilogueStep({ inputs, output, scalarCount, batch, m, n, a, epilogue }: MatmulStep): MapStep {
  const shape = [...batch, m, n];
  const layout = contiguous(shape);
  const sums = { dtype: inputs[a.input].dtype, length: output.length, reused: false };
  const formula = epilogue.map(
    (term): Term =>
      term.kind === 'anchor' ? { kind: 'load', dtype: sums.dtype, input: inputs.length, ...layout } : term,
  );
  return { kind: 'map', inputs: [...inputs, sums], output, scalarCount, pieces: [{ shape, formula, target: layout }] };
}

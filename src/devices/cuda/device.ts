import { OutOfMemoryError } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, andThen, inSequence, pace } from '../../core/pacing.ts';
import type { Step } from '../../graph/step.ts';
import { cudaRecipes } from '../../kernels/gpu/tensor-cores/recipes.ts';
import type { Candidate, Recipe } from '../../kernels/program.ts';
import type { Device, DeviceInfo } from '../device.ts';
import { ProgramCache } from '../programs.ts';
import type { Card } from './card.ts';
import { Context } from './context.ts';
import { Cublas, type CublasCandidate, cublasCandidate, epilogueStep } from './cublas.ts';
import type { Driver } from './driver.ts';
import { type KernelCode, loadKernel } from './kernel.ts';
import { Queue } from './queue.ts';
import { type CudaRoutine, routineOf } from './routine.ts';
import { type CopyHost, type CudaBuffer, Transfers } from './transfers.ts';

/** The driver maps this much in well under a millisecond, which beats a trip to a helper thread. */
const QUICK_ALLOCATION_BYTES = 8 * 2 ** 20;

/** Everything that needs a context. Making one takes a third of a second and hundreds of megabytes of the card. */
interface Session {
  readonly context: Context;
  readonly queue: Queue;
  readonly transfers: Transfers;
  readonly programs: ProgramCache<KernelCode>;
}

export class CudaDevice implements Device<CudaBuffer, CudaRoutine> {
  readonly info: DeviceInfo;
  readonly copyHost: CopyHost;
  readonly #driver: Driver;
  readonly #card: Card;

  readonly #cublasPath: string | undefined;
  #session: Awaitable<Session> | undefined;
  #cublas: Promise<Cublas> | undefined;

  constructor(driver: Driver, card: Card, copyHost: CopyHost, cublasPath: string | undefined) {
    this.copyHost = copyHost;
    this.info = card.info;
    this.#cublasPath = cublasPath;
    this.#driver = driver;
    this.#card = card;
  }

  *candidates(step: Step): Iterable<Candidate> {
    let library = this.#cublasPath === undefined ? undefined : cublasCandidate(step, this.#cublas !== undefined);
    for (const recipe of cudaRecipes(step, this.#card.target)) {
      yield recipe;
      if (library) yield library;
      library = undefined;
    }
  }

  compile(_step: Step, candidate: Candidate): Awaitable<CudaRoutine> {
    if ('gemm' in candidate) return this.#compileCublas(candidate as CublasCandidate);
    return andThen(this.#open(), ({ context, programs }) => {
      const program = (candidate as Recipe).program();
      // Generating a kernel takes milliseconds, so the event loop may need a turn between them. They compile side by side.
      const { launches } = program;
      const started = inSequence(launches.length, (at) => andThen(pace(), () => void programs.kernel(launches[at])));
      return andThen(started, () =>
        andThen(programs.compile(program), (compiled) => routineOf(context, program, compiled)),
      );
    });
  }

  allocate(byteLength: number): Awaitable<CudaBuffer> {
    const address = andThen(this.#open(), (session) => reserve(session, byteLength));
    return andThen(address, (address) => ({ address, byteLength, lastUse: 0 }));
  }

  free(buffer: CudaBuffer): void {
    andThen(this.#open(), ({ queue }) => queue.discard(buffer.address));
  }

  write(buffer: CudaBuffer, source: HostBuffer): Awaitable<void> {
    return andThen(this.#open(), ({ transfers }) => transfers.write(buffer, source));
  }

  read(buffer: CudaBuffer, target: HostBuffer): Awaitable<void> {
    return andThen(this.#open(), ({ transfers }) => transfers.read(buffer, target));
  }

  launch(
    routine: CudaRoutine,
    buffers: readonly CudaBuffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Awaitable<void> {
    return andThen(this.#open(), ({ queue }) => {
      queue.add({ routine, addresses: buffers.map((buffer) => buffer.address), scalars: scalars.slice() }, onTimed);
      for (const buffer of buffers) buffer.lastUse = queue.issued;
    });
  }

  finish(): Awaitable<void> {
    return this.#session && andThen(this.#session, ({ queue }) => queue.finish());
  }

  async close(): Promise<void> {
    const [opened] = await Promise.allSettled([this.#session]);
    if (opened.status === 'rejected' || !opened.value) return;
    opened.value.programs.close();
    await opened.value.context.close();
    opened.value.transfers.release();
  }

  async #compileCublas(candidate: CublasCandidate): Promise<CudaRoutine> {
    const { context } = await this.#open();
    this.#cublas ??= Cublas.open(context, this.#cublasPath as string);
    const cublas = await this.#cublas;
    const step = epilogueStep(candidate.gemm.step);
    const [recipe] = step ? this.candidates(step) : [];
    return cublas.routine(candidate, step && (await this.compile(step, recipe)));
  }

  #open(): Awaitable<Session> {
    this.#session ??= openSession(this.#driver, this.#card, this.copyHost).then(
      (session) => {
        this.#session = session;
        return session;
      },
      (error) => {
        // The card may only have been full for now.
        this.#session = undefined;
        throw error;
      },
    );
    return this.#session;
  }
}

async function openSession(driver: Driver, card: Card, copyHost: CopyHost): Promise<Session> {
  const context = await Context.open(driver, card);
  const queue = new Queue(context);
  const programs = new ProgramCache<KernelCode>({
    compile: (kernel) => loadKernel(context, kernel),
    free: ({ module }) => queue.discard(module),
  });
  try {
    return { context, queue, programs, transfers: await Transfers.open(context, queue, copyHost) };
  } catch (error) {
    await context.close();
    throw error;
  }
}

function reserve({ context, queue }: Session, bytes: number): Awaitable<number> {
  if (bytes <= QUICK_ALLOCATION_BYTES && !queue.cleaning && !context.driver.helpers.isBusy) {
    context.enter();
    return context.create('cuMemAlloc_v2', 'cuMemFree_v2', bytes);
  }
  const attempt = (): Promise<number> => context.createOffThread('cuMemAlloc_v2', 'cuMemFree_v2', bytes);
  const { cleaning } = queue;
  return attempt().catch((error) => {
    if (!cleaning || !(error instanceof OutOfMemoryError)) throw error;
    return cleaning.then(attempt);
  });
}

import { DeviceLostError } from '../../core/errors.ts';
import type { HostBuffer } from '../../core/host-buffer.ts';
import { type Awaitable, andThen } from '../../core/pacing.ts';
import type { Step } from '../../graph/step.ts';
import { gpuRecipes } from '../../kernels/gpu/recipes.ts';
import type { Candidate, Recipe } from '../../kernels/program.ts';
import type { GpuTarget } from '../../kernels/target.ts';
import type { Device, DeviceBuffer, DeviceInfo } from '../device.ts';
import type { CompiledProgram } from '../programs.ts';
import type { Description } from './describe.ts';
import type { Loader } from './loader.ts';
import { type OpenclKernel, Session } from './session.ts';

interface OpenclBuffer extends DeviceBuffer {
  readonly handle: number;
}

type OpenclRoutine = CompiledProgram<OpenclKernel>;

export class OpenclDevice implements Device<OpenclBuffer, OpenclRoutine> {
  readonly info: DeviceInfo;
  readonly target: GpuTarget;
  readonly #start: () => Promise<Session>;
  #session: Awaitable<Session> | undefined;
  #closed = false;

  constructor(loader: Loader, description: Description) {
    this.info = description.info;
    this.target = description.target;
    this.#start = () => Session.open(loader, description);
  }

  candidates(step: Step): Iterable<Candidate> {
    return gpuRecipes(step, this.target);
  }

  compile(_step: Step, candidate: Candidate): Awaitable<OpenclRoutine> {
    return this.#with(({ programs }) => programs.compile((candidate as Recipe).program()));
  }

  allocate(byteLength: number): Awaitable<OpenclBuffer> {
    return this.#with((session) => andThen(session.allocate(byteLength), (handle) => ({ handle, byteLength })));
  }

  free({ handle }: OpenclBuffer): void {
    if (!this.#closed) this.#with((session) => session.free(handle));
  }

  write({ handle }: OpenclBuffer, source: HostBuffer): Awaitable<void> {
    return this.#with((session) => session.copy('clEnqueueWriteBuffer', handle, source));
  }

  read({ handle }: OpenclBuffer, target: HostBuffer): Awaitable<void> {
    return this.#with((session) => session.copy('clEnqueueReadBuffer', handle, target));
  }

  launch(
    { launches }: OpenclRoutine,
    buffers: readonly OpenclBuffer[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): Awaitable<void> {
    return this.#with((session) => session.launch(launches, buffers, scalars, onTimed));
  }

  finish(): Awaitable<void> {
    return this.#session && this.#with((session) => session.finish());
  }

  async close(): Promise<void> {
    if (this.#closed) return;
    this.#closed = true;
    const [opened] = await Promise.allSettled([this.#session]);
    if (opened.status === 'fulfilled') await opened.value?.close();
  }

  /** A released handle would crash the driver, so nothing reaches a closed session. */
  #with<Result>(action: (session: Session) => Awaitable<Result>): Awaitable<Result> {
    if (this.#closed) throw new DeviceLostError(`${this.info.id} is closed`);
    this.#session ??= this.#start().then(
      (session) => {
        this.#session = session;
        return session;
      },
      (error) => {
        this.#session = undefined;
        throw error;
      },
    );
    return andThen(this.#session, action);
  }
}

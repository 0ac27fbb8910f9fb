/** What every device that runs generated kernels shares: turning a `Program` into a routine, compiling each kernel once. */
import { type Awaitable, andThen, inSequence, pace, paced } from '../core/pacing.ts';
import type { Kernel } from '../ir/kernel.ts';
import type { Form, Launch, Program } from '../kernels/program.ts';
import type { Routine } from './device.ts';

/** Kernels kept with no routine using them: more saves recompiling, fewer saves code memory. */
const RECENT_KERNELS = 512;

export interface Compiler<Code> {
  compile(kernel: Kernel): Awaitable<Code>;
  /** Set where compiling takes turns on the event loop, so that starting several at once would only lengthen each turn. */
  readonly serial?: boolean;
  /** Waited for before a kernel is built, which cannot be paused and is slow until its builder has warmed up. */
  beforeBuilding?(): Awaitable<void>;
  /** Runs from a finalizer, once neither the cache nor any `CompiledLaunch` can reach the code. It must not throw. */
  free?(code: Code): void;
}

export interface CompiledKernel<Code> {
  readonly code: Code;
}

/** Hold this, and not just its code, for as long as the code may run. */
export interface CompiledLaunch<Code> extends Omit<Launch, 'build'> {
  readonly kernel: CompiledKernel<Code>;
}

export interface CompiledProgram<Code> extends Routine {
  readonly launches: readonly CompiledLaunch<Code>[];
  readonly forms: readonly Form<CompiledProgram<Code>>[];
}

interface Remains {
  readonly compiler: Compiler<unknown>;
  readonly state: { readonly closed: boolean };
  readonly code: unknown;
}

/** Not part of a cache, since a registry that is collected along with its targets frees nothing. */
const unreachable = new FinalizationRegistry<Remains>(({ compiler, state, code }) => {
  if (!state.closed) compiler.free?.(code);
});

export class ProgramCache<Code> {
  readonly #compiler: Compiler<Code>;
  readonly #capacity: number;
  /** Least recently used first. */
  readonly #recent = new Map<string, Awaitable<CompiledKernel<Code>>>();
  readonly #state = { closed: false };

  constructor(compiler: Compiler<Code>, capacity: number = RECENT_KERNELS) {
    this.#compiler = compiler;
    this.#capacity = capacity;
  }

  /** Returns at once when every kernel is cached or the compiler is synchronous. */
  compile(program: Program): Awaitable<CompiledProgram<Code>> {
    const compileLaunch = (launch: Launch): Awaitable<CompiledLaunch<Code>> =>
      andThen(this.kernel(launch), (kernel) => {
        const { key, buffers, groups, threads } = launch;
        return { key, kernel, buffers, arguments: launch.arguments, groups, threads };
      });
    const compileForm = (form: Form<Program>): Awaitable<Form<CompiledProgram<Code>>> =>
      andThen(this.compile(form.maker), (maker) => ({ ...form, maker }));
    const map = this.#compiler.serial ? mapInTurn : mapAll;
    return andThen(map(program.launches, compileLaunch), (launches) =>
      andThen(map(program.forms, compileForm), (forms) => ({ launches, forms, scratch: program.scratch })),
    );
  }

  kernel(source: Pick<Launch, 'key' | 'build'>): Awaitable<CompiledKernel<Code>> {
    const kernel = this.#recent.get(source.key) ?? this.#build(source);
    this.#recent.delete(source.key);
    this.#recent.set(source.key, kernel);
    for (const oldest of this.#recent.keys()) {
      if (this.#recent.size <= this.#capacity) break;
      this.#recent.delete(oldest);
    }
    return kernel;
  }

  /** For a device whose closing frees all of its code at once: `free` is not called again. */
  close(): void {
    this.#state.closed = true;
    this.#recent.clear();
  }

  #build(source: Pick<Launch, 'key' | 'build'>): Awaitable<CompiledKernel<Code>> {
    const { key } = source;
    const emitted = andThen(this.#compiler.beforeBuilding?.(), () => this.#compiler.compile(source.build()));
    const compiled = andThen(emitted, (code) => {
      const kernel = { code };
      if (this.#compiler.free) unreachable.register(kernel, { compiler: this.#compiler, state: this.#state, code });
      return kernel;
    });
    if (compiled instanceof Promise) {
      compiled.then(
        (kernel) => this.#recent.has(key) && this.#recent.set(key, kernel),
        () => this.#recent.delete(key),
      );
    }
    return compiled;
  }
}

/** Building this kernel and the next cannot be paused, so neither shares a slice with more than its start or end. */
export function inSlices<Code>(emission: Generator<void, Code>): Awaitable<Code> {
  const emitted = andThen(pace(), () => paced(emission));
  return andThen(emitted, (code) => andThen(pace(), () => code));
}

/** The value that one of `Launch.arguments` has in a launch with these scalars. */
export function resolveArgument(argument: Launch['arguments'][number], scalars: readonly number[]): number {
  return typeof argument === 'number' ? argument : scalars[argument.scalar];
}

function mapInTurn<T, U>(items: readonly T[], start: (item: T) => Awaitable<U>): Awaitable<U[]> {
  const results: U[] = [];
  const next = (index: number): unknown => andThen(start(items[index]), (result) => results.push(result));
  return andThen(inSequence(items.length, next), () => results);
}

function mapAll<T, U>(items: readonly T[], start: (item: T) => Awaitable<U>): Awaitable<U[]> {
  const started = items.map(start);
  return started.some((result) => result instanceof Promise) ? Promise.all(started) : (started as U[]);
}

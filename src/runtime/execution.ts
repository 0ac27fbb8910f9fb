/**
 * One run of a placed plan. It stays synchronous for as long as the devices do, and changes no node until every step
 * has succeeded and the values are out, so that after a failure the same graph can run again elsewhere.
 */
import type { HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, andThen, attempt, inSequence, nextTurn, pace } from '../core/pacing.ts';
import type { Routine } from '../devices/device.ts';
import type { Decision } from '../dispatch/decision.ts';
import { sourceOf, wholesOf } from '../graph/cut-plan.ts';
import type { Node } from '../graph/node.ts';
import type { PlannedStep } from '../graph/plan.ts';
import { TINY_BYTES } from '../memory/memory.ts';
import { Storage } from '../memory/storage.ts';
import type { Binding } from '../tune/binding.ts';
import { Assembly } from './assembly.ts';
import type { Engine } from './engine.ts';
import { giveBack, outputAtHand, pooledScratch, presentBuffers } from './host-launch.ts';
import { checkIndices, holding, launch } from './launching.ts';
import type { Request } from './request.ts';
import { MOST_SHORTCUT_BYTES } from './shortcut.ts';

const NO_SCALARS: readonly number[] = [];
/** A result that is not kept holds on to its inputs, so all but reused weights may be only this many times its size. */
const MOST_DIRECT_RETENTION = 4;
/** The most work that may have to be done again. */
const MOST_DIRECT_MS = 30;

/** Drivers compile on threads of their own, so later steps need not wait for their turn. A failure recurs at launch. */
async function compileAhead(bindings: readonly Binding[]): Promise<void> {
  for (const binding of bindings.slice(1)) {
    if (binding.routine || binding.station.device.info.chip === 'host') continue;
    await nextTurn();
    void attempt<unknown>(
      () => binding.compile(),
      () => undefined,
    );
  }
}

export class Execution {
  readonly decision: Decision;
  /** The step that was running when something failed. */
  suspect: Binding | undefined = undefined;
  /** It compiled or waited for memory, so its duration says nothing about the devices. */
  isCold = false;
  readonly #engine: Engine;
  readonly #nodes: readonly Node[];
  readonly #request: Request;
  /** By node: its buffer, which this execution retains, and the steps and results that have yet to use it. */
  readonly #buffers: (Storage | undefined)[];
  readonly #readers: number[];
  readonly #isDirect: boolean;

  constructor(engine: Engine, decision: Decision, nodes: readonly Node[], request: Request) {
    const { plan } = decision;
    this.#engine = engine;
    this.decision = decision;
    this.#nodes = nodes;
    this.#request = request;
    this.#buffers = new Array(nodes.length);
    this.#readers = plan.readers.slice();
    for (let index = 0; index < plan.leaves.length; index++) {
      const storage = nodes[plan.leaves[index]].stored as Storage;
      storage.retain();
      storage.uses++;
      this.#buffers[plan.leaves[index]] = storage;
    }
    this.#isDirect = request.readsBack && plan.steps.length === 1 && this.#mayWriteDirectly();
  }

  run(): Awaitable<void> {
    const { seats, plan } = this.decision;
    const ran = seats.length > 1 || plan.parts ? this.#runInLanes() : this.#runFrom(0);
    return ran === undefined ? this.#conclude() : ran.then(() => this.#conclude());
  }

  /** Gives each result its values. */
  commit(): void {
    const { results } = this.decision.plan;
    for (let index = 0; index < results.length; index++) {
      const node = this.#nodes[results[index].node];
      if (node.stored !== undefined || node.handles + node.consumers === 0) continue;
      node.record = this.decision;
      if (this.#isDirect) continue;
      const storage = this.#buffers[results[index].buffer] as Storage;
      // Its device was lost meanwhile, and the graph is the only way left to the values.
      if (storage.own === undefined && storage.residence?.copies.length === 0) continue;
      this.#engine.memory.watch(storage);
      node.resolve(storage);
    }
  }

  release(): void {
    for (let index = 0; index < this.#buffers.length; index++) this.#buffers[index]?.release();
  }

  /**
   * Storing a cheap result and copying it out can cost as much as computing it, so it is computed straight into the caller's array and
   * not kept. If it is needed again, it is recomputed once, and from then on this structure of graph keeps its result.
   */
  #mayWriteDirectly(): boolean {
    const { plan, seats, outcome } = this.decision;
    const { output, inputs } = plan.steps[0];
    const bytes = plan.bytes[output];
    if (bytes <= MOST_SHORTCUT_BYTES || seats[0].space.device || outcome.busyMs > MOST_DIRECT_MS) return false;
    const isWanted = plan.results.some(({ node, buffer }) => buffer !== output || plan.sketches[node].wanted);
    const held = inputs.reduce((sum, input) => sum + (plan.sketches[input].reused ? 0 : plan.bytes[input]), 0);
    return !isWanted && held <= MOST_DIRECT_RETENTION * bytes;
  }

  #runFrom(first: number): Promise<void> | undefined {
    const { length } = this.decision.bindings;
    for (let index = first; index < length; index++) {
      const wait = this.#runStep(index) ?? (index + 1 < length ? pace() : undefined);
      if (wait !== undefined) return wait.then(() => this.#runFrom(index + 1));
    }
    return undefined;
  }

  /** Each device works through its own steps, and waits only for the ones that they read. */
  async #runInLanes(): Promise<void> {
    const { plan, bindings } = this.decision;
    const lanes = new Map<object, Promise<void>>();
    const made = new Map<number, Promise<unknown>>();
    // Queues that only take orders are fed before the host starts on work of its own.
    const hostTurn = Promise.resolve().then();
    const assembly = new Assembly(this.#engine.memory, plan, this.#buffers, (buffer) => this.#letGo(buffer));
    plan.steps.forEach(({ inputs, output }, index) => {
      const { station } = bindings[index];
      const before = [
        lanes.get(station) ?? (station.device.info.chip === 'host' ? hostTurn : undefined),
        ...inputs.map((input) => made.get(sourceOf(plan, input))),
      ];
      const done = Promise.all(before)
        .then(() => pace())
        .then(() => assembly.slice(inputs))
        .then(() => this.#runStep(index))
        .then(() => assembly.conclude(plan.steps[index], station.space));
      lanes.set(station, done);
      made.set(output, done);
      for (const whole of wholesOf(plan, output)) made.set(whole, Promise.all([made.get(whole), done]));
    });
    // Buffers may be released only once nothing is running.
    const failure = (await Promise.allSettled(made.values())).find((result) => result.status === 'rejected');
    if (failure) throw failure.reason;
  }

  #runStep(index: number): Promise<void> | undefined {
    const binding = this.decision.bindings[index];
    const planned = this.decision.plan.steps[index];
    this.#request.throwIfAborted();
    try {
      const launched = this.#launch(binding, planned);
      if (launched === undefined) return this.#consume(planned);
      return (launched as Promise<void>).then(
        () => this.#consume(planned),
        (error) => this.#blame(binding, error),
      );
    } catch (error) {
      return this.#blame(binding, error);
    }
  }

  #blame(binding: Binding, error: unknown): never {
    this.suspect ??= binding;
    throw error;
  }

  #launch(binding: Binding, planned: PlannedStep): Awaitable<void> {
    const { memory, platform } = this.#engine;
    const { station, routine } = binding;
    const scalars = planned.scalars.length === 0 ? NO_SCALARS : planned.scalars.map((node) => this.#nodes[node].value);
    const output = new Storage(this.decision.plan.bytes[planned.output], undefined);
    output.isComputed = true;
    output.retain();
    this.#buffers[planned.output] = output;
    const direct = this.#isDirect ? this.#request.openTarget(platform) : undefined;

    if (routine !== undefined && station.space.device === undefined && !planned.indexed) {
      const launched = this.#launchAtOnce(binding, planned, scalars, direct);
      if (launched !== false) return launched;
    }
    if (routine === undefined && !this.isCold) void compileAhead(this.decision.bindings);
    this.isCold ||= routine === undefined;
    const inputs = planned.inputs.map((input) => this.#buffers[input] as Storage);
    const launching = {
      station,
      inputs,
      scalars,
      starting: () => this.#engine.noteLaunch(binding, scalars, this.#request.isTimed),
    };
    const checked = planned.indexed && checkIndices(memory, planned, inputs);
    // Planning may have used up the slice, and the start of compiling cannot be paused.
    return andThen(routine ? checked : andThen(checked, pace), () =>
      andThen(binding.compile(), (compiled) => launch(memory, launching, compiled, output, direct)),
    );
  }

  /** On the host. Gives `false`, and changes nothing, if something would have to be moved, packed or allocated. */
  #launchAtOnce(
    binding: Binding,
    { inputs, output }: PlannedStep,
    scalars: readonly number[],
    direct: HostBuffer | undefined,
  ): Awaitable<void> | false {
    const { memory } = this.#engine;
    const routine = binding.routine as Routine;
    const buffers = presentBuffers(memory, routine, inputs, this.#buffers);
    const scratch = buffers && pooledScratch(memory.host, routine);
    if (!buffers || !scratch) return false;
    let running: Awaitable<void> | undefined;
    try {
      const target = direct ?? outputAtHand(memory, this.#buffers[output] as Storage, this.#mayOutlive(output));
      if (target === undefined) return false;
      buffers[0] = target;
      for (let index = 0; index < scratch.length; index++) buffers.push(scratch[index].buffer);
      const onTimed = this.#engine.noteLaunch(binding, scalars, this.#request.isTimed);
      running = binding.station.device.launch(routine, buffers, scalars, onTimed);
    } finally {
      if (running === undefined) giveBack(scratch);
    }
    if (running === undefined) return undefined;
    const owners = routine.forms.map(({ input }) => this.#buffers[inputs[input]] as Storage);
    return holding(memory, owners, () => (running as Promise<void>).finally(() => giveBack(scratch)));
  }

  #mayOutlive(buffer: number): boolean {
    const { results, parts } = this.decision.plan;
    for (let index = 0; index < results.length; index++) if (results[index].buffer === buffer) return true;
    return parts !== undefined;
  }

  #consume({ inputs, operands }: PlannedStep): undefined {
    for (let index = 0; index < operands.length; index++) {
      const node = sourceOf(this.decision.plan, inputs[operands[index]]);
      if (node < this.#nodes.length) this.#engine.noteOperand(this.#buffers[node] as Storage, this.#nodes[node]);
    }
    for (let index = 0; index < inputs.length; index++) this.#letGo(inputs[index]);
    return undefined;
  }

  #letGo(buffer: number): void {
    if (--this.#readers[buffer] > 0) return;
    this.#buffers[buffer]?.release();
    this.#buffers[buffer] = undefined;
  }

  #conclude(): Awaitable<void> {
    const { plan, seats } = this.decision;
    const request = this.#request;
    if (this.#isDirect) return undefined;
    if (request.readsBack) {
      // The root is traced last, so it is the last result.
      const storage = this.#buffers[plan.results[plan.results.length - 1].buffer] as Storage;
      const delivered = this.#deliver(storage);
      return seats.length > 1 ? andThen(delivered, () => this.#finish()) : delivered;
    }
    return andThen(
      inSequence(plan.results.length, (index) => this.#honourPin(index)),
      () => this.#finish(),
    );
  }

  #deliver(storage: Storage): Awaitable<void> {
    const { platform, fleet, memory } = this.#engine;
    const request = this.#request;
    if (storage.own !== undefined && storage.byteLength < TINY_BYTES) return request.copyFrom(storage.own, platform);
    const target = request.openTarget(platform);
    const onHost = fleet.seats.find((seat) => seat.space === memory.host && !request.excluded?.includes(seat));
    return holding(memory, [storage], () => memory.read(storage, target, onHost?.device));
  }

  #honourPin(index: number): Awaitable<unknown> {
    const { memory, fleet } = this.#engine;
    const { results, sketches } = this.decision.plan;
    const { pin } = sketches[results[index].node];
    const seat = pin === undefined ? undefined : fleet.find(pin);
    const storage = this.#buffers[results[index].buffer] as Storage;
    if (!seat || this.#request.excluded?.includes(seat)) return undefined;
    return holding(memory, [storage], () => memory.fetch(storage, seat.space));
  }

  #finish(): Awaitable<void> {
    const { seats, bindings } = this.decision;
    return inSequence(seats.length, (index) => {
      this.suspect = bindings.findLast(({ station }) => station === seats[index]);
      return seats[index].device.finish();
    });
  }
}

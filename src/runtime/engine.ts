/** Takes pending nodes to values: trace, plan, place, run, and on a device's failure, run again elsewhere. */
import { DeviceUnavailableError, OutOfMemoryError } from '../core/errors.ts';
import { type Awaitable, andThen, isSliceSpent, nextTurn, paced } from '../core/pacing.ts';
import { type Agenda, agendaOf, type Decision } from '../dispatch/decision.ts';
import type { Seat } from '../dispatch/seat.ts';
import { keepingAlive, type Node } from '../graph/node.ts';
import { makePlan } from '../graph/plan.ts';
import { type Structure, USES_BEFORE_PACKING } from '../graph/trace.ts';
import { surveySparsity } from '../memory/sparsity.ts';
import type { Storage } from '../memory/storage.ts';
import { type Binding, OVERHEAD_MS } from '../tune/binding.ts';
import { Execution } from './execution.ts';
import { Installation } from './installation.ts';
import { recover } from './recovery.ts';
import { Request } from './request.ts';
import { Shortcuts } from './shortcut.ts';

/** A longer chain of pending nodes starts computing by itself. Whole networks should fit, to be placed as one. */
export const MAX_PENDING_DEPTH = 1024;
/** Reading the clock costs a twentieth of a tiny evaluation, so it is read once in this much predicted work. */
const MS_PER_CLOCK_READING = 0.016;
/** Work shorter than this does not wait for a measurement in progress. */
const UNDISTURBING_MS = 0.02;

export class Engine extends Installation {
  readonly shortcuts: Shortcuts = new Shortcuts(this);
  #unclockedMs = 0;
  /** Set while an evaluation that ran out of memory has the devices to itself. It never rejects. */
  #solo: Promise<void> | undefined;

  /** The roots stay alive until it ends, whatever is disposed meanwhile. */
  evaluate(request: Request): Awaitable<void> {
    const { roots } = request;
    for (let index = 0; index < roots.length; index++) {
      roots[index].handles++;
      roots[index].noteDemand();
    }
    let wait: Awaitable<void>;
    try {
      wait = this.#advance(request);
    } catch (error) {
      releaseRoots(roots);
      throw error;
    }
    return wait === undefined ? releaseRoots(roots) : (wait as Promise<void>).finally(() => releaseRoots(roots));
  }

  /** Computes a node that has grown too deep. A failure leaves it pending, for the reads that need it to run into. */
  checkpoint(node: Node): void {
    node.depth = 0;
    node.wanted = true;
    const request = new Request([node], false);
    request.isCheckpoint = true;
    try {
      const wait = this.evaluate(request);
      if (wait !== undefined) markRunning([node], wait as Promise<void>);
    } catch {
      // The read that needs the node will report this.
    }
  }

  /** Where the pending work behind a node would run. */
  preview(request: Request, onEveryDevice = false): Awaitable<Decision | undefined> {
    return keepingAlive(request.roots, async () => {
      if (onEveryDevice) await this.openAll();
      for (;;) {
        const roots = request.roots.filter((root) => !root.stored && root.byteLength > 0);
        if (roots.length === 0) return undefined;
        const nodes = this.isOpen ? this.tracer.order(roots) : this.start();
        const agenda = nodes instanceof Promise ? nodes : this.#agendaOf(this.tracer.structureOf(nodes, roots));
        if (!(agenda instanceof Promise)) return this.dispatcher.preview(agenda, nodes as Node[], request);
        await agenda;
      }
    });
  }

  noteOperand(storage: Storage, { dtype }: Node): void {
    if (++storage.productUses === USES_BEFORE_PACKING && storage.isWatched) surveySparsity(this.memory, storage, dtype);
  }

  /** Counts a launch that is about to start, and gives the callback for its time if that is wanted. */
  noteLaunch(binding: Binding, scalars: readonly number[], mustTime: boolean): ((ms: number) => void) | undefined {
    const { history, activity } = this;
    const isTimed = binding.count() || mustTime;
    const ticket = history.note(binding, isTimed ? activity.readClock() : activity.lastClockMs);
    return isTimed ? this.#recorder(binding, scalars, ticket) : undefined;
  }

  /** Whether an earlier decision may be acted on again at once. */
  mayRepeat(decision: Decision): boolean {
    this.#unclockedMs += decision.outcome.busyMs + OVERHEAD_MS;
    return this.fleet.isStarted && !this.#owesATurn() && decision.serves(this.fleet.epoch);
  }

  #recorder(binding: Binding, scalars: readonly number[], ticket: number): (ms: number) => void {
    binding.scalars = scalars;
    this.tuner.notice(binding);
    const { candidate, expectedMs } = binding;
    return (ms) => {
      this.history.measured(ticket, ms);
      // Another process's share of the card is no property of the kernel.
      if (candidate !== binding.candidate || (binding.station as Seat).contentionMs > 0) return;
      binding.charge(ms - expectedMs);
      if (binding.record(ms)) this.fleet.epoch++;
    };
  }

  /** Also gives the tuner and the monitor their moment. */
  #owesATurn(): boolean {
    if (this.#unclockedMs <= MS_PER_CLOCK_READING) return false;
    this.hooks.working();
    const isSpent = isSliceSpent(this.activity.readClock());
    this.tuner.tick(this.fleet.seats);
    if (!isSpent) this.#unclockedMs = 0;
    return isSpent;
  }

  /** Whenever something has to be waited for, this starts over, since the graph may have changed meanwhile. */
  #advance(request: Request): Awaitable<void> {
    request.throwIfAborted();
    const wait = this.#tryToRun(request);
    return wait === undefined || request.isRunning
      ? (wait as Awaitable<void>)
      : wait.then(() => this.#advance(request));
  }

  #tryToRun(request: Request): Promise<unknown> | undefined {
    request.isRunning = false;
    if (!this.isOpen) return this.start();
    if (this.#solo && !request.isSolo) return this.#solo;
    if (this.#owesATurn()) return nextTurn();
    const roots =
      request.roots.length === 1 && request.roots[0].byteLength > 0
        ? request.roots
        : request.roots.filter((root) => root.byteLength > 0);
    if (roots.length === 0) {
      if (request.readsBack) request.openTarget(this.platform);
      return undefined;
    }
    const nodes = this.tracer.order(roots, request.isCheckpoint);
    if (nodes instanceof Promise) return nodes;
    // Only now, when it waits for no other evaluation, may it hold the others back.
    if (request.needsRoom && !request.isSolo) return this.#runAlone(request);
    const structure = this.tracer.structureOf(nodes, roots);
    const agenda = structure.plan ?? this.#agendaOf(structure);
    if (agenda instanceof Promise) return agenda;
    const decision = this.#decide(agenda, nodes, request);
    if (decision instanceof Promise) return decision;
    const delay =
      decision.outcome.busyMs > UNDISTURBING_MS ? (this.activity.gate ?? this.governor.admit(decision)) : undefined;
    if (delay) return delay;

    this.#unclockedMs += decision.outcome.busyMs + OVERHEAD_MS;
    if (nodes.length <= 4 && request.readsBack && !request.strategy && !request.excluded)
      this.shortcuts.learn(decision, nodes);
    for (let position = 0; position < nodes.length; position++) {
      if (nodes[position].stored === undefined) nodes[position].origin = structure;
    }
    const wait = this.#execute(new Execution(this, decision, nodes, request), nodes, request);
    request.isRunning = true;
    return wait as Promise<void> | undefined;
  }

  #runAlone(request: Request): Promise<void> {
    request.isSolo = true;
    const done = this.activity.idle().then(() => this.#advance(request));
    const reopen = (): void => {
      this.#solo = undefined;
    };
    this.#solo = done.then(reopen, reopen);
    request.isRunning = true;
    return done;
  }

  #agendaOf(structure: Structure<Agenda>): Agenda | Promise<unknown> {
    const { sketches } = structure;
    // Planning and compiling take time that no prediction counts.
    this.#unclockedMs = Infinity;
    return (
      structure.plan ??
      andThen(paced(makePlan(sketches, this.options.precision ?? 'full')), (plan) => {
        const agenda = agendaOf(plan);
        if (structure.sketches === sketches) structure.plan = agenda;
        return agenda;
      })
    );
  }

  #decide(agenda: Agenda, nodes: readonly Node[], request: Request): Decision | Promise<unknown> {
    this.dispatcher.queueDepth = this.activity.inFlight;
    try {
      return this.dispatcher.decide(agenda, nodes, request);
    } catch (error) {
      // With no device left to try, the failure of the last one is the cause.
      const isRefusal = error instanceof DeviceUnavailableError || error instanceof OutOfMemoryError;
      throw isRefusal ? (request.failure ?? error) : error;
    }
  }

  #execute(execution: Execution, nodes: readonly Node[], request: Request): Awaitable<void> {
    const { decision } = execution;
    const startMs = this.activity.lastClockMs;
    let wait: Awaitable<void>;
    try {
      wait = execution.run();
    } catch (error) {
      return recover(this, execution, request, error).then(() => this.#advance(request));
    }
    if (wait === undefined) return this.#succeed(execution);

    const isAlone = this.activity.inFlight++ === 0;
    this.governor.enqueue(decision, 1);
    const ended = (wait as Promise<void>)
      .then(
        () => {
          this.#succeed(execution);
          if (isAlone && this.activity.inFlight === 1 && !execution.isCold)
            this.governor.observe(decision, performance.now() - startMs);
          return true;
        },
        (error) => recover(this, execution, request, error).then(() => false),
      )
      .finally(() => {
        this.governor.enqueue(decision, -1);
        this.activity.leave();
      });
    const results = decision.plan.results
      .map(({ node }) => nodes[node])
      .filter((node) => node.running === undefined && !node.stored);
    return markRunning(results, ended).then((isDone) => (isDone ? undefined : this.#advance(request)));
  }

  #succeed(execution: Execution): void {
    execution.commit();
    execution.release();
    const { seats } = execution.decision;
    for (let index = 0; index < seats.length; index++) if (seats[index].failures > 0) this.fleet.restore(seats[index]);
  }
}

function releaseRoots(roots: readonly Node[]): void {
  for (let index = 0; index < roots.length; index++) roots[index].releaseHandle();
}

/** Makes other evaluations that reach these nodes wait for `work`. */
function markRunning<T>(nodes: readonly Node[], work: Promise<T>): Promise<T> {
  const clear = (): void => {
    for (const node of nodes) if (node.running === running) node.running = undefined;
  };
  const running: Promise<void> = work.then(clear, clear);
  for (const node of nodes) node.running = running;
  return work;
}

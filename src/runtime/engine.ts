/** Takes pending nodes to values: trace, plan, place, run, and on a device's failure, run again elsewhere. */
import { DeviceError, DeviceLostError, DeviceUnavailableError, OutOfMemoryError } from '../core/errors.ts';
import { type Awaitable, andThen, isSliceSpent, nextTurn, paced } from '../core/pacing.ts';
import type { Platform } from '../devices/platform.ts';
import type { Agenda, Decision } from '../dispatch/decision.ts';
import { Dispatcher } from '../dispatch/dispatcher.ts';
import { type DeviceEvent, Fleet } from '../dispatch/fleet.ts';
import { Governor } from '../dispatch/governor.ts';
import type { Seat } from '../dispatch/seat.ts';
import type { Node } from '../graph/node.ts';
import { makePlan } from '../graph/plan.ts';
import { type Structure, Tracer, USES_BEFORE_PACKING } from '../graph/trace.ts';
import { Memory, TINY_BYTES } from '../memory/memory.ts';
import { surveySparsity } from '../memory/sparsity.ts';
import type { Storage } from '../memory/storage.ts';
import { culpritOf } from '../memory/traffic.ts';
import { Activity } from '../tune/activity.ts';
import { type Binding, OVERHEAD_MS } from '../tune/binding.ts';
import { History } from '../tune/history.ts';
import { Knowledge } from '../tune/knowledge.ts';
import { Tuner } from '../tune/tuner.ts';
import { Execution } from './execution.ts';
import { holding } from './launching.ts';
import type { Options } from './options.ts';
import { Request } from './request.ts';
import { Shortcuts } from './shortcut.ts';

/** A longer chain of pending nodes starts computing by itself. Whole networks should fit, to be placed as one. */
export const MAX_PENDING_DEPTH = 1024;
/** Reading the clock costs a twentieth of a tiny evaluation, so it is read once in this much predicted work. */
const MS_PER_CLOCK_READING = 0.016;
/** Work shorter than this does not wait for a measurement in progress. */
const UNDISTURBING_MS = 0.02;

export interface EngineHooks {
  report(event: DeviceEvent): void;
  /** Called every so often while there is work. */
  working(): void;
}

export class Engine {
  readonly platform: Platform;
  readonly memory: Memory;
  readonly knowledge = new Knowledge();
  readonly history = new History();
  readonly activity = new Activity();
  readonly fleet: Fleet;
  readonly dispatcher: Dispatcher;
  readonly tuner: Tuner;
  readonly governor: Governor;
  readonly shortcuts: Shortcuts = new Shortcuts(this);
  #options: Options = {};
  #tracer = new Tracer<Agenda>(true);
  #closing: Promise<void> | undefined;
  #starting: Promise<void> | undefined;
  #unclockedMs = 0;
  readonly #hooks: EngineHooks;

  constructor(platform: Platform, hooks: EngineHooks) {
    this.platform = platform;
    this.#hooks = hooks;
    this.memory = new Memory(platform.allocateHost);
    this.tuner = new Tuner(platform, this, this.knowledge, {
      changed: () => this.fleet.epoch++,
      lost: (station, error) => this.fleet.report(station as Seat, error),
    });
    this.fleet = new Fleet(platform, this.memory, this.knowledge, {
      report: hooks.report,
      seated: () => void this.#measureRivals(),
    });
    this.dispatcher = new Dispatcher(this.fleet, this.knowledge, (binding, stakeMs) =>
      this.tuner.doubt(binding, stakeMs),
    );
    this.governor = new Governor(this.fleet, this.tuner);
  }

  get options(): Options {
    return this.#options;
  }

  configure(options: Options): void {
    const before = this.#options;
    this.#options = this.dispatcher.options = options;
    const changes = (...names: (keyof Options)[]): boolean =>
      names.some((name) => JSON.stringify(options[name]) !== JSON.stringify(before[name]));
    if (changes('precision', 'deterministic')) this.#tracer = new Tracer(!options.deterministic);
    // Devices take these when they open. A failure to close shows at the next use.
    const reopens = changes('threads', 'cacheDir', 'remote') || (options.remote && changes('deterministic'));
    if (reopens && (this.fleet.seats.length > 0 || before.remote)) this.close().catch(() => {});
    this.fleet.configure(options);
    this.tuner.configure(options);
  }

  /** Resolves once the first devices are open. */
  start(): Promise<void> {
    this.#starting ??= (async (): Promise<void> => {
      await this.#closing;
      await this.tuner.load();
      await this.fleet.start();
      await this.#measureRivals();
    })().finally(() => {
      this.#starting = undefined;
    });
    return this.#starting;
  }

  /** Every allowed device, open and with a measured profile. */
  async openAll(): Promise<Seat[]> {
    await this.start();
    const seats = await this.fleet.openAll();
    await this.tuner.acquaint(seats);
    return seats;
  }

  close(): Promise<void> {
    this.#closing ??= (async (): Promise<void> => {
      await this.#starting?.catch(() => {});
      this.fleet.isStarted = false;
      await this.tuner.stop();
      await this.activity.idle();
      await this.fleet.close();
    })().finally(() => {
      this.#closing = undefined;
    });
    return this.#closing;
  }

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
  async preview(request: Request): Promise<Decision | undefined> {
    for (;;) {
      const roots = request.roots.filter((root) => !root.stored && root.byteLength > 0);
      if (roots.length === 0) return undefined;
      const nodes = this.fleet.isStarted ? this.#tracer.order(roots) : this.start();
      const agenda = nodes instanceof Promise ? nodes : this.#agendaOf(this.#tracer.structureOf(nodes, roots));
      if (!(agenda instanceof Promise)) return this.dispatcher.preview(agenda, nodes as Node[], request);
      await agenda;
    }
  }

  deliver(storage: Storage, request: Request): Awaitable<void> {
    if (storage.own !== undefined && storage.byteLength < TINY_BYTES)
      return request.copyFrom(storage.own, this.platform);
    const target = request.openTarget(this.platform);
    const hostDevice = this.fleet.seats.find(
      (seat) => seat.space === this.memory.host && !request.excluded?.includes(seat),
    )?.device;
    return holding(this.memory, [storage], () => this.memory.read(storage, target, hostDevice));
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
    this.#hooks.working();
    const isSpent = isSliceSpent(this.activity.readClock());
    this.tuner.tick(this.fleet.seats);
    if (!isSpent) this.#unclockedMs = 0;
    return isSpent;
  }

  /** A choice between devices should rest on measured profiles. One that opens in mid-run serves on its estimate meanwhile. */
  #measureRivals(): Promise<void> | undefined {
    const seats = this.fleet.seats.filter((seat) => this.fleet.isAllowed(seat));
    return seats.length > 1 && !this.#options.deterministic ? this.tuner.acquaint(seats.toReversed()) : undefined;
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
    if (!this.fleet.isStarted || this.#starting || this.#closing) return this.start();
    if (request.needsRoom && this.activity.inFlight > 0) return this.activity.idle();
    if (this.#owesATurn()) return nextTurn();
    const roots =
      request.roots.length === 1 && request.roots[0].byteLength > 0
        ? request.roots
        : request.roots.filter((root) => root.byteLength > 0);
    if (roots.length === 0) {
      if (request.readsBack) request.openTarget(this.platform);
      return undefined;
    }
    const nodes = this.#tracer.order(roots, request.isCheckpoint);
    if (nodes instanceof Promise) return nodes;
    const structure = this.#tracer.structureOf(nodes, roots);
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

  #agendaOf(structure: Structure<Agenda>): Agenda | Promise<unknown> {
    const { sketches } = structure;
    // Planning and compiling take time that no prediction counts.
    this.#unclockedMs = Infinity;
    return (
      structure.plan ??
      andThen(paced(makePlan(sketches, this.#options.precision ?? 'full')), (plan) => {
        const agenda: Agenda = { plan, jobs: undefined, leanJobs: undefined, decisions: new Map() };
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
      throw error instanceof DeviceUnavailableError ? (request.failure ?? error) : error;
    }
  }

  #execute(execution: Execution, nodes: readonly Node[], request: Request): Awaitable<void> {
    const { decision } = execution;
    const startMs = this.activity.lastClockMs;
    let wait: Awaitable<void>;
    try {
      wait = execution.run();
    } catch (error) {
      return this.#recover(execution, request, error).then(() => this.#advance(request));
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
        (error) => this.#recover(execution, request, error).then(() => false),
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

  /** Resolves if the evaluation is worth another try. */
  async #recover(execution: Execution, request: Request, error: unknown): Promise<void> {
    execution.release();
    request.isDelivering = false;
    if (error instanceof OutOfMemoryError && !request.needsRoom) {
      request.needsRoom = true;
      return;
    }
    const { suspect, decision } = execution;
    const device = culpritOf(error) ?? suspect?.station.device;
    const seat = [...decision.seats, ...this.fleet.seats].find((candidate) => candidate.device === device);
    const isFault = error instanceof DeviceError || error instanceof DeviceLostError;
    if (!seat || !(isFault || error instanceof OutOfMemoryError) || request.excluded?.includes(seat)) throw error;
    // A queued kernel's fault surfaces later, so any tuned kernel of this evaluation may be the cause.
    const suspects =
      error instanceof DeviceLostError ? decision.bindings.filter(({ station }) => station === seat) : [suspect];
    const wasTuned = isFault && suspects.filter((binding) => binding?.demote()).length > 0;
    if (wasTuned) void this.tuner.save();
    if (wasTuned && error instanceof DeviceError) return nextTurn();
    if (isFault) this.fleet.report(seat, error);
    if (this.#options.deterministic) throw error;
    request.failure = error as Error;
    request.excluded = [...(request.excluded ?? []), seat];
    if (request.excluded.length > MAX_FAILOVERS) throw error;
  }
}

/** A device that reopens and fails again each time must not be tried for ever. */
const MAX_FAILOVERS = 8;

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

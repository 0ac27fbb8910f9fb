/** The parts of one runtime, wired together, with their options, opening and closing. */

import type { Platform } from '../devices/platform.ts';
import type { Agenda } from '../dispatch/decision.ts';
import { Dispatcher } from '../dispatch/dispatcher.ts';
import { type DeviceEvent, Fleet } from '../dispatch/fleet.ts';
import { Governor } from '../dispatch/governor.ts';
import type { Seat } from '../dispatch/seat.ts';
import { Tracer } from '../graph/trace.ts';
import { Memory } from '../memory/memory.ts';
import { Activity } from '../tune/activity.ts';
import { History } from '../tune/history.ts';
import { Knowledge } from '../tune/knowledge.ts';
import { Tuner } from '../tune/tuner.ts';
import type { Options } from './options.ts';

interface Hooks {
  report(event: DeviceEvent): void;
  /** Called every so often while there is work. */
  working(): void;
}

export class Installation {
  readonly platform: Platform;
  readonly memory: Memory;
  readonly knowledge = new Knowledge();
  readonly history = new History();
  readonly activity = new Activity();
  readonly fleet: Fleet;
  readonly dispatcher: Dispatcher;
  readonly tuner: Tuner;
  readonly governor: Governor;
  protected readonly hooks: Hooks;
  protected tracer = new Tracer<Agenda>(true);
  #options: Options = {};
  #closing: Promise<void> | undefined;
  #starting: Promise<void> | undefined;

  constructor(platform: Platform, hooks: Hooks) {
    this.platform = platform;
    this.hooks = hooks;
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

  protected get isOpen(): boolean {
    return this.fleet.isStarted && this.#starting === undefined && this.#closing === undefined;
  }

  configure(options: Options): void {
    const before = this.#options;
    this.#options = this.dispatcher.options = options;
    const changes = (...names: (keyof Options)[]): boolean =>
      names.some((name) => JSON.stringify(options[name]) !== JSON.stringify(before[name]));
    if (changes('precision', 'deterministic')) this.tracer = new Tracer(!options.deterministic);
    // Devices take these when they open.
    const reopens = changes('threads', 'cacheDir', 'remote') || (options.remote && changes('deterministic'));
    if (reopens && (this.fleet.seats.length > 0 || this.#starting || before.remote)) this.close().catch(() => {});
    this.fleet.configure(options);
    this.tuner.configure(options);
  }

  /** Resolves once the first devices are open. */
  start(): Promise<void> {
    this.#starting ??= (async (): Promise<void> => {
      // Devices that could not close still serve, and whoever asked for that has been told.
      await this.#closing?.catch(() => {});
      await Promise.all([this.tuner.load(), this.fleet.start()]);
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

  /** A choice between devices should rest on measured profiles. One that opens in mid-run serves on its estimate meanwhile. */
  #measureRivals(): Promise<void> | undefined {
    const seats = this.fleet.seats.filter((seat) => this.fleet.isAllowed(seat));
    return seats.length > 1 && !this.#options.deterministic ? this.tuner.acquaint(seats.toReversed()) : undefined;
  }
}

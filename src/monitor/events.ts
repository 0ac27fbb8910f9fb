/** Everything that `on()` reports, and a bounded history of it. */
import { ArgumentError } from '../core/errors.ts';
import { Emitter } from '../core/events.ts';
import type { DeviceEvent } from '../dispatch/fleet.ts';

const SENSOR_EVENTS = [
  ...['temperatureRising', 'temperatureFalling', 'thermalAlert', 'fanStart', 'thermalThrottling'],
  ...['powerThrottling', 'powerSpike', 'powerDrop', 'budgetAlert', 'powerStateChange'],
] as const;

const DEVICE_ACTIONS: Readonly<Record<DeviceEvent['type'], string | null>> = {
  deviceOpened: null,
  deviceQuarantined: 'work goes elsewhere until it is tried again',
  deviceLost: 'its work moves elsewhere, and it is opened again later',
  deviceRestored: 'it takes work again',
};

export type SensorEventType = (typeof SENSOR_EVENTS)[number];
export type EventType = SensorEventType | DeviceEvent['type'];

export interface RuntimeEvent {
  readonly type: EventType;
  /** A device's id, `gpu:N` for a card that this runtime has not opened, or `machine`. */
  readonly device: string;
  readonly reason: string | null;
  /** What the runtime does about it, if anything. */
  readonly action: string | null;
  /** When it began, in milliseconds since 1970. */
  readonly at: number;
  /** How long the condition held or the change took; `null` while it lasts. */
  readonly durationMs: number | null;
  /** For a failed device, how long until it is tried again. */
  readonly retryMs: number | null;
}

type Occurrence = Pick<RuntimeEvent, 'type' | 'device' | 'reason'> & Partial<Pick<RuntimeEvent, 'action' | 'retryMs'>>;

export const EVENTS_KEPT = 1000;

type Entry = { -readonly [Key in keyof RuntimeEvent]: RuntimeEvent[Key] };

export class EventLog {
  readonly #emitter = new Emitter<RuntimeEvent>();
  readonly #entries: Entry[] = [];
  /** Conditions that still hold, by type and device. */
  readonly #open = new Map<string, Entry>();
  readonly #sensorSubscriptions = new Set<object>();

  get hasSensorListeners(): boolean {
    return this.#sensorSubscriptions.size > 0;
  }

  on(type: EventType, listener: (event: RuntimeEvent) => void): () => void {
    const types = [...SENSOR_EVENTS, ...Object.keys(DEVICE_ACTIONS)];
    if (!types.includes(type))
      throw new ArgumentError(`on: the event must be one of ${types.join(', ')}, not ${String(type)}`);
    const remove = this.#emitter.on(type, listener);
    if (!(type in DEVICE_ACTIONS)) this.#sensorSubscriptions.add(remove);
    return () => {
      this.#sensorSubscriptions.delete(remove);
      remove();
    };
  }

  /** Oldest first. */
  list(): RuntimeEvent[] {
    return this.#entries.map((entry) => ({ ...entry }));
  }

  /** Something that is over, and took this long. */
  note(occurrence: Occurrence, durationMs = 0): void {
    this.#add(occurrence, durationMs);
  }

  /** Reports a condition once for as long as it holds. */
  track(holds: boolean, occurrence: Occurrence): void {
    const key = `${occurrence.type} ${occurrence.device}`;
    if (!holds) this.#end(key);
    else if (!this.#open.has(key)) this.#open.set(key, this.#add(occurrence, null));
  }

  /** With nobody watching, how long a condition goes on cannot be known. */
  endSensorConditions(): void {
    for (const [key, { type }] of this.#open) if (!(type in DEVICE_ACTIONS)) this.#end(key);
  }

  follow(devices: Emitter<DeviceEvent>): void {
    for (const type of Object.keys(DEVICE_ACTIONS) as DeviceEvent['type'][]) {
      devices.on(type, (event) => {
        this.#end(`deviceQuarantined ${event.device}`);
        this.#end(`deviceLost ${event.device}`);
        const occurrence = { ...event, action: DEVICE_ACTIONS[type] };
        if (type === 'deviceQuarantined' || type === 'deviceLost') this.track(true, occurrence);
        else this.note(occurrence);
      });
    }
  }

  #add(occurrence: Occurrence, durationMs: number | null): Entry {
    const entry = { action: null, retryMs: null, ...occurrence, at: Date.now() - (durationMs ?? 0), durationMs };
    if (this.#entries.push(entry) > EVENTS_KEPT) this.#entries.shift();
    this.#emitter.emit({ ...entry });
    return entry;
  }

  #end(key: string): void {
    const entry = this.#open.get(key);
    if (entry) entry.durationMs = Date.now() - entry.at;
    this.#open.delete(key);
  }
}

/**
 * A worker as a device. Buffers are handles that the client numbers itself, so allocating and launching send nothing
 * at once: their commands ride with the next read or `finish`, and a whole plan costs one round trip.
 */
import { DeviceError, DeviceLostError, OutOfMemoryError } from '../../core/errors.ts';
import { bytesOf, type HostBuffer } from '../../core/host-buffer.ts';
import { checkStep } from '../../graph/check/step.ts';
import { type Step, withReuse } from '../../graph/step.ts';
import type { Candidate } from '../../kernels/program.ts';
import {
  type Device,
  type DeviceBuffer,
  type DeviceInfo,
  type Figures,
  type NetworkReading,
  type Routine,
  UNKNOWN_HARDWARE,
} from '../device.ts';
import type { Direction } from './gauge.ts';
import { type AnswerOf, type Command, type Fault, MAX_COMMANDS, STEP_SLOTS, WINDOW } from './protocol.ts';
import { RETRY_MS, type Session } from './session.ts';

/** The worker chooses its own device and kernel, and tunes them. */
const DELEGATED: Candidate = { family: 'remote', schedule: {} };
/** Bounds on the JSON of a command, apart from its step, and of one of a launch's handles or scalars. */
const COMMAND_BYTES = 128;
const OPERAND_BYTES = 32;
const INCOMPLETE: Fault = { code: 'DEVICE', message: 'its answer is incomplete' };

interface Handle extends DeviceBuffer {
  readonly id: number;
}

interface Description extends Routine {
  readonly json: string;
  /** Where it was last defined. Another may have taken the slot since. */
  slot: number;
}

interface Order {
  readonly command: Command;
  readonly onTimed?: (ms: number) => void;
}

const spell = (scalar: number): string => (Object.is(scalar, -0) ? '-0' : String(scalar));

export class RemoteDevice implements Device<Handle, Description> {
  readonly info: DeviceInfo;
  /** Tells a worker from an earlier one of the same name. */
  readonly instance: string;
  readonly #session: Session;
  readonly #offer: AnswerOf<'open'>;
  readonly #onClose: () => Promise<void> | undefined;
  readonly #slots: (Description | undefined)[] = [];
  readonly #unanswered = new Set<Promise<unknown>>();
  /** By handle: failed launches that no read or `finish` has reported yet. */
  readonly #failures = new Map<number, Error>();
  #orders: Order[] = [];
  #orderBytes = 0;
  #flushing: NodeJS.Immediate | undefined;
  #handles = 0;
  #definitions = 0;

  constructor(session: Session, offer: AnswerOf<'open'>, onClose: () => Promise<void> | undefined) {
    this.#session = session;
    this.#offer = offer;
    this.#onClose = onClose;
    this.instance = offer.instance;
    const id = `remote:${session.worker}`;
    const { name, driver, computeUnits, memoryBytes, maxBufferBytes } = offer;
    this.info = {
      id,
      kind: 'remote',
      name: `${name} on ${session.worker}`.slice(-200),
      driver,
      chip: id,
      software: false,
      sharesHostMemory: false,
      memoryBytes,
      maxBufferBytes,
      hardware: { ...UNKNOWN_HARDWARE, computeUnits },
    };
  }

  get isLost(): boolean {
    return this.#session.failure !== undefined;
  }

  /** None for a step that the worker would refuse. */
  candidates(step: Step): Candidate[] {
    const json = JSON.stringify(step);
    if ([step.output, ...step.inputs].some(({ dtype }) => !this.#offer.dtypes.includes(dtype))) return [];
    if (!this.#offer.dtypes.includes('f64') && json.includes('"f64"')) return [];
    if (json.length > this.#session.batchBytes) return [];
    try {
      checkStep(step);
      return [DELEGATED];
    } catch {
      return [];
    }
  }

  compile(step: Step): Description {
    return { forms: [], scratch: [], json: JSON.stringify(withReuse(step, [])), slot: 0 };
  }

  allocate(byteLength: number): Handle {
    return { byteLength, id: this.#handles++ };
  }

  free({ id }: Handle): void {
    if (!this.isLost) this.#enqueue({ command: { op: 'free', handle: id } }, 0);
  }

  write({ id }: Handle, source: HostBuffer): Promise<void> {
    return this.#transfer('upload', source.byteLength, (offset, end) =>
      this.#flush({ op: 'write', handle: id, bytes: source.byteLength, offset }, bytesOf(source, offset, end)),
    );
  }

  read({ id }: Handle, target: HostBuffer): Promise<void> {
    return this.#transfer('download', target.byteLength, async (offset, end) => {
      const part = await this.#flush({ op: 'read', handle: id, offset, length: end - offset });
      if (part.length !== end - offset) throw new DeviceError(`${this.info.id} sent the wrong number of bytes`);
      bytesOf(target, offset, end).set(part);
    });
  }

  launch(
    routine: Description,
    [output, ...inputs]: readonly Handle[],
    scalars: readonly number[],
    onTimed?: (ms: number) => void,
  ): void {
    if (this.#session.failure) throw this.#session.failure;
    if (this.#slots[routine.slot] !== routine) {
      routine.slot = this.#definitions++ % STEP_SLOTS;
      this.#slots[routine.slot] = routine;
      // Its quotes are escaped once more.
      this.#enqueue({ command: { op: 'define', slot: routine.slot, step: routine.json } }, 2 * routine.json.length);
    }
    const operands = { output: output.id, inputs: inputs.map(({ id }) => id), scalars: scalars.map(spell) };
    const bytes = OPERAND_BYTES * (inputs.length + scalars.length);
    this.#enqueue({ command: { op: 'launch', slot: routine.slot, ...operands }, onTimed }, bytes);
  }

  async finish(): Promise<void> {
    this.#flushInBackground();
    await Promise.allSettled(this.#unanswered);
    const [failure = this.#session.failure] = this.#failures.values();
    this.#failures.clear();
    if (failure) throw failure;
  }

  figures(): Figures {
    const { gauge, peaks = this.#offer.peaks } = this.#session;
    this.#session.isConsidered = true;
    const [upload, download] = [gauge.link('upload', RETRY_MS), gauge.link('download', RETRY_MS)];
    const basis = 'measured by the worker, and on the traffic to it';
    // A read rides with the launches before it, so the wait for its answer is counted once, as the finish.
    return {
      basis,
      ...peaks,
      finishMs: download.latencyMs,
      upload,
      download: { ...download, latencyMs: 0 },
    };
  }

  network(): NetworkReading {
    const session = this.#session;
    return { ...session.gauge.reading(session.isReachable), worker: session.status };
  }

  close(): Promise<void> | undefined {
    clearImmediate(this.#flushing);
    this.#session.end('it was closed');
    return this.#onClose();
  }

  #enqueue(order: Order, bytes: number): void {
    const isFull = this.#orders.length + 1 >= MAX_COMMANDS || this.#orderBytes + bytes > this.#session.batchBytes;
    if (isFull) this.#flushInBackground();
    this.#orders.push(order);
    this.#orderBytes += COMMAND_BYTES + bytes;
    this.#flushing ??= setImmediate(() => this.#flushInBackground());
  }

  #flushInBackground(): void {
    if (this.#orders.length > 0) this.#flush().catch(() => {});
  }

  /** Sends the waiting orders, and then `last`, whose answer it gives. */
  #flush(last?: Command, payload?: Uint8Array): Promise<Uint8Array> {
    const orders = this.#orders;
    clearImmediate(this.#flushing);
    [this.#orders, this.#orderBytes, this.#flushing] = [[], 0, undefined];
    const commands = orders.map(({ command }) => command).concat(last ?? []);
    const answered = this.#session.run(commands, payload).then(({ header: { outcomes }, payload: part }) => {
      const errors = commands.map((command, index) => this.#settle(command, outcomes[index], orders[index]?.onTimed));
      if (last && errors.at(-1)) throw errors.at(-1);
      return part;
    });
    if (orders.length > 0) {
      const forget = (): boolean => this.#unanswered.delete(answered);
      this.#unanswered.add(answered);
      answered.then(forget, forget);
    }
    return answered;
  }

  /** A failure passes from a launch's inputs to its output, so whoever sees the last of a chain has seen it all. */
  #settle(command: Command, outcome: number | Fault | undefined, onTimed: Order['onTimed']): Error | undefined {
    const error = typeof outcome === 'number' ? undefined : this.#errorOf(outcome ?? INCOMPLETE);
    if (command.op === 'define') return error;
    const handles = command.op === 'launch' ? [command.output, ...command.inputs] : [command.handle];
    if (this.#failures.size > 0) for (const handle of handles) this.#failures.delete(handle);
    if (!error) onTimed?.(outcome as number);
    else if (command.op === 'launch') this.#failures.set(command.output, error);
    return error;
  }

  #errorOf({ code, message }: Fault): Error {
    // A definition may be what failed.
    this.#slots.length = 0;
    if (code === 'OUT_OF_MEMORY') return new OutOfMemoryError(`${this.info.id}: ${message}`);
    if (code !== 'DATA_LOST') return new DeviceError(`${this.info.id}: ${message}`);
    this.#session.end(message);
    return new DeviceLostError(`${this.info.id} is lost: ${message}`);
  }

  /** Keeps a window of parts in flight. After a failure it still waits for those, which touch the caller's memory. */
  async #transfer(
    direction: Direction,
    bytes: number,
    move: (offset: number, end: number) => Promise<unknown>,
  ): Promise<void> {
    const { batchBytes, chunkBytes, gauge, isQuiet } = this.#session;
    if (bytes <= batchBytes) return void (await move(0, bytes));
    const [start, isAlone] = [performance.now(), isQuiet && this.#orders.every(({ command }) => command.op === 'free')];
    let next = 0;
    const lane = async (): Promise<void> => {
      while (next < bytes) {
        const offset = next;
        next = Math.min(offset + chunkBytes, bytes);
        // Other evaluations give orders meanwhile, and a full part leaves no room for them.
        this.#flushInBackground();
        await move(offset, next).catch((error) => {
          next = bytes;
          throw error;
        });
      }
    };
    const lanes = await Promise.allSettled(Array.from({ length: WINDOW }, lane));
    for (const outcome of lanes) if (outcome.status === 'rejected') throw outcome.reason;
    if (isAlone) gauge.noteTransfer(direction, bytes, performance.now() - start);
  }
}

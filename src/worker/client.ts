/** A worker's side of one session: runs the client's batches once each and in order, however often they arrive. */
import { messageOf, RidgepointError } from '../core/errors.ts';
import { type Awaitable, andThen, attempt, inSequence, pace } from '../core/pacing.ts';
import { encodeFrame, type Fault, type Frame, malformed, type RequestOf, WINDOW } from '../devices/remote/protocol.ts';
import { Load } from './load.ts';
import type { Workspace } from './workspace.ts';

export type Respond = (frame: Uint8Array) => void;

/** With this, an answer in which every command failed is no longer than the batch may be. */
const FAULT_LENGTH = 200;

export function faultOf(error: unknown): Fault {
  return {
    code: error instanceof RidgepointError ? error.code : 'DEVICE',
    message: messageOf(error).slice(0, FAULT_LENGTH),
  };
}

interface Batch extends Frame<RequestOf<'run'>> {
  readonly respond: Respond;
}

export class Client {
  /** Counts of batches. */
  received = 0;
  answered = 0;
  heardAt = performance.now();
  readonly load = new Load();
  readonly #workspace: Workspace;
  readonly #queue: Batch[] = [];
  /** The latest answers, by serial modulo the window. */
  readonly #answers: Uint8Array[] = [];
  #isClosed = false;

  constructor(workspace: Workspace) {
    this.#workspace = workspace;
  }

  take({ header, payload }: Frame<RequestOf<'run'>>, respond: Respond): void {
    const { serial, commands } = header;
    if (commands.slice(0, -1).some(({ op }) => op === 'read' || op === 'write'))
      throw malformed('a read or write has to end its batch');
    if (serial >= this.answered + WINDOW) throw malformed(`a client may have only ${WINDOW} batches in flight`);
    if (serial < this.answered - WINDOW) return;
    if (serial < this.answered) respond(this.#answers[serial % WINDOW]);
    // One that follows a lost batch will come again, after it.
    if (serial !== this.received) return;
    this.received++;
    if (this.#queue.push({ header, payload, respond }) === 1) void this.#work();
  }

  /** A step that is running keeps its tensors until it ends. */
  close(): void {
    this.#isClosed = true;
    if (this.#queue.length === 0) this.#workspace.close();
  }

  async #work(): Promise<void> {
    while (this.#queue.length > 0 && !this.#isClosed) {
      const running = this.#run(this.#queue[0]);
      if (running) await running;
      this.#queue.shift();
    }
    this.#queue.length = 0;
    if (this.#isClosed) this.#workspace.close();
  }

  #run({ header: { serial, commands }, payload, respond }: Batch): Awaitable<void> {
    const outcomes: (number | Fault)[] = [];
    let part: Uint8Array | undefined;
    const runCommand = (index: number): Awaitable<void> => {
      if (this.#isClosed) return undefined;
      const start = performance.now();
      const succeed = (result: Uint8Array | undefined): void => {
        const ms = performance.now() - start;
        part = result;
        outcomes.push(ms);
        this.load.note(ms);
      };
      const ran = attempt(
        () => andThen(this.#workspace.run(commands[index], payload), succeed),
        (error) => void outcomes.push(faultOf(error)),
      );
      return index + 1 < commands.length ? andThen(ran, () => pace()) : ran;
    };
    return andThen(inSequence(commands.length, runCommand), () => {
      const answer = encodeFrame({ outcomes }, part, this.#answers[serial % WINDOW]);
      this.#answers[serial % WINDOW] = answer;
      this.answered++;
      respond(answer);
    });
  }
}

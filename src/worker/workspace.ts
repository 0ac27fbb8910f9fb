/**
 * One client's tensors and steps, and the commands on them.
 *
 * A handle names an immutable tensor that this client wrote in full or that a step made, so no command can see
 * uninitialised memory or another client's. Steps go through the engine as graphs of one node, and so are placed,
 * tuned, packed and failed over like local work.
 */
import { BYTES, type DType } from '../core/dtype.ts';
import { ArgumentError } from '../core/errors.ts';
import { bytesOf, type HostBuffer } from '../core/host-buffer.ts';
import { type Awaitable, andThen, attempt, ensuring } from '../core/pacing.ts';
import { type Command, parseJson } from '../devices/remote/protocol.ts';
import { scalar } from '../graph/build/elementwise.ts';
import { type CheckedStep, checkStep } from '../graph/check/step.ts';
import { Node } from '../graph/node.ts';
import { type Operation, stepOperation } from '../graph/operation.ts';
import type { StepInput } from '../graph/step.ts';
import type { Storage } from '../memory/storage.ts';
import type { Engine } from '../runtime/engine.ts';
import { holding } from '../runtime/launching.ts';
import { allocateHost } from '../runtime/leaves.ts';
import { Request } from '../runtime/request.ts';
import { workloadOf } from '../tune/workload.ts';
import type { Budget, Limits } from './limits.ts';

/** The bookkeeping behind a handle, so that tiny tensors are not free. */
const HANDLE_BYTES = 1024;
const MAX_HANDLES = 2 ** 18;
/** A failure is kept when there may be no room left to charge for it, so only the latest are. */
const FAILURES_KEPT = 1024;

interface Held {
  readonly storage: Storage;
  /** Less than its length while it is being written. */
  filledBytes: number;
  /** Fixed by the first step that uses it, since its packed forms and its count of zeros hold for one dtype only. */
  dtype: DType | undefined;
}

interface Definition extends CheckedStep {
  readonly operation: Operation;
  readonly bytes: number;
}

type CommandOf<Op> = Extract<Command, { op: Op }>;

function refuseUnless(holds: unknown, fault: string): asserts holds {
  if (!holds) throw new ArgumentError(fault);
}

export class Workspace {
  readonly #engine: Engine;
  readonly #budget: Budget;
  readonly #limits: Limits;
  readonly #handles = new Map<number, Held>();
  /** By handle: why it could not be made, for whatever uses it next. */
  readonly #failures = new Map<number, Error>();
  readonly #slots = new Map<number, Definition | Error>();

  constructor(engine: Engine, budget: Budget, limits: Limits) {
    this.#engine = engine;
    this.#budget = budget;
    this.#limits = limits;
  }

  /** One at a time. What a read gives is valid until the next command. */
  run(command: Command, payload: Uint8Array): Awaitable<Uint8Array | undefined> {
    const done = (): undefined => undefined;
    switch (command.op) {
      case 'define':
        this.#define(command);
        return undefined;
      case 'launch':
        return andThen(
          this.#making(command.output, () => this.#launch(command)),
          done,
        );
      case 'write':
        return andThen(
          this.#making(command.handle, () => this.#write(command, payload)),
          done,
        );
      case 'read':
        return this.#read(command);
      case 'free':
        this.#free(command.handle);
        return undefined;
    }
  }

  close(): void {
    for (const handle of this.#handles.keys()) this.#free(handle);
    for (const slot of this.#slots.keys()) this.#undefine(slot);
  }

  #free(handle: number): void {
    const held = this.#handles.get(handle);
    this.#handles.delete(handle);
    this.#failures.delete(handle);
    if (!held) return;
    this.#budget.refund(held.storage.byteLength + HANDLE_BYTES);
    held.storage.release();
  }

  #undefine(slot: number): void {
    const definition = this.#slots.get(slot);
    this.#slots.delete(slot);
    if (definition && !(definition instanceof Error)) this.#budget.refund(definition.bytes);
  }

  #define({ slot, step: json }: CommandOf<'define'>): void {
    this.#undefine(slot);
    try {
      const checked = checkStep(parseJson(json));
      const { flops, bytes } = workloadOf(checked.step);
      const { maxOperations } = this.#limits;
      refuseUnless(
        Math.max(flops, bytes) <= maxOperations,
        `the step is over the limit of ${maxOperations} operations`,
      );
      this.#budget.charge(json.length);
      this.#slots.set(slot, { ...checked, operation: stepOperation(checked.step), bytes: json.length });
    } catch (error) {
      this.#slots.set(slot, error as Error);
      throw error;
    }
  }

  #making(handle: number, make: () => Awaitable<void>): Awaitable<void> {
    refuseUnless(this.#handles.size < MAX_HANDLES || this.#handles.has(handle), 'the client holds too many tensors');
    return attempt(make, (error) => {
      this.#free(handle);
      this.#failures.set(handle, error as Error);
      const [oldest] = this.#failures.keys();
      if (this.#failures.size > FAILURES_KEPT) this.#failures.delete(oldest);
      throw error;
    });
  }

  /** Charges for the tensor before anything is allocated. */
  #replace(handle: number, bytes: number, dtype: DType | undefined, make: () => Awaitable<Storage>): Awaitable<void> {
    this.#free(handle);
    this.#budget.charge(bytes + HANDLE_BYTES);
    const made = attempt(make, (error) => {
      this.#budget.refund(bytes + HANDLE_BYTES);
      throw error;
    });
    return andThen(made, (storage) => {
      this.#handles.set(handle, { storage, dtype, filledBytes: dtype ? bytes : 0 });
    });
  }

  #held(handle: number): Held {
    const held = this.#handles.get(handle);
    if (held) return held;
    throw this.#failures.get(handle) ?? new ArgumentError(`there is no tensor ${handle}`);
  }

  #complete(handle: number): Held {
    const held = this.#held(handle);
    refuseUnless(held.filledBytes === held.storage.byteLength, `tensor ${handle} is only partly written`);
    return held;
  }

  #write({ handle, bytes, offset }: CommandOf<'write'>, payload: Uint8Array): void {
    const adopt = (): Storage => {
      const storage = this.#engine.memory.adopt(allocateHost(this.#engine, bytes));
      storage.retain();
      return storage;
    };
    if (offset === 0) this.#replace(handle, bytes, undefined, adopt);
    const held = this.#held(handle);
    const end = offset + payload.length;
    const follows = offset === held.filledBytes && bytes === held.storage.byteLength;
    refuseUnless(follows && offset < end && end <= bytes, 'a write has to be the next part of its tensor');
    bytesOf(held.storage.own as HostBuffer, offset, end).set(payload);
    held.filledBytes = end;
  }

  #read({ handle, offset, length }: CommandOf<'read'>): Awaitable<Uint8Array> {
    const { storage } = this.#complete(handle);
    const { memory } = this.#engine;
    refuseUnless(offset + length <= storage.byteLength, `the read reaches outside tensor ${handle}`);
    return andThen(
      holding(memory, [storage], () => memory.fetch(storage, memory.host)),
      () => bytesOf(storage.bufferOn(memory.host) as HostBuffer, offset, offset + length),
    );
  }

  #operand(handle: number, { dtype, length }: StepInput): Node {
    const held = this.#complete(handle);
    const fits = held.storage.byteLength === length * BYTES[dtype] && (held.dtype ?? dtype) === dtype;
    refuseUnless(fits, `tensor ${handle} is not ${length} elements of ${dtype}`);
    held.dtype = dtype;
    return Node.of(held.storage, [length], dtype);
  }

  #launch({ slot, output, inputs, scalars }: CommandOf<'launch'>): Awaitable<void> {
    const definition = this.#slots.get(slot);
    refuseUnless(definition, `there is no step ${slot}`);
    if (definition instanceof Error) throw definition;
    const { step, scalarTypes, operation } = definition;
    const isComplete = inputs.length === step.inputs.length && scalars.length === step.scalarCount;
    refuseUnless(isComplete, 'the launch does not match its step’s inputs and scalars');
    refuseUnless(!inputs.includes(output), 'a step’s output may not be one of its inputs');
    const { dtype, length } = step.output;

    const operands: Node[] = [];
    let result: Node | undefined;
    const compute = (): Awaitable<Storage> => {
      for (const [index, handle] of inputs.entries()) operands.push(this.#operand(handle, step.inputs[index]));
      for (const [index, text] of scalars.entries()) operands.push(scalar(Number(text), scalarTypes[index]));
      const node = new Node(operation, operands, [length], dtype);
      node.handles++;
      result = node;
      return andThen(this.#engine.evaluate(new Request([node], false)), () => {
        node.stored?.retain();
        return node.stored as Storage;
      });
    };
    const release = (): void => {
      if (result) result.releaseHandle();
      else for (const operand of operands) operand.dieIfUnused();
    };
    return this.#replace(output, length * BYTES[dtype], dtype, () => ensuring(compute, release));
  }
}

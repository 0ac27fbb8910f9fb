/**
 * Repeats the launch of one tiny operation on the host. Tracing, planning and placing cost several times the
 * arithmetic of such a read, and what they decided the last time still holds. Anything unusual takes the full path.
 */
import type { DType } from '../core/dtype.ts';
import type { HostBuffer } from '../core/host-buffer.ts';
import { type Shape, sameShape } from '../core/shape.ts';
import type { Decision } from '../dispatch/decision.ts';
import type { Node } from '../graph/node.ts';
import { type Operation, SCALAR } from '../graph/operation.ts';
import { Storage } from '../memory/storage.ts';
import type { Engine } from './engine.ts';

/** Larger results are computed straight into the caller's array. */
export const MOST_SHORTCUT_BYTES = 1024;
const MOST_SHORTCUT_MS = 0.01;
/** Each one more is compared on every miss. */
const SHORTCUTS_PER_OPERATION = 4;
const NO_SCALARS: readonly number[] = [];

interface Shortcut {
  readonly decision: Decision;
  readonly dtype: DType;
  readonly operands: readonly {
    readonly shape: Shape;
    readonly dtype: DType;
    readonly isScalar: boolean;
    readonly sameAs: number;
  }[];
  /** For each input and scalar of the step, the operand that supplies it. */
  readonly inputs: readonly number[];
  readonly scalars: readonly number[];
}

function fits({ dtype, operands }: Shortcut, node: Node): boolean {
  if (node.dtype !== dtype) return false;
  for (let index = 0; index < operands.length; index++) {
    const operand = operands[index];
    const input = node.inputs[index];
    if (
      input.dtype !== operand.dtype ||
      !sameShape(input.shape, operand.shape) ||
      input !== node.inputs[operand.sameAs]
    )
      return false;
    if (operand.isScalar ? input.operation !== SCALAR : (input.stored as Storage | undefined)?.own === undefined)
      return false;
  }
  return true;
}

export class Shortcuts {
  readonly #engine: Engine;
  /** Elementwise operations and `matmul` have no attributes, so each is one object. */
  readonly #known = new Map<Operation, Shortcut[]>();

  constructor(engine: Engine) {
    this.#engine = engine;
  }

  /** Call with the traced graph, before it is computed. */
  learn(decision: Decision, nodes: readonly Node[]): void {
    const { plan, bindings, outcome, prospect } = decision;
    const root = nodes[nodes.length - 1];
    const { operation, inputs, dtype } = root;
    if (root.byteLength > MOST_SHORTCUT_BYTES || bindings.length !== 1 || outcome.busyMs > MOST_SHORTCUT_MS || prospect)
      return;
    const isPlain = (operation.kind === 'elementwise' || operation.kind === 'matmul') && root.pin === undefined;
    if (
      !isPlain ||
      bindings[0].station.space.device ||
      inputs.some((input) => !input.stored && input.operation !== SCALAR)
    )
      return;
    const known = this.#known.get(operation) ?? [];
    if (known.some((shortcut) => shortcut.decision === decision)) return;
    const supplier = (position: number): number => inputs.indexOf(nodes[position]);
    const shortcut: Shortcut = {
      decision,
      dtype,
      operands: inputs.map((input) => ({
        shape: input.shape,
        dtype: input.dtype,
        isScalar: !input.stored,
        sameAs: inputs.indexOf(input),
      })),
      inputs: plan.steps[0].inputs.map(supplier),
      scalars: plan.steps[0].scalars.map(supplier),
    };
    const others = known.filter((other) => !fits(other, root));
    this.#known.set(operation, [shortcut, ...others].slice(0, SHORTCUTS_PER_OPERATION));
  }

  /** Computes the node and returns its values, or returns nothing and leaves the node as it was. */
  take(node: Node): HostBuffer | undefined {
    const known = this.#known.get(node.operation);
    if (known === undefined || node.pin !== undefined || node.running !== undefined || node.origin !== undefined)
      return undefined;
    for (let index = 0; index < known.length; index++)
      if (fits(known[index], node)) return this.#run(known[index], node);
    return undefined;
  }

  #run({ decision, inputs, scalars }: Shortcut, node: Node): HostBuffer | undefined {
    const engine = this.#engine;
    const binding = decision.bindings[0];
    const { routine } = binding;
    if (routine === undefined || routine.forms.length + routine.scratch.length > 0 || !engine.mayRepeat(decision))
      return undefined;
    const own = engine.memory.allocateHost(node.byteLength);
    const buffers = [own];
    for (let index = 0; index < inputs.length; index++) {
      const storage = node.inputs[inputs[index]].stored as Storage;
      storage.uses++;
      buffers.push(storage.own as HostBuffer);
    }
    const values = scalars.length === 0 ? NO_SCALARS : scalars.map((operand) => node.inputs[operand].value);
    try {
      const pending = binding.station.device.launch(
        routine,
        buffers,
        values,
        engine.noteLaunch(binding, values, false),
      );
      if (pending) {
        // Its output is abandoned, but has to outlive it.
        void pending.then(
          () => buffers,
          () => buffers,
        );
        return undefined;
      }
    } catch {
      // The full path meets the same failure, and knows what to do about it.
      return undefined;
    }
    const storage = new Storage(node.byteLength, own);
    storage.isComputed = storage.isWatched = true;
    node.record = decision;
    node.resolve(storage);
    return own;
  }
}

import { ArgumentError, DisposedError, DTypeError, ShapeError } from '../core/errors.ts';
import { formatShape } from '../core/shape.ts';
import type { Explanation } from '../dispatch/explanation.ts';
import { prefixed, quote } from '../formats/bytes.ts';
import type { Node } from '../graph/node.ts';
import { parameterFor, Template } from '../graph/template.ts';
import type { Engine } from '../runtime/engine.ts';
import { unscoped } from '../runtime/scope.ts';
import { Tensor, tensorsOf } from '../runtime/tensor.ts';
import type { Graph, ModelPort } from './graph.ts';
import { HostArray } from './host-array.ts';
import { type Library, share, type Value } from './library.ts';
import { free, type Instruction, type Program, type Slots, STAGE } from './program.ts';
import { tensorsIn } from './weights.ts';

export type ModelInputs = Readonly<Record<string, Tensor>>;

/** Sets of input shapes remembered. Each holds its shape arithmetic and any masks, and costs one slower run to remake. */
const MAX_SPECIALISATIONS = 64;

/** What holds for one set of input shapes. */
interface Specialisation {
  readonly slots: Slots;
  /** Absent where the graph itself depends on the inputs' values. */
  readonly template: Template | undefined;
}

function describePort({ name, dtype, shape }: ModelPort): string {
  return `${quote(name)}: ${dtype} ${shape ? `[${shape.join(', ')}]` : 'of any shape'}`;
}

function fitsPort({ shape }: ModelPort, tensor: Tensor): boolean {
  if (!shape) return true;
  return (
    shape.length === tensor.shape.length &&
    shape.every((size, axis) => typeof size === 'string' || size === tensor.shape[axis])
  );
}

/** A loaded ONNX model. Runs may overlap. */
export class Model {
  readonly inputs: readonly ModelPort[];
  readonly outputs: readonly ModelPort[];
  readonly #program: Program;
  readonly #library: Library;
  readonly #engine: Engine;
  /** For shapes that are new, and for shapes seen before. */
  readonly #firstRun: readonly Instruction[];
  readonly #laterRun: readonly Instruction[];
  /** By input shapes, least recently used first. */
  readonly #specialisations = new Map<string, Specialisation>();
  #lastKey: string | undefined;
  #weights: Slots | undefined;
  #lastOutput: Tensor | undefined;

  /** @internal */
  constructor(graph: Graph, program: Program, weights: Slots, library: Library) {
    this.inputs = Object.freeze(graph.inputs);
    this.outputs = Object.freeze(graph.outputs);
    this.#program = program;
    this.#weights = weights;
    this.#library = library;
    this.#engine = library.engine;
    this.#firstRun = program.instructions.filter(({ stage }) => stage !== STAGE.load);
    this.#laterRun = program.instructions.filter(({ stage }) => stage === STAGE.run);
  }

  /** Computes every output. */
  async run(inputs: ModelInputs): Promise<Record<string, Tensor>> {
    const outputs = await this.build(inputs);
    const tensors = Object.values(outputs);
    await this.#library.ready(...tensors);
    this.#lastOutput?.dispose();
    this.#lastOutput = share(tensors[0]);
    return outputs;
  }

  /** As `run`, but leaves the outputs pending, so that only those read are computed, fused with whatever follows. */
  async build(inputs: ModelInputs): Promise<Record<string, Tensor>> {
    const weights = this.#weights;
    if (!weights) throw new DisposedError('model.run: the model has been disposed of');
    const given = this.#nodesOf(this.#check(inputs));
    const key = given.map(({ shape }) => shape.join()).join(' ');
    const known = this.#specialisations.get(key);
    // Reordering a long-lived map leaves garbage that only a full collection frees.
    if (known && key !== this.#lastKey) this.#remember(key, known);
    const outputs = known?.template
      ? tensorsOf(this.#engine, known.template.build(given))
      : await unscoped(() => this.#interpret(given, key, known?.slots ?? weights));
    return Object.fromEntries(this.outputs.map(({ name }, index) => [name, outputs[index]]));
  }

  /** How the last run was computed. Given inputs, it runs on them first. */
  async explain(inputs?: ModelInputs): Promise<Explanation> {
    if (inputs) await this.run(inputs);
    if (!this.#lastOutput) throw new ArgumentError('model.explain: run the model first, or pass it inputs');
    return this.#lastOutput.explain();
  }

  /** Frees the weights now, and not when the model is collected. Outputs stay valid. */
  dispose(): void {
    for (const slots of [
      this.#weights ?? [],
      ...[...this.#specialisations.values()].map(({ slots }) => slots),
      [this.#lastOutput],
    ]) {
      for (const tensor of tensorsIn(slots)) tensor.dispose();
    }
    for (const key of this.#specialisations.keys()) this.#forget(key);
    this.#weights = undefined;
    this.#lastOutput = undefined;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** Runs the operators one by one. For new shapes, it remembers all that later runs need not repeat. */
  async #interpret(given: readonly Node[], key: string, fixed: Slots): Promise<Tensor[]> {
    const program = this.#program;
    const isNew = fixed === this.#weights;
    const slots = fixed.slice();
    const parameters = given.map(parameterFor);
    for (const node of given) node.handles++;
    for (const [index, { name }] of this.inputs.entries()) {
      slots[program.slotOf(name)] = new Tensor(this.#engine, parameters[index]);
    }
    try {
      await program.execute(isNew ? this.#firstRun : this.#laterRun, slots);
      const kept = slots.map((value, slot) => (program.stageOf(slot) === STAGE.run ? undefined : value));
      if (isNew) await this.#library.ready(...tensorsIn(kept));
      const outputs = this.outputs.map(({ name }) => this.#handOut(slots[program.slotOf(name)] as Value));
      if (!isNew) return outputs;
      const constants = new Set(this.#nodesOf(tensorsIn(kept)));
      const template = program.readsData ? undefined : Template.record(parameters, constants, this.#nodesOf(outputs));
      this.#remember(key, { slots: kept, template });
      if (!template) return outputs;
      // Built again without the parameters, the graph is the one that later runs will find planned.
      const rebuilt = tensorsOf(this.#engine, template.build(given));
      for (const output of outputs) output.dispose();
      return rebuilt;
    } catch (error) {
      // The likeliest cause is that axes which share a name differ in size.
      throw error instanceof ShapeError ? prefixed(`model.run, given ${this.#describe(given)}`, error) : error;
    } finally {
      for (const slot of slots.keys()) if (program.stageOf(slot) === STAGE.run) free(slots, slot);
      for (const node of given) node.releaseHandle();
    }
  }

  #nodesOf(tensors: readonly Tensor[]): Node[] {
    return tensors.map((tensor) => Tensor.nodeOf('model.run', tensor, this.#engine));
  }

  #handOut(value: Value): Tensor {
    return value instanceof HostArray ? this.#library.tensorOf(value) : share(value);
  }

  #remember(key: string, specialisation: Specialisation): void {
    const specialisations = this.#specialisations;
    if (specialisations.get(key) === specialisation) specialisations.delete(key);
    else this.#forget(key);
    specialisations.set(key, specialisation);
    this.#lastKey = key;
    if (specialisations.size > MAX_SPECIALISATIONS) this.#forget(specialisations.keys().next().value as string);
  }

  /** A run may still be using the slots, so the garbage collector frees those. */
  #forget(key: string): void {
    this.#specialisations.get(key)?.template?.release();
    this.#specialisations.delete(key);
  }

  #expected(): string {
    return `the model takes { ${this.inputs.map(describePort).join(', ')} }`;
  }

  #describe(given: readonly Node[]): string {
    return `${given.map(({ shape }) => formatShape(shape)).join(' and ')} where ${this.#expected()}`;
  }

  /** The inputs in the model's order. */
  #check(inputs: ModelInputs): Tensor[] {
    const wrong = (problem: string): string => `model.run: ${problem}; ${this.#expected()}`;
    if (typeof inputs !== 'object' || inputs === null || inputs instanceof Tensor) {
      throw new ArgumentError(wrong('pass a record of tensors'));
    }
    const unknown = Object.keys(inputs).find((name) => !this.inputs.some((port) => port.name === name));
    if (unknown !== undefined) throw new ArgumentError(wrong(`there is no input ${quote(unknown)}`));
    return this.inputs.map((port) => {
      const tensor = Object.hasOwn(inputs, port.name) ? inputs[port.name] : undefined;
      if (tensor instanceof Tensor && tensor.dtype === port.dtype && fitsPort(port, tensor)) return tensor;
      const name = quote(port.name);
      if (!(tensor instanceof Tensor))
        throw new ArgumentError(wrong(`${name} is ${tensor ? 'not a tensor' : 'missing'}`));
      const message = wrong(`${name} is ${tensor.dtype} ${formatShape(tensor.shape)}`);
      throw tensor.dtype === port.dtype ? new ShapeError(message) : new DTypeError(message);
    });
  }
}

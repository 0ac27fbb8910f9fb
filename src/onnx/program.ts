/**
 * A graph as a list of instructions over numbered slots, each run as seldom as it can be: once for what depends only
 * on weights, once per set of input shapes for shape arithmetic, and on every run for the rest.
 */
import { RidgepointError } from '../core/errors.ts';
import { forEachPaced, ITEMS_PER_PACE, pace } from '../core/pacing.ts';
import { prefixed, quote } from '../formats/bytes.ts';
import { scope } from '../runtime/scope.ts';
import { Tensor } from '../runtime/tensor.ts';
import type { Graph } from './graph.ts';
import { HostArray } from './host-array.ts';
import { hostArrayOf, isKeptOnHost, type Library, share, type Value } from './library.ts';
import { Call, type GraphNode, type Operator } from './operators/operator.ts';
import { OPERATORS } from './operators/table.ts';

export const STAGE = { load: 0, shapes: 1, run: 2 } as const;
type Stage = (typeof STAGE)[keyof typeof STAGE];

export type Slots = (Value | undefined)[];

export interface Instruction {
  readonly node: GraphNode;
  readonly operator: Operator;
  readonly stage: Stage;
  readonly inputs: readonly number[];
  readonly outputs: readonly number[];
  /** The slots that nothing reads after this. */
  readonly frees: number[];
}

/** The slot of every input and output that is left out. It stays empty. */
const ABSENT = 0;
const READS_SHAPE_ONLY = ['Shape', 'Size'];

export class Program {
  readonly instructions: Instruction[] = [];
  readonly #graph: Graph;
  readonly #library: Library;
  readonly #slots = new Map<string, number>([['', ABSENT]]);
  readonly #stages: Stage[] = [STAGE.load];
  /** Values whose shape depends on the inputs' data, and not on their shapes alone. */
  readonly #dataShaped = new Set<number>();

  private constructor(graph: Graph, library: Library) {
    this.#graph = graph;
    this.#library = library;
  }

  static async of(graph: Graph, library: Library): Promise<Program> {
    const program = new Program(graph, library);
    for (const name of graph.constants.keys()) program.#define(name, STAGE.load);
    for (const { name } of graph.inputs) program.#define(name, STAGE.run);
    await forEachPaced(graph.nodes, (node) => program.#append(node));
    await program.#planFrees();
    return program;
  }

  get slotCount(): number {
    return this.#stages.length;
  }

  /** Whether JavaScript has to read any of the inputs' values, such as a shape given as an input. */
  get readsData(): boolean {
    return this.#dataShaped.size > 0;
  }

  slotOf(name: string): number {
    return this.#slots.get(name) as number;
  }

  stageOf(slot: number): Stage {
    return this.#stages[slot];
  }

  #define(name: string, stage: Stage): number {
    if (name) this.#slots.set(name, this.#stages.push(stage) - 1);
    return this.slotOf(name);
  }

  #append(node: GraphNode): void {
    const operator = OPERATORS.get(node.operator) as Operator;
    const inputs = node.inputs.map((name) => this.slotOf(name));
    const isDataShaped =
      inputs.some((slot) => this.#dataShaped.has(slot)) ||
      operator.hostInputs?.some((input) => this.#stages[inputs[input]] === STAGE.run);
    let stage = inputs.reduce<Stage>((latest, slot) => Math.max(latest, this.#stages[slot]) as Stage, STAGE.load);
    if (stage === STAGE.run && !isDataShaped && READS_SHAPE_ONLY.includes(node.operator)) stage = STAGE.shapes;
    const outputs = node.outputs.map((name) => this.#define(name, stage));
    if (isDataShaped) for (const slot of outputs) if (slot !== ABSENT) this.#dataShaped.add(slot);
    this.instructions.push({ node, operator, stage, inputs, outputs, frees: [] });
  }

  /** A value is freed by its last reader, unless a later stage or the caller needs it. */
  async #planFrees(): Promise<void> {
    const { inputs, outputs } = this.#graph;
    const settled = new Set([ABSENT, ...[...inputs, ...outputs].map(({ name }) => this.slotOf(name))]);
    for (const { stage, inputs: slots } of this.instructions) {
      for (const slot of slots) if (this.#stages[slot] < stage) settled.add(slot);
    }
    await forEachPaced(this.instructions.toReversed(), (instruction) => {
      for (const slot of [...instruction.inputs, ...instruction.outputs]) {
        if (!settled.has(slot)) instruction.frees.push(slot);
        settled.add(slot);
      }
    });
  }

  /** Builds the instructions' tensors, lazily, into `slots`. It waits only where JavaScript needs a value. */
  async execute(instructions: readonly Instruction[], slots: Slots): Promise<void> {
    for (let index = 0; index < instructions.length; index++) {
      const instruction = instructions[index];
      const { node, operator, stage, inputs, outputs } = instruction;
      try {
        const values = inputs.map((slot) => slots[slot]);
        for (const input of operator.hostInputs ?? []) {
          const value = values[input];
          if (value && !(value instanceof HostArray)) values[input] = await hostArrayOf(value);
        }
        this.#step(instruction, values, slots);
        if (stage !== STAGE.run) await this.#bringToHost(outputs, slots);
      } catch (error) {
        if (!(error instanceof RidgepointError)) throw error;
        throw prefixed(`${node.operator} ${quote(node.name || node.outputs[0])}`, error);
      }
      for (const slot of instruction.frees) free(slots, slot);
      if (index % ITEMS_PER_PACE === ITEMS_PER_PACE - 1) {
        const turn = pace();
        if (turn) await turn;
      }
    }
  }

  #step({ node, operator, outputs }: Instruction, values: Slots, slots: Slots): void {
    const library = this.#library;
    const call = new Call(node, this.#graph.opset, library, values);
    const folded = values.every((value) => value instanceof HostArray) ? operator.fold?.(values, call) : undefined;
    const results = folded
      ? [folded]
      : scope(() => {
          const result = operator.run(call);
          // Each slot owns its handle, so an input that is passed through gets a new one.
          const owned = (value?: Value): Value | undefined =>
            value instanceof Tensor && values.includes(value) ? share(value) : value;
          return Array.isArray(result) ? result.map(owned) : [owned(result)];
        });
    for (let index = 0; index < results.length; index++) {
      const slot = outputs[index] ?? ABSENT;
      slots[slot] = results[index];
      if (slot === ABSENT) free(slots, slot);
    }
  }

  /** Small results that fell to tensors come back, so that the arithmetic after them is exact and needs no device. */
  async #bringToHost(outputs: readonly number[], slots: Slots): Promise<void> {
    for (const slot of outputs) {
      const value = slots[slot];
      if (!value || value instanceof HostArray || !isKeptOnHost(value)) continue;
      slots[slot] = await hostArrayOf(value);
      value.dispose();
    }
  }
}

export function free(slots: Slots, slot: number): void {
  const value = slots[slot];
  if (!(value instanceof HostArray)) value?.dispose();
  slots[slot] = undefined;
}

/** Reads a model's constants, and computes once whatever depends on them alone. */
import { ModelError, RidgepointError, ShapeError } from '../core/errors.ts';
import { pace } from '../core/pacing.ts';
import { formatShape, sizeOf } from '../core/shape.ts';
import type { OpenFile } from '../files/access.ts';
import { naming, quote, readBytes } from '../formats/bytes.ts';
import { dtypeOf, readElements, STORED_BYTES } from '../formats/elements.ts';
import { ELEMENT_TYPES, type TensorProto } from '../formats/onnx/proto.ts';
import { openTensor } from '../formats/onnx/tensor-data.ts';
import type { Runtime } from '../runtime/runtime.ts';
import type { Tensor } from '../runtime/tensor.ts';
import type { Constant, Graph } from './graph.ts';
import { HostArray } from './host-array.ts';
import { isKeptOnHost, type Library, type Value } from './library.ts';
import { countUses } from './order.ts';
import { type Program, type Slots, STAGE } from './program.ts';

/** Stops a small file from describing endless work at load. A causal mask for 16,384 tokens is this large. */
const MAX_MADE_ELEMENTS = 2 ** 28;

export class WeightReader {
  readonly #file: OpenFile;
  readonly #runtime: Runtime;
  /** Weights come in runs from one file, and some models have a file for each, so only the last stays open. */
  #external: { readonly location: string; readonly file: OpenFile } | undefined;

  constructor(file: OpenFile, runtime: Runtime) {
    this.#file = file;
    this.#runtime = runtime;
  }

  async #openExternal(location: string): Promise<OpenFile> {
    if (this.#external?.location === location) return this.#external.file;
    await this.close();
    const file = await naming(`its data file ${quote(location)}`, async () => {
      if (!this.#file.openBeside) throw new ModelError('it can be found only when the model is given by path or URL');
      return this.#file.openBeside(location);
    });
    this.#external = { location, file };
    return file;
  }

  async close(): Promise<void> {
    await this.#external?.file.close?.();
    this.#external = undefined;
  }

  read(name: string, proto: TensorProto): Promise<Value> {
    const runtime = this.#runtime;
    return naming(`weight ${quote(name)}`, async () => {
      const { reader, ...stored } = await openTensor(proto, (location) => this.#openExternal(location));
      const { type, shape } = stored;
      const dtype = dtypeOf(type);
      const isSmall = isKeptOnHost({ dtype, shape });
      if (isSmall && dtype === 'i32' && STORED_BYTES[type] === 8) {
        const { buffer } = await readBytes(reader, reader.remaining);
        return HostArray.of(type, shape, new BigInt64Array(buffer));
      }
      const tensor = runtime.fromHost(await readElements(reader, stored, runtime.allocateHost));
      return isSmall ? HostArray.of(type, shape, await tensor.data()) : tensor;
    });
  }

  /** The same graph with its small constants read, and its unused ones dropped. */
  async withSmallConstants(graph: Graph): Promise<Graph> {
    const uses = await countUses(
      graph.nodes,
      graph.outputs.map(({ name }) => name),
    );
    const constants = new Map<string, Constant>();
    for (const [name, constant] of graph.constants) {
      if (!name || !uses.has(name)) continue;
      const waits = constant instanceof HostArray || !isSmall(constant);
      constants.set(name, waits ? constant : ((await this.read(name, constant)) as HostArray));
    }
    return { ...graph, constants };
  }
}

function isSmall({ elementType, shape }: TensorProto): boolean {
  return isKeptOnHost({ dtype: dtypeOf(ELEMENT_TYPES.get(elementType) ?? 'f32'), shape });
}

export function tensorsIn(slots: Slots): Tensor[] {
  return slots.filter((value): value is Tensor => value !== undefined && !(value instanceof HostArray));
}

/**
 * Gives the slots that every run starts from. A weight is read only when it is first needed, and freed once all that
 * is made from it exists, so that folding never holds two copies of the model.
 */
export async function loadWeights(
  graph: Graph,
  program: Program,
  reader: WeightReader,
  library: Library,
): Promise<Slots> {
  const slots: Slots = Array.from({ length: program.slotCount });
  let elementsRead = 0;
  const load = async (name: string): Promise<void> => {
    const constant = graph.constants.get(name);
    if (!constant || slots[program.slotOf(name)]) return;
    slots[program.slotOf(name)] = constant instanceof HostArray ? constant : await reader.read(name, constant);
    elementsRead += sizeOf(constant.shape);
  };
  try {
    for (const instruction of program.instructions) {
      await pace();
      for (const name of instruction.node.inputs) await load(name);
      if (instruction.stage !== STAGE.load) continue;
      await program.execute([instruction], slots);
      const made = tensorsIn(instruction.outputs.map((slot) => slots[slot]));
      const huge = made.find(({ shape }) => sizeOf(shape) > Math.max(elementsRead, MAX_MADE_ELEMENTS));
      if (huge)
        throw new ShapeError(`a constant of shape ${formatShape(huge.shape)} is over the limit of 2^28 elements`);
      // What outgrows the weights, such as a mask, waits for the first run.
      await library.ready(...made.filter(({ shape }) => sizeOf(shape) <= elementsRead));
    }
    for (const { name } of graph.outputs) await load(name);
    return slots;
  } catch (error) {
    for (const tensor of tensorsIn(slots)) tensor.dispose();
    const isModelsFault =
      error instanceof RidgepointError && ['SHAPE', 'DTYPE', 'ARGUMENT', 'INDEX'].includes(error.code);
    throw isModelsFault ? new ModelError(error.message) : error;
  }
}

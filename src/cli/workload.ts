/** Turns `OP OPERAND...` or `MODEL.onnx INPUT...` into work that a command can run, explain, tune or time. */
import { type Command, InvalidArgumentError, Option } from 'commander';
import { DTYPES, type DType, isFloat } from '../core/dtype.ts';
import { ArgumentError } from '../core/errors.ts';
import type { Shape } from '../core/shape.ts';
import type { Ridgepoint, Tensor } from '../node.ts';
import type { ModelPort } from '../onnx/graph.ts';
import { OPERATIONS, type OperationOptions } from './operations.ts';
import { parseInteger } from './options.ts';

export interface WorkloadOptions extends OperationOptions {
  readonly dtype?: DType;
  readonly dim?: ReadonlyMap<string, number>;
}

interface Workload {
  /** The words that named it. */
  readonly label: string;
  /** Builds the work anew on the same inputs, and computes nothing. A lone result is called `result`. */
  build(): Promise<Record<string, Tensor>>;
}

const OPERATION_OPTIONS: Readonly<Record<keyof OperationOptions, string>> = {
  axis: 'the axis of a reduction, softmax or topK',
  k: 'how many topK keeps (default: 10)',
  size: 'the side of a pooling window (default: 2)',
  stride: 'the stride of a convolution or pooling',
  padding: 'the padding of a convolution or pooling',
  dilation: 'the dilation of a convolution or pooling',
  groups: 'the groups of a convolution',
};

const HELP = `
Operations: ${[...OPERATIONS.keys()].join(' ')}

An operand is an .npy file, FILE:NAME for one tensor of an .npz or .safetensors file, or a shape
such as 512x256, which stands for random values. A model takes its inputs in order, as NAME=OPERAND,
or by name from one .npz or .safetensors file. Given none, it gets made-up inputs.`;

function parseDim(text: string, earlier: ReadonlyMap<string, number> = new Map()): Map<string, number> {
  const match = /^(.+)=(\d+)$/.exec(text);
  if (!match) throw new InvalidArgumentError('It must look like batch=32.');
  return new Map(earlier).set(match[1], Number(match[2]));
}

/** Adds the `[work...]` argument and the options that `openWorkload` reads. */
export function takingWorkload(command: Command): Command {
  command.argument('[work...]', 'an operation and its operands, or an .onnx model and its inputs');
  for (const [name, help] of Object.entries(OPERATION_OPTIONS)) command.option(`--${name} <n>`, help, parseInteger);
  return command
    .addOption(new Option('--dtype <dtype>', "convert an operation's operands to this").choices(DTYPES))
    .option('--dim <name=n>', "the size of a dynamic axis in a model's made-up inputs (default: 1)", parseDim)
    .addHelpText('after', HELP);
}

function parseShape(word: string): Shape | undefined {
  return /^\d+(x\d+)*$/.test(word) ? word.split('x').map(Number) : undefined;
}

/** Integers are ones, which suit both token ids and masks. */
function madeUp(api: Ridgepoint, shape: Shape, dtype: DType, seed: number): Tensor {
  return isFloat(dtype) ? api.randn(shape, { seed }).cast(dtype) : api.ones(shape, dtype);
}

function isArchive(word: string): boolean {
  return /\.(npz|safetensors)$/i.test(word);
}

async function readOperand(api: Ridgepoint, word: string, dtype: DType, seed: number): Promise<Tensor> {
  const shape = parseShape(word);
  if (shape) return madeUp(api, shape, dtype, seed);
  const [, path = word, name] = /^(.*?\.(?:npz|safetensors)):(.*)$/i.exec(word) ?? [];
  if (!isArchive(path)) return api.load(path);
  const tensors = await api.loadAll(path);
  const names = Object.keys(tensors);
  if (name === undefined ? names.length === 1 : names.includes(name)) return tensors[name ?? names[0]];
  throw new ArgumentError(`${path} holds ${names.join(', ') || 'no tensors'}: choose one as ${path}:NAME`);
}

function refuseOptions(name: string, options: WorkloadOptions, heeded: readonly string[]): void {
  const all = [...Object.keys(OPERATION_OPTIONS), 'dtype', 'dim'] as (keyof WorkloadOptions)[];
  const stray = all.find((option) => options[option] !== undefined && !heeded.includes(option));
  if (stray) throw new ArgumentError(`${name} takes no --${stray}`);
}

async function openOperation(
  api: Ridgepoint,
  [name, ...words]: readonly string[],
  options: WorkloadOptions,
): Promise<Workload['build']> {
  const operation = OPERATIONS.get(name);
  if (!operation) {
    throw new ArgumentError(`${name} is neither an .onnx file nor one of ${[...OPERATIONS.keys()].join(', ')}`);
  }
  const required = operation.operands.filter((operand) => !operand.startsWith('[')).length;
  if (words.length < required || words.length > operation.operands.length) {
    throw new ArgumentError(`${name} takes the operands ${operation.operands.join(' ')}, but got ${words.length}`);
  }
  refuseOptions(name, options, [...(operation.options ?? []), 'dtype']);
  const operands: Tensor[] = [];
  for (const word of words) {
    const operand = await readOperand(api, word, options.dtype ?? 'f32', operands.length);
    operands.push(operand.cast(options.dtype ?? operand.dtype));
  }
  await api.ready(...operands);
  return async () => {
    const result = operation.apply(operands, options);
    return 'dtype' in result ? { result: result as Tensor } : result;
  };
}

function madeUpInputs(
  api: Ridgepoint,
  ports: readonly ModelPort[],
  dims: ReadonlyMap<string, number>,
): [string, Tensor][] {
  const dynamic = new Set(ports.flatMap(({ shape = [] }) => shape.filter((size) => typeof size === 'string')));
  const stray = [...dims.keys()].find((name) => !dynamic.has(name));
  if (stray)
    throw new ArgumentError(
      `the model has no axis ${stray}; its dynamic axes are ${[...dynamic].join(', ') || 'none'}`,
    );
  return ports.map(({ name, dtype, shape }, seed) => {
    if (!shape) throw new ArgumentError(`the model does not say what shape ${name} has: give one, as in ${name}=1x3`);
    const sizes = shape.map((size) => (typeof size === 'number' ? size : (dims.get(size) ?? 1)));
    return [name, madeUp(api, sizes, dtype, seed)];
  });
}

async function givenInputs(
  api: Ridgepoint,
  ports: readonly ModelPort[],
  words: readonly string[],
): Promise<[string, Tensor][]> {
  const portNamedIn = (word: string): ModelPort | undefined => ports.find(({ name }) => word.startsWith(`${name}=`));
  if (words.length === 1 && isArchive(words[0]) && !portNamedIn(words[0])) {
    const entries = Object.entries(await api.loadAll(words[0]));
    return entries.length === 1 && ports.length === 1 ? [[ports[0].name, entries[0][1]]] : entries;
  }
  const unnamed = ports.filter((port) => !words.some((word) => portNamedIn(word) === port));
  const inputs: [string, Tensor][] = [];
  for (const word of words) {
    const named = portNamedIn(word);
    const port = named ?? unnamed.shift();
    if (!port)
      throw new ArgumentError(
        `${word} is one input too many: the model takes ${ports.map(({ name }) => name).join(', ')}`,
      );
    const operand = named ? word.slice(named.name.length + 1) : word;
    inputs.push([port.name, await readOperand(api, operand, port.dtype, inputs.length)]);
  }
  return inputs;
}

async function openModel(
  api: Ridgepoint,
  [path, ...words]: readonly string[],
  options: WorkloadOptions,
): Promise<Workload['build']> {
  refuseOptions(words.length > 0 ? 'a model with inputs' : 'a model', options, words.length > 0 ? [] : ['dim']);
  const model = await api.loadOnnx(path);
  const entries =
    words.length > 0
      ? await givenInputs(api, model.inputs, words)
      : madeUpInputs(api, model.inputs, options.dim ?? new Map());
  await api.ready(...entries.map(([, tensor]) => tensor));
  const inputs = Object.fromEntries(entries);
  return () => model.build(inputs);
}

/** Reads or makes the inputs, so that what remains to be timed is the work itself. */
export async function openWorkload(
  api: Ridgepoint,
  words: readonly string[],
  options: WorkloadOptions,
): Promise<Workload> {
  if (words.length === 0) throw new ArgumentError('name the work, as in: matmul 512x256 256x128, or model.onnx');
  const open = /\.onnx$/i.test(words[0]) ? openModel : openOperation;
  return { label: words.join(' '), build: await open(api, words, options) };
}

import { checkOptionTypes } from '../core/arguments.ts';
import { ArgumentError, FileError, OutOfMemoryError } from '../core/errors.ts';
import type { HostTensor } from '../core/host-buffer.ts';
import { forEachPaced } from '../core/pacing.ts';
import { type ByteSink, type ByteSource, byteLengthOf, memorySource, naming, quote } from '../formats/bytes.ts';
import type { FileTensor } from '../formats/elements.ts';
import { FILE_FORMATS, type FileFormat } from '../formats/names.ts';
import type { Content } from '../formats/tensor-file.ts';
import { Request } from '../runtime/request.ts';
import type { Runtime } from '../runtime/runtime.ts';
import { scope, unscoped } from '../runtime/scope.ts';
import { Tensor } from '../runtime/tensor.ts';
import { type FileAccess, type FileLocation, type FileSource, isLocation, nameOf, withFile } from './access.ts';

export interface LoadOptions {
  /** Refuses a file that is larger than this, or that unpacks to more. */
  readonly maxBytes?: number;
}

/** One tensor for npy, and a record of them for npz and safetensors. */
export type Saved = Tensor | Readonly<Record<string, Tensor>>;

export interface FileFunctions {
  /** Reads an .npy file. */
  load(source: FileSource, options?: LoadOptions): Promise<Tensor>;
  /** Reads an .npz or .safetensors file. */
  loadAll(source: FileSource, options?: LoadOptions): Promise<Record<string, Tensor>>;
  /** Writes the format that the extension names. The old file stays whole until the new one is. */
  save(path: FileLocation, tensors: Saved): Promise<void>;
  toBytes(tensors: Saved, format: FileFormat): Promise<Uint8Array<ArrayBuffer>>;
}

export function formatOfName(name: string): FileFormat {
  const format = FILE_FORMATS.find((extension) => name.toLowerCase().endsWith(`.${extension}`));
  if (!format) throw new FileError(`save: ${name}: the name must end in .npy, .npz or .safetensors`);
  return format;
}

async function read(
  runtime: Runtime,
  access: FileAccess,
  op: 'load' | 'loadAll',
  source: FileSource,
  options: LoadOptions = {},
): Promise<Content<FileTensor>> {
  const { maxBytes } = checkOptionTypes(op, options, { maxBytes: 'number' });
  if (maxBytes !== undefined && !(maxBytes >= 0)) {
    throw new ArgumentError(`${op}: maxBytes must be a number from 0, not ${String(maxBytes)}`);
  }
  const readContent = async (file: ByteSource): Promise<Content<FileTensor>> => {
    const { formatOf, readTensorFile } = await import('../formats/tensor-file.ts');
    const format = await formatOf(file);
    if (op === 'load' && format !== 'npy') throw new FileError(`${format} holds named tensors: use loadAll()`);
    if (op === 'loadAll' && format === 'npy') throw new FileError('npy holds one tensor: use load()');
    return readTensorFile(file, format, runtime.allocateHost, maxBytes);
  };
  return withFile(op, access, source, readContent, maxBytes);
}

async function write(content: Content<HostTensor>, format: FileFormat, sink: ByteSink): Promise<void> {
  return (await import('../formats/tensor-file.ts')).writeTensorFile(content, format, sink);
}

function adopt(runtime: Runtime, host: FileTensor): Tensor {
  return host.transposed ? scope(() => runtime.fromHost(host).transpose()) : runtime.fromHost(host);
}

function entriesOf(op: string, tensors: Saved): [string, Tensor][] {
  if (tensors instanceof Tensor) return [['', tensors]];
  if (Object.prototype.toString.call(tensors) !== '[object Object]') {
    throw new ArgumentError(`${op}: expected a tensor or a plain record of tensors`);
  }
  const entries = Object.entries(tensors);
  const stray = entries.find(([, tensor]) => !(tensor instanceof Tensor));
  if (stray) throw new ArgumentError(`${op}: ${quote(stray[0])} is not a tensor`);
  return entries;
}

/** Computes the tensors as one graph, and keeps their memory from being reused until `use` has finished with it. */
async function withHostCopies<T>(
  runtime: Runtime,
  op: string,
  tensors: Saved,
  use: (content: Content<HostTensor>) => Promise<T>,
): Promise<T> {
  const entries = entriesOf(op, tensors);
  const held = unscoped(() =>
    entries.map(([, tensor]) => new Tensor(runtime.engine, Tensor.nodeOf(op, tensor, runtime.engine))),
  );
  try {
    if (held.length > 1)
      await runtime.engine.evaluate(
        new Request(
          held.map((tensor) => tensor.node(op)),
          false,
        ),
      );
    const hosts = new Map<string, HostTensor>();
    for (const [index, [name]] of entries.entries()) hosts.set(name, await runtime.toHost(held[index], op));
    return await use(tensors instanceof Tensor ? (hosts.get('') as HostTensor) : hosts);
  } finally {
    for (const tensor of held) tensor.dispose();
  }
}

async function collect(produce: (sink: ByteSink) => Promise<void>): Promise<Uint8Array<ArrayBuffer>> {
  const pieces: Uint8Array[] = [];
  await produce(async (piece) => void pieces.push(piece));
  let bytes: Uint8Array<ArrayBuffer>;
  try {
    bytes = new Uint8Array(byteLengthOf(pieces));
  } catch (cause) {
    throw new OutOfMemoryError(`toBytes: ${byteLengthOf(pieces)} bytes do not fit one array: use save()`, { cause });
  }
  let end = 0;
  for (const piece of pieces) {
    await memorySource(piece).read(bytes.subarray(end, end + piece.length), 0);
    end += piece.length;
  }
  return bytes;
}

export function fileFunctions(runtime: Runtime, access: FileAccess): FileFunctions {
  return {
    load: async (source, options) =>
      adopt(runtime, (await read(runtime, access, 'load', source, options)) as FileTensor),
    async loadAll(source: FileSource, options?: LoadOptions): Promise<Record<string, Tensor>> {
      const tensors = (await read(runtime, access, 'loadAll', source, options)) as Map<string, FileTensor>;
      const record = {};
      await forEachPaced(tensors, ([name, host]) => {
        // Assigning would treat the name __proto__ as something else.
        Object.defineProperty(record, name, {
          value: adopt(runtime, host),
          enumerable: true,
          writable: true,
          configurable: true,
        });
      });
      return record;
    },
    async save(path: FileLocation, tensors: Saved): Promise<void> {
      if (!isLocation(path)) throw new ArgumentError('save: the first argument must be a path or a file URL');
      const format = formatOfName(nameOf(path));
      return withHostCopies(runtime, 'save', tensors, (content) =>
        naming(`save: ${nameOf(path)}`, () => access.replace(path, (sink) => write(content, format, sink))),
      );
    },
    async toBytes(tensors: Saved, format: FileFormat): Promise<Uint8Array<ArrayBuffer>> {
      if (!FILE_FORMATS.includes(format)) {
        throw new ArgumentError(`toBytes: the format must be one of ${FILE_FORMATS.join(', ')}, not ${String(format)}`);
      }
      return withHostCopies(runtime, 'toBytes', tensors, (content) =>
        naming('toBytes', () => collect((sink) => write(content, format, sink))),
      );
    },
  };
}

/** Compiled kernels, and the parameter blocks through which they are launched. */
import { DeviceError } from '../../core/errors.ts';
import { paced } from '../../core/pacing.ts';
import { emitPtx } from '../../emit/ptx/emit.ts';
import type { Kernel } from '../../ir/kernel.ts';
import type { TensorMap } from '../../kernels/gpu/tensor-cores/target.ts';
import { resultCell, textOf } from '../library.ts';
import { type CompiledLaunch, resolveArgument } from '../programs.ts';
import type { Context } from './context.ts';

const JIT_ERROR_LOG_BUFFER = 5;
const JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6;
const FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
const ERROR_LOG_BYTES = 2048;

export interface KernelCode {
  readonly module: number;
  readonly handle: number;
  readonly threads: number;
  readonly sharedBytes: number;
  readonly argumentTypes: Kernel['arguments'];
  readonly indexBits: number;
}

export async function loadKernel(context: Context, kernel: Kernel): Promise<KernelCode> {
  const { driver } = context;
  const { text, sharedBytes } = await paced(emitPtx(kernel, context.card.architecture));
  const log = new Uint8Array(ERROR_LOG_BYTES);
  const options = Int32Array.of(JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
  const values = BigUint64Array.from([driver.addressOf(log), log.length - 1], BigInt);
  const module = await context
    .createOffThread('cuModuleLoadDataEx', 'cuModuleUnload', text, options.length, options, values)
    .catch((error) => {
      throw error instanceof DeviceError ? new DeviceError(`${kernel.name}: ${error.message} ${textOf(log)}`) : error;
    });
  const cell = resultCell();
  await context.offThread(driver.call('cuModuleGetFunction', cell, module, kernel.name));
  const handle = Number(cell[0]);
  await context.offThread(driver.call('cuFuncSetAttribute', handle, FUNC_MAX_DYNAMIC_SHARED_SIZE_BYTES, sharedBytes));
  const { workgroupSize: threads, arguments: argumentTypes, indexBits } = kernel;
  return { module, handle, threads, sharedBytes, argumentTypes, indexBits };
}

const SLOT_BYTES = 8;
const MAP_BYTES = 128;
const MAP_ALIGNMENT = 64;
/** `CUDA_KERNEL_NODE_PARAMS_v1`: the function, seven 32-bit sizes, the parameter table and an unused pointer. */
const NODE = { sizes: 8, parameters: 40, bytes: 56 } as const;
const MAP_TYPE_UINT16 = 1;
const MAP_INTERLEAVE_NONE = 0;
const MAP_SWIZZLE_128B = 3;
const MAP_FILL_ZEROS = 0;
const MAP_L2_PROMOTION_256B = 3;

/**
 * One launch, with its own block of native memory: [tensor maps, a slot per parameter, their addresses, graph node].
 * Constants are written once, so binding writes only addresses and scalars. The driver copies the block at each launch.
 */
export class BoundKernel {
  /** The address of this launch as a graph node. */
  readonly node: number;
  readonly #context: Context;
  readonly #launch: CompiledLaunch<KernelCode>;
  readonly #block: DataView;
  readonly #start: number;
  readonly #slots: number;
  readonly #table: number;
  readonly #groups: readonly number[];
  readonly #scalarPositions: number[] = [];
  readonly #maps: readonly TensorMap[];
  /** The buffer address that each tensor map was last encoded for. */
  readonly #mapped: number[];

  constructor(context: Context, launch: CompiledLaunch<KernelCode>, maps: readonly TensorMap[]) {
    this.#context = context;
    this.#launch = launch;
    this.#maps = maps;
    this.#mapped = maps.map(() => 0);
    this.#groups = [launch.groups[0], launch.groups[1] ?? 1, launch.groups[2] ?? 1];
    const count = launch.buffers.length + launch.arguments.length;
    this.#slots = maps.length * MAP_BYTES;
    const table = this.#slots + count * SLOT_BYTES;
    const node = table + (count + maps.length) * SLOT_BYTES;
    const memory = new ArrayBuffer(MAP_ALIGNMENT + node + NODE.bytes);
    const address = context.driver.addressOf(memory);
    this.#start = Math.ceil(address / MAP_ALIGNMENT) * MAP_ALIGNMENT;
    this.#block = new DataView(memory, this.#start - address);
    this.#table = this.#start + table;
    this.node = this.#start + node;

    for (let parameter = 0; parameter < count + maps.length; parameter++) {
      const offset = parameter < count ? this.#slots + parameter * SLOT_BYTES : (parameter - count) * MAP_BYTES;
      this.#setWide(table + parameter * SLOT_BYTES, this.#start + offset);
    }
    for (const [position, argument] of launch.arguments.entries()) {
      if (typeof argument === 'number') this.#setArgument(position, argument);
      else this.#scalarPositions.push(position);
    }
    const { handle, threads, sharedBytes } = launch.kernel.code;
    this.#setWide(node, handle);
    for (const [position, size] of [...this.#groups, threads, 1, 1, sharedBytes].entries()) {
      this.#block.setUint32(node + NODE.sizes + 4 * position, size, true);
    }
    this.#setWide(node + NODE.parameters, this.#table);
  }

  bind(addresses: readonly number[], scalars: readonly number[]): void {
    const { buffers, arguments: values } = this.#launch;
    for (let slot = 0; slot < buffers.length; slot++)
      this.#setWide(this.#slots + slot * SLOT_BYTES, addresses[buffers[slot]]);
    for (const position of this.#scalarPositions)
      this.#setArgument(position, resolveArgument(values[position], scalars));
    for (let slot = 0; slot < this.#maps.length; slot++) {
      const address = addresses[this.#maps[slot].buffer];
      if (address !== this.#mapped[slot]) this.#encodeMap(slot, address);
    }
  }

  /** Queues the kernel as it was last bound. */
  start(): void {
    const context = this.#context;
    const { handle, threads, sharedBytes } = this.#launch.kernel.code;
    const [x, y, z] = this.#groups;
    const status = context.api.cuLaunchKernel(
      handle,
      x,
      y,
      z,
      threads,
      1,
      1,
      sharedBytes,
      context.stream,
      this.#table,
      0,
    );
    context.check(status, 'cuLaunchKernel');
  }

  #setArgument(position: number, value: number): void {
    const { argumentTypes, indexBits } = this.#launch.kernel.code;
    const type = argumentTypes[position];
    const offset = this.#slots + (this.#launch.buffers.length + position) * SLOT_BYTES;
    if (type === 'f32') this.#block.setFloat32(offset, value, true);
    else if (type === 'f64') this.#block.setFloat64(offset, value, true);
    else if (type === 'index' && indexBits === 64) this.#setWide(offset, value);
    else this.#block.setInt32(offset, value, true);
  }

  #setWide(offset: number, value: number): void {
    this.#block.setUint32(offset, value >>> 0, true);
    this.#block.setInt32(offset + 4, Math.floor(value / 2 ** 32), true);
  }

  #encodeMap(slot: number, address: number): void {
    const context = this.#context;
    const { byteOffset, sizes, byteStrides, box, windows } = this.#maps[slot];
    const shape = [sizes, byteStrides].map((counts) => BigUint64Array.from(counts, BigInt));
    const array = [this.#start + slot * MAP_BYTES, MAP_TYPE_UINT16, sizes.length, address + byteOffset, ...shape];
    const name = windows ? 'cuTensorMapEncodeIm2col' : 'cuTensorMapEncodeTiled';
    const walk = windows
      ? [
          Int32Array.from(windows.lower),
          Int32Array.from(windows.upper),
          ...box,
          Uint32Array.of(1, ...windows.stride, 1),
        ]
      : [Uint32Array.from(box), Uint32Array.from(box, () => 1)];
    const options = [MAP_INTERLEAVE_NONE, MAP_SWIZZLE_128B, MAP_L2_PROMOTION_256B, MAP_FILL_ZEROS];
    context.check(context.api[name](...array, ...walk, ...options), name);
    this.#mapped[slot] = address;
  }
}

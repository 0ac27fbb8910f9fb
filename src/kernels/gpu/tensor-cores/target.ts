/** What the tensor-core kernels know about an NVIDIA card, and what they ask of it beyond a plain launch. */
import type { Launch } from '../../program.ts';
import type { GpuTarget } from '../../target.ts';

export interface CudaTarget extends GpuTarget {
  /** `mma.sync` on halves, with `cp.async`: Ampere and later. */
  readonly hasMma: boolean;
  /** `wgmma`, with the tensor copy engine: Hopper. */
  readonly hasWgmma: boolean;
  /** Nominal multiply-adds of one compute unit, on its tensor cores into f32, and in plain f32. */
  readonly halfProductsPerClock: number;
  readonly floatProductsPerClock: number;
}

/** Describes an array of 16-bit elements to the copy engine, innermost axis first. Reads outside it give zeros. */
export interface TensorMap {
  /** Position in the program's buffers. */
  readonly buffer: number;
  readonly byteOffset: number;
  readonly sizes: readonly number[];
  /** Of every axis but the first, which is contiguous. Multiples of 16. */
  readonly byteStrides: readonly number[];
  /** The sizes of the block that one copy moves. Its rows are 128 bytes long, and arrive swizzled. */
  readonly box: readonly number[];
  /**
   * For an image of [channels, x, y, images]: the box is [channels, windows], and takes one tap of consecutive windows.
   * Their corners run from `lower` to the last pixel plus `upper`. Each list is [x, y].
   */
  readonly windows?: Readonly<Record<'lower' | 'upper' | 'stride', readonly number[]>>;
}

export interface MappedLaunch extends Launch {
  readonly tensorMaps: readonly TensorMap[];
}

export function tensorMapsOf(launch: Launch | MappedLaunch): readonly TensorMap[] {
  return 'tensorMaps' in launch ? launch.tensorMaps : [];
}

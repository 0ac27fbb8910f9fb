/** Finds out what this JavaScript engine's WebAssembly can do, and loads kernels into it. */
import { runToEnd } from '../../core/pacing.ts';
import { emitWasm } from '../../emit/wasm/emit.ts';
import { Builder, type Dialect } from '../../ir/builder.ts';
import type { Kernel } from '../../ir/kernel.ts';

export type Entry = (block: number, task: number, thread: number) => void;

export interface EngineSupport {
  readonly simd: boolean;
  readonly relaxedSimd: boolean;
  /** Relaxed multiply-add may round once or twice, and does the same throughout one process. */
  readonly fused: boolean;
}

export function dialectOf(fusedMultiplyAdd: boolean): Dialect {
  return { indexBits: 32, fusedMultiplyAdd, nativeHalf: false };
}

export function entryOf(instance: WebAssembly.Instance): Entry {
  return instance.exports.kernel as Entry;
}

/** Replaces the vector at position 0 of its buffer with that vector squared, less one. */
function squareLessOne(): Kernel {
  const builder = new Builder(dialectOf(false));
  const data = builder.buffer('f32', true);
  const value = builder.load(data, 0, { lanes: 4 });
  builder.store(data, 0, value.fma(value, -1));
  return builder.finish('squareLessOne');
}

export function probeEngine(): EngineSupport {
  const kernel = squareLessOne();
  const emit = (relaxedSimd: boolean): BufferSource => runToEnd(emitWasm(kernel, { relaxedSimd, sharedMemory: false }));
  const relaxed = emit(true);
  if (!WebAssembly.validate(relaxed)) {
    const simd = WebAssembly.validate(emit(false));
    return { simd, relaxedSimd: false, fused: false };
  }
  const memory = new WebAssembly.Memory({ initial: 1, maximum: 1 });
  // The zeroed block at byte 16 names a buffer at address 0. The square's last term survives only if it is not rounded.
  const small = 2 ** -13;
  const data = new Float32Array(memory.buffer, 0, 4).fill(1 + small);
  entryOf(new WebAssembly.Instance(new WebAssembly.Module(relaxed), { env: { memory } }))(16, 0, 0);
  return { simd: true, relaxedSimd: true, fused: data[0] === 2 * small + small * small };
}

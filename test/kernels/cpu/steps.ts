/** Hand-built steps over small whole numbers, which every dtype holds exactly, and plain loops for their results. */
import { BYTES, type DType, isFloat } from '../../../src/core/dtype.ts';
import { contiguous } from '../../../src/core/layout.ts';
import { sizeOf } from '../../../src/core/shape.ts';
import type { Device } from '../../../src/devices/device.ts';
import type { Formula, Step } from '../../../src/graph/step.ts';
import type { Candidate } from '../../../src/kernels/program.ts';

export interface Case {
  step: Step;
  inputs: number[][];
  expected: number[];
  tolerance?: number;
}

export function seeded(seed: number) {
  let state = seed * 2654435761 + 1;
  const below = (limit: number) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * limit);
  };
  return { below, of: <T>(items: readonly T[]) => items[below(items.length)] };
}
export type Random = ReturnType<typeof seeded>;

export function values(random: Random, dtype: DType, length: number, special = false): number[] {
  const data = Array.from(
    { length },
    () => random.below(dtype === 'bool' ? 2 : 100) - (dtype === 'u8' || dtype === 'bool' ? 0 : 50),
  );
  if (special && random.below(6) === 0) data.fill(isFloat(dtype) ? random.of([-Infinity, Infinity]) : 0);
  if (special && isFloat(dtype))
    for (let i = random.below(5); i > 0; i--) data[random.below(length)] = random.of([NaN, Infinity, -Infinity]);
  return data;
}

/** A view of a fresh input that it reaches both ends of: permuted, broadcast, stepped or reversed. */
export function view(random: Random, shape: number[]) {
  const order = shape.map((_, axis) => axis);
  if (random.below(2)) order.push(...order.splice(random.below(order.length), 1));
  const strides = shape.map(() => 0);
  let [length, offset] = [1, 0];
  for (const axis of order.reverse()) {
    const step = random.of([1, 1, 1, 1, 1, 1, 1, 0, 0, -1, 2, 3]);
    strides[axis] = length * step;
    if (step < 0) offset += (shape[axis] - 1) * length;
    length += (shape[axis] - 1) * length * Math.abs(step);
  }
  return { strides, offset, length };
}

export function indicesOf(
  shape: readonly number[],
  { strides, offset }: { strides: readonly number[]; offset: number },
) {
  let indices = [offset];
  shape.forEach((extent, axis) => {
    const next: number[] = [];
    for (const index of indices) for (let at = 0; at < extent; at++) next.push(index + at * strides[axis]);
    indices = next;
  });
  return indices;
}

export function mapStep(shape: number[], formula: Formula, inputs: { dtype: DType; length: number }[]): Step {
  const output = { dtype: formula[formula.length - 1].dtype, length: sizeOf(shape) };
  return { kind: 'map', ...base(inputs, output), pieces: [{ shape, formula, target: contiguous(shape) }] };
}

export function base(inputs: { dtype: DType; length: number }[], output: { dtype: DType; length: number }) {
  return { inputs: inputs.map(({ dtype, length }) => ({ dtype, length, reused: false })), output, scalarCount: 0 };
}

const ARRAYS = {
  bool: Uint8Array,
  u8: Uint8Array,
  i32: Int32Array,
  f16: Uint16Array,
  bf16: Uint16Array,
  f32: Float32Array,
  f64: Float64Array,
};
const HALVES = { f16: [10, 15, 0x7c00], bf16: [7, 127, 0x7f80] } as const;

function toBits(value: number, dtype: 'f16' | 'bf16') {
  const [fraction, bias, infinity] = HALVES[dtype];
  const [sign, size] = [value < 0 ? 0x8000 : 0, Math.abs(value)];
  if (!Number.isFinite(size)) return sign + infinity + (Number.isNaN(size) ? 64 : 0);
  const exponent = Math.floor(Math.log2(size));
  return size === 0 ? 0 : sign + (exponent + bias - 1 + size / 2 ** exponent) * 2 ** fraction;
}

function fromBits(bits: number, dtype: 'f16' | 'bf16') {
  const [fraction, bias, infinity] = HALVES[dtype];
  const size = bits & 0x7fff;
  const finite = size && (1 + (size % 2 ** fraction) / 2 ** fraction) * 2 ** ((size >> fraction) - bias);
  return (bits > size ? -1 : 1) * (size < infinity ? finite : size === infinity ? Infinity : NaN);
}

export async function run(device: Device, { step, inputs }: Case, candidate: Candidate): Promise<number[]> {
  const routine = await device.compile(step, candidate);
  const { dtype, length } = step.output;
  const poison = (bytes: number) => new Uint8Array(bytes).fill(0x7b);
  const data = inputs.map((numbers, at) => {
    const type = step.inputs[at].dtype;
    return new ARRAYS[type](type === 'f16' || type === 'bf16' ? numbers.map((value) => toBits(value, type)) : numbers);
  });
  const buffers = [];
  for (const host of [poison(length * BYTES[dtype]), ...data, ...routine.scratch.map(poison)]) {
    buffers.push(await device.allocate(host.byteLength));
    await device.write(buffers[buffers.length - 1], host);
  }
  await device.launch(routine, buffers, []);
  const result = new ARRAYS[dtype](length);
  await device.read(buffers[0], result);
  for (const buffer of buffers) device.free(buffer);
  return Array.from(result, (value) => (dtype === 'f16' || dtype === 'bf16' ? fromBits(value, dtype) : value));
}

/** Describes the first wrong element, if there is one. */
export function mismatch(actual: number[], { expected, tolerance = 0 }: Case): string | undefined {
  const isRight = (value: number, at: number) =>
    Object.is(value + 0, actual[at] + 0) ||
    (tolerance > 0 && Math.abs(value - actual[at]) <= tolerance * Math.abs(value) + 1e-37);
  const at = expected.findIndex((value, position) => !isRight(value, position));
  return at < 0 ? undefined : `element ${at} is ${actual[at]}, not ${expected[at]}`;
}

/** Product steps with their data, and the same sums in float64. */
import assert from 'node:assert/strict';
import { BYTES } from '../../../../src/core/dtype.ts';
import { contiguous } from '../../../../src/core/layout.ts';
import { sizeOf } from '../../../../src/core/shape.ts';
import type { ConvStep, MatmulStep } from '../../../../src/graph/step.ts';

type Dtype = 'f32' | 'f64' | 'i32' | 'bf16';

export interface Case {
  readonly step: MatmulStep | ConvStep;
  readonly inputs: ArrayBuffer[];
  /** Checks the bytes of an output. */
  check(output: ArrayBuffer, label: string): void;
}

export function seeded(seed: number): () => number {
  let state = seed * 7919 + 1;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
}

function toBytes(values: ArrayLike<number>, dtype: Dtype): ArrayBuffer {
  if (dtype !== 'bf16') return { f32: Float32Array, f64: Float64Array, i32: Int32Array }[dtype].from(values).buffer;
  return Uint16Array.from(new Uint32Array(Float32Array.from(values).buffer), (word) => word >>> 16).buffer;
}

function fromBytes(bytes: ArrayBuffer, dtype: Dtype): ArrayLike<number> {
  if (dtype !== 'bf16') return new { f32: Float32Array, f64: Float64Array, i32: Int32Array }[dtype](bytes);
  return new Float32Array(Uint32Array.from(new Uint16Array(bytes), (half) => half << 16).buffer);
}

interface Common {
  readonly dtype?: Dtype;
  readonly reused?: boolean;
  /** Adds a bias along this axis of the output. */
  readonly biasAxis?: number;
  /** Changes the two operands before they are used. */
  readonly edit?: (first: number[], second: number[]) => void;
}

function operands(lengths: number[], shape: number[], { dtype = 'f32', reused = false, biasAxis, edit }: Common) {
  const random = seeded(sizeOf(lengths) % 1000);
  const draw = () => (dtype === 'i32' ? Math.floor(random() * 200) - 100 : random() * 2 - 1);
  const raw = [...lengths, biasAxis === undefined ? 1 : shape[biasAxis]].map((length) => Array.from({ length }, draw));
  edit?.(raw[0], raw[1]);
  const inputs = raw.map((values) => toBytes(values, dtype));
  const values = inputs.map((bytes) => fromBytes(bytes, dtype));
  const strides = shape.map((_, axis) => Number(axis === biasAxis));
  const bias = [
    { kind: 'load', dtype, input: 2, strides, offset: 0 },
    { kind: 'apply', dtype, op: 'add', args: [0, 1] },
  ] as const;
  const base = {
    inputs: values.map(({ length }) => ({ dtype, length, reused })),
    output: { dtype, length: sizeOf(shape) },
    scalarCount: 0,
    epilogue: [{ kind: 'anchor', dtype } as const, ...(biasAxis === undefined ? [] : bias)],
    precision: 'full' as const,
  };
  /** `scales` are the sums of magnitudes that errors are measured against. */
  const checker = (sums: number[], scales: number[]) => (output: ArrayBuffer, label: string) => {
    const actual = fromBytes(output, dtype);
    const tolerance = { f32: 3e-6, f64: 1e-14, i32: 0, bf16: 2 ** -7 }[dtype];
    const inner = biasAxis === undefined ? 0 : sizeOf(shape.slice(biasAxis + 1));
    const wrong = sums.findIndex((sum, at) => {
      const added = inner && values[2][Math.floor(at / inner) % values[2].length];
      if (!Number.isFinite(sum)) return !Object.is(sum, actual[at]);
      return !(Math.abs(actual[at] - sum - added) <= tolerance * (scales[at] + Math.abs(added)));
    });
    assert.equal(wrong, -1, `${label}: got ${actual[wrong]} for a sum of ${sums[wrong]}`);
  };
  return { base, inputs, values, checker };
}

export type Storage = 'rows' | 'columns' | 'strided' | 'reversed' | 'shared';

function viewOf(input: number, storage: Storage, batch: number[], rows: number, columns: number) {
  const [down, across, span] = {
    rows: [columns, 1, 1],
    shared: [columns, 1, 1],
    columns: [1, rows, 1],
    strided: [3 * columns, 3, 3],
    reversed: [columns, -1, 1],
  }[storage];
  const each = rows * columns * span;
  const outer = contiguous(batch).strides.map((stride) => (storage === 'shared' ? 0 : stride * each));
  const offset = storage === 'reversed' ? columns - 1 : storage === 'strided' ? 2 : 0;
  const length = each * (storage === 'shared' ? 1 : sizeOf(batch));
  return { view: { input, strides: [...outer, down, across], offset }, each: storage === 'shared' ? 0 : each, length };
}

export interface MatmulOptions extends Common {
  readonly batch?: number[];
  readonly a?: Storage;
  readonly b?: Storage;
  /** Tells the kernels how many elements of this operand are not zero. */
  readonly sparse?: 0 | 1;
}

export function matmulCase(m: number, n: number, k: number, options: MatmulOptions = {}): Case {
  const { batch = [], sparse } = options;
  const [a, b] = [viewOf(0, options.a ?? 'rows', batch, m, k), viewOf(1, options.b ?? 'rows', batch, k, n)];
  const { base, inputs, values, checker } = operands([a.length, b.length], [...batch, m, n], options);
  const [[aDown, aAcross], [bDown, bAcross]] = [a, b].map(({ view }) => view.strides.slice(-2));
  const [sums, scales]: number[][] = [[], []];
  for (let at = 0; at < sizeOf(batch) * m * n; at++) {
    const item = Math.floor(at / (m * n));
    const left = item * a.each + a.view.offset + (Math.floor(at / n) % m) * aDown;
    const right = item * b.each + b.view.offset + (at % n) * bAcross;
    let [sum, scale] = [0, 0];
    for (let step = 0; step < k; step++) {
      const term = values[0][left + step * aAcross] * values[1][right + step * bDown];
      sum += term;
      scale += Math.abs(term);
    }
    sums.push(sum);
    scales.push(scale);
  }
  if (sparse !== undefined) {
    Object.assign(base.inputs[sparse], { nonZeros: Array.from(values[sparse]).filter((value) => value !== 0).length });
  }
  return {
    step: { ...base, kind: 'matmul', batch, m, n, k, a: a.view, b: b.view },
    inputs,
    check: checker(sums, scales),
  };
}

export interface ConvOptions extends Common {
  readonly stride?: [number, number];
  readonly dilation?: [number, number];
  /** [top, left, bottom, right] */
  readonly padding?: number[];
  readonly groups?: number;
}

export function convCase(
  imageShape: number[],
  filters: number,
  size: [number, number],
  options: ConvOptions = {},
): Case {
  const { stride = [1, 1], dilation = [1, 1], padding = [0, 0, 0, 0], groups = 1 } = options;
  const [images, allChannels, height, width] = imageShape;
  const channels = allChannels / groups;
  const [rows, columns] = [height, width].map(
    (length, axis) =>
      Math.floor((length + padding[axis] + padding[axis + 2] - (size[axis] - 1) * dilation[axis] - 1) / stride[axis]) +
      1,
  );
  const outputShape = [images, filters, rows, columns];
  const { base, inputs, values, checker } = operands(
    [sizeOf(imageShape), filters * channels * sizeOf(size)],
    outputShape,
    options,
  );
  const [sums, scales]: number[][] = [[], []];
  for (let plane = 0; plane < images * filters; plane++) {
    const filter = plane % filters;
    const first = Math.floor(plane / filters) * allChannels + Math.floor(filter / (filters / groups)) * channels;
    let largest = 0;
    for (let at = 0; at < rows * columns; at++) {
      let [sum, scale, tap] = [0, 0, filter * channels * sizeOf(size)];
      for (let channel = first; channel < first + channels; channel++) {
        for (let down = 0; down < size[0]; down++) {
          for (let across = 0; across < size[1]; across++) {
            const y = Math.floor(at / columns) * stride[0] + down * dilation[0] - padding[0];
            const x = (at % columns) * stride[1] + across * dilation[1] - padding[1];
            const pixel =
              y >= 0 && y < height && x >= 0 && x < width ? values[0][(channel * height + y) * width + x] : 0;
            const term = pixel * values[1][tap++];
            sum += term;
            scale += Math.abs(term);
          }
        }
      }
      sums.push(sum);
      if (Number.isFinite(scale)) largest = Math.max(largest, scale);
    }
    for (let at = 0; at < rows * columns; at++) scales.push(largest);
  }
  const window = { size, stride, dilation, padding: [padding[0], padding[1]] as const };
  const step: ConvStep = { ...base, kind: 'conv', image: 0, filter: 1, groups, imageShape, outputShape, window };
  return { step, inputs, check: checker(sums, scales) };
}

export function outputBytes({ step }: Case): number {
  return step.output.length * BYTES[step.output.dtype];
}

/**
 * How IR values sit in registers. An `index` is in a general register. `f32`, `f64` and `i32` fill the first lanes of a
 * vector register, even with one lane, and the other lanes hold anything. `masks.ts` describes bools.
 */
import { ELEMENT_BYTES, type Instruction, type Operand } from '../../../ir/kernel.ts';
import type { Encoding, FloatForms } from '../encodings.ts';
import type { Fields, Virtual } from '../machine.ts';
import { Recorder } from '../recorder.ts';

export type Compute = Extract<Instruction, { kind: 'compute' }>;

const scratch = new DataView(new ArrayBuffer(8));

export class Lowering extends Recorder {
  readonly avx512: boolean;
  /** By operand id. */
  readonly values: Virtual[] = [];
  /** By operand id, the bytes per lane of a bool that is held in a vector register. */
  readonly maskWidths: number[] = [];
  /** The address of each buffer. */
  readonly buffers: Virtual[] = [];
  /** For a bool in a general register, the comparison that made it, which a branch can repeat. */
  readonly comparisons = new Map<Virtual, { encoding: Encoding; fields: Fields; condition: number }>();
  streams = false;

  constructor(vectorBytes: number) {
    super();
    this.avx512 = vectorBytes === 64;
  }

  /** Not for bool constants, which have several forms. */
  value(operand: Operand): Virtual {
    const { constant, type } = operand;
    if (constant === undefined) return this.values[operand.id];
    if (type === 'index') return this.integer(constant);
    if (type === 'i32') return this.vector(sizeOf(operand), [constant]);
    if (type === 'f32') {
      scratch.setFloat32(0, constant);
      return this.vector(sizeOf(operand), [scratch.getInt32(0)]);
    }
    scratch.setFloat64(0, constant);
    return this.vector(sizeOf(operand), [scratch.getInt32(4), scratch.getInt32(0)]);
  }

  /** A constant of these 32-bit words, repeated. */
  vector(size: number, words: readonly number[]): Virtual {
    return this.constant('vector', size, words);
  }
}

export function laneBytes({ type }: Operand): number {
  return type === 'f64' ? ELEMENT_BYTES.f64 : ELEMENT_BYTES.f32;
}

/** The narrowest vector register that holds these lanes. */
export function vectorSize(lanes: number, bytesPerLane: number): number {
  return Math.max(16, lanes * bytesPerLane);
}

export function sizeOf(operand: Operand): number {
  return vectorSize(operand.lanes, laneBytes(operand));
}

export function formFor(forms: FloatForms, { type, lanes }: Operand): Encoding {
  if (type === 'f64') return lanes === 1 ? forms.sd : forms.pd;
  return lanes === 1 ? forms.ss : forms.ps;
}

export function sequence(length: number, element: (position: number) => number): number[] {
  return Array.from({ length }, (_, position) => element(position));
}

export function unsupported({ op, operands }: Compute): never {
  throw new TypeError(`x86: no instruction for ${op} of ${operands[0].type}×${operands[0].lanes}`);
}

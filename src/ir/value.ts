import type { Builder } from './builder.ts';
import type { ByteOpcode, Opcode, Operand, ScalarType } from './kernel.ts';

/** A number stands for a constant of the other operand's type, and a scalar is repeated to the other's lanes. */
export type ValueLike = Value | number;

/** An IR operand with arithmetic on it. `kernel.ts` defines each operation. */
export class Value implements Operand {
  readonly builder: Builder;
  readonly id: number;
  readonly type: ScalarType;
  readonly lanes: number;
  readonly constant: number | undefined;

  constructor(builder: Builder, id: number, type: ScalarType, lanes: number, constant?: number) {
    this.builder = builder;
    this.id = id;
    this.type = type;
    this.lanes = lanes;
    this.constant = constant;
  }

  /** A constant of this value's type and lanes. */
  like(constant: number): Value {
    return this.builder.constant(this.type, constant, this.lanes);
  }

  neg(): Value {
    return this.#apply('neg', this.type);
  }

  abs(): Value {
    return this.#apply('abs', this.type);
  }

  sqrt(): Value {
    return this.#apply('sqrt', this.type);
  }

  floor(): Value {
    return this.#apply('floor', this.type);
  }

  round(): Value {
    return this.#apply('round', this.type);
  }

  not(): Value {
    return this.#apply('not', this.type);
  }

  isNaN(): Value {
    return this.#apply('isNaN', 'bool');
  }

  add(other: ValueLike): Value {
    return this.#apply('add', this.type, other);
  }

  sub(other: ValueLike): Value {
    return this.#apply('sub', this.type, other);
  }

  mul(other: ValueLike): Value {
    return this.#apply('mul', this.type, other);
  }

  div(other: ValueLike): Value {
    return this.#apply('div', this.type, other);
  }

  rem(other: ValueLike): Value {
    return this.#apply('rem', this.type, other);
  }

  min(other: ValueLike): Value {
    return this.#apply('min', this.type, other);
  }

  max(other: ValueLike): Value {
    return this.#apply('max', this.type, other);
  }

  minNaN(other: ValueLike): Value {
    return this.#apply('minNaN', this.type, other);
  }

  maxNaN(other: ValueLike): Value {
    return this.#apply('maxNaN', this.type, other);
  }

  and(other: ValueLike): Value {
    return this.#apply('and', this.type, other);
  }

  or(other: ValueLike): Value {
    return this.#apply('or', this.type, other);
  }

  xor(other: ValueLike): Value {
    return this.#apply('xor', this.type, other);
  }

  bytewise(op: ByteOpcode, other: ValueLike): Value {
    return this.#apply(op, this.type, other);
  }

  shiftLeft(bits: number): Value {
    return this.#apply('shiftLeft', this.type, bits);
  }

  shiftRight(bits: number): Value {
    return this.#apply('shiftRight', this.type, bits);
  }

  shiftRightUnsigned(bits: number): Value {
    return this.#apply('shiftRightUnsigned', this.type, bits);
  }

  eq(other: ValueLike): Value {
    return this.#apply('eq', 'bool', other);
  }

  ne(other: ValueLike): Value {
    return this.#apply('ne', 'bool', other);
  }

  lt(other: ValueLike): Value {
    return this.#apply('lt', 'bool', other);
  }

  le(other: ValueLike): Value {
    return this.#apply('le', 'bool', other);
  }

  gt(other: ValueLike): Value {
    return this.#apply('gt', 'bool', other);
  }

  ge(other: ValueLike): Value {
    return this.#apply('ge', 'bool', other);
  }

  /** this × factor + addend */
  fma(factor: ValueLike, addend: ValueLike): Value {
    return this.#apply('fma', this.type, factor, addend);
  }

  /** Picks by this mask. At least one choice must be a `Value`, to give the type. */
  select(ifTrue: ValueLike, ifFalse: ValueLike): Value {
    const { type } = (typeof ifTrue === 'number' ? ifFalse : ifTrue) as Value;
    const lanes = widestOf([this, ifTrue, ifFalse]);
    const choices = [ifTrue, ifFalse].map((choice) => this.builder.coerce(choice, type, lanes));
    if (this.constant !== undefined) return choices[this.constant ? 0 : 1];
    return this.builder.compute('select', type, lanes, [this.builder.coerce(this, 'bool', lanes), ...choices]);
  }

  convert(type: Exclude<ScalarType, 'bool'>): Value {
    if (type === this.type) return this;
    if (this.constant !== undefined) return this.builder.constant(type, this.constant, this.lanes);
    return this.#apply('convert', type);
  }

  bitcast(): Value {
    return this.#apply('bitcast', this.type === 'f32' ? 'i32' : 'f32');
  }

  highWord(): Value {
    return this.#apply('highWord', 'i32');
  }

  fromHighWord(): Value {
    return this.#apply('fromHighWord', 'f64');
  }

  splat(lanes: number): Value {
    return this.builder.coerce(this, this.type, lanes);
  }

  lane(position: number): Value {
    if (this.lanes === 1) return this;
    if (this.constant !== undefined) return this.builder.constant(this.type, this.constant);
    return this.builder.compute('extract', this.type, 1, [this], [position]);
  }

  shuffle(other: Value, positions: readonly number[]): Value {
    return this.builder.compute('shuffle', this.type, this.lanes, [this, other], positions);
  }

  zipParts(other: Value, partBytes: number, half: number): Value {
    return this.builder.compute('zipParts', this.type, this.lanes, [this, other], [partBytes, half]);
  }

  anyLane(): Value {
    return this.lanes === 1 ? this : this.builder.compute('anyLane', 'bool', 1, [this]);
  }

  subgroupXor(distance: number): Value {
    return this.builder.compute('subgroupXor', this.type, this.lanes, [this], [distance]);
  }

  #apply(op: Opcode, resultType: ScalarType, ...others: ValueLike[]): Value {
    const all = [this, ...others];
    const lanes = widestOf(all);
    const operands = all.map((operand) => this.builder.coerce(operand, this.type, lanes));
    return this.builder.compute(op, resultType, lanes, operands);
  }
}

/** A value that can be overwritten. Using it reads what it holds at that point. */
export class Variable extends Value {
  set(value: ValueLike): void {
    this.builder.emit({ kind: 'assign', variable: this, value: this.builder.coerce(value, this.type, this.lanes) });
  }
}

function widestOf(values: readonly ValueLike[]): number {
  let lanes = 1;
  for (const value of values) if (typeof value !== 'number' && value.lanes > lanes) lanes = value.lanes;
  return lanes;
}

/** Loads and stores. Addresses are unsigned and wrap at 32 bits, so the whole 4 GiB is reachable. */
import {
  type Access,
  bytesPerLane,
  ELEMENT_BYTES,
  type ElementType,
  type Instruction,
  type Operand,
} from '../../ir/kernel.ts';
import { type Assembler, VECTOR_BYTES } from './assembler.ts';

/**
 * No buffer may start below this address. An instruction adds its own offset without wrapping, so the address before
 * that offset must not be negative, even when the index is. Offsets up to this size can then fold into the instruction.
 */
export const LOWEST_BUFFER_ADDRESS = 1 << 20;

const BLOCK_PARAMETER = 0;
/** Adding this to a whole number leaves that number, in two's complement, in the double's low bits. */
const INTEGER_SHIFTER: Operand = { id: -1, type: 'f64', lanes: 1, constant: 1.5 * 2 ** 52 };
const ZERO_VECTOR: Operand = { id: -1, type: 'i32', lanes: 4, constant: 0 };

const SCALAR_ACCESSES: Readonly<Record<ElementType, readonly [load: string, store: string]>> = {
  f32: ['f32.load', 'f32.store'],
  f64: ['f64.load', 'f64.store'],
  i32: ['i32.load', 'i32.store'],
  u16: ['i32.load16_u', 'i32.store16'],
  u8: ['i32.load8_u', 'i32.store8'],
};

/** By the bytes that they read into the low end of a vector. */
const VECTOR_LOADS: Readonly<Record<number, string>> = {
  2: 'v128.load16_splat',
  4: 'v128.load32_zero',
  8: 'v128.load64_zero',
  16: 'v128.load',
};

/** Pushes one double of the launch's block. */
export function readBlock(code: Assembler, position: number): Assembler {
  return code.indexed('local.get', BLOCK_PARAMETER).access('f64.load', position * Float64Array.BYTES_PER_ELEMENT);
}

/** As `readBlock`, wrapped to 32 bits. V8 makes branches of a truncation, and may move them into the innermost loop. */
export function readInteger(code: Assembler, position: number): Assembler {
  return readBlock(code, position).get(INTEGER_SHIFTER).op('f64.add').op('i64.reinterpret_f64').op('i32.wrap_i64');
}

/** Pushes the address, and returns the offset that is left for the instruction to add. */
function pushAddress(code: Assembler, { memory, index, offset }: Access): number {
  const elementBytes = ELEMENT_BYTES[memory.element];
  code.hoist(`buffer ${memory.slot}`, 'i32', () => readInteger(code, memory.slot));
  if (index.constant === undefined) code.get(index).integer(Math.log2(elementBytes)).op('i32.shl').op('i32.add');
  const offsetBytes = (offset + (index.constant ?? 0)) * elementBytes;
  if (offsetBytes >= 0 && offsetBytes <= LOWEST_BUFFER_ADDRESS) return offsetBytes;
  code.integer(offsetBytes).op('i32.add');
  return 0;
}

/** Runs `whole` when the access covers every lane, and otherwise `single` on each lane that it does cover. */
function forCoveredLanes(
  code: Assembler,
  count: Operand | undefined,
  lanes: number,
  whole: () => void,
  single: (lane: number) => void,
): void {
  if (!count) {
    whole();
  } else if (count.constant !== undefined) {
    for (let lane = 0; lane < Math.min(count.constant, lanes); lane++) single(lane);
  } else {
    code.get(count).integer(lanes).op('i32.ge_s').open('if');
    whole();
    code.op('else');
    for (let lane = 0; lane < lanes - 1; lane++) {
      code.get(count).integer(lane).op('i32.le_s').indexed('br_if', 0);
      single(lane);
    }
    code.op('end');
  }
}

/** Pushes one element in every lane. */
function loadSplat(code: Assembler, access: Access): void {
  const { element } = access.memory;
  const offset = pushAddress(code, access);
  if (ELEMENT_BYTES[element] >= 4) code.access(`v128.load${ELEMENT_BYTES[element] * 8}_splat`, offset);
  else code.access(SCALAR_ACCESSES[element][0], offset).op('i32x4.splat');
}

export function emitLoad(code: Assembler, load: Extract<Instruction, { kind: 'load' }>): void {
  const { result, memory, count } = load;
  const elementBytes = bytesPerLane(load);
  if (load.splat && !count) {
    loadSplat(code, load);
    code.set(result);
    return;
  }
  const whole = (): void => {
    const name = result.lanes > 1 ? VECTOR_LOADS[elementBytes * result.lanes] : SCALAR_ACCESSES[memory.element][0];
    code.access(name, pushAddress(code, load)).set(result);
  };
  const single = (lane: number): void => {
    const offset = pushAddress(code, load) + (load.splat ? 0 : lane * elementBytes);
    if (result.lanes > 1) code.get(result).access(`v128.load${elementBytes * 8}_lane`, offset, lane);
    else code.access(SCALAR_ACCESSES[memory.element][0], offset);
    code.set(result);
  };
  const eachLane = (): void => {
    for (let lane = 0; lane < result.lanes; lane++) single(lane);
  };
  if (count) code.get(result.lanes > 1 ? ZERO_VECTOR : { ...ZERO_VECTOR, type: result.type, lanes: 1 }).set(result);
  forCoveredLanes(code, count, result.lanes, load.splat ? eachLane : whole, single);
  if (result.lanes === 1 || elementBytes >= 4) return;
  code.get(result);
  if (elementBytes === 1) code.op('i16x8.extend_low_i8x16_u');
  code.op('i32x4.extend_low_i16x8_u').set(result);
}

export function emitStore(code: Assembler, store: Extract<Instruction, { kind: 'store' }>): void {
  const { value, memory, count } = store;
  const elementBytes = bytesPerLane(store);
  // A narrow element is the low end of its 32-bit lane.
  const laneStride = Math.max(1, 4 / elementBytes);
  const single = (lane: number): void => {
    const offset = pushAddress(code, store) + lane * elementBytes;
    if (value.lanes > 1) code.get(value).access(`v128.store${elementBytes * 8}_lane`, offset, lane * laneStride);
    else code.get(value).access(SCALAR_ACCESSES[memory.element][1], offset);
  };
  const wholeVector = (): void => {
    const offset = pushAddress(code, store);
    const bytes = elementBytes * value.lanes;
    code.get(value);
    if (laneStride > 1) code.get(value).shuffle(elementBytes, [0, laneStride, 2 * laneStride, 3 * laneStride]);
    if (bytes === VECTOR_BYTES) code.access('v128.store', offset);
    else code.access(`v128.store${bytes * 8}_lane`, offset, 0);
  };
  forCoveredLanes(code, count, value.lanes, value.lanes > 1 ? wholeVector : () => single(0), single);
}

/** Runs a kernel one instruction at a time, as `kernel.ts` defines it. Every value is an array of lanes. */
import type { Kernel } from '../../../src/ir/kernel.ts';

const bits = new DataView(new ArrayBuffer(8));
const through = (write: string, read: string) => (value: number) => {
  bits.setFloat64(0, 0);
  bits[`set${write}`](0, value);
  return bits[`get${read}`](0);
};

function roundToEven(value: number) {
  const rounded = Math.round(value);
  return Math.abs(value % 1) === 0.5 && rounded % 2 !== 0 ? rounded - 1 : rounded;
}

/** For finite halves only. */
function fromHalf(half: number) {
  const [exponent, fraction] = [(half >> 10) & 31, half & 1023];
  return (half & 0x8000 ? -1 : 1) * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

/** For magnitudes from 1 to 65,504 only. */
function toHalf(value: number) {
  const exponent = Math.floor(Math.log2(Math.abs(value)));
  return (value < 0 ? 0x8000 : 0) + ((exponent + 14) << 10) + roundToEven(Math.abs(value) * 2 ** (10 - exponent));
}

const LANEWISE = {
  neg: (a) => -a,
  abs: Math.abs,
  sqrt: Math.sqrt,
  floor: Math.floor,
  round: roundToEven,
  not: (a) => ~a,
  isNaN: Number.isNaN,
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
  div: (a, b) => a / b,
  rem: (a, b) => a % b,
  min: Math.min,
  max: Math.max,
  minNaN: Math.min,
  maxNaN: Math.max,
  fma: (a, b, c) => a * b + c,
  select: (mask, a, b) => (mask ? a : b),
  and: (a, b) => a & b,
  or: (a, b) => a | b,
  xor: (a, b) => a ^ b,
  shiftLeft: (a, b) => a << b,
  shiftRight: (a, b) => a >> b,
  shiftRightUnsigned: (a, b) => a >>> b,
  eq: (a, b) => a === b,
  ne: (a, b) => a !== b,
  lt: (a, b) => a < b,
  le: (a, b) => a <= b,
  gt: (a, b) => a > b,
  ge: (a, b) => a >= b,
  convert: (a) => a,
  highWord: through('Float64', 'Int32'),
  fromHighWord: through('Int32', 'Float64'),
  toHalf,
  fromHalf,
};
const ON_I32 = { mul: Math.imul, fma: (a, b, c) => Math.imul(a, b) + c, bitcast: through('Float32', 'Int32') };
const ON_F32 = { bitcast: through('Int32', 'Float32') };
const ACROSS_LANES = {
  splat: ([a], _, lanes) => Array(lanes).fill(a[0]),
  pack: (scalars) => scalars.flat(),
  extract: ([a], [lane]) => [a[lane]],
  shuffle: ([a, b], positions) => positions.map((position) => [...a, ...b][position]),
  anyLane: ([a]) => [Number(a.includes(1))],
};
const STORED = {
  f32: Math.fround,
  f64: (a) => a,
  i32: (a) => a | 0,
  index: (a) => Math.trunc(a) + 0,
  bool: (a) => a & 1,
};

export function interpret(kernel: Kernel, buffers, scalars: number[], task: number) {
  const registers = new Map<number, number[]>();
  const read = (operand) => registers.get(operand.id) ?? Array(operand.lanes).fill(operand.constant);
  const write = ({ id, type }, lanes) => registers.set(id, lanes.map(STORED[type]));
  const lanesOf = (length, lane) => Array.from({ length }, (_, at) => lane(at));

  function compute({ op, result, operands, immediates }) {
    const values = operands.map(read);
    if (op in ACROSS_LANES) return ACROSS_LANES[op](values, immediates, result.lanes);
    const apply = { i32: ON_I32, f32: ON_F32 }[result.type]?.[op] ?? LANEWISE[op];
    return lanesOf(result.lanes, (lane) => apply(...values.map((value) => value[lane])));
  }

  /** Gives true on a break. */
  function run(block): boolean {
    for (const instruction of block) {
      const { kind, result, value } = instruction;
      const memory = buffers[instruction.memory?.slot];
      const first = memory && read(instruction.index)[0] + instruction.offset;
      const count = instruction.count ? read(instruction.count)[0] : Number.POSITIVE_INFINITY;
      if (kind === 'break') return true;
      if (kind === 'compute') write(result, compute(instruction));
      if (kind === 'argument') write(result, [scalars[instruction.slot]]);
      if (kind === 'builtin') write(result, [instruction.name === 'groupX' ? task : 0]);
      if (kind === 'declare' || kind === 'assign') write(result ?? instruction.variable, read(value));
      if (kind === 'store') memory.set(read(value).slice(0, count), first);
      if (kind === 'load') {
        write(
          result,
          lanesOf(result.lanes, (lane) => (lane < count ? memory[first + (instruction.splat ? 0 : lane)] : 0)),
        );
      }
      if (kind === 'branch' && run(read(instruction.condition)[0] ? instruction.taken : instruction.otherwise))
        return true;
      if (kind !== 'loop') continue;
      for (let at = read(instruction.start)[0]; at < read(instruction.end)[0]; at += read(instruction.step)[0]) {
        write(instruction.counter, [at]);
        if (run(instruction.body)) break;
      }
    }
    return false;
  }

  run(kernel.body);
}
